"""Finding the elementwise values that a template's epilogue could store in place of its result."""

from collections import Counter
from collections.abc import Mapping

from legato.compiler.backend import Implementation, Template
from legato.compiler.fusion.elements import role
from legato.ir import dim, dtypes
from legato.ir.graph import Node, Value
from legato.ops.shape.views import reshape_p, slice_p, transpose_p

# So many ops before a value are looked at.
_MAX_OPS = 32


def ends_epilogue(
    value: Value, uses: Mapping[Value, int], implementations: Mapping[Node, Implementation | None]
) -> bool:
    """Whether `value` is all that is made of a template's result, and no wider than its steps."""
    steps, found = [value], Counter[Value]()
    for step in steps:
        node, size = step.node, step.type.size
        if node is None or len(steps) > _MAX_OPS:
            continue
        if step.type.dtype != dtypes.bool_ and step.type.dtype.itemsize < value.type.dtype.itemsize:
            return False
        if isinstance(template := implementations.get(node), Template):
            is_paired = template.pairs and dim.same(size, 2 * value.type.size)
            # The transposes around the halves of a gate cancel. Others would move its stores.
            is_moved = any(x.node and x.node.op is transpose_p for x in steps)
            return is_paired or (dim.same(size, value.type.size) and not is_moved)
        if role(node) == "map" or node.op in (reshape_p, slice_p, transpose_p):
            for operand in node.inputs:
                found[operand] += 1
                if found[operand] == uses[operand] and dim.at_least(operand.type.size, size):
                    steps.append(operand)
    return False
