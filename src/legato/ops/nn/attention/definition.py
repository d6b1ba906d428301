"""What attention means, with the scores stored. It is the kernels' fallback, and their test."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from legato._util.errors import ArgumentError, DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least, require_equal
from legato.ops.core.arguments import broadcast_shapes, require_rank, require_shape
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype
from legato.ops.indexing import gather, scatter
from legato.ops.linalg import matmul
from legato.ops.nn.attention import dropout
from legato.ops.nn.recurrent import varlen
from legato.ops.pointwise import arithmetic
from legato.ops.pointwise.logic import isfinite, where
from legato.ops.pointwise.transcendental import rsqrt
from legato.ops.reduce import reductions
from legato.ops.shape import views
from legato.ops.shape.creation import arange, zeros

_NO_KEY = 2**31 - 1


class Operands(NamedTuple):
    """Those of every op of attention: arrays, or what stands for them. An absent one is None."""

    q: Any
    k: Any
    v: Any
    mask: Any = None
    kv_length: Any = None
    key: Any = None
    cu_queries: Any = None
    cu_keys: Any = None
    page_table: Any = None

    def listed(self) -> list[Any]:
        """As an op takes them. It always has the first five."""
        last = max(n for n, x in enumerate(self) if x is not None or n < 5)
        return list(self[: last + 1])

    @property
    def sequences(self) -> Any:
        return self.q.shape[0] if self.cu_queries is None else self.cu_queries.shape[0] - 1

    @property
    def keys(self) -> Any:
        """How many a row of the batch has room for."""
        return self.k.shape[2] * (1 if self.page_table is None else self.page_table.shape[1])


def check(x: Operands) -> None:
    q, k, v = x[:3]
    for what, array in zip("qkv", x, strict=False):
        require_rank("attention", what, array.shape, 4)
    batch, heads, _, head_dim = q.shape
    rows = batch if x.page_table is None else k.shape[0]
    require_shape("attention", "k", k.shape, (rows, *k.shape[1:3], head_dim))
    require_shape("attention", "v", v.shape, (*k.shape[:3], v.shape[3]))
    message = f"attention: {heads} query heads do not split among {k.shape[1]} key heads"
    require_at_least(k.shape[1], 1, message)
    require_equal(heads % k.shape[1], 0, message)
    _check_indices(x)
    if x.mask is not None:
        if dtypes.kind(x.mask.dtype) not in ("bool", "float"):
            raise DTypeError(f"attention: the mask must be boolean or float, not {x.mask.dtype}")
        scores = (*q.shape[:3], x.keys)
        joint = broadcast_shapes("attention's mask and scores", x.mask.shape, scores)
        require_shape("attention", "the mask, once broadcast,", joint, scores)


def _check_indices(x: Operands) -> None:
    names = "kv_length", "cu_seqlens", "cu_seqlens", "page_table"
    for what, array in zip(names, (x.kv_length, *x[6:]), strict=True):
        if array is not None and dtypes.kind(array.dtype) != "int":
            raise DTypeError(f"attention: {what} must be an integer, not {array.dtype}")
    if x.cu_queries is not None:
        require_rank("attention", "cu_seqlens", x.cu_queries.shape, 1)
        require_at_least(x.sequences, 1, "attention: cu_seqlens needs at least two bounds")
        batch = x.q.shape[0]
        require_equal(batch, 1, f"attention: packed sequences have a batch of 1, not {batch}")
    if x.cu_keys is not None:
        require_shape("attention", "the keys' cu_seqlens", x.cu_keys.shape, (x.sequences + 1,))
    if x.kv_length is not None:
        shape = (x.sequences,) * min(x.kv_length.ndim, 1)
        require_shape("attention", "kv_length", x.kv_length.shape, shape)
    if x.page_table is not None:
        _check_paged(x)


def _check_paged(x: Operands) -> None:
    table = x.page_table
    require_rank("attention", "page_table", table.shape, 2)
    require_shape("attention", "page_table", table.shape, (x.sequences, table.shape[1]))
    require_at_least(x.k.shape[0], 1, "attention: a paged KV cache needs at least one page")
    if x.kv_length is None:
        raise ArgumentError("attention: a page_table needs kv_length")
    if x.cu_keys is not None:
        raise ArgumentError("attention: with a page_table, cu_seqlens is one array, of the queries")
    if x.cu_queries is not None and x.mask is not None:
        raise ArgumentError("attention: a mask cannot go with both cu_seqlens and a page_table")


def within_window(x: Operands, window: int | None, dropout: float) -> Operands:
    """The same attention, whose page table has only the pages that a sliding window reaches."""
    # A mask and dropout go by a key's position, and packed queries may reach any number of pages.
    if x.page_table is None or window is None or dropout:
        return x
    if x.mask is not None or x.cu_queries is not None:
        return x
    size, reach = x.k.shape[2], window + x.q.shape[2] - 1
    width = x.page_table.shape[1]
    count = dim.minimum(dim.ceildiv(reach + size - 1, size), width)
    live = views.broadcast_to(
        arithmetic.minimum(astype(x.kv_length, dtypes.int64), x.keys), (x.sequences,)
    )
    first = arithmetic.maximum(live - asarray(reach), 0) // size
    first = arithmetic.minimum(first, asarray(width - count))
    rows = arange(x.sequences)[:, None]
    table = gather.gather(x.page_table, [rows, first[:, None] + arange(count)], raw=True)
    return x._replace(kv_length=live - first * size, page_table=table)


def unpaged(x: Operands) -> Operands:
    """The same attention, with each sequence's pages gathered."""
    if x.page_table is None:
        return x

    def gathered(cache: Array) -> Array:
        pages = gather.gather(cache, [_pages(x)], raw=True).transpose(0, 2, 1, 3, 4)
        batch, heads, count, size, channels = pages.shape
        return pages.reshape(batch, heads, count * size, channels)

    live = arithmetic.minimum(astype(x.kv_length, dtypes.int64), x.keys)
    cu_keys = None if x.cu_queries is None else arange(x.sequences + 1) * x.keys
    return Operands(x.q, gathered(x.k), gathered(x.v), x.mask, live, x.key, x.cu_queries, cu_keys)


def paged(cotangent: Array, x: Operands) -> Array:
    """The cotangent of the keys or values of `x`, from that of those in `unpaged(x)`."""
    pages, (count, heads, size, _) = _pages(x), x.k.shape
    channels = cotangent.shape[3]
    updates = cotangent.reshape(pages.shape[0], heads, pages.shape[1], size, channels)
    cache = zeros((count, heads, size, channels), cotangent.dtype)
    return scatter.scatter("sum", cache, updates.transpose(0, 2, 1, 3, 4), [pages], range(1))


def _pages(x: Operands) -> Array:
    """[B, pages]. Packed sequences are one row of the batch."""
    table: Array = x.page_table
    return table if x.cu_queries is None else table.reshape(1, dim.product(table.shape))


class Tokens(NamedTuple):
    """For each query or key: its sequence, its place in that, and how many like it that has."""

    sequence: Array
    position: Array
    length: Array


def _tokens(x: Array, bounds: Array | None) -> Tokens:
    """They broadcast to [B, H, 1, T]."""
    places = arange(x.shape[2])
    if bounds is None:
        return Tokens(arange(x.shape[0])[:, None, None, None], places, asarray(x.shape[2]))
    owner = varlen.owners(bounds, x.shape[2])
    start = varlen.at(bounds, owner)
    return Tokens(owner, places - start, varlen.at(bounds, owner + 1) - start)


def _as_column(x: Array) -> Array:
    return x[:, None] if x.ndim == 1 else x


def stacked(x: Array, k: Array) -> Array:
    """The heads that share a key head as more rows of one matmul."""
    batch, heads, rows, columns = x.shape
    return x.reshape(batch, k.shape[1], heads // k.shape[1] * rows, columns)


@dataclass(frozen=True)
class Attention:
    """The steps of one attention, whose keys are not paged."""

    x: Operands
    causal: bool
    scale: float | None
    window: int | None
    tf32: bool
    dropout: float = 0.0

    @functools.cached_property
    def _queries(self) -> Tokens:
        return Tokens(*map(_as_column, _tokens(self.x.q, self.x.cu_queries)))

    @functools.cached_property
    def _keys(self) -> Tokens:
        """Their `length` is of the live ones."""
        keys, length = _tokens(self.x.k, self.x.cu_keys), self.x.kv_length
        if length is None:
            return keys
        if length.ndim:
            is_packed = self.x.cu_keys is not None
            length = varlen.at(length, keys.sequence) if is_packed else length[:, None, None, None]
        return keys._replace(length=arithmetic.minimum(astype(length, dtypes.int64), keys.length))

    @property
    def factor(self) -> Array | float:
        if self.scale is not None:
            return self.scale
        return rsqrt(asarray(dim.maximum(self.x.q.shape[3], 1), dtypes.widened(self.x.q.dtype)))

    def cleared(self, x: Array) -> Array:
        """Keys or values with zeros beyond the live ones, as a NaN would survive a weight of 0."""
        if self.x.kv_length is None:
            return x
        live = self._keys.position < self._keys.length
        return where(live[:, None] if live.ndim == 1 else live.mT, x, 0)

    def times(self, x: Array, y: Array, dtype: dtypes.DType) -> Array:
        """`x @ y`, for an `x` with the heads of the queries and a `y` with those of the keys."""
        return matmul.bmm(stacked(x, y), y, dtype, tf32=self.tf32).reshape(*x.shape[:3], y.shape[3])

    def _aligned(self) -> Array:
        """Where each query stands among the keys."""
        return self._queries.position + (self._keys.length - self._queries.length)

    def _unmasked(self) -> list[Array]:
        """What must all hold for a key to be unmasked. Each broadcasts to the scores."""
        keys, mask = self._keys, self.x.mask
        unmasked = [] if self.x.kv_length is None else [keys.position < keys.length]
        behind = self._aligned() - keys.position
        if self.x.cu_queries is not None:
            unmasked.append(self._queries.sequence == keys.sequence)
        if self.causal:
            unmasked.append(behind >= 0)
        if self.window is not None:
            unmasked.append(abs(behind) < self.window)
        if mask is not None and mask.dtype == dtypes.bool_:
            unmasked.append(mask)
        return unmasked

    def scores(self) -> Array:
        """[B, H, queries, keys], with minus infinity where a key is masked."""
        q, k, _, mask = self.x[:4]
        scores = self.times(q, self.cleared(k).mT, dtypes.widened(q.dtype)) * self.factor
        if mask is not None and mask.dtype != dtypes.bool_:
            scores = scores + astype(views.broadcast_to(mask, scores.shape), scores.dtype)
        if not (unmasked := self._unmasked()):
            return scores
        return where(functools.reduce(operator.and_, unmasked), scores, -math.inf)

    def dropped(self, weights: Array) -> Array:
        """`weights`, or their cotangents, after dropout."""
        if not self.dropout:
            return weights
        heads, queries = self.x.q.shape[1], self._queries
        head = queries.sequence * heads + arange(heads)[:, None, None]
        kept = dropout.kept(self.x.key, head, queries.position, self._keys.position, self.dropout)
        return weights * (astype(kept, weights.dtype) * dropout.gain(self.dropout))

    def weighted_values(self, weights: Array) -> Array:
        """`weights @ v`, where a value that is not finite reaches only queries that attend to it.

        A weight of 0 would not stop it, so it is left out of the matmul and put back afterwards. To
        save a second matmul, a query that attends to one gets those of the keys before it too.
        """
        (batch, heads, queries, _), v, mask = weights.shape, self.cleared(self.x.v), self.x.mask
        only_causal = mask is None and self.window is None and self.x.cu_queries is None
        if only_causal and (not self.causal or dim.at_least(1, queries)):
            return self.times(weights, v, v.dtype)

        def for_each_head(x: Array) -> Array:
            """[B, key heads, n] as [B, H, 1, n]."""
            shape = (batch, x.shape[1], heads // x.shape[1], x.shape[2])
            return views.broadcast_to(x[:, :, None], shape).reshape(batch, heads, 1, x.shape[2])

        finite, keys = isfinite(v), arange(v.shape[2], dtype=dtypes.int32)
        last = self._aligned()
        if not only_causal:
            unmasked = self._unmasked()
            unmasked += [] if mask is None or mask.dtype == dtypes.bool_ else [mask != -math.inf]
            spoiled = for_each_head(~reductions.all(finite, -1))
            met = functools.reduce(operator.and_, unmasked, spoiled)
            last = reductions.reduce("max", where(met, keys, -1), -1, keepdims=True)
        first = reductions.reduce("min", where(finite, _NO_KEY, keys[:, None]), -2)
        left_out = reductions.sum(where(finite, 0, v), -2)
        clean = self.times(weights, where(finite, v, 0), v.dtype)
        return where(last >= for_each_head(first), clean + for_each_head(left_out), clean)
