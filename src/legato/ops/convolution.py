"""Convolution, and the patches that it multiplies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least, require_equal
from legato.ir.dim import Shape
from legato.ir.errors import ArgumentError
from legato.ops import framing, linalg, precision, rules, views
from legato.ops.arguments import as_choice, as_int, as_ints, require_rank, require_shape
from legato.ops.array import Array, ArrayLike
from legato.ops.conversion import asarray, astype, promote
from legato.ops.core import composite
from legato.ops.definition import FREE, Given, Sample
from legato.ops.padding import pad

PerAxis: TypeAlias = int | Sequence[int]
Ints: TypeAlias = tuple[int, ...]
Padding: TypeAlias = tuple[tuple[int, int], ...]


def _patches(
    name: str, x: Array, kernel: Shape, stride: Ints, padding: Padding, dilation: Ints
) -> Array:
    """[N, C, *space] as [N, C, *kernel, *positions]."""
    x = pad(x, ((0, 0), (0, 0), *padding))
    for axis in reversed(range(len(kernel))):
        span, length = dilation[axis] * (kernel[axis] - 1) + 1, x.shape[2 + axis]
        message = f"{name}: the kernel spans {span} but the padded input has only {length}"
        require_at_least(length, span, message)
        x = framing.windows(x, 2 + axis, kernel[axis], stride[axis], dilation[axis])
    return views.permute_dims(x, (0, 1, *range(3, x.ndim, 2), *range(2, x.ndim, 2)))


def im2col(
    x: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Array:
    """The patches of [N, C, H, W] as rows: [N * Ho * Wo, C * kh * kw]. Padding is zeros."""
    image = asarray(x)
    require_rank("im2col", "the input", image.shape, 4)
    return im2col_p(
        image,
        kernel=as_ints("im2col", "kernel_size", kernel_size, 2, 1),
        stride=as_ints("im2col", "stride", stride, 2, 1),
        padding=tuple((p, p) for p in as_ints("im2col", "padding", padding, 2, 0)),
        dilation=as_ints("im2col", "dilation", dilation, 2, 1),
    )


@composite(
    samples=[
        Sample(lambda x: im2col(x, 3, padding=1), Given((FREE, 2, 5, 6))),
        Sample(
            lambda x: im2col(x, (2, 3), (2, 1), (0, 2), (1, 2)), Given((2, 3, FREE, 6), dtypes.int8)
        ),
    ]
)
def im2col_p(x: Array, *, kernel: Ints, stride: Ints, padding: Padding, dilation: Ints) -> Array:
    patches = views.permute_dims(
        _patches("im2col", x, kernel, stride, padding, dilation), (0, 4, 5, 1, 2, 3)
    )
    return patches.reshape(dim.product(patches.shape[:3]), dim.product(patches.shape[3:]))


def conv1d(
    input: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Array:
    """PyTorch's `conv1d`: `input` [N, C, T] or [C, T], and `weight` [out, C / groups, taps].

    `padding` may also be "valid" or "same".
    """
    x, taps, *shift = promote(input, weight) if bias is None else promote(input, weight, bias)
    require_rank("conv1d", "the input", x.shape, 2, 3)
    require_rank("conv1d", "the weight", taps.shape, 3)
    steps, gaps = (
        as_ints("conv1d", "stride", stride, 1, 1),
        as_ints("conv1d", "dilation", dilation, 1, 1),
    )
    if isinstance(padding, str):
        same = as_choice("conv1d", "padding", padding, ("valid", "same")) == "same"
        if same and steps != (1,):
            raise ArgumentError('conv1d: padding="same" needs a stride of 1')
        total = gaps[0] * (int(taps.shape[2]) - 1) * same
        widths: Padding = ((total // 2, total - total // 2),)
    else:
        widths = tuple((p, p) for p in as_ints("conv1d", "padding", padding, 1, 0))
    result = precision.multiply(
        conv_p,
        x if x.ndim == 3 else x[None],
        taps,
        shift[0] if shift else None,
        stride=steps,
        padding=widths,
        dilation=gaps,
        groups=as_int("conv1d", "groups", groups, 1),
    )
    return result if x.ndim == 3 else result[0]


@composite(
    samples=[
        Sample(
            lambda x, w, b: conv1d(x, w, b, stride=2, padding=1),
            *(Given(shape, dtypes.float16) for shape in ((2, 8, FREE), (16, 8, 3), (16,))),
        ),
        Sample(
            lambda x, w: conv1d(x, w, dilation=2, groups=2), Given((FREE, 4, 12)), Given((6, 2, 3))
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
    name = f"conv{len(stride)}d"
    batch, channels = x.shape[:2]
    outputs, inputs, *kernel = weight.shape
    message = f"{name}: the input has {channels} channels but the weight expects {inputs * groups}"
    require_equal(channels, inputs * groups, message)
    require_equal(
        outputs % groups, 0, f"{name}: {outputs} filters do not split into {groups} groups"
    )
    require_at_least(dim.product(kernel), 1, f"{name}: the kernel is empty")

    patches = _patches(name, x, tuple(kernel), stride, padding, dilation)
    positions = patches.shape[2 + len(kernel) :]
    depth = inputs * dim.product(kernel)
    columns = patches.reshape(batch, groups, depth, dim.product(positions))
    filters = weight.reshape(groups, outputs // groups, depth)
    result = linalg.product(filters, columns, dtypes.widened(x.dtype), tf32=tf32)
    result = result.reshape(batch, outputs, *positions)
    if bias is not None:
        require_shape(name, "the bias", bias.shape, (outputs,))
        result = result + bias.reshape(outputs, *[1] * len(kernel))
    return astype(result, x.dtype)
