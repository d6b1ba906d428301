"""Schedules: functions from the number of steps taken, which may be traced, to a float32."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from legato._util.errors import ArgumentError
from legato.ir import dtypes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray
from legato.ops.pointwise.arithmetic import clip, floor, maximum, minimum
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import sin
from legato.ops.shape.creation import full_like

Schedule: TypeAlias = Callable[[ArrayLike], ArrayLike]


def _steps_since(count: ArrayLike, begin: int) -> Array:
    # Subtracted first, since float32 cannot tell one late step from the next.
    return asarray(asarray(count) - begin, dtypes.float32)


def constant_schedule(value: float) -> Callable[[ArrayLike], Array]:
    """`value` at every step."""
    return lambda count: full_like(count, value, dtype=dtypes.float32)


def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> Callable[[ArrayLike], Array]:
    """From `init_value` at `transition_begin` to `end_value`, `transition_steps` later.

    With no steps to take, it stays at `init_value`.
    """
    if transition_steps <= 0:
        return constant_schedule(init_value)

    def schedule(count: ArrayLike) -> Array:
        done = clip(_steps_since(count, max(transition_begin, 0)), 0, transition_steps)
        # Weighting both ends keeps the digits of a value that is far smaller than the other end.
        left = transition_steps - done
        return init_value * (left / transition_steps) + end_value * (done / transition_steps)

    return schedule


def cosine_decay_schedule(
    init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0
) -> Callable[[ArrayLike], Array]:
    """From `init_value` to `alpha * init_value`, along half a cosine to the power `exponent`."""
    if decay_steps <= 0:
        raise ArgumentError(
            f"cosine_decay_schedule: decay_steps must be positive, not {decay_steps}"
        )
    return _cosine(init_value, alpha * init_value, decay_steps, exponent)


def _cosine(start: float, end: float, steps: int, exponent: float) -> Callable[[ArrayLike], Array]:
    def schedule(count: ArrayLike) -> Array:
        left = maximum(-_steps_since(count, steps), 0)
        # This is (1 + cos) / 2, in a form that does not cancel near the end.
        share = sin(left * (math.pi / 2 / steps)) ** 2
        return end + (start - end) * (share if exponent == 1 else share**exponent)

    return schedule


def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> Callable[[ArrayLike], Array]:
    """A line up to `peak_value`, then a cosine to `end_value`. `decay_steps` counts both."""
    if decay_steps <= warmup_steps:
        raise ArgumentError(
            f"warmup_cosine_decay_schedule: decay_steps includes the {warmup_steps} of warm-up, "
            f"so it must be more, not {decay_steps}"
        )
    warmup = linear_schedule(init_value, peak_value, warmup_steps)
    decay = _cosine(peak_value, end_value, decay_steps - warmup_steps, exponent)
    return join_schedules([warmup, decay], [warmup_steps])


def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Callable[[ArrayLike], Array]:
    """`init_value`, times `decay_rate` for each `transition_steps` after `transition_begin`.

    `staircase` makes it change in jumps, and it stops at `end_value`. With no steps or a rate of 0,
    it stays at `init_value`.
    """
    if transition_steps <= 0 or decay_rate == 0:
        return constant_schedule(init_value)

    def schedule(count: ArrayLike) -> Array:
        # A rate such as 0.99999 would lose most of its distance from 1 in float32.
        steps = asarray(count, dtypes.float64) - max(transition_begin, 0)
        periods = maximum(steps, 0) / transition_steps
        value = init_value * decay_rate ** (floor(periods) if staircase else periods)
        if end_value is not None:
            value = (maximum if decay_rate < 1 else minimum)(value, end_value)
        return asarray(value, dtypes.float32)

    return schedule


def join_schedules(
    schedules: Sequence[Schedule], boundaries: Sequence[int]
) -> Callable[[ArrayLike], Array]:
    """Each schedule in turn. The next takes over at each boundary, and counts from there."""
    if len(schedules) != len(boundaries) + 1:
        raise ArgumentError(
            f"join_schedules: {len(boundaries)} boundaries need {len(boundaries) + 1} schedules, "
            f"not {len(schedules)}"
        )

    def schedule(count: ArrayLike) -> Array:
        steps = asarray(count)
        value = schedules[0](steps)
        for boundary, later in zip(boundaries, schedules[1:], strict=True):
            value = where(steps < boundary, value, later(steps - boundary))
        return asarray(value, dtypes.float32)

    return schedule
