"""Finding legato's own ops where a model has spelled them out, so that they reach their kernels."""

from typing import Any

from legato.compiler.passes.pattern import Rules
from legato.compiler.recognition import attention, gelu_norms, sdpa
from legato.ir import dim, dtypes
from legato.ir.builder import current_builder
from legato.ir.graph import Value
from legato.ops.core.apply import to_value, traced
from legato.ops.core.array import Array

_RULES = Rules([*gelu_norms.RULES, *attention.RULES, *sdpa.RULES], changes_rounding=True)


def recognize(x: Array, *, narrow: Any = None) -> Array:
    """`x`, computed by one of `lg.nn`'s ops if its last steps spell that out. Roundings may change.

    An importer calls it under `jit` on the result of each add, multiply, divide or matmul. It finds
    attention, layer norm, RMS norm and GELU. For the result of `attention` itself, it takes in a
    scaling of the queries, repeats of the key heads, and a constant mask that is causal or masks
    nothing.

    A GELU or a norm with no weights, whose operand has the dtype `narrow`, gives that dtype. Any
    other keeps that of `x`. What was replaced is dropped unless something else uses it.
    """
    builder = current_builder.get()
    if builder is None or x._value is None or dtypes.kind(x.dtype) != "float":
        return x

    def present(found: Any) -> Any:
        if isinstance(found, tuple):
            return tuple(map(present, found))
        return traced(found, builder) if isinstance(found, Value) else found

    narrow = None if narrow is None else dtypes.as_dtype(narrow)
    found = _RULES.apply(to_value(x, builder), present=present, result=x, narrow=narrow)
    # A constant of one element can have brought further axes.
    return found if found is not None and dim.same_shape(found.shape, x.shape) else x
