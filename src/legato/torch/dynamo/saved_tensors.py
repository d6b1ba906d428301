"""The form in which the forward saves tensors for the backward.

Only the two programs see those, so they need not have the dtypes and strides of eager PyTorch's.
"""

from __future__ import annotations

import operator

import torch
from torch import Tensor, fx

from legato.torch.dynamo.packing import pack_saved
from legato.torch.lowering.interpreter import example_of
from legato.torch.lowering.sizes import hint
from legato.torch.ops.shapes import root_of

aten = torch.ops.aten
# Fewer channels fill too little of a vector.
_MIN_CHANNELS = 8
# A node's place among the forward, the backward and checkpointed regions.
_REGION = ("partitioner_tag", "recompute", "ac_graph_id")
# These leave each element in its place, but lack the tag of a pointwise op.
_IN_PLACE = (aten._to_copy.default, aten.detach.default, aten.glu.default, operator.getitem)


def merge_equal_casts(joint: fx.GraphModule) -> None:
    """Autocast narrows an activation anew for each of Q, K and V, which would each save theirs."""
    results = set(map(root_of, joint.graph.output_node().all_input_nodes))
    seen: dict[object, fx.Node] = {}
    for node in joint.graph.find_nodes(op="call_function", target=aten._to_copy.default):
        if node.kwargs.keys() == {"dtype"} and node not in results:
            key = node.args[0], node.kwargs["dtype"], *map(node.meta.get, _REGION)
            if (first := seen.setdefault(key, node)) is not node:
                node.replace_all_uses_with(first)
                joint.graph.erase_node(node)


def choose_saved_forms(forward: fx.GraphModule, backward: fx.GraphModule, results: int) -> None:
    """The first `results` outputs of `forward` are the user's, and the others are saved."""
    if any("as_strided" in str(x.target) for x in (*forward.graph.nodes, *backward.graph.nodes)):
        return
    output = forward.graph.output_node()
    outputs = list(output.args[0])
    readers = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    tensors = [x for x in outputs if isinstance(x, fx.Node)]
    # The user may change these, or PyTorch makes a view of them.
    fixed = {root_of(x).name for x in tensors if x in outputs[:results] or root_of(x) is not x}
    fixed.update(root_of(x).name for x in backward.graph.output_node().all_input_nodes)
    following = _following_convolutions(forward.graph)
    saved = {
        n: readers[x.name] for n, x in enumerate(outputs) if n >= results and x.name in readers
    }
    free = {
        place: readers[node.name]
        for place, node in enumerate(outputs)
        if node in tensors and node.name in readers and node.name not in fixed
    }
    for place, reader in free.items():
        source = _before_widening(outputs[place])
        if source and root_of(source).op != "placeholder" and root_of(source).name not in fixed:
            outputs[place] = source
            _widen_on_reading(reader, example_of(source))
    # What was widened may be a view, which needs the strides that its root was traced with.
    following -= {root_of(outputs[n]) for n in free if root_of(outputs[n]) is not outputs[n]}
    for place, reader in free.items():
        if (node := outputs[place]) in following:
            example = example_of(node)
            with example.fake_mode:
                last = example.new_empty(example.movedim(1, -1).shape).movedim(-1, 1)
            for side in (node, reader):
                side.meta = side.meta | {"val": last}
    output.args = (tuple(outputs),)
    forward.graph.eliminate_dead_code(lambda x: x.target is not aten._to_copy.default)
    pack_saved(forward.graph, backward.graph, saved, results)
    forward.recompile()
    backward.recompile()


def _before_widening(node: fx.Node) -> fx.Node | None:
    """Autocast widens the input of a norm, which then would be saved with twice its bytes."""
    if node.target is not aten._to_copy.default or example_of(node).dtype != torch.float32:
        return None
    narrow, wide = example_of(node.args[0]), example_of(node)
    is_half = narrow.dtype in (torch.float16, torch.bfloat16)
    return node.args[0] if is_half and narrow.device == wide.device else None


def _widen_on_reading(reader: fx.Node, narrow: Tensor) -> None:
    graph = reader.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        wide = graph.call_function(aten._to_copy.default, (reader,), {"dtype": torch.float32})
    reader.replace_all_uses_with(wide, lambda user: user is not wide)
    wide.meta, reader.meta = reader.meta, reader.meta | {"val": narrow}


def _following_convolutions(graph: fx.Graph) -> set[fx.Node]:
    """The results of a GPU's convolutions, and what elementwise ops and norms make of them.

    Those have channels last (NHWC). Saved otherwise, each would be transposed in both programs.
    """
    found = set[fx.Node]()
    for node in graph.nodes:
        example = example_of(node)
        if "batch_norm" in str(node.target) and node.args[0] in found:
            found.add(node)
        if not isinstance(example, Tensor) or example.ndim < 3 or not example.is_cuda:
            continue
        is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        keeps = is_pointwise or node.target in _IN_PLACE or "group_norm" in str(node.target)
        follows = keeps and not found.isdisjoint(node.all_input_nodes)
        is_wide = hint(example.shape[1]) >= _MIN_CHANNELS
        if is_wide and (follows or node.target is aten.convolution.default):
            found.add(node)
    return found
