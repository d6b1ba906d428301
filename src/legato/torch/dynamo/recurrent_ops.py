"""What ATen's recurrent ops are to fake tensors: the layers' shapes and dtypes, and the cells.

PyTorch finds a layer's shapes by unrolling it, and 2.11 gets an LSTM's states wrong. Its cells are
fused kernels on a GPU, of which the GRU's cannot be traced.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils import _pytree as pytree

from legato.torch.ops.recurrent import LAYERS

LAYER_OPS = [f"{name}.{overload}" for name in LAYERS for overload in ("input", "data")]


def _states(given: dict[str, Any]) -> Sequence[Tensor]:
    return [given["hx"]] if isinstance(given["hx"], Tensor) else given["hx"]


def result_shapes(given: dict[str, Any]) -> tuple[Tensor, ...]:
    """Empty results for a layer's arguments by name. Time is the slowest axis, as in eager."""
    x, states, batch_first = next(iter(given.values())), _states(given), given.get("batch_first")
    steps = x.transpose(0, 1) if batch_first else x
    torch._check(steps.shape[0] > 0, lambda: "a recurrent layer needs at least one step")
    y = x.new_empty(*steps.shape[:-1], states[0].shape[-1] * (1 + given["bidirectional"]))
    return y.transpose(0, 1) if batch_first else y, *(x.new_empty(h.shape) for h in states)


def with_autocast(
    name: str, given: dict[str, Any], apply: Callable[[dict[str, Any]], Sequence[Tensor]]
) -> tuple[Tensor, ...]:
    """Autocast has no rule for a layer, only for the kernels that eager PyTorch would pick."""
    x, states = next(iter(given.values())), _states(given)
    device = x.device.type
    if not torch.is_autocast_enabled(device) or x.dtype == torch.float64:
        return tuple(apply(given))
    # cuDNN's rule is float16 whatever the dtype of autocast.
    narrow = torch.float16 if x.is_cuda else torch.get_autocast_dtype(device)
    cast = pytree.tree_map_only(
        Tensor, lambda a: a.to(narrow) if a.is_floating_point() else a, given
    )
    results = list(apply(cast))
    # On the CPU only matmuls narrow, unless the layer is oneDNN's.
    is_projected = states[0].shape[-1] != states[-1].shape[-1]
    if not x.is_cuda and (is_projected or name in ("gru.input", "gru.data", "lstm.data")):
        wide, first = torch.promote_types(states[-1].dtype, narrow), 2 if is_projected else 0
        results[first:] = [y.to(wide) for y in results[first:]]
    return tuple(results)


def _gates(x: Tensor, h: Tensor, weights: Sequence[Any]) -> tuple[Tensor, Tensor, torch.dtype]:
    """The projections of `x` and `h` in float32 or wider, and the dtype that they had."""
    w_ih, w_hh, b_ih, b_hh = (*weights, None, None)[:4]
    torch._check(x.shape[0] == h.shape[0], lambda: "the input and the state differ in batch size")
    inputs, hidden = linear(x, w_ih, b_ih), linear(h, w_hh, b_hh)
    wide = torch.promote_types(inputs.dtype, torch.float32)
    return inputs.to(wide), hidden.to(wide), inputs.dtype


def _lstm_cell(x: Tensor, state: Sequence[Tensor], *weights: Any) -> tuple[Tensor, Tensor]:
    h, c = state
    torch._check(h.shape == c.shape, lambda: f"h is {list(h.shape)} and c is {list(c.shape)}")
    inputs, hidden, dtype = _gates(x, h, weights)
    i, f, g, o = (inputs + hidden).chunk(4, 1)
    moved, dtype = f.sigmoid() * c + i.sigmoid() * g.tanh(), torch.promote_types(dtype, c.dtype)
    return (o.sigmoid() * moved.tanh()).to(dtype), moved.to(dtype)


def _gru_cell(x: Tensor, h: Tensor, *weights: Any) -> Tensor:
    inputs, hidden, dtype = _gates(x, h, weights)
    (x_r, x_z, x_n), (h_r, h_z, h_n) = inputs.chunk(3, 1), hidden.chunk(3, 1)
    n = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
    return (n + (x_z + h_z).sigmoid() * (h - n)).to(torch.promote_types(dtype, h.dtype))


def _elman_cell(activation: Any, x: Tensor, h: Tensor, *weights: Any) -> Any:
    inputs, hidden, dtype = _gates(x, h, weights)
    return activation(inputs + hidden).to(dtype)


CELLS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.lstm_cell.default: _lstm_cell,
    torch.ops.aten.gru_cell.default: _gru_cell,
    torch.ops.aten.rnn_tanh_cell.default: functools.partial(_elman_cell, torch.tanh),
    torch.ops.aten.rnn_relu_cell.default: functools.partial(_elman_cell, torch.relu),
}
