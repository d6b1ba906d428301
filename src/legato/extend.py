"""Adding ops to legato, and importing models into it."""

from legato.ir.dim import Dim
from legato.ops.custom import Kernel, custom_op
from legato.ops.importing import (
    Named,
    label,
    max_size,
    measure,
    min_size,
    narrow,
    require_at_least,
    size_at,
    size_names,
    untraced,
)

__all__ = [
    "Dim",
    "Kernel",
    "Named",
    "custom_op",
    "label",
    "max_size",
    "measure",
    "min_size",
    "narrow",
    "require_at_least",
    "size_at",
    "size_names",
    "untraced",
]
