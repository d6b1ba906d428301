"""Convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import legato as lg
from legato import Array, extend, nn
from legato.onnx import limits
from legato.onnx.importer.graphs import Node
from legato.onnx.importer.registry import Ints, Sizes, op
from legato.onnx.importer.values import is_float, widened
from legato.onnx.ops.gathering import along
from legato.onnx.ops.shapes import narrow, pad
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import Size

_RANKS = "1 to 3 spatial axes"


def _function(pattern: str, x: Array) -> Any:
    if not 3 <= x.ndim <= 5:
        raise lg.ShapeError(f"the input must have {_RANKS}, but has the shape {list(x.shape)}")
    return getattr(nn, pattern.format(x.ndim - 2))


@dataclass(frozen=True)
class Windows:
    """Where the windows of a convolution or a pool lie, along each spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    pads: Sequence[tuple[Size, Size]]

    @staticmethod
    def over(
        space: Sequence[Size],
        kernel_shape: Sequence[int],
        strides: Ints | None = None,
        dilations: Ints | None = None,
        pads: Ints | None = None,
        auto_pad: str = "NOTSET",
        *,
        is_conv: bool = False,
    ) -> Windows:
        rank = len(space)
        pads = pads if pads and auto_pad != "VALID" else [0] * 2 * rank
        if min(pads, default=0) < 0:
            raise lg.ShapeError(f"the pads {pads} must not be negative")
        given = list(zip(pads[:rank], pads[rank:], strict=True))
        windows = Windows(kernel_shape, strides or [1] * rank, dilations or [1] * rank, given)
        limits.TABLE.check(math.prod(n for n in windows.spans if isinstance(n, int)))
        limits.check_shape([size + sum(pair) for size, pair in zip(space, given, strict=True)])
        if not auto_pad.startswith("SAME"):
            return windows
        pads_by_axis = []
        for size, step, span in zip(space, windows.strides, windows.spans, strict=True):
            total = ((size + step - 1) // step - 1) * step + span - size
            before, after = _halves(extend.max_size(total, 0), auto_pad)
            if step > span + 1:
                # ONNX Runtime shares what the windows leave over between both ends too, and rounds
                # that differently for a convolution.
                before -= extend.max_size(-total - (auto_pad == "SAME_LOWER") - is_conv, 0) // 2
            pads_by_axis.append((before, after))
        return Windows(kernel_shape, windows.strides, windows.dilations, pads_by_axis)

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * gap + 1 for k, gap in zip(self.kernel, self.dilations, strict=True)]

    @property
    def even_pads(self) -> list[int] | None:
        """The padding of each axis, if that is fixed and the same at both ends."""
        found = [a for a, b in self.pads if isinstance(a, int) and sizes.same(a, b)]
        return found if len(found) == len(self.pads) else None

    def overhangs(self, space: Sequence[Size], ceil_mode: int) -> list[tuple[Size, Size]]:
        """How far the last window reaches beyond the padding. It must start before that."""
        found: list[tuple[Size, Size]] = []
        for size, (a, b), step, span in zip(
            space, self.pads, self.strides, self.spans, strict=True
        ):
            count = extend.min_size(
                (size + a + b - span + step - 1) // step, (size + a - 1) // step
            )
            found.append(
                (0, extend.max_size(count * step + span - size - a - b, 0) if ceil_mode else 0)
            )
        return found


def _halves(total: Size, auto_pad: str) -> tuple[Size, Size]:
    less, more = total // 2, total - total // 2
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)


def padded(x: Array, pads: Sequence[tuple[Size, Size]], fill: float = 0) -> Array:
    """A negative pad at the start of an axis cuts it."""
    widths: list[tuple[Size, Size]] = [(0, 0), (0, 0)]
    for axis, (before, after) in enumerate(pads, 2):
        cut = 0 if sizes.provably(before, 0) else extend.max_size(-before, 0)
        x = narrow(x, axis, cut, x.shape[axis] - cut)
        widths.append((before + cut, after))
    return lg.pad(x, widths, constant_values=fill)


@op("Conv", precision="weighted", limits=_RANKS)
def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    **where: Any,
) -> Array:
    windows = Windows.over(x.shape[2:], weight.shape[2:], is_conv=True, **where)
    even = windows.even_pads
    return _function("conv{}d", x)(  # type: ignore[no-any-return]
        x if even else padded(x, windows.pads),
        weight,
        bias,
        windows.strides,
        even or 0,
        windows.dilations,
        group,
    )


@op("ConvTranspose", precision="weighted", limits=_RANKS)
def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    auto_pad: str = "NOTSET",
    **where: Any,
) -> Array:
    space, function = x.shape[2:], _function("conv_transpose{}d", x)
    windows = Windows.over(space, weight.shape[2:], **where)
    steps, extras, cuts = windows.strides, output_padding or [0] * len(space), windows.pads
    if output_shape or auto_pad.startswith("SAME"):
        stretched = [size * step for size, step in zip(space, steps, strict=True)]
        wanted = output_shape[-len(space) :] if output_shape else stretched
        parts = zip(stretched, steps, windows.spans, extras, wanted, strict=True)
        totals = [full - step + span + extra - size for full, step, span, extra, size in parts]
        totals = totals if output_shape else [extend.max_size(n, 0) for n in totals]
        cuts = [(0, n) if sizes.is_negative(n) else _halves(n, auto_pad) for n in totals]
    elif (even := windows.even_pads) and all(map(int.__lt__, extras, steps)):
        return function(x, weight, bias, steps, even, extras, group, windows.dilations)  # type: ignore[no-any-return]
    whole = function(x, weight, None, steps, 0, 0, group, windows.dilations)
    ends = [extra - after for extra, (_, after) in zip(extras, cuts, strict=True)]
    y = pad(whole, [0, 0, *(-before for before, _ in cuts), 0, 0, *ends])
    return y if bias is None else y + bias.reshape(-1, *[1] * len(space))


@op("MaxPool", limits=_RANKS)
def max_pool(
    x: Array, *, ceil_mode: int = 0, storage_order: int = 0, node: Node, **where: Any
) -> tuple[Array, ...]:
    space, real = x.shape[2:], x if is_float(x.dtype) else x.astype(lg.float32)
    windows, function = Windows.over(space, **where), _function("max_pool{}d", x)
    options = {"stride": windows.strides, "dilation": windows.dilations}
    even, with_places = windows.even_pads, any(node.outputs[1:])
    if (
        even
        and not with_places
        and all(2 * n <= k for n, k in zip(even, windows.kernel, strict=True))
    ):
        y = function(real, windows.kernel, padding=even, ceil_mode=bool(ceil_mode), **options)
        return (y.astype(x.dtype),)
    wide = padded(
        padded(real, windows.pads, -math.inf), windows.overhangs(space, ceil_mode), -math.inf
    )
    if not with_places:
        return (function(wide, windows.kernel, **options).astype(x.dtype),)
    y, places = function(wide, windows.kernel, return_indices=True, **options)
    flat = (along(0, x.shape[0], x.ndim) * x.shape[1] + along(1, x.shape[1], x.ndim)) * math.prod(
        space
    )
    for axis, (before, _) in enumerate(windows.pads):
        place = places // math.prod(wide.shape[3 + axis :]) % wide.shape[2 + axis] - before
        flat = flat + lg.maximum(place, 0) * math.prod(
            space[:axis] if storage_order else space[axis + 1 :]
        )
    return y.astype(x.dtype), flat


def _window_means(x: Array, windows: Windows) -> Array:
    if set(windows.dilations) == {1}:
        return _function("avg_pool{}d", x)(x, windows.kernel, windows.strides)  # type: ignore[no-any-return]
    planes = x.reshape(x.shape[0] * x.shape[1], 1, *x.shape[2:])
    taps = lg.ones((1, 1, *windows.kernel), x.dtype)
    sums: Array = _function("conv{}d", x)(planes, taps, None, windows.strides, 0, windows.dilations)
    return sums.reshape(*x.shape[:2], *sums.shape[2:]) / math.prod(windows.kernel)


@op("AveragePool", limits=_RANKS)
def average_pool(
    x: Array, *, ceil_mode: int = 0, count_include_pad: int = 0, **where: Any
) -> Array:
    windows = Windows.over(x.shape[2:], **where)
    beyond = windows.overhangs(x.shape[2:], ceil_mode)
    means = _window_means(padded(padded(widened(x), windows.pads), beyond), windows)
    uncounted = [*beyond, *(() if count_include_pad else windows.pads)]
    if not all(sizes.same(a + b, 0) for a, b in uncounted):
        counted = padded(
            lg.ones((1, 1, *x.shape[2:]), means.dtype), windows.pads, count_include_pad
        )
        means = means / _window_means(padded(counted, beyond), windows)
    return means.astype(x.dtype)


@op("LpPool", precision="wide", limits=_RANKS)
def lp_pool(x: Array, *, ceil_mode: int = 0, p: int = 2, **where: Any) -> Array:
    windows = Windows.over(x.shape[2:], **where)
    powers = padded(
        padded(abs(widened(x)) ** p, windows.pads), windows.overhangs(x.shape[2:], ceil_mode)
    )
    return ((_window_means(powers, windows) * math.prod(windows.kernel)) ** (1 / p)).astype(x.dtype)


@op("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(x: Array, *, p: int = 2, node: Node) -> Array:
    axes = tuple(range(2, x.ndim))
    if node.op == "GlobalLpPool":
        return ((abs(widened(x)) ** p).sum(axes, keepdims=True) ** (1 / p)).astype(x.dtype)
    return (x.max if node.op == "GlobalMaxPool" else x.mean)(axes, keepdims=True)


@op("MaxUnpool")
def max_unpool(x: Array, places: Array, shape: Sizes | None = None, **where: Any) -> Array:
    windows = Windows.over(x.shape[2:], **where)
    parts = zip(x.shape[2:], windows.strides, windows.kernel, windows.pads, strict=True)
    full = shape or [*x.shape[:2], *((n - 1) * step + k - sum(pads) for n, step, k, pads in parts)]
    return lg.zeros(math.prod(full), x.dtype).at[places].set(x).reshape(full)


@op("Col2Im")
def col2im(columns: Array, image: Sizes, block: Ints, **where: Any) -> Array:
    windows, taps = Windows.over(image, block, **where), math.prod(block)
    batch, channels, rank = columns.shape[0], columns.shape[1] // taps, len(image)
    space = [size + sum(pads) for size, pads in zip(image, windows.pads, strict=True)]
    places = [
        along(n, block[n], 2 * rank) * windows.dilations[n]
        + along(rank + n, (space[n] - windows.spans[n]) // step + 1, 2 * rank) * step
        for n, step in enumerate(windows.strides)
    ]
    blocks = columns.reshape(batch, channels, *lg.broadcast_arrays(*places)[0].shape)
    sums = lg.zeros((batch, channels, *space), columns.dtype).at[(..., *places)].add(blocks)
    return pad(sums, [-n for side in (0, 1) for n in (0, 0, *(p[side] for p in windows.pads))])


@op("CausalConvWithState", precision="weighted")
def causal_conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    state: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> Any:
    if dilation != 1:
        return NotImplemented
    y, state = nn.causal_conv1d(x, weight[:, 0], bias, state=state)
    return y if activation == "none" else nn.silu(y), state
