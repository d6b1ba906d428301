"""Mamba-2's structured state-space duality (SSD)."""

from __future__ import annotations

from typing import Any

from legato.ir import dtypes
from legato.ir.builder import require_at_least, require_equal
from legato.ops.core.apply import composite
from legato.ops.core.arguments import require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import astype
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.nn.recurrent import state_space

_NAME = "ssd"


def ssd(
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
    """Mamba-2's outputs [batch, T, H, P] and last state [batch, H, P, N]. For each token and head:

        h = exp(dt * A) * h + dt * outer(x, B);  y = h @ C + D * x

    `x` is [batch, T, H, P], `dt` is [batch, T, H], `A` and `D` are [H], and `B` and `C` are
    [batch, T, G, N], where each of the G groups serves H / G neighbouring heads. Dtypes, packing,
    dynamic sizes and gradients are as in `selective_scan`.

    From sm_80, if `x`, `B` and `C` are all bf16, P and N are multiples of 8, and N is at most 128,
    chunks of 64 tokens run on tensor cores, forward and backward. The state is then rounded to bf16
    wherever it is multiplied. Other input runs as `selective_scan` does: fp16 too, whose range the
    state can outgrow.
    """
    operands = state_space.as_operands(_NAME, x, dt, A, B, C, D, initial_state, cu_seqlens)
    y, state = ssd_p.many(*operands)
    return y, state


def _sample(x: Array, dt: Array, a: Array, b: Array) -> Any:
    # A state that comes from 16-bit values is no more exact than those.
    return [astype(y, x.dtype) for y in ssd(x, dt, a, b, b[:, ::-1], -a)]


@composite(
    samples=[
        Sample(
            _sample,
            Given((2, 3, 4, 2)),
            Given((2, 3, 4), low=0.1, high=0.9),
            Given((4,), low=-0.9, high=-0.1),
            Given((2, 3, 2, 3)),
        ),
        Sample(
            _sample,
            Given((1, FREE, 2, 8), dtypes.float16),
            Given((1, FREE, 2), low=0.1, high=0.9),
            Given((2,), low=-0.9, high=-0.1),
            Given((1, FREE, 1, 8), dtypes.float16, -0.3, 0.3),
        ),
    ],
    fixed_sizes=state_space.fixed_sizes,
)
def ssd_p(
    x: Array,
    dt: Array,
    a: Array,
    b: Array,
    c: Array,
    d: Array | None,
    state: Array | None,
    cu_seqlens: Array | None,
) -> list[Array]:
    require_rank(_NAME, "x", x.shape, 4)
    require_rank(_NAME, "B", b.shape, 4)
    (batch, length, heads, head_dim), (groups, size) = x.shape, b.shape[2:]
    require_shape(_NAME, "dt", dt.shape, x.shape[:3])
    require_shape(_NAME, "A", a.shape, (heads,))
    require_shape(_NAME, "B", b.shape, (batch, length, groups, size))
    require_shape(_NAME, "C", c.shape, b.shape)
    message = f"{_NAME}: {heads} heads do not split among {groups} groups"
    require_at_least(groups, 1, message)
    require_equal(heads % groups, 0, message)
    count = state_space.sequence_count(_NAME, batch, cu_seqlens)
    d = state_space.or_zeros(_NAME, "D", d, (heads,), x)
    state = state_space.or_zeros(_NAME, "initial_state", state, (count, heads, head_dim, size), x)
    operands = x, dt, a[:, None], b, c, d, state
    return state_space.in_groups(_NAME, operands, cu_seqlens, (groups, heads // groups, head_dim))
