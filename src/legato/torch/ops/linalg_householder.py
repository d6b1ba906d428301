"""Householder reflections as LAPACK packs them: vectors below a diagonal, and their factors."""

from __future__ import annotations

import legato as lg
from legato import Array, extend
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import same
from legato.torch.ops.linalg_lu import conj_t


@lowers("geqrf")
def geqrf(a: Array) -> tuple[Array, Array]:
    *batch, m, n = a.shape
    count = extend.min_size(m, n)
    rows, columns, steps = lg.arange(m)[:, None], lg.arange(n), lg.arange(count)

    def reflect(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, taus = state
        column = lg.where(rows >= k, a[..., k][..., None], 0)
        head = column[..., k, :][..., None]
        length = lg.linalg.vector_norm(column, axis=-2, keepdims=True)
        is_done = (lg.where(rows == k, column - column.real, column) == 0).all(-2, keepdims=True)
        beta = lg.where(is_done, head, -lg.copysign(length, head.real))
        tau = lg.where(is_done, 0, (beta - head) / beta)
        vector = lg.where(rows == k, 1, lg.where(is_done, 0, column / (head - beta)))
        reflected = a - conj_t(tau) * vector * (conj_t(vector).mT * a).sum(-2, keepdims=True)
        changed = lg.where(columns == k, lg.where(rows == k, beta, vector), reflected)
        a = lg.where((rows >= k) & (columns >= k), changed, a)
        return a, lg.where(steps == k, tau[..., 0], taus)

    start = a, lg.zeros((*batch, count), a.dtype)
    return start if same(count, 0) else lg.fori_loop(0, count, reflect, start)


@lowers("ormqr")
def ormqr(packed: Array, taus: Array, x: Array, left: bool, transpose: bool) -> Array:
    """The product of the reflections is `I - V T Vᴴ`, where T is the inverse of a triangle."""
    if not left:
        return conj_t(ormqr(packed, taus, conj_t(x), True, not transpose))
    m, count = packed.shape[-2], taus.shape[-1]
    vectors = lg.tril(extend.narrow(packed, -1, 0, count), k=-1) + lg.eye(m, count, dtype=x.dtype)
    scales = conj_t(taus[..., None, :]) if transpose else taus[..., None]
    # PyTorch's TF32 setting does not reach its factorisations.
    with lg.matmul_precision("float32"):
        overlaps, along = (scales * (conj_t(vectors) @ y) for y in (vectors, x))
        amounts = lg.linalg.solve_triangular(overlaps, along, lower=transpose, unit_diagonal=True)
        return x - vectors @ amounts


@lowers("linalg_householder_product")
def householder_product(packed: Array, taus: Array) -> Array:
    return ormqr(packed, taus, lg.eye(*packed.shape[-2:], dtype=packed.dtype), True, False)
