"""Checking first the few indices that follow from the inputs alone, as a KV cache's positions do.

A call on another library's memory waits for its last check. If that is in the last layer, the host
cannot prepare the next call while this one runs.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from legato.compiler.fusion.elements import role
from legato.compiler.passes.merging import values_at_hand
from legato.compiler.passes.rewrite import rewrite
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import constant_p, to_value, traced
from legato.ops.core.markers import stored
from legato.ops.indexing.gather import take_p
from legato.ops.shape.views import concat

# Behind fewer GEMMs and templates than this, a check does not pay for a launch of its own.
_MIN_OVERTAKEN = 8
# These keep that launch short, and its arguments few.
_MAX_INDICES, _MAX_JOINED = 1024, 32


def check_early(graph: Graph) -> Graph:
    groups = list(_groups(graph))
    if not groups:
        return graph
    early = set(graph.nodes_for([node.output for group in groups for node in group]))
    first = sorted(graph.nodes, key=lambda node: node not in early)
    lasts, values = {group[-1]: group for group in groups}, dict[Value, Value]()
    joined: dict[Value, Value] = {}

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        inputs = node.inputs if original in early else [joined.get(x, x) for x in node.inputs]
        results = builder.emit(node.op, inputs, node.params, [x.type for x in node.outputs])
        values.update(zip(original.outputs, results, strict=True))
        if group := lasts.get(original):
            parts = [traced(values[x.output], builder) for x in group]
            whole = stored(concat([x.reshape(-1) for x in parts]))
            edges = itertools.pairwise(itertools.accumulate((x.size for x in parts), initial=0))
            for part, (start, end) in zip(parts, edges, strict=True):
                piece = whole[start:end].reshape(part.shape)
                joined[to_value(part, builder)] = to_value(piece, builder)
        return results

    return rewrite(replace(graph, nodes=tuple(first)), rule, lambda subgraph: subgraph)


def _groups(graph: Graph) -> Iterator[list[Node]]:
    """Checked lookups of integers that come late, with those that are alike together."""
    at_hand, from_data = values_at_hand(graph), set(graph.inputs)
    alike, overtaken, late = defaultdict[object, list[Node]](list), 0, set[Value]()
    for node in graph.nodes:
        if overtaken >= _MIN_OVERTAKEN:
            late.update(node.inputs)
        overtaken += role(node) == "opaque" and node.op is not constant_p
        if not from_data.isdisjoint(node.inputs):
            from_data.update(node.outputs)
        if node.op is take_p and not node.params["raw"] and node.output in at_hand:
            type = node.output.type
            is_few = isinstance(type.size, int) and 0 < type.size <= _MAX_INDICES
            if is_few and type.dtype.kind in "iu" and not from_data.isdisjoint(node.inputs[1:]):
                alike[node.inputs[0].type, type].append(node)
    # What reads a lookup through maps makes its check, so that is where it is.
    needed = set(graph.nodes_for(late & at_hand))
    for nodes in alike.values():
        if not needed.isdisjoint(nodes):
            yield from (nodes[n : n + _MAX_JOINED] for n in range(0, len(nodes), _MAX_JOINED))
