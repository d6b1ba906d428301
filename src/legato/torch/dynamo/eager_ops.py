"""Calling one node's op in eager PyTorch."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from legato.torch.dynamo.fallback import ORDER_OF_LENGTHS
from legato.torch.dynamo.preserved_ops import WHOLE, split_arguments
from legato.torch.lowering.interpreter import describe


def can_run(node: fx.Node) -> bool:
    return _kernel(node) is not None


def function_of(node: fx.Node) -> Callable[..., Any]:
    """It raises what the op does, with a note of the user's line."""
    kernel, place = _kernel(node), describe(node)
    assert kernel is not None

    def op(*args: Any, **kwargs: Any) -> Any:
        try:
            return kernel(*args, **kwargs)
        except Exception as error:
            error.add_note(f"  at {place}")
            raise

    return op


def _kernel(node: fx.Node) -> Callable[..., Any] | None:
    target: Any = node.target
    if getattr(target, "namespace", None) != "legato" or target._opname == ORDER_OF_LENGTHS:
        return target  # type: ignore[no-any-return]
    name = target._opname.removesuffix("_backward")
    spellings = {x.removesuffix(".default").replace(".", "_"): x for x in WHOLE}
    is_backward = name != target._opname
    # A forward and its backward may be run by different sides, so they can share neither the
    # draws of a seed nor attention's statistics.
    if name not in spellings or node.args[-1] is not None or (is_backward and "attention" in name):
        return None
    original = operator.attrgetter(spellings[name])(torch.ops.aten)
    return functools.partial(_backward if is_backward else _forward, original)


def _forward(original: Any, *values: Any) -> Any:
    """The op that one of `preserved_ops` stands in for."""
    args, kwargs = split_arguments(original, values)
    return original(*args, **kwargs)


def _backward(original: Any, grads: Sequence[Tensor], needed: Sequence[bool], *values: Any) -> Any:
    flags = iter(needed)
    values = pytree.tree_map_only(Tensor, lambda x: x.detach().requires_grad_(next(flags)), values)
    varied = [x for x in pytree.tree_leaves(values) if isinstance(x, Tensor) and x.requires_grad]
    with torch.enable_grad():
        results = pytree.tree_leaves(_forward(original, *values))
    return torch.autograd.grad(results, varied, grads, materialize_grads=True)


def restrided(x: Tensor | None, strides: Sequence[int], offset: int | None) -> Tensor | None:
    """`x` with these strides, and at this offset in its storage if one is given."""
    if x is None or not x.numel():
        return x
    if offset is None or offset == x.storage_offset():
        if x.stride() == tuple(strides):
            return x
        if all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True)):
            return x.as_strided(x.shape, strides)
    axes = list(zip(x.shape, strides, strict=True))
    memory = x.new_empty((offset or 0) + 1 + sum((n - 1) * step for n, step in axes))
    result = memory.as_strided(x.shape, strides, offset or 0)
    once = tuple(slice(None if step else 1) for step in strides)
    result[once] = x[once]
    return result
