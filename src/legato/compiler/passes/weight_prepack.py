"""Computing once, as a program loads, what other passes have marked as derived from its weights.

Only what is marked is: the result stays in memory for as long as the program does.
"""

from collections.abc import Hashable, Sequence

from legato.compiler.fusion.strided import unreshaped
from legato.compiler.passes.rewrite import replay, rewrite
from legato.ir import dtypes
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, TensorType, Value
from legato.ops.core.apply import constant_p
from legato.ops.core.custom import CustomOp
from legato.ops.core.definition import Definition
from legato.ops.core.markers import prepack_p
from legato.ops.core.storage import Data, Storage


class Prepacked(Data):
    """A constant that is output `number` of a plan's prepacking."""

    def __init__(self, type: TensorType, number: int) -> None:
        self.type, self.number, self._identity = type, number, object()

    @property
    def on_host(self) -> bool:
        return False


def fixed_values(graph: Graph) -> set[Value]:
    """The values that are the same in every call, and whose computing cannot fail."""
    fixed: set[Value] = set()
    for node in graph.nodes:
        if node.op is constant_p:
            steady = not _may_change(node)
        else:
            # Only integers can be bad indices.
            safe = all(v in fixed and dtypes.kind(v.type.dtype) != "int" for v in node.inputs)
            static = all(isinstance(v.type.size, int) for v in node.outputs)
            plain = not (node.subgraphs or isinstance(node.op, CustomOp) or _has_dims(node))
            steady = safe and static and plain
        if steady:
            fixed.update(node.outputs)
    return fixed


def recipe(prepacking: Graph) -> Hashable:
    """A key that two such graphs share only if they give the same results."""
    values = (value for node in prepacking.nodes for value in node.outputs)
    number = {value: n for n, value in enumerate(values)}.__getitem__
    nodes = tuple(
        (node.op, *map(number, node.inputs), *node.params.items()) for node in prepacking.nodes
    )
    return nodes, tuple(map(number, prepacking.outputs))


def may_be_outdated(prepacking: Graph) -> bool:
    return any(node.op is constant_p and _may_change(node) for node in prepacking.nodes)


def _may_change(constant: Node) -> bool:
    content = constant.params["data"].content
    return isinstance(content, Storage) and content.may_change


def _has_dims(node: Node) -> bool:
    assert isinstance(node.op, Definition)
    return not all(isinstance(size, int) for size in node.op.sizes_in(node.params))


def split_off_prepacking(graph: Graph) -> tuple[Graph, Graph | None]:
    """`graph` with a `Prepacked` constant for each marked value that is fixed, and their graph."""
    prepacking, outputs = Builder(), dict[Value, Data]()

    def split(graph: Graph) -> Graph:
        marks = [node for node in graph.nodes if node.op is prepack_p]
        fixed = fixed_values(graph) if marks else set()
        ready = [n.output for n in marks if n.output in fixed and not _is_constant(n.inputs[0])]
        rest = graph.nodes_for(graph.outputs, set(ready))
        used = {*graph.outputs, *(value for node in rest for value in node.inputs)}
        wanted = [value for value in ready if value in used]
        part = Graph((), tuple(graph.nodes_for(wanted)), tuple(wanted))
        values = replay(
            part, (), prepacking, lambda n, *_: n.inputs if n.op is prepack_p else None, split
        )
        found = {
            old: outputs.setdefault(new, Prepacked(new.type, len(outputs)))
            for old, new in zip(wanted, values, strict=True)
        }

        def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
            if node.op is not prepack_p:
                return None
            data = found.get(original.output)
            return builder.emit(constant_p, (), {"data": data}) if data else node.inputs

        return rewrite(graph, rule, split)

    if not any(node.op is prepack_p for node in graph.all_nodes()):
        return graph, None
    graph = split(graph)
    return graph, Graph((), tuple(prepacking.nodes), tuple(outputs)) if outputs else None


def _is_constant(value: Value) -> bool:
    node = unreshaped(value).node
    return node is not None and node.op is constant_p
