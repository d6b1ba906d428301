"""Losses. fp16 and bf16 are computed in float32, and a loss has the dtype of its input."""

from __future__ import annotations

import functools
import operator

from legato._util.errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError
from legato.ir import dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Size
from legato.ir.dtypes import HostArray
from legato.loops import expr as ex
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import as_choice, as_int, as_size, broadcast_shapes, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import (
    as_real,
    asarray,
    astype,
    beside,
    device_of,
    together,
    widen,
    within_loop,
)
from legato.ops.core.definition import FREE, Given, Operand, Primitive, Sample, Site
from legato.ops.nn.activations import logsigmoid
from legato.ops.nn.softmax import log_softmax
from legato.ops.pointwise.arithmetic import maximum, square
from legato.ops.pointwise.logic import isinf, where
from legato.ops.pointwise.transcendental import exp, log, log1p
from legato.ops.reduce import reductions
from legato.ops.shape.creation import arange
from legato.ops.shape.views import expand_dims

REDUCTIONS = ("none", "mean", "sum")
# PyTorch's limits, which keep binary_cross_entropy and its gradient finite at 0 and 1.
_LOG_FLOOR = -100.0
_VARIANCE_FLOOR = 1e-12


def _host_class(x: HostArray, *, count: int, name: str) -> HostArray:
    bad = x[(x < 0) | (x >= count)]
    if bad.size:
        raise OutOfRangeError(f"{name}: class {bad[0]} is out of range for {count} classes")
    return x


def _class_loop(at: Site, x: Operand, *, count: Size, name: str) -> ex.Expr:
    message = f"{name}: a class index is out of range"
    return within_loop(at, x, low=0, high=ex.index_value(count - 1), message=message)


#: Its int64 operand, each element of which must be from 0 to `count - 1`, which may be dynamic.
class_index_p = Primitive(
    name="class_index",
    infer=lambda x, **params: x,
    reference=_host_class,
    role="map",
    loop=_class_loop,
    size_params=("count",),
    jvp=rules.flat,
    batch=rules.pointwise,
    samples=[Sample(lambda i: one_hot(i, 5), Given((FREE, 2), dtypes.int32, 0, 4))],
)


def _as_classes(name: str, labels: Array) -> Array:
    if dtypes.kind(labels.dtype) != "int":
        raise DTypeError(f"{name}: class indices must be integers, not {labels.dtype}")
    return asarray(labels, dtypes.int64)


def one_hot(tensor: ArrayLike, num_classes: Size) -> Array:
    """int64 with a new last axis of `num_classes`: 1 at each index in `tensor`, and 0 elsewhere."""
    count = as_size("one_hot", "num_classes", num_classes)
    require_at_least(
        count, 1, f"one_hot: num_classes must be at least 1, not {count}", ArgumentError
    )
    labels = _as_classes("one_hot", asarray(tensor))
    labels = apply(class_index_p, labels, count=count, name="one_hot")
    return astype(labels[..., None] == arange(count, device=labels.device), dtypes.int64)


def _input(name: str, input: ArrayLike, *others: ArrayLike | None) -> Array:
    return as_real(name, asarray(input, None, device_of([input, *others])))


def _beside(x: Array, operand: ArrayLike) -> Array:
    """`operand` in the dtype that the loss of `x` is computed in."""
    return beside(operand, x.device, dtypes.widened(x.dtype))


def _matching(name: str, what: str, x: Array, operand: ArrayLike) -> Array:
    array = _beside(x, operand)
    require_shape(name, what, array.shape, x.shape)
    return array


def _scaled(name: str, what: str, x: Array, factor: ArrayLike | None) -> Array:
    """`x` times a `factor` that may broadcast to it, but not enlarge it."""
    if factor is None:
        return x
    array = _beside(x, factor)
    stretched = broadcast_shapes(f"{name}: {what}", array.shape, x.shape)
    require_shape(name, f"{what}, once broadcast,", stretched, x.shape)
    return x * array


def reduced(
    name: str, losses: Array, reduction: str, x: Array, shares: Array | None = None
) -> Array:
    """The loss of the input `x`. With `shares`, a mean is over their sum."""
    if as_choice(name, "reduction", reduction, REDUCTIONS) == "sum":
        losses = reductions.sum(losses)
    elif reduction == "mean":
        losses = losses.mean() if shares is None else losses.sum() / shares.sum()
    return asarray(losses, x.dtype)


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """The cross entropy of the logits `input`, which are [C] or [N, C, ...], against `target`.

    That holds class indices, without the axis C, or probabilities in the shape of `input`. An index
    that is neither a class nor `ignore_index` is an `IndexError`. `weight` has one for each class.

    Unlike in PyTorch, a class with probability 0 and a logit of minus infinity adds 0.
    """
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(
            f"cross_entropy: label_smoothing must be from 0 to 1, not {label_smoothing}"
        )
    return _class_loss(
        "cross_entropy", input, target, weight, ignore_index, reduction, float(label_smoothing)
    )


def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Array:
    """`cross_entropy` for an `input` of log-probabilities and a `target` of class indices."""
    return _class_loss("nll_loss", input, target, weight, ignore_index, reduction, 0.0)


def _class_loss(
    name: str,
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Array:
    as_choice(name, "reduction", reduction, REDUCTIONS)
    ignored = as_int(name, "ignore_index", ignore_index)
    x, labels = together(_input(name, input, target, weight), target)
    if not x.ndim:
        raise ShapeError(f"{name}: the input needs an axis of classes, but is a scalar")
    axis = min(1, x.ndim - 1)
    weights = None if weight is None else _beside(x, weight)
    if weights is not None:
        require_shape(name, "the weight", weights.shape, (x.shape[axis],))
    if name == "cross_entropy" and dtypes.kind(labels.dtype) == "float":
        if ignored >= 0:
            raise ArgumentError(f"{name}: ignore_index needs a target of class indices")
        wanted = _matching(name, "a target of probabilities", x, target)
        return soft_cross_entropy_p(
            x, wanted, weights, axis=axis, reduction=reduction, smoothing=smoothing
        )
    labels = _as_classes(name, labels)
    rows = x.shape[:axis] + x.shape[axis + 1 :]
    require_shape(name, "a target of class indices", labels.shape, rows)
    options = {"axis": axis, "ignored": ignored, "reduction": reduction, "smoothing": smoothing}
    return class_loss_p(x, labels, weights, name=name, **options)


def _along(vector: Array, axis: int, x: Array) -> Array:
    """`vector`, shaped to broadcast along `axis` of `x`."""
    return vector.reshape(vector.shape + (1,) * (x.ndim - 1 - axis))


@composite(
    samples=[
        Sample(cross_entropy, Given((FREE, 9), dtypes.float16), Given((FREE,), dtypes.int8, 0, 8)),
        Sample(
            lambda x, i, w: cross_entropy(x, i, w, ignore_index=1, label_smoothing=0.1),
            Given((2, 5, FREE)),
            Given((2, FREE), dtypes.int64, 0, 4),
            Given((5,), low=0.5),
        ),
        Sample(
            lambda x, i: nll_loss(x, i, reduction="none"),
            Given((3, FREE)),
            Given((3,), dtypes.int64, 0, 6),
        ),
    ]
)
def class_loss_p(
    x: Array,
    target: Array,
    weight: Array | None,
    *,
    name: str,
    axis: int,
    ignored: int,
    reduction: str,
    smoothing: float,
) -> Array:
    logs = log_softmax(widen(x), axis) if name == "cross_entropy" else widen(x)
    count, counted = x.shape[axis], target != ignored
    labels = apply(class_index_p, where(counted, target, 0), count=count, name=name)
    # Selecting, unlike a gather, has a dense gradient; and unlike multiplying, it lets -inf be.
    chosen = expand_dims(labels, axis=axis) == _along(arange(count), axis, x)
    losses = -reductions.sum(where(chosen, logs, 0), axis)
    shares = astype(counted, logs.dtype)
    if weight is not None:
        shares = where(counted, weight[labels], 0)
        losses, logs = losses * shares, logs * _along(weight, axis, x)
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * reductions.mean(logs, axis)
    return reduced(name, where(counted, losses, 0), reduction, x, shares)


@composite(
    samples=[
        Sample(cross_entropy, Given((FREE, 9)), Given((FREE, 9), low=0, high=1)),
        Sample(
            lambda x, p, w: cross_entropy(x, p, w, reduction="none", label_smoothing=0.2),
            Given((2, FREE, 3), dtypes.float16),
            Given((2, FREE, 3), dtypes.float16, 0, 1),
            Given((FREE,), low=0.5),
        ),
    ]
)
def soft_cross_entropy_p(
    x: Array, target: Array, weight: Array | None, *, axis: int, reduction: str, smoothing: float
) -> Array:
    logs = log_softmax(widen(x), axis)
    if smoothing:
        target = (1 - smoothing) * target + smoothing / asarray(x.shape[axis], logs.dtype)
    if weight is not None:
        target = target * _along(weight, axis, x)
    # A class that is masked out and has no probability adds nothing.
    terms = target * where((target == 0) & isinf(logs), 0, logs)
    return reduced("cross_entropy", -reductions.sum(terms, axis), reduction, x)


def _difference(
    name: str, input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None
) -> tuple[Array, Array, Array | None]:
    """The input, its difference from the target, and the weight."""
    x = _input(name, input, target, weight)
    weights = None if weight is None else _matching(name, "the weight", x, weight)
    return x, widen(x) - _matching(name, "the target", x, target), weights


def mse_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Array:
    """The squared error. With a `weight` for each element, a mean is over their sum."""
    x, error, weights = _difference("mse_loss", input, target, weight)
    losses = _scaled("mse_loss", "the weight", square(error), weights)
    return reduced("mse_loss", losses, reduction, x, weights)


def l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Array:
    """The absolute error. With a `weight` for each element, a mean is over their sum."""
    x, error, weights = _difference("l1_loss", input, target, weight)
    losses = _scaled("l1_loss", "the weight", abs(error), weights)
    return reduced("l1_loss", losses, reduction, x, weights)


def _huber(error: Array, delta: float) -> Array:
    near = abs(error) < delta
    return where(near, 0.5 * square(where(near, error, 0)), delta * (abs(error) - 0.5 * delta))


def smooth_l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", beta: float = 1.0
) -> Array:
    """The absolute error less `beta / 2`, and a parabola where the error is below `beta`."""
    if not beta >= 0:
        raise ArgumentError(f"smooth_l1_loss: beta must not be negative, but is {beta}")
    x, error, _ = _difference("smooth_l1_loss", input, target)
    losses = _huber(error, float(beta)) / float(beta) if beta else abs(error)
    return reduced("smooth_l1_loss", losses, reduction, x)


def huber_loss(
    input: ArrayLike,
    target: ArrayLike,
    *,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: ArrayLike | None = None,
) -> Array:
    """Half the squared error up to `delta`, and a straight line beyond, times `weight`."""
    if not delta > 0:
        raise ArgumentError(f"huber_loss: delta must be positive, not {delta}")
    x, error, weights = _difference("huber_loss", input, target, weight)
    losses = _scaled("huber_loss", "the weight", _huber(error, float(delta)), weights)
    return reduced("huber_loss", losses, reduction, x)


def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Array:
    """The cross entropy of the probabilities `input` against `target`, times `weight`.

    Logarithms stop at -100, so the loss is finite at 0 and 1. Outside them it is NaN.
    """
    name = "binary_cross_entropy"
    x = _input(name, input, target, weight)
    losses = binary_cross_entropy_p(widen(x), _matching(name, "the target", x, target))
    return reduced(name, _scaled(name, "the weight", losses, weight), reduction, x)


def _floored_logs(x: Array) -> tuple[Array, Array]:
    """The logarithms of `x` and of `1 - x`."""
    # `maximum` alone would leave an infinite slope to be multiplied by 0.
    yes = where(x == 0, _LOG_FLOOR, log(where(x == 0, 1, x)))
    no = where(x == 1, _LOG_FLOOR, log1p(-where(x == 1, 0, x)))
    return maximum(yes, _LOG_FLOOR), no


def _binary_jvp(at: rules.Tangents, x: Array, target: Array) -> Array:
    # The floor is flat, so the definition's own slope would leave a sure, wrong answer as it is.
    yes, no = _floored_logs(x)
    slopes = (x - target) / maximum(x * (1 - x), _VARIANCE_FLOOR), no - yes
    terms = (t * slope for t, slope in zip(at.of, slopes, strict=True) if t is not None)
    return functools.reduce(operator.add, terms)


@composite(
    samples=[Sample(binary_cross_entropy, *[Given((FREE, 4), low=0.05, high=0.95)] * 2)],
    jvp=_binary_jvp,
    batch=rules.pointwise,
)
def binary_cross_entropy_p(x: Array, target: Array) -> Array:
    yes, no = _floored_logs(x)
    return (target - 1) * no - target * yes


def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> Array:
    """`binary_cross_entropy` of `sigmoid(input)`, computed without overflow or a floor.

    `pos_weight` scales the part that comes from positive targets. Both weights broadcast.
    """
    name = "binary_cross_entropy_with_logits"
    x = _input(name, input, target, weight, pos_weight)
    logits, wanted = widen(x), _matching(name, "the target", x, target)
    positive = _scaled(name, "pos_weight", wanted * logsigmoid(logits), pos_weight)
    losses = (wanted - 1) * logsigmoid(-logits) - positive
    return reduced(name, _scaled(name, "the weight", losses, weight), reduction, x)


def kl_div(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", log_target: bool = False
) -> Array:
    """`target * (log(target) - input)`, for an `input` of log-probabilities.

    "batchmean" divides the sum by the length of axis 0, which gives the Kullback-Leibler
    divergence; "mean" is over every element. With `log_target`, `target` holds logarithms too.

    Unlike in PyTorch, a class with probability 0 and an `input` of minus infinity adds 0.
    """
    as_choice("kl_div", "reduction", reduction, (*REDUCTIONS, "batchmean"))
    x = _input("kl_div", input, target)
    wanted = _matching("kl_div", "the target", x, target)
    mass = exp(wanted) if log_target else wanted
    logs = wanted if log_target else log(where(mass == 0, 1, mass))
    losses = mass * where(mass == 0, 0, logs - widen(x))
    if reduction == "batchmean":
        return asarray(losses.sum() / (x.shape[0] if x.ndim else 1), x.dtype)
    return reduced("kl_div", losses, reduction, x)
