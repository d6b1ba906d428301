"""The discrete Fourier transform."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.dtypes import HostArray
from legato.ir.errors import DTypeError, ShapeError
from legato.ir.graph import TensorType
from legato.ops import arithmetic, rules, views
from legato.ops.arguments import as_axis, as_choice, as_int
from legato.ops.array import Array, ArrayLike
from legato.ops.conversion import as_inexact, asarray, widen
from legato.ops.core import apply, composite
from legato.ops.definition import FREE, Given, Primitive, Sample
from legato.ops.padding import pad_axis

# Up to this length a product with the DFT matrix takes less time than another pass over the data.
_DIRECT_LENGTH = 32


def roots_of_unity(powers: HostArray, n: int) -> HostArray:
    """`exp(-2πi powers / n)` in double precision. The powers are reduced exactly first."""
    return np.asarray(np.exp(-2j * np.pi * ((powers + n // 2) % n - n // 2) / n))


def _transform(x: Array, bins: int | None = None) -> Array:
    return apply(dft_p, x, bins=x.shape[-1] if bins is None else bins)


def _expand(x: Array, *, bins: int) -> Array:
    n = x.shape[-1]
    dtype = dtypes.complex_of(x.dtype)
    if n <= _DIRECT_LENGTH:
        matrix = roots_of_unity(np.outer(np.arange(n), np.arange(bins)), n)
        return x.astype(dtype) @ asarray(matrix, dtype)
    rows = next(f for f in range(math.isqrt(n), 0, -1) if n % f == 0)
    return (_bluestein(x, dtype) if rows == 1 else _two_factors(x, rows, dtype))[..., :bins]


def _two_factors(x: Array, rows: int, dtype: dtypes.DType) -> Array:
    """Cooley and Tukey: transform the columns of the row as a matrix, twiddle, then the rows."""
    *batch, n = x.shape
    columns = n // rows
    twiddles = asarray(roots_of_unity(np.outer(np.arange(columns), np.arange(rows)), n), dtype)
    partial = _transform(x.reshape(*batch, rows, columns).mT) * twiddles
    return _transform(partial.mT).mT.reshape(*batch, n)


def _bluestein(x: Array, dtype: dtypes.DType) -> Array:
    """A transform of prime length, as a circular convolution whose length is a power of two."""
    n = x.shape[-1]
    length = 1 << (2 * n - 2).bit_length()
    chirp = roots_of_unity(np.arange(n) ** 2, 2 * n)
    kernel = np.zeros(length, np.complex128)
    kernel[:n], kernel[-1:-n:-1] = chirp.conj(), chirp[1:].conj()
    spectrum = _transform(pad_axis(x * asarray(chirp, dtype), -1, 0, length - n))
    return _inverse(spectrum * asarray(np.fft.fft(kernel) / length, dtype))[..., :n] * asarray(
        chirp, dtype
    )


def _inverse(x: Array) -> Array:
    return arithmetic.conj(_transform(arithmetic.conj(x)))


def _call(kind: str, x: ArrayLike, n: int | None, axis: int, norm: str | None) -> Array:
    array = as_inexact(x)
    if kind == "rfft" and dtypes.kind(array.dtype) == "complex":
        raise DTypeError(f"rfft takes a real array, not {array.dtype}; use fft")
    axis = as_axis(kind, axis, array.ndim)
    if n is None:
        length = array.shape[axis]
        if not isinstance(length, int):
            raise ShapeError(f"{kind}: the length {length} is dynamic; fix it with n=")
        n = 2 * (length - 1) if kind == "irfft" else length
    n = as_int(kind, "the length", n, 1)
    norm = as_choice(kind, "norm", norm or "backward", ("backward", "ortho", "forward"))
    scaled = "backward" if kind.startswith("i") else "forward"
    scale = n**-0.5 if norm == "ortho" else 1 / n if norm == scaled else 1.0
    return fft_p(array, kind=kind, n=n, axis=axis, scale=scale)


def fft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The discrete Fourier transform along `axis`, as `numpy.fft.fft`."""
    return _call("fft", x, n, axis, norm)


def ifft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The inverse of `fft`."""
    return _call("ifft", x, n, axis, norm)


def rfft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The first `n // 2 + 1` bins of the transform of a real array."""
    return _call("rfft", x, n, axis, norm)


def irfft(
    x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: str | None = "backward"
) -> Array:
    """The inverse of `rfft`. The imaginary parts of bin 0, and of bin `n / 2`, are ignored."""
    return _call("irfft", x, n, axis, norm)


def _reference(x: HostArray, *, bins: int) -> Any:
    return np.fft.fft(x.astype(np.complex128))[..., :bins]


#: The first `bins` bins of the forward transform of the last axis, whose length is static.
dft_p = Primitive(
    name="dft",
    infer=lambda x, *, bins: TensorType((*x.shape[:-1], bins), dtypes.complex_of(x.dtype)),
    reference=_reference,
    expansion=_expand,
    jvp=rules.linear,
    transpose=lambda cotangent, x, *, bins: [
        _inverse(pad_axis(cotangent, -1, 0, x.shape[-1] - bins))
    ],
    batch=rules.leading(),
    samples=[
        Sample(rfft, Given((FREE, 400))),
        Sample(fft, Given((FREE, 1), dtypes.complex64)),
        Sample(fft, Given((2, 3 * 7 * 11), dtypes.complex128)),
        Sample(fft, Given((FREE, 101), dtypes.complex64)),
        Sample(fft, Given((8192,), dtypes.complex64)),
    ],
)


@composite(
    samples=[
        Sample(lambda x: rfft(x, 12, 0, "ortho"), Given((FREE, 3), dtypes.float16)),
        Sample(lambda x: ifft(x, 6), Given((3, FREE), dtypes.complex64)),
        Sample(lambda x: [irfft(x), irfft(x, 9)], Given((FREE, 5), dtypes.complex128)),
    ],
    batch=rules.leading("axis"),
)
def fft_p(x: Array, *, kind: str, n: int, axis: int, scale: float) -> Array:
    used = n // 2 + 1 if kind == "irfft" else n
    rows = widen(views.moveaxis(x, axis, -1))[..., :used]
    rows = pad_axis(rows, -1, 0, dim.maximum(used - rows.shape[-1], 0))
    rows = apply(views.reshape_p, rows, shape=(*rows.shape[:-1], used))
    if kind == "irfft":
        mirrored = views.flip(arithmetic.conj(rows[..., 1 : (n + 1) // 2]), axis=-1)
        result = arithmetic.real(_inverse(views.concat([rows, mirrored], axis=-1)))
    elif kind == "ifft":
        result = _inverse(rows)
    else:
        result = _transform(rows, n // 2 + 1 if kind == "rfft" else n)
    return views.moveaxis(result if scale == 1 else result * scale, -1, axis)
