"""Recognising ops that exporters spell out, so that they reach the tuned kernels.

A pattern is found at its last node, by looking back. What it replaces has been traced already, and
the compiler drops that unless something else uses it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import legato as lg
from legato import nn
from legato.onnx.importer.graphs import Node
from legato.onnx.importer.values import (
    Wire,
    converting,
    is_float,
    is_known,
    placement,
    to_array,
    unrounded,
    widened,
)
from legato.onnx.shapes import sizes

# A score that is filled with a number below this has no weight beside one that is kept.
_ABSORBING = -1e30


def recognize(node: Node, operands: Sequence[Wire | None]) -> lg.Array | None:
    rules = _RULES.get(node.op, ())
    if not (rules and all(x and is_float(x.value.dtype) for x in operands)):
        return None
    wire = Wire(None, None, node, tuple(operands))
    return next((found for rule in rules if (found := rule(wire)) is not None), None)


def _of(wire: Wire, *ops: str) -> list[Wire]:
    """The operands of `wire` if one of `ops` made it, and else none."""
    return [x for x in wire.operands if x] if wire.node and wire.node.op in ops else []


def _either_way(wire: Wire, op: str) -> list[tuple[Wire, Wire]]:
    operands = _of(wire, op)
    return [(operands[0], operands[1]), (operands[1], operands[0])] if operands else []


def _uncast(wire: Wire) -> Wire:
    """What `wire` is, but for its precision."""
    while operands := _of(wire, "Cast", "CastLike", "Identity"):
        if not is_float(operands[0].value.dtype) or not is_float(wire.value.dtype):
            break
        wire = operands[0]
    return wire


def _number(wire: Wire) -> float | None:
    value = wire.value
    single = isinstance(value, np.ndarray) and value.size == 1 and value.ndim <= 1
    return float(value.item()) if single else None


def _is_near(number: float, wanted: float, x: Wire) -> bool:
    """Whether they differ only by rounding, in the dtype of `x`."""
    return math.isclose(number, wanted, rel_tol=2 * float(lg.finfo(x.value.dtype).eps))


def _factors(wire: Wire, depth: int = 3) -> tuple[float, list[Wire]]:
    """`wire` as a number times some tensors."""
    if (number := _number(wire)) is not None:
        return number, []
    operands = _of(wire, "Mul", "Div") if depth else []
    if operands and _of(wire, "Mul"):
        (a, left), (b, right) = (_factors(x, depth - 1) for x in operands)
        return a * b, left + right
    if operands and (divisor := _number(operands[1])):
        number, tensors = _factors(operands[0], depth - 1)
        return number / divisor, tensors
    return 1.0, [wire]


def _unscaled(wire: Wire) -> tuple[float, Wire]:
    number, tensors = _factors(wire)
    return (number, tensors[0]) if len(tensors) == 1 else (1.0, wire)


def _is_multiple(wire: Wire, factor: float, x: Wire) -> bool:
    number, tensor = _unscaled(wire)
    return tensor is x and _is_near(number, factor, x)


def _power(wire: Wire, x: Wire) -> tuple[float, float | None]:
    """If `wire` is a number times a power of `x`, those two."""
    number, tensors = _factors(wire)
    if all(tensor is x for tensor in tensors):
        return number, len(tensors)
    operands = _of(tensors[0], "Pow") if len(tensors) == 1 else []
    return number, _number(operands[1]) if operands and operands[0] is x else None


def _gelu(wire: Wire) -> lg.Array | None:
    half, tensors = _factors(wire)
    if len(tensors) != 2 or half != 0.5:
        return None
    for x, gate in (tensors, tensors[::-1]):
        if not x.value.ndim:  # A constant with an axis would give it one.
            return None
        for curve in (a for a, one in _either_way(gate, "Add") if _number(one) == 1):
            if any(_is_multiple(inner, 0.5**0.5, x) for inner in _of(curve, "Erf")):
                return nn.gelu(unrounded(x.value))
            for factor, total in map(_unscaled, _of(curve, "Tanh")):
                cubes = [_power(b, x) for a, b in _either_way(total, "Add") if a is x]
                cubic = any(_is_near(number, 0.044715, x) and n == 3 for number, n in cubes)
                if cubic and _is_near(factor, (2 / math.pi) ** 0.5, x):
                    return nn.gelu(unrounded(x.value), "tanh")
    return None


def _row_mean(wire: Wire) -> Wire | None:
    """What `wire` is the mean of, along its last axis."""
    if not (wire.node and (operands := _of(wire, "ReduceMean"))):
        return None
    x, attributes = operands[0], wire.node.attributes
    axes = operands[1].value if len(operands) > 1 else attributes.get("axes", ())
    last = not isinstance(axes, lg.Array) and np.ravel(axes).tolist() in ([-1], [x.value.ndim - 1])
    return x if last and attributes.get("keepdims", 1) else None


def _divisions(wire: Wire) -> Iterator[tuple[Wire, Wire]]:
    if operands := _of(wire, "Div"):
        yield operands[0], operands[1]
    for x, inverse in _either_way(wire, "Mul"):
        operands = _of(inverse, "Reciprocal", "Div")
        if operands and (len(operands) == 1 or _number(operands[0]) == 1):
            yield x, operands[-1]


def _normalized(wire: Wire) -> tuple[Wire, bool, float] | None:
    """If `wire` is a norm with no weights: its operand, whether that is centred, and epsilon."""
    for x, root in _divisions(wire):
        for total in _of(root, "Sqrt"):
            for mean, small in _either_way(total, "Add"):
                squares, eps = _row_mean(mean), _number(small)
                bases = _of(squares, "Pow", "Mul")[:1] if squares else []
                if not (squares and bases and eps is not None and _is_same(bases[0], x)):
                    continue
                if _power(squares, bases[0]) == (1, 2):
                    parts = _of(_uncast(x), "Sub")
                    centred = bool(parts) and _row_mean(parts[1]) is parts[0]
                    return _uncast(parts[0] if centred else x), centred, eps
    return None


def _is_same(a: Wire, b: Wire) -> bool:
    """Some exporters subtract the mean twice."""
    a, b = _uncast(a), _uncast(b)
    return a is b or (bool(_of(a, "Sub")) and _of(a, "Sub") == _of(b, "Sub"))


def _norm(wire: Wire) -> lg.Array | None:
    shifted = [*_either_way(wire, "Add"), (wire, None)]
    for scaled, bias in shifted:
        for plain, weight in [*_either_way(scaled, "Mul"), *[(scaled, None)] * (bias is None)]:
            found = _normalized(_uncast(plain) if weight else plain)
            if found is None or (bias and not found[1]):
                continue
            x, centred, eps = found
            width = x.value.shape[-1:]
            if all(v is None or sizes.same_shape(v.value.shape, width) for v in (weight, bias)):
                return _apply_norm(wire, (x, weight, bias), centred, eps)
    return None


def _apply_norm(wire: Wire, operands: Sequence[Wire | None], centred: bool, eps: float) -> lg.Array:
    assert operands[0] and wire.operands[0]
    own, half = operands[0].value.dtype, placement.get().half
    # The result is narrow if the operand is, though the squares on the way were not.
    narrow = half is not None and own == half
    with converting({lg.float32: own} if narrow else {half: lg.float32} if half else {}):
        x, weight, bias = (to_array(v.value) if v else None for v in operands)
        dtype = to_array(np.zeros((), wire.operands[0].value.dtype)).dtype
    assert x is not None
    x = x.astype(max(x.dtype, dtype, key=lambda kind: kind.itemsize))
    if centred:
        return nn.layer_norm(x, x.shape[-1:], weight, bias, eps).astype(dtype)
    return nn.rms_norm(x, x.shape[-1:], weight, eps).astype(dtype)


@dataclass(frozen=True)
class _Mask:
    """What is done to scores before their softmax: terms are added, or some are replaced.

    Attention takes one mask, and only a boolean one hides a key that is not finite, so scores that
    have both done to them stay spelled out.
    """

    terms: tuple[Wire, ...] = ()
    #: Each condition of a `Where`, with the value of it that keeps a score.
    conditions: tuple[tuple[Wire, bool], ...] = ()
    fill: float | None = None


def _scores(wire: Wire, mask: _Mask, depth: int = 3) -> Iterator[tuple[Wire, _Mask]]:
    """The ways to see `wire` as some scores with a mask."""
    yield wire, mask
    steps: list[tuple[Wire, _Mask]] = []
    if not mask.conditions:
        steps += [(x, _Mask((term, *mask.terms))) for x, term in _either_way(wire, "Add")]
    if not mask.terms and (operands := _of(wire, "Where")):
        condition, first, second = operands
        for x, other, keeps in ((first, second, True), (second, first, False)):
            fill = _number(other)
            if fill is not None and fill < _ABSORBING and mask.fill in (None, fill):
                steps.append((x, _Mask((), (*mask.conditions, (condition, keeps)), fill)))
    for inner, larger in steps if depth else ():
        yield from _scores(_uncast(inner), larger, depth - 1)


def _attention(wire: Wire) -> lg.Array | None:
    weights, v = _of(wire, "MatMul")
    weights, zeroes_nan = _uncast(weights), False
    for nan, zero, kept in filter(None, [_of(weights, "Where")]):
        if _of(nan, "IsNaN") == [kept] and _number(zero) == 0:
            weights, zeroes_nan = kept, True
    operands, rank = _of(weights, "Softmax"), v.value.ndim
    if not (weights.node and operands and rank in (3, 4) and weights.value.ndim == rank):
        return None
    axis = weights.node.attributes.get("axis", -1 if weights.node.version >= 13 else 1)
    if axis % rank < rank - 1 or sizes.same(weights.value.shape[-1], 0):
        return None
    for scaled, mask in _scores(_uncast(operands[0]), _Mask()):
        factor, product = _unscaled(_uncast(scaled))
        if not _of(product, "MatMul"):
            continue
        (a, q), (b, k) = map(_unscaled, _of(product, "MatMul"))
        arrays, scale = [to_array(x.value) for x in (q, k, v)], factor * a * b
        heads, dtype = arrays[0].shape[:-2], arrays[0].dtype
        if not all(x.dtype == dtype and sizes.same_shape(x.shape[:-2], heads) for x in arrays):
            continue
        is_whole = sizes.same_shape(product.value.shape, weights.value.shape)
        if not (is_whole and 0 < scale < math.inf):
            return None
        query, keys, values = (x[None] if rank == 3 else x for x in arrays)
        result = _attend(query, keys.mT, values, mask, scale, zeroes_nan)
        # In self-attention, a token's query, key and value are finite together or not at all. One
        # that is not makes the whole result NaN, unless a boolean mask hides it.
        if mask.conditions or not (_projected(q) is _projected(k) is _projected(v) is not None):
            # A mask shields a query from hidden values, which a weight of 0 does not.
            unweighted = (values * 0).sum(2, keepdims=True)
            if mask.conditions or mask.terms:
                result = lg.where(lg.isfinite(result), result + unweighted, result)
            if zeroes_nan:
                result = lg.where(lg.isnan(result), unweighted, result)
        return result[0] if rank == 3 else result
    return None


def _projected(wire: Wire) -> Wire | None:
    """What `wire` is a product of with constant weights, but for its layout, a scale and a bias."""
    while wire.node and (operands := [x for x in wire.operands if x]):
        data = [x for x in operands if not is_known(x.value)]
        if wire.node.op in ("Gemm", "MatMul"):
            return operands[0] if data == operands[:1] else None
        if wire.node.op not in ("Add", "Cast", "Mul", "Reshape", "Split", "Transpose"):
            return None
        # A scale that is computed from sizes is no data either.
        data = [x for x in data if x.roots != frozenset()]
        if len(data) != 1:
            return None
        wire = data[0]
    return None


def _attend(
    q: lg.Array, k: lg.Array, v: lg.Array, mask: _Mask, scale: float, zeroes_nan: bool
) -> lg.Array:
    """`nn.attention` gives zeros for a query that sees no key. A softmax gives it weights of NaN,
    which the model may replace by zeros, or equal ones if its scores were filled with a number.
    """
    shape = (*q.shape[:3], k.shape[2])

    def joined(function: Callable[..., lg.Array], parts: Iterable[lg.Array]) -> lg.Array:
        whole = functools.reduce(lambda x, y: function(*sizes.broadcastable(x, y)), parts)
        return sizes.stretchable(whole if whole.ndim else whole[None], shape)  # type: ignore[no-any-return]

    def sees_a_key(seen: lg.Array) -> lg.Array:
        found = seen.any(-1, keepdims=True)
        return found if sizes.provably(shape[3], 1) else found | (lg.asarray(shape[3]) == 0)

    if mask.conditions:
        conditions = ((to_array(x.value), keeps) for x, keeps in mask.conditions)
        seen = joined(lg.logical_and, (x if keeps else ~x for x, keeps in conditions))
        result = nn.attention(q, k, v, mask=seen, scale=scale)
        if mask.fill != -math.inf:
            return lg.where(sees_a_key(seen), result, v.mean(2, keepdims=True))
        return result if zeroes_nan else lg.where(sees_a_key(seen), result, math.nan)
    if not mask.terms:
        return nn.attention(q, k, v, scale=scale)
    # Rows are mended in the mask, which all layers share, and so at no cost to a layer.
    bias = joined(lg.add, (widened(unrounded(x.value)) for x in mask.terms))
    if zeroes_nan:
        bias = lg.where((bias < math.inf).all(-1, keepdims=True), bias, -math.inf)
    else:
        bias = lg.where(sees_a_key(bias != -math.inf), bias, math.nan)
    return nn.attention(q, k, v, mask=bias, scale=scale)


def _linear(wire: Wire) -> lg.Array | None:
    for product, bias in _either_way(wire, "Add"):
        if operands := _of(product, "MatMul"):
            x, weight = (operand.value for operand in operands)
            constant = isinstance(weight, np.ndarray) and weight.ndim == 2
            if constant and sizes.same_shape(bias.value.shape, weight.shape[1:]):
                return nn.linear(to_array(x), to_array(weight.T), to_array(bias.value))
    return None


_RULES: dict[str, Sequence[Callable[[Wire], lg.Array | None]]] = {
    "Add": (_linear, _norm),
    "Div": (_norm, _gelu),
    "MatMul": (_attention,),
    "Mul": (_gelu, _norm),
}
