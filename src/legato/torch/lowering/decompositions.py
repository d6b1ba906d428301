"""Which of PyTorch's ops are spelled out in others, and which are not supported at all."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._subclasses import fake_impls

import legato as lg
from legato.torch import ops  # noqa: F401
from legato.torch.lowering import foreach
from legato.torch.lowering.interpreter import all_nodes, describe
from legato.torch.lowering.registry import lowering_of
from legato.torch.lowering.validation import with_checks

# Beyond those that PyTorch takes to its core set of ops.
_ALSO = (
    "_addmm_activation _batch_norm_no_update _batch_norm_with_update _euclidean_dist "
    "_batch_norm_with_update_functional _native_batch_norm_legit as_strided_copy "
    "batch_norm_backward cauchy diag dist geometric ldexp log_normal narrow_copy "
    "native_batch_norm permute_copy rrelu_with_noise_backward special_ndtr tril_indices "
    "triu_indices unbind_copy view_copy"
)


def _dropout(x: Tensor, chance: float, training: bool | None) -> tuple[Tensor, Tensor]:
    """The mask is an op of its own, so that it alone need be kept for the backward."""
    if training is False or not chance:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    mask = torch.ops.aten.bernoulli.p(torch.empty_like(x, dtype=torch.bool), 1 - chance)
    return x * mask * (1 / (1 - chance) if chance < 1 else 0), mask


def _unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """PyTorch traces the wrong shape for a negative `dim`."""
    if dim is None or dim >= 0 or not x.ndim:
        return NotImplemented
    return torch.ops.aten.unique_consecutive(x, return_inverse, return_counts, dim + x.ndim)


def integer_unique() -> AbstractContextManager[Any]:
    """PyTorch 2.11 traces the inverse and the counts of `unique` in the dtype of its values."""
    original = fake_impls._unique

    def corrected(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        values, *others = original(*args, **kwargs)
        return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in others)

    return mock.patch.object(fake_impls, "_unique", corrected)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, but for every op that legato has a lowering for."""
    others = get_decompositions([getattr(torch.ops.aten, name) for name in _ALSO.split()])
    table = {
        **_core_table(),
        **others,
        **dict(foreach.decompositions()),
        torch.ops.aten.native_dropout.default: _dropout,
    }
    needed = {op: function for op, function in table.items() if not lowering_of(op)}
    return with_checks(needed) | {torch.ops.aten.unique_consecutive.default: _unique_consecutive}


def _core_table() -> dict[Any, Callable[..., Any]]:
    # Its other entries are for composite ops, which autograd has already spelled out, and listing
    # those takes a second.
    table = dict(core_aten_decompositions().decomp_table)
    # It gives the weights in place of the log-sum, which PyTorch's backward would then read.
    table.pop(torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    return table


def require_support(module: fx.GraphModule) -> None:
    """Raise with all the ops that have no lowering, each with its first use."""
    missing: dict[str, str] = {}
    for node in all_nodes(module):
        if node.op == "call_function" and not lowering_of(node.target):
            name = getattr(node.target, "__name__", str(node.target))
            namespace = getattr(node.target, "namespace", None)
            missing.setdefault(f"{namespace}.{name}" if namespace else name, describe(node))
    if missing:
        listing = ", ".join(f"{name} at {place}" for name, place in missing.items())
        raise lg.CompileError(f"legato does not support these PyTorch ops: {listing}")
