"""Differentiating and batching `cond` and `checkpoint`.

The tangents get a node of their own, which computes again what it needs of the results' node.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, TensorType
from legato.ops.control.while_cond import cond, cond_p
from legato.ops.core.apply import apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import Definition
from legato.ops.core.markers import checkpoint_p, fence
from legato.ops.core.tracing import repeat, split, subgraph, types_of
from legato.ops.pointwise import logic
from legato.ops.reduce import reductions
from legato.transforms import batching, jvp, transpose
from legato.transforms.batching import Batched, batch, batched_graph
from legato.transforms.jvp import Pairs, Tangent, joint_graph, or_zeros, place, present
from legato.transforms.loop_rules import along_batch, replace_inactive
from legato.transforms.transpose import Operand, pull


def _selectors(node: Node) -> int:
    """How many operands come before those that the subgraphs take."""
    return int(node.op is cond_p)


def _with(node: Node, graphs: dict[str, Graph], operands: Sequence[Array]) -> Sequence[Array]:
    assert isinstance(node.op, Definition)
    return apply_many(node.op, operands, {**node.params, **graphs})


def _agree(
    node: Node, transform: Callable[[Graph, Sequence[bool]], tuple[Graph, list[bool]]]
) -> tuple[dict[str, Graph], list[bool]]:
    """Transform each subgraph so that the same outputs gain a tangent or an axis in all."""
    drafts = {name: transform(graph, ()) for name, graph in node.subgraphs.items()}
    flags = [any(column) for column in zip(*(own for _, own in drafts.values()), strict=True)]
    graphs = {
        name: graph if own == flags else transform(node.subgraphs[name], flags)[0]
        for name, (graph, own) in drafts.items()
    }
    return graphs, flags


def _jvp(node: Node, primals: list[Array], given: list[Tangent]) -> Pairs:
    moving = [t is not None for t in given[_selectors(node) :]]
    joints, flags = _agree(node, lambda graph, forced: joint_graph(graph, moving, forced))
    linear = {
        name: Graph(joint.inputs, joint.nodes, joint.outputs[len(flags) :]).pruned()
        for name, joint in joints.items()
    }
    return repeat(node, primals), place(_with(node, linear, [*primals, *present(given)]), flags)


def _transpose(node: Node, operands: list[Operand], arriving: list[Tangent]) -> list[Tangent]:
    selectors = _selectors(node)
    linear = [isinstance(x, TensorType) for x in operands]
    known = [x for x in operands if isinstance(x, Array)]
    inputs = [*(map(fence, known) if node.op is checkpoint_p else known), *present(arriving)]

    def transposed(graph: Graph) -> Graph:
        def function(*arrays: Array) -> list[Array]:
            values, given = split(arrays, len(known) - selectors)
            pairs = zip(
                place(values, (not x for x in linear[selectors:])), graph.inputs, strict=True
            )
            own = [value.type if x is None else x for x, value in pairs]
            terms = pull(graph, own, place(given, (x is not None for x in arriving)))
            return list(itertools.compress(map(or_zeros, terms, own), linear[selectors:]))

        return subgraph(function, types_of(inputs[selectors:]))

    graphs = {name: transposed(graph) for name, graph in node.subgraphs.items()}
    return place(_with(node, graphs, inputs), linear)


def _batch(node: Node, operands: list[Batched], size: Size) -> list[Batched]:
    if _selectors(node) and operands[0].mapped:
        return _batch_both_branches(node, operands[0].array, operands[1:], size)
    mapped = [x.mapped for x in operands[_selectors(node) :]]
    graphs, flags = _agree(node, lambda graph, forced: batched_graph(graph, mapped, size, forced))
    return list(map(Batched, _with(node, graphs, [x.array for x in operands]), flags))


def _batch_both_branches(
    node: Node, chosen: Array, operands: list[Batched], size: Size
) -> list[Batched]:
    """Each branch runs for the whole batch if any example takes it."""
    types = [TensorType((size, *value.type.shape), value.type.dtype) for value in node.outputs]

    def run(branch: Graph, active: Array) -> list[Array]:
        return cond(
            reductions.any(active),
            lambda: [
                x.spread(size) for x in batch(branch, replace_inactive(active, operands), size)
            ],
            lambda: [or_zeros(None, type) for type in types],
        )

    pairs = zip(
        run(node.params["then"], chosen), run(node.params["otherwise"], ~chosen), strict=True
    )
    return [Batched(logic.where(along_batch(chosen, a), a, b), True) for a, b in pairs]


for _op in (cond_p, checkpoint_p):
    jvp.NODE_RULES[_op] = _jvp
    transpose.NODE_RULES[_op] = _transpose
    batching.NODE_RULES[_op] = _batch
