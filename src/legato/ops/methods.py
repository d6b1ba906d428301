"""The methods and operators of `Array` that apply an op. Importing this attaches them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from legato._util.errors import ArgumentError
from legato.ops.core import conversion, dlpack, pytrees
from legato.ops.core.array import Array, ArrayLike, Axes
from legato.ops.core.replay import replayed
from legato.ops.indexing import subscripts
from legato.ops.linalg.matmul import matmul
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import views

F = TypeVar("F", bound=Callable[..., Any])

_UNARY: dict[str, Callable[..., Array]] = {
    "__neg__": arithmetic.negative,
    "__abs__": arithmetic.abs,
    "__invert__": logic.bitwise_invert,
    "conj": arithmetic.conj,
}
# Each has a reflected form too, such as `__radd__`.
_BINARY: dict[str, Callable[..., Array]] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "pow": arithmetic.pow,
    "matmul": matmul,
    "and": logic.bitwise_and,
    "or": logic.bitwise_or,
    "xor": logic.bitwise_xor,
    "lshift": logic.bitwise_left_shift,
    "rshift": logic.bitwise_right_shift,
}
_ORDERINGS = {
    "lt": logic.less,
    "le": logic.less_equal,
    "gt": logic.greater,
    "ge": logic.greater_equal,
}
_REDUCTIONS = ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin")


def _attach(function: F, name: str | None = None) -> F:
    name = name or function.__name__
    function.__name__, function.__qualname__ = name, f"Array.{name}"
    setattr(Array, name, function)
    return function


def _unary(op: Callable[..., Array]) -> Callable[..., Array]:
    return lambda self, /: op(self)


def _binary(op: Callable[..., Array]) -> Callable[..., Array]:
    return lambda self, other, /: op(self, other)


def _reflected(op: Callable[..., Array]) -> Callable[..., Array]:
    return lambda self, other, /: op(other, self)


def _reduction(op: Callable[..., Array]) -> Callable[..., Array]:
    def method(self: Array, axis: Axes = None, **options: Any) -> Array:
        return op(self, axis=axis, **options)

    method.__doc__ = op.__doc__
    return method


for _name, _op in _UNARY.items():
    _attach(replayed(_unary(_op)), _name)
for _name, _op in (_BINARY | _ORDERINGS).items():
    _attach(replayed(_binary(_op)), f"__{_name}__")
for _name, _op in _BINARY.items():
    _attach(replayed(_reflected(_op)), f"__r{_name}__")
for _name in _REDUCTIONS:
    _attach(replayed(_reduction(getattr(reductions, _name))), _name)

_AT = "`x.at[key].set(values)`, `.add`, `.min` and `.max` give `x` with `x[key]` updated."
for _name, _attribute in {
    "mT": property(replayed(views.matrix_transpose)),
    "real": property(replayed(arithmetic.real)),
    "imag": property(replayed(arithmetic.imag)),
    "at": property(subscripts.At, doc=_AT),
    "_stack": staticmethod(views.stack),
}.items():
    setattr(Array, _name, _attribute)


@_attach
@replayed
def __eq__(self: Array, other: ArrayLike | None, /) -> Any:
    return NotImplemented if other is None else logic.equal(self, other)


@_attach
@replayed
def __ne__(self: Array, other: ArrayLike | None, /) -> Any:
    return NotImplemented if other is None else logic.not_equal(self, other)


@_attach
@replayed
def __getitem__(self: Array, key: Any, /) -> Array:
    return subscripts.getitem(self, key)


@_attach
def __copy__(self: Array) -> Array:
    return views.reshape(self, self.shape)


@_attach
def __pos__(self: Array) -> Array:
    return self.__copy__()


@_attach
def __reduce__(self: Array) -> tuple[Any, ...]:
    return conversion.asarray, (self.__array__(),)


@_attach
@replayed
def astype(self: Array, dtype: Any, /) -> Array:
    return conversion.astype(self, dtype)


@_attach
@replayed
def reshape(self: Array, *shape: Any) -> Array:
    return views.reshape(self, shape[0] if len(shape) == 1 else shape)


@_attach
@replayed
def transpose(self: Array, *axes: Any) -> Array:
    order = axes[0] if len(axes) == 1 and isinstance(axes[0], Sequence) else axes
    return views.permute_dims(self, order or range(self.ndim - 1, -1, -1))


@_attach
def to_device(self: Array, device: str, /, *, stream: None = None) -> Array:
    """The array on `device`. It takes no `stream`, and does nothing inside a transformation."""
    if stream is not None:
        raise ArgumentError("to_device takes no stream: each device has one of its own")
    return conversion.asarray(self, device=device)


@_attach
def __dlpack__(
    self: Array,
    /,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    return dlpack.export(self, stream, max_version, dl_device, copy)


@_attach
def __dlpack_device__(self: Array) -> tuple[int, int]:
    return dlpack.device_code(self._held().device_name)


@_attach
def __array_function__(self: Array, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """A NumPy function reads its arrays to the host. `np.copyto` reads into its target."""
    if function is np.copyto and len(args) == 2 and not kwargs and _fits(self, args[0]):
        return self._held().read_into(args[0])
    leaves, tree = pytrees.flatten((args, kwargs))
    args, kwargs = tree.unflatten(np.asarray(x) if isinstance(x, Array) else x for x in leaves)
    return function(*args, **kwargs)


def _fits(array: Array, host: Any) -> bool:
    writable = type(host) is np.ndarray and host.flags.writeable
    return writable and (host.shape, host.dtype) == (array.shape, array.dtype)
