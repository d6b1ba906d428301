"""Keeping channels last (NHWC) in what the forward saves for the backward.

Only the two programs see those tensors, so they need not have the strides that eager PyTorch gives
them. With those, each of a convolution's would be transposed once in each program.
"""

from __future__ import annotations

import torch
from torch import Tensor, fx

from legato.torch.lowering.interpreter import example_of
from legato.torch.lowering.sizes import hint
from legato.torch.ops.shapes import root_of

aten = torch.ops.aten
# Fewer channels fill too little of a vector.
_MIN_CHANNELS = 8
# These leave each element in its place, but lack the tag of a pointwise op.
_IN_PLACE = (aten._to_copy.default, aten.glu.default)


def keep_channels_last(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """The first `results` outputs of `forward` are the user's, and the others are saved."""
    nodes = [*forward.graph.nodes, *backward.graph.nodes]
    if any("as_strided" in str(node.target) for node in nodes):
        return
    outputs = forward.graph.output_node().args[0]
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    saved = [x for x in outputs[results:] if isinstance(x, fx.Node) and x.name in readers]
    # A view is made by PyTorch, from the memory of another result.
    fixed = {root_of(x) for x in outputs if isinstance(x, fx.Node) and root_of(x) is not x}
    fixed.update(x for x in outputs[:results] if isinstance(x, fx.Node))
    fixed.update(map(root_of, backward.graph.output_node().all_input_nodes))
    names, following = {x.name for x in fixed}, _following_convolutions(forward.graph)
    for node in saved:
        if node in following and node.name not in names:
            example = example_of(node)
            with example.fake_mode:
                last = example.new_empty(example.movedim(1, -1).shape).movedim(-1, 1)
            for side in (node, readers[node.name]):
                side.meta = side.meta | {"val": last}


def _following_convolutions(graph: fx.Graph) -> set[fx.Node]:
    """The results of convolutions, and what elementwise ops and group norms make of them."""
    found = set[fx.Node]()
    for node in graph.nodes:
        example = example_of(node)
        if not isinstance(example, Tensor) or example.ndim < 3 or not example.is_cuda:
            continue
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        keeps = is_pointwise or node.target in _IN_PLACE or "group_norm" in str(node.target)
        follows = keeps and not found.isdisjoint(node.all_input_nodes)
        is_wide = hint(example.shape[1]) >= _MIN_CHANNELS
        if is_wide and (follows or node.target is aten.convolution.default):
            found.add(node)
    return found
