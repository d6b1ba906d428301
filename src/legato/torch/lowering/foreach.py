"""The ops of optimizers that take lists of tensors, as one op for each tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

_SAME_NAME = (
    "abs acos add asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac "
    "lerp log log10 log1p log2 max mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt "
    "sub tan tanh trunc"
)
_OTHERS: dict[str, Callable[..., Tensor]] = {
    "addcdiv": lambda x, a, b, value=1: x + value * (a / b),
    "addcmul": lambda x, a, b, value=1: x + value * (a * b),
    "copy": torch.ops.aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(function: Callable[..., Tensor], spread: bool, *args: Any, **kwargs: Any) -> Any:
    """With `spread`, the last argument is a tensor that has a number for each."""
    args = (*args[:-1], args[-1].unbind()) if spread else args
    lists = [x for x in args if isinstance(x, list | tuple)]
    return [
        function(*(x[n] if isinstance(x, list | tuple) else x for x in args), **kwargs)
        for n in range(len(lists[0]))
    ]


def decompositions() -> Iterator[tuple[Any, Callable[..., Any]]]:
    functions = {name: getattr(torch, name) for name in _SAME_NAME.split()} | _OTHERS
    for name, function in functions.items():
        family = getattr(torch.ops.aten, f"_foreach_{name}")
        for overload in family.overloads():
            if not (op := getattr(family, overload))._schema.is_mutable:
                spread = name.startswith("addc") and overload == "Tensor"
                yield op, functools.partial(_for_each, function, spread)
