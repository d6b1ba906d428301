"""This family's entries in the registry."""

from typing import Any

#: (op, accept, variants) for each op that has one template, which has its name.
NAMED: list[Any] = []
DECOMPOSITIONS: dict[Any, Any] = {}
