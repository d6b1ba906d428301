"""The CPU's hand-written kernels. Each is a `.h` file beside this one."""

from collections.abc import Callable
from importlib import resources

from legato.backends.cpu.codegen import CKernel
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Op, TensorType
from legato.loops.expr import COMBINE
from legato.loops.printer import arithmetic_functions, binary_function, c_type
from legato.ops.linalg.triangular import solve_lower_p
from legato.ops.reduce.cumulative import prefix_p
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


def _prefix(x: TensorType, *keys: TensorType, kind: str) -> CKernel:
    outer, length, inner = x.shape
    head = f"enum {{ KEYED = {len(keys)}, ABREAST = {_ABREAST} }};\ntypedef {c_type(x.dtype)} T;\n"
    head += binary_function("combine", x.dtype, COMBINE[kind])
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
    sort_tiles_p: _sort(merging=False),
    merge_runs_p: _sort(merging=True),
    solve_lower_p: _solve,
}
