"""Pytrees: nested tuples, lists and dicts, whose leaves are arrays. None is an empty one."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import optree

from legato._util.errors import ArgumentError, DTypeError
from legato.ops.core.array import Array

Structure: TypeAlias = optree.PyTreeSpec

_NAMESPACE = "legato"


class Record:
    """A node of a pytree whose children have names, beside static data. `nn.Module` is one."""

    def _children(self) -> dict[str, Any]:
        raise NotImplementedError

    def _with_children(self, children: Iterable[Any]) -> Record:
        raise NotImplementedError


def register(cls: type[Record], flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    optree.register_pytree_node(cls, flatten, unflatten, namespace=_NAMESPACE)  # type: ignore[arg-type]


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    return optree.tree_flatten(tree, is_leaf or _is_array, namespace=_NAMESPACE)


def _is_array(node: Any) -> bool:
    """optree would look its type up, and for that give the GIL to any other busy thread."""
    return type(node) is Array or type(node) is np.ndarray


def map_named(function: Callable[[str, Any], Any], tree: Any) -> Any:
    """`tree` with `function` applied to each leaf's dotted path and the leaf."""
    paths, leaves, structure = optree.tree_flatten_with_path(tree, namespace=_NAMESPACE)
    return structure.unflatten(map(function, (".".join(map(str, x)) for x in paths), leaves))


def flatten_as(name: str, tree: Any, wanted: Structure) -> list[Any]:
    """The leaves of `tree`, which must have the structure `wanted`."""
    leaves, found = flatten(tree)
    if found != wanted:
        raise DTypeError(
            f"{name}: expected the structure {describe(wanted)}, not {describe(found)}"
        )
    return leaves


def spread_prefix(name: str, prefix: Any, structure: Structure) -> list[Any]:
    """For each leaf of `structure`, the leaf of `prefix` at or above it. None counts as a leaf."""
    items, top = flatten(prefix, lambda x: x is None)
    try:
        return broadcast_leaves(items, top, structure.unflatten(range(structure.num_leaves)))
    except ValueError:
        given, wanted = describe(top), describe(structure)
        raise ArgumentError(f"{name}: the structure {given} does not fit {wanted}") from None


def broadcast_leaves(items: list[Any], top: Structure, tree: Any) -> list[Any]:
    """The leaves `items` of `top`, one for each leaf of `tree` under them. Else a `ValueError`."""
    branches = top.flatten_up_to(tree)
    return [item for item, branch in zip(items, branches, strict=True) for _ in flatten(branch)[0]]


class Holes:
    """A pytree whose arrays pass through a graph. Its other leaves stay as they are."""

    def take(self, tree: Any) -> list[Array]:
        """Remember `tree`, and give its arrays."""
        leaves, self._structure = flatten(tree)
        self._others = {n: x for n, x in enumerate(leaves) if not isinstance(x, Array)}
        return [x for n, x in enumerate(leaves) if n not in self._others]

    def fill(self, arrays: Iterable[Array]) -> Any:
        rest, others = iter(arrays), self._others
        count = self._structure.num_leaves
        return self._structure.unflatten(
            [others[n] if n in others else next(rest) for n in range(count)]
        )


def describe(structure: Structure) -> str:
    """The pytree with a star for each leaf."""
    text = str(structure).removeprefix("PyTreeSpec(").removesuffix(")")
    return text.removesuffix(f", namespace={_NAMESPACE!r}").replace("CustomTreeNode", "")


def named_leaves(tree: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """Each leaf with its dotted path after `prefix`, as "layers.0.weight", in its order."""
    tree = tree._children() if isinstance(tree, Record) else tree
    if not isinstance(tree, dict | list | tuple):
        return [] if tree is None else [(prefix, tree)]
    keys = tree if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
    items = zip(keys, tree.values() if isinstance(tree, dict) else tree, strict=True)
    paths = ((f"{prefix}.{key}" if prefix else str(key), item) for key, item in items)
    return [pair for path, item in paths for pair in named_leaves(item, path)]
