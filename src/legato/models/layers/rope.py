"""Rotary position embedding (RoPE)."""

import numpy as np

from legato import Array, nn


class RotaryEmbedding(nn.Module):
    #: In radians a token, for each pair of a head's rotated channels. The others pass through.
    frequencies: tuple[float, ...]

    def __call__(self, x: Array, position_ids: Array) -> Array:
        """For `x` [batch, heads, time, head_dim]."""
        frequencies = np.array(self.frequencies, np.float32)
        return nn.rope(x, position_ids, dims=2 * frequencies.size, frequencies=frequencies)
