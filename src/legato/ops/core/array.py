"""The one array class: a value in a graph being traced, or storage on a device."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NoReturn, TypeAlias

import numpy as np

from legato.ir.builder import Builder
from legato.ir.dim import Dim, Size
from legato.ir.dtypes import DType, HostArray
from legato.ir.errors import ArgumentError, DTypeError, ShapeError, TraceError
from legato.ir.graph import TensorType, Value
from legato.ops.core import pytrees
from legato.ops.core.storage import Storage

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
Axes: TypeAlias = int | Sequence[int] | None


class Array:
    """An immutable n-dimensional array. Make one with `lg.asarray`."""

    __slots__ = ("__weakref__", "_builder", "_exact", "_storage", "_type", "_value")
    # NumPy's operators defer to ours, so that `numpy_array + array` stays on the device.
    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(
        self,
        type: TensorType,
        storage: Storage | None = None,
        value: Value | None = None,
        builder: Builder | None = None,
    ) -> None:
        if not isinstance(type, TensorType):
            raise DTypeError("make an array with lg.asarray, not lg.Array")
        self._type = type
        self._storage = storage
        self._value = value
        self._builder = builder
        # For a traced Python number: its value in 64 bits. It then promotes as a number does.
        self._exact: Array | None = None

    @property
    def shape(self) -> tuple[Any, ...]:
        """The sizes: ints, and `Dim`s for the dynamic axes of a traced array."""
        return self._type.shape

    @property
    def dtype(self) -> DType:
        return self._type.dtype

    @property
    def ndim(self) -> int:
        return len(self._type.shape)

    @property
    def size(self) -> Any:
        return self._type.size

    @property
    def device(self) -> str | None:
        """The name of the device that holds the array, or None while it is traced."""
        return None if self._value else self._held().device_name

    @property
    def T(self) -> Array:
        if self.ndim != 2:
            raise ShapeError(f".T needs two axes, not {self._type}; use .mT or lg.permute_dims")
        return self.mT

    @property
    def mT(self) -> Array:
        return views.matrix_transpose(self)

    @property
    def real(self) -> Array:
        return arithmetic.real(self)

    @property
    def imag(self) -> Array:
        return arithmetic.imag(self)

    @property
    def at(self) -> subscripts.At:
        """`x.at[key].set(values)`, `.add`, `.min` and `.max` give `x` with `x[key]` updated."""
        return subscripts.At(self)

    def is_ready(self) -> bool:
        """Whether the array can be read without waiting for the device."""
        return self._held().is_ready()

    def to_device(self, device: str, /, *, stream: None = None) -> Array:
        if stream is not None:
            raise ArgumentError("to_device takes no stream: each device has one of its own")
        return conversion.asarray(self, device=device)

    def item(self) -> Any:
        """The only element, as a Python number."""
        host = self.__array__()
        if host.size != 1:
            raise ShapeError(f"only an array of one element is a number, and this is {self._type}")
        return host.item()

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def _held(self) -> Storage:
        if self._storage is not None:
            return self._storage
        if self._value is not None:
            raise TraceError(
                f"the traced array {self._type} has no value until the program runs; use lg.cond, "
                "lg.where or lg.while_loop, or for jit name the argument in static_argnames"
            )
        raise ArgumentError(
            f"the array {self._type} was donated to a call, and is gone; use that call's result"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ArgumentError("reading an array into NumPy always copies it")
        return np.asarray(self._held().read(self._type), dtype)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise ArgumentError(
                f"legato follows the array API {API_VERSIONS[-1]}, not {api_version}"
            )
        return sys.modules[__name__.partition(".")[0]]

    def __dlpack__(
        self,
        /,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return dlpack.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self._held().device_name)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """A NumPy function reads its arrays to the host. `np.copyto` reads into its target."""
        if function is np.copyto and len(args) == 2 and not kwargs and self._fits(args[0]):
            return self._held().read_into(args[0])
        leaves, nest = pytrees.flatten((args, kwargs))
        args, kwargs = nest.unflatten(np.asarray(x) if isinstance(x, Array) else x for x in leaves)
        return function(*args, **kwargs)

    def _fits(self, host: Any) -> bool:
        writable = type(host) is np.ndarray and host.flags.writeable
        return writable and (host.shape, host.dtype) == (self.shape, self.dtype)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu" or self.ndim:
            raise DTypeError(f"only an integer scalar serves as an index, not {self._type}")
        return int(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise DTypeError("a scalar has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        if self._storage is None:
            return f"Array({'traced' if self._value else 'donated'} {self._type})"
        text = np.array2string(self.__array__(), separator=", ", prefix="Array(")
        return f"Array({text}, dtype={self.dtype}, device={self.device!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return conversion.asarray, (self.__array__(),)

    def __copy__(self) -> Array:
        return views.reshape(self, self.shape)

    def __deepcopy__(self, memo: object) -> Array:
        return self.__copy__()

    def __getitem__(self, key: Any, /) -> Array:
        return subscripts.getitem(self, key)

    def __setitem__(self, key: Any, value: Any, /) -> NoReturn:
        raise DTypeError("arrays never change; x.at[key].set(value) gives an updated one")

    def astype(self, dtype: Any, /) -> Array:
        return conversion.astype(self, dtype)

    def reshape(self, *shape: Any) -> Array:
        return views.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Array:
        order = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
        return views.permute_dims(self, order or range(self.ndim - 1, -1, -1))

    def conj(self) -> Array:
        return arithmetic.conj(self)

    def sum(self, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
        return reductions.sum(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return reductions.mean(self, axis=axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return reductions.max(self, axis=axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return reductions.min(self, axis=axis, keepdims=keepdims)

    def prod(self, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
        return reductions.prod(self, axis=axis, dtype=dtype, keepdims=keepdims)

    def var(self, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> Array:
        return reductions.var(self, axis=axis, correction=correction, keepdims=keepdims)

    def std(self, axis: Axes = None, *, correction: float = 0.0, keepdims: bool = False) -> Array:
        return reductions.std(self, axis=axis, correction=correction, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return reductions.any(self, axis=axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Array:
        return reductions.all(self, axis=axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Array:
        return reductions.argmax(self, axis=axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Array:
        return reductions.argmin(self, axis=axis, keepdims=keepdims)

    def __neg__(self) -> Array:
        return arithmetic.negative(self)

    def __pos__(self) -> Array:
        return self.__copy__()

    def __abs__(self) -> Array:
        return arithmetic.abs(self)

    def __invert__(self) -> Array:
        return logic.bitwise_invert(self)

    def __add__(self, other: ArrayLike, /) -> Array:
        return arithmetic.add(self, other)

    def __radd__(self, other: ArrayLike, /) -> Array:
        return arithmetic.add(other, self)

    def __sub__(self, other: ArrayLike, /) -> Array:
        return arithmetic.subtract(self, other)

    def __rsub__(self, other: ArrayLike, /) -> Array:
        return arithmetic.subtract(other, self)

    def __mul__(self, other: ArrayLike, /) -> Array:
        return arithmetic.multiply(self, other)

    def __rmul__(self, other: ArrayLike, /) -> Array:
        return arithmetic.multiply(other, self)

    def __truediv__(self, other: ArrayLike, /) -> Array:
        return arithmetic.divide(self, other)

    def __rtruediv__(self, other: ArrayLike, /) -> Array:
        return arithmetic.divide(other, self)

    def __floordiv__(self, other: ArrayLike, /) -> Array:
        return arithmetic.floor_divide(self, other)

    def __rfloordiv__(self, other: ArrayLike, /) -> Array:
        return arithmetic.floor_divide(other, self)

    def __mod__(self, other: ArrayLike, /) -> Array:
        return arithmetic.remainder(self, other)

    def __rmod__(self, other: ArrayLike, /) -> Array:
        return arithmetic.remainder(other, self)

    def __pow__(self, other: ArrayLike, /) -> Array:
        return arithmetic.pow(self, other)

    def __rpow__(self, other: ArrayLike, /) -> Array:
        return arithmetic.pow(other, self)

    def __matmul__(self, other: ArrayLike, /) -> Array:
        return matmul.matmul(self, other)

    def __rmatmul__(self, other: ArrayLike, /) -> Array:
        return matmul.matmul(other, self)

    def __and__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_and(self, other)

    def __rand__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_and(other, self)

    def __or__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_or(self, other)

    def __ror__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_or(other, self)

    def __xor__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_xor(self, other)

    def __rxor__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_xor(other, self)

    def __lshift__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_left_shift(self, other)

    def __rlshift__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_left_shift(other, self)

    def __rshift__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_right_shift(self, other)

    def __rrshift__(self, other: ArrayLike, /) -> Array:
        return logic.bitwise_right_shift(other, self)

    def __lt__(self, other: ArrayLike, /) -> Array:
        return logic.less(self, other)

    def __le__(self, other: ArrayLike, /) -> Array:
        return logic.less_equal(self, other)

    def __gt__(self, other: ArrayLike, /) -> Array:
        return logic.greater(self, other)

    def __ge__(self, other: ArrayLike, /) -> Array:
        return logic.greater_equal(self, other)

    def __eq__(self, other: ArrayLike, /) -> Array:  # type: ignore[override]
        return NotImplemented if other is None else logic.equal(self, other)

    def __ne__(self, other: ArrayLike, /) -> Array:  # type: ignore[override]
        return NotImplemented if other is None else logic.not_equal(self, other)


ArrayLike: TypeAlias = Array | HostArray | np.generic | Dim | complex | Sequence[Any]
ShapeLike: TypeAlias = Size | Sequence[Size]

# These modules need the class above, and its methods need them only when called.
from legato.ops.core import conversion, dlpack
from legato.ops.indexing import subscripts
from legato.ops.linalg import matmul
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import views
