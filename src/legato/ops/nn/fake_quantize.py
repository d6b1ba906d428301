"""Fake quantisation: rounding to an integer grid, with the gradients of LSQ+."""

from __future__ import annotations

import functools
import operator

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dtypes
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_axis, as_int, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, astype, beside, require_within, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.pointwise import arithmetic, logic


def fake_quantize(
    input: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike,
    quant_min: int,
    quant_max: int,
    *,
    axis: int | None = None,
) -> Array:
    """`(clip(round(input / scale) + zero_point, quant_min, quant_max) - zero_point) * scale`.

    It is `torch.fake_quantize_per_tensor_affine`, or with an `axis`, along which `scale` and
    `zero_point` have a value for each index, `torch.fake_quantize_per_channel_affine`. NaN stays.

    The gradient passes straight through the rounding, and not through the clip. That also gives
    one to `scale`, and to a floating `zero_point`, which is rounded and clipped before it is used.
    """
    name = "fake_quantize"
    x = as_real(name, input)
    low, high = as_int(name, "quant_min", quant_min), as_int(name, "quant_max", quant_max)
    if low > high:
        raise ArgumentError(f"{name}: quant_min, {low}, is above quant_max, {high}")
    if isinstance(scale, int | float) and scale <= 0:
        raise ArgumentError(f"{name}: scale must be above 0, not {scale}")
    step, zero = beside(scale, x.device, dtypes.widened(x.dtype)), beside(zero_point, x.device)
    if dtypes.kind(zero.dtype) not in ("int", "float"):
        raise DTypeError(f"{name}: zero_point must hold integers or floats, not {zero.dtype}")
    if dtypes.kind(zero.dtype) == "int":
        zero = require_within(zero, low, high, f"{name}: zero_point must be from {low} to {high}")
    along = None if axis is None else as_axis(name, axis, x.ndim)

    def spread(what: str, values: Array) -> Array:
        if along is None:
            require_shape(name, what, values.shape, (1,) * min(values.ndim, 1))
            return values.reshape(())
        require_shape(name, what, values.shape, (x.shape[along],))
        return values.reshape(x.shape[along], *[1] * (x.ndim - along - 1))

    grid = spread("scale", step), spread("zero_point", astype(zero, step.dtype))
    return fake_quantize_p(x, *grid, low=low, high=high)


def _levels(x: Array, scale: Array, zero_point: Array, low: int, high: int) -> tuple[Array, ...]:
    """`x` in steps of the grid, that rounded, and that clipped."""
    zero = arithmetic.clip(arithmetic.round(zero_point), low, high)
    # PyTorch multiplies by the reciprocal, which decides some ties.
    steps = widen(x) * (1 / scale)
    nearest = arithmetic.round(steps)
    return steps, nearest, arithmetic.clip(nearest + zero, low, high) - zero


def _jvp(at: rules.Tangents, x: Array, scale: Array, zero: Array, *, low: int, high: int) -> Array:
    steps, nearest, level = _levels(x, scale, zero, low, high)
    inside = level == nearest
    of_x, of_scale, of_zero = at.of
    terms = [] if of_x is None else [logic.where(inside, widen(of_x), 0)]
    if of_scale is not None:
        terms.append(of_scale * logic.where(inside, level - steps, level))
    if of_zero is not None:
        terms.append(of_zero * logic.where(inside, 0, -scale))
    return functools.reduce(operator.add, terms)


def _per_channel(x: Array, scale: Array, zero_point: Array) -> Array:
    return fake_quantize(astype(x, dtypes.float32), scale, zero_point, -8, 7, axis=1)


@composite(
    samples=[
        Sample(
            lambda x: fake_quantize(astype(x, dtypes.float16), 0.1, 3, 0, 15),
            Given((FREE, 5), dtypes.float16),
        ),
        Sample(_per_channel, Given((FREE, 3, 4)), Given((3,), low=0.1, high=0.4), Given((3,))),
    ],
    jvp=_jvp,
    batch=rules.pointwise,
)
def fake_quantize_p(x: Array, scale: Array, zero_point: Array, *, low: int, high: int) -> Array:
    return astype(_levels(x, scale, zero_point, low, high)[2] * scale, x.dtype)
