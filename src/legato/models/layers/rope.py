"""Rotary position embedding (RoPE)."""

import numpy as np

import legato as lg
from legato import Array, nn


class RotaryEmbedding(nn.Module):
    #: In radians a token, for each pair of a head's rotated channels. The others pass through.
    frequencies: tuple[float, ...]
    #: YaRN's, which multiplies the rotated channels.
    attention_factor: float = 1

    def __call__(self, x: Array, position_ids: Array) -> Array:
        """For `x` [batch, heads, time, head_dim]."""
        frequencies, dims = np.array(self.frequencies, np.float32), 2 * len(self.frequencies)
        if self.attention_factor == 1:
            return nn.rope(x, position_ids, dims=dims, frequencies=frequencies)
        # In float32, so that the two round once.
        rotated = nn.rope(x.astype(lg.float32), position_ids, dims=dims, frequencies=frequencies)
        is_rotated = lg.arange(x.shape[3]) < dims
        return lg.where(is_rotated, rotated * self.attention_factor, rotated).astype(x.dtype)
