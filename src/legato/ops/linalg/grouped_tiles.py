"""Grouped matmuls in terms of other ops. `grouped_matmul.py` describes their operands.

The definitions sort the rows by group, and loop over tiles of one expert's rows. So they hold one
matrix at a time, and touch no other than those in use.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ops.control.while_cond import while_loop
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, widen
from legato.ops.indexing.gather import along, gather
from legato.ops.indexing.scatter import put
from legato.ops.linalg import quantized
from legato.ops.linalg.matmul import bmm
from legato.ops.pointwise.logic import where
from legato.ops.reduce import reductions
from legato.ops.reduce.sorting import sort_rows_p
from legato.ops.shape.creation import arange, zeros

# Each tile copies its expert's matrix, and the last of an expert is padded.
_TILE_ROWS = 64


def sort_by_group(groups: Array, experts: Size) -> tuple[Array, Array]:
    """The groups as a sorted vector, with `experts` for none, and the row that each belongs to."""
    # Flattened first, so that equal groups of different shapes share their sort.
    flat = groups.reshape(1, groups.size)
    keys = astype(where(flat < 0, experts, flat), dtypes.uint32)
    bits = max(int(min(dim.bounds(experts)[1], 2**32 - 1)).bit_length(), 1)
    ordered, rows = sort_rows_p.many(keys, descending=False, count=None, bits=bits)
    return ordered.reshape(groups.size), rows.reshape(groups.size)


def _over_tiles(
    groups: Array, experts: Size, step: Callable[[Array, Array, Array], Array], start: Array
) -> Array:
    """`step(result, expert, rows)` for each tile. `rows` count through `groups`, and -1 pads."""
    ordered, order = sort_by_group(groups, experts)

    def expert_at(places: Array) -> Array:
        found = astype(gather(ordered, [places], raw=True), dtypes.int64)
        return where(places < groups.size, found, experts)

    def advance(state: tuple[Array, Array]) -> tuple[Array, Array]:
        first, result = state
        places, expert = first + arange(_TILE_ROWS), expert_at(first)
        belongs = expert_at(places) == expert
        rows = where(belongs, gather(order, [places], raw=True), -1)
        return first + reductions.sum(belongs), step(result, expert, rows)

    first = zeros((), dtypes.int64)
    return while_loop(lambda state: expert_at(state[0]) < experts, advance, (first, start))[1]


def _rows_of(x: Array, rows: Array, slots: Size = 1) -> Array:
    return widen(gather(x, [rows // dim.maximum(slots, 1)], raw=True))


def _matrices(stored: Sequence[Array], experts: Array, x: Array, transposed: bool) -> Array:
    """Those of `experts`, widened, with their last axis along the rows of `x`."""
    chosen = [gather(part, [experts], raw=True) for part in stored]
    matrices = quantized.dequantize(chosen[0], chosen[1], x.dtype) if chosen[1:] else chosen[0]
    return widen(matrices.mT if transposed else matrices)


def gemm_by_tiles(x: Array, groups: Array, *stored: Array, transposed: bool) -> Array:
    weights = stored[0]
    k = quantized.row_length(weights) if stored[1:] else weights.shape[2]
    columns = k if transposed else weights.shape[1]

    def step(result: Array, expert: Array, rows: Array) -> Array:
        tile = bmm(_rows_of(x, rows, groups.shape[1]), _matrices(stored, expert, x, transposed).T)
        return put(result, astype(tile, x.dtype), [rows[:, None], along(1, columns, 2)])

    result = _over_tiles(groups, weights.shape[0], step, zeros((groups.size, columns), x.dtype))
    return result.reshape(*groups.shape, columns)


def gemm_by_rows(x: Array, groups: Array, *stored: Array, transposed: bool) -> Array:
    """For few rows. The gather fuses into the sums, so each row reads its matrix where it lies."""
    terms = widen(x)[:, None, None, :] * _matrices(stored, groups, x, transposed)
    return astype(where(groups[..., None] < 0, 0, reductions.sum(terms, -1)), x.dtype)


def wgrad_by_tiles(products: Array, x: Array, groups: Array, *, experts: Size) -> Array:
    shape = experts, products.shape[2], x.shape[1]
    flat = products.reshape(groups.size, shape[1])

    def step(result: Array, expert: Array, rows: Array) -> Array:
        tile = bmm(_rows_of(flat, rows).T, _rows_of(x, rows, groups.shape[1]))
        places = [expert, along(0, shape[1], 2), along(1, shape[2], 2)]
        return put(result, gather(result, [expert], raw=True) + tile, places)

    return astype(
        _over_tiles(groups, experts, step, zeros(shape, dtypes.widened(x.dtype))), x.dtype
    )
