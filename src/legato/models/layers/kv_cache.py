"""The KV cache: the keys and values that attention has seen so far."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import legato as lg
from legato import Array


class KVCache(NamedTuple):
    """One layer's, as [..., length, channels]."""

    keys: Array
    values: Array

    @classmethod
    def zeros(cls, shape: Sequence[int | lg.Dim], dtype: Any) -> KVCache:
        return cls(lg.zeros(shape, dtype), lg.zeros(shape, dtype))

    def update(self, keys: Array, values: Array, cache_position: Array | None) -> KVCache:
        """The KV cache update: `keys` and `values` are written from `cache_position` on.

        With None, as in a prefill, they are appended, and the cache grows.
        """

        def written(old: Array, new: Array) -> Array:
            if cache_position is None:
                return lg.concat([old, new], axis=-2)
            return lg.dynamic_update_slice(old, new, (*[0] * (old.ndim - 2), cache_position, 0))

        return KVCache(written(self.keys, keys), written(self.values, values))

    def padded(self, before: int, after: int) -> KVCache:
        """With room for more positions."""
        widths = [*[(0, 0)] * (self.keys.ndim - 2), (before, after), (0, 0)]
        return KVCache(lg.pad(self.keys, widths), lg.pad(self.values, widths))


class Positions(NamedTuple):
    """Where new tokens stand. A prefill has only the first."""

    #: In their texts, as [time] or [batch, time].
    position_ids: Array
    #: Where the token goes in the KV caches.
    cache_position: Array | None = None
    #: The number of decode steps before this one.
    step: Array | None = None
    #: The cache positions that each row attends to.
    mask: Array | None = None
