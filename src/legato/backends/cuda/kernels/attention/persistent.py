"""When Hopper's persistent, warp-specialised FlashAttention kernels win, and with what tiles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.attention import flash, flash_bwd, operands
from legato.backends.cuda.kernels.attention.operands import Call, MaskSource
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.target import Target
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops.index import iterate, stride

# More slots in a ring than this hide no more latency.
_MAX_SLOTS = 8
_BARRIER_BYTES = 16 * (_MAX_SLOTS + 2)
# Where tiles differ in work, heads are sorted together until they have this many waves of them.
# More would even out the work no better, and their keys would leave the cache.
_SORTED_WAVES = 2
# The channels of a thread's store.
_STORE_WIDTH = 4


class _Tiling(NamedTuple):
    warpgroups: int
    #: The rows of the other side that a block meets at a time.
    tile: int
    #: Its time for a row, in hundredths of that of the kernel with a block for each tile.
    cost: int

    @property
    def rows(self) -> int:
        return self.warpgroups * tiles.WARPGROUP_ROWS


class _Work(NamedTuple):
    """What a launch divides among its blocks."""

    heads: Size
    rows: Size

    def items(self, tiling: _Tiling) -> Size:
        return self.heads * dim.ceildiv(self.rows, tiling.rows)

    def time(self, tiling: _Tiling, target: Target) -> Size:
        return dim.ceildiv(self.items(tiling), target.sm_count) * tiling.warpgroups * tiling.cost


_BLOCK_FOR_EACH_TILE = _Tiling(1, 64, 100)


def _has_strides(io: Io, number: int) -> bool:
    """Whether a TMA descriptor can describe an operand that is copied."""
    variables, load = iterate(io.call.operands[number].shape, "i")[0], io.call.loads[number]
    steps = (stride(load.position, variable) for variable in variables)
    return all(step is not None and dim.at_least(step, 0) for step in steps)


def _serves(io: Io, target: Target) -> bool:
    call = Call.of(io)
    if not (target.has_wgmma and flash.is_copied(call)) or "parts" in call.params:
        return False
    # TMA would also copy keys that are not the sequence's, and a NaN among those is costly.
    if any(x is not None for x in (call.x.kv_length, call.x.cu_queries, call.x.page_table)):
        return False
    is_across = any(io.stores_across(n) for n, x in enumerate(io.call.results) if x.ndim == 4)
    return not is_across and all(_has_strides(io, n) for n in flash.in_memory(call).values())


def _spec(
    io: Io,
    target: Target,
    work: _Work,
    tiling: _Tiling,
    boxes: Mapping[str, int],
    name: str,
    **options: Any,
) -> KernelSpec:
    """`boxes` has the rows that TMA copies of each operand."""
    call, items = Call.of(io), work.items(tiling)
    for operand, rows in boxes.items():
        io.tensor_map(f"copy_{operand}", operands.arrays(call)[operand], (rows, 64))
    for number, result in enumerate(io.call.results):
        batch, heads, *rest = result.shape
        io.output(number, (batch * heads, *rest), _STORE_WIDTH if result.ndim == 4 else 1)
    in_head = dim.maximum(dim.ceildiv(work.rows, tiling.rows), 1)
    together = dim.minimum(dim.ceildiv(_SORTED_WAVES * target.sm_count, in_head), work.heads)
    blocks = dim.minimum(items, target.sm_count)
    io.sizes(blocks=blocks, together=together if call.params["causal"] else 1)
    io.constants(PERSISTENT=True, WARPGROUPS=tiling.warpgroups, TILE=tiling.tile)
    threads = (tiling.warpgroups + 1) * tiles.WARPGROUP_THREADS
    spec = io.spec(f"{name}_sm90", blocks, threads, min_blocks_per_sm=1, **options)
    spec.name = name
    saved = work.time(_BLOCK_FOR_EACH_TILE, target) - work.time(tiling, target)
    spec.conditions += [saved - 1, call.x.q.shape[2] - 1, call.x.keys - 1]
    return spec


def _forward_tiling(
    call: Call, work: _Work, sources: Sequence[MaskSource], target: Target
) -> _Tiling | None:
    """Only one, since each further would be one more compile."""
    wide = flash.padded(max(call.head_dims))
    if wide > 128:
        choices = [_Tiling(2, 64, 75)]
    elif wide == 128 and flash.is_plain(call, sources):
        choices = [_Tiling(2, 128, 80), _Tiling(3, 64, 92 if call.params["causal"] else 82)]
    elif wide == 128:
        choices = [_Tiling(2, 128 if call.x.key is None else 64, 93)]
    else:
        # Small heads gain little, and only where nothing is masked. That is not worth a compile
        # that a new length might need.
        is_masked = len(call.types) > 3 or call.params["causal"] or call.params["window"]
        if is_masked or not isinstance(work.rows, int):
            return None
        choices = [_Tiling(4, 64, 87), _Tiling(3, 128, 90)]
    usual = _Work(*map(estimate, work))
    return min(choices, key=lambda tiling: int(usual.time(tiling, target)))


def _forward(io: Io, target: Target) -> KernelSpec | None:
    call = Call.of(io)
    work, sources = _Work(call.groups, call.rows), operands.mask_sources(io, call.pack)
    if not (tiling := _forward_tiling(call, work, sources, target)):
        return None
    slot = 2 * tiling.tile * flash.padded(max(call.head_dims))
    columns = flash.accumulated(call.head_dims[1])
    # Each warpgroup has its queries, a row of float32 for each warp to repair, and its mask.
    own = 2 * tiles.WARPGROUP_ROWS * flash.padded(call.head_dims[0]) + 4 * 4 * columns
    own += sum(x.shared_bytes(16, tiling.tile) for x in sources)
    rest = tiling.warpgroups * own + _BARRIER_BYTES
    # A consumer holds two, and the next two are on their way.
    if (slots := min((target.smem_per_block - rest) // slot, _MAX_SLOTS)) < 4:
        return None
    flash.declare(io, call, target, sources)
    io.constants(PACK=call.pack, KV_SPLITS=1, PARTS=1, STORES_LSE=len(io.call.results) > 1)
    io.constants(SLOTS=slots, RESULT_COLUMNS=columns)
    return _spec(
        io,
        target,
        work,
        tiling,
        dict.fromkeys("kv", tiling.tile),
        "attention",
        header="attention/flash_fwd_sm90.cuh",
        shared_bytes=rest + slots * slot,
        flops=2 * call.pairs * sum(call.head_dims),
    )


def _backward(io: Io, target: Target) -> KernelSpec | None:
    call, sources, tiling = Call.of(io), operands.mask_sources(io, 1), _Tiling(2, 64, 87)
    wide, of_keys = flash.padded(max(call.head_dims)), call.params["of"] == "keys"
    # Smaller heads gain nothing, and larger ones take several blocks.
    if wide != flash_bwd.KEY_CHANNELS or call.params["of"] == "scores":
        return None
    own, slot = 4 * wide * tiling.rows, 4 * wide * tiling.tile
    slot += of_keys * flash_bwd.summary_bytes(tiling.tile)
    rest = tiling.warpgroups * flash_bwd.mask_bytes(call, tiling.tile, sources) + _BARRIER_BYTES
    # A second slot for the block's own rows hides their latency, if it leaves the others three.
    own_slots = 1 + (rest + 2 * own + 3 * slot <= target.smem_per_block)
    rest += own_slots * own
    slots = (target.smem_per_block - rest) // slot
    flash_bwd.declare(io, call, target, sources)
    io.constants(PART=flash.accumulated(max(call.head_dims)), SPLITS=1)
    io.constants(OWN_SLOTS=own_slots, SLOTS=slots)
    batch, heads, rows, _ = (call.x.k if of_keys else call.x.q).shape
    of_k, of_q = (tiling.rows, tiling.tile) if of_keys else (tiling.tile, tiling.rows)
    return _spec(
        io,
        target,
        _Work(batch * heads, rows),
        tiling,
        {"q": of_q, "cotangent": of_q, "k": of_k, "v": of_k},
        "attention_gradient",
        header="attention/flash_bwd_sm90.cuh",
        shared_bytes=rest + slots * slot,
        flops=flash_bwd.flops(call),
    )


def forward_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    if _serves(Io(job), target) and (spec := _forward(Io(job), target)):
        yield spec
    yield from flash.specs(job, target)


def backward_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    if _serves(Io(job), target) and (spec := _backward(Io(job), target)):
        yield spec
    yield from flash_bwd.specs(job, target)
