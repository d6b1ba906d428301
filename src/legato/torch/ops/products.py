"""Sums of products that are not one matmul, and the distances between a matrix's rows."""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import Any

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import Site
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size
from legato.torch.ops.matmul import addmm, distances, distances_backward


@lowers("addbmm")
def addbmm(c: Array, a: Array, b: Array, *, beta: Any, alpha: Any, site: Site) -> Array:
    batch, rows, depth = a.shape
    left = lg.moveaxis(a, 0, 1).reshape(rows, batch * depth)
    return addmm(c, left, b.reshape(batch * depth, b.shape[2]), beta=beta, alpha=alpha, site=site)


@lowers("_trilinear")
def trilinear(a: Array, b: Array, c: Array, *axes: Any, site: Site) -> Array:
    """`axes` are those that each operand lacks, and then those that are summed."""
    rank = a.ndim + len(axes[0])

    def without(absent: Sequence[int]) -> str:
        gone = {axis % rank for axis in absent}
        return "".join(string.ascii_letters[n] for n in range(rank) if n not in gone)

    *operands, result = map(without, axes[:4])
    return lg.einsum(f"{','.join(operands)}->{result}", a, b, c)


def _pairs(count: Size) -> tuple[Array, ...]:
    above = lg.arange(count)[:, None] < lg.arange(count)
    return lg.nonzero(above, size=count * (count - 1) // 2)


@lowers("_pdist_forward")
def pairwise_distances(x: Array, order: float, *, site: Site) -> Array:
    return distances(x, x, order, site=site)[_pairs(x.shape[0])]


@lowers("_pdist_backward")
def pairwise_distances_backward(grad: Array, x: Array, order: float, lengths: Array) -> Array:
    def symmetric(values: Array) -> Array:
        upper = lg.zeros((count, count), values.dtype).at[_pairs(count)].set(values, unique=True)
        return upper + upper.T

    count = x.shape[0]
    return distances_backward(symmetric(grad), x, x, order, symmetric(lengths))
