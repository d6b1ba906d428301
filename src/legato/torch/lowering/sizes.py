"""PyTorch's symbolic sizes as legato's."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

import legato as lg
from legato import Array, extend

Size: TypeAlias = int | lg.Dim
#: An expression of SymPy's.
Expr: TypeAlias = Any

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": extend.max_size,
    "Min": extend.min_size,
}
# What a size that depends on data counts as, when axes are put in order.
_TYPICAL = 64


def expression(size: Any) -> Expr:
    """An int, or the expression that a `SymInt` stands for."""
    found = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(found) if isinstance(found, int) or found.is_Integer else found


def is_left_out(example: Any) -> bool:
    """Whether it is the empty vector that an op gives in place of a result that is not wanted."""
    return list(map(expression, example.shape)) == [0]


def hint(size: Any) -> int:
    """The value of a size in the example that was traced. Asking leaves no guard."""
    found = expression(size)
    if isinstance(found, int):
        return found
    known = size.node.hint
    return int(found.subs(dict.fromkeys(found.free_symbols, _TYPICAL)) if known is None else known)


def bounds(size: torch.SymInt) -> tuple[float, float]:
    """What PyTorch's guards and checks have established."""
    found = size.node.shape_env.bound_sympy(size.node.expr)
    low, high = found.lower, found.upper
    return int(low) if low.is_Integer else -math.inf, int(high) if high.is_Integer else math.inf


def new_dim(name: str, least: float, most: float) -> lg.Dim:
    return lg.Dim(name, int(max(least, 0)), None if most == math.inf else int(most))


def same(a: Size, b: Size) -> bool:
    gap = a - b
    return isinstance(gap, int) and not gap


def require_equal(a: Size, b: Size, message: str) -> None:
    extend.require_at_least(a, b, message)
    extend.require_at_least(b, a, message)


class Sizes(dict[Expr, Size]):
    """The size that each of PyTorch's symbols stands for."""

    def find(self, size: Any) -> Size | None:
        """None if it has a symbol that is not known, or is no arithmetic that sizes have."""
        try:
            return self._convert(expression(size))
        except lg.TraceError:  # The sign of a divisor is open.
            return None

    def _convert(self, expr: Expr) -> Size | None:
        if isinstance(expr, int) or expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            return self.get(expr)
        name, operands = type(expr).__name__, expr.args
        if name in ("FloorToInt", "CeilToInt") and type(operands[0]).__name__ == "IntTrueDiv":
            operands = operands[0].args
        elif name not in (*_FUNCTIONS, "Pow", "PowByNatural"):
            return None
        parts: list[Any] = list(map(self._convert, operands))
        if any(part is None for part in parts):
            return None
        first, second, *_ = parts
        found: Size | None
        if name in _FUNCTIONS:
            found = functools.reduce(_FUNCTIONS[name], parts)
        elif name.startswith("Pow"):
            found = first**second if isinstance(second, int) and second >= 0 else None
        else:
            found = first // second if name == "FloorToInt" else -(-first // second)
        return found

    def conform(self, x: Array, shape: Sequence[Any]) -> Array:
        """`x` with its sizes spelled as PyTorch spells them, so that later ops find them equal."""
        problem = f"the shape is {list(x.shape)} where PyTorch has {list(shape)}"
        if x.ndim != len(shape):
            raise lg.ShapeError(problem)
        for axis, size in enumerate(shape):
            wanted = self.find(size)
            if wanted is None:
                if expression(size).is_Symbol:
                    self[expression(size)] = x.shape[axis]
            elif not same(x.shape[axis], wanted):
                require_equal(x.shape[axis], wanted, problem)
                x = extend.narrow(x, axis, 0, wanted)
        return x


def memory_order(example: torch.Tensor) -> tuple[int, ...] | None:
    """The axes of a traced tensor from the slowest to the fastest, or None for the usual order."""
    strides = list(map(hint, example.stride()))
    long = [axis for axis, size in enumerate(example.shape) if hint(size) > 1]
    ranked = sorted(long, key=lambda axis: -strides[axis])
    if ranked == long or not all(strides[axis] for axis in long):
        return None
    moved = dict(zip(long, ranked, strict=True))
    return tuple(moved.get(axis, axis) for axis in range(example.ndim))


def is_dense(example: torch.Tensor) -> bool:
    """Whether its elements fill a stretch of memory, in any order of the axes."""
    step = 1
    for axis in reversed(memory_order(example) or range(example.ndim)):
        size = hint(example.shape[axis])
        if size > 1 and hint(example.stride(axis)) != step:
            return False
        step *= size
    return True


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
