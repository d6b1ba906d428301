"""When Flash-Decoding serves an attention, on tensor cores or by FMA, and with what launch."""

from collections.abc import Iterator
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.attention import flash, operands, split_kv
from legato.backends.cuda.kernels.attention.operands import Call
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node

# Beyond this many rows, FlashAttention's tiles of 64 win, where it has any.
_MAX_ROWS = 16
# Where it has none, each few rows read the keys again, so beyond this the definition's GEMMs win.
_MAX_QUERIES = 4
# A thread's registers for the queries, keys, values and results on tensor cores.
_MAX_HELD = 176
# By FMA: the rows of a block, the channels of a thread, and the keys that it has in flight.
_FMA_ROWS, _FMA_WIDTH, _AHEAD = 4, 16, 4
# The warps of a block, at most and at least, and those that an SM has registers for.
_WARPS, _MIN_WARPS, _WARPS_PER_SM = 8, 2, 12
# Keys are split only while the launch has no more blocks than this for each SM.
_BLOCKS_PER_SM = 2
# Clusters can fill this share of the SMs with a block each. So many also saturate the memory.
_FILLED = 0.8


class _Layout(NamedTuple):
    """How a block's work lies over its threads."""

    on_tensor_cores: bool
    rows: int
    #: What a warp takes in one step.
    keys: int
    constants: dict[str, int]


def _layout(call: Call, target: Target) -> _Layout:
    (head_dim, value_dim), rows = call.head_dims, max(int(min(dim.bounds(call.rows)[1], 1e9)), 1)
    of_keys, of_values = -(-head_dim // 32) * 8, -(-value_dim // 64) * 16
    held = of_keys + of_values + -(-rows // 8) * (of_keys // 2 + of_values)
    has_mma = target.has_cp_async and dtypes.is_half(call.x.q.dtype)
    if has_mma and rows <= _MAX_ROWS and held <= _MAX_HELD:
        sixteens = 2 if of_keys + of_values <= 32 else 1
        return _Layout(True, rows, 16 * sixteens, {"SIXTEENS": sixteens})
    padded, vector = next_power_of_two(max(call.head_dims)), tiles.vector_length(call.x.q.dtype)
    # Several rows share the cost of adding across threads less, so each thread takes more.
    width = max(vector if rows == 1 else 8, padded // 32)
    lanes, ahead = max(padded // width, 1), _AHEAD if width <= 8 else _AHEAD // 2
    constants = {"LANES": lanes, "WIDTH": width, "AHEAD": ahead}
    return _Layout(False, min(rows, _FMA_ROWS), 32 // lanes * ahead, constants)


def _blocks(call: Call, layout: _Layout) -> Size:
    return call.groups * dim.ceildiv(call.rows, layout.rows)


def accept(node: Node, target: Target) -> Template | Decomposition | str:
    call = Call.of(node)
    if problem := operands.unsupported(call):
        return problem
    if call.x.key is not None or call.x.cu_queries is not None:
        return "has no dropout, and no packed sequences"
    layout = _layout(call, target)
    if not layout.on_tensor_cores:
        if not dim.at_least(_MAX_QUERIES, call.x.q.shape[2]):
            return f"takes up to {_MAX_QUERIES} queries, or {_MAX_ROWS} rows on tensor cores"
        if max(call.head_dims) > (32 * _FMA_WIDTH if estimate(call.rows) <= _MAX_ROWS else 256):
            return "has no registers for heads of that size"
        by_fma = _MAX_ROWS if call.x.q.dtype == dtypes.float32 else 2
        if estimate(call.rows) > by_fma and not flash.unsupported(call, target):
            return "leaves so many rows to FlashAttention"
    blocks, capacity = _blocks(call, layout), target.sm_count
    if split := split_kv.across_the_gpu(node, blocks, capacity, _WARPS * layout.keys, target):
        return split
    again = -(-estimate(call.rows) // layout.rows)
    return Template("decode_attention", call.reuse((32, again, again)))


def _warps(blocks: int, kv_splits: int, target: Target) -> int:
    """As many as let all the blocks run at once. A last wave of a few would read slowly."""
    each = -(-blocks // int(target.sm_count * (_FILLED if kv_splits > 1 else 1) or 1))
    if each > _WARPS_PER_SM // _MIN_WARPS:
        return _WARPS // 2
    return min(_WARPS_PER_SM // max(each, 1), _WARPS)


def _launches(call: Call, layout: _Layout, target: Target) -> list[tuple[int, int, list[Size]]]:
    """The warps of a block, the blocks of a cluster, and when those apply."""
    blocks, steps = _blocks(call, layout), dim.ceildiv(call.x.keys, _WARPS * layout.keys)
    if "parts" in call.params:
        return [(_WARPS, 1, [])]
    if isinstance(blocks, int) and blocks >= _FILLED * target.sm_count:
        steps = 1
    launches = []
    for splits, conditions in split_kv.cluster_splits(
        blocks, _BLOCKS_PER_SM * target.sm_count, steps, target
    ):
        # A dynamic batch may be small, or be split because it is.
        count = min(
            estimate(blocks) * splits, _BLOCKS_PER_SM * target.sm_count if splits > 1 else 2**31
        )
        launches.append((_warps(count, splits, target), splits, conditions))
    return launches


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Call.of(Io(job))
    layout, parts = _layout(call, target), call.params.get("parts", 1)
    for warps, kv_splits, conditions in _launches(call, layout, target):
        io = Io(job)
        operands.declare(io)
        io.constants(ON_TENSOR_CORES=layout.on_tensor_cores, ROWS=layout.rows, **layout.constants)
        io.constants(PACK=call.pack, KV_SPLITS=kv_splits, PARTS=parts, THREADS=32 * warps)
        io.constants(INVARIANT=io.is_invariant(1) and io.is_invariant(2))
        batch, heads, queries, _ = call.x.q.shape
        shape = (parts * batch, heads, queries, call.head_dims[1])
        for number in range(len(io.call.results)):
            io.output(number, shape[:3] if number else shape)
        merged = dim.ceildiv(layout.rows, kv_splits) * kv_splits * (kv_splits > 1)
        spec = io.spec(
            "decode_attention",
            _blocks(call, layout) * kv_splits * parts,
            32 * warps,
            header="attention/flash_decode.cuh",
            cluster=kv_splits,
            shared_bytes=int(warps * layout.rows + merged) * (2 + call.head_dims[1]) * 4,
        )
        spec.conditions += conditions
        yield spec
