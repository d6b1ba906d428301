"""Which constants are computed on the host at import. The rest become part of the program.

Every folded constant is held until the trace ends, so a chain of them has a budget.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from legato.onnx.importer.graphs import Node
from legato.onnx.importer.values import SMALL, Symbolic, Wire, is_known, unrounded
from legato.onnx.limits import Budget, element_count
from legato.onnx.ops.elementwise import ELEMENTWISE

# The ops that may copy large constants on the host.
_COPYING = {"Cast", "CastLike", "Concat", "DequantizeLinear", "Flatten", "Gather", "NonZero"}
_COPYING |= {"Reshape", "Tile", "com.microsoft.DequantizeLinear"}
# The most elements that small operands are broadcast or padded to.
_MAX_FOLDED = SMALL * SMALL


def affordable(
    node: Node, operands: Sequence[Wire | None], budget: Budget
) -> Sequence[Wire | None]:
    """`operands`, with those on the device that the host should not make another copy of."""
    if node.op not in _COPYING or node.attributes.get("packs"):
        return operands
    known = [x.value for x in operands if x and is_known(x.value)]
    count = sum(math.prod(x.shape) for x in known)
    if count <= SMALL:
        return operands
    if node.op == "Concat" and any(isinstance(x, Symbolic) for x in known):
        return [x and Wire(unrounded(x.value)) for x in operands]
    if sum(math.prod(x.shape) * x.dtype.itemsize for x in known) <= budget.host_bytes:
        return operands
    data = len(operands) if node.op == "Concat" else 1
    return [*(x and Wire(unrounded(x.value)) for x in operands[:data]), *operands[data:]]


def is_small(node: Node, operands: Sequence[Any], budget: Budget) -> bool:
    """Whether arithmetic on these constants is cheap enough to do at once."""
    if any(element_count(x.shape) > SMALL for x in operands):
        return False
    count = max((element_count(x.shape) for x in operands), default=1)
    if node.op in ELEMENTWISE:
        columns = itertools.zip_longest(*(x.shape[::-1] for x in operands), fillvalue=1)
        count = element_count(list(map(max, columns)))
    elif node.op == "Pad":
        pads = operands[1].tolist() if len(operands) > 1 else node.attributes.get("pads", ())
        count *= math.prod(1 + abs(width) for width in pads)
    elif node.op == "GatherND":
        count = math.prod(element_count(x.shape) for x in operands)
    return count <= SMALL or count <= min(_MAX_FOLDED, budget.host_bytes)


def new_bytes(results: Sequence[Any], operands: Sequence[Any]) -> int:
    """The memory that large constants among `results` take, if they are no views of `operands`."""
    old = [x for x in operands if isinstance(x, np.ndarray)]
    large = (x for x in results if isinstance(x, np.ndarray) and x.size > SMALL)
    return sum(x.nbytes for x in large if old and not any(np.may_share_memory(x, y) for y in old))
