"""Ops that compute nothing of their own, and only tell later stages something."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar

from legato.ir import dtypes
from legato.ops.core import pytrees, rules
from legato.ops.core.apply import apply, apply_many, composite, unchanged
from legato.ops.core.arguments import require_function
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, number_kind, rewrapped, unwrapped
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.core.tracing import inline, stage, tracing, types_of

P = ParamSpec("P")
T = TypeVar("T")


def stop_gradient(x: T) -> T:
    """The pytree `x`, with a derivative of zero."""
    leaves, structure = pytrees.flatten(x)

    def stop(leaf: Any) -> Any:
        if isinstance(leaf, Array) and tracing():
            return rewrapped(leaf, stop_gradient_p(unwrapped(leaf)))
        return leaf if number_kind(leaf) else unchanged(asarray(leaf))

    return structure.unflatten(map(stop, leaves))  # type: ignore[return-value]


@composite(
    samples=[Sample(lambda x: x * (stop_gradient(x > 0) + stop_gradient(x * 0)), Given((FREE,)))],
    transparent=True,
    jvp=rules.flat,
    batch=rules.pointwise,
)
def stop_gradient_p(x: Array) -> Array:
    return x


def _precise_sample(x: Array) -> Array:
    return precise_p(x, x.astype(dtypes.float64))


@composite(
    samples=[Sample(_precise_sample, Given((FREE,)))],
    transparent=True,
    jvp=lambda at, usual, exact: at.of[0],
    batch=rules.pointwise,
)
def precise_p(usual: Array, exact: Array) -> Array:
    """A Python number with all its bits, and the derivative of its value in the usual dtype."""
    return exact


def unless_failed(new: Array, old: Array) -> Array:
    """`new`, as the result that replaces the donated argument `old`.

    A `Foreign` call that fails at a bad index leaves `old` as it was, unless that index itself
    comes of such an update.
    """
    return unless_failed_p(new, old) if tracing() else unchanged(new)


@composite(
    samples=[Sample(lambda x: unless_failed(x * x, x), Given((FREE,)))],
    transparent=True,
    jvp=lambda at, new, old: at.of[0],
    batch=rules.pointwise,
)
def unless_failed_p(new: Array, old: Array) -> Array:
    return new


def checkpoint(
    fun: Callable[P, T], *, static_argnums: int | Collection[int] = ()
) -> Callable[P, T]:
    """`fun`, of which reverse mode keeps only the arguments, and computes the rest again.

    Python values reach `fun` as they are, whether or not `static_argnums` names them.
    """
    require_function("checkpoint", fun)

    @functools.wraps(fun, updated=())
    def checkpointed(*args: P.args, **kwargs: P.kwargs) -> T:
        if not tracing():
            return fun(*args, **kwargs)
        result, arrays = pytrees.Holes(), []

        def flat() -> list[Array]:
            arrays.extend(result.take(fun(*args, **kwargs)))
            return list(map(unwrapped, arrays))

        body, closure = stage(flat, [])
        results = apply_many(checkpoint_p, closure, {"body": body})
        return result.fill(map(rewrapped, arrays, results))  # type: ignore[no-any-return]

    return checkpointed


def call_rules() -> dict[str, Any]:
    """The definition of an op that is its subgraph `body`."""
    return {
        "infer": lambda *operands, body, **params: types_of(body.outputs),
        "reference": lambda *operands, body, **params: body(*operands),
        "expansion": lambda *operands, body, **params: inline(body, operands),
        "transparent": True,
    }


checkpoint_p = Primitive(
    name="checkpoint",
    **call_rules(),
    samples=[
        Sample(
            lambda x, w: checkpoint(lambda y: [(y @ w) ** 2 @ w, x, y > 0])(x * x),
            Given((FREE, 3)),
            Given((3, 3)),
        )
    ],
)


def fence(x: Array) -> Array:
    """`x` as a value of its own, so that work on it is not merged with the same work on `x`."""
    return apply(fence_p, x)


def _identity(name: str, sample: Sample) -> Primitive:
    return Primitive(
        name=name,
        infer=lambda x: x,
        reference=lambda x: x,
        role="view",
        loop=lambda at, x: x(at.index),
        jvp=rules.linear,
        transpose=rules.identical,
        batch=rules.pointwise,
        samples=[sample],
    )


fence_p = _identity("fence", Sample(lambda x: x * x + fence(x) * x, Given((FREE,))))


def prepack(x: Array) -> Array:
    """Weight prepacking: `x`, computed once at load if it depends only on constants."""
    return apply(prepack_p, x)


# Saved programs know it as "ahead".
prepack_p = _identity(
    "ahead", Sample(lambda x: x * prepack(asarray([1.0, 2.0], x.dtype) + 1), Given((FREE, 2)))
)


def stored(x: Array) -> Array:
    """`x`, which fusion puts in memory whatever its cost model says."""
    return apply(stored_p, x)


stored_p = _identity("stored", Sample(lambda x: stored(x + 1)[::-1] * x, Given((FREE,))))
