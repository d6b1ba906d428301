"""The ops of object detectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import legato as lg
from legato import Array
from legato.onnx import limits
from legato.onnx.importer.graphs import Node
from legato.onnx.importer.registry import Ints, op
from legato.onnx.importer.values import widened
from legato.onnx.ops.convolution import Windows
from legato.onnx.ops.gathering import along
from legato.onnx.ops.sampling import interpolate, read_or_zero, taps_at, within
from legato.onnx.shapes import sizes


@op("NonMaxSuppression", precision="wide", limits="a read-back")
def suppress(
    boxes: Array,
    scores: Array,
    max_boxes: Array | None = None,
    overlap: Array | None = None,
    min_score: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    """Each trip takes the best box left of every class, and drops those that overlap it."""
    a, b = boxes[:, None, :, :2], boxes[:, None, :, 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (lg.minimum(a, b), lg.maximum(a, b))
    order = lg.argsort(scores, descending=True)
    low, high = (lg.take_along_axis(x, order[..., None], axis=2) for x in (low, high))
    areas, places = (high - low).prod(-1), lg.arange(scores.shape[2])
    limit, threshold = (0 if x is None else x.reshape(()) for x in (max_boxes, overlap))

    def take_best(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, left, kept = state
        best = left.argmax(-1, keepdims=True)
        first, last = (lg.take_along_axis(x, best[..., None], axis=2) for x in (low, high))
        shared = lg.maximum(lg.minimum(high, last) - lg.maximum(low, first), 0).prod(-1)
        close = shared / (areas + (last - first).prod(-1) - shared) > threshold
        return count + 1, left & ~close & (places != best), kept | (left & (places == best))

    left = lg.ones(scores.shape, lg.bool)
    left = left if min_score is None else lg.take_along_axis(scores, order) > min_score.reshape(())
    start = lg.zeros((), lg.int64), left, lg.zeros_like(left)
    kept = lg.while_loop(lambda state: (state[0] < limit) & state[1].any(), take_best, start)[2]
    found = lg.nonzero(kept)
    return lg.stack([*found[:2], order[found]], axis=1)


@op("RoiAlign")
def roi_align(
    x: Array,
    rois: Array,
    images: Array,
    *,
    output_height: int = 1,
    output_width: int = 1,
    mode: str = "avg",
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "",
    node: Node,
) -> Array:
    """Each trip adds one sample to every bin that has so many."""
    limits.TABLE.check(max(sampling_ratio, 0) ** 2)
    centred = (
        coordinate_transformation_mode or "half_pixel" * (node.version >= 16)
    ) == "half_pixel"
    corners = (widened(rois) * spatial_scale - 0.5 * centred)[..., None, None, None]
    bins, starts = (output_height, output_width), (corners[:, 1], corners[:, 0])
    spans = [
        lg.maximum(corners[:, 3 - n] - starts[n], -math.inf if centred else 1) / bins[n]
        for n in (0, 1)
    ]
    counts = [
        lg.full_like(s, sampling_ratio) if sampling_ratio > 0 else lg.maximum(lg.ceil(s), 0)
        for s in spans
    ]
    planes = images[:, None, None, None], along(1, x.shape[1], 4)

    def add_sample(number: Array, total: Array) -> Array:
        steps = number // lg.maximum(counts[1], 1), number % lg.maximum(counts[1], 1)
        axes, inside = [], number < counts[0] * counts[1]
        live = inside
        for n, length in enumerate(x.shape[2:]):
            at = (
                starts[n]
                + (along(2 + n, bins[n], 4) + (steps[n] + 0.5) / lg.maximum(counts[n], 1))
                * spans[n]
            )
            inside = inside & (at >= -1) & (at <= length)
            axes.append(within(taps_at(lg.clip(at, 0, length - 1)), length))

        def read(places: Sequence[Array]) -> Array:
            return lg.where(inside, widened(x)[(*planes, *places)], 0)

        if mode == "avg":
            return total + interpolate(read, axes)
        corners = (interpolate(read, [[row], [column]]) for row in axes[0] for column in axes[1])
        return lg.where(live, lg.maximum(total, lg.stack(list(corners)).max(0)), total)

    samples = counts[0] * counts[1]
    start = lg.full(
        (rois.shape[0], x.shape[1], *bins),
        0.0 if mode == "avg" else -math.inf,
        dtype=widened(x).dtype,
    )
    trips = lg.pad(samples.reshape(samples.size), (0, 1)).max().astype(lg.int64)
    total = lg.fori_loop(0, trips, add_sample, start)
    return lg.where(samples > 0, total / samples if mode == "avg" else total, 0).astype(x.dtype)


@op("DeformConv", precision="weighted")
def deformable_conv(
    x: Array,
    weight: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints | None = None,
    **where: Any,
) -> Array:
    (batch, channels, *space), kernel, out = x.shape, weight.shape[2:], offsets.shape[2:]
    windows, rank = Windows.over(space, kernel, **where), len(space)
    # The samples are [batch, offset group, channel, *kernel, *out].
    shape, ndim = (batch, offset_group, 1, *kernel, *out), 3 + 2 * rank
    shifts = widened(offsets).reshape(batch, offset_group, math.prod(kernel), rank, *out)
    axes = []
    for n in range(rank):
        grid = along(3 + n, kernel[n], ndim) * windows.dilations[n] - windows.pads[n][0]
        grid = grid + along(3 + rank + n, out[n], ndim) * windows.strides[n]
        axes.append(taps_at(grid + shifts[:, :, :, n].reshape(shape)))
    grouped = widened(x).reshape(batch, offset_group, sizes.fixed(channels) // offset_group, *space)
    planes = [along(n, grouped.shape[n], ndim) for n in range(3)]
    samples = interpolate(lambda places: read_or_zero(grouped, planes, places), axes)
    samples = (samples if mask is None else samples * mask.reshape(shape)).astype(x.dtype)
    y = weight.reshape(group, weight.shape[0] // group, -1) @ samples.reshape(
        batch, group, -1, math.prod(out)
    )
    y = y.reshape(batch, weight.shape[0], *out)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)
