"""When a transform or a circular convolution stays on the chip, and how many rows share a block."""

from collections.abc import Iterator, Mapping
from typing import Any

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.fft import stockham
from legato.backends.cuda.kernels.fft.stockham import BlockPlan
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.loops.printer import c_type
from legato.ops.core.definition import KernelOp
from legato.ops.signal.dft import circular_p, dft_p, is_bounded_power, real_idft_p

#: Steps of a long transform. The results of [..., rows, n] are interleaved: value k of row r is
#: number `k * stride + r` of the result, if that has so many. With fewer rows than `stride`, the
#: whole is the spectrum of a real signal, and a bin beyond its middle becomes its mirror image.
interleaved_dft_p = KernelOp(name="interleaved_dft")
interleaved_real_idft_p = KernelOp(name="interleaved_real_idft")
NAMES = {
    dft_p: "fft",
    interleaved_dft_p: "fft",
    real_idft_p: "real_ifft",
    interleaved_real_idft_p: "real_ifft",
    circular_p: "circular",
}
# Threads that a block aims for. More rows in a block waste fewer threads, but wait for each other.
_THREADS = 128
# Few rows are spread over the SMs, down to blocks of this many threads, and accesses of this size.
_MIN_THREADS = 32
_SECTOR_BYTES = 32
# An SM with fewer values waits for one warp's instructions, which smaller radices shorten.
_FEW_VALUES = 1024
_SMALL_RADIX = 8
# Where rows lie side by side, a block takes this many bytes of neighbours if it can, within a size
# that lets several blocks share an SM.
_ACROSS_BYTES = 128
_ACROSS_BLOCK_BYTES = 64 << 10


def _length(name: str, x: TensorType, params: Mapping[str, Any]) -> Size:
    return params["n"] if name == "real_ifft" else x.shape[-1]


def _plan(
    name: str,
    x: TensorType,
    n: int,
    target: Target,
    reads_across: bool = False,
    writes_across: bool = False,
) -> BlockPlan | None:
    halved = name == "real_ifft" or (dtypes.kind(x.dtype) == "float" and n % 2 == 0)
    if n % 2 and (halved or (name == "circular" and dtypes.kind(x.dtype) == "float")):
        return None
    n, dtype = n // (1 + halved), dtypes.complex_of(x.dtype)
    # With one pass a thread has a whole row, and its neighbours' accesses lie far apart.
    passes = stockham.radices(n, dtype, 1 if n < 16 or (reads_across and writes_across) else 2)
    if passes is None:
        return None
    if n > 16 and dim.at_least(_FEW_VALUES * target.sm_count, n * dim.product(x.shape[:-1])):
        passes = (
            stockham.radices(n, dtype, 2, _SMALL_RADIX)
            or stockham.radices(n, dtype, 2, 2 * _SMALL_RADIX)
            or passes
        )
    row_threads = n // max(passes)
    rows = min(
        range(-(-_THREADS // row_threads), 5 * _THREADS // 2 // row_threads + 1) or [1],
        key=lambda count: round(stockham.idle_fraction(n, count, passes), 1),
    )
    if reads_across or writes_across:
        neighbours = min(_ACROSS_BYTES, _ACROSS_BLOCK_BYTES // n) // dtype.itemsize
        rows = int(dim.power_of_two(max(neighbours, _THREADS // row_threads)))
    total = estimate(dim.product(x.shape[:-1]))
    rows = max(min(rows, total), 1)
    # Neighbours fill whole sectors only if their number is a multiple of a sector's.
    is_whole = x.ndim > 1 and dim.same(x.shape[-2] % (_SECTOR_BYTES // dtype.itemsize), 0)
    sector = _SECTOR_BYTES // x.dtype.itemsize * (is_whole and (reads_across or writes_across))
    least = max(_MIN_THREADS // row_threads, sector, 1)
    while (
        dim.at_least(target.sm_count * rows // 2, dim.product(x.shape[:-1])) and rows // 2 >= least
    ):
        rows //= 2

    # What goes through pairs of bins meets global memory there, and not in a pass.
    layout = {"reads_across": reads_across, "writes_across": writes_across}
    if halved and name != "circular":
        side = "writes_across" if name == "fft" else "reads_across"
        layout |= {"pairs_across": layout[side], side: False}
    kept, room = halved or name == "circular", target.smem_per_block
    plans = (
        stockham.plan_block(n, dtype, passes, rows >> k, room, kept=kept, **layout)
        for k in range(rows.bit_length())
    )
    return next(filter(None, plans), None)


def accept(node: Node, target: Target) -> Template | str:
    name, x = NAMES[node.op], node.inputs[0].type  # type: ignore[index]
    n = _length(name, x, node.params)
    fits = _plan(name, x, n, target) if isinstance(n, int) else is_bounded_power(node)
    return (
        Template(name, reuse=(1,) * len(node.inputs))
        if fits
        else "takes rows that fit one block, with only small prime factors"
    )


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    """One kernel or, for a dynamic length, one for each power of two."""
    call = job.work
    assert isinstance(call, TemplateCall)
    n = _length(call.template.name, call.operands[0], dict(call.params))
    least, most = (int(x).bit_length() - 1 for x in dim.bounds(n))
    for length in [n] if isinstance(n, int) else (1 << level for level in range(least, most + 1)):
        spec = _spec(Io(job), length, target)
        spec.conditions.append(length - n)
        yield spec


def _spec(io: Io, n: int, target: Target) -> KernelSpec:
    name, params, result = io.call.template.name, dict(io.call.params), io.call.result
    x, *spectrum = io.call.operands
    stride = params.get("stride", 0)
    plan = _plan(name, x, n, target, io.loads_across(0), bool(stride) or io.stores_across())
    plan = plan or _plan(name, x, n, target)
    assert plan is not None
    rows, paired = dim.product(x.shape[:-1]), name != "real_ifft" and plan.n < n
    start, count = params.get("start", 0), n if stride else result.shape[-1]
    kept = count if isinstance(count, int) else n
    whole = kept == n or (name == "fft" and paired and kept == plan.n + 1)
    io.constants(PAIRED=paired, WHOLE=whole, START=start, COUNT=kept, STRIDE=stride)
    io.constants(STAGED=len(plan.passes) == 1 and not plan.passes[0][1])
    if stride:
        io.constants(INTERLEAVED=x.shape[-2], TOTAL=result.shape[-1])
    io.line(f"typedef {c_type(x.dtype)} Input;")
    io.sizes(rows=rows)
    io.load("load", 0, (rows, x.shape[-1]), 1 + paired)
    for operand in spectrum:
        io.load("load_spectrum", 1, (rows, operand.shape[-1]))
    io.store((dim.product(result.shape[:-1]), result.shape[-1]))
    return plan.spec(io, name, "fft", dim.ceildiv(rows, plan.rows))
