"""The op that runs recurrent cells over all their steps, and rewriting a `scan` to it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from legato.compiler.backend import VECTOR_BYTES, Backend
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.elements import op_names, role
from legato.compiler.fusion.strided import has_aligned_rows
from legato.compiler.passes.rewrite import rewrite
from legato.compiler.passes.select import expand
from legato.compiler.passes.simplify import remove_fences, simplify
from legato.compiler.recurrence.cell import Cell, Columns, Matmul, NotACellError, analyze
from legato.compiler.recurrence.code_motion import Fission, split_matmuls
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, TensorType, Value
from legato.ops.core.apply import apply_many, to_value
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.core.markers import prepack, stored
from legato.ops.core.tracing import active_builder, split, types_of
from legato.ops.linalg.matmul import matmul_p
from legato.ops.shape import views
from legato.ops.shape.padding import pad_axis

# What leaves the loop is held for all steps, and a loop may well have been written to save that
# memory. A value may have so many times the elements of the scan's own sequences and results, or
# any number up to so many bytes.
_MAX_GROWTH, _MAX_STACKED_BYTES = 8, 256 << 20


@dataclass(frozen=True)
class Recurrence:
    """A cell with its loop.

    Its operands are the cell's inputs that it reads, and then for each matmul the weights, as
    [outputs, units, inputs, units rounded up to whole vectors].
    """

    cell: Cell
    #: The number of the cell's input that each of the first operands is.
    inputs: tuple[int, ...]
    carried: int
    sliced: int
    results: int
    length: Size
    reverse: bool

    @property
    def operands(self) -> int:
        return len(self.inputs) + len(self.cell.matmuls)


#: Runs its `recurrences` side by side. It has the operands and results of each in turn.
persistent_scan_p = KernelOp(name="persistent_scan")


class ScanAsCell:
    """A `scan` that is a recurrent cell. Making one of any other raises `NotACellError`."""

    def __init__(self, node: Node) -> None:
        carried, sliced = node.params["carried"], node.params["sliced"]
        body = expand(node.params["body"], keep=lambda inner: inner.op is matmul_p)
        body = split_matmuls(simplify(remove_fences(body)), carried)
        self._fission = fission = Fission(simplify(body), carried, sliced)
        step, kept = fission.step, len(fission.kept)
        cell = analyze(step, kept, fission.sliced)
        if not fission.is_possible:
            raise NotACellError("cannot do the rest of the body for all steps at once")
        own = (*body.inputs[carried:][:sliced], *body.outputs[carried:])
        allowed = _MAX_GROWTH * sum(estimate(value.type.size) for value in own)
        for type in fission.stacked_types():
            is_small = dim.at_least(_MAX_STACKED_BYTES, type.nbytes * node.params["length"])
            if not is_small and estimate(type.size) > allowed:
                raise NotACellError("would need too much memory to do the rest for all steps")
        read = {x.input for x in (*cell.reads, *(carry.first for carry in cell.carries))}
        self.recurrence = Recurrence(
            cell,
            tuple(sorted(read)),
            kept,
            fission.sliced,
            len(step.outputs),
            node.params["length"],
            node.params["reverse"],
        )

    def __call__(self, *operands: Array) -> list[Array]:
        """The results of the `scan`."""
        fission, recurrence = self._fission, self.recurrence
        step, stacks = fission.step, fission.start(operands, recurrence.length)
        inputs = [
            *(operands[n] for n in fission.kept),
            *(stacks.get(value).array for value in step.inputs[recurrence.carried :]),
        ]
        cell = recurrence.cell
        weights = (_packed(matmul, inputs, cell.width) for matmul in cell.matmuls)
        last, ys = split(types_of(step.outputs), recurrence.carried)
        stacked = (TensorType((recurrence.length, *y.shape), y.dtype) for y in ys)
        ops = (name for n in step.nodes if role(n) != "view" for name in op_names(n))
        params = {
            "recurrences": (recurrence,),
            "results": (*last, *stacked),
            "ops": ("scan", *dict.fromkeys(ops)),
        }
        given = [*(inputs[n] for n in recurrence.inputs), *weights]
        return fission.finish(stacks, operands, apply_many(persistent_scan_p, given, params))


def _packed(matmul: Matmul, inputs: Sequence[Array], width: int) -> Array:
    def rows_of(columns: Columns, count: int) -> Array:
        matrix = inputs[columns.input] if columns.transposed else inputs[columns.input].T
        if columns.stride:
            return views.narrow(matrix, 0, columns.start, count * width, columns.stride)
        row = views.narrow(matrix, 0, columns.start, 1)
        return views.broadcast_to(row, (count * width, matrix.shape[1]))

    def origin(item: tuple[int, Columns]) -> tuple[int, bool, int, int]:
        number, x = item
        return x.input, x.transposed, x.stride, x.start - number * width * x.stride

    runs = (list(run) for _, run in itertools.groupby(enumerate(matmul.weights), origin))
    joined = views.concat([rows_of(run[0][1], len(run)) for run in runs])
    weights = joined.reshape(len(matmul.outputs), width, len(matmul.inputs), width)
    missing = -width % (VECTOR_BYTES // matmul.dtype.itemsize)
    if not missing and has_aligned_rows(to_value(weights, active_builder())):
        return weights
    return prepack(stored(pad_axis(weights, -1, 0, missing)))


def pair_scans(graph: Graph, backend: Backend) -> Graph:
    """One launch for two recurrences that are independent, as a layer's two directions are.

    Each alone leaves most of the GPU idle.
    """
    if sum(node.op is persistent_scan_p for node in graph.all_nodes()) < 2:
        return graph
    graph = rewrite(graph, lambda *_: None, functools.partial(pair_scans, backend=backend))
    while paired := _with_a_pair(graph, backend):
        graph = paired
    return graph


def _with_a_pair(graph: Graph, backend: Backend) -> Graph | None:
    scans = (node for node in graph.nodes if node.op is persistent_scan_p)
    single = [node for node in scans if len(node.params["recurrences"]) == 1]
    for first, second in itertools.pairwise(single):
        waiting = graph.downstream(first.outputs)
        params = {name: first.params[name] + second.params[name] for name in first.params}
        params["ops"] = tuple(dict.fromkeys(params["ops"]))
        inputs = first.inputs + second.inputs
        both = Node(persistent_scan_p, inputs, params, params["results"], first.source)
        if waiting.isdisjoint(second.inputs) and backend.select(both):
            return _replaced(graph, first, second, both)
    return None


def _replaced(graph: Graph, first: Node, second: Node, both: Node) -> Graph:
    """`graph` with `both` where `second` was, and what needs `first` no earlier than that."""
    waiting = graph.downstream(first.outputs)
    head, (_, *tail) = split(graph.nodes, graph.nodes.index(second))
    late = [node for node in head if node is not first and not waiting.isdisjoint(node.outputs)]
    early = [node for node in head if waiting.isdisjoint(node.outputs)]
    results: list[Value] = []

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        if original is both:
            results.extend(node.outputs)
        elif original in (first, second):
            return split(results, len(first.outputs))[original is second]
        return None

    nodes = (*early, both, first, second, *late, *tail)
    return rewrite(Graph(graph.inputs, nodes, graph.outputs, graph.guards), rule, lambda x: x)
