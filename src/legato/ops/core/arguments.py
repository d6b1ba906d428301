"""Checking and normalising the axes, shapes and counts that users pass."""

import operator
from collections.abc import Iterable, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError, AxisError, DTypeError, Error, ShapeError
from legato.ir import dim
from legato.ir.builder import require_at_least, require_equal
from legato.ir.dim import Dim, Shape, Size


def as_int(name: str, what: str, value: Any, least: int | None = None) -> int:
    try:
        number = operator.index(value)
    except TypeError as error:
        if isinstance(error, Error):
            raise
        raise DTypeError(f"{name}: {what} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ArgumentError(f"{name}: {what} must be at least {least}, not {number}")
    return number


def as_float(name: str, what: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        if isinstance(error, Error):
            raise
        raise DTypeError(f"{name}: {what} must be a number, not {value!r}") from None


def as_ints(name: str, what: str, value: Any, count: int, least: int) -> tuple[int, ...]:
    """One integer for each of `count` axes, from one for all or a sequence."""
    values = list(value) if isinstance(value, Sequence) else [value]
    values *= count if len(values) == 1 else 1
    if len(values) != count:
        raise ArgumentError(f"{name}: {what} takes one integer or {count}, not {value!r}")
    return tuple(as_int(name, what, item, least) for item in values)


def as_size(name: str, what: str, value: Any) -> Size:
    return value if isinstance(value, Dim) else as_int(name, what, value)


def as_sizes(name: str, value: Any) -> Shape:
    items = value if isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0 else [value]
    return tuple(as_size(name, "a size", item) for item in items)


def as_shape(name: str, value: Any) -> Shape:
    shape = as_sizes(name, value)
    for size in shape:
        require_at_least(size, 0, f"{name}: the shape {list(shape)} has a negative size")
    return shape


def as_axis(name: str, axis: Any, ndim: int) -> int:
    number = as_int(name, "an axis", axis)
    if not -ndim <= number < ndim:
        raise AxisError(f"{name}: axis {number} is out of range for {ndim} axes")
    return number % ndim


def as_axes(name: str, axes: int | Iterable[int] | None, ndim: int) -> tuple[int, ...]:
    """Distinct axes in the order given. None stands for all."""
    if axes is None:
        return tuple(range(ndim))
    listed = list(axes) if isinstance(axes, Iterable) else [axes]
    numbers = tuple(as_axis(name, axis, ndim) for axis in listed)
    if len(set(numbers)) != len(numbers):
        raise AxisError(f"{name}: an axis is repeated in {listed}")
    return numbers


def as_choice(name: str, what: str, value: Any, choices: Sequence[Any]) -> Any:
    if not (isinstance(value, str | None) and value in choices):
        raise ArgumentError(f"{name}: {what} is one of {list(choices)}, not {value!r}")
    return value


def is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def exact_key(value: Any) -> object:
    """A key that tells apart values which are equal but trace differently, as 1 and 1.0 do."""
    if isinstance(value, tuple | frozenset):
        return type(value), (tuple if isinstance(value, tuple) else frozenset)(
            map(exact_key, value)
        )
    if is_dataclass(value) and not isinstance(value, type):
        # A dataclass that is compared by identity may have fields that cannot be hashed.
        parts = (getattr(value, field.name) for field in fields(value))
        return value, tuple(exact_key(part) for part in parts if is_hashable(part))
    return type(value), repr(value) if isinstance(value, float | complex | np.inexact) else value


def require_function(name: str, value: Any) -> None:
    if not callable(value):
        raise DTypeError(f"{name} takes a function, not {type(value).__name__}")


def require_rank(name: str, what: str, shape: Shape, *ranks: int) -> None:
    if len(shape) not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ShapeError(f"{name}: {what} must have {wanted} axes, but has shape {list(shape)}")


def require_shape(name: str, what: str, shape: Shape, wanted: Shape) -> None:
    message = f"{name}: {what} must have shape {list(wanted)}, but has {list(shape)}"
    if len(shape) != len(wanted):
        raise ShapeError(message)
    for a, b in zip(shape, wanted, strict=True):
        require_equal(a, b, message)


def broadcast_shapes(name: str, *shapes: Shape) -> Shape:
    """NumPy's rule, except that a dynamic axis never stretches."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if dim.same(result[axis], 1):
                result[axis] = size
            elif not (dim.same(size, 1) or dim.same(size, result[axis])):
                listed = " and ".join(str(list(s)) for s in shapes)
                message = f"{name}: shapes {listed} do not broadcast"
                if isinstance(size - result[axis], Dim):
                    message += "; a dynamic size stretches only if lg.Dim's bounds show it to be 1"
                result[axis] = require_equal(result[axis], size, message)
    return tuple(result)


def replaced(items: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    """`items` with the one at `position` replaced by any number of others."""
    return (*items[:position], *new, *items[position + 1 :])
