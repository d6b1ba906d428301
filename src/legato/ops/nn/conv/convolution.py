"""Convolutions and their transposes, with PyTorch's layouts and arguments."""

from __future__ import annotations

from typing import Any

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least, require_equal
from legato.ir.dim import Size
from legato.ops.core import autocast, rules
from legato.ops.core.apply import Composite, composite
from legato.ops.core.arguments import as_choice, as_int, as_ints, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import astype, promote
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.nn.conv.conv_nhwc import (
    channels_first,
    channels_last,
    conv_dgrad_p,
    conv_fprop_p,
    swap_channels,
)
from legato.ops.nn.conv.im2col import Ints, Padding, PerAxis
from legato.ops.shape.sliding_window import span_of


def _operands(
    name: str, rank: int, input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None
) -> tuple[Array, Array, Array | None]:
    x, taps, *shift = promote(input, weight) if bias is None else promote(input, weight, bias)
    if dtypes.kind(x.dtype) == "bool":
        raise DTypeError(f"{name} takes numbers, not booleans")
    require_rank(name, "the input", x.shape, rank + 1, rank + 2)
    require_rank(name, "the weight", taps.shape, rank + 2)
    return x, taps, shift[0] if shift else None


def _run(op: Composite, x: Array, weight: Array, bias: Array | None, **params: Any) -> Array:
    """`op` on an input with or without a batch axis."""
    if x.ndim == weight.ndim:
        return autocast.multiply(op, x, weight, bias, kind="conv", **params)
    return autocast.multiply(op, x[None], weight, bias, kind="conv", **params)[0]


def _check(name: str, x: Array, weight: Array, expected: Size, groups: int) -> None:
    channels, filters = x.shape[1], weight.shape[0]
    message = f"{name}: the input has {channels} channels but the weight expects {expected}"
    require_equal(channels, expected, message)
    require_equal(
        filters % groups, 0, f"{name}: {filters} filters do not split into {groups} groups"
    )
    require_at_least(dim.product(weight.shape[2:]), 1, f"{name}: the kernel is empty")


def _finish(name: str, accumulators: Array, bias: Array | None, dtype: dtypes.DType) -> Array:
    """Channels-last accumulators as the result, which is rounded once."""
    result = channels_first(accumulators)
    if bias is not None:
        require_shape(name, "the bias", bias.shape, result.shape[1:2])
        result = result + bias.reshape(result.shape[1], *[1] * (result.ndim - 2))
    return astype(result, dtype)


def conv1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """PyTorch's `conv1d`: `input` [N, C, T], and `weight` [out, C / groups, taps].

    N may be left out, and `padding` may also be "valid" or, with a stride of 1, "same".
    `conv2d` says which kernels run.
    """
    return _conv(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """PyTorch's `conv2d`: `input` [N, C, H, W], and `weight` [out, C / groups, kh, kw].

    N may be left out, and `padding` may also be "valid" or, with a stride of 1, "same".

    N and the spatial sizes may be dynamic. fp16 and bf16 are rounded once, after the bias.

    From sm_80, fp16, bf16 and float32 convolutions of any rank, and both their gradients, are
    implicit GEMMs. Other dtypes, sm_75 and the CPU store the im2col buffer. float32 is rounded to
    TF32 only under `matmul_precision("tf32")`, and never for the weight's gradient. Groups of fewer
    than 8 output channels, as in a depthwise convolution, have a direct kernel on every GPU, with
    up to two spatial axes. So have short filters over up to 3 input channels.
    """
    return _conv(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """PyTorch's `conv3d`: `input` [N, C, D, H, W], and `weight` [out, C / groups, kd, kh, kw].

    N may be left out, and `padding` may also be "valid" or, with a stride of 1, "same".
    `conv2d` says which kernels run.
    """
    return _conv(3, input, weight, bias, stride, padding, dilation, groups)


def _conv(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
) -> Array:
    name = f"conv{rank}d"
    x, taps, shift = _operands(name, rank, input, weight, bias)
    steps = as_ints(name, "stride", stride, rank, 1)
    gaps = as_ints(name, "dilation", dilation, rank, 1)
    if not isinstance(padding, str):
        widths = tuple((p, p) for p in as_ints(name, "padding", padding, rank, 0))
    elif as_choice(name, "padding", padding, ("valid", "same")) == "valid":
        widths = ((0, 0),) * rank
    elif max(steps) > 1:
        raise ArgumentError(f'{name}: padding="same" needs a stride of 1')
    else:
        spans = map(int, map(span_of, taps.shape[2:], gaps))
        widths = tuple(((span - 1) // 2, span // 2) for span in spans)
    groups = as_int(name, "groups", groups, 1)
    return _run(conv_p, x, taps, shift, stride=steps, padding=widths, dilation=gaps, groups=groups)


@composite(
    samples=[
        Sample(
            lambda x, w, b: conv1d(x, w, b, stride=2, padding=1),
            *(Given(shape, dtypes.float16) for shape in ((2, 8, FREE), (16, 8, 3), (16,))),
        ),
        Sample(
            lambda x, w: conv2d(x, w, dilation=(1, 2), groups=2),
            Given((FREE, 4, 3, 6)),
            Given((6, 2, 2, 3)),
        ),
        Sample(
            lambda x, w: conv1d(x, w, padding="same", groups=5), Given((5, FREE)), Given((5, 1, 4))
        ),
    ],
    fixed_sizes=lambda x, weight, *bias, **params: (x.shape[1], *weight.shape),
    batch=rules.folded(shared=1),
)
def conv_p(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    tf32: bool,
) -> Array:
    """The bias of an fp16 or bf16 input may be float32."""
    name = f"conv{len(stride)}d"
    _check(name, x, weight, weight.shape[1] * groups, groups)
    accumulators = conv_fprop_p(
        channels_last(x),
        channels_last(weight),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        tf32=tf32,
    )
    return _finish(name, accumulators, bias, x.dtype)


def conv_transpose1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Array:
    """PyTorch's `conv_transpose1d`: the transpose of `conv1d` with the same weight.

    `input` is [N, C, T], where N may be left out, and `weight` [C, out / groups, taps].
    Each phase of the stride is an ordinary convolution, so no work goes on inserted zeros.
    """
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Array:
    """PyTorch's `conv_transpose2d`: the transpose of `conv2d` with the same weight.

    `input` is [N, C, H, W], where N may be left out, and `weight` [C, out / groups, kh, kw].
    """
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Array:
    """PyTorch's `conv_transpose3d`: the transpose of `conv3d` with the same weight.

    `input` is [N, C, D, H, W], where N may be left out, and `weight` [C, out / groups, kd, kh, kw].
    """
    return _transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


def _transposed(
    rank: int,
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    stride: PerAxis,
    padding: PerAxis,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> Array:
    name = f"conv_transpose{rank}d"
    operands = _operands(name, rank, input, weight, bias)
    steps = as_ints(name, "stride", stride, rank, 1)
    gaps = as_ints(name, "dilation", dilation, rank, 1)
    crops = as_ints(name, "padding", padding, rank, 0)
    extras = as_ints(name, "output_padding", output_padding, rank, 0)
    if any(extra >= max(step, gap) for extra, step, gap in zip(extras, steps, gaps, strict=True)):
        raise ArgumentError(
            f"{name}: output_padding must be less than the stride or the dilation, "
            f"not {output_padding!r}"
        )
    return _run(
        conv_transpose_p,
        *operands,
        stride=steps,
        padding=tuple((crop, crop - extra) for crop, extra in zip(crops, extras, strict=True)),
        dilation=gaps,
        groups=as_int(name, "groups", groups, 1),
    )


@composite(
    samples=[
        Sample(
            lambda x, w, b: conv_transpose1d(x, w, b, stride=2, padding=1, output_padding=1),
            *(Given(shape, dtypes.float16) for shape in ((2, 8, FREE), (8, 4, 3), (4,))),
        ),
        Sample(
            lambda x, w: conv_transpose2d(x, w, stride=(1, 3), groups=2, dilation=(2, 1)),
            Given((FREE, 4, 3, 2)),
            Given((4, 1, 2, 2)),
        ),
    ],
    fixed_sizes=lambda x, weight, *bias, groups, **params: (
        *weight.shape,
        weight.shape[1] * groups,
    ),
    batch=rules.folded(shared=1),
)
def conv_transpose_p(
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    tf32: bool,
) -> Array:
    """`padding` is cut from each end of the result. A negative amount at the far end extends it."""
    name = f"conv_transpose{len(stride)}d"
    _check(name, x, weight, weight.shape[0], groups)
    space = []
    spans = map(span_of, weight.shape[2:], dilation)
    for count, span, step, widths in zip(x.shape[2:], spans, stride, padding, strict=True):
        size = (count - 1) * step + span - sum(widths)
        require_at_least(count, 1, f"{name}: the input has a length of 0")
        require_at_least(size, 1, f"{name}: the padding leaves a result of length {size}")
        space.append(size)
    accumulators = conv_dgrad_p(
        channels_last(x),
        swap_channels(channels_last(weight), groups),
        space=tuple(space),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        tf32=tf32,
    )
    return _finish(name, accumulators, bias, x.dtype)
