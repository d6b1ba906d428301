"""Three habits of models around a call of attention, each of which would slow its kernel."""

import weakref
from typing import Any

import numpy as np

from legato.compiler.passes.constants import host_value
from legato.compiler.passes.pattern import NUMBER, Pattern, find, op, optional, repeated, var
from legato.ir import dim
from legato.ir.builder import Builder
from legato.ir.graph import Node, Value
from legato.ops.core.apply import traced
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype
from legato.ops.core.tracing import active_builder, node_of, repeat
from legato.ops.nn.attention.flash import attention_p

# A larger mask takes too long to compute while compiling.
_MAX_MASK = 1 << 26
# The layers of a model share their mask, which is computed once.
_kinds = weakref.WeakKeyDictionary[Builder, dict[Value, str | None]]()


def _keeps_matrices(view: Value) -> bool:
    assert view.node
    return dim.same_shape(view.type.shape[-2:], view.node.inputs[0].type.shape[-2:])


def _moved(inner: Pattern) -> Pattern:
    return op(("reshape", "transpose"), inner).each("views")


_FACTOR = NUMBER.when(lambda factor: 0 < factor <= 1).named("factor")
_QUERIES = repeated(_moved, var("q") * _FACTOR, 8) | var("q")
_REST = {name: optional(name) for name in ("k", "v", "mask", "kv_length")}
_CALL = op("reshape", op(attention_p, q=_QUERIES, **_REST).node("call"))
_REPEATED = repeated(
    lambda inner: op("reshape", inner), op("broadcast", var("once")).named("repeated"), 4
)
_UNSTACKED = repeated(
    lambda inner: op(("reshape", "broadcast"), inner).when(_keeps_matrices), var("mask"), 4
)


def _simplify(
    call: Node,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    kv_length: Array | None,
    result: Array,
    views: tuple[Array, ...] = (),
    factor: float = 1,
) -> Array | None:
    params, dtype = dict(call.params), call.output.type.dtype
    if len(call.inputs) + len(params.pop("absent", ())) > len(_REST) + 1:
        return None
    if factor != 1:
        # Queries that were multiplied by a number, as Whisper's are, leave that to `scale`.
        unscaled = node_of(views[0]).inputs[0].type if views else call.inputs[0].type
        if (
            params["scale"] is None
            or q.dtype != dtype
            or not dim.same_shape(q.shape, unscaled.shape)
        ):
            return None
        params["scale"] *= factor
    for view in views:
        (q,) = repeat(node_of(view), [astype(q, node_of(view).output.type.dtype)])
    kind = None if mask is None or kv_length is not None else _kind_of(mask)
    # A mask may broadcast over the queries, and then is not causal.
    is_causal = (
        kind == "causal"
        and mask is not None
        and all(dim.same(x.shape[2], mask.shape[-1]) for x in (q, k))
    )
    keys, values = _without_repeats(k), _without_repeats(v)
    is_grouped = keys is not k and dim.same(keys.shape[1], values.shape[1])
    k, v = (keys, values) if is_grouped else (k, v)
    if kind == "open" or is_causal:
        mask, params["causal"] = None, params["causal"] or is_causal
    elif factor == 1 and not is_grouped:
        return None
    operands = (astype(x, dtype) for x in (q, k, v))
    return astype(attention_p(*operands, mask, kv_length, **params), result.dtype).reshape(
        result.shape
    )


def _without_repeats(x: Array) -> Array:
    """Keys or values whose heads were each repeated for their queries, as they were before."""
    assert x._value
    found, (batch, heads, *matrix) = find(_REPEATED, x._value), x.shape
    if not found or found["repeated"].type.ndim != 5:
        return x
    once, shape = found["once"], found["repeated"].type.shape
    fewer = (batch, shape[1], *matrix)
    is_repeat = dim.same_shape(once.type.shape, (*fewer[:2], 1, *matrix))
    if not (
        is_repeat
        and once.type.dtype == x.dtype
        and dim.same(shape[0], batch)
        and dim.same(shape[1] * shape[2], heads)
    ):
        return x
    return traced(once, active_builder()).reshape(fewer)


def _kind_of(mask: Array) -> str | None:
    """Whether a mask is "open" or "causal" whatever the arguments are."""
    assert mask._value
    base = (find(_UNSTACKED, mask._value) or {})["mask"]
    known = _kinds.setdefault(active_builder(), {})
    if base not in known:
        known[base] = _classify(host_value(base, _MAX_MASK))
    return known[base]


def _classify(mask: Any) -> str | None:
    if mask is None or mask.ndim < 2:
        return None
    is_boolean = mask.dtype == np.bool_
    unmasked, masked = (mask, ~mask) if is_boolean else (mask == 0, mask == -np.inf)
    if unmasked.all():
        return "open"
    rows, columns = mask.shape[-2:]
    is_causal = rows == columns and np.where(np.tri(rows, dtype=bool), unmasked, masked).all()
    return "causal" if is_causal else None


RULES: list[tuple[Pattern, Any]] = [(_CALL, _simplify)]
