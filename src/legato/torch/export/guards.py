"""What export assumed of a model's inputs, as checks in its program.

PyTorch keeps these as Python source, such as `(L['x'].size()[0] % 4) == 0`. It is read, never run.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

import legato as lg
from legato import Array, extend
from legato.torch.lowering.interpreter import Scope
from legato.torch.ops.numbers import FUNCTIONS, as_array, require_comparison

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: torch.sym_not,
}
_CALLS: dict[str, Any] = {
    **{f"math.{f.__name__}": f for f in (math.ceil, math.floor, math.trunc)},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("float", "int", "max", "min")
    },
    "torch._sym_sqrt": torch._sym_sqrt,
    "abs": operator.abs,
    "max": torch.sym_max,
    "min": torch.sym_min,
    "round": round,
}
# These keep sizes as sizes, which a call checks before it runs anything.
_OF_SIZES: dict[Any, Callable[..., Any]] = {
    **{f: f for f in (operator.add, operator.sub, operator.mul, operator.neg)},
    **{f: f for f in (operator.floordiv, operator.mod)},
    torch.sym_max: extend.max_size,
    torch.sym_min: extend.min_size,
}


def enforce(guard: str, arguments: Mapping[str, Any], scope: Scope) -> None:
    # How an argument lay in memory has no bearing on a program's arrays.
    if ".stride()" in guard or ".storage_offset()" in guard:
        return
    message = f"the model was exported for inputs where {guard}"
    try:
        tests = [ast.parse(guard, mode="eval").body]
        for test in tests:
            match test:
                case ast.BoolOp(ast.And(), parts):
                    tests += parts
                case ast.Compare(left, ops, rights):
                    sides = [_value(side, arguments) for side in (left, *rights)]
                    for op, a, b in zip(ops, sides, sides[1:], strict=False):
                        require_comparison(_OPERATORS[type(op)], a, b, message, scope)
                case _:
                    scope.assertions.append((as_array(_value(test, arguments)), message))
    except (SyntaxError, LookupError):
        raise lg.CompileError(f"{message}, which legato cannot check") from None


def _apply(function: Any, *operands: Any) -> Any:
    if function in _OF_SIZES and all(isinstance(x, int | lg.Dim) for x in operands):
        return _OF_SIZES[function](*operands)
    arrays = list(map(as_array, operands))
    result = FUNCTIONS[function](*arrays)
    return result.astype(lg.float64) if function is torch.sym_float else result


def _value(node: ast.expr, arguments: Mapping[str, Any]) -> Any:
    def of(inner: ast.expr) -> Any:
        return _value(inner, arguments)

    match node:
        case ast.Constant(value):
            return value
        case ast.Name("L"):
            return arguments
        case ast.Subscript(ast.Subscript(ast.Name("L"), ast.Constant(name)), ast.Constant(key)) if (
            name not in arguments
        ):
            # Export names what `*args` and `**kwargs` took.
            return arguments[key if isinstance(key, str) else f"{name!s}_{key!s}"]
        case ast.Subscript(whole, ast.Constant(key)):
            return of(whole)[key]
        case ast.Call(ast.Attribute(whole, "size"), []) if isinstance(x := of(whole), Array):
            return x.shape
        case ast.Call(function, [first, *rest]):
            step = functools.partial(_apply, _CALLS[ast.unparse(function)])
            return functools.reduce(step, map(of, rest), of(first)) if rest else step(of(first))
        case ast.Attribute(whole, name) if isinstance(record := of(whole), dict):
            return record[name]
        case ast.UnaryOp(op, operand):
            return _apply(_OPERATORS[type(op)], of(operand))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return _apply(_OPERATORS[type(op)], of(left), of(right))
        case ast.BoolOp(op, parts):
            return functools.reduce(functools.partial(_apply, _OPERATORS[type(op)]), map(of, parts))
    raise LookupError(node)
