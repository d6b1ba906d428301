"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, each layer and direction as one loop on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

import legato as lg
from legato import Array, nn
from legato.torch.lowering.interpreter import Site, provided, widen
from legato.torch.lowering.registry import lowers
from legato.torch.tensors import precision

#: One direction of one layer, called as `nn.gru` is.
Layer: TypeAlias = Callable[..., tuple[Array, Any]]


def _lstm(x: Array, *weights: Array, **options: Any) -> tuple[Array, Any]:
    """The weights come in pairs, but for a projection, which is last."""
    if len(weights) % 2:
        return nn.lstm(x, *weights[:-1], w_hr=weights[-1], **options)
    return nn.lstm(x, *weights, **options)


def _elman(
    activation: Callable[[Array], Array],
    x: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None = None,
    b_hh: Array | None = None,
    *,
    state: Array,
    lengths: Array | None,
    reverse: bool,
) -> tuple[Array, Array]:
    """`nn.RNN`'s layer. Beyond a row's length, `y` is not zero."""

    def step(h: Array, row: tuple[Array, Array | None]) -> tuple[Array, Array]:
        own, alive = row
        y = activation(widen(own) + widen(nn.linear(h, w_hh, b_hh))).astype(h.dtype)
        return (y if alive is None else lg.where(alive, y, h)), y

    live = None if lengths is None else lg.arange(x.shape[1])[:, None, None] < lengths[:, None]
    # These would count as matmuls, and a recurrent layer's TF32 needs cuDNN's setting too.
    with nullcontext() if precision().rnn == "tf32" else lg.matmul_precision("float32"):
        inputs = nn.linear(x, w_ih, b_ih).transpose(1, 0, 2)
        last, y = lg.scan(step, state, (inputs, live), reverse=reverse)
    return y.transpose(1, 0, 2), last


LAYERS: dict[str, Layer] = {
    "lstm": _lstm,
    "gru": nn.gru,
    "rnn_tanh": functools.partial(_elman, lg.tanh),
    "rnn_relu": functools.partial(_elman, nn.relu),
}


def _stack(
    layer: Layer,
    x: Array,
    lengths: Array | None,
    states: Any,
    weights: Sequence[Array],
    options: Sequence[Any],
    site: Site,
) -> list[Array]:
    """The output for `x` [B, T, F], and the parts of the last state."""
    _, depth, chance, training, both_ways = options
    ways, finals = 1 + both_ways, []
    count = len(weights) // (depth * ways)
    key = site.key() if training and chance else None
    for level in range(depth):
        if level and key is not None:
            x = nn.dropout(x, chance, key=lg.random.fold_in(key, level))
        outputs = []
        for way in range(ways):
            n = level * ways + way
            own, state = weights[n * count :][:count], lg.tree.map(lambda h, n=n: h[n], states)
            y, final = layer(x, *own, state=state, lengths=lengths, reverse=bool(way))
            outputs.append(y)
            finals.append(lg.tree.leaves(final))
        x = lg.concat(outputs, axis=-1)
    return [x, *map(lg.stack, zip(*finals, strict=True))]


def _padded(
    layer: Layer, x: Array, states: Any, weights: Any, *options: Any, site: Site
) -> list[Array]:
    order = (0, 1, 2) if options[-1] else (1, 0, 2)
    y, *last = _stack(layer, x.transpose(*order), None, states, weights, options[:-1], site)
    return [y.transpose(*order), *last]


def _packed(
    layer: Layer, data: Array, sizes: Array, states: Any, weights: Any, *options: Any, site: Site
) -> list[Array]:
    """`data` holds each step's live rows in turn, and `sizes` says how many those are."""
    batch, total = lg.tree.leaves(states)[0].shape[1], lg.asarray(data.shape[0])
    rows, ends = lg.arange(batch)[:, None], lg.cumulative_sum(sizes)
    fits = (sizes[0] == lg.asarray(batch)) & (ends[-1] == total)
    ends = provided(ends, fits, "batch_sizes does not match the packed data and the state")
    live, starts = rows < sizes, ends - sizes
    x = data[lg.where(live, starts + rows, 0)]
    y, *last = _stack(layer, x, live.sum(1), states, weights, options, site)
    places = lg.arange(data.shape[0])
    steps = lg.searchsorted(ends, places, side="right")
    return [y[places - starts[steps], steps], *last]


for _name, _layer in LAYERS.items():
    lowers(f"{_name}.input")(functools.partial(_padded, _layer))
    lowers(f"{_name}.data")(functools.partial(_packed, _layer))
