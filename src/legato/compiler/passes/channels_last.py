"""Keeping channels last (NHWC) from one convolution to the next, and the split-K of a wgrad.

A convolution is traced between two transposes. The second is moved down through the elementwise ops
that follow, until it meets the first of the next convolution and the two cancel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from legato.compiler.backend import VECTOR_BYTES, Backend, Template
from legato.compiler.fusion.elements import role
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.dim import Shape, Size
from legato.ir.graph import Graph, Node, Op, TensorType, Value
from legato.ops.core.apply import Composite, to_value, traced
from legato.ops.core.array import Array
from legato.ops.core.markers import prepack, stored
from legato.ops.nn.conv.conv_nhwc import (
    channels_first,
    channels_last,
    conv_dgrad_p,
    conv_fprop_p,
    conv_wgrad_p,
    swap_channels,
)
from legato.ops.nn.conv.conv_transpose import by_phases
from legato.ops.nn.conv.im2col import patches
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.views import moveaxis, transpose_p

# The partial sums of a wgrad that fill any of the GPUs. More would only take time to store.
_PARTIAL_SUMS = 1 << 22
# A piece with fewer rows costs more to store and add than to compute. With a dynamic number, some
# pieces may be empty, so there are fewer.
_MIN_ROWS = 512
_MAX_DYNAMIC = 64
# A block of a direct wgrad takes about so many channels and inputs, and so many blocks fill a GPU.
_DIRECT_CHANNELS = 32
_DIRECT_INPUTS = 8192
_DIRECT_BLOCKS = 768
# Up to so many channels, padding each tap to a vector wastes more than storing the im2col buffer,
# if that is at most so many times the result, or as large as a small one.
_IM2COL_CHANNELS = 2
_IM2COL_GROWTH = 4
_IM2COL_COLUMNS = 64

_CONVOLUTIONS = conv_fprop_p, conv_dgrad_p, conv_wgrad_p


def choose_layouts(graph: Graph, backend: Backend) -> Graph:
    """Kernels must be selected already, so that each convolution that is left has a template."""
    if not any(node.op in _CONVOLUTIONS for node in graph.all_nodes()):
        return graph
    # The results of convolutions, and their views with channels still last.
    results: set[Value] = set()
    # The values with channels first that are a transpose of one with channels last.
    transposed: set[Value] = set()

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if node.op in _CONVOLUTIONS:
            template = backend.select(node)
            assert isinstance(template, Template)
            forms = _AS_GEMM if template.copied else _DIRECT
            found = build(builder, functools.partial(forms[node.op], **node.params), *node.inputs)
            results.update(found)
            return found
        if role(node) == "view" and not results.isdisjoint(node.inputs):
            rank = node.output.type.ndim
            to_first = (0, rank - 1, *range(1, rank - 1))
            is_transpose = node.op is transpose_p and node.params["axes"] == to_first
            (transposed if is_transpose else results).add(node.output)
        elif role(node) == "map" and any(
            v in transposed and dim.same_shape(v.type.shape, node.output.type.shape)
            for v in node.inputs
        ):
            found = [_with_channels_last(node, builder)]
            transposed.update(found)
            return found
        return None

    return rewrite(graph, rule, lambda subgraph: choose_layouts(subgraph, backend))


def _with_channels_last(node: Node, builder: Builder) -> Value:
    type = node.output.type

    def moved(x: Array) -> Array:
        return channels_last(x.reshape(*[1] * (type.ndim - x.ndim), *x.shape)) if x.ndim else x

    operands = [to_value(moved(traced(value, builder)), builder) for value in node.inputs]
    batch, channels, *space = type.shape
    last = TensorType((batch, *space, channels), type.dtype)
    return build(builder, channels_first, *builder.emit(node.op, operands, node.params, [last]))[0]


def _in_vectors(x: Array, groups: int) -> Array:
    """`x` with zeros after each group of its last axis, up to a whole vector."""
    *outer, channels = x.shape
    missing = -(channels // groups) % (VECTOR_BYTES // x.dtype.itemsize)
    if not missing:
        return x
    x = pad_axis(x.reshape(*outer, groups, channels // groups), x.ndim, 0, missing)
    return x.reshape(*outer, groups * x.shape[-1])


def _wants_im2col(x: Array, kernel: Shape, outputs: Size, groups: int) -> bool:
    columns = int(x.shape[-1] * dim.product(kernel))
    fits = columns <= max(_IM2COL_GROWTH * int(outputs), _IM2COL_COLUMNS)
    return groups == 1 and int(x.shape[-1]) <= _IM2COL_CHANNELS and fits and columns > x.shape[-1]


def _im2col(
    x: Array, kernel: Shape, stride: Any, padding: Any, dilation: Any
) -> tuple[Array, Shape]:
    """[N, all positions, taps * C], and the positions on each axis."""
    rank = len(kernel)
    cols = patches("conv", channels_first(x), kernel, stride, padding, dilation)
    cols = moveaxis(cols, range(1, 2 + rank), (-1, *range(-1 - rank, -1)))
    positions = cols.shape[1 : 1 + rank]
    flat = x.shape[0], dim.product(positions), dim.product(cols.shape[1 + rank :])
    return cols.reshape(flat), positions


_POINTWISE: dict[str, Any] = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,), "groups": 1}


def _fprop(x: Array, w: Array, *, groups: int, tf32: bool, **window: Any) -> Array:
    outputs, kernel = w.shape[0], w.shape[1:-1]
    if _wants_im2col(x, kernel, outputs, groups):
        cols, positions = _im2col(x, kernel, **window)
        y = _fprop(cols, w.reshape(outputs, 1, cols.shape[-1]), tf32=tf32, **_POINTWISE)
        return y.reshape(x.shape[0], *positions, outputs)
    return _padded(conv_fprop_p, x, w, groups=groups, tf32=tf32, **window)


def _dgrad(x: Array, w: Array, *, space: Shape, **params: Any) -> Array:
    if max(params["stride"]) > 1 or not _wants_im2col(
        x, w.shape[1:-1], w.shape[0], params["groups"]
    ):
        return _padded(conv_dgrad_p, x, w, space=space, **params)
    fprop = functools.partial(_fprop, tf32=params.pop("tf32"))
    return by_phases(fprop, x, swap_channels(w, 1), space, **params)


def _padded(op: Composite, x: Array, w: Array, *, groups: int, **params: Any) -> Array:
    return op(_in_vectors(x, groups), prepack(_in_vectors(w, 1)), groups=groups, **params)


def _wgrad(
    x: Array,
    cotangent: Array,
    *,
    kernel: Shape,
    groups: int,
    pieces: int,
    tf32: bool,
    **window: Any,
) -> Array:
    outputs, channels = cotangent.shape[-1], x.shape[-1] // groups
    if _wants_im2col(x, kernel, outputs, groups):
        cols = _im2col(x, kernel, **window)[0]
        flat = cotangent.reshape(*cols.shape[:2], outputs)
        found = _wgrad(cols, flat, kernel=(1,), pieces=pieces, tf32=tf32, **_POINTWISE)
        return found.reshape(pieces, outputs, *kernel, channels)
    most = _PARTIAL_SUMS // int(outputs * channels * dim.product(kernel))
    split = _split_k(cotangent, _MIN_ROWS, most, _MAX_DYNAMIC)
    operands = _in_vectors(x, groups), _in_vectors(cotangent, groups)
    result = _in_pieces(*operands, split, pieces, kernel=kernel, groups=groups, tf32=tf32, **window)
    result = result.reshape(pieces, groups, result.shape[1] // groups, *result.shape[2:])
    result = result[:, :, : outputs // groups, ..., :channels]
    return result.reshape(pieces, outputs, *kernel, channels)


def _direct_wgrad(x: Array, cotangent: Array, *, pieces: int, **params: Any) -> Array:
    channels = int(x.shape[-1])
    most = _DIRECT_BLOCKS // -(-channels // _DIRECT_CHANNELS)
    split = _split_k(cotangent, _DIRECT_INPUTS // min(channels, _DIRECT_CHANNELS), most, most)
    return _in_pieces(x, cotangent, split, pieces, **params)


def _split_k(cotangent: Array, min_rows: int, most: int, if_dynamic: int) -> int:
    """Into how many pieces to cut the rows, so that a wgrad of few elements fills the device."""
    rows = dim.product(cotangent.shape[:-1])
    return max(min(most, rows // min_rows if isinstance(rows, int) else if_dynamic), 1)


def _in_pieces(x: Array, cotangent: Array, split: int, pieces: int, **params: Any) -> Array:
    """A wgrad of `pieces`. If that is one, it is the sum of `split`."""
    if pieces > 1 or split == 1:
        return conv_wgrad_p(x, cotangent, pieces=pieces, **params)
    # Fused with the transpose to the weight's own layout, the sum would read across its rows.
    return stored(conv_wgrad_p(x, cotangent, pieces=split, **params).sum(0, keepdims=True))


# What replaces each op, for a template that copies vectors and for one that has functors.
_AS_GEMM: dict[Op, Callable[..., Array]] = {
    conv_fprop_p: _fprop,
    conv_dgrad_p: _dgrad,
    conv_wgrad_p: _wgrad,
}
_DIRECT: dict[Op, Callable[..., Array]] = {
    conv_fprop_p: conv_fprop_p,
    conv_dgrad_p: conv_dgrad_p,
    conv_wgrad_p: _direct_wgrad,
}
