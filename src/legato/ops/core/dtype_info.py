"""Questions about dtypes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dtypes
from legato.ir.dtypes import DType
from legato.ops.core.array import Array

# The standard's kinds, as NumPy's letters for them.
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


@dataclass(frozen=True)
class FloatInfo:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


@dataclass(frozen=True)
class IntInfo:
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: Any) -> DType:
    return dtypes.as_dtype(x.dtype if isinstance(x, Array | np.ndarray | np.generic) else x)


def _letter(dtype: DType) -> str:
    # NumPy does not know that bfloat16 and float8_e4m3fn are floats.
    return dtypes.widened(dtype).kind


def finfo(type: Any, /) -> FloatInfo:
    """The limits of a floating dtype, or of an array's. A complex one has those of its parts."""
    dtype = dtypes.real_of(_dtype_of(type))
    if dtypes.kind(dtype) != "float":
        raise DTypeError(f"finfo takes a float or complex dtype, not {dtype}")
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    limits = info.eps, info.max, info.min, info.smallest_normal
    eps, largest, least, smallest_normal = map(float, limits)
    return FloatInfo(info.bits, eps, largest, least, smallest_normal, dtype)


def iinfo(type: Any, /) -> IntInfo:
    """The limits of an integer dtype, or of an array's."""
    dtype = _dtype_of(type)
    if dtypes.kind(dtype) != "int":
        raise DTypeError(f"iinfo takes an integer dtype, not {dtype}")
    info = np.iinfo(dtype)
    return IntInfo(info.bits, info.max, info.min, dtype)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether the standard's promotion leads from a dtype, or an array's, to the dtype `to`.

    That never loses a value, and never leads from booleans to integers or from those to floats.
    """
    source, target = _dtype_of(from_), dtypes.as_dtype(to)
    if _letter(source) + _letter(target) not in ("bb", "ii", "uu", "ui", "ff", "fc", "cc"):
        return False
    if source == dtypes.uint64:
        return target == source
    return dtypes.promote(source, target) == target


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of `kind`: a dtype, a name such as "real floating", or a tuple of them."""
    dtype = dtypes.as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return bool(dtype == dtypes.as_dtype(kind))
    if kind not in _KINDS:
        raise ArgumentError(f"isdtype: a kind is a dtype or one of {list(_KINDS)}, not {kind!r}")
    return _letter(dtype) in _KINDS[kind]
