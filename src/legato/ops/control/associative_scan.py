"""A parallel prefix scan with the user's own operation.

Brent and Kung's odd-even recursion halves the length at each level, and does linear work. A dynamic
length has no known number of levels, so after a few, a loop of Hillis and Steele's doubling steps
scans what is left. The operation only ever meets the totals of two adjacent runs of elements, so
no padding can overflow and spoil a gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import repeat
from typing import TypeAlias, TypeVar

from legato._util.errors import ArgumentError
from legato.ir import dim
from legato.ir.builder import require_equal
from legato.ir.dim import Size
from legato.ops.control.scan import fori_loop
from legato.ops.control.while_cond import match_types
from legato.ops.core import pytrees
from legato.ops.core.apply import unchanged
from legato.ops.core.arguments import as_axis, require_function
from legato.ops.core.array import Array
from legato.ops.core.conversion import together
from legato.ops.core.markers import stop_gradient
from legato.ops.core.tracing import types_of
from legato.ops.indexing.gather import along, gather
from legato.ops.pointwise.logic import where
from legato.ops.shape import views
from legato.ops.shape.creation import arange

T = TypeVar("T")
Combine: TypeAlias = Callable[[list[Array], list[Array]], list[Array]]

# Each level costs kernels, and halves the work of the doubling steps, which with this many stays
# below twice the length.
_DYNAMIC_LEVELS = 4
# No axis has 2 to this power of elements.
_MAX_LENGTH_BITS = 40


def associative_scan(fn: Callable[[T, T], T], elems: T, reverse: bool = False, axis: int = 0) -> T:
    """`[a, fn(a, b), fn(fn(a, b), c), ...]` for the elements along `axis`, found in parallel.

    `elems` is a pytree of arrays with one length along `axis`, which may be dynamic. `fn` must be
    associative, but need not commute. It takes two pytrees of many elements, still along `axis`,
    and combines them one by one into a third, with the same shapes and dtypes.

    With `reverse` the scan starts at the end, and gives `[..., fn(fn(z, y), x), fn(z, y), z]`.
    """
    require_function("associative_scan", fn)
    leaves, structure = pytrees.flatten(elems)
    if not leaves:
        raise ArgumentError("associative_scan: elems has no arrays")
    arrays = together(*leaves)
    axis = as_axis("associative_scan", axis, arrays[0].ndim)
    lengths = [x.shape[as_axis("associative_scan", axis, x.ndim)] for x in arrays]
    for other in lengths[1:]:
        require_equal(lengths[0], other, f"associative_scan: the lengths {lengths} must be equal")

    def combine(earlier: list[Array], later: list[Array]) -> list[Array]:
        result = fn(structure.unflatten(earlier), structure.unflatten(later))  # type: ignore[arg-type]
        found = pytrees.flatten_as("associative_scan", result, structure)
        return match_types("associative_scan", "each result of fn", found, types_of(later))

    def ordered(xs: list[Array]) -> list[Array]:
        return [views.flip(x, axis=axis) if reverse else unchanged(x) for x in xs]

    results = _odd_even(combine, ordered(arrays), axis, lengths[0], _DYNAMIC_LEVELS)
    return structure.unflatten(ordered(results))  # type: ignore[return-value]


def _odd_even(
    combine: Combine, xs: list[Array], axis: int, length: Size, levels: int
) -> list[Array]:
    """The scan of the pairs gives the odd places, and each of those the even place after it."""
    if dim.at_least(1, length):
        return xs
    if levels <= 0 and not isinstance(length, int):
        return _doubling(combine, xs, axis, length)

    def every_other(start: int, count: Size) -> list[Array]:
        return [views.narrow(x, axis, start, count, 2) for x in xs]

    pairs, others = dim.floordiv(length, 2), dim.floordiv(dim.maximum(length - 1, 0), 2)
    totals = combine(every_other(0, pairs), every_other(1, pairs))
    odds = _odd_even(combine, totals, axis, pairs, levels - 1)
    evens = [views.narrow(x, axis, 0, others) for x in odds]
    if not dim.same(others, 0):
        evens = combine(evens, every_other(2, others))

    def interleaved(x: Array, odd: Array, even: Array) -> Array:
        even = views.concat([views.narrow(x, axis, 0, dim.minimum(length, 1)), even], axis=axis)
        even, odd = (views.spread(y, axis, start, 2, length) for start, y in enumerate((even, odd)))
        return where(along(axis, length, x.ndim, x.device) & 1 == 1, odd, even)

    return list(map(interleaved, xs, odds, evens))


def _doubling(combine: Combine, xs: list[Array], axis: int, length: Size) -> list[Array]:
    """After step k, each place holds the total of the 2 ** (k + 1) elements that end there."""

    def step(number: Array, xs: list[Array]) -> list[Array]:
        distance = 1 << number
        finished = [along(axis, length, x.ndim) < distance for x in xs]

        def operand(x: Array, is_finished: Array, back: Size | Array) -> Array:
            own = gather(x, [arange(length) - back], axis, raw=True, unique=True)
            # The places that are finished repeat the work of the first that is not.
            first = gather(stop_gradient(x), [(distance - back)[None]], axis, raw=True)
            return where(is_finished, first, own)

        earlier, later = (list(map(operand, xs, finished, repeat(back))) for back in (distance, 0))
        return list(map(where, finished, xs, combine(earlier, later)))

    # Reverse mode needs the number of steps as a size.
    last = dim.maximum(length - 1, 0)
    bits = range(_MAX_LENGTH_BITS - _DYNAMIC_LEVELS)
    return fori_loop(0, sum(dim.minimum(dim.floordiv(last, 1 << k), 1) for k in bits), step, xs)
