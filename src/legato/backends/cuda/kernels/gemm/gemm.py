"""When the GEMM template serves a matmul, and the functors that copy its operands."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES, choose_mma, vector_length
from legato.backends.cuda.kernels.gemm import gemm_tiling
from legato.backends.cuda.kernels.gemm.gemm_epilogue import staged_dtype, write_epilogue
from legato.backends.cuda.kernels.gemm.gemm_tiling import BLOCK_K, Problem, Tiling
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template, Yields
from legato.compiler.fusion.strided import as_matrix
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.loops.index import Variable, unflatten
from legato.ops.core.apply import with_absent
from legato.ops.linalg.matmul import is_gemv

#: Those of a TMA descriptor.
_MAX_AXES = 5
_SM80_THREADS = 256
# Up to so many rows or multiply-adds, it is up to 1.4 times as fast as cuBLASLt. Beyond them it is
# level, or up to a fifth slower.
_FEW_ROWS, _FEW_TERMS = 128, 1 << 30
# The longest K for a result so small that SMs idle even when K is split, and that result's size.
_MAX_DEPTH, _MIN_RESULTS_PER_SM = 4096, 512
# An MMA that runs on into the next step holds its stage longer, which a short ring cannot spare.
_MIN_STAGES_TO_LAG = 4
#: The operands that an FP8 GEMM has between its first and its bias.
ROW_SCALES, SCALES = 1, 2


def library_yields(matmul: Node, target: Target) -> Yields:
    """When this GEMM is quicker than cuBLASLt with the kernels that would follow it."""
    a, b = (value.type for value in matmul.inputs)
    if not _serves(a, target) or target.has_tcgen05 or is_gemv(a, b):
        return "never"
    # cuBLASLt has only slow kernels for rows that are not whole vectors.
    matrices = [as_matrix(value)[1] for value in matmul.inputs]
    pitches = [b.shape[-1], *(x for m in matrices for x in (m.offset, m.leading, m.batch_stride))]
    is_odd = any(isinstance(pitch, int) and pitch % vector_length(a.dtype) for pitch in pitches)
    if is_odd:
        return "always"
    sizes = dim.product(a.shape[:-2]), *a.shape[-2:], b.shape[-1]
    batch, m, k, n = (dim.bounds(size)[1] for size in sizes)
    # cuBLASLt can split K more ways than a cluster has blocks.
    if k > _MAX_DEPTH and batch * max(m, 64) * n < target.sm_count * _MIN_RESULTS_PER_SM:
        return "never"
    # A small one's time is mostly latency, of which PDL and weights fetched early hide a part.
    is_small = (m <= _FEW_ROWS or batch * m * k * n <= _FEW_TERMS) and math.isfinite(k * n)
    return "always" if is_small and target.has_wgmma else "to an epilogue"


def _serves(a: TensorType, target: Target) -> bool:
    return dtypes.is_half(a.dtype) and target.has_cp_async and a.ndim <= _MAX_AXES


def accept(node: Node, target: Target) -> Template | str:
    """The compiler aligns the operands' rows."""
    if not _serves(node.inputs[0].type, target):
        return f"needs fp16 or bf16, sm_80, and up to {_MAX_AXES} axes"
    _, _, *weights = with_absent(range(len(node.inputs)), node.params.get("absent", ()))
    widths = [node.inputs[n].type.shape[-1 if node.params["mn_major"][1] else -2] for n in weights]
    if not all(isinstance(width, int) and width % BLOCK_K == 0 for width in widths[:-1]):
        return f"needs each of several weights to have a multiple of {BLOCK_K} columns"
    return Template(
        "gemm", reuse=(1,) * len(node.inputs), copied=(0, *weights), pairs=True, keeps_result=True
    )


def specs(
    job: Job, target: Target, write_scales: Callable[[Io], None] | None = None
) -> Iterator[KernelSpec]:
    problem = _problem(Io(job), target)
    tilings = gemm_tiling.choose(problem, target)
    times = [tiling.time(problem, target) for tiling in tilings]
    for number, tiling in enumerate(tilings):
        io = Io(job)
        if write_scales:
            write_scales(io)
        spec = _spec(io, problem, tiling, target)
        spec.conditions += [later - times[number] for later in times[number + 1 :]]
        yield spec


def _problem(io: Io, target: Target) -> Problem:
    a_mn_major, b_mn_major = _mn_major(io)
    *batch, m, n = io.call.result.shape
    sizes = dim.product(batch), m, n, io.call.operands[0].shape[-2 if a_mn_major else -1]
    # An MN-major box is a swizzle atom wide. A box lies in one weight, and narrow ones are slow.
    is_joined = len(_operands(io)[1]) > 1
    grain = BLOCK_K if b_mn_major or not target.has_wgmma else 32 if is_joined else 16
    problem = Problem(*sizes, staged_dtype(io), io.call.paired, io.stores_across(), grain)
    if not _is_fp8(io):
        return problem
    has_groups = not dim.same(io.call.operands[SCALES].shape[0], 1)
    return replace(problem, is_fp8=True, has_groups=has_groups)


def _is_fp8(io: Io) -> bool:
    return io.call.operands[0].dtype in dtypes.FLOAT8


def _mn_major(io: Io) -> tuple[bool, bool]:
    of_a, of_b = dict(io.call.params).get("mn_major", (False, False))
    return of_a, of_b


def _operands(io: Io) -> tuple[int | None, list[int]]:
    """The numbers of the bias and of the weights."""
    absent = dict(io.call.params).get("absent", ())
    first = SCALES + 1 if _is_fp8(io) else 1
    bias, *weights = with_absent(range(len(io.call.operands)), absent)[first:]
    return bias, weights


def _spec(io: Io, problem: Problem, tiling: Tiling, target: Target) -> KernelSpec:
    stages, blocks = tiling.stages(problem, target), tiling.blocks(problem, target)
    dtype = io.call.operands[0].dtype
    io.line(f"typedef {choose_mma(dtype, target)}<{dtype_tag(dtype)}> Mma;")
    io.constants(M=tiling.m, N=tiling.n, STAGES=stages, LAG=stages >= _MIN_STAGES_TO_LAG)
    io.constants(WARPGROUPS=tiling.warpgroups, THREADS=tiling.threads, PERSISTENT=tiling.persistent)
    io.constants(MULTICAST=tiling.multicast, K_SPLITS=tiling.k_splits, PAIRED=problem.paired)
    io.sizes(batch=problem.batch, rows=problem.m, columns=problem.n)
    io.sizes(steps=problem.steps, blocks=blocks)
    _write_operands(io, problem, tiling, target)
    write_epilogue(io, tiling.staged(problem), problem.paired)
    name, header = ("fp8_gemm", "fp8_sm90") if problem.is_fp8 else ("gemm", "gemm_sm90")
    spec = io.spec(
        name if target.has_wgmma else "gemm_sm80",
        blocks,
        tiling.threads if target.has_wgmma else _SM80_THREADS,
        header=f"gemm/{header if target.has_wgmma else 'gemm_sm80'}.cuh",
        cluster=tiling.cluster,
        shared_bytes=tiling.shared_bytes(problem, target),
        min_blocks_per_sm=tiling.blocks_per_sm,
        flops=dim.product(problem.sizes) * (2 << problem.paired),
    )
    spec.name = io.call.template.name
    return spec


def _write_operands(io: Io, problem: Problem, tiling: Tiling, target: Target) -> None:
    (bias, weights), (a_mn_major, b_mn_major) = _operands(io), _mn_major(io)
    box_m = BLOCK_K if a_mn_major else tiling.m
    # Rows that TMA does not copy hold anything, and give only rows that are not stored.
    is_short = target.has_wgmma and not a_mn_major
    rows = dim.maximum(dim.minimum(problem.m, box_m), 1) if is_short else box_m
    io.sizes(copied_rows=rows if is_short else tiling.m)
    box_n = tiling.n >> (problem.paired or tiling.multicast > 1)
    if b_mn_major or len(weights) > 1 or not target.has_wgmma:
        box_n = math.gcd(tiling.n >> problem.paired, BLOCK_K)
    io.constants(A_MN_MAJOR=a_mn_major, B_MN_MAJOR=b_mn_major, BOX_M=box_m, BOX_N=box_n)
    prefetched = [*weights, *[SCALES] * problem.is_fp8]
    io.constants(INVARIANT=all(map(io.is_invariant, prefetched)), HAS_BIAS=bias is not None)
    io.constants(SEVERAL_WEIGHTS=len(weights) > 1)
    _write_copy(io, "a", [0], a_mn_major, rows, target)
    _write_copy(io, "b", weights, b_mn_major, box_n, target)
    if bias is not None:
        io.load("load_bias", bias, io.call.operands[bias].shape, widen=False)
    bias_dtype = dtypes.float32 if bias is None else io.call.operands[bias].dtype
    io.line(f"typedef {dtype_tag(bias_dtype)} BiasDtype;")


def _write_copy(
    io: Io, name: str, operands: Sequence[int], mn_major: bool, box: Size, target: Target
) -> None:
    """`copy_NAME(to, batch, mn, k)`, over `operands` side by side along M or N."""
    shapes = [io.call.operands[operand].shape for operand in operands]
    batch = unflatten(Variable("batch", dim.product(shapes[0][:-2])).value, shapes[0][:-2])
    extents = (shape[-1 if mn_major else -2] for shape in shapes[:-1])
    starts: list[Size] = [*itertools.accumulate(extents, initial=0)]
    copies, rows = [], BLOCK_K if mn_major else box
    for operand, shape, start in zip(operands, shapes, starts, strict=True):
        own, mn = f"operand{operand}", f"mn - {start}"
        row, column = ("k", mn) if mn_major else (mn, "k")
        at = ", ".join([*map(io.index, batch), row, column])
        if target.has_wgmma:
            io.tensor_map(
                own, operand, (rows, ATOM_BYTES // io.call.operands[operand].dtype.itemsize)
            )
            copy = f"{own}(to, {at})"
        else:
            io.address(own, operand, row_axis=len(shape) - 2)
            left = f"{io.index(shape[-2])} - ({row}), {io.index(shape[-1])} - ({column})"
            copy = (
                f"lg::gemm_sm80::copy_box<{rows}>(to, {own}() + {own}({at}), {own}_pitch(), {left})"
            )
        copies.append(f"if (mn >= {start}) {copy};" if start else f"{copy};")
    to = "TmaTarget" if target.has_wgmma else "u32"
    body = " else ".join(reversed(copies))
    io.line(f"LG_FN void copy_{name}({to} to, idx batch, idx mn, idx k) const {{ {body} }}")
