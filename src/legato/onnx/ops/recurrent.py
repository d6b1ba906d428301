"""LSTM, GRU and RNN. The usual forms go to the tuned layers, and the others to a `scan`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato import Array, nn
from legato.onnx.importer.graphs import Node
from legato.onnx.importer.registry import Data, op
from legato.onnx.importer.values import Value, to_array
from legato.onnx.ops.shapes import on_device

Activation = Callable[[Array], Array]
State = tuple[Array, ...]

_DEFAULTS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
# Where ONNX has each of the gates of `lg.nn`.
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2)}
# Each with the defaults of the parameters that it takes: none, alpha, or alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], Sequence[float]]] = {
    "affine": (lambda x, a, b: a * x + b, (1.0, 0.0)),
    "elu": (nn.elu, (1.0,)),
    "hardsigmoid": (lambda x, a, b: lg.clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (nn.leaky_relu, (0.01,)),
    "relu": (nn.relu, ()),
    "scaledtanh": (lambda x, a, b: a * lg.tanh(b * x), (1.0, 1.0)),
    "sigmoid": (nn.sigmoid, ()),
    "softplus": (nn.softplus, ()),
    "softsign": (nn.softsign, ()),
    "tanh": (lg.tanh, ()),
    "thresholdedrelu": (lambda x, a: lg.where(x > a, x, 0), (1.0,)),
}


@op("LSTM", "GRU", "RNN", precision="weighted")
def recurrent(
    x: Array,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Array | None = None,
    h: Array | None = None,
    c: Array | None = None,
    peepholes: Array | None = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    node: Node,
) -> tuple[Array, ...]:
    rows, usual = x if layout else x.transpose(1, 0, 2), _DEFAULTS[node.op]
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    names = list(activations or usual * 2)[: len(usual) * len(ways)]
    plain = names == usual * len(ways) and peepholes is None and clip is None and not input_forget
    tuned = plain and (node.op == "LSTM" or (node.op == "GRU" and linear_before_reset))
    # Only gates are clipped, and an LSTM's third function takes its cell.
    clips = [clip, clip, None][: len(usual)] * len(ways)
    functions = activations_of(names, activation_alpha, activation_beta, clips)
    outputs, states = [], []
    for n, reverse in enumerate(ways):
        zeros = lg.zeros((rows.shape[0], r.shape[2]), x.dtype)
        given = (h, c)[: 1 + (node.op == "LSTM")]
        state = tuple(zeros if s is None else s[:, n] if layout else s[n] for s in given)
        weights = [_part(item, n) for item in (w, r)]
        weights += [] if b is None else list(_part(b, n).reshape(2, -1))
        if tuned:
            ordered = [_reordered(item, _GATES[node.op]) for item in weights]
            layer: Any = nn.lstm if node.op == "LSTM" else nn.gru
            start = state if node.op == "LSTM" else state[0]
            y, last = layer(rows, *ordered, state=start, lengths=lengths, reverse=reverse)
            state = last if node.op == "LSTM" else (last,)
        else:
            own = functions[n * len(usual) :]
            extra = {"LSTM": input_forget, "GRU": linear_before_reset, "RNN": 0}[node.op]
            peeps = None if peepholes is None else peepholes[n].reshape(3, -1)
            w_x, w_h, *biases = map(on_device, weights)
            b_x, b_h = biases or [lg.zeros(w_x.shape[0], x.dtype)] * 2
            step = _CELLS[node.op](w_h, b_h, own, peeps, extra)
            y, state = _scan(step, nn.linear(rows, w_x, b_x), state, lengths, reverse)
        if lengths is not None:
            # ONNX Runtime does not pass on the first state of an empty sequence.
            state = tuple(lg.where(lengths[:, None] > 0, part, 0) for part in state)
        outputs.append(y)
        states.append(state)
    joined = lg.stack(outputs, axis=2)
    lasts = (lg.stack(parts, axis=layout) for parts in zip(*states, strict=True))
    return joined if layout else joined.transpose(1, 2, 0, 3), *lasts


def _part(weights: Value, way: int) -> Data:
    return (weights if isinstance(weights, np.ndarray) else to_array(weights))[way]


def _reordered(weights: Data, order: Sequence[int]) -> Array:
    gates = weights.reshape(len(order), -1, *weights.shape[1:])
    xp: Any = np if isinstance(weights, np.ndarray) else lg
    return on_device(xp.concat([gates[n] for n in order]))


def activations_of(
    names: Sequence[str],
    alphas: Sequence[float],
    betas: Sequence[float],
    clips: Sequence[float | None],
) -> list[Activation]:
    supplies = iter(alphas), iter(betas)

    def make(name: str, clip: float | None) -> Activation:
        function, defaults = _ACTIVATIONS[name.lower()]
        options = [next(supply, value) for supply, value in zip(supplies, defaults, strict=False)]
        return lambda x: function(x if clip is None else lg.clip(x, -clip, clip), *options)

    return list(map(make, names, clips))


def _gates(x: Array, count: int) -> tuple[Array, ...]:
    return lg.unstack(x.reshape(x.shape[0], count, x.shape[1] // count), axis=1)


def lstm_cell(
    gates: Array, c: Array, f: Sequence[Activation], peeps: Array | None, coupled: int
) -> State:
    def peeped(gate: Array, number: int, cell: Array) -> Array:
        return f[0](gate if peeps is None else gate + peeps[number] * cell)

    i, o, forget, candidate = _gates(gates, 4)
    i = peeped(i, 0, c)
    c = (1 - i if coupled else peeped(forget, 2, c)) * c + i * f[1](candidate)
    return peeped(o, 1, c) * f[2](c), c


def _lstm(r: Array, bias: Array, f: Sequence[Activation], peeps: Array | None, coupled: int) -> Any:
    return lambda x, h, c: lstm_cell(x + nn.linear(h, r, bias), c, f, peeps, coupled)


def _gru(r: Array, bias: Array, f: Sequence[Activation], peeps: None, linear_first: int) -> Any:
    def step(x: Array, h: Array) -> State:
        (x_z, x_r, x_h), (h_z, h_r, h_h) = _gates(x, 3), _gates(nn.linear(h, r, bias), 3)
        z, reset, last = f[0](x_z + h_z), f[0](x_r + h_r), slice(2 * h.shape[1], None)
        past = reset * h_h if linear_first else nn.linear(reset * h, r[last], bias[last])
        return ((1 - z) * f[1](x_h + past) + z * h,)

    return step


def _rnn(r: Array, bias: Array, f: Sequence[Activation], peeps: None, unused: int) -> Any:
    return lambda x, h: (f[0](x + nn.linear(h, r, bias)),)


_CELLS: dict[str, Callable[..., Any]] = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}


def _scan(
    step: Callable[..., State], x: Array, state: State, lengths: Array | None, reverse: bool
) -> tuple[Array, State]:
    def advance(old: State, item: tuple[Array, Array]) -> tuple[State, Array]:
        new = step(item[0], *old)
        if lengths is None:
            return new, new[0]
        live = (item[1] < lengths)[:, None]
        return tuple(lg.where(live, a, b) for a, b in zip(new, old, strict=True)), lg.where(
            live, new[0], 0
        )

    state, y = lg.scan(
        advance, state, (x.transpose(1, 0, 2), lg.arange(x.shape[1])), reverse=reverse
    )
    return y.transpose(1, 0, 2), state
