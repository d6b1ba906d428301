"""The table of PyTorch's ops that legato computes directly.

A lowering takes the op's arguments in the order of its schema, with the defaults filled in. Of the
keyword-only ones it gets those that it names, and a `Site` if it names `site`. A tensor is an
`Array`, and a number is a Python one, a `Dim`, or an `Array` if it depends on data. Its results are
cast to the dtypes that PyTorch gives them, and None stands for zeros that nothing should read.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

#: By "add.Tensor" for one overload of ATen's, or "add" for all of them, and by "prims::iota" for
#: another namespace. Python's functions and higher-order ops stand for themselves.
LOWERINGS: dict[Any, Lowering] = {}


def lowers(*targets: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        LOWERINGS.update(dict.fromkeys(targets, function))
        return function

    return register


def lowering_of(target: Any) -> Lowering | None:
    if isinstance(target, torch._ops.HigherOrderOperator):
        return LOWERINGS.get(f"higher_order::{target.name()}")
    if not isinstance(target, torch._ops.OpOverload):
        return LOWERINGS.get(target)
    if target._schema.is_mutable:
        return None
    family = target._schema.name.removeprefix("aten::")
    return LOWERINGS.get(f"{family}.{target._overloadname}") or LOWERINGS.get(family)
