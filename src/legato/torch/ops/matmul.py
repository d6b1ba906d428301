"""Matmuls, triangular solves and distances."""

from __future__ import annotations

from typing import Any

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import Site, cast, widen
from legato.torch.lowering.registry import lowers
from legato.torch.ops.reductions import vector_norm
from legato.torch.tensors import InputError


def _require_one_dtype(*matrices: Array) -> None:
    if len(names := sorted({str(x.dtype) for x in matrices})) > 1:
        raise InputError(f"the matrices must have the same dtype, not {' and '.join(names)}")


@lowers("mm", "bmm", "mv", "dot", "_int_mm")
def matmul(a: Array, b: Array, *dtype: Any, site: Site) -> Array:
    _require_one_dtype(a, b)
    return cast(a, site.dtype) @ cast(b, site.dtype)


@lowers("addmm", "baddbmm", "addmv")
def addmm(c: Array, a: Array, b: Array, *dtype: Any, beta: Any, alpha: Any, site: Site) -> Array:
    _require_one_dtype(a, b, *[c] * (not dtype))
    c, a, b = (cast(x, site.dtype) for x in (c, a, b))
    if beta == alpha == 1:
        is_bias = c.ndim == 1 and b.ndim == 2 and c.shape == b.shape[1:]
        return nn.linear(a, b.T, c) if is_bias else a @ b + c
    whole = lg.isdtype(site.dtype, "integral")
    scaled = widen(a @ b) * (int(alpha) if whole else alpha)
    return scaled + widen(c) * (int(beta) if whole else beta) if beta else scaled


lowers("linear")(nn.linear)


@lowers("linalg_solve_triangular")
def solve_triangular(a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool) -> Array:
    if not left:
        return solve_triangular(
            a.mT, b.mT, upper=not upper, left=True, unitriangular=unitriangular
        ).mT
    return lg.linalg.solve_triangular(a, b, lower=not upper, unit_diagonal=unitriangular)


@lowers("_cdist_forward")
def distances(a: Array, b: Array, order: float, *mode: Any, site: Site) -> Array:
    return vector_norm(a[..., None, :] - b[..., None, :, :], order, -1, False, site=site)


@lowers("_cdist_backward")
def distances_backward(grad: Array, a: Array, b: Array, order: float, lengths: Array) -> Array:
    gaps, lengths = a[..., None, :] - b[..., None, :, :], lengths[..., None]
    slopes = abs(gaps) == lengths if order == lg.inf else (abs(gaps) / lengths) ** (order - 1)
    terms = grad[..., None] * lg.sign(gaps) * slopes * bool(order)
    return lg.where(gaps == 0, 0, terms).sum(-2)
