"""When the matrix-vector template serves a product, and how its threads are laid out."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import Draft, next_power_of_two
from legato.compiler.backend import Template
from legato.compiler.costs import estimate
from legato.compiler.strided import as_matrix
from legato.ir import dim, dtypes
from legato.ir.graph import Node

# Beyond this many rows, arithmetic rather than reading the weights sets the time.
_MOST_ROWS = 8
_THREADS = 256
# Runs of weights that a thread holds in registers: what it aims for, and the most.
_STEPS = 4
_MOST_STEPS = 8
# With fewer blocks than this, each output is spread over more threads.
_ENOUGH_BLOCKS = 96


def _width(depth: int, dtype: dtypes.DType) -> int:
    return min(16 // dtype.itemsize, depth & -depth)


def accept(node: Node) -> Template | None:
    x, w = node.inputs
    *batch, rows, depth = x.type.shape
    if not (isinstance(rows, int) and isinstance(depth, int) and dim.same(dim.product(batch), 1)):
        return None
    if not (0 < rows <= _MOST_ROWS and depth and dtypes.widened(x.type.dtype) == dtypes.float32):
        return None
    fits = depth // _width(depth, x.type.dtype) <= _THREADS * _MOST_STEPS
    if not (fits and as_matrix(w)[1].transposed):
        return None
    return Template("matvec", reuse=(estimate(w.type.shape[-1]), 1))


def draft(io: Io, arch: int) -> Draft:
    x, w = io.call.operands
    rows, depth, outputs = int(x.shape[-2]), int(x.shape[-1]), w.shape[-1]
    width = _width(depth, x.dtype)
    runs = depth // width
    group = min(next_power_of_two(-(-runs // _STEPS)), _THREADS)
    while group < min(runs, _THREADS) and estimate(outputs) * group < _ENOUGH_BLOCKS * _THREADS:
        group *= 2

    io.constants(M=rows, WIDTH=width, RUNS=runs, GROUP=group, STEPS=-(-runs // group))
    io.constants(THREADS=_THREADS, STABLE=io.is_stable(1))
    io.sizes(outputs=outputs)
    io.load("load_x", 0, (rows, depth), width)
    io.load(
        "load_w",
        1,
        (outputs, depth),
        width,
        lambda index, shape: (*[0] * (len(shape) - 2), *index[::-1]),
    )
    io.store((rows, outputs))
    return io.draft("matvec", dim.ceildiv(outputs, _THREADS // group), _THREADS)
