"""Finding the calls that factor the same matrix, so that they are differentiated as one.

At a repeated value, the gradient through the vectors depends on how the values are used, even if
those come from `eigvalsh`.
"""

from __future__ import annotations

from legato.ir.graph import Graph, Node, Op, Value
from legato.ops.linalg.eigh import eigh_p
from legato.ops.linalg.svd import svd_p, svdvals_p

_FAMILIES: dict[Op, Op] = {eigh_p: eigh_p, svd_p: svd_p, svdvals_p: svd_p}


def shared_factorizations(graph: Graph) -> dict[Node, tuple[Node, range]]:
    """For such nodes: one with the most results, and which of those are this one's."""
    nodes = [node for node in graph.nodes if node.op in _FAMILIES]
    if len(nodes) < 2:
        return {}
    numbers, leaders, found = _value_numbers(graph), dict[object, Node](), {}
    for node in sorted(nodes, key=lambda node: -len(node.outputs)):
        leader = leaders.setdefault((_FAMILIES[node.op], numbers[node.inputs[0]]), node)
        types = [value.type for value in leader.outputs]
        if len(node.outputs) == 1:
            place = types.index(node.output.type)
            found[node] = leader, range(place, place + 1)
        elif types == [value.type for value in node.outputs]:
            found[node] = leader, range(len(types))
    return found


def _value_numbers(graph: Graph) -> dict[Value, Value]:
    """For each value, the first that is computed alike."""
    numbers, first = {value: value for value in graph.inputs}, dict[object, Node]()
    for node in graph.nodes:
        key = node.op, tuple(numbers[value] for value in node.inputs), tuple(node.params.items())
        numbers.update(zip(node.outputs, first.setdefault(key, node).outputs, strict=True))
    return numbers
