"""Whether a column of a triangular solve gets a warp or a thread."""

from collections.abc import Iterator

from legato.backends.cuda.codegen.functors import template_text
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.loops.printer import Writer, arithmetic_functions

_THREADS = 128
# A warp for each column pays while columns are too few to fill the device, and rows are long.
_SHARED_COLUMNS_PER_SM = 64
_SHORTEST_SHARED = 32


def specs(job: Job, target: Target, *, unit: bool) -> Iterator[KernelSpec]:
    (b,) = job.outputs
    batch, n, m = b.shape
    preamble = arithmetic_functions(b.dtype) + template_text("linalg/trsm")
    for group, conditions in (
        (32, [_SHARED_COLUMNS_PER_SM * target.sm_count - batch * m, n - _SHORTEST_SHARED]),
        (1, []),
    ):
        writer = Writer()
        sizes = ", ".join(map(writer.index, (batch * m, n, m)))
        writer.line(f"lg_solve<{group}, {_THREADS}, {int(unit)}>(in0, in1, out0, {sizes});")
        yield KernelSpec(
            "solve",
            writer,
            dim.ceildiv(batch * m, _THREADS // group),
            _THREADS,
            conditions,
            preamble,
        )
