"""When the templates serve the gated delta rule's chunked steps, and their launch sizes."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.ops.core.tracing import types_of
from legato.ops.nn.recurrent.gated_delta_chunked import (
    CHUNK,
    PART,
    delta_gradients_p,
    delta_prepare_p,
    delta_sweep_p,
)

OPS = delta_prepare_p, delta_sweep_p, delta_gradients_p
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

# The key channels for which a block has registers in the chunked templates.
_MAX_KEY_DIM = 128
TILE_BYTES = CHUNK * tiles.ATOM_BYTES
FACTORS = 5
FACTOR_BYTES = FACTORS * CHUNK * 4


def has_tiles(q: TensorType, others: list[Size], target: Target) -> bool:
    whole_vectors = all(isinstance(n, int) and n > 0 and n % 8 == 0 for n in (q.shape[3], *others))
    fits = whole_vectors and q.shape[3] <= _MAX_KEY_DIM
    return fits and target.has_cp_async and dtypes.is_half(q.dtype)


def accept(node: Node, target: Target) -> Template | str:
    name, operands = node.op.name, types_of(node.inputs)
    q = operands[0]
    copied = _COPIED[name]
    factors, value_dim = (
        operands[copied.index("factors")],
        operands[2].shape[3:4] * (len(copied) > 3),
    )
    fixed = all(isinstance(n, int) and n > 0 for n in (q.shape[2], factors.shape[1]))
    if not (fixed and has_tiles(q, list(value_dim), target) and dim.same(factors.shape[-1], CHUNK)):
        return f"needs sm_80, fp16 or bf16, channels in eights, and keys of up to {_MAX_KEY_DIM}"
    # A block reads its part of the first state before it writes that of the last.
    in_place = ((len(copied), len(node.outputs) - 1),) * (node.params.get("gives") == "outputs")
    return Template(name, (1,) * len(operands), tuple(range(len(copied))), in_place)


def specs(job: Job, target: Target) -> list[KernelSpec]:
    io = Io(job)
    call, name, params = io.call, io.call.template.name, dict(io.call.params)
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
            shared_bytes = (4 * atoms + 3) * TILE_BYTES + FACTOR_BYTES
        else:
            widths = [2, 1] if params["gives"] == "outputs" else widths
            blocks *= call.operands[len(operands)].shape[0]
            shared_bytes = _declare_sweep(io, (2 * atoms + 3) * TILE_BYTES + FACTOR_BYTES, target)
    for number, (result, width) in enumerate(zip(call.results, widths, strict=False)):
        io.output(number, result.shape, width)
    io.line(f"typedef Out{len(call.results) - 1} Last;")
    mma = tiles.choose_mma(q.dtype, target)
    return [tiles.spec(io, _HEADERS[name], mma, blocks, 1, shared_bytes=shared_bytes)]


def _declare_sweep(io: Io, stage_bytes: int, target: Target) -> int:
    """Gives its shared memory."""
    first = len(_COPIED["delta_sweep"])
    stages = min(target.smem_per_block // stage_bytes, 2)
    io.constants(STAGES=stages, GIVES=_GIVES.index(dict(io.call.params)["gives"]))
    io.constants(PACKED=len(io.call.operands) > first + 1)
    for number, name in zip(range(first, len(io.call.operands)), ("state", "bounds"), strict=False):
        io.load(f"load_{name}", number, io.call.operands[number].shape)
    return stages * stage_bytes
