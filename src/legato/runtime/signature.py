"""A compiled function's arguments: specs, numbers, and which are static or dynamic."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from legato._util.errors import ArgumentError, DTypeError, Error
from legato.ir import dtypes
from legato.ir.dim import Dim
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType
from legato.ops.core import conversion, pytrees
from legato.ops.core.arguments import as_axis, as_int, exact_key, is_hashable
from legato.ops.core.array import Array
from legato.runtime.runner import symbol_of

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str | Dim]]
#: For each traced parameter, the pytree that it holds.
Structures: TypeAlias = tuple[tuple[str, pytrees.Structure], ...]

_LEAF = pytrees.flatten(0)[1]


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and dtype of an argument. A size is an int, or a name or `Dim` if it is dynamic."""

    shape: tuple[int | str | Dim, ...]
    dtype: DType

    def __init__(self, shape: Sequence[int | str | Dim], dtype: Any = dtypes.float32) -> None:
        if isinstance(shape, str) or not isinstance(shape, Sequence):
            raise DTypeError(f"Spec: the shape must be a sequence of sizes, not {shape!r}")
        sizes = (x if isinstance(x, str | Dim) else as_int("Spec", "a size", x, 0) for x in shape)
        object.__setattr__(self, "shape", tuple(sizes))
        object.__setattr__(self, "dtype", dtypes.as_dtype(dtype))


@dataclass(frozen=True)
class Arguments:
    """One call's arguments, flattened."""

    structures: Structures
    #: Arrays, NumPy arrays and specs. A Python number is a 64-bit NumPy scalar.
    leaves: Sequence[Any]
    #: Which leaves were Python numbers.
    numbers: tuple[bool, ...]
    static: Mapping[str, Any]
    #: The keys of each dict in order. Structures leave that out, but a function can see it.
    orders: tuple[tuple[Any, ...], ...]

    def key(self) -> Hashable:
        """Everything that tracing depends on, but the types of the leaves."""
        static = tuple((name, _static_key(name, value)) for name, value in self.static.items())
        return self.structures, self.orders, self.numbers, static

    def kinds(self) -> Hashable:
        """The type and place of each leaf."""
        return tuple(
            [
                (x._type, x._held().device_name) if isinstance(x, Array) else concrete_type(x)
                for x in self.leaves
            ]
        )

    def rebuild(self, leaves: Iterable[Any]) -> dict[str, Any]:
        """The value of each parameter, with other leaves."""
        rest = iter(leaves)
        trees = {
            name: s.unflatten([next(rest) for _ in range(s.num_leaves)])
            for name, s in self.structures
        }
        return {**trees, **self.static}


def owners_of(structures: Structures) -> list[str]:
    """The parameter that each leaf belongs to."""
    return [name for name, structure in structures for _ in range(structure.num_leaves)]


def _static_key(name: str, value: Any) -> object:
    if not is_hashable(value):
        raise DTypeError(f"the static argument {name} must be hashable, not {type(value).__name__}")
    return exact_key(value)


def _orders(trees: list[Any]) -> tuple[tuple[Any, ...], ...]:
    """The keys of every dict in `trees`. The list is used up."""
    found = []
    for tree in trees:
        if isinstance(tree, Array):
            continue
        if isinstance(tree, dict):
            found.append(tuple(tree))
            trees.extend(tree.values())
        elif isinstance(tree, tuple | list):
            trees.extend(tree)
        elif isinstance(tree, pytrees.Record):
            trees.extend(tree._children().values())
    return tuple(found)


class Signature:
    def __init__(
        self, name: str, parameters: inspect.Signature, static: Collection[str] = ()
    ) -> None:
        self.name, self.parameters = name, parameters
        self.static = self.names("static_argnames", static)
        listed = parameters.parameters.values()
        self._positional = [x.name for x in listed if x.kind <= x.POSITIONAL_OR_KEYWORD]
        #: How many arguments have been seen to make a valid call, with each given by position.
        self._fitting_counts: set[int] = set()

    def names(self, option: str, names: Collection[str]) -> frozenset[str]:
        """`names`, which must be parameters."""
        listed = frozenset([names] if isinstance(names, str) else names)
        for name in listed - self.parameters.parameters.keys():
            raise ArgumentError(f"{option} names {name!r}, which is not a parameter of {self.name}")
        return listed

    def without_static(self) -> Signature:
        kept = [p for name, p in self.parameters.parameters.items() if name not in self.static]
        return Signature(self.name, self.parameters.replace(parameters=kept))

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """A parameter that is left out keeps its default, untraced."""
        given = self._bind(args, kwargs)
        structures, leaves, numbers, trees = [], [], [], []
        for name, value in given.items():
            if name in self.static:
                continue
            found, structure = ([value], _LEAF) if type(value) is Array else pytrees.flatten(value)
            structures.append((name, structure))
            trees.append(value)
            for x in found:
                if isinstance(x, Array):
                    leaves.append(x)
                    numbers.append(x._exact is not None)
                else:
                    leaves.append(self._leaf(name, x))
                    numbers.append(conversion.number_kind(x) is not None)
        static = {name: value for name, value in given.items() if name in self.static}
        return Arguments(tuple(structures), leaves, tuple(numbers), static, _orders(trees))

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        if not kwargs and len(args) in self._fitting_counts:
            return dict(zip(self._positional, args, strict=False))
        try:
            given = self.parameters.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise DTypeError(f"{self.name}: {error}") from None
        if not kwargs and len(args) <= len(self._positional):
            self._fitting_counts.add(len(args))
        return given

    def _leaf(self, name: str, leaf: Any) -> Any:
        if type(leaf) is float or (type(leaf) is int and abs(leaf) < 1 << 63):
            return np.array(leaf, type(leaf))
        leaf = conversion.readable(leaf)
        if isinstance(leaf, Array | Spec):
            return leaf
        if isinstance(leaf, Dim):
            return conversion.as_number(conversion.asarray(leaf))
        kind = conversion.number_kind(leaf)
        try:
            return conversion.to_host(leaf, dtypes.EXACT[kind] if kind else None)
        except Error as error:
            raise type(error)(
                f"{self.name}: argument {name}: {error.message}; or name it in static_argnames"
            ) from None

    def call(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Any:
        bound = self.parameters.bind_partial()
        bound.arguments.update(values)
        return function(*bound.args, **bound.kwargs)


def concrete_type(leaf: Any) -> TensorType:
    if isinstance(leaf, Spec):
        raise DTypeError("a Spec has no values to run on; pass it to .compile()")
    return leaf._type if isinstance(leaf, Array) else TensorType(leaf.shape, leaf.dtype)


def traced_types(arguments: Arguments, dynamic: DynamicAxes) -> tuple[TensorType, ...]:
    """The type of each leaf, with a `Dim` for each dynamic axis."""
    shapes = []
    for leaf, owner, number in zip(
        arguments.leaves, owners_of(arguments.structures), arguments.numbers, strict=True
    ):
        shape = list(leaf.shape)
        for axis, size in dynamic.get(owner, {}).items() if not number else ():
            place = as_axis(f"dynamic axes of {owner}", axis, len(shape))
            shape[place] = shape[place] if isinstance(shape[place], Dim) else size
        shapes.append(shape)

    # A bare name stands for the Dim of that name, if there is one.
    declared: dict[str, Dim] = {}
    for size in (size for shape in shapes for size in shape if isinstance(size, Dim)):
        name = symbol_of(size).name
        if declared.setdefault(name, size).key != size.key:
            raise ArgumentError(f"the size {name} is declared twice, with different bounds")
    return tuple(
        TensorType(
            (declared.setdefault(x, Dim(x)) if isinstance(x, str) else x for x in shape), leaf.dtype
        )
        for shape, leaf in zip(shapes, arguments.leaves, strict=True)
    )
