"""The checks of eager PyTorch's kernels that its own decompositions leave out."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from legato.torch.lowering.interpreter import named_arguments, require_fit

aten = torch.ops.aten
#: Each takes the op's arguments by name, and may replace some.
CHECKS: dict[Any, Callable[[dict[str, Any]], None]] = {}
#: Those of the ops that autograd spells out, before any table of decompositions is asked.
COMPOSITE = (
    aten.one_hot.default,
    aten.quantile.default,
    aten.nanquantile.default,
    aten.nll_loss_nd.default,
)
_NO_REDUCTION, _SUM = 0, 2


def _checks(*ops: Any) -> Callable[[Callable[[dict[str, Any]], None]], None]:
    return lambda check: CHECKS.update(dict.fromkeys(ops, check))


def _require_within(x: Tensor, low: Any, high: Any, message: str) -> None:
    torch._assert_async(((x >= low) & (x <= high)).all(), message)


@_checks(aten.binary_cross_entropy.default)
def _probabilities(given: dict[str, Any]) -> None:
    for name, what in (("self", "input"), ("target", "target")):
        _require_within(given[name], 0, 1, f"all elements of {what} should be between 0 and 1")


@_checks(aten.one_hot.default)
def _classes(given: dict[str, Any]) -> None:
    x, count = given["self"], given["num_classes"]
    if isinstance(count, int) and count == -1:
        torch._assert_async((x >= 0).all(), "class values must be non-negative")
    else:
        _require_within(x, 0, count - 1, "class values must be from 0 to num_classes - 1")


@_checks(aten.nll_loss_nd.default)
def _batch_of_one(given: dict[str, Any]) -> None:
    """With dynamic sizes, PyTorch would trace the loss of a lone target by reading its value."""
    if given["self"].ndim == 1 and not given["target"].ndim:
        given["self"], given["target"] = given["self"][None], given["target"][None]
        given["reduction"] = _SUM if given["reduction"] == _NO_REDUCTION else given["reduction"]


@_checks(aten.quantile.default, aten.nanquantile.default)
def _quantiles(given: dict[str, Any]) -> None:
    _require_within(given["q"], 0, 1, "q values must be in the range [0, 1]")


@_checks(aten.max_unpool2d.default, aten.max_unpool3d.default)
def _places(given: dict[str, Any]) -> None:
    area = math.prod(given["output_size"])
    _require_within(given["indices"], 0, area - 1, "found an invalid max index")


@_checks(aten.multilabel_margin_loss_forward.default)
def _labels(given: dict[str, Any]) -> None:
    x = given["self"]
    _require_within(given["target"], -1, (x.shape[-1] if x.ndim else 1) - 1, "target out of range")


@_checks(aten.index_add.default, aten.index_copy.default)
def _forward_only(given: dict[str, Any]) -> None:
    """A negative index would count from the end, so it is put beyond that."""
    x, index = given["self"], given["index"]
    given["index"] = torch.where(index < 0, x.shape[given["dim"]] if x.ndim else 1, index)


@_checks(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _from_either_end(given: dict[str, Any]) -> None:
    """It is spelled out in `index_copy`, which takes no negative index and no other dtype."""
    x, index = given["self"], given["index"]
    require_fit(given["value"], x.dtype)
    if isinstance(given["value"], Tensor):
        given["value"] = given["value"].to(x.dtype)
    given["index"] = index + (index < 0) * (x.shape[given["dim"]] if x.ndim else 1)


@_checks(aten.masked_fill.Scalar)
def _filler(given: dict[str, Any]) -> None:
    require_fit(given["value"], given["self"].dtype)


@_checks(aten.threshold.default)
def _threshold(given: dict[str, Any]) -> None:
    dtype = given["self"].dtype
    require_fit(given["value"], dtype)
    if not dtype.is_floating_point:
        require_fit(given["threshold"], dtype)


@_checks(aten.smooth_l1_loss.default)
def _beta(given: dict[str, Any]) -> None:
    torch._check(given["beta"] >= 0, lambda: "smooth_l1_loss does not support a negative beta")


def checked(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """`decomposition` of `op`, after its check."""

    def decompose(*args: Any, **kwargs: Any) -> Any:
        given = named_arguments(op, args, kwargs)
        # An assertion has no rule for `torch.vmap`.
        if not torch._C._are_functorch_transforms_active():
            CHECKS[op](given)
        by_name = {x.name: given.pop(x.name) for x in op._schema.arguments if x.kwarg_only}
        return decomposition(*given.values(), **by_name)

    return decompose


def with_checks(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    return {op: checked(op, f) if op in CHECKS else f for op, f in table.items()}
