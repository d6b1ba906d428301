"""Comparing with eager PyTorch, node by node.

Each node gets PyTorch's own inputs, since a model may amplify rounding without any fault.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

import legato as lg
from legato.extend import NodeCheck, difference
from legato.torch.export import pt2
from legato.torch.export.exported import Interface, stored_tensors
from legato.torch.lowering.interpreter import Scope, all_nodes, describe, example_of, is_random
from legato.torch.lowering.sizes import Sizes, expression
from legato.torch.ops.shapes import root_of
from legato.torch.tensors import to_array


def check(
    exported_program: pt2.Source, inputs: Mapping[str, Any], *, device: str | None = None
) -> Iterator[NodeCheck]:
    """For each op of the outermost graph that gives tensors, how far legato differs from PyTorch.

    `inputs` has the arguments of the program that `load` would give, by name.
    """
    program = pt2.read(exported_program)
    interface, graph = Interface(program), program.graph
    for name in sorted(interface.nodes.keys() - inputs.keys()):
        raise lg.ArgumentError(f"the input {name} is missing")
    given = {name: inputs[name] for name in interface.nodes}
    stored = stored_tensors(program)
    values = {x: stored.get(x.name, example_of(x)) for x in graph.find_nodes(op="placeholder")}
    for node, x in zip(lg.tree.leaves(interface.nodes), lg.tree.leaves(given), strict=True):
        values[node] = _as_argument(x, example_of(node))
    with lg.default_device(device) as name:
        pass
    runner = fx.Interpreter(program.graph_module)
    runner.env, sizes = values, Sizes()
    for node in graph.nodes:
        if node.op in ("get_attr", "call_function"):
            values[node] = _run(runner, node)
        _learn_sizes(sizes, example_of(node), values.get(node))
        is_op = node.op == "call_function" and hasattr(node.target, "namespace")
        if is_op and _tensors(values[node]):
            error, note = _compare(node, values, sizes, name)
            yield NodeCheck(name=describe(node), op=node.target.__name__, error=error, note=note)


def _as_argument(x: Any, example: Any) -> Any:
    if not isinstance(example, Tensor):
        return np.asarray(x).item()
    return torch.from_dlpack(lg.asarray(x, device="reference")).to(example.device)


def _run(runner: fx.Interpreter, node: fx.Node) -> Any:
    try:
        with torch.no_grad():
            return runner.run_node(node)
    except (RuntimeError, IndexError) as error:
        raise lg.ArgumentError(f"PyTorch cannot run {describe(node)}: {error}") from error


def _learn_sizes(sizes: Sizes, example: Any, value: Any) -> None:
    """Here every size is a number, and each node is compiled for it."""
    for traced, real in zip(pytree.tree_leaves(example), pytree.tree_leaves(value), strict=False):
        pairs = zip(traced.shape, real.shape, strict=True) if isinstance(real, Tensor) else ()
        for size, length in [(traced, real)] if isinstance(traced, torch.SymInt) else pairs:
            if getattr(expression(size), "is_Symbol", False):
                sizes[expression(size)] = length


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, Tensor)]


def _compare(
    node: fx.Node, values: Mapping[Any, Any], sizes: Sizes, device: str
) -> tuple[float, str]:
    bodies = [values[x] for x in node.all_input_nodes if isinstance(values[x], fx.GraphModule)]
    if any(map(is_random, [node, *(inner for body in bodies for inner in all_nodes(body))])):
        return 0, "skipped: it is random"
    if "empty" in node.target.__name__:
        return 0, "skipped: its values are not defined"
    needed = [*node.all_input_nodes, *map(root_of, node.all_input_nodes[:1])]
    operands = [x for x in needed if isinstance(values[x], Tensor)]

    def function(*arrays: lg.Array) -> list[Any]:
        scope = Scope(Sizes(sizes))
        scope.values.update(
            {x: values[x] for x in needed} | dict(zip(operands, arrays, strict=True))
        )
        return lg.tree.leaves(scope.compute(node))

    try:
        arrays = [to_array(values[x], device) for x in operands]
        ours = lg.jit(function, device=device)(*arrays)
        theirs = [
            to_array(torch.as_tensor(x), "reference") for x in pytree.tree_leaves(values[node])
        ]
        return difference(ours, theirs)
    except lg.Error as error:
        return np.inf, error.message
