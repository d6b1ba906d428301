"""Guards that keep a graph to the arguments for which its arithmetic is Python's.

A program has 64-bit integers, and floats that give infinity or NaN where Python raises. A call that
breaks a guard is traced again, which raises as Python does or makes its numbers constants.
"""

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, has_free_unbacked_symbols

from legato.torch.lowering.interpreter import DIVISIONS, all_nodes
from legato.torch.lowering.sizes import hint

_SYMBOLIC = (torch.SymInt, torch.SymFloat)
_GROWING = (operator.add, operator.sub, operator.mul)
_BITWISE = (operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift)
_OPERATORS = (*DIVISIONS, *_GROWING, *_BITWISE, operator.pow)
# Augmented assignments, which are the same on numbers.
_PLAIN = {getattr(operator, f"i{f.__name__.rstrip('_')}"): f for f in _OPERATORS}


def guard_arithmetic(module: fx.GraphModule) -> None:
    """Takes Dynamo's graph, since AOTAutograd turns arithmetic on floats into that on tensors."""
    examples = [_example(node) for node in module.graph.find_nodes(op="placeholder")]
    tensors = [x for x in examples if isinstance(x, torch.Tensor)]
    axes = {symbol for x in tensors for symbol in free_symbols(x.shape)}
    for node in all_nodes(module):
        result, target = _example(node), _PLAIN.get(node.target, node.target)
        operands = list(map(_example, node.args))
        numbers = [x for x in (result, *operands) if isinstance(x, _SYMBOLIC)]
        if not isinstance(result, _SYMBOLIC) or has_free_unbacked_symbols(numbers):
            continue
        # Asking PyTorch for the truth of a comparison is what makes the guard.
        if target in DIVISIONS:
            # A size can be divided only by one whose sign is known.
            if operands[1] != 0 and isinstance(operands[1], torch.SymInt):
                bool(operands[1] > 0)
        elif target in (math.sqrt, torch._sym_sqrt):
            bool(operands[0] >= 0)
        elif target is operator.pow and isinstance(result, torch.SymFloat):
            bool(operands[1] >= 0) or bool(operands[0] != 0)
        is_integer = all(isinstance(x, int | torch.SymInt) for x in (result, *operands))
        if is_integer and target in _OPERATORS and not _fits(target, result, operands, axes):
            # Python computes it then. PyTorch would take a large power for infinity.
            node.args = tuple(map(int, operands))
            node.meta["example_value"] = target(*node.args)
            node.graph.owning_module.recompile()


def _example(argument: Any) -> Any:
    return argument.meta.get("example_value") if isinstance(argument, fx.Node) else argument


def _fits(target: Any, result: Any, operands: list[Any], axes: set[Any]) -> bool:
    """Whether an integer stays in 64 bits. Sums and products of tensors' sizes are taken to."""
    if any(isinstance(x, int) and not -(2**63) <= x < 2**63 for x in operands):
        return False
    if target in (operator.pow, operator.lshift):
        # PyTorch cannot guard on a power whose exponent is symbolic, so each operand gets a bound.
        base, count = operands
        if isinstance(count, int):
            most = count
            bits = 62 // max(count, 1) if target is operator.pow else 62 - count
        else:
            bits = max(abs(hint(base)) - 1, 1).bit_length()
            most = 62 // bits if target is operator.pow else 62 - bits
        return bits >= 0 and bool(-(2**bits) <= base <= 2**bits and count <= most)
    if target in _GROWING and not free_symbols(result) <= axes:
        return bool(-(2**63) <= result < 2**63)
    return True
