"""Normalisations. Half types are computed in float32 and rounded once."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ir.errors import ShapeError
from legato.ops import reductions
from legato.ops.arguments import as_shape, require_shape
from legato.ops.array import Array, ArrayLike, ShapeLike
from legato.ops.conversion import as_real, astype, together, widen
from legato.ops.core import composite
from legato.ops.definition import FREE, Given, Sample
from legato.ops.transcendental import rsqrt


def layer_norm(
    input: ArrayLike,
    normalized_shape: ShapeLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """`input` with mean 0 and variance 1 over its last axes, times `weight`, plus `bias`."""
    x, scale, shift = together(input, weight, bias)
    shape = as_shape("layer_norm", normalized_shape)
    if not 0 < len(shape) <= x.ndim:
        raise ShapeError(f"layer_norm: cannot normalise {list(shape)} of shape {list(x.shape)}")
    require_shape("layer_norm", "the input's last axes", x.shape[-len(shape) :], shape)
    for what, operand in (("the weight", scale), ("the bias", shift)):
        if operand is not None:
            require_shape("layer_norm", what, operand.shape, shape)
    return layer_norm_p(as_real("layer_norm", x), scale, shift, rank=len(shape), eps=float(eps))


@composite(
    samples=[
        Sample(
            lambda x, w, b: layer_norm(x, 384, w, b),
            *(Given(shape, dtypes.float16) for shape in ((FREE, 384), (384,), (384,))),
        ),
        Sample(lambda x: layer_norm(x, x.shape[1:]), Given((2, FREE, 5), low=100, high=110)),
    ]
)
def layer_norm_p(
    x: Array, weight: Array | None, bias: Array | None, *, rank: int, eps: float
) -> Array:
    axes = range(-rank, 0)
    centred = widen(x) - reductions.mean(widen(x), axes, keepdims=True)
    result = centred * rsqrt(reductions.mean(centred * centred, axes, keepdims=True) + eps)
    result = result if weight is None else result * weight
    return astype(result if bias is None else result + bias, x.dtype)
