"""Runs of equal elements: the distinct ones, and the commonest."""

from __future__ import annotations

import math

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import Site
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import is_left_out, same
from legato.torch.ops.indexing import at_least_1d, sort


def _lexicographic_order(rows: Array) -> Array:
    """A stable sort by each column, from the last to the first."""
    count, width = rows.shape
    if same(width, 1):
        return lg.argsort(rows[:, 0])

    def by_column(n: Array, order: Array) -> Array:
        return order[lg.argsort(rows[order, width - 1 - n])]

    order: Array = lg.fori_loop(0, width, by_column, lg.arange(count))
    return order


def _runs(x: Array, dim: int | None, sorting: bool, site: Site) -> list[Array | None]:
    """The first slice of each run of equal ones, each slice's run, and the runs' lengths."""
    slices = x.reshape(x.size) if dim is None else lg.moveaxis(x, dim, 0)
    count = slices.shape[0]
    if same(count, 0):
        return [None] * len(site.example)
    rows, positions = slices.reshape(count, math.prod(slices.shape[1:])), lg.arange(count)
    order = _lexicographic_order(rows) if sorting else positions
    ordered = rows[order] if sorting else rows
    begins = (ordered != lg.roll(ordered, 1, axis=0)).any(1) | (positions == 0)
    (starts,) = lg.nonzero(begins)
    numbers = lg.cumulative_sum(begins, dtype=lg.int64) - 1
    inverse = lg.zeros_like(numbers).at[order].set(numbers, unique=True) if sorting else numbers
    results = (
        lg.moveaxis(slices[order[starts]], 0, dim or 0),
        inverse.reshape(x.shape) if dim is None else inverse,
        lg.concat([starts, lg.asarray(count)[None]])[1:] - starts,
    )
    # What was not asked for is empty, but not on every device.
    return [
        None if is_left_out(example) else result
        for result, example in zip(results, site.example, strict=False)
    ]


lowers("_unique", "_unique2")(lambda x, *wanted, site: _runs(x, None, True, site))
lowers("unique_dim")(lambda x, dim, *wanted, site: _runs(x, dim, True, site))
lowers("unique_dim_consecutive")(lambda x, dim, *wanted, site: _runs(x, dim, False, site))
lowers("unique_consecutive")(lambda x, inverse, counts, dim, *, site: _runs(x, dim, False, site))


@lowers("mode.default")
def mode(x: Array, dim: int, keepdim: bool, *, site: Site) -> list[Array]:
    """The least of the commonest values, and the last place that has it."""
    values, order = sort(lg.moveaxis(at_least_1d(x), dim, -1))
    positions = lg.arange(values.shape[-1])
    begins = values != lg.roll(values, 1, axis=-1)
    so_far = positions - lg.cumulative_max(lg.where(begins, positions, 0), axis=-1)
    last = so_far.argmax(-1, keepdims=True)
    return [lg.take_along_axis(part, last).reshape(site.shape) for part in (values, order)]
