"""im2col, a view of the patches that a kernel slides over, and col2im, which adds them back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_ints, as_shape, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike, ShapeLike
from legato.ops.core.conversion import asarray, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.shape import sliding_window, views
from legato.ops.shape.padding import pad
from legato.ops.shape.sliding_window import span_of

PerAxis: TypeAlias = int | Sequence[int]
Ints: TypeAlias = tuple[int, ...]
Padding: TypeAlias = tuple[tuple[int, int], ...]


def _positions(
    name: str, space: Shape, kernel: Shape, stride: Ints, padding: Padding, dilation: Ints
) -> Shape:
    """How many patches there are along each axis. There must be one."""
    counts = []
    for size, taps, step, widths, gap in zip(space, kernel, stride, padding, dilation, strict=True):
        span, length = span_of(taps, gap), size + sum(widths)
        message = f"{name}: the kernel spans {span} but the padded input has only {length}"
        require_at_least(length, span, message)
        counts.append(dim.floordiv(length - span, step) + 1)
    return tuple(counts)


def patches(
    name: str, x: Array, kernel: Shape, stride: Ints, padding: Padding, dilation: Ints
) -> Array:
    """[N, C, *space] as [N, C, *kernel, *positions]."""
    _positions(name, x.shape[2:], kernel, stride, padding, dilation)
    x = pad(x, ((0, 0), (0, 0), *padding))
    for axis in reversed(range(len(kernel))):
        x = sliding_window.windows(x, 2 + axis, kernel[axis], stride[axis], dilation[axis])
    return views.permute_dims(x, (0, 1, *range(3, x.ndim, 2), *range(2, x.ndim, 2)))


def add_patches(x: Array, space: Shape, stride: Ints, padding: Padding, dilation: Ints) -> Array:
    """The transpose of `patches`: [N, C, *kernel, *positions] as [N, C, *space]."""
    axes = zip(space, stride, padding, dilation, strict=True)
    for done, (size, step, (before, after), gap) in enumerate(axes):
        frames = views.moveaxis(x, (2 + len(space) - done, 2), (-2, -1))
        x = sliding_window.overlap_add(frames, step, before + size + after, gap)
        x = views.narrow(x, x.ndim - 1, before, size)
    return x


def _as_window(
    name: str, kernel_size: PerAxis, stride: PerAxis, padding: PerAxis, dilation: PerAxis
) -> dict[str, Any]:
    return {
        "kernel": as_ints(name, "kernel_size", kernel_size, 2, 1),
        "stride": as_ints(name, "stride", stride, 2, 1),
        "padding": tuple((p, p) for p in as_ints(name, "padding", padding, 2, 0)),
        "dilation": as_ints(name, "dilation", dilation, 2, 1),
    }


def im2col(
    x: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Array:
    """The patches of [N, C, H, W] as rows: [N * Ho * Wo, C * kh * kw]. Padding is zeros.

    It is PyTorch's `unfold`, transposed and flattened.
    """
    image = asarray(x)
    require_rank("im2col", "the input", image.shape, 4)
    return im2col_p(image, **_as_window("im2col", kernel_size, stride, padding, dilation))


def _transpose_im2col(cotangent: Array, x: Any, **window: Any) -> list[Array]:
    return [col2im_p(cotangent, shape=x.shape, **window)]


@composite(
    samples=[
        Sample(lambda x: im2col(x, 3, padding=1), Given((FREE, 2, 5, 6))),
        Sample(
            lambda x: im2col(x, (2, 3), (2, 1), (0, 2), (1, 2)), Given((2, 3, FREE, 6), dtypes.int8)
        ),
    ],
    jvp=rules.linear,
    transpose=_transpose_im2col,
)
def im2col_p(x: Array, *, kernel: Ints, stride: Ints, padding: Padding, dilation: Ints) -> Array:
    rows = views.permute_dims(
        patches("im2col", x, kernel, stride, padding, dilation), (0, 4, 5, 1, 2, 3)
    )
    return rows.reshape(dim.product(rows.shape[:3]), dim.product(rows.shape[3:]))


def col2im(
    cols: ArrayLike,
    input_shape: ShapeLike,
    kernel_size: PerAxis,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
) -> Array:
    """The transpose of `im2col`: each row added to its patch of zeros of shape [N, C, H, W]."""
    shape = as_shape("col2im", input_shape)
    require_rank("col2im", "the image", shape, 4)
    window = _as_window("col2im", kernel_size, stride, padding, dilation)
    return col2im_p(asarray(cols), shape=shape, **window)


@composite(
    samples=[
        Sample(
            lambda x: col2im(x.reshape(-1, 18), (x.shape[0], 2, 3, 4), 3, padding=1),
            Given((FREE, 12, 18), dtypes.float16),
        ),
        Sample(lambda x: col2im(x, (1, 1, 5, 6), (2, 3), (2, 1), (0, 1), (1, 2)), Given((8, 6))),
    ],
    size_params=("shape",),
    jvp=rules.linear,
    transpose=lambda cotangent, cols, *, shape, **window: [im2col_p(cotangent, **window)],
)
def col2im_p(
    cols: Array, *, shape: Shape, kernel: Ints, stride: Ints, padding: Padding, dilation: Ints
) -> Array:
    batch, channels = shape[:2]
    positions = _positions("col2im", shape[2:], kernel, stride, padding, dilation)
    wanted = batch * dim.product(positions), channels * dim.product(kernel)
    require_shape("col2im", "the columns", cols.shape, wanted)
    x = views.moveaxis(widen(cols).reshape(batch, *positions, channels, *kernel), (1, 2), (-2, -1))
    return astype(add_patches(x, shape[2:], stride, padding, dilation), cols.dtype)
