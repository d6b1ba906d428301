"""The CPU's hand-written kernels. Each is a `.h` file beside this one."""

from collections.abc import Callable
from importlib import resources

from legato.backends.cpu.codegen import CKernel
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Op, TensorType
from legato.loops import expr as ex
from legato.loops.printer import Writer, arithmetic_functions, c_type
from legato.ops.linalg.triangular import solve_lower_p
from legato.ops.reduce.cumulative import linear_scan_p, prefix_p
from legato.ops.reduce.sort_keys import TILE, merge_runs_p, sort_tiles_p
from legato.ops.signal.dft import LONGEST_DYNAMIC, dft_p

# Neighbouring lines that one unit advances together, so that it reads whole cache lines.
_ABREAST = 64
# Roughly the instructions for each element of a sort of a tile, of a merge, and of an FFT.
_SORT_WORK = 100
_MERGE_WORK = 10
_FFT_WORK = 50


def _kernel(name: str, head: str, sizes: tuple[Size, ...], units: Size, work: Size) -> CKernel:
    text = resources.files(__package__).joinpath(f"{name}.h").read_text()
    return CKernel(name, head + text, sizes, units, work)


def _prefix(x: TensorType, *second: TensorType, kind: str = "linear") -> CKernel:
    outer, length, inner = x.shape
    linear = kind == "linear"
    # Rounding errors grow with the length of a line that is taken in order.
    wide = dtypes.EXACT[dtypes.kind(x.dtype)] if dtypes.is_inexact(x.dtype) else x.dtype
    running = ex.named("running", wide)
    term, factor = (ex.cast(ex.named(name, x.dtype), wide) for name in ("x", "factor"))
    advanced = factor * running + term if linear else ex.COMBINE[kind](running, term)
    writer = Writer(depth=0)
    writer.line(
        f"enum {{ KEYED = {len(second) - linear}, LINEAR = {int(linear)}, ABREAST = {_ABREAST} }};"
    )
    writer.line(f"typedef {c_type(x.dtype)} T;\ntypedef {c_type(wide)} Running;")
    for signature, result in (
        ("Running start(T x)", term),
        ("Running advance(Running running, T x, T factor)", advanced),
        ("T finish(Running running)", ex.cast(running, x.dtype)),
    ):
        with writer.block(f"LG_FN {signature}"):
            writer.line(f"return {writer.value(result)};")
    head = writer.text() + "\n"
    return _kernel(
        "prefix", head, (length, inner), outer * dim.ceildiv(inner, _ABREAST), 4 * x.size
    )


def _sort(merging: bool) -> Callable[..., CKernel]:
    def kernel(keys: TensorType, *run: TensorType) -> CKernel:
        rows, length = keys.shape
        head = f"enum {{ TILE = {TILE}, MERGING = {int(merging)} }};\n"
        work = keys.size * (_MERGE_WORK if merging else _SORT_WORK)
        return _kernel("sort", head, (length,), rows * dim.ceildiv(length, TILE), work)

    return kernel


def _solve(a: TensorType, b: TensorType, *, unit: bool) -> CKernel:
    batch, n, columns = b.shape
    head = f"enum {{ UNIT = {int(unit)}, ABREAST = {_ABREAST} }};\n{arithmetic_functions(b.dtype)}"
    return _kernel("solve", head, (n, columns), batch * dim.ceildiv(columns, _ABREAST), b.size * n)


def _fft(x: TensorType, *, bins: Size) -> CKernel:
    head = f"enum {{ LONGEST = {LONGEST_DYNAMIC} }};\n{arithmetic_functions(x.dtype)}"
    return _kernel("fft", head, x.shape[-1:], dim.product(x.shape[:-1]), _FFT_WORK * x.size)


#: From operand types and parameters to the kernel.
KERNELS: dict[Op, Callable[..., CKernel]] = {
    dft_p: _fft,
    prefix_p: _prefix,
    linear_scan_p: _prefix,
    sort_tiles_p: _sort(merging=False),
    merge_runs_p: _sort(merging=True),
    solve_lower_p: _solve,
}
