"""Keeping quantised weights in their bits, where only matmuls read them, perhaps transposed."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from legato.onnx.importer.graphs import Graph, Node

_DEQUANTIZERS = ("DequantizeLinear", "com.microsoft.DequantizeLinear")


def mark_packed(graph: Graph) -> Graph:
    """Give each such `DequantizeLinear` the attribute `packs`."""
    readers = defaultdict[str, list[tuple[Node, int]]](list)
    for node in graph.all_nodes():
        for place, name in enumerate(node.inputs):
            readers[name].append((node, place))
    inner = (x for node in graph.all_nodes() for x in node.subgraphs)
    results = {port.name for x in (graph, *inner) for port in x.outputs}

    def is_weight(name: str) -> bool:
        return name not in results and all(
            (node.op in ("Gemm", "MatMul") and place == 1)
            or (_swaps_axes(node) and is_weight(node.outputs[0]))
            for node, place in readers[name]
        )

    def marked(graph: Graph) -> Graph:
        return replace(graph, nodes=tuple(map(marked_node, graph.nodes)))

    def marked_node(node: Node) -> Node:
        changes: dict[str, object] = {
            name: marked(x) for name, x in node.attributes.items() if isinstance(x, Graph)
        }
        if node.op in _DEQUANTIZERS and all(map(is_weight, node.outputs)):
            changes["packs"] = True
        return replace(node, attributes={**node.attributes, **changes}) if changes else node

    return marked(graph) if any(x.op in _DEQUANTIZERS for x in graph.all_nodes()) else graph


def _swaps_axes(node: Node) -> bool:
    is_swap = node.op == "Transpose" and list(node.attributes.get("perm", (1, 0))) == [1, 0]
    return is_swap and len(node.outputs) == 1
