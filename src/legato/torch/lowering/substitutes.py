"""Ops that are traced as others: because PyTorch cannot trace them, or for another gradient.

A substitute takes the op's place before autograd sees it, and only in PyTorch's Python dispatcher,
which eager code never uses. It may return `NotImplemented`, and the op is then traced as usual.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C import DispatchKey
from torch.autograd import forward_ad

from legato.torch.lowering.interpreter import named_arguments
from legato.torch.lowering.registry import Lowering, lowers

F = TypeVar("F", bound=Callable[..., Any])
_library = torch.library.Library("legato", "DEF")


def define(schema: str, fake: Callable[..., Any], lowering: Lowering) -> Any:
    """An op of our own, which exists only in graphs."""
    name = _library.define(schema)
    torch.library.register_fake(f"legato::{name}", fake, lib=_library)
    lowers(f"legato::{name}")(lowering)
    return getattr(torch.ops.legato, name).default


def substitutes(*ops: Any) -> Callable[[F], F]:
    """The function gets all the op's arguments by position."""

    def register(function: F) -> F:
        for op in ops:
            for key in (DispatchKey.AutogradCPU, DispatchKey.AutogradCUDA):
                # The usual kernel is registered under an alias of the key, and only found by that.
                alias = torch._ops.resolve_key(op, key)
                usual = op.py_kernels.get(alias) or functools.partial(op._op_dk, alias)
                op.py_impl(key)(functools.partial(_dispatch, function, op, usual))
        return function

    return register


def differentiate_by(op: Any, function: Any) -> None:
    """`function` is a `torch.autograd.Function`, whose forward may call `op`."""

    @substitutes(op)
    def apply(*values: Any) -> Any:
        is_wanted = any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)
        return function.apply(*values) if is_wanted and torch.is_grad_enabled() else NotImplemented


def is_transformed() -> bool:
    """Our ops have no rules for `torch.func`'s transformations or for forward mode."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def _applies() -> bool:
    """Not for another backend, nor under a transformation."""
    # `preserved_ops` replaces this op for just as long as a graph is traced for legato.
    is_ours = DispatchKey.CompositeImplicitAutograd in torch.ops.aten.lstm_cell.default.py_kernels
    return is_ours and not is_transformed()


def _dispatch(function: Any, op: Any, usual: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = NotImplemented
    if _applies():
        values = [*args, *kwargs.values()]
        if isinstance(op, torch._ops.OpOverload):
            values = list(named_arguments(op, args, kwargs).values())
        # Autocast has had its turn with the op itself.
        with torch._C._DisableAutocast():
            found = function(*values)
    return usual(*args, **kwargs) if found is NotImplemented else found
