"""Normalisations. fp16 and bf16 are computed in float32 and rounded once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from legato._util.errors import ArgumentError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dim import Shape
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_int, as_shape, require_shape
from legato.ops.core.array import Array, ArrayLike, ShapeLike
from legato.ops.core.conversion import as_real, astype, together, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.dtype_info import finfo
from legato.ops.pointwise.transcendental import rsqrt
from legato.ops.reduce import reductions


def _operands(
    name: str, x: ArrayLike, shape: Callable[[Array], Shape], **others: ArrayLike | None
) -> list[Any]:
    """The input, and the other operands, which must have the shape that `shape` finds for it."""
    array, *rest = together(x, *others.values())
    wanted = shape(array)
    for what, operand in zip(others, rest, strict=True):
        if operand is not None:
            require_shape(name, f"the {what}", operand.shape, wanted)
    return [x if x is None else as_real(name, x) for x in (array, *rest)]


def _last_axes(name: str, shape: Shape) -> Callable[[Array], Shape]:
    def find(x: Array) -> Shape:
        if not 0 < len(shape) <= x.ndim:
            raise ShapeError(f"{name}: cannot normalise {list(shape)} of shape {list(x.shape)}")
        require_shape(name, "the input's last axes", x.shape[-len(shape) :], shape)
        return shape

    return find


def _channels(name: str) -> Callable[[Array], Shape]:
    def find(x: Array) -> Shape:
        if x.ndim < 2:
            raise ShapeError(
                f"{name}: the input must be [batch, channels, ...], not {list(x.shape)}"
            )
        return x.shape[1:2]

    return find


def _affine(x: Array, weight: Array | None, bias: Array | None, like: Array) -> Array:
    scaled = x if weight is None else x * weight
    return astype(scaled if bias is None else scaled + bias, like.dtype)


def _per_channel(x: Array, *vectors: Array | None) -> list[Any]:
    return [v if v is None else v.reshape(v.shape[0], *[1] * (x.ndim - 2)) for v in vectors]


def layer_norm(
    input: ArrayLike,
    normalized_shape: ShapeLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """`input` with mean 0 and variance 1 over its last axes, times `weight`, plus `bias`."""
    shape = as_shape("layer_norm", normalized_shape)
    operands = _operands(
        "layer_norm", input, _last_axes("layer_norm", shape), weight=weight, bias=bias
    )
    return layer_norm_p(*operands, rank=len(shape), eps=float(eps))


_LAYER = [Given(shape, dtypes.float16) for shape in ((FREE, 384), (384,), (384,))]


def _forward_sample(*operands: Array) -> list[Array]:
    return list(layer_norm_forward_p.many(*operands, rank=1, eps=1e-5))


@composite(
    samples=[Sample(_forward_sample, *_LAYER)],
    batch=rules.leading(shared=1),
)
def layer_norm_forward_p(
    x: Array, weight: Array | None, bias: Array | None, *, rank: int, eps: float
) -> list[Array]:
    """The result, the mean, and the reciprocal of the deviation."""
    axes = range(-rank, 0)
    mean = reductions.mean(widen(x), axes, keepdims=True)
    centred = widen(x) - mean
    scale = rsqrt(reductions.mean(centred * centred, axes, keepdims=True) + eps)
    return [_affine(centred * scale, weight, bias, x), mean, scale]


def _backward_sample(cotangent: Array, *operands: Array) -> Any:
    _, *residuals = _forward_sample(*operands)
    return layer_norm_backward_p.many(cotangent, *residuals, *operands, rank=1, eps=1e-5)


@composite(samples=[Sample(_backward_sample, _LAYER[0], *_LAYER)])
def layer_norm_backward_p(
    cotangent: Array,
    mean: Array,
    scale: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    rank: int,
    eps: float,
) -> list[Array]:
    """Both of a row's sums come from one pass, where the definition's transpose would take two."""
    axes, rows = range(-rank, 0), range(x.ndim - rank)
    normal, wide = (widen(x) - mean) * scale, widen(cotangent)
    inner = wide if weight is None else wide * weight
    shift, slope = (reductions.mean(y, axes, keepdims=True) for y in (inner, inner * normal))
    pairs = ((wide * normal, weight), (wide, bias))
    return [
        astype((inner - shift - normal * slope) * scale, x.dtype),
        *(astype(reductions.sum(y, rows), like.dtype) for y, like in pairs if like is not None),
    ]


@composite(
    samples=[
        Sample(lambda x, w, b: layer_norm(x, 384, w, b), *_LAYER),
        Sample(lambda x: layer_norm(x, x.shape[1:]), Given((2, FREE, 5), low=100, high=110)),
        Sample(lambda x, b: layer_norm(x, 5, bias=b), Given((2, FREE, 5)), Given((5,))),
    ],
    forward=layer_norm_forward_p,
    backward=layer_norm_backward_p,
    batch=rules.leading(shared=1),
)
def layer_norm_p(x: Array, weight: Array | None, bias: Array | None, **params: Any) -> Array:
    return layer_norm_forward_p(x, weight, bias, **params)


def rms_norm(
    input: ArrayLike,
    normalized_shape: ShapeLike,
    weight: ArrayLike | None = None,
    eps: float | None = None,
) -> Array:
    """`input` over the root of its mean square along its last axes, times `weight`.

    `eps` defaults to the machine epsilon of the dtype that it is computed in.
    """
    shape = as_shape("rms_norm", normalized_shape)
    x, scale = _operands("rms_norm", input, _last_axes("rms_norm", shape), weight=weight)
    eps = float(finfo(dtypes.widened(x.dtype)).eps if eps is None else eps)
    return rms_norm_p(x, scale, rank=len(shape), eps=eps)


@composite(
    samples=[
        Sample(lambda x, w: rms_norm(x, 384, w), *_LAYER[:2]),
        Sample(lambda x: rms_norm(x, x.shape), Given((2, FREE))),
    ],
    batch=rules.leading(shared=1),
)
def rms_norm_p(x: Array, weight: Array | None, *, rank: int, eps: float) -> Array:
    wide = widen(x)
    scale = rsqrt(reductions.mean(wide * wide, range(-rank, 0), keepdims=True) + eps)
    return _affine(wide * scale, weight, None, x)


def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    eps: float = 1e-5,
) -> Array:
    """[N, C, ...] normalised within each group of channels. `weight` and `bias` are [C]."""
    operands = _operands("group_norm", input, _channels("group_norm"), weight=weight, bias=bias)
    return group_norm_p(
        *operands, groups=as_int("group_norm", "num_groups", num_groups, 1), eps=float(eps)
    )


def _in_groups(x: Array, groups: int) -> Array:
    """[N, C, ...] as [N, groups, channels of a group, the rest]."""
    batch, channels, *space = x.shape
    message = f"group_norm: {channels} channels do not split into {groups} groups"
    require_equal(channels % groups, 0, message)
    return widen(x).reshape(batch, groups, channels // groups, dim.product(space))


def _of_groups(vector: Array | None, rows: Array) -> Array | None:
    return vector if vector is None else vector.reshape(*rows.shape[1:3], 1)


_GROUPS = [Given(shape) for shape in ((2, 6, FREE), (6,), (6,))]


def _group_forward_sample(*operands: Array) -> list[Array]:
    return list(group_norm_forward_p.many(*operands, groups=2, eps=1e-5))


@composite(
    samples=[Sample(_group_forward_sample, *_GROUPS)],
    fixed_sizes=lambda x, *rest, **params: x.shape[1:2],
    batch=rules.folded(shared=1),
)
def group_norm_forward_p(
    x: Array, weight: Array | None, bias: Array | None, *, groups: int, eps: float
) -> list[Array]:
    """The result, and each group's mean and the reciprocal of its deviation."""
    rows = _in_groups(x, groups)
    normal, *moments = layer_norm_forward_p.many(rows, None, None, rank=2, eps=eps)
    result = _affine(normal, _of_groups(weight, rows), _of_groups(bias, rows), x)
    return [result.reshape(x.shape), *moments]


def _group_backward_sample(cotangent: Array, *operands: Array) -> Any:
    _, *residuals = _group_forward_sample(*operands)
    return group_norm_backward_p.many(cotangent, *residuals, *operands, groups=2, eps=1e-5)


@composite(samples=[Sample(_group_backward_sample, _GROUPS[0], *_GROUPS)])
def group_norm_backward_p(
    cotangent: Array,
    mean: Array,
    scale: Array,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    groups: int,
    eps: float,
) -> list[Array]:
    """The sums of each group and of each parameter all come from two of each channel."""
    normal, wide = (_in_groups(x, groups) - mean) * scale, _in_groups(cotangent, groups)
    plain, weighted = (reductions.sum(y, 3, keepdims=True) for y in (wide, wide * normal))
    gain = 1 if weight is None else weight.reshape(*wide.shape[1:3], 1)
    count = wide.shape[2] * wide.shape[3]
    shift, slope = (reductions.sum(y * gain, 2, keepdims=True) / count for y in (plain, weighted))
    pairs = ((y, like) for y, like in ((weighted, weight), (plain, bias)) if like is not None)
    return [
        astype((wide * gain - shift - normal * slope) * scale, x.dtype).reshape(x.shape),
        *(astype(reductions.sum(y, 0), like.dtype).reshape(like.shape) for y, like in pairs),
    ]


@composite(
    samples=[Sample(lambda x, w, b: group_norm(x, 2, w, b), *_GROUPS)],
    forward=group_norm_forward_p,
    backward=group_norm_backward_p,
    fixed_sizes=lambda x, *rest, **params: x.shape[1:2],
    batch=rules.folded(shared=1),
)
def group_norm_p(x: Array, weight: Array | None, bias: Array | None, **params: Any) -> Array:
    return group_norm_forward_p(x, weight, bias, **params)


def instance_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None = None,
    running_var: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Array:
    """[N, C, ...] normalised within each channel of each row. The other arrays are [C].

    Without `use_input_stats` it is `batch_norm` by the running statistics. Arrays do not change, so
    those are never updated: they are refused with `use_input_stats`, and `momentum` has no effect.
    """
    if any((x is None) != bool(use_input_stats) for x in (running_mean, running_var)):
        raise ArgumentError(
            "instance_norm: give running_mean and running_var if and only if use_input_stats is "
            "False, as they cannot be updated in place"
        )
    others = {"mean": running_mean, "variance": running_var, "weight": weight, "bias": bias}
    x, *rest = _operands("instance_norm", input, _channels("instance_norm"), **others)
    if x.ndim < 3:
        raise ShapeError(f"instance_norm: {list(x.shape)} has no axis after the channels")
    if not use_input_stats:
        return batch_norm_p(x, *rest, eps=float(eps))
    if isinstance(channels := x.shape[1], int):
        return group_norm_p(x, *rest[2:], groups=max(channels, 1), eps=float(eps))
    normal = layer_norm_p(widen(x), None, None, rank=x.ndim - 2, eps=float(eps))
    scale, shift = _per_channel(x, *rest[2:])
    return _affine(normal, scale, shift, x)


def batch_norm(
    x: ArrayLike,
    mean: ArrayLike,
    var: ArrayLike,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
) -> Array:
    """[N, C, ...] normalised by the given statistics. They, `weight` and `bias` are [C].

    To train, pass the mean and variance of the batch itself: gradients flow through them.
    """
    others = {"mean": mean, "variance": var, "weight": weight, "bias": bias}
    return batch_norm_p(
        *_operands("batch_norm", x, _channels("batch_norm"), **others), eps=float(eps)
    )


@composite(
    samples=[Sample(batch_norm, Given((FREE, 3, 4)), *(Given((3,), low=0.5) for _ in range(4)))],
    batch=rules.folded(shared=1),
)
def batch_norm_p(
    x: Array, mean: Array, variance: Array, weight: Array | None, bias: Array | None, *, eps: float
) -> Array:
    mean, variance, weight, bias = _per_channel(x, mean, variance, weight, bias)
    return _affine((widen(x) - mean) * rsqrt(widen(variance) + eps), weight, bias, x)
