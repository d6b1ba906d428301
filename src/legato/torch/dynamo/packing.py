"""Saving one buffer for the backward, in place of a tensor for each activation.

Each tensor costs the host tens of microseconds, to allocate, view, save and check. A model that
breaks into a graph for each layer would spend longer on that than the GPU does on the layer.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, fx

from legato.torch.lowering.interpreter import all_nodes, example_of
from legato.torch.lowering.sizes import inverse, memory_order
from legato.torch.ops.shapes import root_of, viewed_by
from legato.torch.tensors import main_device, packed_offsets

# PyTorch's allocator could not fit a larger buffer into the gaps that other tensors leave.
_MAX_BYTES = 512 << 20
_UNCHECKED = "saved_tensor_with_no_vc_check"


def pack(*tensors: Tensor) -> Tensor:
    """Stands last in a forward. The program stores each of `tensors` straight into the buffer."""
    raise NotImplementedError("only legato's backend runs a forward that packs")


def unpack(
    buffer: Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int], axes: Sequence[int]
) -> Tensor:
    """Stands first in a backward, whose program reads the tensor where it lies."""
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    return buffer[offset : offset + nbytes].view(dtype).view(shape).permute(axes)


def pack_saved(
    forward: fx.Graph, backward: fx.Graph, readers: Mapping[int, fx.Node], results: int
) -> None:
    """`readers` has the backward's argument for each saved output, which follow the `results`."""
    output = forward.output_node()
    outputs = list(output.args[0])
    stored = _choose(forward, outputs, list(readers), results)
    # A hook is owed the tensors themselves, which it may round or move.
    if len(stored) < 2 or torch._C._autograd._top_saved_tensors_default_hooks(True):
        return
    nodes = list(dict.fromkeys(stored.values()))
    *offsets, nbytes = packed_offsets(map(_nbytes, nodes))
    first, example = min(stored), example_of(nodes[0])
    with forward.inserting_before(output):
        packed = forward.call_function(pack, tuple(nodes))
    with backward.inserting_before(readers[first]):
        buffer = backward.placeholder("packed")
    with example.fake_mode:
        value = example.new_empty(nbytes, dtype=torch.uint8)
    # It takes the place of the first, among the tensors whose versions autograd checks or not.
    packed.meta = {"val": value, _UNCHECKED: outputs[first].meta.get(_UNCHECKED, False)}
    buffer.meta = {"val": value}

    copies: dict[fx.Node, fx.Node] = {}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = backward.node_copy(node, copy)
        return copies[node]

    with backward.inserting_before(next(x for x in backward.nodes if x.op != "placeholder")):
        for node, offset in zip(nodes, offsets, strict=True):
            example = example_of(node)
            order = memory_order(example) or range(example.ndim)
            layout = offset, example.dtype, [example.shape[n] for n in order], list(inverse(order))
            copies[node] = backward.call_function(unpack, (buffer, *layout))
            copies[node].meta = {"val": example}
        for place in stored:
            readers[place].replace_all_uses_with(copy(outputs[place]))
    for place in stored:
        backward.erase_node(readers[place])
    outputs[first] = packed
    output.args = (tuple(x for n, x in enumerate(outputs) if n == first or n not in stored),)


def _choose(
    forward: fx.Graph, outputs: Sequence[fx.Node], saved: Sequence[int], results: int
) -> dict[int, fx.Node]:
    """For the places of the outputs to pack, what is stored: itself, or what it is a view of."""
    examples = map(example_of, all_nodes(forward.owning_module))
    device = main_device(x.device for x in examples if isinstance(x, Tensor))
    shared = {root_of(x) for x in outputs[:results] if isinstance(x, fx.Node)}
    views: dict[fx.Node, list[int]] = {}
    for place in saved:
        root, example = root_of(outputs[place]), example_of(outputs[place])
        if isinstance(example, Tensor) and root.op == "call_function" and root not in shared:
            views.setdefault(root, []).append(place)
    candidates = []
    for root, places in views.items():
        chain = [x for place in places for x in _chain(outputs[place])]
        if all(map(_is_static, chain)) and example_of(root).device == device:
            is_part = len(places) == 1 and _nbytes(chain[0]) < _nbytes(root)
            candidates.append((chain[0] if is_part else root, places))
    candidates.sort(key=lambda x: _nbytes(x[0]))
    totals = itertools.accumulate(_nbytes(node) for node, _ in candidates)
    fitting = (x for x, total in zip(candidates, totals, strict=True) if total <= _MAX_BYTES)
    return {place: node for node, places in fitting if _nbytes(node) for place in places}


def _chain(node: fx.Node | None) -> Iterator[fx.Node]:
    """`node`, and all that it is a view of."""
    while node is not None:
        yield node
        node = viewed_by(node)


def _is_static(node: fx.Node) -> bool:
    example = example_of(node)
    tensors = example if isinstance(example, list | tuple) else [example]
    sizes = (n for x in tensors for n in (*x.shape, *x.stride()))
    has_sizes = viewed_by(node) is not None and len(node.all_input_nodes) > 1
    return not has_sizes and all(isinstance(n, int) for n in sizes)


def _nbytes(node: fx.Node) -> int:
    example = example_of(node)
    return int(example.numel() * example.element_size())
