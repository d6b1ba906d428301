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

    def update(self, keys: Array, values: Array, position: Array) -> KVCache:
        """With `keys` and `values` written from `position` on."""
        start: list[Any] = [*[0] * (keys.ndim - 2), position, 0]
        return KVCache(
            lg.dynamic_update_slice(self.keys, keys, start),
            lg.dynamic_update_slice(self.values, values, start),
        )
