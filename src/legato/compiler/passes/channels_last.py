"""Keeping channels last (NHWC) from one convolution to the next, and the split-K of a wgrad.

A convolution is traced between two transposes. The second is moved down through the elementwise ops
that follow, until it meets the first of the next convolution and the two cancel.
"""

import functools
from collections.abc import Sequence
from typing import Any

from legato.compiler.backend import VECTOR_BYTES
from legato.compiler.fusion.elements import role
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, TensorType, Value
from legato.ops.core.apply import to_value, traced
from legato.ops.core.array import Array
from legato.ops.core.markers import prepack
from legato.ops.nn.conv.conv_nhwc import (
    channels_first,
    channels_last,
    conv_fprop_p,
    conv_wgrad_p,
)
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.views import transpose_p

# The partial sums of a wgrad that fill any of the GPUs. More would only take time to store.
_PARTIAL_SUMS = 1 << 22
# A piece with fewer rows costs more to store and add than to compute. With a dynamic number, some
# pieces may be empty, so there are fewer.
_MIN_ROWS = 512
_MAX_DYNAMIC = 64


def choose_layouts(graph: Graph) -> Graph:
    """Kernels must be selected already, so that each convolution that is left has a template."""
    if not any(node.op in (conv_fprop_p, conv_wgrad_p) for node in graph.all_nodes()):
        return graph
    # The results of convolutions, and their views with channels still last.
    results: set[Value] = set()
    # The values with channels first that are a transpose of one with channels last.
    transposed: set[Value] = set()

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if node.op in (conv_fprop_p, conv_wgrad_p):
            padded = _fprop if node.op is conv_fprop_p else _wgrad
            found = build(builder, functools.partial(padded, **node.params), *node.inputs)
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

    return rewrite(graph, rule, choose_layouts)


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


def _fprop(x: Array, w: Array, *, groups: int, **params: Any) -> Array:
    return conv_fprop_p(_in_vectors(x, groups), prepack(_in_vectors(w, 1)), groups=groups, **params)


def _wgrad(x: Array, cotangent: Array, *, groups: int, pieces: int, **params: Any) -> Array:
    channels, out_channels = x.shape[-1] // groups, cotangent.shape[-1] // groups
    operands = _in_vectors(x, groups), _in_vectors(cotangent, groups)
    split = pieces
    if pieces == 1:
        sums = int(cotangent.shape[-1] * channels * dim.product(params["kernel"]))
        split = _choose_split_k(dim.product(cotangent.shape[:-1]), sums)
    result = conv_wgrad_p(*operands, groups=groups, pieces=split, **params)
    _, outputs, *kernel, width = result.shape
    if split > pieces:
        result = result.sum(0)
    result = result.reshape(pieces, groups, outputs // groups, *kernel, width)
    return result[:, :, :out_channels, ..., :channels].reshape(
        pieces, out_channels * groups, *kernel, channels
    )


def _choose_split_k(rows: Size, results: int) -> int:
    """Split-K: into how many to cut the rows, so that a wgrad of few elements fills the device."""
    pieces = _PARTIAL_SUMS // results
    return max(min(pieces, rows // _MIN_ROWS if isinstance(rows, int) else _MAX_DYNAMIC), 1)
