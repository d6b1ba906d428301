"""When the mel kernels serve a filter bank, and what they are told of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.fft import stockham
from legato.backends.cuda.kernels.fft.stockham import BlockPlan
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim, dtypes
from legato.ir.graph import Node, TensorType
from legato.ops.core.tracing import types_of
from legato.ops.signal.mel import (
    MAX_TILE_FRAMES,
    frame_count,
    mel_energy_p,
    mel_to_filters_p,
    mel_to_samples_p,
    tile_frames,
)

NAMES = {
    mel_energy_p: "mel",
    mel_to_samples_p: "mel_to_samples",
    mel_to_filters_p: "mel_to_filters",
}
_MIN_ROWS = 8
# Accumulators of the filters' gradient that a thread holds.
_ACCUMULATORS = 48
# Values that a thread moves at once in shared memory.
_ALIGNED = 4
# Fusion should compute nothing into the window, filters and bands, which every frame reads.
_OFTEN = 1024


def _plan(
    name: str, operands: Sequence[TensorType], params: Mapping[str, Any], target: Target
) -> BlockPlan | None:
    x, window, filters, _ = operands[-4:]
    (n_fft,), mels, dtype = window.shape, filters.shape[0], dtypes.complex_of(x.dtype)
    if not (isinstance(n_fft, int) and isinstance(mels, int)) or n_fft % 2 or params["hop"] > n_fft:
        return None
    if params["power"] < 1:  # The kernels square magnitudes, whose small powers would be lost.
        return None
    tile, passes = tile_frames(window), stockham.radices(n_fft // 2, dtype)
    frames = estimate(x.shape[0] * frame_count(x, window, params["hop"]))
    # A short input is bound by latency, and is done soonest if no SM has two blocks.
    one_wave = max(int(dim.power_of_two(-(-frames // target.sm_count))), min(_MIN_ROWS, tile))
    # Only the forward kernel's result does not depend on the size of a tile.
    choices = [one_wave] * (name == "mel" and one_wave <= min(2 * tile, MAX_TILE_FRAMES)) + [tile]
    staged = {"mel": 0, "mel_to_samples": n_fft // 2 + 1 + mels, "mel_to_filters": mels}[name]
    for rows in choices:
        room = target.smem_per_block - (staged * rows + _ALIGNED) * x.dtype.itemsize
        plan = passes and stockham.plan_block(
            n_fft // 2, dtype, passes, rows, room, kept=True, pairs_across=True
        )
        if plan:
            return plan
    return None


def accept(node: Node, target: Target) -> Template | str:
    name = NAMES[node.op]  # type: ignore[index]
    fits = _plan(name, types_of(node.inputs), node.params, target)
    if not fits:
        return "needs an even n_fft that fits one block, a hop no longer, and a power of at least 1"
    return Template(name, reuse=(1, 1, *[_OFTEN] * 3)[-len(node.inputs) :])


def spec(io: Io, target: Target) -> KernelSpec:
    name, params, operands = io.call.template.name, dict(io.call.params), io.call.operands
    plan = _plan(name, operands, params, target)
    assert plan is not None
    x, window, filters, _ = operands[-4:]
    hop, power, mels = params["hop"], params["power"], int(filters.shape[0])
    frames = frame_count(x, window, hop)
    tiles = dim.ceildiv(frames, plan.rows)
    io.constants(HOP=hop, MELS=mels, POWER=power if power in (1, 2) else 0)
    io.line(f"static constexpr f64 HALF_POWER = {power / 2!r};")
    io.sizes(frames=frames, tiles=tiles, samples=(frames - 1) * hop + 2 * plan.n)
    functors = (("cotangent", 1), ("sample", 1), ("window", 2), ("filter", 1), ("band", 2))
    for operand, (what, width) in enumerate(functors[-len(operands) :]):
        io.load(f"load_{what}", operand, operands[operand].shape, width)
    io.store(io.call.result.shape)

    blocks, spare, staged = x.shape[0] * tiles, 2 * plan.buffer, 0
    if name == "mel_to_samples":
        spare, staged = max(spare, mels * plan.rows), plan.n + 1
    if name == "mel_to_filters":
        staged = min(mels, max(_ACCUMULATORS // (plan.n // plan.threads + 1), 1))
        io.constants(CHUNK=staged)
        io.sizes(all_tiles=blocks, each=dim.ceildiv(blocks, io.call.result.shape[0]))
        blocks = io.call.result.shape[0] * -(-mels // staged)
    spare += -spare % _ALIGNED
    io.constants(SPARE=spare)
    return plan.spec(io, name, "mel", blocks, (spare + staged * plan.rows) * x.dtype.itemsize)
