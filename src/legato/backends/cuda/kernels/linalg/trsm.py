"""Whether a column of a triangular solve gets a warp or a thread."""

from collections.abc import Iterator
from functools import partial

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.loops import expr as ex
from legato.loops.printer import binary_function, c_type

_THREADS = 128
# A warp for each column pays while columns are too few to fill the device, and rows are long.
_SHARED_COLUMNS_PER_SM = 64
_SHORTEST_SHARED = 32
_ARITHMETIC = {"plus": "+", "minus": "-", "times": "*", "over": "/"}


def specs(job: Job, target: Target, *, unit: bool) -> Iterator[KernelSpec]:
    (b,) = job.outputs
    batch, n, m = b.shape
    for group, conditions in (
        (32, [_SHARED_COLUMNS_PER_SM * target.sm_count - batch * m, n - _SHORTEST_SHARED]),
        (1, []),
    ):
        io = Io(job)
        io.constants(GROUP=group, THREADS=_THREADS, UNIT=unit)
        io.sizes(columns=batch * m, n=n, m=m)
        io.line(f"typedef {c_type(b.dtype)} T;")
        for name, sign in _ARITHMETIC.items():
            io.line("static " + binary_function(name, b.dtype, partial(ex.infix, sign)))
        blocks = dim.ceildiv(batch * m, _THREADS // group)
        spec = io.spec("solve", blocks, _THREADS, header="linalg/trsm.cuh")
        spec.conditions += conditions
        yield spec
