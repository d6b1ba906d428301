"""Derivatives of the factorisations that have several results, from those and not their loops."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from legato.ir.graph import Node
from legato.ops.core.array import Array
from legato.ops.core.tracing import repeat
from legato.ops.linalg import determinant, eigh, perturbation, qr, svd
from legato.ops.shape import creation
from legato.transforms.jvp import NODE_RULES, NodeRule, Pairs, Tangent


def _from_factors(tangents_of: Callable[..., Sequence[Tangent]]) -> NodeRule:
    """`tangents_of` takes the matrix's tangent, the matrix, and the results."""

    def rule(node: Node, primals: list[Array], tangents: list[Tangent]) -> Pairs:
        factors = list(repeat(node, primals))
        return factors, list(tangents_of(*tangents, *primals, *factors))

    return rule


def _eigh(node: Node, primals: list[Array], tangents: list[Tangent]) -> Pairs:
    """The derivative of the eigenvalues alone needs the eigenvectors too."""
    (a,), (tangent,), count = primals, tangents, len(node.outputs)
    assert tangent is not None
    factors = list(eigh.eigh_p.many(a))
    return factors[:count], list(eigh.eigh_tangents(tangent, a, *factors)[:count])


def _svdvals(node: Node, primals: list[Array], tangents: list[Tangent]) -> Pairs:
    """The gradient is `U f(S) Vh`, whose own gradient at a tie needs all three from one SVD."""
    (a,), (tangent,) = primals, tangents
    assert tangent is not None
    u, s, vh = svd.flat_svd(a)
    return [s], [svd.svdvals_tangent(tangent, u, vh)]


def _resolve_ties(node: Node, primals: list[Array], tangents: list[Tangent]) -> Pairs:
    """It is linear, and stays whole for the sake of its transpose."""
    pairs = zip(primals[:2], tangents, strict=False)
    moved = [creation.zeros_like(x) if tangent is None else tangent for x, tangent in pairs]
    return list(repeat(node, primals)), list(repeat(node, [*moved, *primals[2:]]))


NODE_RULES[determinant.slogdet_p] = _from_factors(determinant.slogdet_tangents)
NODE_RULES[eigh.eigh_p] = _eigh
NODE_RULES[perturbation.resolve_ties_p] = _resolve_ties
NODE_RULES[qr.qr_p] = _from_factors(qr.qr_tangents)
NODE_RULES[svd.svd_p] = _from_factors(svd.svd_tangents)
NODE_RULES[svd.svdvals_p] = _svdvals
