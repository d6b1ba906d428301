"""`vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from legato._util.errors import ArgumentError, ShapeError
from legato.ir.builder import require_equal
from legato.ir.dim import Size
from legato.ir.graph import TensorType
from legato.ops.core import conversion, pytrees
from legato.ops.core.arguments import as_axis, as_shape, replaced, require_function
from legato.ops.core.array import Array
from legato.ops.core.tracing import stage
from legato.ops.shape import views
from legato.transforms.batching import Batched, batch
from legato.transforms.running import perform


def vmap(
    fun: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, *, axis_size: Size | None = None
) -> Callable[..., Any]:
    """`fun` applied to each slice of its arguments, with the results stacked, as one program.

    `in_axes` is the axis to slice, or None to pass an argument whole, or a tuple with one of those,
    or a pytree of them, for each argument. Keyword arguments are sliced along axis 0. `out_axes`
    says the same of the results. `axis_size` is needed only if no argument is sliced.

    A `cond` or a `while_loop` runs for the whole batch while any example needs it. An example is
    never harmed by a bad index, a NaN or an endless loop in code that it skips.
    """
    require_function("vmap", fun)
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytrees.flatten((args, kwargs))
        wanted = pytrees.spread_prefix("vmap's in_axes", prefix, structure.child(0))
        wanted += [0] * structure.child(1).num_leaves
        device = conversion.device_of(leaves)
        arrays = {
            n: conversion.beside(leaves[n], device) for n, a in enumerate(wanted) if a is not None
        }
        axes = [as_axis("vmap's in_axes", wanted[n], x.ndim) for n, x in arrays.items()]
        size = _size(list(arrays.values()), axes, axis_size)
        structures = []

        def example(*slices: Array) -> list[Array]:
            values = dict(enumerate(leaves)) | dict(zip(arrays, slices, strict=True))
            own: Any = structure.unflatten(values.values())
            results, returned = pytrees.flatten(fun(*own[0], **own[1]))
            structures.append(returned)
            return [conversion.asarray(x) for x in results]

        pairs = zip(arrays.values(), axes, strict=True)
        graph, closure = stage(
            example, [TensorType(replaced(x.shape, a), x.dtype) for x, a in pairs]
        )
        places = pytrees.spread_prefix("vmap's out_axes", out_axes, structures[0])

        def flat(*operands: Array) -> list[Array]:
            batched = [
                Batched(views.moveaxis(x, a, 0), True) for x, a in zip(operands, axes, strict=False)
            ]
            batched += [Batched(x, False) for x in operands[len(axes) :]]
            return [
                _placed(x, a, size)
                for x, a in zip(batch(graph, batched, size), places, strict=True)
            ]

        return structures[0].unflatten(perform(flat, [*arrays.values(), *closure]))

    return mapped


def _size(arrays: Sequence[Array], axes: Sequence[int], given: Size | None) -> Size:
    sizes = [*(() if given is None else as_shape("vmap", given))]
    sizes += [x.shape[axis] for x, axis in zip(arrays, axes, strict=True)]
    if not sizes:
        raise ArgumentError("vmap: no argument is sliced, so axis_size must be given")
    size = sizes[0]
    for other in sizes[1:]:
        size = require_equal(size, other, f"vmap: the sliced axes have different sizes, {sizes}")
    return size


def _placed(result: Batched, axis: int | None, size: Size) -> Array:
    if axis is not None:
        return views.moveaxis(result.spread(size), 0, axis)
    if result.mapped:
        raise ShapeError("vmap: out_axes is None for a result that differs between the slices")
    return result.array
