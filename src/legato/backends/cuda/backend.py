"""What the compiler needs to know of a GPU model. Nothing here needs a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from legato.backends.cuda.codegen import row_layouts
from legato.backends.cuda.codegen.kernel import Kernel, Variant, finish
from legato.backends.cuda.codegen.maps import map_specs, one_block_spec
from legato.backends.cuda.codegen.reductions import reduction_specs
from legato.backends.cuda.kernels import registry
from legato.backends.cuda.kernels.conv import implicit_gemm
from legato.backends.cuda.kernels.gemm import gemm
from legato.backends.cuda.kernels.linalg import trsm
from legato.backends.cuda.persistent.loops import make_persistent
from legato.backends.cuda.target import Target
from legato.compiler.backend import Costs, Implementation, Library, Splitting, UnfusedKernel
from legato.compiler.fusion.tasks import (
    GemmCall,
    Job,
    LibraryGemm,
    Persistent,
    TemplateCall,
    UnfusedCall,
)
from legato.compiler.plan import Step
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, Op, Params
from legato.loops.nest import Nest, normalize
from legato.ops.core.custom import CustomOp
from legato.ops.core.tracing import types_of
from legato.ops.linalg.matmul import gemm_p, is_gemv, matmul_p
from legato.ops.linalg.triangular import solve_lower_p

_COSTS = Costs(launch=3e7, byte=8, min_transposed=1 << 19, max_loads_first=2048)


@dataclass(frozen=True)
class CudaBackend:
    target: Target
    costs: Costs = _COSTS

    @property
    def name(self) -> str:
        return self.target.name

    @property
    def _library(self) -> Library:
        # NVIDIA's bug 6040940: on these GPUs cuBLAS 13.1 to 13.6 may read beyond a small operand
        # whose matrices overlap. It names no algorithm, so such an operand is made dense. A plan
        # serves any version of the library, so this does not depend on the one installed.
        has_bug = self.target.arch in (120, 121)
        return Library(joins=True, min_overlapping_bytes=(1 << 20) * has_bug)

    def select(self, node: Node) -> Implementation | None:
        if node.op is matmul_p:
            if not self._has_gemm(node):
                return None
            return registry.select(node, self.target) or replace(
                self._library,
                yields=gemm.library_yields(node, self.target),
                yields_to_conv=implicit_gemm.beats_library(node, self.target),
            )
        if node.op is gemm_p:
            # cuBLASLt has its epilogues for all sizes only in these types.
            real = dtypes.widened(node.output.type.dtype) == dtypes.float32
            unbatched = dim.same(dim.product(node.output.type.shape[:-2]), 1)
            summed = dim.at_least(node.inputs[0].type.shape[-1], 1)
            served = real and unbatched and summed and self._has_gemm(node)
            return self._library if served else None
        if isinstance(node.op, CustomOp):
            return (
                UnfusedKernel() if node.op.kernel_for(types_of(node.inputs), node.params) else None
            )
        if node.op is solve_lower_p:
            return UnfusedKernel()
        return registry.select(node, self.target)

    def why_expanded(self, node: Node) -> str:
        # A matmul that is no GEMM is a reduction, and loses nothing by that.
        return "" if node.op is matmul_p else "; ".join(registry.reasons(node, self.target))

    def _has_gemm(self, node: Node) -> bool:
        a, b = (value.type for value in node.inputs[:2])
        if not dtypes.is_inexact(a.dtype):
            return False
        if dtypes.is_half(a.dtype) and a.dtype not in self.target.tensor_core_dtypes:
            return False
        # A batch of GEMVs is a reduction, and fuses as one.
        return not is_gemv(a, b) or dim.same(dim.product(a.shape[:-2]), 1)

    def piece_length(self, splitting: Splitting) -> Size | None:
        return row_layouts.piece_length(splitting, self.target)

    def column_sum_blocks(self, nest: Nest, sums: int) -> int | None:
        return row_layouts.column_sum_blocks(nest, sums, self.target)

    def merge_loops(self, steps: Sequence[Step], declined: list[str]) -> Sequence[Step]:
        return make_persistent(steps, self.target, self.lower, declined)

    def lower(self, job: Job) -> Kernel | LibraryGemm:
        work = job.work
        if isinstance(work, GemmCall):
            return LibraryGemm("cublaslt", work, job.inputs[0].dtype, job.outputs[0].dtype)
        assert not isinstance(work, Persistent)
        kernel = self._kernel(job, work)
        for x in kernel.variants:
            self.target.check_launch(x.name, x.threads, x.shared_bytes, x.cluster)
        return kernel

    def _kernel(self, job: Job, work: Nest | TemplateCall | UnfusedCall) -> Kernel:
        if isinstance(work, TemplateCall):
            return finish(job, registry.variants(job, self.target))
        if isinstance(work, UnfusedCall):
            return _unfused(job, self.target, work.op, dict(work.params))
        if work.columns:
            return finish(job, reduction_specs(work, self.target))
        nest = normalize(work)
        return finish(job, [one_block_spec(nest)] if job.loads_first else map_specs(nest))


def _unfused(job: Job, target: Target, op: Op, params: Params) -> Kernel:
    if not isinstance(op, CustomOp):
        return finish(job, trsm.specs(job, target, **params))
    kernel = op.kernel_for(job.inputs, params)
    assert kernel is not None
    sizes = tuple(kernel.sizes)
    return Kernel(
        (Variant(kernel.name, kernel.source, sizes, kernel.blocks, kernel.threads, ours=False),)
    )
