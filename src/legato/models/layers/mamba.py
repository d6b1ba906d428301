"""The mixers of Mamba (a selective scan) and Mamba-2 (state space duality, SSD)."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import legato as lg
from legato import Array, nn
from legato.generation.kv_cache import Positions
from legato.models.layers.recurrent import CausalConv1d, RecurrentState


class MambaSizes(NamedTuple):
    """Named as in config.json."""

    intermediate_size: int
    state_size: int
    conv_kernel: int
    use_bias: bool
    use_conv_bias: bool
    time_step_rank: int
    #: Falcon Mamba's, for an RMS norm of the time step, B and C.
    mixer_rms_eps: float | None


class Mamba2Sizes(NamedTuple):
    """Named as in config.json."""

    intermediate_size: int
    state_size: int
    conv_kernel: int
    use_bias: bool
    use_conv_bias: bool
    num_heads: int
    n_groups: int
    time_step_limit: tuple[float, float]

    @property
    def conv_dim(self) -> int:
        return self.intermediate_size + 2 * self.n_groups * self.state_size


class MambaMixer(nn.Module):
    def __init__(self, hidden_size: int, sizes: MambaSizes) -> None:
        self.sizes, channels, rank = sizes, sizes.intermediate_size, sizes.time_step_rank
        self.in_proj = nn.Linear(hidden_size, 2 * channels, sizes.use_bias)
        self.conv1d = CausalConv1d(channels, sizes.conv_kernel, sizes.use_conv_bias)
        self.x_proj = nn.Linear(channels, rank + 2 * sizes.state_size, bias=False)
        self.dt_proj = nn.Linear(rank, channels)
        self.A_log: Any = lg.Spec([channels, sizes.state_size])
        self.D: Any = lg.Spec([channels])
        self.out_proj = nn.Linear(channels, hidden_size, sizes.use_bias)

    def empty_cache(self, batch: int, dtype: Any) -> RecurrentState:
        sizes = self.sizes
        return RecurrentState(
            lg.zeros((batch, sizes.conv_kernel, sizes.intermediate_size), dtype),
            lg.zeros((batch, sizes.intermediate_size, sizes.state_size)),
        )

    def __call__(
        self, x: Array, positions: Positions, state: RecurrentState
    ) -> tuple[Array, RecurrentState]:
        sizes = self.sizes
        x, z = _split(self.in_proj(x), sizes.intermediate_size)
        x, conv_state = self.conv1d(x, positions, state.conv)
        x = nn.silu(x)
        dt, b, c = _split(self.x_proj(x), sizes.time_step_rank, sizes.state_size)
        if sizes.mixer_rms_eps is not None:
            dt, b, c = (nn.rms_norm(t, t.shape[-1], eps=sizes.mixer_rms_eps) for t in (dt, b, c))
        # The bias is much the larger, so in 16 bits the sum would lose the token's part.
        weight, bias = self.dt_proj.weight, self.dt_proj.bias
        assert bias is not None
        dt = nn.softplus(nn.linear(dt, weight).astype(lg.float32) + bias)

        y, matrix = nn.selective_scan(
            x,
            _unless_idle(dt, positions),
            -lg.exp(self.A_log),
            b,
            c,
            self.D,
            initial_state=state.matrix,
            cu_seqlens=positions.cu_seqlens,
        )
        return self.out_proj(y * nn.silu(z)), RecurrentState(conv_state, matrix)


class GatedRMSNorm(nn.Module):
    """The gate comes first, and then each group of channels has a norm of its own."""

    def __init__(self, channels: int, groups: int, eps: float) -> None:
        self.weight: Any = lg.Spec([channels])
        self.groups, self.eps = groups, eps

    def __call__(self, x: Array, gate: Array) -> Array:
        gated = _heads(x.astype(lg.float32) * nn.silu(gate.astype(lg.float32)), self.groups)
        normed = nn.rms_norm(gated, gated.shape[-1], eps=self.eps).reshape(x.shape)
        scaled: Array = normed * self.weight
        return scaled.astype(x.dtype)


class Mamba2Mixer(nn.Module):
    def __init__(self, hidden_size: int, sizes: Mamba2Sizes, eps: float) -> None:
        self.sizes, channels, heads = sizes, sizes.intermediate_size, sizes.num_heads
        self.in_proj = nn.Linear(hidden_size, channels + sizes.conv_dim + heads, sizes.use_bias)
        self.conv1d = CausalConv1d(sizes.conv_dim, sizes.conv_kernel, sizes.use_conv_bias)
        self.dt_bias: Any = lg.Spec([heads])
        self.A_log: Any = lg.Spec([heads])
        self.D: Any = lg.Spec([heads])
        self.norm = GatedRMSNorm(channels, sizes.n_groups, eps)
        self.out_proj = nn.Linear(channels, hidden_size, sizes.use_bias)

    def empty_cache(self, batch: int, dtype: Any) -> RecurrentState:
        sizes, heads = self.sizes, self.sizes.num_heads
        return RecurrentState(
            lg.zeros((batch, sizes.conv_kernel, sizes.conv_dim), dtype),
            lg.zeros((batch, heads, sizes.intermediate_size // heads, sizes.state_size)),
        )

    def __call__(
        self, x: Array, positions: Positions, state: RecurrentState
    ) -> tuple[Array, RecurrentState]:
        sizes, groups = self.sizes, self.sizes.n_groups
        z, xbc, dt = _split(self.in_proj(x), sizes.intermediate_size, sizes.conv_dim)
        xbc, conv_state = self.conv1d(xbc, positions, state.conv)
        x, b, c = _split(nn.silu(xbc), sizes.intermediate_size, groups * sizes.state_size)
        dt = lg.clip(nn.softplus(dt.astype(lg.float32) + self.dt_bias), *sizes.time_step_limit)

        y, matrix = nn.ssd(
            _heads(x, sizes.num_heads),
            _unless_idle(dt, positions),
            -lg.exp(self.A_log),
            _heads(b, groups),
            _heads(c, groups),
            self.D,
            initial_state=state.matrix,
            cu_seqlens=positions.cu_seqlens,
        )
        return self.out_proj(self.norm(y.reshape(z.shape), z)), RecurrentState(conv_state, matrix)


def _split(x: Array, *sizes: int) -> list[Array]:
    """So many channels each, and then the rest."""
    bounds = [0, *itertools.accumulate(sizes), None]
    return [x[..., start:end] for start, end in itertools.pairwise(bounds)]


def _heads(x: Array, count: int) -> Array:
    return x.reshape(*x.shape[:2], count, x.shape[2] // count)


def _unless_idle(dt: Array, positions: Positions) -> Array:
    """With a time step of 0, an idle sequence's state stays as it is."""
    return lg.where(positions.is_live[..., None], dt, 0)
