"""When Flash-Decoding serves an attention, on tensor cores or by FMA, and with what launch."""

import math
from collections.abc import Iterator, Sequence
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
# A thread's registers for the queries, keys, values and results on tensor cores: at most, and at
# most where an SM is to hold `_WARPS_PER_SM`.
_MAX_HELD, _USUALLY_HELD = 224, 176
# By FMA: the rows of a block, the channels of a thread, and the keys that it has in flight, as a
# rule and at most.
_FMA_ROWS, _FMA_WIDTH, _AHEAD, _MAX_AHEAD = 4, 16, 4, 8
# The warps of a block as a rule, and those that an SM has registers for.
_WARPS, _WARPS_PER_SM = 8, 12
# Keys are split only while the launch has no more blocks than this for each SM.
_BLOCKS_PER_SM = 2
# Clusters can fill this share of the SMs with a block each. So many also saturate the memory.
_FILLED = 0.8
# Up to so many bytes of keys and values for each SM, latency is all that counts. FMA has less of
# it, and gains nothing from a cluster until it takes so many steps.
_FEW_BYTES, _MIN_FMA_STEPS = 64 << 10, 5
# From so many for each SM, it pays to load the SMs evenly even though that takes a second kernel.
_MANY_BYTES = 384 << 10
# So large a share of the SMs' slots is as good as all.
_EVEN = 0.9
# A long launch with these numbers of blocks for each SM is spread evenly. That takes shared memory
# from the L1 cache, which holds the loads in flight.
_SPREAD = range(1, 6)
# Up to so many keys, a block of one warp saves more in merging than it loses in the last wave.
_FEW_KEYS = 512
_MMA_KEYS = 16


class Layout(NamedTuple):
    """How a block's work lies over its threads."""

    on_tensor_cores: bool
    rows: int
    #: What a warp takes in one step.
    keys: int
    warps_per_sm: int
    constants: dict[str, int]


class _Launch(NamedTuple):
    layout: Layout
    warps: int
    kv_splits: int = 1
    conditions: Sequence[Size] = ()


def _most_rows(call: Call) -> int:
    return max(int(min(dim.bounds(call.rows)[1], 1e9)), 1)


def _by_fma(call: Call, ahead: int) -> Layout:
    padded, vector = next_power_of_two(max(call.head_dims)), tiles.vector_length(call.x.q.dtype)
    rows = min(_most_rows(call), _FMA_ROWS)
    # Several rows share the cost of adding across threads less, so each thread takes more.
    width = max(vector if rows == 1 else 8, padded // 32)
    lanes, ahead = max(padded // width, 1), ahead if width <= 8 else ahead // 2
    constants = {"LANES": lanes, "WIDTH": width, "AHEAD": ahead}
    return Layout(False, rows, 32 // lanes * ahead, _WARPS_PER_SM, constants)


def layout_of(call: Call, target: Target) -> Layout:
    (head_dim, value_dim), rows = call.head_dims, _most_rows(call)
    of_keys, of_values = -(-head_dim // 32) * 8, -(-value_dim // 64) * 16
    held = of_keys + of_values + -(-rows // 8) * (of_keys // 2 + of_values)
    has_mma = target.has_cp_async and dtypes.is_half(call.x.q.dtype)
    if not has_mma or rows > _MAX_ROWS or held > _MAX_HELD:
        return _by_fma(call, _MAX_AHEAD if rows == 1 else _AHEAD)
    sixteens = 2 if of_keys + of_values <= 32 else 1
    warps = _WARPS_PER_SM if held <= _USUALLY_HELD else _WARPS
    return Layout(True, rows, _MMA_KEYS * sixteens, warps, {"SIXTEENS": sixteens})


def _bytes(call: Call, layout: Layout) -> Size:
    """What all the blocks read, if every key is live."""
    row_bytes = sum(call.head_dims) * call.x.q.dtype.itemsize
    read: Size = block_count(call, layout) * call.x.keys * row_bytes
    return read


def _is_long(call: Call, layout: Layout, target: Target) -> bool:
    """Whether it is known to read so much that only the memory's bandwidth counts."""
    read, blocks = _bytes(call, layout), block_count(call, layout)
    is_known = isinstance(blocks, int) and call.x.kv_length is None and not call.params["window"]
    return is_known and dim.at_least(read, _MANY_BYTES * target.sm_count)


def _even_parts(blocks: int, target: Target) -> int:
    """The parts of the keys with which every SM has nearly the same few blocks."""
    slots = [each * target.sm_count for each in (1, 2, 3)]
    fullest = max(slots, key=lambda n: min(n // blocks * blocks / n, _EVEN))
    return max(fullest // blocks, 1)


def block_count(call: Call, layout: Layout) -> Size:
    return call.groups * dim.ceildiv(call.rows, layout.rows)


def accept(node: Node, target: Target) -> Template | Decomposition | str:
    call = Call.of(node)
    if problem := operands.unsupported(call):
        return problem
    if call.x.key is not None or call.x.cu_queries is not None:
        return "has no dropout, and no packed sequences"
    layout = layout_of(call, target)
    if not layout.on_tensor_cores:
        if not dim.at_least(_MAX_QUERIES, call.x.q.shape[2]):
            return f"takes up to {_MAX_QUERIES} queries, or {_MAX_ROWS} rows on tensor cores"
        if max(call.head_dims) > (32 * _FMA_WIDTH if estimate(call.rows) <= _MAX_ROWS else 256):
            return "has no registers for heads of that size"
        by_fma = _MAX_ROWS if call.x.q.dtype == dtypes.float32 else 2
        if estimate(call.rows) > by_fma and not flash.unsupported(call, target):
            return "leaves so many rows to FlashAttention"
    blocks, min_keys = block_count(call, layout), _WARPS * layout.keys
    if "parts" not in node.params and _is_long(call, layout, target):
        if (parts := _even_parts(int(blocks), target)) > 1:
            return split_kv.in_parts(node, parts)
    elif split := split_kv.across_the_gpu(node, blocks, target.sm_count, min_keys, target):
        return split
    again = -(-estimate(call.rows) // layout.rows)
    return Template("decode_attention", call.reuse((32, again, again)))


def _warps(layout: Layout, blocks: int, sms: float, most: int = _WARPS) -> int:
    """As many as let all the blocks run at once. A last wave of a few would read slowly."""
    warps = layout.warps_per_sm // max(math.ceil(blocks / sms), 1)
    return min(warps, most) if warps > 1 else _WARPS // 2


def _quickest(call: Call, target: Target) -> Iterator[_Launch]:
    """For a single row over few keys."""
    layout, room = _by_fma(call, _AHEAD), _BLOCKS_PER_SM * target.sm_count
    blocks, steps = block_count(call, layout), dim.ceildiv(call.x.keys, _WARPS * layout.keys)
    few = [_FEW_BYTES * target.sm_count - _bytes(call, layout), target.sm_count - blocks]
    for splits, conditions in split_kv.cluster_splits(blocks, room, steps, target):
        if splits == 1:
            # Tensor cores win if several steps are sure to be live.
            one_step = [1 - steps] if call.x.kv_length is None else []
            yield _Launch(layout, _WARPS, 1, [*few, *one_step])
            continue
        # If a few more would be all the keys, one step beats two.
        ahead = -(-estimate(call.x.keys) * _AHEAD // (splits * _WARPS * layout.keys))
        longer = _by_fma(call, ahead) if _AHEAD < ahead <= _MAX_AHEAD else layout
        yield _Launch(longer, _WARPS, splits, [*few, *conditions, steps - _MIN_FMA_STEPS])


def _launches(call: Call, target: Target) -> Iterator[_Launch]:
    """In order of preference."""
    layout, sms = layout_of(call, target), target.sm_count
    blocks, steps = block_count(call, layout), dim.ceildiv(call.x.keys, _WARPS * layout.keys)
    if "parts" in call.params or _is_long(call, layout, target):
        # With heads such as 80 a warp has less in flight, and a single row leaves room for more.
        is_light = layout.on_tensor_cores and layout.rows == 1 and call.head_dims[0] % 64
        count, most = estimate(blocks) * call.params.get("parts", 1), _WARPS_PER_SM
        yield _Launch(layout, _warps(layout, count, sms, most if is_light else _WARPS))
        return
    if 1 < layout.rows <= _FMA_ROWS and dim.at_least(_MMA_KEYS - 1, call.x.keys):
        # Too few keys for one MMA gain nothing by it, and FMA does not round the weights.
        yield _Launch(_by_fma(call, _AHEAD), _WARPS)
        return
    if layout.rows == 1 and max(call.head_dims) <= flash.MAX_HEAD:
        yield from _quickest(call, target)
    if layout.on_tensor_cores:
        crowded = blocks - layout.warps_per_sm // 2 * sms
        yield _Launch(layout, 1, 1, [crowded, _FEW_KEYS - call.x.keys])
    if isinstance(blocks, int) and blocks >= _FILLED * sms:
        steps = 1
    for splits, conditions in split_kv.cluster_splits(blocks, _BLOCKS_PER_SM * sms, steps, target):
        if splits == 1:
            usual = _warps(layout, estimate(blocks), sms)
            if not isinstance(blocks, int) and estimate(blocks) > sms:
                usual = max(usual, _WARPS // 2)
            # A dynamic batch may turn out small enough for more warps.
            few = _BLOCKS_PER_SM * sms
            if dim.bounds(blocks)[0] <= few and _warps(layout, few, sms) > usual:
                yield _Launch(layout, _warps(layout, few, sms), 1, [few - blocks])
            yield _Launch(layout, usual)
            continue
        # A dynamic batch is split only when it is small.
        count = min(estimate(blocks) * splits, _BLOCKS_PER_SM * sms)
        yield _Launch(layout, _warps(layout, count, _FILLED * sms), splits, conditions)


def has_invariant_kv(io: Io) -> bool:
    return io.is_invariant(1) and io.is_invariant(2) and Call.of(io).x.page_table is None


def declare(io: Io, layout: Layout, warps: int, kv_splits: int = 1) -> None:
    call = Call.of(io)
    parts = call.params.get("parts", 1)
    operands.declare(io)
    io.constants(ON_TENSOR_CORES=layout.on_tensor_cores, ROWS=layout.rows, **layout.constants)
    io.constants(PACK=call.pack, KV_SPLITS=kv_splits, PARTS=parts, THREADS=32 * warps)
    io.constants(INVARIANT=has_invariant_kv(io))
    batch, heads, queries, _ = call.x.q.shape
    shape = (parts * batch, heads, queries, call.head_dims[1])
    for number in range(len(io.call.results)):
        io.output(number, shape[:3] if number else shape)


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Call.of(Io(job))
    parts = call.params.get("parts", 1)
    for layout, wanted, kv_splits, conditions in _launches(call, target):
        # Shared memory has each warp's rows, and those that the block merges for its cluster.
        merged = -(-layout.rows // kv_splits) * kv_splits * (kv_splits > 1)
        row_bytes = (2 + call.head_dims[1]) * 4
        warps = min(wanted, (target.smem_per_block // row_bytes - merged) // layout.rows)
        io = Io(job)
        declare(io, layout, warps, kv_splits)
        io.constants(GRID_SPLITS=1, EAGER=not call.params["window"], KEEPS_Q=True)
        blocks = block_count(call, layout) * parts
        shared_bytes = (warps * layout.rows + merged) * row_bytes
        shares = _SPREAD if _is_long(call, layout, target) else ()
        spec = io.spec(
            "decode_attention",
            blocks * kv_splits,
            32 * warps,
            header="attention/flash_decode.cuh",
            cluster=kv_splits,
            shared_bytes=split_kv.spread(shared_bytes, blocks, kv_splits, shares, target),
        )
        spec.conditions += conditions
        yield spec
