"""What the compiler needs to know of the CPU."""

from dataclasses import dataclass

from legato.backends.cpu.blas import PREFIXES
from legato.backends.cpu.codegen import CKernel, generate
from legato.backends.cpu.kernels import KERNELS
from legato.compiler.backend import Costs, Implementation, Library, UnfusedKernel
from legato.compiler.fusion.tasks import GemmCall, Job, LibraryGemm, UnfusedCall
from legato.ir.graph import Node
from legato.loops.nest import Nest
from legato.ops.linalg.matmul import matmul_p
from legato.ops.signal.dft import dft_p, is_bounded_power


@dataclass(frozen=True)
class CpuBackend:
    name: str = "cpu"
    costs: Costs = Costs(launch=5e4, byte=2)  # noqa: RUF009

    def select(self, node: Node) -> Implementation | None:
        # A transform of fixed length is faster as GEMMs.
        if node.op in KERNELS and (node.op is not dft_p or is_bounded_power(node)):
            return UnfusedKernel()
        blas = node.op is matmul_p and node.inputs[0].type.dtype in PREFIXES
        return Library() if blas else None

    def why_expanded(self, node: Node) -> str:
        return ""

    def lower(self, job: Job) -> CKernel | LibraryGemm:
        if isinstance(job.work, GemmCall):
            return LibraryGemm("blas", job.work, job.inputs[0].dtype, job.outputs[0].dtype)
        if isinstance(job.work, UnfusedCall):
            return KERNELS[job.work.op](*job.inputs, **dict(job.work.params))
        assert isinstance(job.work, Nest)
        return generate(job, job.work)
