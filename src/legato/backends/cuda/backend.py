"""What the compiler needs to know of a GPU model. Nothing here needs a GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import Kernel, Variant, finish
from legato.backends.cuda.codegen.maps import map_specs
from legato.backends.cuda.codegen.reductions import reduction_specs
from legato.backends.cuda.kernels.attention import decode_large_head, flash, flash_decode
from legato.backends.cuda.kernels.conv import implicit_gemm
from legato.backends.cuda.kernels.fft import fft, mel
from legato.backends.cuda.kernels.gemm import gemv
from legato.backends.cuda.kernels.linalg import trsm
from legato.backends.cuda.kernels.recurrent import gated_delta, lstm_gru
from legato.backends.cuda.kernels.scan_sort import scan, sort
from legato.backends.cuda.target import PORTABLE_CLUSTER, Target
from legato.compiler.backend import Costs, Implementation, Library, Template, UnfusedKernel
from legato.compiler.fusion.tasks import GemmCall, Job, LibraryGemm, TemplateCall, UnfusedCall
from legato.ir import dim, dtypes
from legato.ir.graph import Node, Op, Params
from legato.loops.nest import normalize
from legato.ops.core.custom import CustomOp
from legato.ops.core.tracing import types_of
from legato.ops.linalg.matmul import gemm_p, is_thin, matmul_p
from legato.ops.linalg.triangular import solve_lower_p
from legato.ops.nn.attention import attention_forward_p, attention_gradient_p, attention_p
from legato.ops.nn.norm_linear import projections_p
from legato.ops.nn.recurrent.lstm_gru import recurrence_p
from legato.ops.reduce.cumulative import prefix_p
from legato.ops.reduce.sort_keys import merge_runs_p, sort_tiles_p

OLDEST_ARCH = 75
_ACCEPTORS: dict[Op, Callable[[Node], Template | None]] = {
    prefix_p: scan.accept,
    sort_tiles_p: sort.accept,
    merge_runs_p: sort.accept,
}
_TEMPLATES = {
    "gemv": gemv.spec,
    **dict.fromkeys(mel.NAMES.values(), mel.spec),
    **dict.fromkeys(gated_delta.NAMES.values(), gated_delta.spec),
    "attention": flash.spec,
    "attention_gradient": flash.spec,
    "decode_attention": flash_decode.spec,
    "prefix": scan.spec,
    "recurrence": lstm_gru.spec,
    "sort_tiles": sort.spec_tiles,
    "merge_runs": sort.spec_merge,
}
# These have variants for different sizes.
_VARIED_TEMPLATES = {
    **dict.fromkeys(implicit_gemm.NAMES.values(), implicit_gemm.specs),
    **dict.fromkeys(fft.NAMES.values(), fft.specs),
    "wide_attention": decode_large_head.specs,
}


def tensor_core_dtypes(arch: int) -> tuple[dtypes.DType, ...]:
    return (dtypes.bfloat16, dtypes.float16) if arch >= 80 else (dtypes.float16,)


@dataclass(frozen=True)
class CudaBackend:
    #: The compute capability, as 90 for sm_90.
    arch: int
    max_cluster: int = PORTABLE_CLUSTER
    costs: Costs = Costs(launch=3e7, byte=8)  # noqa: RUF009

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    @property
    def target(self) -> Target:
        return Target.of(self.arch, self.max_cluster)

    @property
    def _library(self) -> Library:
        # NVIDIA's bug 6040940: on these GPUs cuBLAS 13.1 to 13.6 may read beyond a small operand
        # whose matrices overlap. It names no algorithm, so such an operand is made dense. A plan
        # serves any version of the library, so this does not depend on the one installed.
        return Library(joins=True, min_overlapping_bytes=(1 << 20) * (self.arch in (120, 121)))

    def select(self, node: Node) -> Implementation | None:
        if node.op is matmul_p:
            if not self._has_product(node):
                return None
            return gemv.accept(node, self.target) or self._library
        if node.op is projections_p:
            return gemv.accept(node, self.target)
        if node.op is gemm_p:
            # cuBLASLt has its epilogues for all sizes only in these types.
            real = dtypes.widened(node.output.type.dtype) == dtypes.float32
            unbatched = dim.same(dim.product(node.output.type.shape[:-2]), 1)
            summed = dim.at_least(node.inputs[0].type.shape[-1], 1)
            served = real and unbatched and summed and self._has_product(node)
            return self._library if served else None
        if isinstance(node.op, CustomOp):
            return (
                UnfusedKernel() if node.op.kernel_for(types_of(node.inputs), node.params) else None
            )
        if node.op is attention_p:
            few = flash_decode.accept(node) or decode_large_head.accept(node, self.target)
            return few or flash.accept(node, self.target)
        if node.op in (attention_forward_p, attention_gradient_p):
            return flash.accept(node, self.target)
        for family in (implicit_gemm, gated_delta, fft, mel):
            if node.op in family.NAMES:
                return family.accept(node, self.target)  # type: ignore[no-any-return]
        if node.op is recurrence_p:
            return lstm_gru.accept(node, self.target)
        if node.op is solve_lower_p:
            return UnfusedKernel()
        return _ACCEPTORS[node.op](node) if node.op in _ACCEPTORS else None

    def _has_product(self, node: Node) -> bool:
        a, b = (value.type for value in node.inputs[:2])
        if not dtypes.is_inexact(a.dtype):
            return False
        if dtypes.is_half(a.dtype) and a.dtype not in tensor_core_dtypes(self.arch):
            return False
        # A batch of vector products is a reduction, and fuses as one.
        return not is_thin(a, b) or dim.same(dim.product(a.shape[:-2]), 1)

    def lower(self, job: Job) -> Kernel | LibraryGemm:
        work = job.work
        if isinstance(work, GemmCall):
            return LibraryGemm("cublaslt", work, job.inputs[0].dtype, job.outputs[0].dtype)
        if isinstance(work, TemplateCall):
            if specs := _VARIED_TEMPLATES.get(work.template.name):
                return finish(job, specs(job, self.target))
            return finish(job, [_TEMPLATES[work.template.name](Io(job), self.target)])
        if isinstance(work, UnfusedCall):
            return _dense(job, work.op, dict(work.params))
        nest = normalize(work)
        return finish(job, reduction_specs(nest, self.target) if nest.columns else map_specs(nest))


def _dense(job: Job, op: Op, params: Params) -> Kernel:
    if not isinstance(op, CustomOp):
        return finish(job, trsm.specs(job, **params))
    kernel = op.kernel_for(job.inputs, params)
    assert kernel is not None
    sizes = tuple(kernel.sizes)
    return Kernel(
        (Variant(kernel.name, kernel.source, sizes, kernel.blocks, kernel.threads, ours=False),)
    )
