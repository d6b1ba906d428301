"""Python ints that `torch.compile` has made symbolic: which are sizes, values or constants."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from legato.torch.lowering.interpreter import all_nodes, example_of, is_size_type, named_arguments
from legato.torch.lowering.sizes import bounds, expression

# The arguments that are numbers and that an op computes with as it does with a tensor.
_OPERANDS = {"self", "other", "exponent", "value", "fill_value", "s", "start", "end", "step"}
_OPERANDS |= {"min", "max", "min_val", "max_val"}
# The sizes that choose a kernel.
_GEOMETRY = {"padding", "output_padding", "dilation", "groups", "kernel_size", "num_groups", "step"}
# The other integers that a lowering needs the value of.
_OPTIONS = {"ignore_index", "num_samples"}
_CONVOLUTION = torch.ops.aten.convolution.default


def _symbolic_arguments(module: fx.GraphModule) -> Iterator[tuple[Any, Any, torch.SymInt]]:
    """Each op, an argument of its schema, and a symbolic int that is given for it."""
    for node in all_nodes(module):
        if isinstance(op := node.target, torch._ops.OpOverload):
            given = named_arguments(op, node.args, node.kwargs)
            for argument in op._schema.arguments:
                for leaf in pytree.tree_leaves(given[argument.name]):
                    if isinstance(leaf, fx.Node) and isinstance(example_of(leaf), torch.SymInt):
                        yield op, argument, example_of(leaf)


def has_open_sign(example: Any) -> bool:
    is_data = isinstance(example, torch.SymInt) and has_free_unbacked_symbols(example)
    return bool(is_data and bounds(example)[0] < 0)


def size_symbols(module: fx.GraphModule) -> set[Any]:
    """Those that a shape or a position depends on. Any other is passed as a value.

    So is a position from data, whose sign no guard can settle.
    """
    examples = pytree.tree_leaves([example_of(node) for node in all_nodes(module)])
    sizes = [size for x in examples if isinstance(x, torch.Tensor) for size in x.shape]
    places = [x for _, argument, x in _symbolic_arguments(module) if is_size_type(argument)]
    signed = set(map(expression, filter(has_open_sign, examples)))
    in_shapes = free_symbols([size for size in sizes if isinstance(size, torch.SymInt)])
    return {*in_shapes, *(set(free_symbols(places)) - signed)}


def settle(module: fx.GraphModule) -> None:
    """Have PyTorch guard on the ints that must be constants, and on the sign of each size."""
    for op, argument, number in _symbolic_arguments(module):
        if is_size_type(argument):
            is_stride = argument.name == "stride" and "strided" not in op.__name__
            fixed = is_stride or argument.name in _GEOMETRY | _OPTIONS
        else:
            fixed = argument.name not in _OPERANDS
        if fixed and not has_free_unbacked_symbols(number):
            int(number)
    for node in module.graph.find_nodes(op="call_function", target=_CONVOLUTION):
        list(map(int, example_of(node.args[1]).shape))
    sizes = size_symbols(module)
    for number in map(example_of, module.graph.find_nodes(op="placeholder")):
        if isinstance(number, torch.SymInt) and number.node.expr in sizes:
            has_free_unbacked_symbols(number) or bool(number >= 0)
