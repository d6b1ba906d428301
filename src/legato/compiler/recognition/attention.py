"""Attention, as models spell it out: two matmuls around a softmax, with a scale and masks.

FlashAttention takes one mask, and only a boolean one hides a key that is not finite. So scores that
have both a term added and some replaced stay spelled out. NaN appears where it did.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from legato.compiler.passes.constants import ancestors
from legato.compiler.passes.pattern import ANY, NUMBER, Pattern, find, op, repeated, var
from legato.compiler.passes.simplify import only_reshapes
from legato.ir import dim, dtypes
from legato.ir.graph import Node, Value
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype, result_type
from legato.ops.core.dtype_info import finfo
from legato.ops.core.tracing import node_of
from legato.ops.nn.attention.sdpa import attention
from legato.ops.pointwise.logic import isfinite, isnan, where

# A score that is replaced by this or less, or by the lowest fp16, has no weight beside a kept one.
_ABSORBING = -1e30
# Scores are lost in a sum whose neighbouring values are this far apart.
_SWALLOWED = 32


def _reshaped(pattern: Pattern) -> Pattern:
    """Under the views that PyTorch puts around a matmul, and more of them for an einsum."""
    return repeated(lambda x: op(("reshape", "transpose"), x).when(only_reshapes), pattern, 8)


def _scaled(pattern: Pattern) -> Pattern:
    return pattern * NUMBER.each("factors") | pattern / NUMBER.each("divisors")


def _biased(scores: Pattern) -> Pattern:
    return _reshaped((scores + ANY.each("terms")).each("masked"))


def _filled(scores: Pattern) -> Pattern:
    fill = NUMBER.each("fills")
    either = op("where", ANY.each("keeps"), scores, fill) | op(
        "where", ANY.each("drops"), fill, scores
    )
    return _reshaped(either.each("masked"))


_QK = op("matmul", repeated(_scaled, var("q"), 2), repeated(_scaled, var("k"), 2)).node("qk")
_SCORES = repeated(lambda inner: _reshaped(_scaled(inner)), _reshaped(_QK), 2)
_MASKED = repeated(_biased, _SCORES, 3) | repeated(_filled, _SCORES, 3)
_SOFTMAX = _reshaped(op("softmax", _MASKED).named("softmax"))
_SAME_SOFTMAX = _reshaped(op("softmax").named("softmax"))
_NAN_AS_ZERO = op("where", op("isnan", _SAME_SOFTMAX), 0, _SOFTMAX).named("zeroed")
_ATTENTION = op("matmul", _SOFTMAX | _reshaped(_NAN_AS_ZERO), var("v")).node("pv")


def _replace(
    q: Array,
    k: Array,
    v: Array,
    qk: Node,
    pv: Node,
    softmax: Array,
    result: Array,
    factors: Sequence[float] = (),
    divisors: Sequence[float] = (),
    masked: Sequence[Array] = (),
    terms: Sequence[Array] = (),
    keeps: Sequence[Array] = (),
    drops: Sequence[Array] = (),
    fills: Sequence[float] = (),
    zeroed: Array | None = None,
) -> Array | None:
    shape, scores = (masked[0] if masked else softmax).shape, qk.output.type
    scale = math.prod(factors) / math.prod(divisors) if all(divisors) else 0
    # Reshapes may only have regrouped the batch, and every mask must be for the same grouping.
    is_whole = all(dim.same_shape(x.shape, shape) for x in masked) and all(
        dim.same(dim.product(x), scores.size) and dim.same_shape(x[-2:], scores.shape[-2:])
        for x in (shape, softmax.shape, pv.inputs[0].type.shape)
    )
    is_plain = all(
        dim.same_shape(x.shape, y.type.shape) for x, y in zip((q, k), qk.inputs, strict=True)
    )
    is_by_row = node_of(softmax).params["axis"] == softmax.ndim - 1
    if not (is_whole and is_plain and is_by_row and 0 < scale < math.inf):
        return None
    if len(shape) > 4 or dim.same(scores.size, 0):
        return None
    lowest = max(_ABSORBING, float(finfo(masked[0].dtype).min)) if masked else _ABSORBING
    if len(set(fills)) > 1 or not all(fill <= lowest for fill in fills):
        return None

    def with_heads(x: Array) -> Array:
        x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
        return x.reshape(*x.shape[:-2], *[1] * (4 - x.ndim), *x.shape[-2:])

    # Each operand counts as it was before it was widened, or as its matmul rounded it.
    pairs = zip((q, k, v), (*qk.inputs, pv.inputs[1]), strict=True)
    dtype = result_type(result, *(min(x.dtype, y.type.dtype, key=_itemsize) for x, y in pairs))
    if dtype != dtypes.float64 and any(x.dtype == dtypes.float64 for x in masked):
        return None
    query, keys, values = (
        with_heads(astype(x, dtype).reshape(*shape[:-2], *x.shape[-2:])) for x in (q, k, v)
    )
    attend = functools.partial(attention, query, keys.mT, values, scale=scale)
    if terms:
        added = (_as_added(with_heads(x), y.dtype) for x, y in zip(terms, masked, strict=True))
        bias = functools.reduce(operator.add, added)
        found = attend(mask=_mended(bias, shape[-1], zeroed is not None))
    elif fills:
        # `attention` gives zeros for a query whose keys are all masked. A softmax gives it weights
        # of NaN, or equal ones if its scores were filled with a number.
        mask = functools.reduce(operator.and_, map(with_heads, (*keeps, *(~x for x in drops))))
        found = attend(mask=mask)
        if fills[0] != -math.inf:
            found = where(_has_a_key(mask, shape[-1]), found, values.mean(2, keepdims=True))
        elif zeroed is None:
            found = where(_has_a_key(mask, shape[-1]), found, math.nan)
    else:
        found = attend()
    # In self-attention, a token's query, key and value are finite together or not at all. One that
    # is not makes the whole result NaN, unless a boolean mask hides it.
    if fills or not (_projected(q) is _projected(k) is _projected(v) is not None):
        # A mask shields a query from masked values, which a weight of 0 does not.
        unweighted = (values * 0).sum(2, keepdims=True)
        found = where(isfinite(found), found + unweighted, found) if masked else found
        found = found if zeroed is None else where(isnan(found), unweighted, found)
    return astype(found, result.dtype).reshape(result.shape)


def _itemsize(dtype: dtypes.DType) -> int:
    return dtype.itemsize


def _as_added(term: Array, dtype: dtypes.DType) -> Array:
    """A term that swallows any score in the fp16 or bf16 of its sum must do so in float32 too."""
    wide = astype(term, dtypes.widened(dtype))
    if not dtypes.is_half(dtype):
        return wide
    swallows = (wide <= -_SWALLOWED / float(finfo(dtype).eps)) & (wide > -(2.0**64))
    return where(swallows, wide * 2.0**24, wide)


def _has_a_key(mask: Array, keys: dim.Size) -> Array:
    found = mask.any(-1, keepdims=True)
    return found if dim.at_least(keys, 1) else found | (asarray(keys) == 0)


def _mended(bias: Array, keys: dim.Size, zeroes_nan: bool) -> Array:
    """Rows are mended in the mask, which all layers share, and so at no cost to a layer."""
    if zeroes_nan:
        return where((bias < math.inf).all(-1, keepdims=True), bias, -math.inf)
    return where(_has_a_key(bias != -math.inf, keys), bias, math.nan)


def _keeps_tokens(part: Value) -> bool:
    """Whether a slice takes some channels, or one of a stack of queries, keys and values."""
    assert part.node
    sizes = zip(part.node.inputs[0].type.shape[:-1], part.type.shape[:-1], strict=True)
    return all(dim.same(a, b) or (dim.same(a, 3) and dim.same(b, 1)) for a, b in sizes)


_FIXED = ANY.when(lambda value: ancestors(value, lambda _: True))


def _rearranged(x: Pattern) -> Pattern:
    view = op(("reshape", "transpose"), x) | op("slice", x).when(_keeps_tokens)
    return view | x + _FIXED | x * _FIXED


_SOURCE = repeated(lambda inner: op(("reshape", "cast"), inner), var("source"), 3)
_LINEAR = op("linear", x=_SOURCE, weight=_FIXED) | op("matmul", _SOURCE, _FIXED)
_PROJECTION = repeated(lambda inner: _rearranged(inner) | op("cast", inner), _LINEAR, 12)


def _projected(x: Array) -> Value | None:
    """What `x` is a linear layer's result for, but for its layout, a scale and a bias."""
    assert x._value
    return (find(_PROJECTION, x._value) or {}).get("source")


RULES: list[tuple[Pattern, Any]] = [(_ATTENTION, _replace)]
