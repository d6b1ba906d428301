"""Counting values in bins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import legato as lg
from legato import Array, extend
from legato.torch.lowering.interpreter import Site, cast, provided
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size
from legato.torch.tensors import InputError

_NOT_FINITE = "the range of a histogram is not finite"


def _totals(bins: Array, is_inside: Array, count: Size, weights: Array | None = None) -> Array:
    """Without weights they are integers, which stay exact and add up in any order."""
    amounts = cast(is_inside, lg.int64) if weights is None else lg.where(is_inside, weights, 0)
    # A spare bin takes what is outside, even if there is no other.
    totals = lg.zeros((count + 1,), amounts.dtype).at[lg.where(is_inside, bins, count)].add(amounts)
    return extend.narrow(totals, 0, 0, count)


def _span(x: Array, margin: float) -> tuple[Array, Array]:
    """The least and greatest of the vector `x`, `margin` further out if they are equal.

    They are 0 if it is empty.
    """
    filler = lg.pad(x, [(0, 1)])[:1]
    low, high = lg.concat([x, filler]).min(), lg.concat([x, filler]).max()
    gap = cast(low == high, x.dtype) * margin
    return provided(low - gap, lg.isfinite(low) & lg.isfinite(high), _NOT_FINITE), high + gap


def _require_range(low: Any, high: Any) -> None:
    if not (math.isfinite(low) and math.isfinite(high)):
        raise InputError(_NOT_FINITE)
    if low > high:
        raise InputError(f"the range of a histogram must not descend, as {low} to {high} does")


@lowers("histc")
def histc(x: Array, count: int, low: Any, high: Any) -> Array:
    is_whole = lg.isdtype(x.dtype, "integral")
    x = (cast(x, lg.int64) if is_whole else x).reshape(-1)
    is_known = isinstance(low, int | float) and isinstance(high, int | float)
    first, last = cast(low, x.dtype), cast(high, x.dtype)
    if is_known and low != high:
        _require_range(low, high)
    else:
        is_given = first != last
        least, most = _span(lg.where(is_given, 0, x), 1)
        first, last = lg.where(is_given, first, least), lg.where(is_given, last, most)
        first = provided(first, lg.isfinite(last - first) & (first <= last), _NOT_FINITE)
    # The order of these steps decides the bin of a value at an edge.
    scaled = (x - first) * count
    bins = scaled // (last - first) if is_whole else cast(scaled / (last - first), lg.int64)
    return _totals(lg.clip(bins, 0, count - 1), (x >= first) & (x <= last), count)


@lowers("bincount")
def bincount(x: Array, weights: Array | None, least: Size, *, site: Site) -> Array:
    if x.ndim != 1 or not lg.isdtype(x.dtype, "integral"):
        raise InputError(f"bincount takes a vector of integers, not {x.dtype}{list(x.shape)}")
    x = cast(x, lg.int64)
    needed = lg.pad(x + 1, [(0, 1)]).max()
    needed = provided(needed, x >= 0, "bincount takes no negative integers")
    count = extend.measure(lg.maximum(needed, cast(least, lg.int64)))
    return _totals(x, x >= 0, count, None if weights is None else cast(weights, site.dtype))


def _even_edges(x: Array, count: int, limits: Sequence[float] | None) -> Array:
    if limits is None:
        low, high = _span(x, 0.5)
        is_empty = lg.asarray(x.size) == 0
        low, high = lg.where(is_empty, 0, low), lg.where(is_empty, 1, high)
    else:
        _require_range(*limits)
        margin = 0.5 * (limits[0] == limits[1])
        low, high = cast(limits[0] - margin, x.dtype), cast(limits[1] + margin, x.dtype)
    # As `torch.linspace`: from the nearer end, and rounded once.
    step, steps = cast((high - low) / count, lg.float64), lg.arange(count + 1)
    edges = lg.where(steps < (count + 1) // 2, low + step * steps, high - step * (count - steps))
    return cast(edges, x.dtype)


@lowers("_histogramdd_bin_edges")
def bin_edges(x: Array, counts: Sequence[int], *, range: Sequence[float] | None) -> list[Array]:
    return [
        _even_edges(x[..., n].reshape(-1), count, range[2 * n : 2 * n + 2] if range else None)
        for n, count in enumerate(counts)
    ]


@lowers("_histogramdd_from_bin_tensors")
def between_edges(
    x: Array, edges: Sequence[Array], *, weight: Array | None, density: bool
) -> Array:
    shape = [along.shape[0] - 1 for along in edges]
    bins, is_inside, volumes = lg.asarray(0), lg.asarray(True), lg.ones((), x.dtype)
    for n, (along, count) in enumerate(zip(edges, shape, strict=True)):
        values = x[..., n].reshape(-1)
        bins = bins * count + lg.searchsorted(along[1:-1], values, side="right")
        is_inside = is_inside & (values >= along[0]) & (values <= along[-1])
        volumes = volumes[..., None] * lg.diff(along)
    weights = None if weight is None else weight.reshape(-1)
    totals = cast(_totals(bins, is_inside, math.prod(shape), weights), x.dtype).reshape(shape)
    return totals / totals.sum() / volumes if density else totals


@lowers("_histogramdd_from_bin_cts")
def in_even_bins(
    x: Array, counts: Sequence[int], *, range: Any, weight: Array | None, density: bool
) -> Array:
    return between_edges(x, bin_edges(x, counts, range=range), weight=weight, density=density)


@lowers("histogram")
def histogram(
    x: Array, bins: Array | int, *, range: Any = None, weight: Array | None, density: bool
) -> list[Array]:
    edges = bins if isinstance(bins, Array) else _even_edges(x.reshape(-1), bins, range)
    return [between_edges(x[..., None], [edges], weight=weight, density=density), edges]
