"""A convolution of few positions with large filters, as im2col or col2im and one GEMM.

That reads the filters, or writes their gradient, in their own layout, [O, C, *kernel]. The implicit
GEMM needs a rearranged copy, which in training is made on every call.
"""

import functools
from collections.abc import Callable
from typing import Any

from legato.compiler.fusion.strided import lies_in_order
from legato.ir import dim, dtypes
from legato.ir.dim import Shape
from legato.ir.graph import Node
from legato.ops.core.array import Array
from legato.ops.core.markers import stored
from legato.ops.linalg.matmul import bmm
from legato.ops.nn.conv.conv_nhwc import (
    channels_first,
    channels_last,
    conv_dgrad_p,
    conv_wgrad_p,
    swap_channels,
)
from legato.ops.nn.conv.im2col import add_patches, patches
from legato.ops.shape.views import moveaxis

# Smaller filters are rearranged in no more time than a launch takes.
_MIN_FILTERS = 1 << 18
# The most elements of the im2col matrix, for each of the filters. A dgrad's are float32.
_MAX_GROWTH, _MAX_DGRAD_GROWTH = 2, 0.75


def lowering(node: Node, lies_across: bool) -> Callable[..., Array] | None:
    """What replaces the fprop, dgrad or wgrad `node`, if it is of that kind.

    `lies_across` says whether its first input is in memory with channels first.
    """
    (x, other), y, params = (value.type for value in node.inputs), node.output.type, node.params
    is_dgrad, is_wgrad = node.op is conv_dgrad_p, node.op is conv_wgrad_p
    is_plain = params["groups"] == 1 and params.get("pieces", 1) == 1 and dtypes.is_half(x.dtype)
    if not (is_plain and all(isinstance(n, int) and n for n in (x.size, other.size, y.size))):
        return None
    # The side that has a row for each patch, and the filters.
    dense, filters = (other, y) if is_wgrad else (x if is_dgrad else y, other)
    growth = int(dim.product(dense.shape[:-1])) / int(dense.shape[-1])
    max_growth = _MAX_DGRAD_GROWTH if is_dgrad else _MAX_GROWTH
    if int(filters.size) < _MIN_FILTERS or growth > max_growth:
        return None
    window = {name: params[name] for name in ("stride", "padding", "dilation")}
    if is_wgrad:
        return functools.partial(_wgrad, kernel=params["kernel"], **window)
    channel_axes = (-1, 0) if is_dgrad else (0, -1)
    if not lies_in_order(node.inputs[1], [*channel_axes, *range(1, x.ndim - 1)]):
        return None
    if not is_dgrad:
        return functools.partial(_fprop, **window)
    # col2im would go through the gaps of a dilated kernel, and cannot extend its result.
    if max(params["dilation"]) > 1 or any(after < 0 for _, after in params["padding"]):
        return None
    return functools.partial(_dgrad, space=params["space"], lies_across=lies_across, **window)


def _im2col(x: Array, kernel: Shape, **window: Any) -> tuple[Array, Shape]:
    """[all positions, C * taps], and the batch and the positions on each axis."""
    rank = len(kernel)
    cols = patches("conv", channels_first(x), kernel, **window)
    cols = moveaxis(cols, range(-rank, 0), range(1, 1 + rank))
    rows = cols.shape[: 1 + rank]
    return stored(cols.reshape(dim.product(rows), -1)), rows


def _fprop(x: Array, w: Array, **window: Any) -> Array:
    cols, rows = _im2col(x, w.shape[1:-1], **window)
    matrix = channels_first(w).reshape(w.shape[0], -1)
    return bmm(cols, matrix.mT, dtypes.float32).reshape(*rows, w.shape[0])


def _wgrad(x: Array, cotangent: Array, *, kernel: Shape, **window: Any) -> Array:
    cols, outputs = _im2col(x, kernel, **window)[0], cotangent.shape[-1]
    total = bmm(cotangent.reshape(-1, outputs).mT, cols, dtypes.float32)
    return channels_last(total.reshape(outputs, x.shape[-1], *kernel))[None]


def _dgrad(x: Array, w: Array, *, space: Shape, lies_across: bool, **window: Any) -> Array:
    (*rows, outputs), rank = x.shape, len(space)
    filters = channels_first(swap_channels(w, 1))
    cols = bmm(x.reshape(-1, outputs), filters.reshape(outputs, -1), dtypes.float32)
    cols = moveaxis(cols.reshape(*rows, *filters.shape[1:]), range(1, 1 + rank), range(-rank, 0))
    y = add_patches(cols, space, **window)
    # Only the plainest sum can be fused with a transpose and still read whole sectors.
    return channels_last(y if lies_across or window["stride"] == (1,) else stored(y))
