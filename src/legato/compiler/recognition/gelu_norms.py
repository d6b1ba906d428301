"""GELU, layer norm and RMS norm, as models spell them out."""

import math
from typing import Any

from legato.compiler.passes.pattern import NUMBER, Pattern, op, optional, var
from legato.ir import dim
from legato.ir.dtypes import DType
from legato.ir.graph import Node, Value
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, result_type
from legato.ops.nn.activations import gelu_p
from legato.ops.nn.norms import layer_norm_p, rms_norm_p

x = var("x")


def _times(pattern: Pattern, number: float) -> Pattern:
    return pattern * number | pattern / (1 / number)


def _squared(pattern: Pattern) -> Pattern:
    return pattern * pattern | op("square", pattern | op("abs", pattern)) | op("pow", pattern, 2)


def _halved(gate: Pattern) -> Pattern:
    return _times(x, 0.5) * gate | x * _times(gate, 0.5) | _times(x * gate, 0.5)


def _apply(
    function: Any, x: Array, result: Array, narrow: DType | None, *rest: Any, **params: Any
) -> Array:
    """`function` in a dtype that holds both its operand and its result."""
    dtype = x.dtype if narrow is not None and x.dtype == narrow else result.dtype
    return astype(function(astype(x, result_type(x, dtype)), *rest, **params), dtype)


_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_CUBE = _times(_squared(x) * x | op("pow", x, 3), _CUBIC) | x * _CUBIC * x * x
_FACTORED = 1 + (_times(_squared(x), _CUBIC) | x * _CUBIC * x)
_ERF_GELU = _halved(1 + op("erf", _times(x, math.sqrt(0.5))))
_TANH_GELU = _halved(1 + op("tanh", _times(x + _CUBE, _SLOPE) | x * _SLOPE * _FACTORED))


def _is_over_rows(column: Value) -> bool:
    """Whether it is a reduction along the last axis, reshaped to keep that."""
    reduction = column.node and column.node.inputs[0].node
    while reduction and reduction.op.name == "cast":
        reduction = reduction.inputs[0].node
    assert reduction
    rows = reduction.inputs[0].type
    is_kept = dim.same_shape(column.type.shape, (*rows.shape[:-1], 1))
    is_sum = reduction.params.get("kind", "sum") == "sum"
    return is_kept and is_sum and reduction.params["axes"] == (rows.ndim - 1,)


def _row_mean(pattern: Pattern) -> Pattern:
    mean, total = (op("reshape", op(name, pattern)) for name in ("mean", "reduce"))
    return mean.when(_is_over_rows) | total.when(_is_over_rows) / NUMBER.each("counts")


def _normalized(deviation: Pattern) -> Pattern:
    variance = _row_mean(_squared(deviation)) + NUMBER.named("eps")
    root = op("sqrt", variance)
    reciprocal = op("reciprocal", root)
    inverse = op("rsqrt", variance) | op("pow", variance, -0.5) | 1 / root | reciprocal
    inverse |= reciprocal * 1  # PyTorch writes `1 / root` so.
    scaled = deviation | deviation * var("weight")
    return scaled / root | scaled * inverse


def _norm(function: Any) -> Any:
    def replace(
        x: Array,
        eps: float,
        result: Array,
        narrow: DType | None,
        weight: Array | None = None,
        bias: Array | None = None,
        counts: tuple[float, ...] = (),
    ) -> Array | None:
        vectors = [weight, bias] if function is layer_norm_p else [weight]
        fit = all(v is None or dim.same_shape(v.shape, x.shape[-1:]) for v in vectors)
        if not (fit and all(isinstance(x.shape[-1], int) and n == x.shape[-1] for n in counts)):
            return None
        # A weight or a bias may be too large for it.
        narrow = narrow if weight is None and bias is None else None
        return _apply(function, x, result, narrow, *vectors, rank=1, eps=eps)

    return replace


def _with_vector(norm: Node, x: Array, weight: Any, result: Array, bias: Any = None) -> Any:
    """A norm is found before its weight and its bias are applied, and takes them in one by one."""
    if norm.params["rank"] != 1:
        return None
    return _norm(norm.op)(x, norm.params["eps"], result, None, weight, bias)


_UNWEIGHTED = op(layer_norm_p, x=x, weight=None, bias=None) | op(rms_norm_p, x=x, weight=None)
_UNBIASED = op(layer_norm_p, x=x, weight=optional("weight"), bias=None)

RULES: list[tuple[Pattern, Any]] = [
    (_ERF_GELU, lambda x, result, narrow: _apply(gelu_p, x, result, narrow, approximate="none")),
    (_TANH_GELU, lambda x, result, narrow: _apply(gelu_p, x, result, narrow, approximate="tanh")),
    (_normalized(x - _row_mean(x)), _norm(layer_norm_p)),
    (_normalized(x), _norm(rms_norm_p)),
    (_UNWEIGHTED.node("norm") * var("weight"), _with_vector),
    (_UNBIASED.node("norm") + var("bias"), _with_vector),
]
