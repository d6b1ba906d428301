"""Nests of tuples, named tuples, lists, dicts and modules, with the signatures of `jax.tree`.

None is an empty nest, and a dict's leaves come in the order of its sorted keys.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from legato._util.errors import ArgumentError, DTypeError
from legato.ops.core import pytrees
from legato.ops.core.pytrees import Structure, describe, named_leaves

__all__ = ["flatten", "leaves", "map", "named_leaves", "reduce", "structure", "unflatten"]

_IsLeaf: TypeAlias = Callable[[Any], bool] | None
_NOT_GIVEN: Any = object()


def flatten(tree: Any, is_leaf: _IsLeaf = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree` and its structure. Whatever `is_leaf` accepts is not looked into."""
    return pytrees.flatten(tree, is_leaf)


def leaves(tree: Any, is_leaf: _IsLeaf = None) -> list[Any]:
    """The leaves of `tree`."""
    return flatten(tree, is_leaf)[0]


def structure(tree: Any, is_leaf: _IsLeaf = None) -> Structure:
    """`tree` without its leaves. Structures can be compared and hashed."""
    return flatten(tree, is_leaf)[1]


def unflatten(treedef: Structure, leaves: Iterable[Any]) -> Any:
    """The nest that has the structure `treedef` and these leaves."""
    if not isinstance(treedef, Structure):
        raise DTypeError(
            f"tree.unflatten takes a structure and then leaves, not {type(treedef).__name__} first"
        )
    listed = list(leaves)
    if len(listed) != treedef.num_leaves:
        raise ArgumentError(
            f"tree.unflatten: the structure {describe(treedef)} has {treedef.num_leaves} leaves, "
            f"not {len(listed)}"
        )
    return treedef.unflatten(listed)


def map(f: Callable[..., Any], tree: Any, *rest: Any, is_leaf: _IsLeaf = None) -> Any:
    """`tree` with `f` applied to each leaf, and to what each of `rest` has in the same place."""
    first, treedef = flatten(tree, is_leaf)
    others = [_parts(treedef, other, is_leaf) for other in rest]
    return treedef.unflatten([f(*parts) for parts in zip(first, *others, strict=True)])


def _parts(treedef: Structure, tree: Any, is_leaf: _IsLeaf) -> list[Any]:
    try:
        return treedef.flatten_up_to(tree)
    except ValueError:
        found = describe(structure(tree, is_leaf))
        raise DTypeError(
            f"tree.map: expected the structure {describe(treedef)}, not {found}"
        ) from None


def reduce(
    function: Callable[[Any, Any], Any],
    tree: Any,
    initializer: Any = _NOT_GIVEN,
    is_leaf: _IsLeaf = None,
) -> Any:
    """The leaves combined by `function` from the left, starting with `initializer` if given."""
    items = ([] if initializer is _NOT_GIVEN else [initializer]) + leaves(tree, is_leaf)
    if not items:
        raise DTypeError("tree.reduce: a nest with no leaves needs an initializer")
    return functools.reduce(function, items)
