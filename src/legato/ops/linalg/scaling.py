"""Scaling by powers of two, which keeps intermediates in range and rounds nothing."""

from __future__ import annotations

import numpy as np

from legato.ir import dtypes
from legato.ops.core.array import Array, Axes
from legato.ops.core.conversion import astype
from legato.ops.core.markers import stop_gradient
from legato.ops.pointwise import arithmetic, logic
from legato.ops.pointwise.bitcast import bitcast
from legato.ops.reduce import reductions

#: The exponent of 0. No scaling of rows and columns lifts it to that of another number.
ZERO_EXPONENT = -(1 << 13)


def epsilon(x: Array) -> float:
    return float(np.finfo(x.dtype).eps)


def max_exponent(x: Array) -> int:
    """That of the largest number of the dtype."""
    return int(np.finfo(x.dtype).maxexp) - 1


def larger_part(x: Array) -> Array:
    """The magnitude to within a factor of √2, which never overflows."""
    if dtypes.kind(x.dtype) != "complex":
        return abs(x)
    return arithmetic.maximum(abs(arithmetic.real(x)), abs(arithmetic.imag(x)))


def exponent(x: Array) -> Array:
    """`floor(log2(larger_part(x)))` as int32. All subnormal numbers have the same."""
    size = larger_part(stop_gradient(x))
    bits = bitcast(size, dtypes.int32 if size.dtype == dtypes.float32 else dtypes.int64)
    biased = astype(bits >> np.finfo(size.dtype).nmant, dtypes.int32) & (2 * max_exponent(x) + 1)
    return logic.where(size == 0, ZERO_EXPONENT, biased - max_exponent(x))


def peak_exponent(x: Array, axis: Axes) -> Array:
    """The largest exponent along `axis`, which is kept."""
    peak = reductions.reduce("max", larger_part(stop_gradient(x)), axis, keepdims=True)
    return exponent(peak)


def times_real(x: Array, factor: Array) -> Array:
    """`x * factor`, without the products by 0 that a complex factor would bring."""
    if dtypes.kind(x.dtype) != "complex":
        return x * factor
    return arithmetic.as_complex(arithmetic.real(x) * factor, arithmetic.imag(x) * factor)


def power_of_two(power: Array, like: Array) -> Array:
    """The normal number nearest to `2 ** power`, in the precision of `like`."""
    real, limit = dtypes.real_of(like.dtype), max_exponent(like)
    biased = arithmetic.clip(power, 1 - limit, limit) + limit
    bits = astype(biased, dtypes.int32 if real == dtypes.float32 else dtypes.int64)
    return bitcast(bits << np.finfo(real).nmant, real)


def ldexp(x: Array, power: Array) -> Array:
    """`x * 2 ** power`, for any power. Three factors span the range of the dtype."""
    limit = max_exponent(x)
    for _ in range(3):
        x = times_real(x, power_of_two(power, x))
        power = power - arithmetic.clip(power, 1 - limit, limit)
    return x


def euclidean_norm(x: Array, axis: Axes) -> Array:
    """Along `axis`, which is kept. No square overflows, or underflows unless it is negligible."""
    scale = power_of_two(-peak_exponent(x, axis), x)
    squares = arithmetic.squared_magnitude(times_real(x, scale))
    return reductions.root(reductions.sum(squares, axis, keepdims=True)) / scale
