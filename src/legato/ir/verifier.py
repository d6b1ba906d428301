"""Checks that a graph is well formed. Runs between the compiler's stages."""

from legato._util.errors import CompileError
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Graph, Node, TensorType


def verify(graph: Graph) -> None:
    """Raise unless each value is defined once, before its uses, with the type its op gives it."""
    defined = set(graph.inputs)
    if len(defined) != len(graph.inputs):
        raise CompileError("invalid graph: an input is listed twice")
    for node in graph.nodes:
        if not defined.issuperset(node.inputs):
            raise _invalid(node, "uses a value before it is defined")
        if not defined.isdisjoint(node.outputs):
            raise _invalid(node, "is listed twice")
        with Builder().active():
            expected = node.op.result_types([value.type for value in node.inputs], node.params)
        recorded = [value.type for value in node.outputs]
        if len(expected) != len(recorded) or not all(map(_compatible, expected, recorded)):
            raise _invalid(node, f"is recorded as {recorded} but gives {list(expected)}")
        for subgraph in node.subgraphs.values():
            verify(subgraph)
        defined.update(node.outputs)
    if not defined.issuperset(graph.outputs):
        raise CompileError("invalid graph: an output is never defined")


def _compatible(a: TensorType, b: TensorType) -> bool:
    # Sizes that are spelled differently may still be equal, by a guard.
    return a is b or (
        a.dtype == b.dtype and a.ndim == b.ndim and not any(map(dim.differ, a.shape, b.shape))
    )


def _invalid(node: Node, problem: str) -> CompileError:
    return CompileError(f"invalid graph: {node.op.name} {problem}", source=node.source)
