"""A recording as Whisper reads it: window by window, and never all at once."""

from __future__ import annotations

import math
import os
from collections.abc import Generator
from typing import Any, TypeAlias

import numpy as np

import legato as lg
from legato.models.checkpoint import optional
from legato.models.whisper.transcript import SAMPLE_RATE, WINDOW_SAMPLES

Samples: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]

# Floats on the scale of 16-bit integers give nonsense, while a mere overload does no harm.
_LOUDEST = 100


class Source:
    def __init__(self, audio: Any, sample_rate: int) -> None:
        #: How many samples have been passed.
        self.offset = 0
        self._blocks = _blocks(audio, sample_rate)
        self._ahead: Samples = np.zeros(0, np.float32)

    def window(self) -> Samples:
        """The next 30 s, or what is left."""
        self._read(WINDOW_SAMPLES)
        return self._ahead[:WINDOW_SAMPLES]

    def read_ahead(self) -> None:
        """Read all that the window after this one can need."""
        self._read(2 * WINDOW_SAMPLES)

    def advance(self, count: int) -> None:
        self.offset, self._ahead = self.offset + count, self._ahead[count:]

    def close(self) -> None:
        self._blocks.close()

    def _read(self, count: int) -> None:
        parts, total = [self._ahead] * bool(self._ahead.size), self._ahead.size
        while total < count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            total += block.size
        if parts:
            self._ahead = np.concatenate(parts) if len(parts) > 1 else parts[0]


def _blocks(audio: Any, sample_rate: int) -> Generator[Samples, None, None]:
    if isinstance(audio, str | os.PathLike):
        yield from map(_checked, lg.audio.stream(audio, SAMPLE_RATE))
        return
    try:
        samples = np.asarray(audio)
    except ValueError:
        raise lg.ShapeError("the channels of the audio differ in length") from None
    if samples.dtype.kind not in "fV":
        raise lg.DTypeError(f"audio must be a path, or floats from -1 to 1, not {samples.dtype}")
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and len(samples) > samples.shape[1] > 0):
        raise lg.ShapeError(f"audio must be [time] or [channels, time], not {list(samples.shape)}")
    if not samples.size:
        return
    samples = _checked(samples.astype(np.float32, copy=False))
    samples = samples.mean(axis=0) if samples.ndim == 2 else samples
    same_rate = sample_rate == SAMPLE_RATE
    yield samples if same_rate else optional("soxr").resample(samples, sample_rate, SAMPLE_RATE)


def _checked(samples: Samples) -> Samples:
    peak = max(-samples.min(), samples.max())  # Unlike `abs`, it takes no temporary array.
    if not math.isfinite(peak):
        raise lg.ArgumentError("the audio has samples that are NaN or infinite")
    if peak > _LOUDEST:
        raise lg.ArgumentError(f"audio samples must be from -1 to 1, but these reach {peak:.5g}")
    return samples
