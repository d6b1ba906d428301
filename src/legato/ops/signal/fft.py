"""The one-dimensional transforms of `numpy.fft`."""

from __future__ import annotations

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Size
from legato.ir.graph import TensorType
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_axis, as_choice, as_size
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_inexact, asarray, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.shape import views
from legato.ops.signal import dft

_SHORT = 32
_MUCH_DATA = 1 << 20


def _call(kind: str, x: ArrayLike, n: Size | None, axis: int, norm: str | None) -> Array:
    array = as_inexact(x)
    if kind == "rfft" and dtypes.kind(array.dtype) == "complex":
        raise DTypeError(f"rfft takes a real array, not {array.dtype}; use fft")
    axis = as_axis(kind, axis, array.ndim)
    if n is None:
        n = 2 * (array.shape[axis] - 1) if kind == "irfft" else array.shape[axis]
    n = as_size(kind, "the length", n)
    require_at_least(n, 1, f"{kind}: the length must be at least 1, not {n}", ArgumentError)
    if not isinstance(n, int):
        limit = dft.LONGEST_DYNAMIC**2 // 2
        require_at_least(limit, n, f"{kind}: a dynamic length may be at most {limit:,}")
    norm = as_choice(kind, "norm", norm or "backward", ("backward", "ortho", "forward"))
    scaled = "backward" if kind.startswith("i") else "forward"
    return fft_p(
        array, kind=kind, n=n, axis=axis, root=2 if norm == "ortho" else int(norm == scaled)
    )


def fft(
    x: ArrayLike, /, n: Size | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The discrete Fourier transform along `axis`, as `numpy.fft.fft`.

    `n` crops or pads with zeros, and `norm` is "backward", "ortho" or "forward". The length may be
    any number, a prime too, or a `Dim`. A fixed one has a kernel of its own, outside `jit` too. A
    dynamic one, of at most 2**23, shares its kernels with all others but takes several passes over
    memory. Against float64, the relative L2 error is under 2e-6 in single precision and 1e-14 in
    double, up to a length of 2**22.
    """
    return _call("fft", x, n, axis, norm)


def ifft(
    x: ArrayLike, /, n: Size | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The inverse of `fft`."""
    return _call("ifft", x, n, axis, norm)


def rfft(
    x: ArrayLike, /, n: Size | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The first `n // 2 + 1` bins of the transform of a real array."""
    return _call("rfft", x, n, axis, norm)


def irfft(
    x: ArrayLike, /, n: Size | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The inverse of `rfft`. The imaginary parts of bin 0, and of bin `n / 2`, are ignored."""
    return _call("irfft", x, n, axis, norm)


def _fixed_sizes(x: TensorType, *, n: int, axis: int, **params: object) -> list[int]:
    """A kernel of its own takes a second to compile. That pays for a length that is likely to come
    again, and for much data. Other lengths share the kernels of a dynamic one.
    """
    rows = int(x.size) // max(int(x.shape[axis]), 1)
    usual = n <= _SHORT or dft.has_factors_up_to(n, 7)
    return [n] if usual or max(rows, 1) * n >= _MUCH_DATA else []


@composite(
    samples=[
        Sample(lambda x: rfft(x, 12, 0, "ortho"), Given((FREE, 3), dtypes.float16)),
        Sample(lambda x: ifft(x, 6), Given((3, FREE), dtypes.complex64)),
        Sample(lambda x: irfft(rfft(x, norm="forward"), x.shape[1]), Given((3, FREE))),
    ],
    size_params=("n",),
    fixed_sizes=_fixed_sizes,
    batch=rules.leading("axis"),
)
def fft_p(x: Array, *, kind: str, n: Size, axis: int, root: int) -> Array:
    """The result is divided by that `root` of `n`, unless it is 0."""
    rows = dft.resized(widen(views.moveaxis(x, axis, -1)), n // 2 + 1 if kind == "irfft" else n)
    if kind == "irfft":
        result = dft.real_inverse(astype(rows, dtypes.complex_of(rows.dtype)), n)
    elif kind == "ifft":
        result = dft.inverse(rows)
    else:
        result = dft.transform(rows, n // 2 + 1 if kind == "rfft" else n)
    if root:
        scale = asarray(n, dtypes.float64) ** (-1 / root)
        result = result * astype(scale, dtypes.real_of(result.dtype))
    return views.moveaxis(result, -1, axis)
