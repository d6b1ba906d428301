"""A recording in sections of two minutes, so that it is never in memory all at once."""

from __future__ import annotations

import functools
import importlib
import math
import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import legato as lg
from legato.speech.frames import (
    FRAME_SAMPLES,
    SAMPLE_RATE,
    Floats,
    as_floats,
    concatenated,
    frames_in,
    is_pcm,
    moments,
    sliced,
    variance,
)
from legato.speech.staging import in_shares

#: Writes the `moments` of its first array into its second, now or before they are first read.
Measure: TypeAlias = Callable[[Floats, Floats], object]

#: The frames on each side of a section's own that it shares with its neighbours.
CONTEXT = frames_in(1)
_STEP = frames_in(120)
# Floats on the scale of 16-bit integers give nonsense, while a mere overload does no harm.
_LOUDEST = 100
# The share of the power in frames' means from which a DC offset is taken out.
_MOSTLY_OFFSET = 0.9
# How many samples of an array are resampled at a time.
_BLOCK = 1 << 19


@dataclass(frozen=True)
class Decoded:
    """A file that is being read already, as [channels, time] at `SAMPLE_RATE`."""

    blocks: Iterable[Floats]


@dataclass(frozen=True)
class Section:
    #: [channels, frames, samples]. The recording's last frame is filled up with zeros.
    samples: Floats
    moments: tuple[Floats, Floats]
    #: The number of its first frame in the recording.
    first: int
    #: The recording's length in seconds, if this is its last section.
    duration: float | None
    #: That frame, if it is left out of `samples` to save copying one channel that is in one piece.
    tail: Floats | None = None

    @functools.cached_property
    def powers(self) -> Floats:
        """[channels, frames]. It raises if the samples are no audio."""
        # No sample is louder than its frame, so sound audio is spared a search for its peak.
        if not self.moments[1].max(initial=0) < _LOUDEST**2:
            checked(self.samples if self.tail is None else np.append(self.samples, self.tail))
        return variance(*self.moments)

    @property
    def own(self) -> slice:
        """Its frames without the context."""
        count = self.moments[0].shape[1]
        return slice(CONTEXT if self.first else 0, count - CONTEXT * (self.duration is None))


class Unmeasured(list[tuple[Floats, Floats]]):
    """A `Measure` for a group of clips. Threads that did more than this would fight for the GIL."""

    def __call__(self, samples: Floats, out: Floats) -> None:
        self.append((samples, out))

    def measure(self, pool: Executor) -> None:
        in_shares(moments, self, pool)
        self.clear()


def is_ready(audio: Any, sample_rate: int) -> bool:
    """Whether it is one channel of samples that need no converting."""
    is_array = isinstance(audio, np.ndarray) and audio.flags.c_contiguous
    is_mono = is_array and audio.shape[:-1] in ((), (1,))
    return is_mono and sample_rate == SAMPLE_RATE and audio.dtype in (np.float32, np.int16)


def sections(
    audio: Any, sample_rate: int, measure: Measure = moments
) -> Generator[Section, None, None]:
    """At least one, of a path or of samples as [time] or [channels, time].

    Each is yet to be `centred`.
    """
    step, size = (n * FRAME_SAMPLES for n in (_STEP, _STEP + 2 * CONTEXT))
    parts: list[Floats] = []
    first = count = 0
    for block in _blocks(audio, sample_rate):
        parts.append(block)
        count += block.shape[1]
        while count > size:
            yield _section(sliced(parts, 0, size, axis=1), first, None, measure)
            parts, first, count = sliced(parts, step, count, axis=1), first + _STEP, count - step
    duration = (first * FRAME_SAMPLES + count) / SAMPLE_RATE
    missing = -count % FRAME_SAMPLES
    if missing and len(parts) == len(parts[0]) == 1:
        yield _with_tail(parts[0][0], first, duration, measure)
        return
    if missing:
        parts.append(np.zeros((len(parts[0]), missing), parts[0].dtype))
    yield _section(parts or [np.zeros((1, 0), np.float32)], first, duration, measure)


def _section(parts: list[Floats], first: int, duration: float | None, measure: Measure) -> Section:
    samples = np.ascontiguousarray(concatenated(parts, axis=1) if len(parts) > 1 else parts[0])
    samples = samples.reshape(len(samples), -1, FRAME_SAMPLES)
    sums, squares = both = np.empty((2, *samples.shape[:2]), np.float32)
    measure(samples, both)
    return Section(samples, (sums, squares), first, duration)


def _with_tail(samples: Floats, first: int, duration: float, measure: Measure) -> Section:
    whole, rest = divmod(len(samples), FRAME_SAMPLES)
    body = np.ascontiguousarray(samples[:-rest]).reshape(1, whole, FRAME_SAMPLES)
    tail = np.zeros((1, FRAME_SAMPLES), samples.dtype)
    tail[0, :rest] = samples[-rest:]
    sums, squares = both = np.empty((2, 1, whole + 1), np.float32)
    measure(body, both[..., :whole])
    moments(tail[None], both[..., whole:])
    return Section(body, (sums, squares), first, duration, tail)


def centred(section: Section) -> Section:
    """Without a DC offset that is far louder than the sound.

    Padding and resampling turn one into clicks at a recording's ends, which hide quiet speech.
    """
    sums, squares = (x[:, 1:-1] for x in section.moments)
    with np.errstate(all="ignore"):  # `powers` reports samples that are not finite.
        is_offset = np.vecdot(sums, sums) > _MOSTLY_OFFSET * FRAME_SAMPLES * squares.sum(1)
    if not is_offset.any():
        return section
    frames = [section.samples] if section.tail is None else [section.samples, section.tail[None]]
    samples = checked(as_floats(np.concatenate(frames, axis=1)))
    samples -= np.median(sums, axis=1)[:, None, None] / FRAME_SAMPLES
    if not section.first:
        samples[:, 0] = 0
    if section.duration is not None:
        samples[:, -1] = 0
    return Section(samples, moments(samples), section.first, section.duration)


def as_channels(audio: Any, surely_channels: int = 0) -> Floats:
    """Samples that a user gave, as [channels, time]."""
    try:
        samples = np.asarray(audio)
    except ValueError:
        raise lg.ShapeError("the channels of the audio differ in length") from None
    if samples.dtype.kind not in "fV" and samples.dtype.str[1:] != "i2":
        wanted = "a path, floats from -1 to 1, or int16"
        raise lg.DTypeError(f"audio must be {wanted}, not {samples.dtype}")
    is_turned = (
        samples.ndim == 2 and samples.size and len(samples) > max(samples.shape[1], surely_channels)
    )
    if samples.ndim not in (1, 2) or is_turned:
        raise lg.ShapeError(f"audio must be [time] or [channels, time], not {list(samples.shape)}")
    return np.atleast_2d(samples)


def _blocks(audio: Any, sample_rate: int) -> Generator[Floats, None, None]:
    if isinstance(audio, str | os.PathLike):
        yield from lg.audio.stream(audio, SAMPLE_RATE, mono=False, int16=True)
        return
    if isinstance(audio, Decoded):
        yield from audio.blocks
        return
    samples, resampler = as_channels(audio), None
    if not samples.size:
        return
    if sample_rate != SAMPLE_RATE:
        soxr = importlib.import_module("soxr")
        resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, len(samples))
    elif samples.dtype == np.float32 or (is_pcm(samples) and len(samples) == 1):
        yield samples
        return
    step = min(_BLOCK, 60 * sample_rate)
    for start in range(0, samples.shape[1], step):
        block = as_floats(samples[:, start : start + step])
        if resampler:
            is_last = start + step >= samples.shape[1]
            block = resampler.resample_chunk(np.ascontiguousarray(checked(block).T), is_last).T
        yield block


def checked(samples: Floats) -> Floats:
    # Unlike `abs`, this takes no temporary array.
    peak = max(-samples.min(initial=0), samples.max(initial=0))
    if not math.isfinite(peak):
        raise lg.ArgumentError("the audio has samples that are NaN or infinite")
    if peak > _LOUDEST:
        raise lg.ArgumentError(f"audio samples must be from -1 to 1, but these reach {peak:.5g}")
    return samples
