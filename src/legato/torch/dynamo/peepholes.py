"""Two habits of models around attention, each of which would cost a kernel some of its speed."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils._python_dispatch import _disable_current_modes

import legato as lg
from legato import extend
from legato.torch.lowering.interpreter import Scope, example_of, is_random, named_arguments
from legato.torch.lowering.sizes import Sizes, expression

aten = torch.ops.aten
_ATTENTION = ("aten::scaled_dot_product_attention", "legato::scaled_dot_product_attention")
_MOVES = (aten.view, aten._unsafe_view, aten.transpose, aten.permute, aten.clone, aten.alias)
# A larger mask takes too long to compute while compiling.
_MAX_MASK = 1 << 26


def simplify_attention(module: fx.GraphModule) -> None:
    """Change `module` in place. Training graphs keep what their backward reads."""
    pattern_of = functools.cache(functools.partial(_pattern, module))
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.OpOverload) and node.target.name() in _ATTENTION:
            given = named_arguments(node.target, node.args, node.kwargs)
            _take_in_scaling(given)
            mask, queries, keys = given["attn_mask"], given["query"], given["key"]
            pattern = None if mask is None else pattern_of(mask)
            # A mask may broadcast over the queries, and then is not causal.
            whole = pattern == "causal" and all(
                expression(example_of(x).shape[-2]) == example_of(mask).shape[-1]
                for x in (queries, keys)
            )
            if pattern == "open" or whole:
                given |= {"attn_mask": None, "is_causal": given["is_causal"] or whole}
            by_name = {x.name for x in node.target._schema.arguments if x.kwarg_only}
            node.args = tuple(x for name, x in given.items() if name not in by_name)
            node.kwargs = {name: given[name] for name in by_name}


def _take_in_scaling(given: dict[str, Any]) -> None:
    """Queries that were multiplied by a number, as Whisper's are, leave that to `scale`."""
    node = given["query"]
    while len(node.users) == 1 and _only_moves(node):
        node = node.args[0]
    if len(node.users) > 1 or node.target not in (aten.mul.Tensor, aten.mul.Scalar):
        return
    x, factor = node.args
    if type(factor) is not float or type(given["scale"]) is not float or not 0 < factor <= 1:
        return
    shared = given["query"] in (given["key"], given["value"], given["attn_mask"])
    if not shared and example_of(x).dtype == example_of(node).dtype:
        node.replace_all_uses_with(x)
        given["query"] = x if given["query"] is node else given["query"]
        given["scale"] *= factor


def _only_moves(node: fx.Node) -> bool:
    return getattr(node.target, "overloadpacket", None) in _MOVES


def _pattern(module: fx.GraphModule, mask: fx.Node) -> str | None:
    """Whether a mask is "open" or "causal" whatever the arguments are."""
    needed = {mask}
    for node in reversed(module.graph.nodes):
        if node in needed:
            if node.op == "placeholder" or is_random(node) or free_symbols(example_of(node)):
                return None
            needed.update(node.all_input_nodes)
    if example_of(mask).numel() > _MAX_MASK or example_of(mask).ndim < 2:
        return None
    with _disable_current_modes(), extend.untraced(), lg.default_device("reference"):
        scope = Scope(Sizes())
        scope.evaluate(module, (node for node in module.graph.nodes if node in needed))
        values = np.asarray(scope.values[mask])
    seen = values if values.dtype == np.bool_ else values == 0
    if seen.all():
        return "open"
    hidden = ~values if values.dtype == np.bool_ else values == -np.inf
    below = np.tril(np.ones_like(seen))
    return (
        "causal"
        if seen.shape[-2] == seen.shape[-1] and np.where(below, seen, hidden).all()
        else None
    )
