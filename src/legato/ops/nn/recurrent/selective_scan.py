"""Mamba's selective scan."""

from __future__ import annotations

from typing import Any

from legato.ops.core.apply import composite
from legato.ops.core.arguments import require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.definition import Given, Sample
from legato.ops.nn.recurrent import state_space

_NAME = "selective_scan"


def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    D: ArrayLike | None = None,
    *,
    initial_state: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """Mamba's outputs [batch, T, channels] and last state [batch, channels, N]. For each token:

        h = exp(dt * A) * h + dt * outer(x, B);  y = h @ C + D * x

    `x` and `dt` are [batch, T, channels], `A` is [channels, N], `B` and `C` are [batch, T, N], and
    `D` is [channels]. `dt` is at least 0, so its softplus is the caller's, and 0 leaves the state
    alone. `A` is at most 0. y has the dtype of `x`. The state is float32, or float64 for such an
    `x`, and starts as zeros unless given. With `cu_seqlens`, the batch is 1, sequence n has the
    tokens from `cu_seqlens[n]` to `cu_seqlens[n + 1]`, and there is a state for each.

    `cu_seqlens` must rise from 0 to T, or the call fails as at a bad index. The batch, T and the
    number of sequences may be dynamic. Any split of a sequence, with the state carried, gives the
    result of the whole. All six operands and the state have gradients, for which only the states
    between chunks are kept. A value that is not finite spoils no earlier output, and no other
    sequence.

    On a GPU, a T of 1 is one kernel that updates a donated state in place. Otherwise a float32
    state with an N of up to 256 stays in registers, and anything else runs as a loop.
    """
    operands = state_space.as_operands(_NAME, x, dt, A, B, C, D, initial_state, cu_seqlens)
    y, state = selective_scan_p.many(*operands)
    return y, state


def _sample(x: Array, dt: Array, a: Array, b: Array) -> Any:
    return selective_scan(x, dt, a, b, b[:, ::-1], a[:, 0])


@composite(
    samples=[
        Sample(
            _sample,
            Given((2, 3, 5)),
            Given((2, 3, 5), low=0.1, high=0.9),
            Given((5, 4), low=-0.9, high=-0.1),
            Given((2, 3, 4)),
        )
    ],
    fixed_sizes=state_space.fixed_sizes,
)
def selective_scan_p(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    d: Array | None,
    state: Array | None,
    cu_seqlens: Array | None,
) -> list[Array]:
    require_rank(_NAME, "x", x.shape, 3)
    require_rank(_NAME, "B", b.shape, 3)
    (batch, length, channels), size = x.shape, b.shape[2]
    require_shape(_NAME, "dt", dt.shape, x.shape)
    require_shape(_NAME, "B", b.shape, (batch, length, size))
    require_shape(_NAME, "C", c.shape, b.shape)
    require_shape(_NAME, "A", a.shape, (channels, size))
    count = state_space.sequence_count(_NAME, batch, cu_seqlens)
    d = state_space.or_zeros(_NAME, "D", d, (channels,), x)
    state = state_space.or_zeros(_NAME, "initial_state", state, (count, channels, size), x)
    return state_space.in_groups(_NAME, (x, dt, a, b, c, d, state), cu_seqlens, (1, channels, 1))
