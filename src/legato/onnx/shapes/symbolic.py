"""Arithmetic on the elements of small tensors that hold dynamic sizes."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import extend
from legato.onnx.importer.graphs import DType, Host, Node, as_dtype
from legato.onnx.importer.values import (
    HARMLESS_ERROR,
    SMALL,
    Ratio,
    Symbolic,
    elements_of,
    excess,
    from_elements,
    is_float,
)
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import Size, Undecided

# A size that takes more characters than this to write is left to the device: each product of
# polynomials may square the number of their terms.
_MAX_SIZE_LENGTH = 2000


def _on_common_bottom(
    function: Callable[[Size, Size], Any], keeps_scale: bool = True
) -> Callable[[Any, Any], Any]:
    def apply(a: Any, b: Any) -> Any:
        if not any(isinstance(x, Ratio | float) for x in (a, b)):
            return function(a, b)
        x, y = Ratio.of(a), Ratio.of(b)
        bottom = math.lcm(x.bottom, y.bottom)
        top = function(x.top * (bottom // x.bottom), y.top * (bottom // y.bottom))
        return Ratio(top, bottom) if keeps_scale else top

    return apply


def _multiply(a: Any, b: Any) -> Any:
    x, y = Ratio.of(a), Ratio.of(b)
    whole = not any(isinstance(item, Ratio | float) for item in (a, b))
    return a * b if whole else Ratio(x.top * y.top, x.bottom * y.bottom)


def _divisor(size: Size) -> Size:
    """One that is 0 in this call is left to the device, which reports it if it gets there."""
    magnitude = -size if sizes.is_negative(size) else size
    if sizes.is_zero(magnitude):
        raise Undecided
    extend.require_at_least(magnitude, 1, "an integer is divided by zero")
    return size


def _truncated(top: Size, bottom: Size) -> Size:
    signs = [-1 if sizes.is_negative(x) else 1 for x in (top, bottom)]
    return (top * signs[0]) // (bottom * signs[1]) * math.prod(signs)


def _divide(a: Any, b: Any) -> Any:
    if not any(isinstance(x, Ratio | float) for x in (a, b)):
        return _truncated(a, _divisor(b))
    y = Ratio.of(b)
    if not isinstance(y.top, int) or not y.top:
        raise Undecided
    return _multiply(a, Ratio(y.bottom if y.top > 0 else -y.bottom, abs(y.top)))


def _floor(a: Any) -> Ratio:
    return Ratio(Ratio.of(a).top // Ratio.of(a).bottom)


def _negative(a: Any) -> Any:
    return _multiply(a, -1)


def _cast(a: Any, dtype: DType) -> Any:
    if dtype == np.bool_:
        return not _equal(a, 0)
    if is_float(dtype):
        return Ratio.of(a)
    if dtype.itemsize < 4:
        raise Undecided
    return _truncated(Ratio.of(a).top, Ratio.of(a).bottom) if isinstance(a, Ratio | float) else a


_add, _subtract = map(_on_common_bottom, (operator.add, operator.sub))
_least, _greatest = map(_on_common_bottom, (extend.min_size, extend.max_size))
_equal, _at_least = (_on_common_bottom(f, keeps_scale=False) for f in (sizes.equal, sizes.at_least))

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": _add,
    "Sub": _subtract,
    "Mul": _multiply,
    "Div": _divide,
    "Neg": _negative,
    "Abs": lambda a: _greatest(a, _negative(a)),
    "Relu": lambda a: _greatest(a, 0),
    "Floor": _floor,
    "Ceil": lambda a: _negative(_floor(_negative(a))),
    "Min": lambda *items: functools.reduce(_least, items),
    "Max": lambda *items: functools.reduce(_greatest, items),
    "Where": lambda chosen, a, b: a if chosen else b,
}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": _equal,
    "GreaterOrEqual": _at_least,
    "LessOrEqual": lambda a, b: _at_least(b, a),
    "Less": lambda a, b: not _at_least(a, b),
    "Greater": lambda a, b: not _at_least(b, a),
}
_REDUCTIONS = {
    "ReduceProd": _multiply,
    "ReduceSum": _add,
    "ReduceMin": _least,
    "ReduceMax": _greatest,
}


def evaluate(node: Node, operands: Sequence[Any]) -> Host | Symbolic | None:
    """The result of `node` for known operands, or None if it is left to the device."""
    try:
        return _evaluate(node, operands)
    except (Undecided, lg.TraceError, OverflowError, ValueError):  # The last two are inf and NaN.
        return None


def _bounded(item: Any) -> Any:
    if len(str(item.top if isinstance(item, Ratio) else item)) > _MAX_SIZE_LENGTH:
        raise Undecided
    return item


def _require_exact(items: Iterable[Any], dtype: DType) -> None:
    """What no simple fraction stands for, such as a size plus an epsilon, is left to the device."""
    for x in (x for x in items if isinstance(x, Ratio | float)):
        ratio = Ratio.of(x)
        error = abs(excess(x)) if isinstance(x, float) else 0
        if not ratio.is_simple or error > (HARMLESS_ERROR if dtype == np.float32 else 0):
            raise Undecided


def _evaluate(node: Node, operands: Sequence[Any]) -> Host | Symbolic | None:
    first = operands[0]

    def each(function: Callable[..., Any], dtype: DType, *values: Any) -> Host | Symbolic:
        arrays = np.broadcast_arrays(*map(elements_of, values))
        if arrays[0].size > SMALL:
            raise Undecided
        items = [_bounded(x) for x in map(function, *(x.flat for x in arrays))]
        if is_float(dtype):
            _require_exact([*items, *(x for array in arrays for x in array.flat)], dtype)
        return from_elements(items, dtype, arrays[0].shape)

    if node.op in _ARITHMETIC:
        return each(_ARITHMETIC[node.op], operands[-1].dtype, *operands)
    if node.op in _COMPARISONS:
        return each(_COMPARISONS[node.op], np.dtype(bool), *operands)
    if node.op in ("Cast", "CastLike"):
        dtype = as_dtype(node.attributes["to"]) if node.op == "Cast" else operands[1].dtype
        return each(functools.partial(_cast, dtype=dtype), dtype, first)
    if node.op == "Mod" and not is_float(first.dtype):
        quotient = _truncated if node.attributes.get("fmod") else operator.floordiv
        return each(lambda a, b: a - quotient(a, _divisor(b)) * b, first.dtype, *operands)
    if node.op == "Clip" and not node.attributes:
        for function, bound in zip((_greatest, _least), operands[1:], strict=False):
            first = first if bound is None else each(function, first.dtype, first, bound)
        return first  # type: ignore[no-any-return]
    plain = not node.attributes.get("noop_with_empty_axes")
    if node.op in _REDUCTIONS and first.ndim == 1 and first.shape[0] and plain:
        function = _REDUCTIONS[node.op]
        total = functools.reduce(lambda a, b: _bounded(function(a, b)), elements_of(first))
        _require_exact([total], first.dtype)
        return from_elements([total], first.dtype, [1] * node.attributes.get("keepdims", 1))
    return None
