"""The IIR filter, as a GEMM within each chunk and a scan of the state from chunk to chunk.

In the transposed direct form II, a step is `y = s[0] + b[0] x` and `s = A s + B x`. Where poles
cluster, the powers of the companion matrix A have entries as large as some K, which may be 1e12,
and they cancel. A sequential filter then has an error of `eps K`. Multiplying a state by a power
errs by as much, and later steps amplify that to `eps K²`. So the powers, the carried states and
what a chunk's input adds to them are double-doubles, rounded only on their way to an output.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, TypeAlias

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import TensorType
from legato.ops.control.scan import scan
from legato.ops.control.while_cond import while_loop
from legato.ops.core import rules
from legato.ops.core.apply import Composite, composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import stored
from legato.ops.indexing.dynamic_slice import dynamic_slice
from legato.ops.indexing.gather import along
from legato.ops.linalg.matmul import bmm
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import creation, views
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.sliding_window import windows
from legato.ops.signal.double_double import DoubleDouble, add, add_dot

# A sample costs the GEMM one multiply-add for each sample of a chunk, and a chunk costs the scan
# order² slow ones. So chunks grow with the order, between these lengths.
_CHUNK_PER_ORDER = 32
_USUAL_CHUNK, _LONGEST_CHUNK = 128, 1024
# A signal that is known to be short has chunks down to this, to keep its tables no larger than it.
_SHORTEST_CHUNK = 16
# The parallel scan does a chunk's work again at each level. Above this order, chunks go in turn.
_MAX_PARALLEL_ORDER = 8
# Up to this many taps are added one by one, which makes a map and not a reduction.
_MAX_UNROLLED_TAPS = 16

#: A distance in chunks, the power of A that spans it, and the sums over that many chunks.
_Level: TypeAlias = tuple[Array, DoubleDouble, DoubleDouble]


def convolve(h: Array, x: Array) -> Array:
    """The whole convolution of each group's taps [groups, taps] with its [groups, rows, time]."""
    taps, length = int(h.shape[1]), x.shape[2] + h.shape[1] - 1
    if taps <= _MAX_UNROLLED_TAPS:
        terms = (views.spread(h[:, k, None, None] * x, 2, k, 1, length) for k in range(taps))
        return functools.reduce(operator.add, terms)
    return long_convolve_p(h, x)


def _convolve_transpose(cotangent: Array, h: Any, x: Any) -> list[Array | None]:
    if isinstance(h, TensorType):
        return [lagged_products_p(cotangent, rules.known(x)), None]
    whole = long_convolve_p(arithmetic.conjugate(h)[:, ::-1], cotangent)
    return [None, views.narrow(whole, 2, h.shape[1] - 1, x.shape[2])]


def _long_convolve(h: Array, x: Array) -> Array:
    """An op of its own, so that an eager gradient never stores a product of each tap and sample."""
    taps = h.shape[1]
    frames = windows(pad_axis(x, 2, taps - 1, taps - 1), 2, taps, 1)
    return (frames * h[:, None, None, ::-1]).sum(3)


def _lagged_transpose(cotangent: Array, y: Any, x: Any) -> list[Array | None]:
    if isinstance(y, TensorType):
        return [long_convolve_p(cotangent, rules.known(x)), None]
    return [None, _convolve_transpose(y, cotangent, x)[1]]


def _lagged_products(y: Array, x: Array) -> Array:
    """[groups, lags]: the sums of `y[time + lag] * conj(x[time])` over rows and time."""
    lags = y.shape[2] - x.shape[2] + 1
    return (windows(y, 2, lags, 1) * arithmetic.conjugate(x)[..., None]).sum((1, 2))


long_convolve_p: Composite = composite(
    name="long_convolve",
    samples=[Sample(lambda h, x: long_convolve_p(h, x), Given((2, 5)), Given((2, 3, FREE)))],
    jvp=rules.bilinear,
    transpose=_convolve_transpose,
    batch=rules.folded(),
)(_long_convolve)
lagged_products_p: Composite = composite(
    name="lagged_products",
    samples=[Sample(lambda y, x: lagged_products_p(y, x), Given((2, 3, 9)), Given((2, 3, 5)))],
    jvp=rules.bilinear,
    transpose=_lagged_transpose,
    batch=rules.folded(),
)(_lagged_products)


def _chunk_length(order: int, samples: Size) -> int:
    wanted = min(max(_CHUNK_PER_ORDER * order, _USUAL_CHUNK), _LONGEST_CHUNK)
    enough = max(2 * math.sqrt(dim.bounds(samples)[1]), _SHORTEST_CHUNK)
    return 1 << int(math.log2(min(wanted, enough)))


def _trajectory(feedback: Array, start: DoubleDouble, count: int) -> DoubleDouble:
    """The first `count` states with no input, along a new first axis. A state is the last axis."""
    weights = DoubleDouble.of(feedback[None])

    def step(state: DoubleDouble, _: None) -> tuple[DoubleDouble, DoubleDouble]:
        shifted = state.map(lambda s: pad_axis(s[..., 1:], -1, 0, 1))
        return add_dot(shifted, weights, state.map(lambda s: s[None, ..., :1])), state

    states: DoubleDouble = scan(step, start, length=count)[1]
    return states


def _responses(b: Array, a: Array, length: int) -> DoubleDouble:
    """The trajectories of an impulse and of the last unit vector, with a spare last element:
    [length + order, 2, groups, order + 1].

    An impulse's output and next state are what a step with no input makes of `b` as a state.
    """
    order = int(b.shape[1]) - 1
    unit = views.broadcast_to(asarray(np.eye(1, order + 1, order - 1), b.dtype), b.shape)
    start = DoubleDouble.of(views.stack([b, unit]))
    return _trajectory(pad_axis(-a, 1, 0, 1), start, length + order)


def _states_after(pieces: Array, responses: DoubleDouble) -> DoubleDouble:
    """What each of [groups, count, length] leaves in a state of zeros: [order, groups, count]."""

    def along_time(r: Array) -> Array:
        table = stored(views.moveaxis(r[pieces.shape[2] : 0 : -1, 0, :, None, :-1], 0, 3))
        return views.moveaxis(table, 3, 0)

    weights = responses.map(along_time)
    samples = DoubleDouble.of(views.moveaxis(pieces, 2, 0)[..., None])
    zero = DoubleDouble.of(creation.zeros((1, 1, 1), pieces.dtype))
    return add_dot(zero, weights, samples).map(lambda s: views.moveaxis(s, 2, 0))


def _outputs(pieces: Array, starts: Array, responses: Array) -> Array:
    """Of [groups, count, length], each from its own state, [order, groups, count]."""
    order, length = int(starts.shape[0]), pieces.shape[2]

    def toeplitz(response: Array) -> Array:
        return windows(response, 1, length, 1)[:, ::-1]

    forced = bmm(pieces, toeplitz(pad_axis(responses[:length, 0, :, 0].mT, 1, length - 1, 0)))
    free = stored(toeplitz(responses[:-1, 1, :, 0].mT))
    if order > _MAX_UNROLLED_TAPS:
        return forced + bmm(views.moveaxis(starts, 0, 2), free)
    return sum((starts[k, :, :, None] * free[:, None, k] for k in range(order)), forced)


def _advance(addend: DoubleDouble, power: DoubleDouble, states: DoubleDouble) -> DoubleDouble:
    """`addend + power @ states`, for states [order, groups, count].

    A shifts each unit vector into the one before it. So the columns of a power of A, from the last
    to the first, are consecutive states of one trajectory, and `power` is those.
    """
    columns = power.map(lambda m: m[::-1].mT[..., None])
    return add_dot(addend, columns, states.map(lambda s: s[:, None]))


def _squared(feedback: Array, power: DoubleDouble) -> DoubleDouble:
    """Only one column comes from a product, and the others from steps. So the result is still a
    polynomial in A, whose errors later steps do not amplify, as they do a squared matrix's.
    """
    column = power.map(lambda m: m[0].mT[..., None])
    moved = _advance(column.map(creation.zeros_like), power, column)
    return _trajectory(feedback, moved.map(lambda s: s[..., 0].mT), int(feedback.shape[1]))


def _carry_in_parallel(feedback: Array, power: DoubleDouble, added: DoubleDouble) -> DoubleDouble:
    """`s[c] = power @ s[c - 1] + added[c]` for [order, groups, rows, chunks], by Hillis and Steele.

    Partial sums may be K times the states, so one step of iterative refinement follows.
    """
    order, groups, rows, chunks = shape = added.high.shape
    flat = order, groups, rows * chunks
    places = views.broadcast_to(along(1, chunks, 2), (rows, chunks)).reshape(rows * chunks)

    def earlier(states: DoubleDouble, distance: Array) -> DoubleDouble:
        def shifted(s: Array) -> Array:
            moved = dynamic_slice(pad_axis(s, 2, chunks, 0), [0, 0, chunks - distance], flat)
            return logic.where(places >= distance, moved, 0)

        return states.map(shifted)

    def is_unfinished(carry: _Level) -> Array:
        distance, power, _ = carry
        return logic.logical_and(distance < chunks, reductions.any(power.high))

    def level(carry: _Level) -> _Level:
        distance, power, states = carry
        states = _advance(states, power, earlier(states, distance))
        return 2 * distance, _squared(feedback, power), states

    one, added = asarray(1), added.map(lambda s: s.reshape(flat))
    rough = while_loop(is_unfinished, level, (one, power, added))[2]
    residual = add(_advance(added, power, earlier(rough, one)), rough.map(operator.neg))
    correction = while_loop(is_unfinished, level, (one, power, residual))[2]
    return add(rough, correction).map(lambda s: s.reshape(shape))


def _carry_in_turn(power: DoubleDouble, added: DoubleDouble) -> DoubleDouble:
    def step(state: DoubleDouble, term: DoubleDouble) -> tuple[DoubleDouble, DoubleDouble]:
        following = _advance(term, power, state)
        return following, following

    start = DoubleDouble.of(creation.zeros_like(added.high[..., 0]))
    states: DoubleDouble = scan(step, start, added.map(lambda s: views.moveaxis(s, 3, 0)))[1]
    return states.map(lambda s: views.moveaxis(s, 0, 3))


def _finite(x: Array) -> Array:
    return logic.where(logic.isfinite(x), x, 0)


def _first(found: Array, otherwise: Size) -> Array:
    """The first place along the last axis that is true. That axis is kept."""
    places = along(0, found.shape[-1], 1)
    return reductions.reduce("min", logic.where(found, places, otherwise), -1, keepdims=True)


def _finite_length(b: Array, a: Array, x: Array, zi: Array, responses: Array) -> Array:
    """How many of each row's results are finite, as far as its operands tell: [groups, rows, 1].

    A GEMM would spread a NaN or an infinity to earlier samples, so it is given zeros for them.
    """
    never = x.shape[2] + 1
    # An unstable filter's tables may overflow. That counts from where the row's silence ends.
    overflow = _first(reductions.any(~logic.isfinite(responses), (1, 3)).mT, never)[:, None]
    onset = logic.where(reductions.any(zi, 2, keepdims=True), 0, _first(x != 0, never))
    length = arithmetic.minimum(onset + overflow, _first(~logic.isfinite(x), never))
    is_sound = logic.isfinite(zi) & (logic.isfinite(a) & logic.isfinite(b[:, 1:]))[:, None]
    return logic.where(reductions.all(is_sound, 2, keepdims=True), length, 0)


def _all_pole(a: Array, x: Array, zi: Array | None = None, *, single: bool = False) -> Array:
    order = a.shape[1]
    b = pad_axis(creation.ones_like(a[:, :1]), 1, 0, order)
    zi = creation.zeros((*x.shape[:2], order), x.dtype) if zi is None else zi
    return iir_p(b, a, x, zi, single=single)


def _jvp(
    at: rules.Tangents,
    b: Array,
    a: Array,
    x: Array,
    zi: Array,
    *,
    single: bool = False,
    **params: int,
) -> Array:
    """In powers of the delay q, `(1 + q a) y + q^time zf = b x + zi`. This differentiates that."""
    (of_b, of_a, of_x, of_zi), time, order = at.of, x.shape[2], zi.shape[2]
    terms = [] if of_x is None and of_zi is None else [at.again(b, a, *at.filled[2:])]
    forces = [] if of_b is None else [convolve(of_b, x)]
    if of_a is not None:
        moved = convolve(of_a, views.narrow(at.result, 2, 0, time))
        forces.append(-pad_axis(moved, 2, 1, 0))
    if forces:
        force = functools.reduce(operator.add, forces)
        tail = pad_axis(views.narrow(force, 2, time, order), 2, time, 0)
        terms.append(_all_pole(a, views.narrow(force, 2, 0, time), single=single) + tail)
    return functools.reduce(operator.add, terms)


def _transpose(
    cotangent: Array, b: Any, a: Any, x: Any, zi: Any, *, single: bool = False, **params: int
) -> list[Array | None]:
    """The conjugate filter, backwards in time. It starts with the input that has the final state's
    cotangent as the output of its poles.
    """
    b, a, time, order = arithmetic.conjugate(b), arithmetic.conjugate(a), x.shape[2], zi.shape[2]
    of_final = views.narrow(cotangent, 2, time, order)[..., ::-1]
    lead = long_convolve_p(pad_axis(a, 1, 1, 0, fill=1), of_final)[..., :order]
    drive = views.concat([lead, views.narrow(cotangent, 2, 0, time)[..., ::-1]], axis=2)
    to_x = to_zi = None
    if isinstance(x, TensorType):
        start = creation.zeros(zi.shape, zi.dtype)
        filtered = iir_p(b, a, drive, start, single=single, lead=order)
        to_x = views.narrow(filtered, 2, order, time)[..., ::-1]
    if isinstance(zi, TensorType):
        # An earlier piece amplifies its errors, so it comes from a state, which has the least.
        state = views.narrow(_all_pole(a, views.narrow(drive, 2, 0, time)), 2, time, order)
        to_zi = _all_pole(a, views.narrow(drive, 2, time, order), state)[..., :order][..., ::-1]
    return [None, None, to_x, to_zi]


def _batch(at: rules.Batch, b: Array, a: Array, x: Array, zi: Array, **params: int) -> Any:
    if any(at.mapped[:2]):
        return rules.folded()(at, b, a, x, zi)
    # Rows that share a filter share its tables.
    groups, rows = at.spread[2].shape[1:3]
    x, zi = (
        views.moveaxis(y, 0, 1).reshape(groups, at.size * rows, y.shape[3]) for y in at.spread[2:]
    )
    result = at.again(b, a, x, zi)
    return views.moveaxis(result.reshape(groups, at.size, rows, result.shape[2]), 1, 0)


def _sample(order: int, *shape: int, dtype: dtypes.DType) -> Sample:
    return Sample(
        lambda *operands: iir_p(*operands),
        Given((shape[0], order + 1), dtype),
        Given((shape[0], order), dtype, -0.7 / order, 0.7 / order),
        Given(shape, dtype),
        Given((*shape[:2], order), dtype),
    )


def _iir(b: Array, a: Array, x: Array, zi: Array, *, single: bool = False, lead: int = 0) -> Array:
    """The outputs, and then the final state: [groups, rows, time + order].

    `b` is [groups, order + 1], and `a` is [groups, order], without its leading 1. `x` is
    [groups, rows, time], and `zi` is [groups, rows, order]. All are float64, or all complex128.

    The parameters tell a kernel what precision is needed. With `single`, the results will be
    rounded to float32. The first `lead` samples may be K times the state that they leave, which a
    sequential filter would lose.
    """
    (groups, rows, time), order = x.shape, int(zi.shape[2])
    length = _chunk_length(order, rows * time)
    # The last chunk is never whole, so the final state lies in it.
    chunks = dim.floordiv(time, length) + 1
    left = time - (chunks - 1) * length

    responses = _responses(b, a, length)
    tables = responses.map(_finite)

    def power(steps: Size) -> DoubleDouble:
        return responses.map(lambda r: views.narrow(r[:, 1, :, :order], 0, steps, order))

    clean = _finite(x)
    pieces = pad_axis(clean, 2, 0, length - left).reshape(groups, rows * chunks, length)
    ends = _states_after(pieces, tables).map(lambda s: s.reshape(order, groups, rows, chunks))
    first = DoubleDouble.of(views.moveaxis(zi, 2, 0)[..., None])
    pairs = zip(first, ends.map(lambda s: views.narrow(s, 3, 0, chunks - 1)), strict=True)
    added = DoubleDouble(*(views.concat(pair, axis=3) for pair in pairs))
    if order <= _MAX_PARALLEL_ORDER:
        states = _carry_in_parallel(-a, power(length), added)
    else:
        states = _carry_in_turn(power(length), added)
    starts = states.high.reshape(order, groups, rows * chunks)
    y = _outputs(pieces, starts, tables.high).reshape(groups, rows, chunks * length)

    tail = pad_axis(views.narrow(clean, 2, time - left, left), 2, length - left, 0)
    last = states.map(lambda s: s[..., -1])
    final = _advance(_states_after(tail, tables), power(left), last).high
    result = views.concat([views.narrow(y, 2, 0, time), views.moveaxis(final, 0, 2)], axis=2)
    # The whole of the final state follows from the last sample.
    places = arithmetic.minimum(along(2, time + order, 3), time)
    return logic.where(places < _finite_length(b, a, x, zi, responses.high), result, math.nan)


iir_p: Composite = composite(
    name="iir",
    samples=[_sample(2, 2, 3, FREE, dtype=dtypes.float64)],
    fixed_sizes=lambda b, a, x, zi, **params: [b.shape[1], zi.shape[2]],
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
)(_iir)
