"""The 20 ms frames in which this package counts time, and filters over a value for each frame."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

SAMPLE_RATE = 16000
FRAME_RATE = 50
FRAME_SAMPLES = SAMPLE_RATE // FRAME_RATE

Floats: TypeAlias = np.ndarray[Any, np.dtype[np.floating[Any]]]
Mask: TypeAlias = np.ndarray[Any, np.dtype[np.bool_]]

#: A frame with less power is digital silence: it is under half a step of 24-bit samples.
SILENCE = 1e-15
#: One step of 16-bit samples. Those of one channel at our rate stay integers up to the device.
PCM_STEP = 2**-15
_ONES = np.ones(FRAME_SAMPLES, np.float32)


@dataclass(frozen=True)
class Spliced:
    """[frames, samples] as views of the sections that they are from, so that none is held twice."""

    pieces: tuple[Floats, ...]

    def __len__(self) -> int:
        return sum(map(len, self.pieces))

    def __getitem__(self, frames: slice) -> Spliced:
        start, end, _ = frames.indices(count := len(self))
        if end - start == count:
            return self
        return Spliced(tuple(sliced(self.pieces, start, end, axis=0)))

    def dense(self) -> Floats:
        return concatenated(self.pieces, axis=0)


class Lazy:
    """A value for each frame, computed when first read. Slicing and joining do not read it."""

    def __init__(self, compute: Callable[[], Floats]) -> None:
        self._compute = compute

    @functools.cached_property
    def values(self) -> Floats:
        return self._compute()

    def __getitem__(self, frames: slice) -> Lazy:
        return Lazy(lambda: self.values[frames])

    @classmethod
    def joined(cls, parts: Sequence[Lazy]) -> Lazy:
        return cls(lambda: np.concatenate([part.values for part in parts]))


def sliced(pieces: Iterable[Floats], start: int, end: int, axis: int) -> list[Floats]:
    """Views of what lies from `start` to `end` of the pieces, were they joined along `axis`."""
    found = []
    for piece in pieces:
        length = piece.shape[axis]
        if start < length and end > 0:
            found.append(piece[(*[slice(None)] * axis, slice(max(start, 0), end))])
        start, end = start - length, end - length
    return found


def frames_in(seconds: float) -> int:
    return round(seconds * FRAME_RATE)


def as_floats(samples: Any) -> Floats:
    """A new float32 array, from -1 to 1 if `samples` are 16-bit integers."""
    if is_pcm(samples):
        return np.multiply(samples, PCM_STEP, dtype=np.float32)  # type: ignore[no-any-return]
    return np.array(samples, np.float32)


def is_pcm(samples: Any) -> bool:
    return bool(samples.dtype.kind == "i")


def concatenated(pieces: Sequence[Floats], axis: int) -> Floats:
    """Of joined or damaged files, only some pieces may be integers."""
    if not all(map(is_pcm, pieces)):
        pieces = [as_floats(x) if is_pcm(x) else x for x in pieces]
    return np.concatenate(pieces, axis)


def moments(samples: Floats, out: Any = (None, None)) -> tuple[Floats, Floats]:
    """The sum and the sum of squares of each frame of [..., frames, samples]."""
    samples = as_floats(samples) if is_pcm(samples) else samples
    with np.errstate(all="ignore"):  # The caller reports samples that are not finite.
        return np.vecdot(samples, _ONES, out=out[0]), np.vecdot(samples, samples, out=out[1])


def variance(sums: Floats, squares: Floats) -> Floats:
    mean = sums / FRAME_SAMPLES
    found: Floats = np.maximum(squares / FRAME_SAMPLES - mean * mean * np.float32(1 + 1e-6), 0)
    return found


def power(samples: Floats) -> Floats:
    """The variance of each frame, so that a DC offset does not count."""
    return variance(*moments(samples))


def decibels(powers: Floats) -> Floats:
    level: Floats = 10 * np.log10(powers + SILENCE)
    return level


def smoothed(values: Floats | Mask, reach: int) -> Floats:
    """The mean over `reach` frames on each side, along the first axis. The ends repeat."""
    padded = values.take(np.arange(-reach - 1, len(values) + reach), axis=0, mode="clip")
    sums: Floats = padded.cumsum(axis=0, dtype=np.float64)
    return (sums[2 * reach + 1 :] - sums[: len(values)]) / (2 * reach + 1)


def runs(mask: Mask) -> list[tuple[int, int]]:
    """The start and end of each stretch in which `mask` is true."""
    if not np.count_nonzero(mask):
        return []
    # `np.diff` takes ten times as long to add the ends.
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def without_short(mask: Mask, length: int) -> Mask:
    """`mask` with only its runs of at least `length`."""
    kept = mask.copy()
    for start, end in runs(mask):
        kept[start:end] = end - start >= length
    return kept
