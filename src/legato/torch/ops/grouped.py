"""Grouped matmuls, whose groups are runs of rows that end at given offsets."""

from __future__ import annotations

from typing import Any

import legato as lg
from legato import Array, nn
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size


def _groups(rows: Size, ends: Array) -> tuple[Array, Array]:
    """Each row's group, and [rows, 1] whether it has one. Those after the last end have none."""
    groups = (lg.arange(rows)[:, None] >= ends[:-1]).sum(1)
    return groups, lg.arange(rows)[:, None] < ends[-1]


@lowers("transformers::grouped_mm_fallback")
def grouped_rows(x: Array, weights: Array, ends: Array) -> Array:
    """[rows, k] by [groups, k, n]."""
    groups, is_used = _groups(x.shape[0], ends)
    return lg.where(is_used, nn.grouped_matmul(x, weights.mT, groups), 0)


def _grouped_sums(a: Array, b: Array, ends: Array) -> Array:
    """[groups, m, n], from [rows, m] and [rows, n]. It is the gradient of a grouped matmul."""
    groups, is_used = _groups(a.shape[0], ends)
    # PyTorch leaves the rows of no group uninitialised.
    a, b = lg.where(is_used, a, 0), lg.where(is_used, b, 0)
    weights = lg.zeros((ends.shape[0], a.shape[1], b.shape[1]), a.dtype)
    sums: Array = lg.vjp(lambda w: nn.grouped_matmul(b, w, groups), weights)[1](a)[0]
    return sums


@lowers("_grouped_mm")
def grouped_mm(a: Array, b: Array, ends: Array | None, *unsupported: Any) -> Array:
    if ends is None:
        return a @ b
    if a.ndim == 3:
        return grouped_rows(b.T, a.mT, ends).T
    return grouped_rows(a, b, ends) if b.ndim == 3 else _grouped_sums(a.T, b, ends)


@lowers("transformers::grouped_mm_fallback_backward")
def grouped_rows_backward(x: Array, weights: Array, ends: Array, grad: Array) -> list[Array]:
    return [grouped_rows(grad, weights.mT, ends), _grouped_sums(grad, x, ends).mT]
