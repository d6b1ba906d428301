"""What the compiler needs to know of a GPU model. Nothing here needs a GPU."""

from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import Kernel, finish
from legato.backends.cuda.codegen.maps import map_drafts
from legato.backends.cuda.codegen.reductions import reduction_drafts
from legato.backends.cuda.kernels import decode_attention, fft, matvec
from legato.compiler.backend import Costs, Library, Routine
from legato.compiler.tasks import Job, LibraryProduct, ProductCall, TemplateCall
from legato.ir import dim, dtypes
from legato.ir.graph import Node
from legato.loops.nest import normalize
from legato.ops.attention import attention_p
from legato.ops.fourier import dft_p
from legato.ops.linalg import gemm_p, is_thin, matmul_p

OLDEST_ARCH = 75
_TEMPLATES = {"matvec": matvec.draft, "fft": fft.draft, "decode_attention": decode_attention.draft}


@dataclass(frozen=True)
class CudaBackend:
    #: The compute capability, as 90 for sm_90.
    arch: int
    costs: Costs = Costs(launch=3e7, byte=8)  # noqa: RUF009

    @property
    def name(self) -> str:
        return f"sm_{self.arch}"

    def select(self, node: Node) -> Routine | None:
        if node.op is matmul_p:
            return (matvec.accept(node) or Library()) if self._has_product(node) else None
        if node.op is gemm_p:
            # cuBLASLt has its epilogues for all sizes only in these types.
            real = dtypes.widened(node.output.type.dtype) == dtypes.float32
            unbatched = dim.same(dim.product(node.output.type.shape[:-2]), 1)
            summed = dim.at_least(node.inputs[0].type.shape[-1], 1)
            return Library() if real and unbatched and summed and self._has_product(node) else None
        if node.op is dft_p:
            return fft.accept(node)
        return decode_attention.accept(node) if node.op is attention_p else None

    def _has_product(self, node: Node) -> bool:
        a, b = (value.type for value in node.inputs[:2])
        if not dtypes.is_inexact(a.dtype) or (a.dtype == dtypes.bfloat16 and self.arch < 80):
            return False
        # A batch of vector products is a reduction, and fuses as one.
        return not is_thin(a, b) or dim.same(dim.product(a.shape[:-2]), 1)

    def lower(self, job: Job) -> Kernel | LibraryProduct:
        work = job.work
        if isinstance(work, ProductCall):
            return LibraryProduct("cublaslt", work, job.inputs[0].dtype, job.outputs[0].dtype)
        if isinstance(work, TemplateCall):
            return finish(job, [_TEMPLATES[work.template.name](Io(job), self.arch)])
        nest = normalize(work)
        return finish(job, reduction_drafts(nest) if nest.columns else map_drafts(nest))
