"""Derivatives for a factorisation with several results, from those results alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from legato.ops.core import rules
from legato.ops.core.apply import Composite, composite
from legato.ops.core.array import Array
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stop_gradient
from legato.ops.core.tracing import tracing

#: From the matrix's tangent, the matrix and its factors, to a tangent for each factor.
Rule: TypeAlias = Callable[..., Sequence[Array | None]]


def factorize(op: Composite, rule: Rule, a: Array, **params: Any) -> Sequence[Array]:
    """The results of `op`, whose derivatives of any order come from `rule`, not from its loops."""
    if not tracing():
        return op.many(a, **params)
    return _attach(rule, a, op.many(stop_gradient(a), **params))


def _attach(rule: Rule, a: Array, factors: Sequence[Array]) -> list[Array]:
    return [factor_p(a, *factors, rule=rule, index=index) for index in range(len(factors))]


def _jvp(at: rules.Tangents, a: Array, *factors: Array, rule: Rule, index: int) -> Array | None:
    return rule(at.filled[0], a, *_attach(rule, a, factors))[index]


def _square_rule(tangent: Array, x: Array, square: Array) -> list[Array]:
    return [2 * x * tangent]


def _sample(x: Array) -> Array:
    return factor_p(x, stop_gradient(x * x), rule=_square_rule, index=0)


@composite(
    samples=[Sample(_sample, Given((FREE,)))], transparent=True, jvp=_jvp, batch=rules.folded()
)
def factor_p(a: Array, *factors: Array, rule: Rule, index: int) -> Array:
    """One of `factors`, as a function of `a`. One that is not used needs no derivative."""
    return factors[index]
