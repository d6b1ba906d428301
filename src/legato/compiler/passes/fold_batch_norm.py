"""Folding a batch norm into the convolution before it.

Where both have fixed weights, it goes into those. Where they may change, as another library's do,
a few launches work out every norm's scales and offsets, which the convolutions' stores apply.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from legato.compiler.passes.pattern import Context, find, op
from legato.compiler.passes.rewrite import build, rewrite
from legato.compiler.passes.weight_prepack import fixed_values
from legato.ir import dtypes
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import constant_p, operands_by_name, to_value, traced
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, widen
from legato.ops.core.markers import prepack, stored
from legato.ops.nn.conv.convolution import conv_p
from legato.ops.nn.norms import batch_norm_p
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import rsqrt
from legato.ops.shape.creation import arange, ones_like, zeros_like
from legato.ops.shape.views import concat

# The norms that share a launch. More would overfill its kernel.
_NORMS_IN_A_TABLE = 14
_NORM_OF_CONV = op(batch_norm_p, x=op(conv_p).used_once().node("conv")).node("norm")


def fold_batch_norms(graph: Graph) -> Graph:
    if not any(node.op is batch_norm_p for node in graph.all_nodes()):
        return graph
    folded, tabled = _choose(graph)
    factors: dict[Node, Sequence[Value]] = {}

    def add_table(builder: Builder) -> None:
        norms = list(tabled.values())[len(factors) :][:_NORMS_IN_A_TABLE]
        inputs = dict(zip(graph.inputs, builder.inputs, strict=True))
        vectors = [
            traced(builder.emit(constant_p, (), v.node.params)[0] if v.node else inputs[v], builder)
            for norm in norms
            for v in norm.inputs[1:]
        ]
        for norm, pair in zip(norms, _table(norms, vectors), strict=True):
            factors[norm] = [to_value(x, builder) for x in pair]

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if original in tabled and tabled[original] not in factors:
            add_table(builder)  # It must be ready before the convolution whose store reads it.
        if original in factors:
            return build(builder, _scaled, node.inputs[0], *factors[original])
        if original not in folded:
            return None
        conv = node.inputs[0].node
        assert conv is not None
        return build(
            builder, lambda *arrays: _folded(conv, node, arrays), *conv.inputs, *node.inputs[1:]
        )

    return rewrite(graph, rule, fold_batch_norms)


def _choose(graph: Graph) -> tuple[set[Node], dict[Node, Node]]:
    """The norms that go into weights, and by their convolutions those that go into tables."""
    at, fixed = Context(graph.use_counts()), fixed_values(graph)
    folded, tabled = set[Node](), dict[Node, Node]()
    found = (
        find(_NORM_OF_CONV, node.output, at) for node in graph.nodes if node.op is batch_norm_p
    )
    norms = {match["conv"]: match["norm"] for match in found if match}
    for conv, norm in ((node, norms[node]) for node in graph.nodes if node in norms):
        if fixed.issuperset([*norm.inputs[1:], *conv.inputs[1:]]):
            folded.add(norm)
        elif all(map(_is_given, norm.inputs[1:])) and conv.output.type.dtype != dtypes.float64:
            tabled[conv] = norm
    return folded, tabled if len(tabled) > 1 else {}


def _is_given(vector: Value) -> bool:
    is_leaf = vector.node is None or vector.node.op is constant_p
    return is_leaf and isinstance(vector.type.size, int) and vector.type.dtype != dtypes.float64


def _table(norms: Sequence[Node], arrays: Sequence[Array]) -> list[tuple[Array, Array]]:
    """The scale and the offset of each norm, as parts of one array."""
    rest, parts = iter(arrays), []
    for norm in norms:
        own = [widen(next(rest)) for _ in norm.inputs[1:]]
        mean, variance, gain, shift = _vectors(norm, own)
        gain = ones_like(mean) if gain is None else gain
        shift = zeros_like(mean) if shift is None else shift
        parts.append((mean, variance + norm.params["eps"], gain, shift))
    mean, variance, gain, shift = map(concat, zip(*parts, strict=True))
    scale = rsqrt(variance) * gain
    table = stored(where(arange(2)[:, None] == 0, scale, shift - mean * scale))
    edges = itertools.accumulate((part[0].size for part in parts), initial=0)
    return [(table[0, a:b], table[1, a:b]) for a, b in itertools.pairwise(edges)]


def _vectors(norm: Node, arrays: Sequence[Array]) -> list[Any]:
    given = operands_by_name(batch_norm_p, [None, *arrays], norm.params)
    return [given[name] for name in ("mean", "variance", "weight", "bias")]


def _scaled(y: Array, scale: Array, offset: Array) -> Array:
    shape = (-1, *[1] * (y.ndim - 2))
    return astype(widen(y) * scale.reshape(shape) + offset.reshape(shape), y.dtype)


def _folded(conv: Node, norm: Node, arrays: Sequence[Array]) -> Array:
    params, count = dict(conv.params), len(conv.inputs)
    params.pop("absent", None)
    x, weight, bias = operands_by_name(conv_p, arrays[:count], conv.params).values()
    assert x is not None and weight is not None
    mean, variance, gain, shift = _vectors(norm, arrays[count:])
    scale = rsqrt(widen(variance) + norm.params["eps"])
    scale = scale if gain is None else scale * gain
    if weight.dtype == dtypes.float16:
        # Scaled weights could leave its narrow range, so the kernel's store does the scaling.
        offset = -widen(mean) * scale if shift is None else shift - widen(mean) * scale
        return _scaled(conv_p(x, weight, bias, **params), prepack(scale), prepack(offset))
    bias = (-widen(mean) if bias is None else widen(bias) - mean) * scale
    bias = astype(bias if shift is None else bias + shift, widen(weight).dtype)
    weight = astype(widen(weight) * scale.reshape(-1, *[1] * (weight.ndim - 1)), weight.dtype)
    return conv_p(x, prepack(weight), prepack(bias), **params)
