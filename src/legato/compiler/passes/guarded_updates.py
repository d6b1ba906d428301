"""Holding back an update in place if an index is bad, for `unless_failed`.

A GPU runs on after a failed check, and would write what it made of the bad index to memory that the
caller keeps. So each update takes a predicate: all checks hold that do not themselves wait for it.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from legato._util.source import attributed_to
from legato.compiler.passes.copied_scatters import before_reshapes
from legato.compiler.passes.rewrite import rewrite
from legato.ir import dtypes
from legato.ir.builder import Builder
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import to_value, traced
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, require_within, within_p
from legato.ops.core.markers import stored, unless_failed_p
from legato.ops.indexing.dynamic_slice import dynamic_slice_p, dynamic_update_slice_p
from legato.ops.indexing.gather import OUT_OF_RANGE, take_p
from legato.ops.indexing.scatter import put, put_p
from legato.ops.nn.losses import class_index_p
from legato.ops.pointwise.logic import where
from legato.ops.reduce import reductions

#: An operand that is checked, with its least and its greatest allowed value.
_Range = tuple[Value, Size, Size]


def marked_results(graph: Graph) -> dict[int, int]:
    """For the number of each result of `unless_failed`, that of the input that it updates."""
    return {
        n: graph.inputs.index(x.node.inputs[1])
        for n, x in enumerate(graph.outputs)
        if x.node and x.node.op is unless_failed_p and x.node.inputs[1] in graph.inputs
    }


def can_guard(graph: Graph) -> bool:
    """What a branch or a loop checks is not known outside it."""
    bodies = (body for node in graph.nodes for body in node.subgraphs.values())
    return not any(_ranges(node) for body in bodies for node in body.all_nodes())


def _ranges(node: Node) -> list[_Range]:
    if node.op is take_p and not node.params["raw"]:
        lengths = node.inputs[0].type.shape[node.params["axis"] :]
        return [(x, -n, n - 1) for x, n in zip(node.inputs[1:], lengths, strict=False)]
    if node.op in (dynamic_slice_p, dynamic_update_slice_p):
        lengths = node.inputs[0].type.shape
        block = node.params["shape"] if node.op is dynamic_slice_p else node.inputs[1].type.shape
        starts = node.inputs[len(node.inputs) - len(lengths) :]
        return [(x, -n, n - size) for x, n, size in zip(starts, lengths, block, strict=True)]
    if node.op is within_p:
        return [(node.inputs[0], node.params["low"], node.params["high"])]
    if node.op is class_index_p:
        return [(node.inputs[0], 0, node.params["count"] - 1)]
    return []


def _holds(node: Node, array_of: Callable[[Value], Array]) -> Iterator[Array]:
    """It checks too, as fusion leaves out the checks of elements that nothing reads."""
    for value, low, high in _ranges(node):
        x = array_of(value).astype(dtypes.int64)
        least, most = (asarray(n, dtypes.int64) for n in (low, high))
        valid = (x >= least) & (x <= most)
        if node.op in (dynamic_slice_p, dynamic_update_slice_p):
            valid = valid & ((x >= 0) | (x <= most + least))
        message = node.params.get("message", OUT_OF_RANGE)
        with attributed_to(node.source):
            valid = valid & (require_within((~valid).astype(dtypes.int32), 0, 0, message) == 0)
        yield valid.reshape(()) if valid.size == 1 else reductions.all(valid)


def _updates(new: Value, old: Value) -> Iterator[tuple[Value, Value | None]]:
    """What to guard: the `put`s that make `new` of `old`, or else `new`, with `old` to keep."""
    puts, value = [], before_reshapes(new)
    while value.node and value.node.op is put_p and value.type.ndim:
        puts.append(value)
        value = before_reshapes(value.node.inputs[0])
    if value is old:
        yield from ((x, None) for x in puts)
    elif new.node:
        yield new, old


def _schedule(graph: Graph, updates: Sequence[Node]) -> tuple[list[Node], dict[Node, list[Node]]]:
    """The nodes in a new order, and for each update the checks that it is the first to wait for."""
    numbers = {node: n for n, node in enumerate(updates, 1)}
    after = dict.fromkeys(graph.inputs, 0)
    checks: dict[Node, list[Node]] = {node: [] for node in updates}
    for node in graph.nodes:
        latest = max([numbers.get(node, 0), *map(after.__getitem__, node.inputs)])
        after.update(dict.fromkeys(node.outputs, latest))
        known = max((after[x] for x, _, _ in _ranges(node)), default=len(updates))
        if known < len(updates):
            checks[updates[known]].append(node)
    order: list[Node] = []
    for node in graph.nodes:
        if checks.get(node):
            order += graph.nodes_for([x for check in checks[node] for x, _, _ in _ranges(check)])
        order.append(node)
    return list(dict.fromkeys(order)), checks


def guard_updates(graph: Graph, marked: Mapping[int, int]) -> Graph:
    if not (marked and any(map(_ranges, graph.nodes))):
        return graph
    pairs = (_updates(graph.outputs[new], graph.inputs[old]) for new, old in marked.items())
    guarded = {value: old for pair in pairs for value, old in pair}
    updates = [node for node in graph.nodes if not guarded.keys().isdisjoint(node.outputs)]
    order, checks = _schedule(graph, updates)
    values: dict[Value, Value] = {}
    passed: list[Array] = []

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value]:
        def array_of(value: Value) -> Array:
            return traced(values[value], builder)

        if not values:
            values.update(zip(graph.inputs, builder.inputs, strict=True))
        if conditions := [x for check in checks.get(original, ()) for x in _holds(check, array_of)]:
            passed[:] = [stored(functools.reduce(operator.and_, conditions + passed))]
        types = [x.type for x in node.outputs]
        results = list(builder.emit(node.op, node.inputs, node.params, types))
        for n, value in enumerate(original.outputs):
            if passed and value in guarded:
                if old := guarded[value]:
                    held = where(passed[0], traced(results[n], builder), array_of(old))
                else:
                    x, update, first, *others = map(array_of, original.inputs)
                    held = put(x, update, [where(passed[0], first, -1), *others])
                results[n] = to_value(held, builder)
        values.update(zip(original.outputs, results, strict=True))
        return results

    return rewrite(replace(graph, nodes=tuple(order)), rule, lambda subgraph: subgraph)
