"""Nests of tuples, lists and dicts, whose leaves are arrays. None is an empty nest."""

from typing import Any, TypeAlias

import optree

from legato.ir.errors import DTypeError

Structure: TypeAlias = optree.PyTreeSpec


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    return optree.tree_flatten(nest)


def flatten_as(name: str, nest: Any, wanted: Structure) -> list[Any]:
    """The leaves of `nest`, which must have the structure `wanted`."""
    leaves, found = flatten(nest)
    if found != wanted:
        raise DTypeError(
            f"{name}: expected the structure {describe(wanted)}, not {describe(found)}"
        )
    return leaves


def describe(structure: Structure) -> str:
    """The nest with a star for each leaf."""
    return str(structure).removeprefix("PyTreeSpec(").removesuffix(")")
