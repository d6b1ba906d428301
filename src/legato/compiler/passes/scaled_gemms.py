"""Joining FP8 GEMMs that share their input, as those of Q, K and V or of a gate and its value."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from legato.compiler.backend import Backend
from legato.compiler.fusion.elements import role
from legato.compiler.fusion.followers import followers, users_of
from legato.compiler.passes.merging import (
    MAX_MERGED,
    Merge,
    apply_merges,
    split_columns,
    values_at_hand,
)
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import with_absent
from legato.ops.core.array import Array
from legato.ops.core.markers import prepack, stored
from legato.ops.linalg.fp8_matmul import scaled_gemm_p
from legato.ops.shape.creation import zeros
from legato.ops.shape.views import concat


def join_scaled_gemms(graph: Graph, backend: Backend) -> Graph:
    def merges(graph: Graph) -> Iterator[Merge]:
        joined = (_side_by_side(gemms[:MAX_MERGED], backend) for gemms in _families(graph))
        yield from filter(None, joined)

    if not any(node.op is scaled_gemm_p for node in graph.all_nodes()):
        return graph
    return apply_merges(_store_gated(graph), merges)


def _families(graph: Graph) -> list[list[Node]]:
    """The GEMMs that could be one, where the first of them is."""
    users, results, at_hand = users_of(graph), set(graph.outputs), values_at_hand(graph)
    families = defaultdict[object, list[Node]](list)
    for node in graph.nodes:
        if node.op is scaled_gemm_p and at_hand.issuperset(node.inputs[2:]):
            # A part of the joined result would have to be copied out.
            views = followers(node.output, users, ("view",))
            if results.isdisjoint([node.output, *(x.output for x in views)]):
                groups = node.inputs[2].type.shape[0]
                families[*node.inputs[:2], groups, node.output.type.dtype].append(node)
    return [family for family in families.values() if len(family) > 1]


def _store_gated(graph: Graph) -> Graph:
    """Keep a GLU in the epilogue. The reduction that quantises it next would read both halves."""
    users, gated = users_of(graph), set[Node]()
    for gate, value in (family for family in _families(graph) if len(family) == 2):
        of_gate = set(followers(gate.output, users))
        if met := next((x for x in followers(value.output, users) if x in of_gate), None):
            readers = (x for node in followers(met.output, users) for x in users[node.output])
            gated.update([met] * any(role(x) == "reduce" for x in readers))

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if original not in gated:
            return None
        builder.nodes.append(node)
        return build(builder, stored, node.output)

    return rewrite(graph, rule, _store_gated)


def _side_by_side(gemms: Sequence[Node], backend: Backend) -> Merge | None:
    parts = [with_absent(node.inputs, node.params.get("absent", ())) for node in gemms]
    _, _, scales, biases, weights = zip(*parts, strict=True)
    shared = gemms[0].inputs[:2]
    if not backend.select(
        Node(scaled_gemm_p, [*shared, scales[0], *weights], {"absent": (3,)}, [], None)
    ):
        return None
    function = functools.partial(_joined, dtype=gemms[0].output.type.dtype)
    return Merge(gemms, [*shared, *scales, *biases, *weights], function)


def _joined(a: Array, row_scales: Array, *rest: Any, dtype: Any) -> list[Array]:
    count = len(rest) // 3
    scales, biases, weights = rest[:count], rest[count:-count], rest[-count:]
    widths, bias = [w.shape[0] for w in weights], None
    if any(b is not None for b in biases):
        pairs = zip(widths, biases, strict=True)
        bias = concat([zeros(n, dtype) if b is None else b for n, b in pairs])
    all_scales = prepack(concat(scales, axis=1))
    whole = scaled_gemm_p(a, row_scales, all_scales, bias, *weights, dtype=dtype)
    return split_columns(whole, widths)
