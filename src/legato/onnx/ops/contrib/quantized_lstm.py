"""An LSTM whose input and state are quantised as it runs, as `quantize_dynamic` leaves it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import legato as lg
from legato import Array
from legato.onnx.importer.registry import op
from legato.onnx.ops.contrib.qlinear import dynamic_quantize_matmul
from legato.onnx.ops.recurrent import State, activations_of, lstm_cell


def _run(
    cell: Callable[[Array, Array], State],
    recur: Callable[[Array], Array],
    inputs: Array,
    state: State,
    is_live: Array,
) -> tuple[Array, State]:
    def advance(old: State, item: tuple[Array, Array]) -> tuple[State, Array]:
        # A row that has ended gives zeros, which are what the next step's quantiser sees of it.
        (output, h, c), (x, live) = old, item
        new_h, new_c = cell(x + recur(output), c)
        output = lg.where(live, new_h, 0)
        return (output, lg.where(live, new_h, h), lg.where(live, new_c, c)), output

    (_, *last), y = lg.scan(advance, (state[0], *state), (inputs, is_live))
    return y, tuple(lg.where(is_live[0], x, 0) for x in last)


@op("com.microsoft.DynamicQuantizeLSTM", precision="wide")
def dynamic_quantize_lstm(
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    lengths: Array | None,
    h: Array | None,
    c: Array | None,
    peepholes: Array | None,
    w_scale: Array,
    w_zero: Array,
    r_scale: Array,
    r_zero: Array,
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
) -> tuple[Array, ...]:
    ways = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * len(ways)
    functions = activations_of(names, activation_alpha, activation_beta, [clip, clip, None] * 2)
    steps, batch = x.shape[:2]
    times = lg.arange(steps).reshape(steps, 1, 1)
    ends = (lg.full((batch,), steps) if lengths is None else lengths).reshape(1, batch, 1)
    is_live = times < ends
    # The rows of a step share a scale, so in reverse too they must all start together.
    backwards = lg.where(is_live, ends - 1 - times, times)
    x = lg.where(times < ends.max(), x, 0)
    results = []
    for n, reverse in enumerate(ways):
        bias = None if b is None else b[n].reshape(2, -1).sum(0)
        inputs = dynamic_quantize_matmul(x, w[n], w_scale[n], w_zero[n], bias)
        recur = functools.partial(
            dynamic_quantize_matmul, b=r[n], b_scale=r_scale[n], b_zero=r_zero[n]
        )
        peeps = None if peepholes is None else peepholes[n].reshape(3, -1)
        cell = functools.partial(lstm_cell, f=functions[3 * n :], peeps=peeps, coupled=input_forget)
        state = tuple(lg.zeros((batch, r.shape[1])) if s is None else s[n] for s in (h, c))
        inputs = lg.take_along_axis(inputs, backwards, axis=0) if reverse else inputs
        y, state = _run(cell, recur, inputs, state, is_live)
        results.append((lg.take_along_axis(y, backwards, axis=0) if reverse else y, *state))
    outputs, *states = zip(*results, strict=True)
    return lg.stack(outputs, axis=1), *map(lg.stack, states)
