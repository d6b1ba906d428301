"""Cutting a track at its pauses into chunks that fill a window, without the long gaps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from legato.speech.channels import Track
from legato.speech.decoder import Hypothesis
from legato.speech.frames import (
    FRAME_RATE,
    SILENCE,
    Floats,
    Lazy,
    Mask,
    Spliced,
    decibels,
    frames_in,
    runs,
    smoothed,
    without_short,
)
from legato.speech.vad import by_level, is_speech

# What is kept on each side of speech, since the detector may miss a soft start or end.
_MARGIN = frames_in(0.4)
# A gap is taken out only if that saves this much. So a short clip reaches the model as it is.
_SHORTEST_GAP = frames_in(0.6)
# Without a detector, only this much digital silence is a gap.
_SHORTEST_SILENCE = frames_in(2)
#: The model makes words up for a scrap too short to hold one.
SHORTEST_CHUNK = frames_in(0.1)
# The share of a window in which a chunk may end, and the cost of ending at the start of that.
_CUT_WITHIN, _EARLY_CUT = 0.3, 0.6
# A cut that costs less than this is between words.
_PAUSE_COST = 1.3
# A shorter silence may be within a word.
_PAUSE = frames_in(0.25)
# A chunk is closed when it is this old, so that sparse speech does not hold back what follows.
_MAX_SPAN = frames_in(300)
# A view keeps its whole section in memory, so under this share of a section is copied out of it.
_DENSE = 0.8
#: In `Chunk.labels`, for channels that are heard as one.
MIXED = -1


@dataclass(frozen=True, eq=False)
class Chunk:
    """Frames of one track, in order but not always adjacent. Each field has an entry for each."""

    samples: Spliced
    #: Its number in the recording.
    source: np.ndarray[Any, np.dtype[np.int64]]
    powers: Floats
    #: Its `probability`. Without a detector, the model can start before that is known.
    detected: Lazy
    #: Its channel, or `MIXED`.
    labels: np.ndarray[Any, np.dtype[np.int64]]

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, frames: slice) -> Chunk:
        if frames.indices(len(self)) == (0, len(self), 1):
            return self
        fields = self.samples, self.source, self.powers, self.detected, self.labels
        return Chunk(*(field[frames] for field in fields))  # type: ignore[arg-type]

    @classmethod
    def of(cls, track: Track, first: int) -> Chunk:
        powers, given, count = track.sound.powers, track.probability, len(track.sound.powers)
        labels = np.full(count, MIXED if track.label is None else track.label)
        detected = Lazy(functools.partial(by_level, powers) if given is None else given.view)
        return cls(track.sound.spliced, np.arange(first, first + count), powers, detected, labels)

    @classmethod
    def joined(cls, parts: Sequence[Chunk]) -> Chunk:
        if len(parts) == 1:
            return parts[0]
        return cls(
            Spliced(tuple(piece for x in parts for piece in x.samples.pieces)),
            np.concatenate([x.source for x in parts]),
            np.concatenate([x.powers for x in parts]),
            Lazy.joined([x.detected for x in parts]),
            np.concatenate([x.labels for x in parts]),
        )

    @property
    def probability(self) -> Floats:
        """Of speech."""
        return self.detected.values

    @functools.cached_property
    def speech(self) -> Mask:
        return is_speech(self.probability)

    @functools.cached_property
    def seconds(self) -> float:
        """Of speech, or of all of it if it has none."""
        return (int(np.count_nonzero(self.speech)) or len(self)) / FRAME_RATE

    @functools.cached_property
    def splices(self) -> list[int]:
        """The frames that follow a gap."""
        if not len(self) or self.source[-1] - self.source[0] < len(self):
            return []
        return ((self.source[1:] - self.source[:-1] > 1).nonzero()[0] + 1).tolist()

    @functools.cached_property
    def loudness(self) -> Floats:
        """From 0 for its background, or 40 dB under its peaks, to 1 for those."""
        level = decibels(self.powers)
        floor, peak = np.sort(level)[[len(level) // 20, -1 - len(level) // 20]]
        floor = max(floor, peak - 40)
        scaled: Floats = np.clip((level - floor) / max(peak - floor, 6), 0, 1)
        return scaled

    @functools.cached_property
    def voiced(self) -> Mask:
        """Its speech, less the near silence that the detector is unsure of and lets pass."""
        is_audible = smoothed(self.loudness, frames_in(0.04)) > 0.2
        return self.speech & (is_audible | (self.probability > 0.95))

    @functools.cached_property
    def stretches(self) -> list[tuple[int, int]]:
        """The start and end of what is voiced, between pauses and splices."""
        found: list[tuple[int, int]] = []
        for start, end in runs(~without_short(~self.voiced, _PAUSE)):
            found += itertools.pairwise([start, *(x for x in self.splices if start < x < end), end])
        return found

    @functools.cached_property
    def cut_costs(self) -> Floats:
        """The harm of a cut at each frame: about 2 in a word, and 0 or less in a long pause."""
        cost = self.probability + self.loudness
        costs: Floats = np.mean([smoothed(cost, frames_in(x)) for x in (0.04, 0.14, 0.3)], axis=0)
        costs[self.splices] = -0.2
        return costs

    def is_pause(self, frame: int) -> bool:
        return bool(self.cut_costs[frame] < _PAUSE_COST)

    def split(self, cuts: Sequence[int]) -> list[Chunk]:
        return [self[a:b] for a, b in zip([0, *cuts], [*cuts, len(self)], strict=True)]


@dataclass(frozen=True)
class Heard:
    chunk: Chunk
    hypothesis: Hypothesis


class Chunker:
    """Takes one track, a section at a time."""

    def __init__(self, window: int, fill: int, is_detected: bool) -> None:
        self._window, self._fill, self._is_detected = window, fill, is_detected
        self._parts: list[Chunk] = []

    @property
    def start(self) -> int | None:
        """The frame of the recording at which what it holds starts."""
        return int(self._parts[0].source[0]) if self._parts else None

    def add(self, section: Chunk, own: slice) -> Iterator[Chunk]:
        spans = (
            (max(a, own.start), min(b, own.stop)) for a, b in _wanted(section, self._is_detected)
        )
        parts = [section[start:end] for start, end in spans if start < end]
        if sum(map(len, parts)) < _DENSE * (own.stop - own.start):
            parts = [replace(x, samples=Spliced((x.samples.dense(),))) for x in parts]
        self._parts += parts
        while sum(map(len, self._parts)) > self._window:
            first = round(self._fill * (1 - _CUT_WITHIN))
            costs = Chunk.joined(self._parts)[: self._window + 1].cut_costs[first : self._fill + 1]
            costs = costs + np.linspace(_EARLY_CUT, 0, len(costs))
            yield from self._if_heard(self._take(first + int(np.argmin(costs))))

    def close(self, now: int | None) -> Iterator[Chunk]:
        """What is left, at the end or if it has grown old by the frame `now`."""
        if self.start is None:
            return
        is_open = now is not None and self._parts[-1].source[-1] + 1 == now
        if now is None or (now - self.start > _MAX_SPAN and not is_open):
            yield from self._if_heard(self._take(self._window))

    def _take(self, count: int) -> Chunk:
        taken = []
        while count and self._parts:
            part = self._parts.pop(0)
            if len(part) > count:
                part, rest = part.split([count])
                self._parts.insert(0, rest)
            taken.append(part)
            count -= len(part)
        return Chunk.joined(taken)

    def _if_heard(self, chunk: Chunk) -> Iterator[Chunk]:
        has_sound = chunk.speech.any() if self._is_detected else chunk.powers.max() > SILENCE
        if has_sound and len(chunk) >= SHORTEST_CHUNK:
            yield chunk


def has_no_gap(section: Chunk) -> bool:
    """Whether all of it would be kept."""
    return [*_wanted(section, is_detected=True)] == [(0, len(section))]


def _wanted(section: Chunk, is_detected: bool) -> Iterator[tuple[int, int]]:
    """The starts and ends of all but the middles of the long gaps."""
    gaps = ~section.speech if is_detected else section.powers <= SILENCE
    position = 0
    for start, end in runs(gaps):
        first, after = start + _MARGIN * bool(start), end - _MARGIN * (end < len(section))
        if after - first >= (_SHORTEST_GAP if is_detected else _SHORTEST_SILENCE):
            yield position, first
            position = after
    yield position, len(section)
