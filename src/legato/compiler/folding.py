"""Folding a batch norm into the weights of the convolution before it, where both are fixed."""

from collections.abc import Sequence

from legato.compiler.preparation import fixed_values
from legato.compiler.rewrite import build, rewrite
from legato.ir import dtypes
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.array import Array
from legato.ops.conversion import astype, widen
from legato.ops.convolution import conv_p
from legato.ops.core import with_absent
from legato.ops.markers import ahead
from legato.ops.norms import batch_norm_p
from legato.ops.transcendental import rsqrt


def fold_batch_norms(graph: Graph) -> Graph:
    if not any(node.op is batch_norm_p for node in graph.all_nodes()):
        return graph
    uses, fixed, originals = graph.use_counts(), fixed_values(graph), iter(graph.nodes)

    def rule(node: Node, builder: Builder) -> Sequence[Value] | None:
        original = next(originals)
        if node.op is not batch_norm_p:
            return None
        x, *vectors = original.inputs
        if not (x.node and x.node.op is conv_p and uses[x] == 1):
            return None
        if not fixed.issuperset([*vectors, *x.node.inputs[1:]]):
            return None
        conv = node.inputs[0].node
        assert conv is not None
        return build(
            builder, lambda *arrays: _folded(conv, node, arrays), *conv.inputs, *node.inputs[1:]
        )

    return rewrite(graph, rule, fold_batch_norms)


def _folded(conv: Node, norm: Node, arrays: Sequence[Array]) -> Array:
    params, count = dict(conv.params), len(conv.inputs)
    x, weight, bias = with_absent(arrays[:count], params.pop("absent", ()))
    _, mean, variance, gain, shift = with_absent(
        [x, *arrays[count:]], norm.params.get("absent", ())
    )
    scale = rsqrt(widen(variance) + norm.params["eps"])
    scale = scale if gain is None else scale * gain
    if weight.dtype == dtypes.float16:
        # Scaled weights could leave its narrow range, so the kernel's store does the scaling.
        offset = -widen(mean) * scale if shift is None else shift - widen(mean) * scale
        y, shape = conv_p(x, weight, bias, **params), (-1, *[1] * (weight.ndim - 2))
        return astype(
            widen(y) * ahead(scale).reshape(shape) + ahead(offset).reshape(shape), y.dtype
        )
    bias = (-widen(mean) if bias is None else widen(bias) - mean) * scale
    bias = astype(bias if shift is None else bias + shift, widen(weight).dtype)
    weight = astype(widen(weight) * scale.reshape(-1, *[1] * (weight.ndim - 1)), weight.dtype)
    return conv_p(x, ahead(weight), ahead(bias), **params)
