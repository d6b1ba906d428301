"""Variable-length sequences packed by `cu_seqlens`, laid out so that each starts a chunk."""

from __future__ import annotations

from typing import NamedTuple

from legato.ir import dtypes
from legato.ir.dim import Size
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype, require_within
from legato.ops.indexing import gather
from legato.ops.pointwise.logic import where
from legato.ops.reduce import reductions
from legato.ops.reduce.cumulative import cumulative_sum
from legato.ops.reduce.sorting import searchsorted
from legato.ops.shape.creation import arange


def checked_bounds(name: str, bounds: Array, total: Size) -> Array:
    """`bounds` in int64 if they rise from 0 to `total`. Else zeros, and the call fails."""
    wide, places = astype(bounds, dtypes.int64), arange(bounds.shape[0])
    before = gather.gather(wide, [places - 1], raw=True)
    ends = where(places == 0, wide != 0, False) | (
        (places == places.shape[0] - 1) & (wide != total)
    )
    bad = reductions.any((wide < before) | ends)
    message = f"{name}: cu_seqlens must rise from 0 to the number of tokens"
    return where(bad, 0, wide) + require_within(astype(bad, dtypes.int64), 0, 0, message)


def owners(bounds: Array, count: Size) -> Array:
    """For each of `count` places, the number of the range between `bounds` that holds it."""
    return searchsorted(bounds, arange(count), side="right") - 1


def at(x: Array, places: Array) -> Array:
    """`x` at `places` along its first axis, or zeros for one that is out of range."""
    return gather.gather(x, [places], raw=True)


class Alignment(NamedTuple):
    #: The first chunk of each sequence, and then their number. Each has at least one.
    bounds: Array
    #: For each place in a chunk its token, or -1, and for each token its place.
    tokens: Array
    places: Array

    def spread(self, x: Array) -> Array:
        """[1, tokens, ...] as whole chunks, with zeros after each sequence."""
        return gather.gather(x, [self.tokens], axis=1, raw=True, unique=True)

    def packed(self, x: Array) -> Array:
        return gather.gather(x, [self.places], axis=1, raw=True, unique=True)


def align(cu_seqlens: Array, total: Size, chunk: int) -> Alignment:
    numbers = arange(cu_seqlens.shape[0])
    chunks = total // chunk + numbers.shape[0] - 1
    lengths = at(cu_seqlens, numbers + 1) - cu_seqlens
    counts = lengths // chunk + 1
    # The last sequence takes the chunks that are left over.
    bounds = where(
        numbers == numbers.shape[0] - 1, asarray(chunks), cumulative_sum(counts) - counts
    )
    # How much further on than in the packed order each sequence starts.
    shifts = bounds * chunk - cu_seqlens

    owner = owners(bounds * chunk, chunks * chunk)
    tokens = arange(chunks * chunk) - at(shifts, owner)
    tokens = where(tokens < at(cu_seqlens, owner + 1), tokens, -1)
    return Alignment(bounds, tokens, arange(total) + at(shifts, owners(cu_seqlens, total)))
