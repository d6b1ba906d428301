"""Pooling: one reduction over windows that are never stored.

The last axes are pooled. Each is cut either into windows that slide, or into a number of bins.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Shape, Size
from legato.ir.graph import TensorType
from legato.loops import expr as ex
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_int, as_ints, as_size, replaced, require_rank
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, asarray, astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.indexing.gather import along, gather
from legato.ops.nn.conv.im2col import PerAxis
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import sliding_window
from legato.ops.shape.creation import arange
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.sliding_window import span_of

OutputSize: TypeAlias = Size | Sequence[Size | None]
#: For each axis: the kernel's size, stride and dilation, and the padding before and after.
Windows: TypeAlias = tuple[tuple[int, int, int, int, int], ...]


def _space(name: str, x: Array, rank: int) -> Shape:
    require_rank(name, "the input", x.shape, rank + 1, rank + 2)
    for length in x.shape[-rank:]:
        require_at_least(length, 1, f"{name}: a pooled axis is empty in shape {list(x.shape)}")
    return x.shape[-rank:]


def _as_windows(
    name: str,
    space: Shape,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    dilation: PerAxis,
    ceil_mode: bool,
) -> Windows:
    rank = len(space)
    kernel = as_ints(name, "kernel_size", kernel_size, rank, 1)
    steps = kernel if stride in (None, (), []) else as_ints(name, "stride", stride, rank, 1)
    gaps = as_ints(name, "dilation", dilation, rank, 1)
    widths = as_ints(name, "padding", padding, rank, 0)
    windows = []
    for length, size, step, gap, before in zip(space, kernel, steps, gaps, widths, strict=True):
        if 2 * before > size:
            raise ArgumentError(f"{name}: padding {before} is over half the kernel's size, {size}")
        span = int(span_of(size, gap))
        # With `ceil_mode` a window may run off the end, but may not start beyond the input.
        after = min(before + step - 1, span - 1) if ceil_mode else before
        padded = length + 2 * before
        message = f"{name}: the kernel spans {span} but the padded input has only {padded}"
        require_at_least(before + length + after, span, message)
        windows.append((size, step, gap, before, after))
    return tuple(windows)


def _as_bins(name: str, space: Shape, output_size: OutputSize) -> Shape:
    rank = len(space)
    wanted = output_size if isinstance(output_size, Sequence) else [output_size] * rank
    if len(wanted) != rank:
        raise ArgumentError(f"{name}: output_size takes one size or {rank}, not {output_size!r}")
    bins = tuple(
        length if count is None else as_size(name, "output_size", count)
        for length, count in zip(space, wanted, strict=True)
    )
    for count in bins:
        message = f"{name}: output_size must be at least 1, not {count}"
        require_at_least(count, 1, message, ArgumentError)
    return bins


def _bounds(number: Array, length: Size, count: Size) -> tuple[Array, Array]:
    """Where bin `number` of `count` starts and ends. It has every element that it overlaps."""
    return number * length // count, ((number + 1) * length + (count - 1)) // count


def _members(length: Size, count: Size) -> Array:
    """[count, width]: the positions in each bin, and then -1."""
    width = dim.ceildiv(length + count - 1, count)
    start, end = _bounds(arange(count)[:, None], length, count)
    places = start + arange(width)
    return logic.where(places < end, places, -1)


def _transpose_bins(cotangent: Array, x: TensorType, *, axis: int, count: Size) -> list[Array]:
    # Overlapping is mutual, so the bins that hold each element are bins themselves.
    length = x.shape[axis]
    holders = _members(count, length)
    places = arange(length)[:, None] - _bounds(holders, length, count)[0]
    return [reductions.add_terms(gather(cotangent, [holders, places], axis, raw=True), axis + 1)]


@composite(
    samples=[Sample(lambda x: adaptive_avg_pool1d(x, 3), Given((2, FREE)))],
    size_params=("count",),
    jvp=rules.linear,
    transpose=_transpose_bins,
    batch=rules.leading("axis"),
)
def bins_p(x: Array, *, axis: int, count: Size) -> Array:
    """`x` with `axis` replaced by two: the bins, and the elements of each followed by zeros."""
    return gather(x, [_members(x.shape[axis], count)], axis, raw=True)


def _cut(x: Array, fill: Any, windows: Windows, bins: Shape) -> Array:
    """[..., *space] as [..., count, size, count, size, ...], with `fill` where nothing lies."""
    lead = x.ndim - len(windows or bins)
    for axis, (size, step, gap, before, after) in reversed(list(enumerate(windows, lead))):
        x = sliding_window.windows(
            pad_axis(x, axis, before, after, fill=fill), axis, size, step, gap
        )
    for axis, count in reversed(list(enumerate(bins, lead))):
        length = x.shape[axis]
        if dim.same(length % count, 0):
            x = x.reshape(replaced(x.shape, axis, count, length // count))
            continue
        x = bins_p(x, axis=axis, count=count)
        if not dim.same(fill, 0):
            members = _members(length, count)
            inside = members.reshape(*members.shape, *[1] * (x.ndim - axis - 2)) >= 0
            x = logic.where(inside, x, fill)
    return x


def _within(rank: int) -> range:
    """The axes of `_cut`'s result that run within a window."""
    return range(1 - 2 * rank, 0, 2)


def _places(x: Array, windows: Windows, bins: Shape) -> tuple[Array, Size]:
    """The flat position of each element of each window, and the one that stands for padding."""
    space = x.shape[-len(windows or bins) :]
    total = dim.product(space)
    return _cut(arange(total).reshape(space), total, windows, bins), total


def _max_jvp(at: rules.Tangents, x: Array, *, windows: Windows, bins: Shape, indices: bool) -> Any:
    # The derivative of `max` would share the gradient among ties.
    rank, first = len(windows or bins), at.again(x, indices=True)
    apart = (size for count in first.shape[-rank:] for size in (count, 1))
    chosen = _places(x, windows, bins)[0] == first.reshape(*first.shape[:-rank], *apart)
    tangents = _cut(widen(at.filled[0]), 0, windows, bins)
    return logic.where(chosen, tangents, 0).sum(_within(rank))


@composite(
    samples=[
        Sample(lambda x: max_pool2d(x, 3, 2, 1, ceil_mode=True), Given((2, FREE, 6))),
        Sample(lambda x: adaptive_max_pool1d(x, 3, True), Given((2, FREE), dtypes.float16)),
    ],
    size_params=("bins",),
    jvp=_max_jvp,
    batch=rules.leading(),
)
def max_pool_p(x: Array, *, windows: Windows, bins: Shape, indices: bool) -> Array:
    """Each window's maximum or, if `indices`, where its first maximum or its last NaN is."""
    axes = _within(len(windows or bins))
    values = _cut(x, ex.identity("max", x.dtype), windows, bins)
    largest = reductions.reduce("max", values, axes, keepdims=indices)
    if not indices:
        return largest
    places, nowhere = _places(x, windows, bins)
    order = logic.where(values == largest, places, nowhere)
    return abs(reductions.reduce("min", logic.where(logic.isnan(values), -places, order), axes))


def _counts(space: Shape, shape: Shape, windows: Windows, bins: Shape, padded: bool) -> Any:
    """How many elements each result of `shape` is the mean of, with the padding if `padded`."""
    total: Any = 1
    for axis, (length, count) in enumerate(zip(space, shape, strict=True)):
        number = along(axis, count, len(space))
        if bins:
            start, end = _bounds(number, length, count)
            total = total * (length // count if dim.same(length % count, 0) else end - start)
            continue
        size, step, _, before, after = windows[axis]
        low, high = (0, length + 2 * before) if padded else (before, length + before)
        if low == 0 and after == before:
            total = total * size
        else:
            end = arithmetic.minimum(number * step + size, high)
            total = total * (end - arithmetic.maximum(number * step, low))
    return total


@composite(
    samples=[
        Sample(lambda x: avg_pool2d(x, 3, 2, 1, True, False), Given((2, FREE, 6), dtypes.float16)),
        Sample(lambda x: adaptive_avg_pool2d(x, (1, 4)), Given((2, FREE, 6))),
    ],
    size_params=("bins",),
    batch=rules.leading(),
)
def avg_pool_p(
    x: Array, *, windows: Windows, bins: Shape, padded: bool, divisor: int | None
) -> Array:
    rank = len(windows or bins)
    total = _cut(widen(x), 0, windows, bins).sum(_within(rank))
    counts = divisor or _counts(x.shape[-rank:], total.shape[-rank:], windows, bins, padded)
    return astype(total / asarray(counts, total.dtype), x.dtype)


def _maxima(name: str, x: Array, windows: Windows, bins: Shape, return_indices: bool) -> Any:
    if dtypes.kind(x.dtype) == "complex":
        raise DTypeError(f"{name}: complex numbers have no order")
    values = max_pool_p(x, windows=windows, bins=bins, indices=False)
    if not return_indices:
        return values
    return values, max_pool_p(x, windows=windows, bins=bins, indices=True)


def _max_pool(rank: int, input: ArrayLike, *window: Any, return_indices: bool) -> Any:
    name, x = f"max_pool{rank}d", asarray(input)
    return _maxima(name, x, _as_windows(name, _space(name, x, rank), *window), (), return_indices)


def _adaptive_max_pool(rank: int, input: ArrayLike, size: OutputSize, return_indices: bool) -> Any:
    name, x = f"adaptive_max_pool{rank}d", asarray(input)
    return _maxima(name, x, (), _as_bins(name, _space(name, x, rank), size), return_indices)


def _avg_pool(
    rank: int, input: ArrayLike, *window: Any, padded: bool, divisor: int | None = None
) -> Array:
    name = f"avg_pool{rank}d"
    x = as_real(name, input)
    windows = _as_windows(name, _space(name, x, rank), *window)
    divisor = None if divisor is None else as_int(name, "divisor_override", divisor)
    if divisor == 0:
        raise ArgumentError(f"{name}: divisor_override must not be 0")
    return avg_pool_p(x, windows=windows, bins=(), padded=bool(padded), divisor=divisor)


def _adaptive_avg_pool(rank: int, input: ArrayLike, size: OutputSize) -> Array:
    name = f"adaptive_avg_pool{rank}d"
    x = as_real(name, input)
    return bin_means(x, _as_bins(name, _space(name, x, rank), size))


def bin_means(x: Array, bins: Shape) -> Array:
    # Outside `jit` a composite's sizes are dynamic, so only here can even bins be recognised.
    pairs = zip(x.shape[-len(bins) :], bins, strict=True)
    if all(dim.same(length % count, 0) for length, count in pairs):
        return reductions.mean(_cut(x, 0, (), bins), _within(len(bins)))
    return avg_pool_p(x, windows=(), bins=bins, padded=False, divisor=None)


def max_pool1d(
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window of [N, C, T] or [C, T]. `stride` defaults to `kernel_size`.

    The gradient goes to a window's first maximum, or its last NaN. With `return_indices` the result
    is a pair, whose second part says where that is.
    """
    window = kernel_size, stride, padding, dilation, ceil_mode
    return _max_pool(1, input, *window, return_indices=return_indices)


def max_pool2d(
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool1d` for [N, C, H, W] or [C, H, W]. Indices count through H * W."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    return _max_pool(2, input, *window, return_indices=return_indices)


def max_pool3d(
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`max_pool1d` for [N, C, D, H, W] or [C, D, H, W]. Indices count through D * H * W."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    return _max_pool(3, input, *window, return_indices=return_indices)


def avg_pool1d(
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """The mean of each window of [N, C, T] or [C, T]. `stride` defaults to `kernel_size`.

    Integers give float32.
    """
    window = kernel_size, stride, padding, 1, ceil_mode
    return _avg_pool(1, input, *window, padded=count_include_pad)


def avg_pool2d(
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """`avg_pool1d` for [N, C, H, W] or [C, H, W]. `divisor_override` replaces the count."""
    window = kernel_size, stride, padding, 1, ceil_mode
    return _avg_pool(2, input, *window, padded=count_include_pad, divisor=divisor_override)


def avg_pool3d(
    input: ArrayLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    """`avg_pool1d` for [N, C, D, H, W] or [C, D, H, W]. `divisor_override` replaces the count."""
    window = kernel_size, stride, padding, 1, ceil_mode
    return _avg_pool(3, input, *window, padded=count_include_pad, divisor=divisor_override)


def adaptive_max_pool1d(
    input: ArrayLike, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """`max_pool1d` over `output_size` windows that cover the input as evenly as they can."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(
    input: ArrayLike, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """`adaptive_max_pool1d` for [N, C, H, W] or [C, H, W]. None keeps a size."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(
    input: ArrayLike, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """`adaptive_max_pool1d` for [N, C, D, H, W] or [C, D, H, W]. None keeps a size."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: ArrayLike, output_size: OutputSize) -> Array:
    """`avg_pool1d` over `output_size` windows that cover the input as evenly as they can."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: ArrayLike, output_size: OutputSize) -> Array:
    """`adaptive_avg_pool1d` for [N, C, H, W] or [C, H, W]. None keeps a size."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: ArrayLike, output_size: OutputSize) -> Array:
    """`adaptive_avg_pool1d` for [N, C, D, H, W] or [C, D, H, W]. None keeps a size."""
    return _adaptive_avg_pool(3, input, output_size)
