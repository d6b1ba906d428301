"""LSTM and GRU layers. Only the matmul with the previous step's output is inside the loop.

Within this file time is the first axis. The gates and an LSTM's `c` are float32 or wider, and `h`
is rounded at each step to the dtype of the weights that it meets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType
from legato.ops.control.scan import scan
from legato.ops.core import autocast
from legato.ops.core.apply import composite
from legato.ops.core.arguments import require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, astype, promote, together, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg.matmul import bmm, linear_p
from legato.ops.nn.activations import sigmoid_for
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import tanh
from legato.ops.shape import views
from legato.ops.shape.creation import arange, zeros, zeros_like
from legato.ops.shape.manipulation import unstack

#: `h`, and for an LSTM `c`.
State: TypeAlias = list[Array]

_GATES = {"lstm": 4, "gru": 3}


def lstm(
    x: ArrayLike,
    w_ih: ArrayLike,
    w_hh: ArrayLike,
    b_ih: ArrayLike | None = None,
    b_hh: ArrayLike | None = None,
    *,
    w_hr: ArrayLike | None = None,
    state: tuple[ArrayLike, ArrayLike] | None = None,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[Array, tuple[Array, Array]]:
    """One direction of one layer of PyTorch's LSTM: `y` [B, T, H], and the last `(h, c)`.

    `x` is [B, T, F], `w_ih` [4H, F], `w_hh` [4H, H] and the biases [4H]. `state` is a pair of
    [B, H], and zeros if not given. A row takes only its first `lengths` [B] steps, from the last of
    them if `reverse`. Beyond them `x` has no effect and `y` is zero.

    So `lengths` act as packing does in PyTorch, even for a NaN, and the state stays. They are
    clamped to 0 and T. B and T may be dynamic. For both directions, call it again with `reverse`.

    A layer is one loop on the device, outside `jit` too. On a GPU with room on its SMs for `w_hh`,
    that loop is one kernel, and so is the backward's. The input's projection and the weights'
    gradients are single GEMMs outside the loop. Only a gradient stores every step's state, in
    float32. In fp16 and bf16, `h` is rounded at each step and `c` only at the end.

    With the projection `w_hr` [P, H], each step's `h` is multiplied by it. Then `y` is [B, T, P],
    `h` is [B, P] and `w_hh` is [4H, P].
    """
    if not (state is None or (isinstance(state, tuple | list) and len(state) == 2)):
        raise ArgumentError("lstm: the state must be a pair, (h, c)")
    parameters = w_ih, w_hh, b_ih, b_hh
    y, h, c = _layer("lstm", x, parameters, state or (None, None), lengths, reverse, w_hr)
    return y, (h, c)


def gru(
    x: ArrayLike,
    w_ih: ArrayLike,
    w_hh: ArrayLike,
    b_ih: ArrayLike | None = None,
    b_hh: ArrayLike | None = None,
    *,
    state: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    reverse: bool = False,
) -> tuple[Array, Array]:
    """One direction of one layer of PyTorch's GRU: `y` [B, T, H], and the last `h`.

    The arguments are those of `lstm`, with 3H for 4H, and `state` is one array.
    """
    y, h = _layer("gru", x, (w_ih, w_hh, b_ih, b_hh), (state,), lengths, reverse)
    return y, h


def _layer(
    cell: str,
    x: ArrayLike,
    parameters: Sequence[ArrayLike | None],
    state: Sequence[ArrayLike | None],
    lengths: ArrayLike | None,
    reverse: bool,
    w_hr: ArrayLike | None = None,
) -> Sequence[Array]:
    counts, projection, *given = together(lengths, w_hr, x, *parameters, *state)
    if projection is None:
        given[:3] = promote(*given[:3], inexact=True)
    else:
        projection, *given[:3] = promote(as_real(cell, projection), *given[:3], inexact=True)
    operands = [a if a is None else as_real(cell, a) for a in given]
    narrow, tf32 = autocast.compute_type(given[0].dtype, "rnn")
    operands.insert(5, counts)
    params = {"reverse": bool(reverse), "narrow": narrow, "tf32": tf32}
    if projection is None:
        return recurrent_layer_p.many(*operands, cell=cell, **params)
    return projected_lstm_p.many(projection, *operands, **params)


def _split(gates: Array, cell: str) -> Sequence[Array]:
    count = _GATES[cell]
    size = dim.floordiv(gates.shape[-1], count)
    return unstack(widen(gates).reshape(*gates.shape[:-1], count, size), axis=-2)


def _lstm_gates(inputs: Array, hidden: Array) -> Sequence[Array]:
    # Added whole, `inputs` would become the GEMM's residual, which a kernel must first copy out.
    i, f, g, o = map(Array.__add__, _split(inputs, "lstm"), _split(hidden, "lstm"))
    sigmoid = functools.partial(sigmoid_for, inputs.dtype)
    return sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)


def _gru_gates(inputs: Array, hidden: Array) -> Sequence[Array]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = _split(inputs, "gru"), _split(hidden, "gru")
    r, z = (sigmoid_for(inputs.dtype, x) for x in (x_r + h_r, x_z + h_z))
    return r, z, tanh(x_n + r * h_n), h_n


def _advance(cell: str, inputs: Array, hidden: Array, state: State, live: Array | None) -> State:
    """The next state, from the projections of this step's input and of `h`."""
    h, *rest = state
    if cell == "gru":
        _, z, n, _ = _gru_gates(inputs, hidden)
        moved = n + z * (h - n)
    else:
        i, f, g, o = _lstm_gates(inputs, hidden)
        rest = [_if_live(live, f * rest[0] + i * g, rest[0])]
        moved = o * tanh(rest[0])
    return [_if_live(live, astype(moved, h.dtype), h), *rest]


class _Slopes(NamedTuple):
    """The derivatives of `_advance`, which are all elementwise."""

    #: For each gate, that of the part of the state which it drives, by the input's projection.
    inputs: Array
    #: The same by the projection of `h`.
    hidden: Array
    #: That of each part by its own earlier value.
    kept: State
    #: That of an LSTM's `h` by its `c`.
    leak: Array | None


def _slopes(cell: str, inputs: Array, hidden: Array, state: State, live: Array | None) -> _Slopes:
    def joined(*gates: Array) -> Array:
        return _if_live(live, views.concat(gates, axis=-1), 0)

    if cell == "gru":
        r, z, n, h_n = _gru_gates(inputs, hidden)
        by_n = (1 - z) * (1 - n * n)
        shared = by_n * h_n * r * (1 - r), (state[0] - n) * z * (1 - z)
        kept = [_if_live(live, z, 1)]
        return _Slopes(joined(*shared, by_n), joined(*shared, by_n * r), kept, None)
    i, f, g, o = _lstm_gates(inputs, hidden)
    out = tanh(f * state[1] + i * g)
    gates = joined(g * i * (1 - i), state[1] * f * (1 - f), i * (1 - g * g), out * o * (1 - o))
    kept = [_if_live(live, zeros_like(f[..., :1]), 1), _if_live(live, f, 1)]
    return _Slopes(gates, gates, kept, _if_live(live, o * (1 - out * out), 0))


def _driven(state: State) -> Array:
    """Side by side for each gate, the part of the state that it drives."""
    h, *c = state
    return views.concat([*c * 3, h] if c else [h] * 3, axis=-1)


def _project(h: Array, weight: Array, bias: Array | None, tf32: bool) -> Array:
    result = bmm(astype(h, weight.dtype), weight.T, dtypes.widened(weight.dtype), tf32=tf32)
    return result if bias is None else result + bias


def _if_live(live: Array | None, x: Array, otherwise: ArrayLike) -> Array:
    return x if live is None else where(live, x, otherwise)


def _run(
    keep: Callable[[State, Array | None], Array],
    inputs: Array,
    first: Sequence[Array],
    weight: Array,
    bias: Array | None,
    live: Array | None,
    cell: str,
    reverse: bool,
    tf32: bool,
) -> tuple[State, Array]:
    """The last state, and for each step what `keep` makes of its state and its row of `live`."""

    def step(state: State, row: Any) -> tuple[State, Array]:
        own, alive = row
        following = _advance(cell, own, _project(state[0], weight, bias, tf32), state, alive)
        return following, keep(following, alive)

    h, *c = first
    return scan(step, [astype(h, weight.dtype), *c], (inputs, live), reverse=reverse)


def _history(first: Array, states: Array, reverse: bool) -> tuple[Array, Array]:
    """The state before each step, and that after them all."""
    steps = states.shape[0]
    joined = views.concat([states, first[None]] if reverse else [first[None], states])
    last = views.narrow(joined, 0, 0 if reverse else steps, 1).reshape(first.shape)
    return views.narrow(joined, 0, int(reverse), steps), last


def _fixed_sizes(*operands: TensorType, **params: Any) -> list[Size]:
    """The number of parts of a state, and the weights' sizes."""
    return [2, *(size for x in operands if x.ndim == 2 for size in x.shape)]


def _backward_sample(states: Array, inputs: Array, weight: Array) -> Any:
    operands = (states, states, inputs, states[0], weight, None, None)
    return recurrence_backward_p.many(*operands, cell="gru", reverse=False, tf32=False)


@composite(
    samples=[Sample(_backward_sample, *map(Given, [(1, 1, 1, 1), (1, 1, 3), (3, 1)]))],
    fixed_sizes=_fixed_sizes,
)
def recurrence_backward_p(
    cotangent: Array,
    states: Array,
    inputs: Array,
    first: Array,
    weight: Array,
    bias: Array | None,
    live: Array | None,
    *,
    cell: str,
    reverse: bool,
    tf32: bool,
) -> list[Array]:
    """The forward's matmuls are computed again for all steps at once, and so is the weight's.

    A step starts with the matmul of what the one before it found, so its slopes need not wait.
    """
    before = list(unstack(_history(first, states, reverse)[0], axis=1))

    def flow_back(pending: Array, kept: State) -> State:
        return [kept[0] + _project(pending, weight.T, None, tf32), *kept[1:]]

    def step(carry: tuple[Array, State], row: Any) -> tuple[tuple[Array, State], list[Array]]:
        own, *operands = row
        slopes = _slopes(cell, *operands)
        total = [a + b for a, b in zip(flow_back(*carry), unstack(own), strict=True)]
        if slopes.leak is not None:
            total[1] = total[1] + total[0] * slopes.leak
        of_hidden = astype(_driven(total) * slopes.hidden, weight.dtype)
        kept = [a * b for a, b in zip(total, slopes.kept, strict=True)]
        return (of_hidden, kept), [astype(_driven(total) * slopes.inputs, inputs.dtype), of_hidden]

    start = zeros(inputs.shape[1:], weight.dtype), list(unstack(zeros_like(first)))
    rows = cotangent, inputs, _project(before[0], weight, bias, tf32), before, live
    last, (of_inputs, of_hidden) = scan(step, start, rows, reverse=not reverse)
    left, right = (
        astype(x, weight.dtype).reshape(dim.product(x.shape[:2]), x.shape[2])
        for x in (of_hidden, before[0])
    )
    return [
        of_inputs,
        views.stack(flow_back(*last)),
        bmm(left.T, right, tf32=tf32),
        *([] if bias is None else [of_hidden.sum((0, 1), dtype=bias.dtype)]),
    ]


def _recurrence_sample(inputs: Array, first: Array, weight: Array) -> Array:
    return recurrence_p(inputs, first, weight, None, None, cell="gru", reverse=True, tf32=False)


@composite(
    samples=[Sample(_recurrence_sample, *map(Given, [(FREE, 2, 6), (1, 2, 2), (6, 2)]))],
    backward=recurrence_backward_p,
    keeps_result=True,
    fixed_sizes=_fixed_sizes,
)
def recurrence_p(
    inputs: Array,
    first: Array,
    weight: Array,
    bias: Array | None,
    live: Array | None,
    *,
    cell: str,
    reverse: bool,
    tf32: bool,
) -> Array:
    """The state after each step, [T, parts, B, H]. Where `live` [T, B, 1] is false it stays."""

    def keep(state: State, alive: Array | None) -> Array:
        return views.stack([widen(part) for part in state])

    return _run(keep, inputs, unstack(first), weight, bias, live, cell, reverse, tf32)[1]


def _prepare(
    cell: str,
    x: Array,
    parameters: tuple[Array, Array, Array | None, Array | None],
    lengths: Array | None,
    state: Sequence[Array | None],
    sizes: Sequence[Size],
    narrow: DType,
    tf32: bool,
) -> tuple[Array, State, Array | None]:
    """Checks a layer whose state has parts of `sizes`.

    Gives the projection of every step's input, the first state, and which steps of a row are live.
    """
    require_rank(cell, "x", x.shape, 3)
    (batch, steps, features), (w_ih, w_hh, b_ih, b_hh) = x.shape, parameters
    gates, wide = _GATES[cell] * sizes[-1], dtypes.widened(narrow)
    sized = list(zip(state, sizes, strict=True))
    for what, operand, shape in (
        ("w_hh", w_hh, (gates, sizes[0])),
        ("w_ih", w_ih, (gates, features)),
        ("b_ih", b_ih, (gates,)),
        ("b_hh", b_hh, (gates,)),
        ("lengths", lengths, (batch,)),
        *(("the state", part, (batch, size)) for part, size in sized),
    ):
        if operand is not None:
            require_shape(cell, what, operand.shape, shape)
    if lengths is not None and dtypes.kind(lengths.dtype) != "int":
        raise DTypeError(f"{cell}: lengths must be integers, not {lengths.dtype}")

    live = None
    if lengths is not None:
        live = arange(steps)[:, None, None] < astype(lengths, dtypes.int64)[:, None]
    # A NaN in the padding would survive a cotangent of 0, and reach the weights' gradients.
    cleared = x if live is None else where(views.moveaxis(live, 0, 1), x, 0)
    operands = (a if a is None else astype(a, narrow) for a in (cleared, w_ih, b_ih))
    inputs = views.moveaxis(linear_p(*operands, tf32=tf32), 0, 1)
    parts = [zeros((batch, size), wide) if a is None else astype(a, wide) for a, size in sized]
    return inputs, parts, live


@composite(
    samples=[Sample(lambda x, w: gru(x, w, w, reverse=True), Given((2, FREE, 2)), Given((6, 2)))],
    fixed_sizes=lambda x, w_ih, w_hh, *rest, **params: (*w_ih.shape, *w_hh.shape),
    when_differentiated=(("keeps_states", True),),
)
def recurrent_layer_p(
    x: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None,
    b_hh: Array | None,
    lengths: Array | None,
    *state: Array | None,
    cell: str,
    reverse: bool,
    narrow: DType,
    tf32: bool,
    keeps_states: bool = False,
) -> list[Array]:
    """`y` and the parts of the last state. The operands of matmuls are rounded to `narrow`."""
    require_rank(cell, "w_hh", w_hh.shape, 2)
    sizes, wide = [w_hh.shape[1]] * len(state), dtypes.widened(narrow)
    inputs, parts, live = _prepare(
        cell, x, (w_ih, w_hh, b_ih, b_hh), lengths, state, sizes, narrow, tf32
    )
    rest = astype(w_hh, narrow), None if b_hh is None else astype(b_hh, wide), live
    if keeps_states:
        first = views.stack(parts)
        states = recurrence_p(inputs, first, *rest, cell=cell, reverse=reverse, tf32=tf32)
        y, last = _if_live(live, states[:, 0], 0), [*unstack(_history(first, states, reverse)[1])]
    else:
        last, y = _run(
            lambda state, alive: _if_live(alive, state[0], 0),
            inputs,
            parts,
            *rest,
            cell,
            reverse,
            tf32,
        )
    return [astype(a, x.dtype) for a in (views.moveaxis(y, 0, 1), *last)]


@composite(
    samples=[
        Sample(
            lambda x, w, w_hr: lstm(x, w, w, w_hr=w_hr),
            *(Given(shape, low=-1, high=1) for shape in [(2, FREE, 2), (12, 2), (2, 3)]),
        )
    ],
    fixed_sizes=lambda w_hr, x, w_ih, w_hh, *rest, **params: (
        *w_hr.shape,
        *w_ih.shape,
        *w_hh.shape,
    ),
)
def projected_lstm_p(
    w_hr: Array,
    x: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array | None,
    b_hh: Array | None,
    lengths: Array | None,
    *state: Array | None,
    reverse: bool,
    narrow: DType,
    tf32: bool,
) -> list[Array]:
    """`recurrent_layer_p` for an LSTM whose `h` is projected by `w_hr`."""
    require_rank("lstm", "w_hr", w_hr.shape, 2)
    inputs, (h, c), live = _prepare(
        "lstm", x, (w_ih, w_hh, b_ih, b_hh), lengths, state, w_hr.shape, narrow, tf32
    )
    weight, projection = astype(w_hh, narrow), astype(w_hr, narrow)
    bias = None if b_hh is None else astype(b_hh, c.dtype)

    def step(state: State, row: Any) -> tuple[State, Array]:
        (h, c), (own, alive) = state, row
        i, f, g, o = _lstm_gates(own, _project(h, weight, bias, tf32))
        moved = f * c + i * g
        y = astype(_project(o * tanh(moved), projection, None, tf32), narrow)
        return [_if_live(alive, y, h), _if_live(alive, moved, c)], _if_live(alive, y, 0)

    last, y = scan(step, [astype(h, narrow), c], (inputs, live), reverse=reverse)
    return [astype(a, x.dtype) for a in (views.moveaxis(y, 0, 1), *last)]
