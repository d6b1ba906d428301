"""When the GEMV serves a matmul by quantised weights, and its blocks."""

from collections.abc import Sequence

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.gemm import gemv, quantized_weights
from legato.backends.cuda.kernels.gemm.quantized_weights import Weight
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES, Template
from legato.ir import dim
from legato.ir.graph import Node

NAME = "quantized_gemv"
# A thread has so many vectors of weights in flight. More would be spilled.
_VECTORS = 8
# The vectors of a column that a block takes in a step.
_STRIDE = gemv.THREADS // 8
# Each block reads all of x. With more rows than this, the GEMM is quicker from so many weights on.
_FEW_ROWS, _MANY_WEIGHTS = 4, 4 << 20


def _block_n(weights: Sequence[Weight], target: Target) -> int:
    return 32 if sum(x.columns for x in weights) >= 32 * 2 * target.enough_blocks else 16


def _blocks(weights: Sequence[Weight], target: Target) -> int:
    return sum(-(-x.columns // _block_n(weights, target)) for x in weights)


def accept(node: Node, target: Target) -> Template | str:
    """For one weight, or for a norm with its linear layers."""
    if reason := quantized_weights.unsupported(node, target):
        return reason
    x, weights = node.inputs[0].type, quantized_weights.of_node(node)
    rows = dim.bounds(x.shape[0])[1]
    if not 0 < rows <= gemv.ROW_LIMITS[0] or len(weights) != len(node.outputs):
        return f"takes up to {gemv.ROW_LIMITS[0]} rows, and gives each weight a result"
    if rows > _FEW_ROWS and any(w.columns * w.k >= _MANY_WEIGHTS for w in weights):
        return "would be slower than the GEMM"
    blocks, copied = _blocks(weights, target), quantized_weights.operands(weights)
    if node.params.get("norm") and not gemv.norm_pays(x, blocks):
        return "would be slower with the norm than without"
    return Template(NAME, reuse=(*[blocks] * copied[0], *[1] * len(copied)), copied=copied)


def declare_format(io: Io, number: int, weight: Weight) -> None:
    io.line(
        f"static LG_FN {weight.format(io.call.operands[0])} format(Out{number}) {{ return {{}}; }}"
    )


def spec(io: Io, target: Target) -> KernelSpec:
    rows, weights = io.call.operands[0].shape[0], quantized_weights.of_call(io.call)
    block_n, most = _block_n(weights, target), int(dim.bounds(rows)[1])
    shared_bytes = gemv.declare_rows(io, gemv.THREADS // 32 * most * block_n * 4)
    gemv.declare_norm(io)
    invariant = all(map(io.is_invariant, quantized_weights.operands(weights)))
    io.constants(QUANTIZED=True, M_TILES=False, INVARIANT=invariant)
    for number, weight in enumerate(weights):
        steps = min(-(-weight.row_bytes // (VECTOR_BYTES * _STRIDE)), _VECTORS * 8 // block_n)
        io.output(number, (rows, weight.columns), BLOCK_N=block_n, STEPS=steps)
        io.sizes(output=number, columns=weight.columns)
        declare_format(io, number, weight)
        qweight, scales = quantized_weights.declare_addresses(io, weight)
        own = f"const Out{number}&, idx column"
        io.line(f"LG_FN const void* qweight({own}) const {{ return {qweight}; }}")
        io.line(f"LG_FN const void* scales({own}, idx group) const {{ return {scales}; }}")
    gemv.declare_outputs(io)
    made = io.spec(
        "gemv",
        _blocks(weights, target),
        gemv.THREADS,
        header="gemm/gemv.cuh",
        min_blocks_per_sm=2,
        shared_bytes=shared_bytes,
    )
    made.name = NAME
    return made
