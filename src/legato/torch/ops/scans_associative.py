"""`associative_scan`, which transformers' Mamba layers use on a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.scan import scan_op

import legato as lg
from legato import Array
from legato.torch.lowering.interpreter import Site
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.substitutes import substitutes
from legato.torch.ops.control import require_steady, run_body


@lowers("higher_order::associative_scan")
def associative_scan(body: Any, xs: Sequence[Array], fixed: Any, *, site: Site) -> list[Array]:
    require_steady(body)
    return lg.associative_scan(
        lg.vmap(lambda a, b: run_body(body, [*a, *b, *fixed], site)), list(xs)
    )


@substitutes(associative_scan_op)
def step_by_step(combine: Any, xs: Sequence[Tensor], fixed: Sequence[Any]) -> Any:
    """PyTorch's gradient of it is quadratic in the length, and wrong if the leaves mix."""
    operands = (x for x in (*xs, *fixed) if isinstance(x, Tensor))
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in operands)):
        return NotImplemented
    count = len(xs)

    def step(*given: Tensor) -> list[Tensor]:
        items, is_first = given[count : 2 * count], given[2 * count]
        combined = combine(*given[: 2 * count], *given[2 * count + 1 :])
        state = [torch.where(is_first, *pair) for pair in zip(items, combined, strict=True)]
        return [*state, *(x.clone() for x in state)]

    xs = [x.contiguous() for x in xs]
    is_first = torch.arange(xs[0].shape[0], device=xs[0].device) == 0
    return tuple(scan_op(step, [x[0].clone() for x in xs], [*xs, is_first], tuple(fixed))[count:])
