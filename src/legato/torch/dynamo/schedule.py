"""Dividing a graph into stages: programs, and between them the ops that PyTorch runs.

Stages are numbered in the order that they run. PyTorch has the even ones, and each odd one is a
program. There are as few as the dependencies allow, and within that each node stays near its place
in the graph, which is what keeps few tensors alive and a checkpoint's recomputation late.

A view or a constant belongs to no stage. Each stage that reads one makes it again, so a program
fuses it, and an op of PyTorch's gets the strides that it was traced with.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from legato.torch.dynamo.fallback import is_collective, is_custom, is_strided
from legato.torch.dynamo.packing import unpack
from legato.torch.lowering.interpreter import example_of, is_assertion, is_random
from legato.torch.lowering.sizes import Expr, expression
from legato.torch.ops.numbers import KINDS
from legato.torch.ops.shapes import viewed_by

aten = torch.ops.aten


class Source(NamedTuple):
    """Where a symbol's value is first seen: a number, or what a method of a tensor gives."""

    node: fx.Node
    method: str | None = None
    arguments: tuple[int, ...] = ()


class Schedule:
    def __init__(self, graph: fx.Graph, fallbacks: Collection[fx.Node]) -> None:
        self._fallbacks = set(fallbacks)
        self.sources: dict[Expr, Source] = {}
        #: Those of the symbols in a node's type that have a source by then.
        self.symbols: dict[fx.Node, set[Expr]] = {}
        #: For a node of a stage, itself. For a view or a constant, those that it is made from.
        self.anchors: dict[fx.Node, set[fx.Node]] = {}
        #: For each node of a stage, in the graph's order, those that must run before it.
        self._needs: dict[fx.Node, set[fx.Node]] = {}
        self._in_pytorch: set[fx.Node] = set()
        live = _live(graph, self._fallbacks)
        for node in (x for x in graph.nodes if x in live or x.op == "placeholder"):
            self._add(node)
        self._keep_order()
        self.stages = self._place(list(self._needs))

    def _add(self, node: fx.Node) -> None:
        numbers = list(_symbolic_numbers(node))
        for expr, source in numbers:
            if expr.is_Symbol:
                self.sources.setdefault(expr, source)
        self.symbols[node] = {s for x, _ in numbers for s in x.free_symbols if s in self.sources}
        read = {*node.all_input_nodes, *(self.sources[s].node for s in self.symbols[node])}
        needs = {anchor for x in read - {node} for anchor in self.anchors[x]}
        if self._is_made_again(node):
            self.anchors[node] = needs
            return
        self.anchors[node], self._needs[node] = {node}, needs
        if node.target is operator.getitem:
            in_pytorch = node.args[0] in self._in_pytorch
        else:
            in_pytorch = node.op == "placeholder" or node.target is unpack
            in_pytorch |= _is_arithmetic(node) and needs <= self._in_pytorch
        if in_pytorch or node in self._fallbacks:
            self._in_pytorch.add(node)

    def _is_made_again(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] not in self._needs
        return node.op == "get_attr" or bool(viewed_by(node) and node not in self._fallbacks)

    def _keep_order(self) -> None:
        """Ranks may divide their graphs differently, and must still meet at the same collective."""
        last: set[fx.Node] = set()
        for node in filter(self._fallbacks.__contains__, self._needs):
            is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
            if is_collective(node) or is_custom(node) or is_random(node) or is_higher_order:
                self._needs[node] |= last
                last = {node}

    def _place(self, nodes: list[fx.Node]) -> dict[fx.Node, int]:
        def first_from(stage: int, node: fx.Node) -> int:
            return stage + (stage + (node not in self._in_pytorch)) % 2

        def last_until(stage: int, node: fx.Node) -> int:
            return stage - (stage + (node not in self._in_pytorch)) % 2

        def earliest(node: fx.Node, stages: dict[fx.Node, int]) -> int:
            return first_from(max(map(stages.__getitem__, self._needs[node]), default=0), node)

        stages: dict[fx.Node, int] = {}
        for node in nodes:
            stages[node] = earliest(node, stages)
        end = max(stages.values(), default=0)
        latest = dict.fromkeys(nodes, end + end % 2)
        for node in reversed(nodes):
            latest[node] = last_until(latest[node], node)
            for x in self._needs[node]:
                latest[x] = min(latest[x], latest[node])
        reached = 0
        for node in nodes:
            if node.target is operator.getitem:
                stages[node] = stages[node.args[0]]
            elif node.op == "placeholder" or _is_arithmetic(node):
                stages[node] = earliest(node, stages)
            else:
                wanted = max(earliest(node, stages), first_from(reached, node))
                stages[node] = min(wanted, latest[node])
                reached = max(reached, stages[node])
        return stages


def _live(graph: fx.Graph, fallbacks: Collection[fx.Node]) -> set[fx.Node]:
    """With those that first give a symbol's value, which a node can use without naming them."""
    live, seen = {*graph.output_node().all_input_nodes, *fallbacks}, set[Expr]()
    for node in graph.nodes:
        symbols = {expr for expr, _ in _symbolic_numbers(node) if expr.is_Symbol}
        if is_assertion(node) or symbols - seen:
            live.add(node)
        seen |= symbols
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.all_input_nodes)
    return live


def _is_arithmetic(node: fx.Node) -> bool:
    """Whether it only works on numbers that the host has without waiting for a GPU."""
    if node.target is aten._local_scalar_dense.default:
        return bool(example_of(node.args[0]).is_cpu)
    is_number = isinstance(example_of(node), (*KINDS, int, float))
    return is_number or node.target is aten._assert_scalar.default


def _symbolic_numbers(node: fx.Node) -> Iterator[tuple[Expr, Source]]:
    example = example_of(node)
    found: list[tuple[Any, Source]] = [(example, Source(node))]
    if isinstance(example, Tensor) and not example.is_nested:
        found = [(n, Source(node, "size", (axis,))) for axis, n in enumerate(example.shape)]
        if is_strided(example):
            found += [(n, Source(node, "stride", (x,))) for x, n in enumerate(example.stride())]
            found.append((example.storage_offset(), Source(node, "storage_offset")))
    for number, source in found:
        if isinstance(number, torch.SymInt) and not isinstance(expr := expression(number), int):
            yield expr, source
