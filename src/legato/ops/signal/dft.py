"""The discrete Fourier transform of the last axis, with no scale, and circular convolution.

What a backend has no kernel for becomes smaller transforms. A dynamic length becomes powers of two.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import Node, TensorType
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.shape import creation, views
from legato.ops.shape.padding import pad_axis

# Up to this length a matmul with the DFT matrix takes less time than another pass over the data.
_DIRECT_LENGTH = 32
#: Every backend transforms a dynamic power of two up to this in one step.
LONGEST_DYNAMIC = 4096


def roots_of_unity(powers: HostArray, n: int) -> HostArray:
    """`exp(-2πi powers / n)` in double precision. The powers are reduced exactly first."""
    return np.asarray(np.exp(-2j * np.pi * ((powers + n // 2) % n - n // 2) / n))


def _roots_on_device(powers: Array, n: Size, dtype: DType) -> Array:
    reduced = astype((powers + n // 2) % n - n // 2, dtypes.float64)
    return astype(transcendental.exp(reduced / asarray(n, dtypes.float64) * (-2j * math.pi)), dtype)


def fast_length(least: Size) -> Size:
    """An even length of at least `least` that transforms quickly."""
    if not isinstance(least, int):
        return dim.power_of_two(least)
    return min(factor * int(dim.power_of_two(-(-least // factor))) for factor in (2, 6, 10))


def resized(x: Array, n: Size) -> Array:
    """`x` cut or padded with zeros to a last axis of `n`."""
    if dim.same(x.shape[-1], n):
        return x
    return views.narrow(pad_axis(x, -1, 0, dim.maximum(n - x.shape[-1], 0)), x.ndim - 1, 0, n)


def transform(x: Array, bins: Size | None = None) -> Array:
    return apply(dft_p, x, bins=x.shape[-1] if bins is None else bins)


def inverse(x: Array) -> Array:
    return arithmetic.conj(transform(arithmetic.conjugate(x)))


def real_inverse(bins: Array, n: Size) -> Array:
    return apply(real_idft_p, bins, n=n)


def bin_weights(n: Size, dtype: DType) -> Array:
    """How many of a real signal's `n` bins each of the first `n // 2 + 1` stands for."""
    k = creation.arange(n // 2 + 1)
    return astype(logic.where((k == 0) | (2 * k == n), 1, 2), dtypes.real_of(dtype))


def is_bounded_power(node: Node) -> bool:
    """Whether `node` is a whole complex transform of a dynamic power of two that takes one step."""
    x = node.inputs[0].type
    n = x.shape[-1]
    return (
        node.op is dft_p
        and x is node.output.type
        and dim.is_dynamic_power_of_two(n)
        and dim.at_least(LONGEST_DYNAMIC, n)
    )


def has_factors_up_to(n: int, largest: int) -> bool:
    for factor in range(2, largest + 1):
        while n % factor == 0:
            n //= factor
    return n == 1


def has_large_prime(n: int) -> bool:
    """Whether the length takes Bluestein's method."""
    return not has_factors_up_to(n, _DIRECT_LENGTH - 1)


def _expand(x: Array, *, bins: Any) -> Array:
    n, dtype = x.shape[-1], dtypes.complex_of(x.dtype)
    if isinstance(n, int) and n <= _DIRECT_LENGTH:
        matrix = roots_of_unity(np.outer(np.arange(n), np.arange(bins)), n)
        return x.astype(dtype) @ asarray(matrix, dtype)
    if isinstance(n, int) and not has_large_prime(n):
        factor = next(f for f in range(math.isqrt(n), 0, -1) if n % f == 0)
        return resized(_two_factors(x, factor, n // factor), bins)
    if not dim.is_dynamic_power_of_two(n):
        return _bluestein(astype(x, dtype), n, bins)
    rows, columns = (
        dim.power_of_two(dim.minimum(least, LONGEST_DYNAMIC))
        for least in (dim.ceildiv(n, LONGEST_DYNAMIC), n)
    )
    return resized(_two_factors(astype(x, dtype), rows, columns), bins)


def _two_factors(x: Array, rows: Any, columns: Any) -> Array:
    """Cooley and Tukey: transform the columns of the row as a matrix, twiddle, then the rows."""
    (*batch, n), dtype = x.shape, dtypes.complex_of(x.dtype)
    partial = x.reshape(*batch, rows, columns).mT
    if isinstance(n, int):
        powers = np.outer(np.arange(columns), np.arange(rows))
        partial = transform(partial) * asarray(roots_of_unity(powers, n), dtype)
    elif not dim.same(rows, 1):
        products = creation.arange(columns)[:, None] * creation.arange(rows)
        partial = transform(partial) * _roots_on_device(products, n, dtype)
    return transform(partial.mT).mT.reshape(*batch, n)


def chirp_tables(n: int, bins: int, length: int) -> tuple[HostArray, HostArray]:
    """For Bluestein's method: the chirp, and the spectrum to convolve with at `length`."""
    distances = np.arange(length)
    kernel = roots_of_unity(np.where(distances < bins, distances, length - distances) ** 2, 2 * n)
    return roots_of_unity(np.arange(n) ** 2, 2 * n), np.fft.fft(kernel.conj()) / length


def _bluestein(x: Array, n: Size, bins: Any) -> Array:
    """A transform of any length, as a circular convolution with a chirp. Zeros fill `x` to `n`."""
    length: Any = fast_length(x.shape[-1] + bins - 1)
    if isinstance(n, int):
        chirp, spectrum = (asarray(table, x.dtype) for table in chirp_tables(n, bins, length))
    else:
        places = creation.arange(length)
        waves = _roots_on_device(
            -(logic.where(places < bins, places, length - places) ** 2), 2 * n, x.dtype
        )
        chirp = _roots_on_device(creation.arange(n) ** 2, 2 * n, x.dtype)
        spectrum = transform(waves) * (1 / asarray(length, dtypes.real_of(x.dtype)))
    padded = resized(x * resized(chirp, x.shape[-1]), length)
    return circular(padded, spectrum, 0, bins) * resized(chirp, bins)


def _dft_sample(*shape: int, dtype: DType = dtypes.complex64) -> Sample:
    half = dtypes.kind(dtype) == "float"
    return Sample(
        lambda x: transform(x, x.shape[-1] // 2 + 1 if half else None), Given(shape, dtype)
    )


def _dft_transpose(cotangent: Array, x: TensorType, *, bins: Size) -> list[Array]:
    n = x.shape[-1]
    if dtypes.kind(x.dtype) == "float" and dim.same(bins, n // 2 + 1):
        return [real_inverse(cotangent * (1 / bin_weights(n, x.dtype)), n)]
    return [inverse(resized(cotangent, n))]


#: The first `bins` bins of the forward transform.
dft_p: Primitive = Primitive(
    name="dft",
    infer=lambda x, *, bins: TensorType((*x.shape[:-1], bins), dtypes.complex_of(x.dtype)),
    reference=lambda x, *, bins: np.fft.fft(x.astype(np.complex128))[..., :bins],
    expansion=_expand,
    size_params=("bins",),
    fixed_sizes=lambda x, *, bins: (x.shape[-1], bins),
    jvp=rules.linear,
    transpose=_dft_transpose,
    batch=rules.leading(),
    samples=[
        _dft_sample(FREE, 400, dtype=dtypes.float32),
        _dft_sample(FREE, 1),
        Sample(lambda x: [transform(x.mT, bins) for bins in (5, 30, 40)], Given((40, FREE))),
        _dft_sample(2, 3 * 7 * 11, dtype=dtypes.complex128),
        _dft_sample(FREE, 101),
        _dft_sample(2**15),
    ],
)


def one_sided(bins: Array, n: Size) -> Array:
    """The `n // 2 + 1` bins that, with zeros for the rest, have the signal as their inverse's real
    part.
    """
    weights = bin_weights(n, bins.dtype)
    # The imaginary part of a bin that stands for itself alone must not count, even if it is NaN.
    return logic.where(weights == 1, arithmetic.real(bins), bins * weights)


def _expand_real_inverse(bins: Array, *, n: Size) -> Array:
    if isinstance(n, int) and has_large_prime(n):
        return arithmetic.real(_bluestein(arithmetic.conj(one_sided(bins, n)), n, n))
    return arithmetic.real(inverse(resized(one_sided(bins, n), n)))


#: The `n` real values whose first `n // 2 + 1` bins, over `n`, are the operand.
real_idft_p: Primitive = Primitive(
    name="real_idft",
    infer=lambda bins, *, n: TensorType((*bins.shape[:-1], n), dtypes.real_of(bins.dtype)),
    reference=lambda bins, *, n: np.fft.irfft(bins.astype(np.complex128), n, norm="forward"),
    expansion=_expand_real_inverse,
    size_params=("n",),
    fixed_sizes=lambda bins, *, n: (bins.shape[-1], n),
    jvp=rules.linear,
    transpose=lambda cotangent, bins, *, n: [
        transform(cotangent, bins.shape[-1]) * bin_weights(n, bins.dtype)
    ],
    batch=rules.leading(),
    samples=[
        Sample(lambda x: [real_inverse(x, n) for n in (8, 9)], Given((FREE, 5), dtypes.complex128)),
        Sample(lambda x: real_inverse(x.mT, 150), Given((76, FREE), dtypes.complex64)),
    ],
)


def circular(x: Array, spectrum: Array, start: Size, count: Size) -> Array:
    """`count` values from `start` of the unscaled inverse of `x`'s transform times `spectrum`.

    If `x` is real then so is the result, and `spectrum` has only the first half of the bins.
    """
    spectrum = views.broadcast_to(spectrum, (*x.shape[:-1], spectrum.shape[-1]))
    if isinstance(start, int) and isinstance(count, int):
        return circular_p(x, spectrum, start=start, count=count)
    return _convolve(x, spectrum, start, count)


def _convolve(x: Array, spectrum: Array, start: Size, count: Size) -> Array:
    product = transform(x, spectrum.shape[-1]) * spectrum
    whole = inverse(product) if x.dtype == product.dtype else real_inverse(product, x.shape[-1])
    return views.narrow(whole, x.ndim - 1, start, count)


def _circular_transpose(cotangent: Array, x: Any, spectrum: Any, *, start: int, count: int) -> Any:
    if isinstance(spectrum, TensorType):
        return NotImplemented
    n = x.shape[-1]
    return circular(
        views.spread(cotangent, x.ndim - 1, start, 1, n), arithmetic.conj(spectrum), 0, n
    ), None


@composite(
    samples=[
        Sample(
            lambda x, h: circular(x, h, 3, 40), Given((FREE, 60)), Given((31,), dtypes.complex64)
        ),
        Sample(lambda x, h: circular(x, h, 0, 48), *[Given((FREE, 48), dtypes.complex64)] * 2),
    ],
    fixed_sizes=lambda x, spectrum, **params: (x.shape[-1], spectrum.shape[-1]),
    jvp=rules.bilinear,
    transpose=_circular_transpose,
    batch=rules.leading(),
)
def circular_p(x: Array, spectrum: Array, *, start: int, count: int) -> Array:
    return _convolve(x, spectrum, start, count)
