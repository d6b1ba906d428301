"""When FlashAttention serves an attention, and with what tiles."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.attention import decompositions, operands, split_kv
from legato.backends.cuda.kernels.attention.operands import Call, MaskSource
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node

T = TypeVar("T")

#: The largest head size in fp16 or bf16. Float32's is half that.
MAX_HEAD = 256
#: An SM has registers for no more blocks than this.
MAX_BLOCKS_PER_SM = 3
# From this many rows, in a head and for each SM, blocks of two warpgroups still fill the device.
_MANY_IN_HEAD, _MANY_PER_SM = 512, 248
# A block of a split takes at least this many keys: in fp16 or bf16, and in float32, whose steps are
# slower. Fewer would not pay for merging.
_MIN_SPLIT_KEYS = (256, 64)
#: Launches with these numbers of blocks for each SM are spread evenly. With fewer, it is worth more
#: to leave room for the next launch to start.
SPREAD = (2, 3)


class _Tiling(NamedTuple):
    #: The keys that a block meets at a time.
    tile: int
    warpgroups: int = 1
    #: The tiles that it holds at once.
    stages: int = 2
    min_blocks_per_sm: int = 1


def planes(call: Call) -> int:
    """The bf16 numbers of which each element is the sum. Two are more exact than TF32."""
    return 1 if dtypes.is_half(call.x.q.dtype) else 2 if call.params["tf32"] else 3


def padded(channels: int, grain: int = 64) -> int:
    return -(-channels // grain) * grain


def accumulated(channels: int) -> int:
    """The least N of a wgmma that has so many."""
    return padded(channels, 16 if channels <= 96 else 32)


def is_plain(call: Call, sources: Sequence[MaskSource]) -> bool:
    """A mask's values, or dropout's bits, take the registers that a larger tile would."""
    by_row = call.x.mask is not None and (not sources or sources[0].by_row)
    return call.x.key is None and not by_row


def _shared_bytes(call: Call, tiling: _Tiling, sources: Sequence[MaskSource] = ()) -> int:
    head_dim, value_dim = map(padded, call.head_dims)
    rows = tiling.warpgroups * tiles.WARPGROUP_ROWS
    held = (
        2 * planes(call) * (rows * head_dim + tiling.stages * tiling.tile * (head_dim + value_dim))
    )
    held += tiling.warpgroups * sum(x.shared_bytes(16, tiling.tile) for x in sources)
    # After the staged results comes each row's max and sum.
    return max(held, tiles.staging_bytes(tiling.warpgroups, value_dim) + 8 * rows)


def _tilings(call: Call, target: Target, sources: Sequence[MaskSource]) -> list[_Tiling]:
    """In order of preference."""
    wide = padded(max(call.head_dims))
    rows = estimate(call.rows if call.x.cu_queries is None else call.rows // call.x.sequences)
    fills = estimate(call.groups * call.rows) >= _MANY_PER_SM * target.sm_count
    usual = [_Tiling(64), _Tiling(32)]
    if planes(call) > 1:
        tile, shares = 64 if wide == 64 else 32, target.has_wgmma and rows > tiles.WARPGROUP_ROWS
        fills = estimate(call.groups * call.rows) > tiles.WARPGROUP_ROWS * target.sm_count
        return [*[_Tiling(tile, warpgroups=2)] * (shares and fills), _Tiling(tile), _Tiling(32)]
    if not (target.has_wgmma and is_plain(call, sources) and is_copied(call)):
        return usual
    if wide == 64 and not dim.at_least(64, call.x.keys):
        return [_Tiling(128, min_blocks_per_sm=MAX_BLOCKS_PER_SM), *usual]
    if wide == 128 and rows >= _MANY_IN_HEAD and fills:
        return [_Tiling(128, warpgroups=2, stages=3), *usual]
    return usual


def first_that_fits(
    tilings: Sequence[T],
    sources: Sequence[MaskSource],
    shared_bytes: Callable[[T, Sequence[MaskSource]], int],
    target: Target,
) -> tuple[T, Sequence[MaskSource], int] | None:
    """A tiling, the sources that it has room to stage, and its shared memory."""
    choices = ((t, staged, shared_bytes(t, staged)) for staged in (sources, ()) for t in tilings)
    return next((x for x in choices if x[2] <= target.smem_per_block), None)


def _choose(
    call: Call, target: Target, sources: Sequence[MaskSource] = ()
) -> tuple[_Tiling, Sequence[MaskSource], int] | None:
    tilings = _tilings(call, target, sources)
    return first_that_fits(tilings, sources, functools.partial(_shared_bytes, call), target)


def has_whole_vectors(call: Call) -> bool:
    return all(n % tiles.vector_length(call.x.q.dtype) == 0 for n in call.head_dims)


def is_copied(call: Call) -> bool:
    """Whether cp.async or TMA fills the tiles."""
    return planes(call) == 1 and has_whole_vectors(call)


def unsupported(call: Call, target: Target) -> str:
    """Why FlashAttention cannot serve the forward, or ""."""
    if problem := operands.unsupported(call):
        return problem
    if not target.has_cp_async:
        return "needs sm_80"
    if max(call.head_dims) > (largest := MAX_HEAD * 2 // call.x.q.dtype.itemsize):
        return f"takes head sizes up to {largest}"
    return "" if _choose(call, target) else "has no tile that fits the shared memory"


def in_memory(call: Call) -> dict[str, int]:
    """The operands into which only strided views fuse, since they are read many times."""
    names = ("q", "k", "v", "cotangent") if "of" in call.params else ("k", "v")
    return {name: operands.arrays(call)[name] for name in names if has_whole_vectors(call)}


def template(name: str, call: Call) -> Template:
    again = max(estimate(call.rows) / tiles.WARPGROUP_ROWS, 1)
    reuse = call.reuse((again if "of" in call.params else 1, again, again))
    return Template(name, reuse, copied=tuple(in_memory(call).values()))


def row_tiles(call: Call, rows: Size, per_tile: int) -> Size:
    """Those of a head. Each packed sequence has a spare one."""
    if call.x.cu_queries is None:
        return dim.ceildiv(rows, per_tile)
    tiles: Size = rows // per_tile + call.x.sequences
    return tiles


def capacity(shared_bytes: int, target: Target) -> int:
    """The blocks that the GPU runs at once."""
    return target.sm_count * min(target.smem_per_block // shared_bytes, MAX_BLOCKS_PER_SM)


def _blocks(call: Call, tiling: _Tiling) -> Size:
    return call.groups * row_tiles(call, call.rows, tiling.warpgroups * tiles.WARPGROUP_ROWS)


def accept(node: Node, target: Target) -> Template | Decomposition | str:
    call = Call.of(node)
    if problem := unsupported(call, target):
        return decompositions.causal_chunks(node) or problem
    choice = _choose(call, target)
    assert choice is not None
    tiling, room = choice[0], capacity(choice[2], target)
    least = _MIN_SPLIT_KEYS[planes(call) > 1]
    split = split_kv.across_the_gpu(node, _blocks(call, tiling), room, least, target)
    return split or decompositions.whole_vectors(node) or template("attention", call)


def declare(io: Io, call: Call, target: Target, sources: Sequence[MaskSource]) -> None:
    """What the forward and the backward are both told."""
    operands.declare(io)
    operands.declare_mask_tile(io, sources)
    io.constants(PLANES=planes(call), COPIED=is_copied(call))
    dtype = "BF16" if planes(call) > 1 else "Dtype"
    io.line(f"typedef {tiles.choose_mma(dtypes.bfloat16, target)}<{dtype}> Mma;")
    if is_copied(call):
        for name, number in in_memory(call).items():
            io.address(name, number)


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Call.of(Io(job))
    choice = _choose(call, target, operands.mask_sources(Io(job), call.pack))
    assert choice is not None
    (tiling, sources, shared_bytes), parts = choice, call.params.get("parts", 1)
    blocks = _blocks(call, tiling) * parts
    steps = 1 if parts > 1 else call.keys_per_sequence // _MIN_SPLIT_KEYS[planes(call) > 1]
    room = capacity(shared_bytes, target)
    for kv_splits, conditions in split_kv.cluster_splits(blocks, room, steps, target):
        io = Io(job)
        declare(io, call, target, sources)
        io.constants(TILE=tiling.tile, STAGES=tiling.stages, WARPGROUPS=tiling.warpgroups)
        io.constants(PACK=call.pack, KV_SPLITS=kv_splits, PARTS=parts)
        io.constants(STORES_LSE=len(io.call.results) > 1, PERSISTENT=False)
        io.constants(RESULT_COLUMNS=accumulated(call.head_dims[1]))
        batch, heads, queries, _ = call.x.q.shape
        shape = (parts * batch * heads, queries, call.head_dims[1])
        tiles.output(io, 0, shape, call.head_dims[1])
        for number in range(1, len(io.call.results)):
            io.output(number, shape[:2])
        spec = io.spec(
            "attention",
            blocks * kv_splits,
            tiling.warpgroups * tiles.WARPGROUP_THREADS,
            header="attention/flash_fwd.cuh",
            cluster=kv_splits,
            shared_bytes=split_kv.spread(shared_bytes, blocks, kv_splits, SPREAD, target),
            min_blocks_per_sm=tiling.min_blocks_per_sm,
            flops=2 * call.pairs * sum(call.head_dims),
        )
        spec.conditions += conditions
        yield spec
