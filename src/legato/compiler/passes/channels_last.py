"""Keeping channels last (NHWC) from one convolution to the next.

A convolution is traced between two transposes. The second is moved down through the elementwise ops
that follow, until it meets the first of the next convolution and the two cancel.
"""

from collections.abc import Sequence

from legato.compiler.backend import Backend, Template
from legato.compiler.passes.conv_lowering import lowering
from legato.compiler.passes.rewrite import build, rewrite
from legato.compiler.passes.sink_transposes import sink_transposes
from legato.compiler.passes.weight_prepack import fixed_values
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.nn.conv.conv_nhwc import conv_dgrad_p, conv_fprop_p, conv_wgrad_p

_CONVOLUTIONS = conv_fprop_p, conv_dgrad_p, conv_wgrad_p


def choose_layouts(graph: Graph, backend: Backend) -> Graph:
    """Kernels must be selected already, so that each convolution that is left has a template."""
    if not any(node.op in _CONVOLUTIONS for node in graph.all_nodes()):
        return graph
    return sink_transposes(_lower_convolutions(graph, backend))


def _lower_convolutions(graph: Graph, backend: Backend) -> Graph:
    fixed = fixed_values(graph)

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if node.op not in _CONVOLUTIONS:
            return None
        template = backend.select(node)
        assert isinstance(template, Template)
        form = lowering(node, template, is_prepacked=original.inputs[1] in fixed)
        return build(builder, form, *node.inputs)

    return rewrite(graph, rule, lambda subgraph: _lower_convolutions(subgraph, backend))
