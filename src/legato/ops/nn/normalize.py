"""Scaling vectors to a given length. fp16 and bf16 are computed in float32 and rounded once."""

from __future__ import annotations

import math

from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_axes, as_axis, as_float, require_shape
from legato.ops.core.array import Array, ArrayLike, Axes
from legato.ops.core.conversion import as_inexact, as_real, astype, promote, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg.norms import vector_norm
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import rsqrt
from legato.ops.reduce import reductions


def normalize(input: ArrayLike, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Array:
    """`input` over its `p`-norm along the axes `dim`, or over `eps` where that is larger."""
    x = as_inexact(input)
    p, eps = as_float("normalize", "p", p), as_float("normalize", "eps", eps)
    return normalize_p(x, p=p, axes=tuple(sorted(as_axes("normalize", dim, x.ndim))), eps=eps)


@composite(
    samples=[
        Sample(normalize, Given((FREE, 40), dtypes.float16)),
        Sample(lambda x: [normalize(x, p, 0) for p in (1, 3, math.inf)], Given((FREE, 3))),
    ],
    batch=rules.leading("axes"),
)
def normalize_p(x: Array, *, p: float, axes: tuple[int, ...], eps: float) -> Array:
    norm = vector_norm(widen(x), axis=axes, keepdims=True, ord=p)
    return astype(widen(x) / where(norm < eps, eps, norm), x.dtype)


def weight_norm(v: ArrayLike, g: ArrayLike, dim: int | None = 0) -> Array:
    """The weight `g * v / norm(v)`, with a norm for each slice of `v` along the axis `dim`.

    `g` has an element for each slice, as a vector or with axes of 1 for the other axes of `v`. As
    in PyTorch, a `dim` of None or -1 takes one norm of the whole of `v`, and `g` is then a scalar.
    """
    direction, length = (as_real("weight_norm", x) for x in promote(v, g, inexact=True))
    axis = None if dim is None or dim == -1 else as_axis("weight_norm", dim, direction.ndim)
    shape = tuple(size if a == axis else 1 for a, size in enumerate(direction.shape))
    flat = () if axis is None else (shape[axis],)
    require_shape("weight_norm", "g", length.shape, flat if length.ndim == len(flat) else shape)
    axes = tuple(a for a in range(direction.ndim) if a != axis)
    return weight_norm_p(direction, length.reshape(shape), axes=axes)


def _inverse_norm(v: Array, axes: tuple[int, ...]) -> Array:
    return rsqrt(reductions.sum(widen(v) * widen(v), axes, keepdims=True))


def _backward_sample(cotangent: Array, v: Array, g: Array) -> list[Array]:
    return list(weight_norm_backward_p.many(cotangent, v, g, axes=(1,)))


@composite(samples=[Sample(_backward_sample, *map(Given, [(FREE, 5), (FREE, 5), (FREE, 1)]))])
def weight_norm_backward_p(
    cotangent: Array, v: Array, g: Array, *, axes: tuple[int, ...]
) -> list[Array]:
    """Both gradients come from one sum over each slice."""
    inverse, wide = _inverse_norm(v, axes), widen(cotangent)
    along = reductions.sum(wide * widen(v), axes, keepdims=True) * inverse
    across = wide - widen(v) * (along * inverse)
    return [astype(across * (widen(g) * inverse), v.dtype), astype(along, g.dtype)]


@composite(
    samples=[
        Sample(weight_norm, Given((FREE, 4, 3)), Given((FREE, 1, 1))),
        Sample(
            lambda v, g: weight_norm(v, g, 1), *(Given(x, dtypes.float16) for x in [(9, 4), (4,)])
        ),
    ],
    backward=weight_norm_backward_p,
    batch=rules.leading("axes"),
)
def weight_norm_p(v: Array, g: Array, *, axes: tuple[int, ...]) -> Array:
    return astype(widen(v) * (widen(g) * _inverse_norm(v, axes)), v.dtype)
