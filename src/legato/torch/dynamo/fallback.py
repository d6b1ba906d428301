"""Which of a graph's nodes run in PyTorch, and telling the user so."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

import legato as lg
from legato.torch.dynamo.callers import caller
from legato.torch.lowering.interpreter import all_nodes, describe, example_of
from legato.torch.lowering.registry import lowering_of
from legato.torch.tensors import DTYPES

aten = torch.ops.aten
_COLLECTIVES = ("_c10d_functional", "c10d_functional", "_c10d_functional_autograd", "_dtensor")
_BUILT_IN = ("aten", "prims", "legato")
# These read no tensor's elements, so its dtype and layout do not matter.
_INDIFFERENT = (
    operator.getitem,
    aten.sym_size.int,
    aten.sym_numel.default,
    aten._assert_tensor_metadata.default,
)
#: The one op of legato's own that has no lowering, and is no news to the user.
ORDER_OF_LENGTHS = "order_of_lengths"
_reported: set[frozenset[str]] = set()


def unsupported(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes that no program can hold. A branch or loop is one if it holds any."""
    return [node for node in module.graph.nodes if any(_causes(node))]


def _causes(node: fx.Node) -> Iterator[tuple[str, fx.Node]]:
    """The name of each thing that legato lacks for `node`, and the node that needs it."""
    if node.op != "call_function" or node.target in _INDIFFERENT:
        return
    if not lowering_of(node.target):
        yield _name(node), node
    elif kind := _lacked_kind(node):
        yield f"{_name(node)} of {kind.removeprefix('torch.')}", node
    for body in filter(None, map(subgraph_of, node.all_input_nodes)):
        for inner in body.graph.nodes:
            yield from _causes(inner)


def _lacked_kind(node: fx.Node) -> str | None:
    """The first kind of tensor that it reads or gives, and that no program can."""
    examples = pytree.tree_leaves([example_of(x) for x in (node, *node.all_input_nodes)])
    for x in filter(torch.is_tensor, examples):
        if x.is_nested or x.is_meta:
            return "nested tensors" if x.is_nested else "meta tensors"
        if x.layout != torch.strided or x.dtype not in DTYPES:
            return str(x.layout if x.dtype in DTYPES else x.dtype)
    return None


def is_strided(tensor: Tensor) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_nested)


def subgraph_of(node: fx.Node) -> fx.GraphModule | None:
    found = node.op == "get_attr" and operator.attrgetter(node.target)(node.graph.owning_module)
    return found if isinstance(found, fx.GraphModule) else None


def _op_of(node: fx.Node) -> Any:
    """For `auto_functionalized` and `with_effects`, the op that they wrap."""
    wrapped = (x for x in node.args[:2] if isinstance(x, torch._ops.OperatorBase))
    return next(wrapped, node.target)


def _name(node: fx.Node) -> str:
    op = _op_of(node)
    name, namespace = getattr(op, "__name__", str(op)), getattr(op, "namespace", None)
    return f"{namespace}.{name}" if namespace else name


def is_collective(node: fx.Node) -> bool:
    return getattr(_op_of(node), "namespace", None) in _COLLECTIVES


def is_custom(node: fx.Node) -> bool:
    """Whether it is a library's or the user's op, which may draw or communicate unannounced."""
    op = _op_of(node)
    return isinstance(op, torch._ops.OpOverload) and op.namespace not in _BUILT_IN + _COLLECTIVES


def holds_ops_of_ours(module: fx.GraphModule) -> bool:
    return any(getattr(x.target, "namespace", None) == "legato" for x in all_nodes(module))


def _first_uses(nodes: Iterable[fx.Node]) -> dict[str, str]:
    uses: dict[str, str] = {}
    for node in nodes:
        # One with no cause was declined by its lowering.
        for name, cause in list(_causes(node)) or [(_name(node), node)]:
            uses.setdefault(name, f"{name} at {describe(cause)}")
    uses.pop(f"legato.{ORDER_OF_LENGTHS}.default", None)
    return uses


def refuse(nodes: Iterable[fx.Node]) -> None:
    if uses := _first_uses(nodes):
        listing = ", ".join(uses.values())
        raise lg.CompileError(f"legato does not support these PyTorch ops: {listing}")


def report(nodes: Iterable[fx.Node]) -> None:
    """Warn once of each set of ops, however many graphs have it."""
    uses = _first_uses(nodes)
    if uses and frozenset(uses) not in _reported:
        message = f"legato runs these ops in PyTorch: {', '.join(uses.values())}"
        warnings.warn(message, RuntimeWarning, stacklevel=caller()[0])
        _reported.add(frozenset(uses))
