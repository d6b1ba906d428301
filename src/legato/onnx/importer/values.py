"""What a name in a graph stands for while it is imported, and how that gets to the device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, TypeAlias, TypeVar

import numpy as np

import legato as lg
from legato import extend
from legato.onnx.importer.graphs import DType, Host, Node
from legato.onnx.shapes.sizes import Size

T = TypeVar("T")

#: Constants of up to this many elements are computed with at import.
SMALL = 1024
# A float is taken for a fraction with a denominator up to this, if that rounds to it.
_MAX_DENOMINATOR = 10_000
# Sizes are scaled only by fractions whose parts are within this, so that none overflows.
_MAX_PART = 2**20
#: A relative error that never moves a product in float32 off a whole number.
HARMLESS_ERROR = 2**-25


@dataclass(frozen=True, eq=False)
class Ratio:
    """A dynamic size as a float, which may have been scaled."""

    top: Size
    bottom: int = 1

    @staticmethod
    def of(number: Ratio | Size | float) -> Ratio:
        if isinstance(number, Ratio):
            return number
        if not isinstance(number, float):
            return Ratio(number)
        simple = Fraction(number).limit_denominator(_MAX_DENOMINATOR)
        exact = simple if np.float32(simple) == np.float32(number) else Fraction(number)
        return Ratio(exact.numerator, exact.denominator)

    @property
    def is_simple(self) -> bool:
        ones = dict.fromkeys(extend.size_names(self.top), 1)
        return max(abs(extend.size_at(self.top, ones)), self.bottom) <= _MAX_PART


def excess(number: float) -> float:
    """By how much of itself `number` is greater than the fraction that is taken for it."""
    ratio = Ratio.of(number)
    assert isinstance(ratio.top, int)
    return float(1 - Fraction(ratio.top, ratio.bottom) / Fraction(number)) if number else 0


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A small tensor, some of whose elements are dynamic sizes or `Ratio`s."""

    elements: Host
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.elements.shape)

    @property
    def ndim(self) -> int:
        return self.elements.ndim


Value: TypeAlias = Host | Symbolic | lg.Array


@dataclass(frozen=True, eq=False)
class Wire:
    """A value, with where it came from."""

    #: A `Value`, a list of them for a sequence, or None for an empty optional.
    value: Any
    #: The small inputs whose values would make it known at import, or None if none would.
    roots: frozenset[str] | None = None
    node: Node | None = None
    operands: tuple[Wire | None, ...] = ()


def is_known(value: object) -> bool:
    return isinstance(value, np.ndarray | Symbolic)


def elements_of(value: Host | Symbolic) -> Host:
    """The elements as Python objects."""
    if isinstance(value, Symbolic):
        return value.elements
    return (value.astype(np.float64) if is_float(value.dtype) else value).astype(object)


def from_elements(
    elements: Any, dtype: DType, shape: Iterable[int] | None = None
) -> Host | Symbolic:
    """A tensor of Python objects, which is a plain one if none is dynamic."""
    given = np.array(elements, dtype=object)
    items = [
        x.top / x.bottom if isinstance(x, Ratio) and isinstance(x.top, int) else x
        for x in given.flat
    ]
    array = np.array(items, dtype=object).reshape(given.shape if shape is None else tuple(shape))
    dynamic = any(isinstance(x, lg.Dim | Ratio) for x in items)
    return Symbolic(array, dtype) if dynamic else array.astype(dtype)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == lg.bfloat16


def widened(x: lg.Array) -> lg.Array:
    return x.astype(lg.float32) if x.dtype in (lg.float16, lg.bfloat16) else x


class Weights:
    """Large constants on the device. Those of the file are shared by all of a model's traces."""

    def __init__(self, device: str, constants: Iterable[Host]) -> None:
        self.device = device
        owners = {id(_owner(x)): x.nbytes for x in constants}
        self._lasting, self.file_bytes = set(owners), sum(owners.values())
        self._placed: dict[Hashable, tuple[Host, Any]] = {}

    def place(self, host: Host, dtype: DType) -> lg.Array:
        return self.derive(host, dtype, lambda: lg.asarray(_converted(host, dtype)))

    def derive(self, host: Host, how: Hashable, make: Callable[[], T]) -> T:
        """What `make` puts on the device, once for each `host` and `how`."""
        key = host.ctypes.data, host.shape, host.strides, host.dtype, how
        if key not in self._placed:
            with extend.untraced(), lg.default_device(self.device):
                self._placed[key] = host, make()
        made: T = self._placed[key][1]
        return made

    def forget_derived(self) -> None:
        self._placed = {k: x for k, x in self._placed.items() if id(_owner(x[0])) in self._lasting}


def _owner(host: Host) -> Host:
    return host.base if isinstance(host.base, np.ndarray) else host


def _converted(host: Host, dtype: DType) -> Host:
    """A finite number stays finite: masks are made of the most negative float32."""
    if dtype == host.dtype:
        return host
    most = lg.finfo(dtype).max
    return np.where(np.isinf(host), host, np.clip(host, -most, most)).astype(dtype)


@dataclass
class Placement:
    weights: Weights
    #: The dtype that float32 is narrowed to, if any.
    half: DType | None
    #: The dtype in which the node being imported takes its float operands, if not in their own.
    floats: dict[DType, DType] = field(default_factory=dict)


placement: ContextVar[Placement] = ContextVar("legato_onnx_placement")


@contextmanager
def converting(floats: dict[DType, DType]) -> Iterator[None]:
    """Have `to_array` convert floats of these dtypes, and no others."""
    token = placement.set(replace(placement.get(), floats=floats))
    try:
        yield
    finally:
        placement.reset(token)


def to_array(value: Value) -> lg.Array:
    current = placement.get()
    dtype = current.floats.get(value.dtype, value.dtype)
    if isinstance(value, lg.Array):
        return value if value.dtype == dtype else value.astype(dtype)
    if isinstance(value, Symbolic):
        items = [_scalar(x, value.dtype) for x in value.elements.flat]
        return lg.stack(items).reshape(value.shape).astype(dtype)
    if value.size > SMALL:
        return current.weights.place(value, dtype)
    return lg.asarray(_converted(value, dtype))


def _scalar(item: Any, dtype: DType) -> lg.Array:
    if isinstance(item, Ratio):
        return (lg.asarray(item.top, lg.float64) / item.bottom).astype(dtype)
    return lg.asarray(item, dtype)


def unrounded(value: Value) -> lg.Array:
    """`value` in its own dtype. A half type would make the most negative float32 infinite."""
    with converting({}):
        return to_array(value)
