"""Element types, which are NumPy's, and the rules for combining them."""

from typing import Any, Literal, TypeAlias

import ml_dtypes
import numpy as np

from legato._util.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
HostArray: TypeAlias = np.ndarray[Any, Any]
Kind: TypeAlias = Literal["bool", "int", "float", "complex"]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float8_e4m3fn: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_e5m2: DType = np.dtype(ml_dtypes.float8_e5m2)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

_TABLE: dict[DType, tuple[str, Kind]] = {
    bool_: ("bool", "bool"),
    int8: ("i8", "int"),
    int16: ("i16", "int"),
    int32: ("i32", "int"),
    int64: ("i64", "int"),
    uint8: ("u8", "int"),
    uint16: ("u16", "int"),
    uint32: ("u32", "int"),
    uint64: ("u64", "int"),
    float8_e4m3fn: ("f8_e4m3", "float"),
    float8_e5m2: ("f8_e5m2", "float"),
    float16: ("f16", "float"),
    bfloat16: ("bf16", "float"),
    float32: ("f32", "float"),
    float64: ("f64", "float"),
    complex64: ("c64", "complex"),
    complex128: ("c128", "complex"),
}
ALL = tuple(_TABLE)
#: These are for storage. Ops that move or map elements take them, and few others.
FLOAT8 = (float8_e4m3fn, float8_e5m2)
#: Those that every family of ops takes.
ARITHMETIC = tuple(dtype for dtype in ALL if dtype not in FLOAT8)
# Maps an equal dtype (`longlong`, or one with metadata) to the one object that `is` compares with.
_CANONICAL = {dtype: dtype for dtype in ALL}
KINDS: tuple[Kind, ...] = ("bool", "int", "float", "complex")
DEFAULT: dict[Kind, DType] = {"bool": bool_, "int": int64, "float": float32, "complex": complex64}
# What holds a Python number of each kind without loss.
EXACT: dict[Kind, DType] = {"bool": bool_, "int": int64, "float": float64, "complex": complex128}
_PYTHON: dict[object, DType] = {bool: bool_, int: int64, float: float32, complex: complex64}


def as_dtype(spec: object) -> DType:
    """The supported dtype that `spec` names, in native byte order."""
    if isinstance(spec, type) and spec in _PYTHON:
        return _PYTHON[spec]
    try:
        dtype = np.dtype(spec)  # type: ignore[call-overload]
        if spec is not None:
            return _CANONICAL[dtype if dtype.isnative else dtype.newbyteorder("=")]
    except (TypeError, KeyError):
        pass
    raise DTypeError(f"unsupported dtype {spec}; use one of {', '.join(map(str, ALL))}")


def short_name(dtype: DType) -> str:
    return _TABLE[dtype][0]


def kind(dtype: DType) -> Kind:
    return _TABLE[dtype][1]


def is_half(dtype: DType) -> bool:
    return dtype in (float16, bfloat16)


def is_narrow(dtype: DType) -> bool:
    """Whether it is a float of 8 or 16 bits."""
    return is_half(dtype) or dtype in FLOAT8


def is_inexact(dtype: DType) -> bool:
    return kind(dtype) in ("float", "complex")


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return float32 if is_narrow(dtype) else dtype


def real_of(dtype: DType) -> DType:
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def complex_of(dtype: DType) -> DType:
    return complex128 if dtype in (float64, complex128) else complex64


def promote(a: DType, b: DType) -> DType:
    """The array API's promotion. Across kinds, where it is silent, the higher kind's type wins."""
    if a == b:
        return a
    low, high = sorted((a, b), key=lambda dtype: KINDS.index(kind(dtype)))
    if kind(low) != kind(high) and not is_inexact(low):
        return high
    if {a.itemsize, b.itemsize} == {1, 2} and is_narrow(a) and is_narrow(b):
        return a if is_half(a) else b
    result = as_dtype(np.promote_types(widened(a), widened(b)))
    if kind(high) == "int" and kind(result) != "int":
        raise DTypeError(f"no integer type holds both {a} and {b}; convert one with astype")
    return result


def promote_scalar(dtype: DType, scalar: Kind) -> DType:
    """The type of an array combined with a Python number, which can raise only its kind."""
    if KINDS.index(scalar) <= KINDS.index(kind(dtype)):
        return dtype
    return complex_of(dtype) if scalar == "complex" else DEFAULT[scalar]
