"""The forward-backward algorithm, on log-probabilities of shape [batch, states].

They are float64, since those of a long recording reach thousands, where float32 would leave a
posterior three digits. Only differences go through `exp` and `log`, in the input's precision.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from legato.ir import dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ops.control.scan import scan
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype
from legato.ops.core.markers import stop_gradient
from legato.ops.indexing.gather import gather_along
from legato.ops.pointwise.arithmetic import maximum
from legato.ops.pointwise.logic import where
from legato.ops.pointwise.transcendental import exp, log
from legato.ops.shape import views
from legato.ops.shape.creation import arange
from legato.ops.shape.padding import pad_axis

#: From the states on one side of a step, and that step's rows, to those on the other.
Step: TypeAlias = Callable[[Array, Sequence[Array]], Array]


def certain(is_possible: Array) -> Array:
    """The logarithm of 1 or 0."""
    return where(is_possible, asarray(0, dtypes.float64), -math.inf)


def shifted(x: Array, places: int) -> Array:
    """Each state's value moved to a later state, or to an earlier one if `places` is negative."""
    padded = pad_axis(x, -1, max(places, 0), max(-places, 0), fill=-math.inf)
    return views.narrow(padded, x.ndim - 1, max(-places, 0), x.shape[-1])


def log_sum(terms: Sequence[Array], dtype: DType) -> Array:
    """`log(sum(exp(terms)))`, whose derivative is 0 where all are minus infinity."""
    peak = stop_gradient(functools.reduce(maximum, terms))
    is_dead = peak == -math.inf
    shares = (exp(astype(x - where(is_dead, 0, peak), dtype)) for x in terms)
    return peak + log(where(is_dead, 1, functools.reduce(operator.add, shares)))


def forward_only(forward: Step, start: Array, rows: Sequence[Array]) -> Array:
    """The forward variables after all of `rows`, which are [steps, batch, ...]."""
    return scan(lambda alpha, row: (forward(alpha, row), None), start, rows)[0]


def forward_backward(
    forward: Step, backward: Step, start: Array, end: Array, rows: Sequence[Array]
) -> tuple[Array, Array]:
    """The forward and the backward variables, each [steps + 1, batch, states], from one loop."""

    def step(both: list[Array], given: list[Sequence[Array]]) -> tuple[list[Array], list[Array]]:
        following = [forward(both[0], given[0]), backward(both[1], given[1])]
        return following, following

    alphas, betas = scan(step, [start, end], [list(rows), [x[::-1] for x in rows]])[1]
    return views.concat([start[None], alphas]), views.concat([betas[::-1], end[None]])


def at_state(x: Array, states: Array) -> Array:
    """Each row's value at its own state."""
    return gather_along(x, states[:, None], axis=1, unique=True)[:, 0]


def is_before(size: Size, lengths: Array) -> Array:
    """[batch, size]: which places are within each row's length."""
    return arange(size, dtype=lengths.dtype) < lengths[:, None]
