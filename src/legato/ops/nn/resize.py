"""Resizing one axis, for `interpolate` and for importers: the filters, and the sum of their taps.

A caller says which inputs each result reads, and how far away they are. That is its coordinate
mode, which PyTorch and ONNX Runtime round differently, and the rounding decides ties.
"""

from __future__ import annotations

from dataclasses import dataclass

from legato.ops.core.array import Array
from legato.ops.core.conversion import widen
from legato.ops.indexing.gather import gather
from legato.ops.pointwise.arithmetic import maximum
from legato.ops.pointwise.logic import where
from legato.ops.reduce.reductions import add_terms


@dataclass(frozen=True)
class ResizeFilter:
    """The weights of linear or cubic interpolation."""

    #: The coefficient of Keys' cubic, or None for a triangle.
    cubic: float | None = None
    #: Whether the cubic's outer piece has the coefficient as a factor, which saves a rounding.
    factored: bool = False

    @property
    def radius(self) -> int:
        """The distance from which weights are zero."""
        return 1 if self.cubic is None else 2

    def weights(self, distances: Array) -> Array:
        d, a = distances, self.cubic
        if a is None:
            return maximum(1 - d, 0)
        inner, outer = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d
        outer = (outer - 4) * a if self.factored else outer * a - 4 * a
        return where(d <= 1, inner, where(d < 2, outer, 0))


def resize_axis(
    x: Array,
    axis: int,
    indices: Array,
    weights: Array | None = None,
    *,
    checked: bool = False,
    skip_zeros: bool = False,
) -> Array:
    """Along `axis`, the sums of `x` at `indices` [size, taps] times `weights`, in float32 or wider.

    With no weights there is one tap, which is copied. An index of -1 reads zero, unless `checked`,
    when indices are those of `take`. With `skip_zeros`, a weight of 0 stops a NaN.
    """
    if weights is None:
        return gather(x, [indices[:, 0]], axis, raw=not checked)
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - 1 - axis))
    terms = gather(widen(x), [indices], axis, raw=not checked) * weights
    return where(weights == 0, 0, terms).sum(axis + 1) if skip_zeros else add_terms(terms, axis + 1)
