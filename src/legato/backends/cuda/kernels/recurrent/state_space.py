"""A family's kernels."""

from typing import Any

#: By op: each template's name, `accept` and `variants`, in order of preference.
TEMPLATES: dict[Any, list[tuple[str, Any, Any]]] = {}
DECOMPOSITIONS: dict[Any, Any] = {}
