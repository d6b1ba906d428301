"""Checking labels and lengths. Their values are checked on the device."""

from __future__ import annotations

from typing import Any

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape, Size
from legato.ops.core.arguments import as_int, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, astype, beside, require_within
from legato.ops.nn.alignment.lattice import is_before
from legato.ops.pointwise.logic import where

_MAX_INDEX = 2**31 - 1


def as_integers(name: str, what: str, values: ArrayLike, like: Array) -> Array:
    array = beside(values, like.device)
    # An empty list has no integer in it to tell its dtype by.
    if dtypes.kind(array.dtype) != "int" and not dim.same(dim.product(array.shape), 0):
        raise DTypeError(f"{name}: {what} must be integers, not {array.dtype}")
    return asarray(array, dtypes.int64)


def as_lengths(name: str, what: str, values: ArrayLike, like: Array, shape: Shape) -> Array:
    lengths = as_integers(name, what, values, like)
    require_shape(name, what, lengths.shape, shape)
    return lengths


def as_blank(name: str, blank: Any, classes: Size) -> int:
    """It may count from the end."""
    number = as_int(name, "blank", blank)
    message = f"{name}: blank is {number}, but there are {classes} classes"
    require_at_least(classes, max(number + 1, -number), message, ArgumentError)
    return number


def blank_index(blank: int, classes: Size) -> Array:
    return asarray(blank if blank >= 0 else classes + blank, dtypes.int32)


def checked(values: Array, is_valid: Array, message: str) -> Array:
    """Counts or indices as int32. One that is not valid is 0, and an `IndexError`."""
    return astype(require_within(where(is_valid, values, -1), 0, _MAX_INDEX, message), dtypes.int32)


def checked_lengths(name: str, what: str, lengths: Array, most: Size) -> Array:
    message = f"{name}: one of {what} is negative, or longer than its array"
    return checked(lengths, lengths <= asarray(most, dtypes.int64), message)


def checked_labels(name: str, targets: Array, lengths: Array, blank: Array, classes: Size) -> Array:
    """`targets` [batch, labels], with the blank in place of whatever pads them."""
    is_live = is_before(targets.shape[1], lengths)
    is_label = (targets != blank) & (targets < asarray(classes, dtypes.int64))
    message = f"{name}: a target within its length is the blank, or is not a class"
    return checked(where(is_live, targets, blank), is_label | ~is_live, message)
