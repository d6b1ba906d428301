"""What Gated DeltaNet and Mamba share: a short causal convolution, and a state of fixed size."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import legato as lg
from legato import Array, nn
from legato.generation.kv_cache import NOWHERE, Positions


class RecurrentState(NamedTuple):
    #: The convolution's last inputs, as a ring buffer of [sequences, taps, channels].
    conv: Array
    #: The recurrence's own, in float32 [sequences, ...].
    matrix: Array


class CausalConv1d(nn.Module):
    """Depthwise, over [batch, time, channels].

    A checkpoint has `weight` as [channels, 1, taps]. It is to be loaded as [taps, channels].
    """

    def __init__(self, channels: int, kernel_size: int, bias: bool = False) -> None:
        self.weight: Any = lg.Spec([channels, 1, kernel_size])
        self.bias: Any = lg.Spec([channels]) if bias else None

    def __call__(self, x: Array, positions: Positions, ring: Array) -> tuple[Array, Array]:
        """`ring` has each sequence's last inputs, that of position p at `p % taps`."""
        taps, ids, at = self.weight.shape[0], positions.sequence_ids, positions.position_ids
        if positions.is_step:
            slots = lg.where(positions.is_live, ids, NOWHERE), at % taps
            ring = ring.at[slots].set(x, mode="drop", unique=True)
            return self._filtered([ring[ids, (at + 1 + n) % taps] for n in range(taps)]), ring

        def earlier(back: int) -> Array:
            new = x[:, lg.maximum(lg.arange(x.shape[1]) - back, 0)]
            is_new = at - back >= positions.starts[ids]
            return lg.where(is_new[..., None], new, ring[ids, (at - back) % taps])

        y = self._filtered([*map(earlier, range(taps - 1, 0, -1)), x])
        last = positions.kv_length[:, None] - 1
        latest = last - (last - lg.arange(taps, dtype=lg.int32)) % taps
        offsets = latest - positions.starts[:, None]
        return y, lg.where(offsets[..., None] >= 0, positions.pick(x, offsets), ring)

    def _filtered(self, inputs: list[Array]) -> Array:
        terms = (x.astype(lg.float32) * self.weight[n] for n, x in enumerate(inputs))
        total: Array = functools.reduce(lg.add, terms)
        return (total if self.bias is None else total + self.bias).astype(inputs[0].dtype)
