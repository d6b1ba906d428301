"""The CTC loss.

PyTorch's own ops for it, cuDNN's too, are chosen and sized by the lengths' values, so no graph can
hold them. Ours takes their place, and like cuDNN's gives the gradient with the loss.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

import legato as lg
from legato import Array, nn
from legato.torch.lowering.substitutes import define, substitutes

_MEAN, _SUM = 1, 2


def _lower(
    log_probs: Array, targets: Array, frames: Array, labels: Array, blank: int, zero_infinity: bool
) -> list[Array]:
    # PyTorch lets the blank be a label too. It is then one more class, with the same probability.
    classes = log_probs.shape[2]
    targets = lg.where(targets == blank, classes, lg.where(targets < classes, targets, -1))

    def each_loss(x: Array) -> Array:
        x = lg.concat([x, x[..., blank][..., None]], axis=-1)
        return nn.ctc_loss(x, targets, frames, labels, blank, "none")

    losses, pullback = lg.vjp(each_loss, log_probs)
    # PyTorch's gradient is that of the logits whose log-softmax these would be.
    gradient = pullback(lg.ones_like(losses))[0] + lg.exp(log_probs)
    gradient = lg.where(losses[:, None] == lg.inf, lg.nan, gradient)
    is_dropped = (losses == lg.inf) & zero_infinity
    is_live = (lg.arange(log_probs.shape[0])[:, None] < frames) & ~is_dropped
    return [lg.where(is_dropped, 0, losses), lg.where(is_live[..., None], gradient, 0)]


_loss_and_gradient = define(
    "ctc_loss(Tensor log_probs, Tensor targets, Tensor input_lengths, Tensor target_lengths, "
    "int blank, bool zero_infinity) -> (Tensor, Tensor)",
    lambda x, *rest: (x.new_empty(x.shape[1]), x.new_empty(x.shape)),
    _lower,
)


class _Losses(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        losses, gradient = _loss_and_gradient(*arguments)
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad[:, None], *[None] * 5


@substitutes(torch.ops.aten.ctc_loss.Tensor, torch.ops.aten.ctc_loss.IntList)
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Any:
    if log_probs.dtype not in (torch.float32, torch.float64) or log_probs.ndim not in (2, 3):
        return NotImplemented
    torch._check(0 <= blank < log_probs.shape[-1], lambda: "ctc_loss: the blank is not a class")
    frames, labels = (
        x.reshape(-1) if isinstance(x, Tensor) else torch.tensor(x, device="cpu")
        for x in (input_lengths, target_lengths)
    )
    rows = log_probs if log_probs.ndim == 3 else log_probs[:, None]
    for lengths in (frames, labels):
        torch._check(lengths.numel() == rows.shape[1], lambda: "ctc_loss: each row needs a length")
    losses = _Losses.apply(rows, targets.long(), frames, labels, blank, zero_infinity)
    if reduction == _MEAN:
        return (losses / labels.to(losses).clamp_min(1)).mean()
    return losses.sum() if reduction == _SUM or log_probs.ndim == 2 else losses
