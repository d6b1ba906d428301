"""Loops whose number of trips follows from shapes, and which therefore have a reverse mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from legato._util.errors import ArgumentError, DTypeError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dim import Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import Graph, TensorType
from legato.ops.control.while_cond import counted_loop, first_carry, match_types
from legato.ops.core import conversion, pytrees
from legato.ops.core.apply import apply_many
from legato.ops.core.arguments import as_int, as_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.core.tracing import inline, row_type, split, stage, types_of
from legato.ops.indexing.dynamic_slice import dynamic_slice, dynamic_update_slice
from legato.ops.shape.creation import zeros

T = TypeVar("T")


def scan(
    f: Callable[[T, Any], tuple[T, Any]],
    init: T,
    xs: Any = None,
    length: Size | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[T, Any]:
    """Run `carry, y = f(carry, x)` for each `x` along the first axis of `xs`.

    Gives the last carry, and the `y`s stacked. All three are pytrees of arrays. Without `xs`,
    `length` says how many steps to take. Each trip of the loop on the device takes `unroll` steps,
    or all of them if that is True.

    Reverse mode keeps each step's carry and the results of its matmuls, and computes the rest
    again. With `checkpoint` on `f` it keeps only the carry.
    """
    return _scan("scan", f, init, xs, length, bool(reverse), unroll)


def _scan(
    name: str,
    f: Callable[..., Any],
    init: Any,
    xs: Any,
    length: Size | None,
    reverse: bool,
    unroll: int | bool,
) -> tuple[Any, Any]:
    (leaves, structure), (sequences, x_structure) = pytrees.flatten(init), pytrees.flatten(xs)
    device = conversion.device_of([*leaves, *sequences])
    sequences = [conversion.beside(x, device) for x in sequences]
    steps = _length(sequences, length)
    if isinstance(unroll, bool):
        unroll = max(int(steps), 1) if unroll else 1
    y_structures = []

    def body(carry: Iterable[Array], rows: Iterable[Array]) -> tuple[list[Any], list[Any]]:
        pair = f(structure.unflatten(carry), x_structure.unflatten(rows))
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise DTypeError(f"{name}: the function must return a pair, (carry, y); y may be None")
        ys, y_structure = pytrees.flatten(pair[1])
        y_structures.append(y_structure)
        return pytrees.flatten_as(name, pair[0], structure), ys

    start = first_carry(
        leaves, device, lambda c: body(c, (zeros(x.shape[1:], x.dtype) for x in sequences))[0]
    )

    def step(*inputs: Array) -> list[Array]:
        following, ys = body(*split(inputs, len(start)))
        carry = match_types(name, "each value that is carried", following, types_of(start))
        return [*carry, *map(conversion.asarray, ys)]

    graph, closure = stage(step, [*types_of(start), *map(row_type, sequences)])
    params = {
        "body": graph,
        "carried": len(start),
        "sliced": len(sequences),
        "length": steps,
        "reverse": reverse,
        "unroll": as_int(name, "unroll", unroll, 1),
    }
    carry, ys = split(apply_many(scan_p, [*start, *sequences, *closure], params), len(start))
    return structure.unflatten(carry), y_structures[-1].unflatten(ys)


def _length(sequences: Sequence[Array], length: Size | None) -> Size:
    if not all(x.ndim for x in sequences):
        raise ShapeError("scan: every array in xs needs an axis to step along")
    lengths = [
        *(() if length is None else as_shape("scan", length)),
        *(x.shape[0] for x in sequences),
    ]
    if not lengths:
        raise ArgumentError("scan: without xs, length must be given")
    for other in lengths[1:]:
        require_equal(lengths[0], other, f"scan: the lengths {lengths} must be equal")
    return lengths[0]


def fori_loop(
    lower: ArrayLike, upper: ArrayLike, body_fun: Callable[[Array, T], T], init_val: T
) -> T:
    """Replace `init_val` by `body_fun(i, value)` for each i from `lower` up to `upper`.

    It has the derivatives of `scan` if the bounds are Python integers or sizes, and those of
    `while_loop`, with no reverse mode, if they are arrays.
    """
    if not (
        isinstance(lower, int | dim.Dim | np.integer)
        and isinstance(upper, int | dim.Dim | np.integer)
    ):
        return counted_loop(lower, upper, body_fun, init_val)
    first, _ = conversion.promote(
        lower, upper, device=conversion.device_of(pytrees.flatten(init_val)[0])
    )
    low, high = (x if isinstance(x, dim.Dim) else int(x) for x in (lower, upper))

    def step(carry: tuple[Array, T], _: None) -> tuple[tuple[Array, T], None]:
        value = body_fun(*carry)
        return (carry[0] + 1, value), None

    steps = dim.maximum(high - low, 0)
    return _scan("fori_loop", step, (first, init_val), None, steps, False, 1)[0][1]  # type: ignore[no-any-return]


def _infer(
    *operands: TensorType, body: Graph, carried: int, length: Size, **params: Any
) -> list[TensorType]:
    stacked = (TensorType((length, *y.type.shape), y.type.dtype) for y in body.outputs[carried:])
    return [*operands[:carried], *stacked]


def _reference(
    *operands: HostArray,
    body: Any,
    carried: int,
    sliced: int,
    length: int,
    reverse: bool,
    unroll: int,
) -> list[HostArray]:
    carry, xs, rest = split(operands, carried, sliced)
    ys = [np.empty((length, *y.static_shape), y.dtype) for y in body.result_types[carried:]]
    for i in range(length)[:: -1 if reverse else 1]:
        carry, rows = split(body(*carry, *(x[i, ...] for x in xs), *rest), carried)
        for y, row in zip(ys, rows, strict=True):
            y[i] = row
    return [*carry, *ys]


def _expand(
    *operands: Array,
    body: Graph,
    carried: int,
    sliced: int,
    length: Size,
    reverse: bool,
    unroll: int,
) -> list[Array]:
    start, xs, rest = split(operands, carried, sliced)

    def step(count: Array, state: list[Array]) -> list[Array]:
        i = length - 1 - count if reverse else count
        carry, ys = split(state, carried)
        rows = (
            dynamic_slice(x, [i, *[0] * (x.ndim - 1)], (1, *x.shape[1:])).reshape(x.shape[1:])
            for x in xs
        )
        carry, results = split(inline(body, [*carry, *rows, *rest]), carried)
        pairs = zip(ys, results, strict=True)
        return [
            *carry,
            *(dynamic_update_slice(y, row[None], [i, *[0] * row.ndim]) for y, row in pairs),
        ]

    def trip(number: Array, state: list[Array]) -> list[Array]:
        for offset in range(unroll):
            state = step(number * unroll + offset if unroll > 1 else number, state)
        return state

    state = [
        *start,
        *(zeros((length, *y.type.shape), y.type.dtype) for y in body.outputs[carried:]),
    ]
    trips = dim.floordiv(length, unroll)
    for first, end, function in ((0, trips, trip), (trips * unroll, length, step)):
        if dim.same(end - first, 1):
            state = function(conversion.asarray(first), state)
        elif not dim.same(first, end):
            state = counted_loop(first, end, function, state)
    return state


def _recurrence(xs: Array, w: Array, **options: Any) -> Any:
    def step(h: Array, x: Array) -> tuple[Array, Array]:
        following = h @ w + x / (1 + h * h)
        return following, following * h

    return scan(step, w[0], xs, **options)


#: Its operands are `carried` values, `sliced` sequences, and the rest. `body` takes them with one
#: row of each sequence, and gives the next carry and one row of each further result.
scan_p = Primitive(
    name="scan",
    infer=_infer,
    reference=_reference,
    expansion=_expand,
    size_params=("length",),
    samples=[
        Sample(_recurrence, Given((FREE, 4)), Given((4, 4), low=-0.3, high=0.3)),
        Sample(
            lambda xs, w: _recurrence(xs, w, reverse=True, unroll=3),
            Given((FREE, 4)),
            Given((4, 4), low=-0.3, high=0.3),
        ),
        Sample(
            lambda x: fori_loop(1, x.shape[0], lambda i, c: (c[1] * x[i], c[0] + 1), (0.0, x[0])),
            Given((FREE,), dtypes.float64, -1, 1),
        ),
    ],
)
