"""Launches whose operands go by name, since some may be left out."""

from collections.abc import Mapping, Sequence
from typing import Any

from legato.ir.graph import TensorType
from legato.ops.core.apply import apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp


def launch(
    op: KernelOp,
    operands: Mapping[str, Array | None],
    results: Sequence[TensorType],
    **params: Any,
) -> Sequence[Array]:
    given = {name: x for name, x in operands.items() if x is not None}
    params.update(names=tuple(given), results=tuple(results))
    return apply_many(op, list(given.values()), params)
