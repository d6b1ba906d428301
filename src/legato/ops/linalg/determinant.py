"""Determinants, from the pivots of an LU factorisation."""

from __future__ import annotations

import math
from typing import NamedTuple

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import astype
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg import lu, matrices, scaling
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import as_matrices, flatten, unflatten, well_conditioned
from legato.ops.linalg.solve import inv_p
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _mantissa_and_power(factors: lu.LU) -> tuple[Array, Array]:
    """The determinant as `mantissa * 2 ** power`, with a mantissa in double precision.

    Each pivot gives the mantissa a factor within √2 of 1, so thousands of them stay in range.
    """
    pivots = matrices.main_diagonal(factors.packed)
    powers = scaling.exponent(abs(pivots) * math.sqrt(2))
    wide = astype(scaling.ldexp(pivots, -powers), dtypes.EXACT[dtypes.kind(pivots.dtype)])
    product = reductions.prod(wide, 1)
    power = reductions.sum(powers + factors.row_powers[..., 0] + factors.column_powers[:, 0], 1)
    own = scaling.exponent(product)
    return scaling.ldexp(logic.where(factors.is_odd, 0 - product, product), -own), power + own


def _trace_of_product(a: Array, b: Array) -> Array:
    return reductions.sum(a.mT * b, (1, 2))


def det(x: ArrayLike, /) -> Array:
    """The determinant of each matrix. Only the result can overflow or underflow."""
    a = as_matrices("det", x, square=True)
    return unflatten(det_p(flatten(a)), a)


def _det_jvp(at: rules.Tangents, a: Array) -> Array:
    return _trace_of_product(adjugate_p(a), at.filled[0])


def _adjugate_sample(x: Array) -> Array:
    return adjugate_p(well_conditioned(x))


@composite(
    samples=[Sample(lambda x: det(well_conditioned(x)[:, ::-1]), Given((FREE, 3, 3)))],
    jvp=_det_jvp,
    batch=rules.folded(),
)
def det_p(a: Array) -> Array:
    mantissa, power = _mantissa_and_power(lu.factor(a))
    return astype(scaling.ldexp(mantissa, power), a.dtype)


def _adjugate_jvp(at: rules.Tangents, a: Array) -> Array:
    moved = bmm(at.filled[0], inv_p(a))
    trace = reductions.sum(matrices.main_diagonal(moved), 1)
    return at.result * trace[:, None, None] - bmm(at.result, moved)


@composite(
    samples=[Sample(_adjugate_sample, Given((FREE, 3, 3)))],
    jvp=_adjugate_jvp,
    batch=rules.folded(),
)
def adjugate_p(a: Array) -> Array:
    """`det(a) * inv(a)`, which singular matrices have too: a tiny pivot's error cancels in it."""
    factors = lu.factor(a)
    rows, columns = matrices.positions(a)
    is_zero_pivot = (rows == columns) & (factors.packed == 0)
    factors = factors._replace(
        packed=logic.where(is_zero_pivot, scaling.epsilon(a), factors.packed)
    )
    mantissa, power = (x[:, None, None] for x in _mantissa_and_power(factors))
    powers = power - (factors.row_powers + factors.column_powers).mT
    return scaling.ldexp(factors.inverse() * astype(mantissa, a.dtype), powers)


def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The sign of each determinant and the logarithm of its magnitude, or 0 and -inf for 0."""
    a = as_matrices("slogdet", x, square=True)
    return SlogdetResult(*(unflatten(y, a) for y in slogdet_p.many(flatten(a))))


def slogdet_tangents(tangent: Array, a: Array, sign: Array, logarithm: Array) -> list[Array | None]:
    change = _trace_of_product(inv_p(a), tangent)
    if dtypes.kind(a.dtype) != "complex":
        return [None, change]
    return [arithmetic.imag(change) * (1j * sign), arithmetic.real(change)]


@composite(
    samples=[
        Sample(lambda x: [*slogdet(well_conditioned(x))], Given((FREE, 3, 3), dtypes.complex64))
    ],
    batch=rules.folded(),
)
def slogdet_p(a: Array) -> list[Array]:
    mantissa, power = _mantissa_and_power(lu.factor(a))
    logarithm = transcendental.log(abs(mantissa)) + astype(power, dtypes.float64) * math.log(2)
    return [astype(arithmetic.sign(mantissa), a.dtype), astype(logarithm, dtypes.real_of(a.dtype))]
