"""When FlashAttention serves a gradient of attention, and with what tiles."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.attention import decompositions, flash, operands, split_kv
from legato.backends.cuda.kernels.attention.operands import Call, MaskSource
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES, Decomposition, Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Node

# The channels of the keys' and the values' gradients that a block has registers for. Planes take
# twice the registers.
KEY_CHANNELS = 128
# After the cotangent, a gradient takes these for each query.
_SUMMARIES = ("row_max", "log_sum", "mean")
# The GEMMs of each pair of a query and a key.
_GEMMS = {"scores": 2, "queries": 3, "keys": 4}
# A block of a split takes at least this many rows of the other side: in 16 bits, and in float32.
_MIN_SPLIT_ROWS = (256, 32)


class _Tiling(NamedTuple):
    #: The rows of the other side that a block meets at a time.
    tile: int
    min_blocks_per_sm: int = 1


def _part(call: Call) -> int:
    """The channels of the result that one block computes."""
    channels = flash.accumulated(max(call.head_dims))
    most = KEY_CHANNELS // min(flash.planes(call), 2)
    if call.params["of"] != "keys" or channels <= most:
        return channels
    return math.gcd(flash.padded(channels), most)


def summary_bytes(tile: int) -> int:
    return 4 * len(_SUMMARIES) * tile + VECTOR_BYTES


def mask_bytes(call: Call, tile: int, sources: Sequence[MaskSource]) -> int:
    """For a warpgroup."""
    queries, keys = (tile, 16) if call.params["of"] == "keys" else (16, tile)
    return sum(x.shared_bytes(queries, keys) for x in sources)


def _shared_bytes(call: Call, tiling: _Tiling, sources: Sequence[MaskSource]) -> int:
    row_bytes = 4 * flash.planes(call) * flash.padded(max(call.head_dims))
    held = row_bytes * (tiles.WARPGROUP_ROWS + 2 * tiling.tile) + 2 * summary_bytes(tiling.tile)
    held += mask_bytes(call, tiling.tile, sources)
    return max(held, tiles.staging_bytes(1, _part(call)))


def _tilings(call: Call, target: Target, sources: Sequence[MaskSource]) -> list[_Tiling]:
    """In order of preference."""
    if flash.planes(call) > 1:
        return [_Tiling(32)]
    is_small = target.has_wgmma and max(call.head_dims) <= 64 and flash.is_copied(call)
    return [_Tiling(64, flash.MAX_BLOCKS_PER_SM if is_small else 1), _Tiling(32)]


def _choose(
    call: Call, target: Target, sources: Sequence[MaskSource] = ()
) -> tuple[_Tiling, Sequence[MaskSource], int] | None:
    tilings = _tilings(call, target, sources)
    return flash.first_that_fits(tilings, sources, functools.partial(_shared_bytes, call), target)


def accept(node: Node, target: Target) -> Template | Decomposition | str:
    call = Call.of(node)
    if problem := flash.unsupported(call, target):
        return problem
    if node.params["of"] == "scores" and (flash.planes(call) > 1 or call.x.cu_queries is not None):
        return "gives no gradient for a mask in float32, or of packed sequences"
    if not _choose(call, target):
        return "has no tile that fits the shared memory"
    return decompositions.whole_vectors(node) or flash.template("attention_gradient", call)


def flops(call: Call) -> Size:
    return _GEMMS[call.params["of"]] * call.pairs * sum(call.head_dims)


def declare(io: Io, call: Call, target: Target, sources: Sequence[MaskSource]) -> None:
    """What `flash_bwd_steps.cuh` needs, but for the tiling and the outputs."""
    flash.declare(io, call, target, sources)
    of, finds_mean = call.params["of"], call.params.get("finds_mean", False)
    io.constants(OF_KEYS=of == "keys", OF_SCORES=of == "scores", FINDS_MEAN=finds_mean)
    io.constants(WIDE=flash.padded(max(call.head_dims)))
    for name, number in zip(_SUMMARIES, call.gradient_numbers[1:], strict=True):
        if call.types[number].ndim == 3:
            io.load(f"load_{name}", number, call.x.q.shape[:3])


def _declare_results(io: Io, call: Call) -> None:
    for number, result in enumerate(io.call.results):
        shape = (result.shape[0] * result.shape[1], *result.shape[2:])
        if result.ndim == 3:
            io.output(number, shape)
        elif call.params["of"] == "scores":
            io.output(number, shape, 1 + dim.same(shape[2] % 2, 0))
        else:
            tiles.output(io, number, shape, int(shape[2]))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Call.of(Io(job))
    choice = _choose(call, target, operands.mask_sources(Io(job), 1))
    assert choice is not None
    (tiling, sources, shared_bytes), of, part = choice, call.params["of"], _part(call)
    (batch, heads, queries, _), (_, key_heads, keys, _) = call.x.q.shape, call.x.k.shape
    own_heads, own = (key_heads, keys) if of == "keys" else (heads, queries)
    others = heads // key_heads * queries if of == "keys" else keys
    others = others if call.x.cu_queries is None else others // call.x.sequences
    parts = -(-max(call.head_dims) // part)
    blocks = batch * own_heads * flash.row_tiles(call, own, tiles.WARPGROUP_ROWS) * parts
    room = flash.capacity(shared_bytes, target)
    steps = others // _MIN_SPLIT_ROWS[flash.planes(call) > 1]
    for splits, conditions in split_kv.cluster_splits(blocks, room, steps, target):
        io = Io(job)
        declare(io, call, target, sources)
        io.constants(TILE=tiling.tile, PART=part, CHANNEL_PARTS=parts, SPLITS=splits)
        io.constants(WARPGROUPS=1, PERSISTENT=False)
        _declare_results(io, call)
        spec = io.spec(
            "attention_gradient",
            blocks * splits,
            tiles.WARPGROUP_THREADS,
            header="attention/flash_bwd.cuh",
            cluster=splits,
            shared_bytes=split_kv.spread(shared_bytes, blocks, splits, flash.SPREAD, target),
            min_blocks_per_sm=tiling.min_blocks_per_sm,
            flops=flops(call),
        )
        spec.conditions += conditions
        yield spec
