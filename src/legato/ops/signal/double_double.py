"""Double-double arithmetic: about 100 bits, as the unevaluated sum of two float64 or complex128.

It relies on every op being rounded on its own, which fusion promises. It has no derivatives.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from legato.ir import dtypes
from legato.ops.core.array import Array
from legato.ops.pointwise import arithmetic, logic
from legato.ops.pointwise.bitcast import bitcast
from legato.ops.shape.creation import zeros_like

# These keep 26 bits of a significand. Unlike Veltkamp's split, a mask cannot overflow.
_UPPER_BITS = -1 << 27
# Up to this many terms are added one by one, which makes a map that vectorises along other axes.
_MAX_UNROLLED = 8


class DoubleDouble(NamedTuple):
    #: The nearest double.
    high: Array
    low: Array

    @staticmethod
    def of(x: Array) -> DoubleDouble:
        return DoubleDouble(x, zeros_like(x))

    def map(self, function: Callable[[Array], Array]) -> DoubleDouble:
        """`function` must be exact, as a view is."""
        return DoubleDouble(function(self.high), function(self.low))


def add_dot(addend: DoubleDouble, a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """`addend` and the sum of `a * b` over their first axis, which `addend` lacks.

    Other axes of 1 broadcast. Where `b` is zero, `a` is ignored, even if it is not finite.
    """
    if dtypes.kind(addend.high.dtype) != "complex":
        return _add_real_dots(addend, [(a, b)])
    real, imag = arithmetic.real, arithmetic.imag
    p, q, r, s = a.map(real), a.map(imag), b.map(real), b.map(imag)
    parts = (
        _add_real_dots(addend.map(real), [(p, r), (q.map(operator.neg), s)]),
        _add_real_dots(addend.map(imag), [(p, s), (q, r)]),
    )
    return DoubleDouble(*map(arithmetic.as_complex, *parts))


def _add_real_dots(
    addend: DoubleDouble, pairs: Sequence[tuple[DoubleDouble, DoubleDouble]]
) -> DoubleDouble:
    """Rump's extraction: terms that are rounded to one coarse grid add up exactly, in any order."""
    terms = [addend.map(lambda x: x[None]), *(_product(a, b) for a, b in pairs)]
    bound = 2 * _sum(abs(x.high) for x in terms)
    coarse = [(bound + x.high) - bound for x in terms]
    rest = _sum((x.high - part) + x.low for x, part in zip(terms, coarse, strict=True))
    return _two_sum(_sum(coarse), rest)


def add(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    high, error = _two_sum(a.high, b.high)
    return _two_sum(high, error + (a.low + b.low))


def _two_sum(a: Array, b: Array) -> DoubleDouble:
    high = a + b
    from_b = high - a
    return DoubleDouble(high, (a - (high - from_b)) + (b - from_b))


def _product(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    """Dekker's, which needs no fused multiply-add."""
    (a1, a2), (b1, b2) = _split(a.high), _split(b.high)
    high = a.high * b.high
    error = (a1 * b1 - high) + a1 * b2 + a2 * b1 + a2 * b2
    product = DoubleDouble(high, error + (a.high * b.low + a.low * b.high))
    return product.map(lambda x: logic.where(b.high == 0, 0, x))


def _split(x: Array) -> tuple[Array, Array]:
    upper = bitcast(bitcast(x, dtypes.int64) & _UPPER_BITS, dtypes.float64)
    return upper, x - upper


def _sum(arrays: Iterable[Array]) -> Array:
    """Of all of them, each over its first axis."""
    parts: list[Array] = []
    for x in arrays:
        count = int(x.shape[0])
        parts += [x[k] for k in range(count)] if count <= _MAX_UNROLLED else [x.sum(0)]
    return functools.reduce(operator.add, parts)
