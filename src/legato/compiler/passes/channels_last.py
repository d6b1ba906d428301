"""Keeping channels last (NHWC) from one convolution to the next.

A convolution is traced between two transposes. The second is moved down through the elementwise ops
that follow, until it meets the first of the next convolution and the two cancel.
"""

from collections.abc import Sequence

from legato.compiler.backend import Backend, Template
from legato.compiler.fusion.elements import role
from legato.compiler.passes.conv_lowering import lowering
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, TensorType, Value
from legato.ops.core.apply import to_value, traced
from legato.ops.core.array import Array
from legato.ops.nn.conv.conv_nhwc import (
    channels_first,
    channels_last,
    conv_dgrad_p,
    conv_fprop_p,
    conv_wgrad_p,
)
from legato.ops.shape.views import transpose_p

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
            found = build(builder, lowering(node, template), *node.inputs)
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
