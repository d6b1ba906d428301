"""Pytrees as JSON, for saved arrays and saved programs. A PYTREE is a leaf, or one of:

    null    {"list": [PYTREE, ...]}    {"tuple": [PYTREE, ...]}
    {"dict": [[KEY, PYTREE], ...]}    with "ordered": true for an `OrderedDict`
    {"namedtuple": [[FIELD, PYTREE], ...], "name": TEXT}    with "known_as" if it is legato's own

Every later release must read these.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeAlias, TypeVar

import optree

from legato._util.errors import DTypeError
from legato.ops.core import pytrees
from legato.ops.indexing.nonzero_unique import UniqueAll, UniqueCounts, UniqueInverse

#: The way from the top of a pytree to a part of it.
Keys: TypeAlias = tuple[str | int, ...]
_Class = TypeVar("_Class", bound=type)

# The only classes that a file can ask for.
_KNOWN: dict[str, Any] = {
    "unique_all": UniqueAll,
    "unique_counts": UniqueCounts,
    "unique_inverse": UniqueInverse,
}


def known_as(label: str) -> Callable[[_Class], _Class]:
    """Have a named tuple of legato's own come back from a file as itself."""

    def register(cls: _Class) -> _Class:
        _KNOWN[label] = cls
        return cls

    return register


def place(keys: Keys) -> str:
    return "nest" + "".join(f"[{key!r}]" for key in keys)


def encode(name: str, tree: Any, leaf: Callable[[Any, Keys], Any], keys: Keys = ()) -> Any:
    """`leaf` encodes whatever is not None, a dict, a list or a tuple."""

    def pairs(names: Any, items: Any) -> list[list[Any]]:
        return [[k, encode(name, x, leaf, (*keys, k))] for k, x in zip(names, items, strict=True)]

    if isinstance(tree, dict):
        for key in tree:
            if type(key) not in (str, int):
                raise DTypeError(f"{name}: {place(keys)} has the key {key!r}; use a str or an int")
        ordered = {"ordered": True} if type(tree) is collections.OrderedDict else {}
        return {"dict": pairs(tree, tree.values()), **ordered}
    if optree.is_namedtuple_instance(tree):
        node = {"namedtuple": pairs(tree._fields, tree), "name": type(tree).__name__}
        label = next((label for label, cls in _KNOWN.items() if cls is type(tree)), None)
        return node if label is None else {**node, "known_as": label}
    if isinstance(tree, list | tuple):
        items = [item for _, item in pairs(range(len(tree)), tree)]
        return {"list" if isinstance(tree, list) else "tuple": items}
    return None if tree is None else leaf(tree, keys)


def decode(node: Any, leaf: Callable[[Any], Any]) -> Any:
    """`leaf` decodes, or refuses, whatever is none of the forms above."""
    match node:
        case None:
            return None
        case {"list": list(items)}:
            return [decode(item, leaf) for item in items]
        case {"tuple": list(items)}:
            return tuple(decode(item, leaf) for item in items)
        case {"dict": list(pairs)} if _are_pairs(pairs, str, int):
            kind = collections.OrderedDict if node.get("ordered") else dict
            return kind((key, decode(item, leaf)) for key, item in pairs)
        case {"namedtuple": list(pairs), "name": str(name)} if _are_pairs(pairs, str):
            fields = tuple(field for field, _ in pairs)
            cls = _KNOWN.get(str(node.get("known_as")))
            if cls is None or cls._fields != fields:
                cls = _named_tuple(name, fields)
            return cls._make(decode(item, leaf) for _, item in pairs)
    return leaf(node)


def outline(structure: pytrees.Structure) -> Hashable:
    """What `encode` keeps of a structure. A module must be the same down to its static fields."""
    if structure.type and issubclass(structure.type, pytrees.Record):
        return structure
    kind = getattr(structure.type, "_fields", structure.type)
    kind = dict if kind is collections.defaultdict else kind
    return kind, tuple(structure.entries()), tuple(map(outline, structure.children()))


def with_classes_of(
    structure: pytrees.Structure, others: Iterable[pytrees.Structure]
) -> pytrees.Structure:
    """`structure` with the named tuples of `others` for its own of the same name and fields."""
    classes, waiting = {}, list(others)
    for part in waiting:
        waiting += part.children()
        if part.type and optree.is_namedtuple_class(part.type):
            classes[part.type.__name__, optree.namedtuple_fields(part.type)] = part.type

    def rebuild(node: Any) -> Any:
        found = classes.get((type(node).__name__, getattr(node, "_fields", ())))
        return node if found is None else found(*node)

    return pytrees.flatten(structure.traverse(range(structure.num_leaves), rebuild))[1]


def _are_pairs(items: list[Any], *key_types: type) -> bool:
    return all(type(x) is list and len(x) == 2 and type(x[0]) in key_types for x in items)


@functools.lru_cache(maxsize=4096)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    """One class for each name and fields, so that two loads of a file have the same structure."""
    return collections.namedtuple(name, fields, rename=True)
