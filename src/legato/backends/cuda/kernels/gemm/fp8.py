"""When the GEMM template multiplies e4m3 operands, and the functors for their scales."""

from collections.abc import Iterator

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES
from legato.backends.cuda.kernels.gemm import gemm
from legato.backends.cuda.kernels.gemm.gemm_tiling import BLOCK_K
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Node
from legato.ops.core.apply import with_absent

NAME = "fp8_gemm"
# The second half of a gated result must start on a vector of scales.
_PAIRED_COLUMNS = 8


def why_not(k: Size, groups: Size, target: Target) -> str:
    """Why `fp8_matmul` would not run on FP8 tensor cores, or "" if it would."""
    if not target.has_fp8 or target.has_tcgen05:
        return "needs sm_89, sm_90 or sm_120"
    if not (isinstance(k, int) and k and (dim.same(groups, 1) or k // groups % ATOM_BYTES == 0)):
        return f"needs a fixed K, in one group or in groups of a multiple of {ATOM_BYTES}"
    return ""


def accept(node: Node, target: Target) -> Template | str:
    """The compiler aligns the rows of the operands and of the weights' scales."""
    a, _, scales, _, *weights = with_absent(range(len(node.inputs)), node.params.get("absent", ()))
    groups, columns = node.inputs[scales].type.shape
    if reason := why_not(node.inputs[a].type.shape[1], groups, target):
        return reason
    if not all(dim.same(node.inputs[n].type.shape[0] % BLOCK_K, 0) for n in weights[:-1]):
        return f"needs each of several weights to have a multiple of {BLOCK_K} columns"
    return Template(
        NAME,
        reuse=(1,) * len(node.inputs),
        copied=(a, scales, *weights),
        pairs=dim.same(columns % _PAIRED_COLUMNS, 0),
        keeps_result=True,
    )


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    return gemm.specs(job, target, _write_scales)


def _write_scales(io: Io) -> None:
    (m, k), groups = io.call.operands[0].shape, io.call.operands[gemm.SCALES].shape[0]
    io.constants(GROUPED=not dim.same(groups, 1), GROUP_STEPS=dim.ceildiv(k // groups, ATOM_BYTES))
    io.load("load_row_scale", gemm.ROW_SCALES, (m,))
    io.address("scales", gemm.SCALES)
