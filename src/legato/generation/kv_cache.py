"""The paged KV cache, as a model sees it."""

from __future__ import annotations

from typing import Any, NamedTuple

import legato as lg
from legato import Array, nn
from legato.extend import stored

#: Tokens. Smaller pages share more of a prefix; larger ones make shorter page tables.
PAGE_SIZE = 32
#: An index at which `mode="drop"` writes nothing.
NOWHERE = 2**31 - 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


class Positions(NamedTuple):
    """Where the new tokens of some sequences stand. An idle sequence reads and writes nothing."""

    #: [batch, time]: each token's position, the number of its sequence, and its page or `NOWHERE`.
    position_ids: Array
    sequence_ids: Array
    pages: Array
    #: [sequences]: the position of the first new token, and that after the last, or 0 if idle.
    starts: Array
    kv_length: Array
    #: [sequences, pages for each], or None for a model with no KV cache.
    page_table: Array | None
    #: The bounds of the sequences along `time`, if they are packed in a batch of one.
    cu_seqlens: Array | None

    @classmethod
    def batched(
        cls, starts: Array, time: Any, is_live: Array, page_table: Array | None
    ) -> Positions:
        """Each row of the batch is a sequence with `time` new tokens."""
        at = starts[:, None] + lg.arange(time, dtype=lg.int32)
        ids = lg.broadcast_to(lg.arange(starts.shape[0], dtype=lg.int32)[:, None], at.shape)
        pages = pages_of(page_table, ids, at, is_live[:, None])
        kv_length = stored(lg.where(is_live, at[:, -1] + 1, 0))
        return cls(stored(at), ids, pages, starts, kv_length, page_table, None)

    @classmethod
    def packed(
        cls, starts: Array, counts: Array, time: Any, is_live: Array, page_table: Array | None
    ) -> Positions:
        """The sequences follow each other, with `counts` new tokens that add up to `time`."""
        bounds = lg.cumulative_sum(counts, dtype=lg.int32, include_initial=True)
        places = lg.arange(time, dtype=lg.int32)[None]
        ids = stored(lg.sum(places[..., None] >= bounds[1:], axis=-1, dtype=lg.int32))
        at = stored(starts[ids] + places - bounds[ids])
        kv_length = stored(lg.where(is_live, starts + counts, 0))
        pages = pages_of(page_table, ids, at, is_live[ids])
        return cls(at, ids, pages, starts, kv_length, page_table, bounds)

    @property
    def is_step(self) -> bool:
        """Whether each sequence is known to have one new token."""
        time = self.position_ids.shape[1]
        return self.cu_seqlens is None and isinstance(time, int) and time == 1

    def pick(self, x: Array, offsets: Array) -> Array:
        """Of `x` [batch, time, ...], each sequence's new tokens at `offsets` [sequences, n]."""
        if self.cu_seqlens is not None:
            return x[0, lg.clip(self.cu_seqlens[:-1, None] + offsets, 0, x.shape[1] - 1)]
        return x[self.sequence_ids[:, :1], lg.maximum(offsets, 0)]

    @property
    def is_live(self) -> Array:
        """For each token."""
        return self.pages != NOWHERE


def pages_of(page_table: Array | None, ids: Array, at: Array, is_live: Array) -> Array:
    """The pages of the positions `at` of the sequences `ids`, or `NOWHERE` for an idle one.

    They are stored, or every layer would wait for two loads in a row.
    """
    pages = (
        lg.zeros_like(at)
        if page_table is None
        else page_table[ids, lg.where(is_live, at, 0) // PAGE_SIZE]
    )
    return stored(lg.where(is_live, pages, NOWHERE))


class PagedKVCache(NamedTuple):
    """One layer's, as [pages, heads, PAGE_SIZE, head_dim]."""

    keys: Array
    values: Array

    @classmethod
    def zeros(cls, pages: int, heads: int, head_dim: int, dtype: Any) -> PagedKVCache:
        shape = (pages, heads, PAGE_SIZE, head_dim)
        return cls(lg.zeros(shape, dtype), lg.zeros(shape, dtype))

    def update(self, positions: Positions, keys: Array, values: Array) -> PagedKVCache:
        """With those of the new tokens, which are [batch, heads, time, head_dim]."""
        slots = positions.pages, slice(None), positions.position_ids % PAGE_SIZE

        def written(cache: Array, new: Array) -> Array:
            return cache.at[slots].set(new.transpose(0, 2, 1, 3), mode="drop", unique=True)

        return PagedKVCache(written(self.keys, keys), written(self.values, values))

    def attend(self, positions: Positions, queries: Array, window: int | None = None) -> Array:
        """Causal attention of the new tokens to their sequences."""
        return nn.attention(
            queries,
            *self,
            causal=True,
            window=window,
            kv_length=positions.kv_length,
            page_table=positions.page_table,
            cu_seqlens=positions.cu_seqlens,
        )
