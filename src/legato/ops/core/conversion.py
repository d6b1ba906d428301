"""Turning Python and NumPy values into arrays, changing dtype, and promotion."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError, DTypeError, Error, OutOfRangeError, ShapeError
from legato.ir import dtypes
from legato.ir.builder import current_builder
from legato.ir.dim import Dim
from legato.ir.dtypes import DType, HostArray, Kind
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.ops.core import dlpack, pytrees, rules
from legato.ops.core.apply import apply, constant_p, evaluator, to_value, traced, unchanged
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site
from legato.ops.core.storage import Data

_NUMBER_KINDS: dict[type, Kind] = {
    bool: "bool",
    int: "int",
    Dim: "int",
    float: "float",
    complex: "complex",
}
# A number below this overflows no float but a float8, which NumPy does not warn of.
_FITS_ANY_FLOAT = 60000


def _infer_cast(x: TensorType, *, dtype: DType) -> TensorType:
    _refuse_dropping_imaginary(x.dtype, dtype)
    return TensorType(x.shape, dtype)


def _refuse_dropping_imaginary(source: DType, target: DType) -> None:
    if source.kind == "c" and dtypes.kind(target) not in ("complex", "bool"):
        raise DTypeError(f"converting {source} to {target} would drop the imaginary part; use real")


def _host_cast(x: HostArray, *, dtype: DType) -> HostArray:
    return x.astype(dtypes.widened(x.dtype)).astype(dtypes.widened(dtype)).astype(dtype)


cast_p = Primitive(
    name="cast",
    infer=_infer_cast,
    reference=_host_cast,
    role="map",
    loop=lambda at, x, *, dtype: ex.cast(x(at.index), dtype),
    jvp=rules.linear,
    transpose=rules.identical,
    batch=rules.pointwise,
    samples=[
        Sample(lambda x: [x.astype(to) for to in dtypes.ALL], Given((FREE, 4), source, 0, 100))
        for source in dtypes.ALL
        if source.kind != "c"
    ],
)

size_p = Primitive(
    name="size",
    infer=lambda *, value: TensorType((), dtypes.int64),
    reference=lambda *, value: np.array(value, np.int64),
    role="view",
    loop=lambda at, *, value: ex.index_value(value),
    size_params=("value",),
    samples=[Sample(lambda x: x / (x.shape[0] * 2 + 1), Given((FREE,)))],
)


def _host_within(x: HostArray, *, low: int, high: int, message: str) -> HostArray:
    if ((x < low) | (x > high)).any():
        raise OutOfRangeError(message)
    return x


def within_loop(at: Site, x: Operand, *, low: int, high: int | ex.Expr, message: str) -> ex.Expr:
    value = x(at.index)
    return ex.select(
        at.check((value >= low) & (value <= high), message), value, ex.literal(0, value.dtype)
    )


#: Integers, which must be from `low` to `high`.
within_p = Primitive(
    name="within",
    infer=lambda x, **params: x,
    reference=_host_within,
    role="map",
    loop=within_loop,
    batch=rules.pointwise,
    samples=[
        Sample(lambda n: require_within(n, 0, 9, "not a digit"), Given((), dtypes.int64, 0, 9))
    ],
)


def require_within(exact: Array, low: int, high: int, message: str) -> Array:
    limits = np.iinfo(exact.dtype)
    return apply(
        within_p, exact, low=max(low, limits.min), high=min(high, limits.max), message=message
    )


def to_host(data: Any, dtype: DType | None = None) -> HostArray:
    """`data` as a NumPy array of a supported dtype, which may share its memory."""
    is_small = type(data) in (int, float) and abs(data) < _FITS_ANY_FLOAT
    if is_small and dtype is not None and dtypes.is_inexact(dtype):
        return np.asarray(np.asarray(data), dtype)
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            host = np.asarray(data)
            if host.dtype.kind not in "biufcV":
                raise DTypeError(f"cannot make an array of numbers from {data!r:.60}")
            typed = _carries_dtype(data)
            if dtype is None:
                dtype = dtypes.as_dtype(host.dtype)
                dtype = dtype if typed else dtypes.DEFAULT[dtypes.kind(dtype)]
            _refuse_dropping_imaginary(host.dtype, dtype)
            # Python integers are converted afresh, so that one which does not fit is an error.
            return np.asarray(host if typed or dtype.kind not in "iu" else data, dtype)
    except Error:
        raise
    except OverflowError as error:
        raise ArgumentError(f"{data!r:.60} does not fit in {dtype}") from error
    except ValueError as error:
        raise ShapeError(f"cannot make an array: {error}") from error


def _carries_dtype(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_carries_dtype, data))
    return type(data) not in _NUMBER_KINDS


def holds_arrays(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(map(holds_arrays, data))
    return isinstance(data, Array | Dim)


def readable(x: Any, device: str | None = None) -> Any:
    """`x`, or a copy on `device` if it is another library's array that NumPy cannot read."""
    if isinstance(x, Array | np.ndarray) or not hasattr(x, "__dlpack__"):
        return x
    if hasattr(x, "__array__") and x.__dlpack_device__()[0] == dlpack.CPU:
        with contextlib.suppress(TypeError, RuntimeError):
            return np.asarray(x)
    return evaluator().fetch(x, device)


def asarray(
    obj: ArrayLike, /, dtype: Any = None, device: str | None = None, *, copy: bool | None = None
) -> Array:
    """An array with the values of `obj`. Foreign memory is always copied.

    Python floats give float32 and ints int64; anything with a dtype keeps it. Inside `jit`,
    `device` is ignored: the program has one device.
    """
    wanted = None if dtype is None else dtypes.as_dtype(dtype)
    builder = current_builder.get()
    if isinstance(obj, Dim):
        if builder is None:
            raise ArgumentError(f"the size {obj} has a value only inside jit")
        obj = as_number(apply(size_p, value=obj))
    elif isinstance(obj, list | tuple) and holds_arrays(obj):
        leaves, _ = pytrees.flatten(obj)
        wanted, device = wanted or result_type(*leaves), device or device_of(leaves)
        obj = Array._stack([asarray(item, wanted, device) for item in obj])
    elif copy is not False:
        obj = readable(obj, device if builder is None else None)
    if isinstance(obj, Array):
        array = _convert(obj, wanted or obj.dtype)
        if device is not None and builder is None:
            array = evaluator().move(array, device)
        return unchanged(array) if copy and array is obj else array
    if copy is False:
        raise ArgumentError("asarray: foreign memory is always copied, so copy cannot be False")
    host = to_host(obj, wanted)
    if builder is None:
        return evaluator().place(host, device)
    return apply(constant_p, data=Data(TensorType(host.shape, host.dtype), host.copy()))


def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Array:
    """`x` converted to `dtype`. Without `copy`, that may be `x` itself."""
    return asarray(x, dtypes.as_dtype(dtype), device, copy=copy or None)


def _convert(x: Array, dtype: DType) -> Array:
    source = unwrapped(x)
    if number_kind(x) == "int" and dtypes.kind(dtype) == "int" and dtype != source.dtype:
        limits = np.iinfo(dtype)
        source = require_within(
            source, limits.min, limits.max, f"an integer does not fit in {dtype}"
        )
    return source if source.dtype == dtype else apply(cast_p, source, dtype=dtype)


def widen(x: Array) -> Array:
    """`x` in float32 if it is a narrower float."""
    return _convert(x, dtypes.widened(x.dtype))


def as_inexact(x: ArrayLike) -> Array:
    """`x` in float32 if it holds integers or booleans."""
    array = asarray(x)
    return array if dtypes.is_inexact(array.dtype) else astype(array, dtypes.float32)


def as_real(name: str, x: ArrayLike) -> Array:
    array = as_inexact(x)
    if dtypes.kind(array.dtype) != "float":
        raise DTypeError(f"{name} takes real numbers, not {array.dtype}")
    return array


def as_number(exact: Array) -> Array:
    """The traced Python number whose value is the 64-bit scalar `exact`."""
    builder = current_builder.get()
    assert builder is not None
    usual = astype(exact, dtypes.DEFAULT[dtypes.kind(exact.dtype)])
    number = traced(to_value(usual, builder), builder)
    number._exact = exact
    return number


def unwrapped(x: Array) -> Array:
    """`x` as an operand of a subgraph: with all its bits, if it is a traced Python number."""
    return x if x._exact is None else x._exact


def rewrapped(old: Any, new: Array) -> Array:
    """`new`, which stands for `old`, as a traced Python number if that was any kind of one."""
    return as_number(new) if number_kind(old) else new


def number_kind(x: Any) -> Kind | None:
    """The kind of a Python number, traced or not, and None for anything else."""
    if isinstance(x, Array):
        return None if x._exact is None else dtypes.kind(x.dtype)
    return _NUMBER_KINDS.get(type(x))


def device_of(values: Sequence[Any]) -> str | None:
    """Where the first array among `values` is."""
    return next((x.device for x in values if isinstance(x, Array)), None)


def beside(x: Any, device: str | None, dtype: DType | None = None) -> Array:
    """`x` as an array, which is placed on `device` if it comes from the host."""
    return asarray(x, dtype, _unless_array(x, device))


def together(*values: Any) -> list[Any]:
    """`values` as arrays, with those from the host placed beside the others. None stays None."""
    device = device_of(values)
    return [x if x is None else beside(x, device) for x in values]


def promote(*values: Any, inexact: bool = False, device: str | None = None) -> list[Array]:
    """`values` as arrays of one dtype, which is a floating one if `inexact`."""
    device = device_of(values) or device
    values = tuple(readable(x, device) for x in values)
    dtype = result_type(*map(_typed, values))
    if inexact:
        dtype = dtypes.promote_scalar(dtype, "float")
    # A list is converted straight to that dtype, so that its floats do not pass through float32.
    items = (
        x if number_kind(x) or isinstance(x, list | tuple) else beside(x, device) for x in values
    )
    return [beside(x, device, dtype) for x in items]


def number_beside(number: Any, x: Any, inexact: bool) -> Array | None:
    """What `promote` makes of `number`, if it leaves `x` as it is: an eager array, not float8."""
    if type(x) is not Array or x._storage is None or current_builder.get():
        return None
    dtype = x._type.dtype
    is_float = dtypes.is_inexact(dtype) and dtype.itemsize > 1
    fits = is_float or (type(number) is int and dtype.kind in "iu" and not inexact)
    if fits and type(number) in (int, float):
        return evaluator().place(to_host(number, dtype), x._storage.device_name)
    return None


def _typed(x: Any) -> Any:
    """What stands for `x` in `result_type`, without placing it on a device."""
    if number_kind(x) or isinstance(x, Array):
        return x
    return result_type(*pytrees.flatten(x)[0]) if holds_arrays(x) else to_host(x)


def as_update(name: str, update: Any, target: Array) -> Array:
    """`update` in the dtype of the array that it is written into, which must hold it."""
    leaves = pytrees.flatten(update)[0] if isinstance(update, list | tuple) else [update]
    dtype = result_type(target, *leaves)
    if dtype != target.dtype:
        raise DTypeError(
            f"{name}: writing {dtype} into {target.dtype} would narrow it; convert it with astype"
        )
    return beside(update, target.device, dtype)


def as_indices(x: Any, device: str | None) -> Array:
    """`x` as an array, which is of integers if `x` is an empty list."""
    return beside(
        x,
        device,
        dtypes.int64 if isinstance(x, list | tuple) and not pytrees.flatten(x)[0] else None,
    )


def _unless_array(x: Any, device: str | None) -> str | None:
    # An array is never moved to suit another; the op reports that they are apart.
    return None if isinstance(x, Array) else device


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that promoting these arrays, dtypes and Python numbers gives."""
    kinds = [number_kind(x) for x in arrays_and_dtypes]
    strong = [
        dtypes.as_dtype(x.dtype if isinstance(x, Array | np.ndarray | np.generic) else x)
        for x, kind in zip(arrays_and_dtypes, kinds, strict=True)
        if kind is None
    ]
    dtype = functools.reduce(dtypes.promote, strong, dtypes.bool_)
    return functools.reduce(dtypes.promote_scalar, filter(None, kinds), dtype)
