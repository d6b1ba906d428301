"""The specs of a graph's inputs, and the dynamic sizes that they define."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import legato as lg
from legato.torch.lowering.sizes import Expr, Sizes, bounds, expression, new_dim
from legato.torch.tensors import spec_of


class Ports:
    """An input's size must be a name in legato, and may be an expression in PyTorch.

    Such an expression gets a name of its own, which `Sizes.conform` then checks and replaces.
    """

    def __init__(self, limits: Callable[[Any], tuple[float, float]] = bounds) -> None:
        self.sizes, self._limits = Sizes(), limits
        self.dims: dict[str, lg.Dim] = {}
        self._derived: dict[Expr, lg.Dim] = {}

    def name_symbol(self, size: Any, name: str) -> bool:
        """Give `size` a `Dim` if it is a symbol that has none. Says whether it was."""
        symbol = expression(size)
        is_new = not isinstance(symbol, int) and symbol.is_Symbol and symbol not in self.sizes
        if is_new:
            least, most = self._limits(size)
            # An int that counts from the end of an axis is named by its magnitude.
            self.dims[name] = new_dim(name, *((-most, -least) if most < 0 else (least, most)))
            self.sizes[symbol] = -self.dims[name] if most < 0 else self.dims[name]
        return bool(is_new)

    def spec(self, example: Any, name: str, order: Sequence[int] | None = None) -> lg.Spec:
        """Every symbol that stands alone somewhere must have been named."""
        axes = order or range(example.ndim)
        shape = [self._size(example.shape[axis], f"{name}.{axis}") for axis in axes]
        return spec_of(example, shape)

    def _size(self, size: Any, name: str) -> Any:
        expr = expression(size)
        if isinstance(expr, int) or expr.is_Symbol:
            return self.sizes.find(size)
        own = self._derived.setdefault(expr, new_dim(name, *self._limits(size)))
        for symbol in expr.free_symbols - self.sizes.keys():
            factor, rest = expr.coeff(symbol), expr.subs(symbol, 0)
            if not (factor.is_Integer and rest.is_Integer and factor * symbol + rest == expr):
                raise lg.CompileError(
                    f"the size {name} is {expr}, from which {symbol} cannot be found"
                )
            self.sizes[symbol] = (own - int(rest)) // int(factor)
        return own
