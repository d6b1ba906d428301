"""Arithmetic on sizes and other Python numbers, and what a graph asserts of them.

Integer arithmetic on sizes never gets here, as it is read off PyTorch's own expression for it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

import legato as lg
from legato import Array, extend
from legato.torch.lowering.interpreter import (
    DIVISIONS,
    Scope,
    Site,
    cast,
    describe,
    is_nonzero,
    provided,
)
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import bounds, expression, require_equal

KINDS = {torch.SymInt: lg.int64, torch.SymFloat: lg.float64, torch.SymBool: lg.bool}
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
FUNCTIONS: dict[Any, Callable[..., Array]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.neg, operator.pos)},
    **{f: f for f in (operator.floordiv, operator.mod, operator.pow, operator.abs)},
    **{f: f for f in (operator.and_, operator.or_, operator.lshift, operator.rshift)},
    **{f: f for f in _COMPARISONS},
    operator.truediv: lambda a, b: cast(a, lg.float64) / b,
    math.ceil: lg.ceil,
    math.floor: lg.floor,
    math.trunc: lg.trunc,
    round: lg.round,
    torch.sym_float: lambda x: x,
    torch.sym_int: lg.trunc,
    torch.sym_ite: lambda condition, a, b: lg.where(cast(condition, lg.bool), a, b),
    torch.sym_max: lg.maximum,
    torch.sym_min: lg.minimum,
    torch.sym_not: lg.logical_not,
    torch._sym_sqrt: lambda x: lg.sqrt(cast(x, lg.float64)),
}


def as_array(number: Any) -> Array:
    """With the 64 bits of Python's numbers."""
    if isinstance(number, Array):
        return number
    kind = {bool: lg.bool, float: lg.float64}.get(type(number), lg.int64)
    return cast(number, kind)


def _arithmetic(target: Any, function: Callable[..., Array]) -> None:
    @lowers(target)
    def lower(*numbers: Any, site: Site) -> Any:
        if type(site.example) not in KINDS:
            return site.example
        # `round` is given None for the digits that were left out.
        numbers = tuple(x for x in numbers if x is not None)
        result, last = function(*map(as_array, numbers)), as_array(numbers[-1])
        if target in DIVISIONS and not is_nonzero(numbers[-1]):
            result = provided(result, last != 0, "ZeroDivisionError: division by zero")
        if target in (operator.lshift, operator.rshift) and not isinstance(numbers[-1], int):
            result = provided(result, last >= 0, "negative shift count")
        return cast(result, KINDS[type(site.example)])


for _target, _function in FUNCTIONS.items():
    _arithmetic(_target, _function)

lowers(operator.getitem)(lambda results, n: results[n])
lowers(torch.sym_sum)(lambda *terms: sum(map(as_array, torch.utils._pytree.tree_leaves(terms))))
lowers("sym_size.int")(lambda x, dim: x.shape[dim])
lowers("sym_numel")(lambda x: x.size)
# The first is true of every trace, and the others restate what the bounds of a size say.
lowers("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")(
    lambda *args: None
)


@lowers("sym_stride.int", "sym_storage_offset")
def layout(*args: Any, site: Site) -> int:
    """A constant of the trace. One that follows from sizes is read off its expression instead."""
    if has_free_unbacked_symbols(site.example):
        raise lg.CompileError("a stride or a storage offset that depends on data is not supported")
    return int(site.example)


@lowers("_local_scalar_dense")
def item(x: Array, *, site: Site) -> Any:
    """It stays on the device, unless it is known to be no less than 0, as a size is."""
    if type(site.example) not in KINDS:
        return site.example
    number = cast(x.reshape(()), KINDS[type(site.example)])
    is_symbol = isinstance(site.example, torch.SymInt) and expression(site.example).is_Symbol
    if is_symbol and bounds(site.example)[0] >= 0:
        return site.scope.sizes.setdefault(expression(site.example), site.scope.as_size(number))
    return number


def require_comparison(compare: Any, a: Any, b: Any, message: str, scope: Scope) -> None:
    """Sizes are compared before a call runs anything, and other numbers as it runs."""
    if not (isinstance(a, int | lg.Dim) and isinstance(b, int | lg.Dim)):
        scope.assertions.append((compare(as_array(a), as_array(b)), message))
    elif compare is operator.eq:
        require_equal(a, b, message)
    elif compare is operator.ne:
        extend.require_at_least(extend.max_size(a - b, b - a), 1, message)
    else:
        gap = a - b if compare in (operator.ge, operator.gt) else b - a
        extend.require_at_least(gap, int(compare in (operator.gt, operator.lt)), message)


@lowers("_assert_scalar", "_assert_async")
def require(holds: Any, message: str = "the assertion failed", *, site: Site) -> None:
    source, scope = site.node.args[0], site.scope
    message = f"{describe(site.node)}: {message}"
    if getattr(source, "target", None) in _COMPARISONS:
        a, b = (scope.values.get(x, x) for x in source.args)
        require_comparison(source.target, a, b, message, scope)
    else:
        scope.assertions.append((cast(as_array(holds), lg.bool).reshape(()), message))
