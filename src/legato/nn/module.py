"""`Module`: weights and settings in a frozen dataclass that is a pytree."""

from __future__ import annotations

import abc
import copy
import dataclasses
import functools
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

import numpy as np

from legato._util.errors import ArgumentError, DTypeError, ShapeError
from legato.ops.core import pytrees
from legato.ops.core.arguments import exact_key, is_hashable
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.runtime.signature import Spec

P = ParamSpec("P")
T = TypeVar("T")

#: Whether layers give their weights' `Spec`s in place of initial values.
skips_init: ContextVar[bool] = ContextVar("legato_skips_init", default=False)
_LISTED_NAMES = 5


class _Layout:
    """Which fields are children. It is settled once, as `tree.map` may put anything in those."""

    def __init__(self, children: tuple[str, ...], static: dict[str, Any]) -> None:
        self.children, self.static = children, static
        self._key = children, exact_key(tuple(static.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Layout) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Layout, (self.children, self.static)

    def __repr__(self) -> str:
        return ", ".join([*self.children, *(f"{k}={x!r}" for k, x in self.static.items())])


class _ModuleType(abc.ABCMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__call__(*args, **kwargs)
        for field in (x for x in dataclasses.fields(module) if x.name not in vars(module)):
            if field.default_factory is not dataclasses.MISSING:
                setattr(module, field.name, field.default_factory())
            elif field.default is not dataclasses.MISSING:
                setattr(module, field.name, field.default)
        module._freeze()
        return module


class Module(pytrees.Record, metaclass=_ModuleType):
    """The base of layers and models: a frozen dataclass that is a pytree.

    A subclass declares its fields, or sets them in an `__init__` of its own, after which they
    cannot change. Arrays, modules, and tuples, lists and dicts of them are its children, which
    `jit`, `grad`, `vmap` and `lg.optim` work on. So is None, for a weight that is absent. Any
    other field is static: it must be hashable, and `jit` traces again for another value.

    Each place is a weight of its own, and is trained as one. So tie weights by keeping one array,
    and using it twice in `__call__`.

    `save_arrays` writes a module's arrays under their `state_dict` names, and `load_arrays` gives
    the module back with `like=`. A program can be saved if it closes over a module, as
    `lg.jit(model)` does, but not if it takes or gives one.
    """

    _has_own_init = False

    if TYPE_CHECKING:  # `dataclass_transform` would hide an inherited `__init__`.

        def __init__(self, *fields: Any, **named_fields: Any) -> None: ...

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in (k for k, x in vars(cls).items() if isinstance(x, functools.cached_property)):
            raise DTypeError(f"{cls.__name__}.{name} would cache a traced array; use a property")
        cls._has_own_init |= "__init__" in vars(cls)
        dataclasses.dataclass(init=not cls._has_own_init, repr=False, eq=False)(cls)
        pytrees.register(cls, cls._flatten, cls._unflatten)

    def state_dict(self) -> dict[str, Any]:
        """Each array by its dotted path, such as "layers.0.weight", as PyTorch names them."""
        return dict(pytrees.named_leaves(self))

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Self:
        """A new module with the weights of `state_dict`. Unlike in PyTorch, this one is unchanged.

        `state_dict` has arrays of any library, by dotted paths or in nested dicts. Each must have
        the shape of the weight that it replaces. It takes that one's dtype and device too, unless
        `assign` is true. Without `strict`, missing weights are kept and unexpected ones ignored.
        """
        owner = f"{type(self).__name__}.load_state_dict"
        if not isinstance(state_dict, Mapping):
            raise DTypeError(f"{owner} takes a dict of arrays, not a {type(state_dict).__name__}")
        given, own = dict(pytrees.named_leaves(dict(state_dict))), self.state_dict()
        missing, unexpected = [x for x in own if x not in given], [x for x in given if x not in own]
        if strict and (missing or unexpected):
            kinds = {"missing": missing, "unexpected": unexpected}
            problems = (f"{kind} weights {_listed(x)}" for kind, x in kinds.items() if x)
            raise ArgumentError(f"{owner}: {'; '.join(problems)}")

        def load(name: str, old: Any) -> Any:
            if name not in given:
                return old
            new = given[name]
            if not hasattr(new, "shape"):
                raise DTypeError(f"{owner}: {name} is a {type(new).__name__}, not an array")
            if tuple(new.shape) != tuple(old.shape):
                raise ShapeError(f"{owner}: {name} is {list(new.shape)}, not {list(old.shape)}")
            if assign:
                return asarray(new)
            return asarray(new, old.dtype, old.device if isinstance(old, Array) else None)

        return pytrees.map_named(load, self)  # type: ignore[no-any-return]

    def replace(self, **changes: Any) -> Self:
        """A new module with other values in these fields. `__init__` does not run."""
        fields = self._values()
        for name in changes.keys() - fields.keys():
            raise ArgumentError(f"{type(self).__name__}.replace: there is no field {name!r}")
        module = object.__new__(type(self))
        vars(module).update(fields | changes)
        module._freeze(set(vars(self)["_layout"].children) - changes.keys())
        return module

    def __setattr__(self, name: str, value: Any) -> None:
        self._require_unfrozen(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._require_unfrozen(name)
        super().__delattr__(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Static fields are shared, so that the copy has the same structure."""
        return self._with_children(copy.deepcopy(list(self._children().values()), memo))

    def __repr__(self) -> str:
        return _shown(self)

    def _require_unfrozen(self, name: str) -> None:
        if "_layout" in vars(self):
            raise dataclasses.FrozenInstanceError(
                f"a {type(self).__name__} is frozen; replace({name}=...) gives a new one"
            )

    def _freeze(self, known_children: Iterable[str] = ()) -> None:
        fields, known = vars(self), set(known_children)
        children = tuple(k for k, x in fields.items() if k in known or self._is_child(k, x))
        static = {k: x for k, x in fields.items() if k not in children}
        fields["_layout"] = _Layout(children, static)

    def _is_child(self, name: str, value: Any) -> bool:
        leaves = pytrees.flatten(value, lambda x: isinstance(x, Module))[0]
        others = [x for x in leaves if not isinstance(x, Module | Array | Spec | np.ndarray)]
        place = f"{type(self).__name__}.{name}"
        if 0 < len(others) < len(leaves):
            raise DTypeError(
                f"{place} mixes arrays or modules with a {type(others[0]).__name__}; "
                "give that a field or a module of its own"
            )
        if others and hasattr(others[0], "__dlpack__"):
            raise DTypeError(f"{place} is another library's array; convert it with lg.asarray")
        if any(map(_hides_module, others)):
            raise DTypeError(
                f"{place} is a function around a module, whose weights would be left out; "
                "keep the module in the field, and wrap it in __call__"
            )
        if others and not is_hashable(value):
            raise DTypeError(
                f"{place} holds no arrays, so it is static and must be hashable, "
                f"which this {type(value).__name__} is not"
            )
        return not others

    def _children(self) -> dict[str, Any]:
        fields = vars(self)
        return {name: fields[name] for name in fields["_layout"].children}

    def _values(self) -> dict[str, Any]:
        return {**self._children(), **vars(self)["_layout"].static}

    def _flatten(self) -> tuple[Iterable[Any], _Layout, tuple[str, ...]]:
        layout = vars(self)["_layout"]
        return self._children().values(), layout, layout.children

    @classmethod
    def _unflatten(cls, layout: _Layout, children: Iterable[Any]) -> Self:
        module = object.__new__(cls)
        vars(module).update(zip(layout.children, children, strict=True))
        vars(module).update(layout.static, _layout=layout)
        return module

    def _with_children(self, children: Iterable[Any]) -> Self:
        return self._unflatten(vars(self)["_layout"], children)


def skip_init(module_cls: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """`module_cls(*args, **kwargs)`, with an `lg.Spec` for each weight of `lg.nn`'s layers.

    Those then need no key and allocate nothing. The result has the names and shapes of its
    weights, and runs once `load_state_dict` has given it values.
    """
    token = skips_init.set(True)
    try:
        return module_cls(*args, **kwargs)
    finally:
        skips_init.reset(token)


def _hides_module(function: Any) -> bool:
    """Whether it is a method of a module, or a partial or a transformation of one."""
    inner = (getattr(function, name, None) for name in ("__self__", "__wrapped__", "func"))
    return callable(function) and any(isinstance(x, Module) or _hides_module(x) for x in inner)


def _listed(names: list[str]) -> str:
    more = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f" and {more} more" if more > 0 else "")


def _shown(value: Any) -> str:
    """With each array as its dtype and shape."""
    if isinstance(value, Array | Spec | np.ndarray):
        return f"{value.dtype.name}{list(value.shape)}"
    if isinstance(value, Module):
        parts = [f"{name}={_shown(x)}" for name, x in value._values().items()]
        start, end = f"{type(value).__name__}(", ")"
    elif isinstance(value, dict):
        parts, start, end = [f"{key!r}: {_shown(x)}" for key, x in value.items()], "{", "}"
    elif isinstance(value, list):
        parts, start, end = list(map(_shown, value)), "[", "]"
    elif isinstance(value, tuple):
        parts, start, end = list(map(_shown, value)), "(", "," * (len(value) == 1) + ")"
    else:
        return repr(value)
    if len(line := start + ", ".join(parts) + end) <= 100 and "\n" not in line:
        return line
    return "\n".join([start, textwrap.indent(",\n".join(parts), "  "), end])
