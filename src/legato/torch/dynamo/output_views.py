"""What of a graph's results PyTorch makes itself: views, and arithmetic on sizes.

A view costs a program a copy, and would no longer share memory as PyTorch's own does.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from legato import extend
from legato.torch.dynamo.packing import pack
from legato.torch.lowering.interpreter import example_of
from legato.torch.lowering.sizes import Size, Sizes, hint, inverse, memory_order
from legato.torch.ops.shapes import root_of, viewed_by


class Epilogue:
    """Gives the graph's results from its arguments and the results of its program."""

    def __init__(self, graph: fx.Graph, sizes: Sizes, device: torch.device) -> None:
        #: Those of `computed` that share one buffer, which is the first of the results.
        self.packed = [
            x for node in graph.find_nodes(op="call_function", target=pack) for x in node.args
        ]
        #: What the program must give: each with its axes in the order of their strides.
        self.computed: list[fx.Node] = list(self.packed)
        #: Whether a call needs the values of the dynamic sizes.
        self.needs_sizes = False
        self._sizes, self._device, self._host = sizes, device, fx.Graph()
        self._arguments, self._results, self._values = map(
            self._host.placeholder, ("arguments", "results", "sizes")
        )
        self._places = {node: n for n, node in enumerate(graph.find_nodes(op="placeholder"))}
        self._made: dict[fx.Node, fx.Node] = {}
        self._outputs = set(graph.output_node().all_input_nodes)
        self._shared = Counter(map(root_of, self._outputs))
        self._host.output(list(fx.node.map_arg(graph.output_node().args[0], self._make)))
        self.finish: Callable[[Sequence[Any], Sequence[Any], Mapping[str, int]], list[Any]]
        self.finish = fx.GraphModule({}, self._host).forward

    def _make(self, node: fx.Node) -> fx.Node:
        if node not in self._made:
            self._made[node] = self._new(node)
        return self._made[node]

    def _new(self, node: fx.Node) -> fx.Node:
        host, example = self._host, example_of(node)
        if node in self._places:
            return host.call_function(operator.getitem, (self._arguments, self._places[node]))
        if isinstance(example, torch.SymInt) and (size := self._sizes.find(example)) is not None:
            self.needs_sizes = True
            return host.call_function(_evaluator(size), (self._values,))
        if viewed_by(node) and self._stays_a_view(node):
            return host.create_node(
                node.op, node.target, *fx.node.map_arg((node.args, node.kwargs), self._make)
            )
        if node.target is pack:
            return host.call_function(operator.getitem, (self._results, 0))
        place = len(self.computed) - max(len(self.packed) - 1, 0)
        self.computed.append(node)
        result = host.call_function(operator.getitem, (self._results, place))
        if not isinstance(example, torch.Tensor):
            return host.call_method("item", (result,))
        if example.device != self._device:
            result = host.call_method("to", (result, example.device))
        order = memory_order(example)
        return host.call_method("permute", (result, inverse(order))) if order else result

    def _stays_a_view(self, node: fx.Node) -> bool:
        """A result that is the only view of its memory, and no larger, is better computed."""
        root = root_of(node)
        alone = node in self._outputs and self._shared[root] == 1 and root not in self._places
        return not alone or _count(example_of(node)) > _count(example_of(root))


def _count(example: torch.Tensor) -> int:
    return math.prod(map(hint, example.shape))


def _evaluator(size: Size) -> Callable[[Mapping[str, int]], int]:
    def size_at(values: Mapping[str, int]) -> int:
        return extend.size_at(size, values)

    return size_at
