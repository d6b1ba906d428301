"""Determinants, from the pivots of an LU factorisation."""

from __future__ import annotations

import math
from typing import NamedTuple

from legato.ir import dim, dtypes
from legato.ops.control.while_cond import while_loop
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, astype
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg import lu, matrices, scaling
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.matrices import as_matrices, flatten, unflatten, well_conditioned
from legato.ops.linalg.solve import inv_p
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions
from legato.ops.shape import creation

# This many factors within √2 of 1 have a product that is in range.
_MAX_FACTORS = 1024


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


def _split(x: Array) -> tuple[Array, Array]:
    """`x` as a factor within √2 of 1, in double precision, and a power of two."""
    powers = scaling.exponent(abs(x) * math.sqrt(2))
    return astype(scaling.ldexp(x, -powers), dtypes.EXACT[dtypes.kind(x.dtype)]), powers


def _mantissa_and_power(factors: lu.LU) -> tuple[Array, Array]:
    """The determinant as `mantissa * 2 ** power`, with a mantissa in double precision."""
    wide, powers = _split(matrices.main_diagonal(factors.packed))
    power = reductions.sum(powers + factors.row_powers[..., 0] + factors.column_powers[:, 0], 1)
    n = wide.shape[1]
    if not dim.at_least(_MAX_FACTORS, n):
        count, width = dim.ceildiv(n, _MAX_FACTORS), dim.minimum(n, _MAX_FACTORS)
        index = creation.arange(count)[:, None] * width + creation.arange(width)
        groups = logic.where(index < n, matrices.pick(wide, index, 1), 1)
        wide, powers = _split(reductions.prod(groups, 2))
        power = power + reductions.sum(powers, 1)
    product = reductions.prod(wide, 1)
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
    fixed_sizes=matrices.small_sizes,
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
    fixed_sizes=matrices.small_sizes,
)
def adjugate_p(a: Array) -> Array:
    """`det(a) * inv(a)`, which singular matrices have too: a tiny pivot's error cancels in it."""
    rows, columns = matrices.positions(a)
    noise = scaling.epsilon(a) * transcendental.sin(astype((rows + 1) * (columns + 2), a.dtype))

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, moved, _ = state
        factors = lu.factor(moved)
        is_zero_pivot = (rows == columns) & (factors.packed == 0)
        factors = factors._replace(
            packed=logic.where(is_zero_pivot, scaling.epsilon(a), factors.packed)
        )
        mantissa, power = (x[:, None, None] for x in _mantissa_and_power(factors))
        inverse, powers = factors.inverse(), factors.row_powers + factors.column_powers
        # A chain of tiny pivots, as a shift matrix has, overflows. Rounding errors break it up.
        is_sound = matrices.all_finite(inverse)
        return (
            count + logic.where(reductions.all(is_sound), 2, 1),
            logic.where(is_sound[:, None, None], a, a + scaling.ldexp(noise, powers)),
            scaling.ldexp(inverse * astype(mantissa, a.dtype), power - powers.mT),
        )

    return while_loop(lambda state: state[0] < 2, attempt, (asarray(0), a, a))[2]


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
    fixed_sizes=matrices.small_sizes,
)
def slogdet_p(a: Array) -> list[Array]:
    mantissa, power = _mantissa_and_power(lu.factor(a))
    logarithm = transcendental.log(abs(mantissa)) + astype(power, dtypes.float64) * math.log(2)
    return [astype(arithmetic.sign(mantissa), a.dtype), astype(logarithm, dtypes.real_of(a.dtype))]
