"""When the templates serve the gated delta rule and its chunked steps, and their launch sizes."""

import math
from typing import Any

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, Op, TensorType
from legato.ops.core.tracing import types_of
from legato.ops.nn.recurrent.gated_delta import FEW_TOKENS, NORM_EPS, delta_rule_p
from legato.ops.nn.recurrent.gated_delta_chunked import (
    CHUNK,
    PART,
    delta_gradients_p,
    delta_prepare_p,
    delta_sweep_p,
)

NAMES: dict[Op, str] = {
    delta_rule_p: "delta_steps",
    delta_prepare_p: "delta_prepare",
    delta_sweep_p: "delta_sweep",
    delta_gradients_p: "delta_gradients",
}
#: The operands of each chunked template that it copies, in order.
_COPIED = {
    "delta_prepare": ("q", "k", "factors"),
    "delta_sweep": ("q", "k", "v", "factors", "inverse", "scores"),
    "delta_gradients": ("q", "k", "cotangent", "u", "y", "states", "later", "factors"),
}
_HEADERS = {
    "delta_prepare": "recurrent/delta_chunk_prepare.cuh",
    "delta_sweep": "recurrent/delta_chunk_state.cuh",
    "delta_gradients": "recurrent/delta_chunk_bwd.cuh",
}
_GIVES = ("outputs", "states", "cotangents")

# The rows of the state that a thread has registers for: what it aims for, and the most.
_ROWS = 16
_MAX_ROWS = 32
# Small blocks spread one sequence's heads over the device.
#: Those of `delta_steps` without packing. The last is the state.
STEP_OPERANDS = 6
_STEP_THREADS = 64
# The key channels for which a block has registers in the chunked templates.
_MAX_KEY_DIM = 128
_TILE_BYTES = CHUNK * tiles.ATOM_BYTES
_FACTOR_BYTES = 5 * CHUNK * 4


def _has_tiles(q: TensorType, others: list[Size], target: Target) -> bool:
    whole_vectors = all(isinstance(n, int) and n > 0 and n % 8 == 0 for n in (q.shape[3], *others))
    fits = whole_vectors and q.shape[3] <= _MAX_KEY_DIM
    return fits and target.has_cp_async and dtypes.is_half(q.dtype)


def accept(node: Node, target: Target) -> Template | str:
    name, operands = NAMES[node.op], types_of(node.inputs)
    q = operands[0]
    if name == "delta_steps":
        return _accept_steps(operands, target)
    copied = _COPIED[name]
    factors, value_dim = (
        operands[copied.index("factors")],
        operands[2].shape[3:4] * (len(copied) > 3),
    )
    fixed = all(isinstance(n, int) and n > 0 for n in (q.shape[2], factors.shape[1]))
    if not (
        fixed and _has_tiles(q, list(value_dim), target) and dim.same(factors.shape[-1], CHUNK)
    ):
        return f"needs sm_80, fp16 or bf16, channels in eights, and keys of up to {_MAX_KEY_DIM}"
    # A block reads its part of the first state before it writes that of the last.
    in_place = ((len(copied), len(node.outputs) - 1),) * (node.params.get("gives") == "outputs")
    return Template(name, (1,) * len(operands), tuple(range(len(copied))), in_place)


def _accept_steps(operands: list[TensorType], target: Target) -> Template | str:
    q, _, v, _, _, state, *bounds = operands
    if state.dtype != dtypes.float32 or not all(
        isinstance(n, int) and n > 0 for n in (q.shape[2], *state.shape[1:])
    ):
        return "needs a float32 state of a fixed size"
    few = dim.at_least(FEW_TOKENS * (state.shape[0] if bounds else 1), q.shape[1])
    if q.shape[3] > 32 * _MAX_ROWS:
        return f"takes up to {32 * _MAX_ROWS} key channels"
    if not few and _has_tiles(q, [v.shape[3]], target):
        return "leaves a long sequence to the chunked kernels"
    shared = estimate(v.size) / max(estimate(q.size), 1) * estimate(q.shape[3]) / 4
    return Template(
        "delta_steps", (shared, shared, 8, *[32] * 2, *[1] * (1 + len(bounds))), in_place=((5, 1),)
    )


def steps_spec(io: Io, threads: int = _STEP_THREADS, prefetches: bool = False) -> KernelSpec:
    """With `prefetches`, it loads the state before it waits."""
    (q, _, v, _, _, state, *bounds), params = io.call.operands, dict(io.call.params)
    sequences, heads, key_dim, value_dim = state.shape[0], *map(int, state.shape[1:])
    width = math.gcd(value_dim, 4)
    lanes = next(n for n in (4, 2, 1) if n == 1 or key_dim <= 32 // n * _ROWS)
    lanes = min(lanes, next_power_of_two(value_dim // width))
    each = next_power_of_two(-(-key_dim * lanes // 32))
    vec = math.gcd(key_dim, each, tiles.vector_length(q.dtype))
    io.constants(LANES=lanes, WIDTH=width, EACH=each, VEC=vec, KEY_DIM=key_dim, VALUE_DIM=value_dim)
    io.constants(THREADS=threads, VALUE_HEADS=heads, HEADS_PER_KEY=heads // q.shape[2])
    io.constants(PACKED=bool(bounds), L2NORM=params["l2norm"], SINGLE=dim.same(q.shape[1], 1))
    io.constants(INVARIANT=prefetches)
    io.sizes(sequences=sequences, tokens=q.shape[1])
    io.scalar("scale", params["scale"])
    io.scalar("eps", NORM_EPS)
    widths = {"q": vec, "k": vec, "v": width, "g": 1, "beta": 1, "state": width, "bounds": 1}
    for number, (x, name) in enumerate(zip(io.call.operands, widths, strict=False)):
        io.load(f"load_{name}", number, x.shape, widths[name])
    io.output(0, v.shape, width)
    io.output(1, state.shape, width)
    warps = sequences * heads * -(-value_dim // (width * lanes))
    blocks = dim.ceildiv(warps, threads // 32)
    return io.spec("delta_steps", blocks, threads, header="recurrent/delta_recurrent.cuh")


def spec(io: Io, target: Target) -> KernelSpec:
    call, name, params = io.call, io.call.template.name, dict(io.call.params)
    if name == "delta_steps":
        return steps_spec(io)
    operands = dict(zip(_COPIED[name], call.operands, strict=False))
    q, (batch, heads, chunks, *_) = call.operands[0], operands["factors"].shape
    atoms = -(-int(q.shape[3]) // 64)
    for number, (operand, type) in enumerate(operands.items()):
        # The rows are the tokens of [B, T, H, D], or those of a chunk's own matrix.
        io.address(operand, number, row_axis=1 if type.ndim == 4 else 3)
    io.constants(
        KEY_DIM=q.shape[3], WIDE=64 * atoms, VALUE_HEADS=heads, HEADS_PER_KEY=heads // q.shape[2]
    )
    io.sizes(tokens=q.shape[1], chunks=chunks)
    io.scalar("scale", params["scale"])

    if name == "delta_prepare":
        widths, blocks = [8, 2], batch * heads * chunks
        shared_bytes = 2048 + 2 * tiles.staging_bytes(1, CHUNK)
    else:
        value_dim = call.operands[2].shape[3]
        io.constants(VALUE_DIM=value_dim)
        widths, blocks = [2, 2, 1], heads * dim.ceildiv(value_dim, PART)
        if name == "delta_gradients":
            blocks *= batch * chunks
            shared_bytes = (4 * atoms + 3) * _TILE_BYTES + _FACTOR_BYTES
        else:
            widths = [2, 1] if params["gives"] == "outputs" else widths
            blocks *= call.operands[len(operands)].shape[0]
            shared_bytes = _declare_sweep(io, (2 * atoms + 3) * _TILE_BYTES + _FACTOR_BYTES, target)
    for number, (result, width) in enumerate(zip(call.results, widths, strict=False)):
        io.output(number, result.shape, width)
    io.line(f"typedef Out{len(call.results) - 1} Last;")
    mma = tiles.choose_mma(q.dtype, target)
    return tiles.spec(io, _HEADERS[name], mma, blocks, 1, shared_bytes=shared_bytes)


def _declare_sweep(io: Io, stage_bytes: int, target: Target) -> int:
    """Gives its shared memory."""
    first = len(_COPIED["delta_sweep"])
    stages = min(target.smem_per_block // stage_bytes, 2)
    io.constants(STAGES=stages, GIVES=_GIVES.index(dict(io.call.params)["gives"]))
    io.constants(PACKED=len(io.call.operands) > first + 1)
    for number, name in zip(range(first, len(io.call.operands)), ("state", "bounds"), strict=False):
        io.load(f"load_{name}", number, io.call.operands[number].shape)
    return stages * stage_bytes


TEMPLATES: dict[Any, list[tuple[str, Any, Any]]] = {
    op: [(name, accept, lambda job, target: [spec(Io(job), target)])] for op, name in NAMES.items()
}
DECOMPOSITIONS: dict[Any, Any] = {}
