"""The one array class: a value in a graph being traced, or storage on a device."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol, TypeAlias

import numpy as np

from legato._util.errors import ArgumentError, DTypeError, ShapeError, TraceError
from legato.ir.builder import Builder
from legato.ir.dim import Dim, Size
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import TensorType, Value
from legato.ops.core.storage import Storage

if TYPE_CHECKING:
    from legato.ops.indexing.subscripts import At

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
Axes: TypeAlias = int | Sequence[int] | None


class _Reduction(Protocol):
    def __call__(self, axis: Axes = None, *, keepdims: bool = False, **options: Any) -> Array: ...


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

    def is_ready(self) -> bool:
        """Whether the array can be read without waiting for the device."""
        return self._held().is_ready()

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

    def __deepcopy__(self, memo: object) -> Array:
        return self.__copy__()

    def __setitem__(self, key: Any, value: Any, /) -> NoReturn:
        raise DTypeError("arrays never change; x.at[key].set(value) gives an updated one")

    # `ops/methods.py` attaches the rest, which apply ops and so stand above this module.
    mT: Array
    real: Array
    imag: Array
    at: At
    astype: Callable[[Any], Array]
    reshape: Callable[..., Array]
    transpose: Callable[..., Array]
    conj: Callable[[], Array]
    to_device: Callable[..., Array]
    sum: _Reduction
    prod: _Reduction
    mean: _Reduction
    var: _Reduction
    std: _Reduction
    max: _Reduction
    min: _Reduction
    any: _Reduction
    all: _Reduction
    argmax: _Reduction
    argmin: _Reduction
    _stack: ClassVar[Callable[..., Array]]
    __dlpack__: ClassVar[Callable[..., Any]]
    __dlpack_device__: ClassVar[Callable[[Array], tuple[int, int]]]
    __copy__: ClassVar[Callable[[Array], Array]]
    __getitem__: ClassVar[Callable[[Array, Any], Array]]
    __neg__: ClassVar[Callable[[Array], Array]]
    __pos__: ClassVar[Callable[[Array], Array]]
    __abs__: ClassVar[Callable[[Array], Array]]
    __invert__: ClassVar[Callable[[Array], Array]]
    __add__: ClassVar[_Operator]
    __radd__: ClassVar[_Operator]
    __sub__: ClassVar[_Operator]
    __rsub__: ClassVar[_Operator]
    __mul__: ClassVar[_Operator]
    __rmul__: ClassVar[_Operator]
    __truediv__: ClassVar[_Operator]
    __rtruediv__: ClassVar[_Operator]
    __floordiv__: ClassVar[_Operator]
    __rfloordiv__: ClassVar[_Operator]
    __mod__: ClassVar[_Operator]
    __rmod__: ClassVar[_Operator]
    __pow__: ClassVar[_Operator]
    __rpow__: ClassVar[_Operator]
    __matmul__: ClassVar[_Operator]
    __rmatmul__: ClassVar[_Operator]
    __and__: ClassVar[_Operator]
    __rand__: ClassVar[_Operator]
    __or__: ClassVar[_Operator]
    __ror__: ClassVar[_Operator]
    __xor__: ClassVar[_Operator]
    __rxor__: ClassVar[_Operator]
    __lshift__: ClassVar[_Operator]
    __rlshift__: ClassVar[_Operator]
    __rshift__: ClassVar[_Operator]
    __rrshift__: ClassVar[_Operator]
    __lt__: ClassVar[_Operator]
    __le__: ClassVar[_Operator]
    __gt__: ClassVar[_Operator]
    __ge__: ClassVar[_Operator]
    __eq__: ClassVar[_Operator]  # type: ignore[assignment]
    __ne__: ClassVar[_Operator]  # type: ignore[assignment]


ArrayLike: TypeAlias = Array | HostArray | np.generic | Dim | complex | Sequence[Any]
ShapeLike: TypeAlias = Size | Sequence[Size]
_Operator: TypeAlias = Callable[[Array, ArrayLike], Array]
