"""Grouped matmuls, whose groups are runs of rows that end at given offsets."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import Site, example_of
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size, hint
from legato.torch.lowering.substitutes import define, differentiate_by, substitutes


def _groups(rows: Size, ends: Array) -> tuple[Array, Array]:
    """Each row's group, and [rows, 1] whether it has one. Those after the last end have none."""
    groups = (lg.arange(rows)[:, None] >= ends[:-1]).sum(1)
    return groups, lg.arange(rows)[:, None] < ends[-1]


def _is_row_major(site: Site, argument: int) -> bool:
    return hint(example_of(site.node.args[argument]).stride(-1)) == 1


def _grouped_rows(x: Array, weights: Array, ends: Array, is_row_major: bool) -> Array:
    """[rows, k] by [groups, k, n], which are read as they lie in memory."""
    groups, is_used = _groups(x.shape[0], ends)
    if not is_row_major:
        return lg.where(is_used, nn.grouped_matmul(x, weights.mT, groups), 0)
    rows = lg.zeros((x.shape[0], weights.shape[2]), x.dtype)
    pullback = lg.vjp(lambda y: nn.grouped_matmul(y, weights, groups), rows)[1]
    return lg.where(is_used, pullback(x)[0], 0)


def _grouped_sums(a: Array, b: Array, ends: Array) -> Array:
    """[groups, m, n], from [rows, m] and [rows, n]. It is the gradient of a grouped matmul."""
    groups, is_used = _groups(a.shape[0], ends)
    # PyTorch leaves the rows of no group uninitialised.
    a, b = lg.where(is_used, a, 0), lg.where(is_used, b, 0)
    weights = lg.zeros((ends.shape[0], a.shape[1], b.shape[1]), a.dtype)
    sums: Array = lg.vjp(lambda w: nn.grouped_matmul(b, w, groups), weights)[1](a)[0]
    return sums


# transformers has an op of its own for the dtypes that PyTorch does not trace.
@lowers("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_mm(a: Array, b: Array, ends: Array | None, *unused: Any, site: Site) -> Array:
    if ends is None:
        return a @ b
    if a.ndim == 3:
        return _grouped_rows(b.T, a.mT, ends, not _is_row_major(site, 0)).T
    if b.ndim == 3:
        return _grouped_rows(a, b, ends, _is_row_major(site, 1))
    return _grouped_sums(a.T, b, ends)


@lowers("transformers::grouped_mm_fallback_backward")
def grouped_mm_backward(
    x: Array, weights: Array, ends: Array, grad: Array, *, site: Site
) -> list[Array]:
    if _is_row_major(site, 1):
        return [_grouped_rows(grad, weights.mT, ends, False), _grouped_sums(x, grad, ends)]
    return [_grouped_rows(grad, weights.mT, ends, True), _grouped_sums(grad, x, ends).mT]


_backward = define(
    "grouped_mm_backward(Tensor x, Tensor weights, Tensor ends, Tensor grad) -> (Tensor, Tensor)",
    lambda x, weights, *rest: (torch.empty_like(x), torch.empty_like(weights)),
    grouped_mm_backward,
)


class _Experts(torch.autograd.Function):  # type: ignore[misc]
    """Some releases of transformers give its op a gradient that cannot be traced."""

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> Any:
        ctx.save_for_backward(*operands)
        return torch.ops.transformers.grouped_mm_fallback(*operands)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *_backward(*ctx.saved_tensors, grad), None


@substitutes(torch.ops.aten.histc.default)
def _notice_experts(*arguments: Any) -> Any:
    """transformers may define its op after legato is imported. It counts tokens before using it."""
    op = getattr(torch.ops.transformers, "grouped_mm_fallback", None)
    if op is not None and DispatchKey.AutogradCPU not in op.default.py_kernels:
        differentiate_by(op.default, _Experts)
    return NotImplemented
