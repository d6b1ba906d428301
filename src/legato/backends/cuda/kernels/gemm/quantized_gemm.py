"""When the GEMM serves a matmul by quantised weights, and the functors that copy its operands."""

import itertools
from collections.abc import Iterator, Sequence

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES, choose_mma
from legato.backends.cuda.kernels.gemm import fp8, quantized_tiling, quantized_weights
from legato.backends.cuda.kernels.gemm.gemm_epilogue import staged_dtype, write_epilogue
from legato.backends.cuda.kernels.gemm.gemm_tiling import BLOCK_K
from legato.backends.cuda.kernels.gemm.quantized_tiling import Problem, Tiling
from legato.backends.cuda.kernels.gemm.quantized_weights import Weight
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.graph import Node, TensorType
from legato.ops.linalg.fp8_matmul import fp8_matmul

NAME = "quantized_gemm"
# The rows of the weights that TMA copies at a time, which must lie in one matrix.
_BOX_N = 64
_WIDEST_TILE = 256
# With more rows the MMAs take most of the time. That repays rounding x to FP8 or, where mma.sync is
# slow, dequantising the weights for cuBLASLt.
_MAX_MEMORY_BOUND_ROWS = 256


def _formats(x: TensorType, weights: Sequence[Weight]) -> list[tuple[str, int]]:
    """Each run of weights with one format: that, and the column at which it ends."""
    ends = zip(weights, itertools.accumulate(w.columns for w in weights), strict=True)
    runs = itertools.groupby(ends, lambda pair: pair[0].format(x))
    return [(format, max(end for _, end in run)) for format, run in runs]


def decompose(node: Node, target: Target) -> Decomposition | None:
    """Where the op allows it, many rows are rounded to e4m3 too, and use the FP8 tensor cores."""
    x, (weight, *others) = node.inputs[0].type, quantized_weights.of_node(node)
    is_e4m3 = weight.qweight.dtype == dtypes.float8_e4m3fn and dim.same(weight.scales.shape[2], 1)
    if (
        not (node.params["fp8_input"] and is_e4m3)
        or others
        or quantized_weights.unsupported(node, target)
    ):
        return None
    if dim.at_least(_MAX_MEMORY_BOUND_ROWS, x.shape[0]) or fp8.why_not(
        weight.k, weight.scales.shape[1], target
    ):
        return None
    return Decomposition(fp8_matmul)


def accept(node: Node, target: Target) -> Template | str:
    """The compiler aligns the operands' rows."""
    if reason := quantized_weights.unsupported(node, target):
        return reason
    x, weights = node.inputs[0].type, quantized_weights.of_node(node)
    if target.has_tcgen05 and not dim.at_least(_MAX_MEMORY_BOUND_ROWS, x.shape[0]):
        return f"takes up to {_MAX_MEMORY_BOUND_ROWS} rows on {target.name}"
    ends = [end for _, end in _formats(x, weights)]
    if any(w.columns % _BOX_N for w in weights[:-1]) or any(n % _WIDEST_TILE for n in ends[:-1]):
        return f"needs multiples of {_BOX_N} columns in each weight, {_WIDEST_TILE} in each format"
    halves_align = len(weights) == 1 or ends[-1] % (2 * _BOX_N) == 0
    return Template(
        NAME,
        reuse=(1,) * len(node.inputs),
        copied=tuple(range(len(node.inputs))),
        pairs=len(ends) == 1 and halves_align,
        keeps_result=True,
    )


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io = Io(job)
    weights, (m, n) = quantized_weights.of_call(io.call), io.call.result.shape
    weight = min(weights, key=lambda x: x.row_bytes)
    stage_k = ATOM_BYTES * weight.k // weight.row_bytes
    problem = Problem(
        m, int(n), weight.k, stage_k, staged_dtype(io), io.call.paired, io.stores_across()
    )
    tilings = quantized_tiling.choose(problem, target)
    times = [tiling.time(problem, target) for tiling in tilings]
    for number, tiling in enumerate(tilings):
        spec = _spec(Io(job), problem, tiling, target)
        spec.conditions += [later - times[number] for later in times[number + 1 :]]
        yield spec


def _spec(io: Io, problem: Problem, tiling: Tiling, target: Target) -> KernelSpec:
    x, weights = io.call.operands[0], quantized_weights.of_call(io.call)
    io.line(f"typedef {choose_mma(x.dtype, target)}<{dtype_tag(x.dtype)}> Mma;")
    formats = (f"lg::quantized::Columns<{format}, {end}>" for format, end in _formats(x, weights))
    io.line(f"typedef lg::quantized::Formats<{', '.join(formats)}> Formats;")
    io.constants(M=tiling.m, N=tiling.n, K=problem.k, K_SPLITS=tiling.k_splits)
    io.constants(PAIRED=problem.paired, SEVERAL_WEIGHTS=len(weights) > 1, THREADS=tiling.threads)
    io.constants(INVARIANT=all(map(io.is_invariant, quantized_weights.operands(weights))))
    io.constants(**tiling.stages(problem, target))
    io.sizes(batch=1, rows=problem.m, columns=problem.n)
    _write_weights(io, weights, target)
    if target.has_wgmma:
        # Rows that TMA does not copy hold anything, and give only rows that are not stored.
        rows = dim.maximum(dim.minimum(problem.m, tiling.m), 1)
        io.sizes(copied_rows=rows)
        io.constants(X_STEPS=tiling.x_steps)
        io.tensor_map("x", 0, (rows, BLOCK_K))
    else:
        io.address("x", 0)
    write_epilogue(io, tiling.staged(problem), problem.paired)
    name = f"{NAME}_sm{90 if target.has_wgmma else 80}"
    spec = io.spec(
        name,
        tiling.blocks(problem),
        tiling.threads,
        header=f"gemm/{name}.cuh",
        cluster=tiling.k_splits,
        shared_bytes=tiling.shared_bytes(problem, target),
        min_blocks_per_sm=tiling.blocks_per_sm,
        flops=problem.m * problem.n * problem.k * (2 << problem.paired),
    )
    spec.name = NAME
    return spec


def _write_weights(io: Io, weights: Sequence[Weight], target: Target) -> None:
    """Functors over the weights side by side."""
    starts = [*itertools.accumulate((w.columns for w in weights[:-1]), initial=0)]
    columns = [f"column - {start}" for start in starts]

    def define(signature: str, statements: Sequence[str]) -> None:
        cases = [
            f"if (column >= {n}) {x};" if n else f"{x};"
            for n, x in zip(starts, statements, strict=True)
        ]
        io.line(f"LG_FN {signature} const {{ {' else '.join(reversed(cases))} }}")

    addresses = list(
        map(quantized_weights.declare_addresses, [io] * len(weights), weights, columns)
    )
    define("const void* scales(idx column, idx group)", [f"return {x}" for _, x in addresses])
    if not target.has_wgmma:
        define("const void* qweight(idx column)", [f"return {x}" for x, _ in addresses])
        return
    copies = []
    for number, (weight, column) in enumerate(zip(weights, columns, strict=True)):
        width = ATOM_BYTES // weight.qweight.dtype.itemsize
        io.tensor_map(f"box{number}", weight.operand, (_BOX_N, width))
        copies.append(f"box{number}(to, {column}, stage * {width})")
    define("void copy_weights(TmaTarget to, idx column, idx stage)", copies)
