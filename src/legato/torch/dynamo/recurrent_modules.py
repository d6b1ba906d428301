"""What Dynamo traces in place of the parts of `torch.nn`'s recurrent modules that it cannot.

A packed sequence's lengths stay data, so new ones need no new graph. The sizes that depend on them
are unbacked: the packed rows, the longest length, and the batch if nothing else gives it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence

from legato import Array
from legato.torch.dynamo.fallback import ORDER_OF_LENGTHS
from legato.torch.lowering.interpreter import Site, provided
from legato.torch.lowering.sizes import expression
from legato.torch.lowering.substitutes import define


def _unbacked_size(count: Tensor, holds: Tensor, message: str) -> Any:
    size = count.fake_mode.shape_env.create_unbacked_symint()
    torch._check(size >= 1)
    return size


def _measured(count: Array, holds: Array, message: str, *, site: Site) -> Any:
    size = site.scope.as_size(provided(count, holds, message))
    return site.scope.sizes.setdefault(expression(site.example), size)


# `Tensor.item` would break the graph, unless the user has asked Dynamo to capture every one. And an
# assertion would be checked only after the ops that a bad size makes fail.
_read_size = define(
    "read_size(Tensor count, Tensor holds, str message) -> SymInt", _unbacked_size, _measured
)


def _eager_order(lengths: Tensor) -> Tensor:
    """PyTorch's sort is not stable, and rows must line up with those of targets that it packs."""
    return lengths.sort(descending=True).indices.contiguous()


_order = torch.library.custom_op(f"legato::{ORDER_OF_LENGTHS}", _eager_order, mutates_args=())
_order.register_fake(lambda lengths: lengths.new_empty(lengths.shape))


def _pack(
    gather: Callable[[Tensor, Tensor], Tensor], x: Tensor, lengths: Tensor, is_sorted: bool
) -> PackedSequence:
    """`gather` gives what `x` holds for each pair of a step and a sequence."""
    device, inverse = x.device, None
    ranked, order = lengths.sort(descending=True).values, None
    if not is_sorted:
        lengths, order = ranked, _order(lengths).to(device)
        inverse = order.argsort()
    message = "with enforce_sorted, lengths must be in decreasing order"
    longest = _read_size(ranked[0].clamp(min=1), lengths == ranked, message)
    fit = (lengths > 0) & (lengths <= x.shape[0])
    total = _read_size(lengths.sum(), fit, "lengths must be from 1 to that of the input")
    batch_sizes = (torch.arange(longest, device="cpu")[:, None] < lengths).sum(1)
    batch_sizes._legato_batch = lengths.shape[0]
    sizes, places = batch_sizes.to(device), torch.arange(total, device=device)
    ends = sizes.cumsum(0)
    steps = torch.searchsorted(ends, places, right=True)
    rows = places - (ends - sizes)[steps]
    data = gather(steps, rows if order is None else order[rows])
    return PackedSequence(data, batch_sizes, order, inverse)


def _pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    x = input.transpose(0, 1) if batch_first else input
    lengths = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths, device="cpu")
    if lengths.shape != x.shape[1:2] or lengths.device.type != "cpu":
        raise RuntimeError("lengths must be a 1D tensor on the CPU, with one for each sequence")
    return _pack(lambda steps, rows: x[steps, rows], x, lengths.long(), enforce_sorted)


def _pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """PyTorch pads them first, which guards on every length."""
    x = torch.cat(list(sequences))
    lengths = torch.tensor([sequence.shape[0] for sequence in sequences], device="cpu")
    starts = (lengths.cumsum(0) - lengths).to(x.device)
    return _pack(lambda steps, rows: x[starts[rows] + steps], x, lengths, enforce_sorted)


def _batch_of(sequence: PackedSequence) -> Any:
    """Reading it waits for the device, and gives a size that Dynamo knows nothing of."""
    if sequence.sorted_indices is not None:
        return sequence.sorted_indices.shape[0]
    known = getattr(sequence.batch_sizes, "_legato_batch", None)
    if known is not None:
        return known
    first = sequence.batch_sizes[0]
    return _read_size(first, first > 0, "batch_sizes must be greater than 0")


def _pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    data, batch_sizes, _, rows = sequence
    if rows is None:
        rows = torch.arange(_batch_of(sequence), device=data.device)
    sizes = batch_sizes.to(data.device)
    lengths = (rows[:, None] < sizes).sum(1)
    if total_length is not None:
        torch._check(total_length >= sizes.shape[0])
        sizes = torch.cat([sizes, sizes.new_zeros(total_length - sizes.shape[0])])
    starts = sizes.cumsum(0) - sizes
    sizes, starts, rows = (
        (sizes, starts, rows[:, None]) if batch_first else (sizes[:, None], starts[:, None], rows)
    )
    live = rows < sizes
    found = data[torch.where(live, starts + rows, 0)]
    live = live[(..., *[None] * (data.ndim - 1))]
    return found.masked_fill(~live, padding_value), lengths.cpu()


def _forward(self: Any, input: Any, hx: Any = None) -> Any:
    is_lstm = self.mode == "LSTM"
    if not isinstance(input, PackedSequence):
        kind = nn.LSTM if is_lstm else nn.GRU if self.mode == "GRU" else nn.RNN
        return kind.forward(self, input, hx)
    self._update_flat_weights()
    data, batch_sizes, order, inverse = input
    self.check_input(data, batch_sizes)
    depth = self.num_layers * (2 if self.bidirectional else 1)
    widths = [self.proj_size or self.hidden_size, self.hidden_size][: 2 if is_lstm else 1]
    if hx is None:
        batch = _batch_of(input)
        state = [data.new_zeros(depth, batch, width) for width in widths]
    else:
        state = list(hx) if is_lstm else [hx]
        batch = state[0].shape[1] if order is None else order.shape[0]
        for part, width in zip(state, widths, strict=True):
            self.check_hidden_size(part, (depth, batch, width))
        state = state if order is None else [part.index_select(1, order) for part in state]
    options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
    y, *last = getattr(torch, self.mode.lower())(
        data, batch_sizes, state if is_lstm else state[0], self._flat_weights, *options
    )
    final = self.permute_hidden(tuple(last) if is_lstm else last[0], inverse)
    return PackedSequence(y, batch_sizes, order, inverse), final


def _flatten_parameters(self: nn.RNNBase) -> None:
    """Only cuDNN needs the weights in one buffer."""


PACKING: dict[Any, Callable[..., Any]] = {
    rnn.pack_padded_sequence: _pack_padded_sequence,
    rnn.pack_sequence: _pack_sequence,
    rnn.pad_packed_sequence: _pad_packed_sequence,
}
METHODS: dict[Any, Callable[..., Any]] = {
    nn.RNNBase.flatten_parameters: _flatten_parameters,
    **{kind.forward: _forward for kind in (nn.LSTM, nn.GRU, nn.RNN)},
}
