"""Hearing a chunk again where the model looped, or left speech out.

It is first cut at its pauses, and sampled only if that cannot help. A second result replaces the
first only if it is better.
"""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from legato.speech.chunks import Chunk, Heard
from legato.speech.conditioning import conditioner
from legato.speech.decoder import Autoregressive, Hypothesis, Request
from legato.speech.frames import FRAME_RATE, frames_in, without_short
from legato.speech.invention import (
    drill_words,
    is_convincing,
    is_invented,
    is_too_fast,
    knows_language,
    without_loop,
    without_unspeakable,
)
from legato.speech.languages import Evidence
from legato.speech.repetition import is_loop, longest_repeat
from legato.speech.scheduler import TaskGroup
from legato.speech.scripts import letters, longest_word, spoken_length

# Speech that no word accounts for is heard again from this length.
_MISSED = frames_in(0.7)
# The model's count of repeats is not trusted if they make up this much `spoken_length`.
_REPEATED = 12
_SHORTEST_PART = frames_in(0.5)
# A probability of speech that the detector seldom gives to anything but a voice.
_CLEAR = 0.99
# A chunk that seems to have no speech is searched for some if it is longer.
_LONGEST_NOISE = frames_in(4.5)
# A chunk that is longer is cut even if it has no pause.
_LONGEST_UNCUT = frames_in(8)
# The mean probability of its words that a second result needs, unless the first has less.
_CREDIBLE = 0.35


class _Kind(enum.Enum):
    #: More text than can have been said, or than the model has room for.
    RUNAWAY = enum.auto()
    REPEATS = enum.auto()
    MISSED = enum.auto()


@dataclass(frozen=True)
class _Fault:
    kind: _Kind
    start: int
    end: int
    #: The `spoken_length` by which a second result must differ to be worth its lesser context.
    #: It is 0 if the text is mostly repeats.
    margin: float = 0
    #: The words that repeat.
    drill: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Listener:
    decoder: Autoregressive
    tasks: TaskGroup
    pool: Executor
    is_detected: bool

    async def decode(self, request: Request) -> Hypothesis:
        return await self.decoder.decode(request, self.tasks, self.pool)

    def request(self, chunk: Chunk, language: str | None, is_opening: bool) -> Request:
        return Request(
            chunk.samples,
            # Without a detector, that would make the model hear words in faint noise.
            conditioner(chunk) if self.is_detected else None,
            language,
            self.decoder.temperatures[0],
            is_opening,
            needs_words=bool(chunk.splices),
        )

    async def probe(self, pieces: Sequence[Chunk]) -> list[Evidence]:
        """What the model takes the language of each for, when it hears it alone."""
        requests = (replace(self.request(x, None, False), language_only=True) for x in pieces)
        return list(map(Evidence.of, pieces, await self.tasks.gather(map(self.decode, requests))))

    def is_invented(self, chunk: Chunk, found: Hypothesis) -> bool:
        return is_invented(chunk, found, self.decoder, self.is_detected)

    async def hear(
        self,
        chunk: Chunk,
        language: str | None,
        is_opening: bool,
        drill: frozenset[str] = frozenset(),
    ) -> list[Heard]:
        found = await self.decode(self.request(chunk, language, is_opening))
        return await self.review(chunk, found, is_opening, drill)

    async def review(
        self, chunk: Chunk, found: Hypothesis, is_opening: bool, drill: frozenset[str] = frozenset()
    ) -> list[Heard]:
        """`found`, or what is better. `drill` has the words that repeat in the chunk it is from."""
        if self.is_invented(chunk, found):
            return await self._salvage(chunk, found, is_opening, drill)
        if found.is_limited:
            if self.decoder.temperatures[1:] and is_loop(found.text, is_cut=True):
                found = await self._sample(chunk, found, is_opening) or found
            return [Heard(chunk, found)]
        fault = self._fault(chunk, found, drill)
        if fault and (cuts := _cuts(chunk, fault)):
            heard = await self._in_parts(chunk, cuts, found.language, is_opening, fault.drill)
            if _is_better(heard, Heard(chunk, found), fault):
                return heard
        if fault and fault.kind is _Kind.RUNAWAY and is_loop(found.text, found.is_truncated):
            shortened = without_loop(chunk, found)
            found = await self._sample(chunk, shortened, is_opening) or shortened
        found = without_unspeakable(chunk, found, self.is_detected)
        return [] if self.is_invented(chunk, found) else [Heard(chunk, found)]

    async def _salvage(
        self, chunk: Chunk, found: Hypothesis, is_opening: bool, drill: frozenset[str]
    ) -> list[Heard]:
        """Music or laughter can make the model pass over speech that shares its chunk.

        And one word that is said over and over looks like a stock phrase, but for its pauses.
        """
        is_clear = self.is_detected and (chunk.probability > _CLEAR).sum() >= _SHORTEST_PART
        could_hide = is_clear and (len(chunk) > _LONGEST_NOISE or knows_language(found))
        drill |= drill_words(chunk, found)
        whole = _Fault(_Kind.MISSED, 0, len(chunk))
        is_drill = drill and len(chunk.stretches) > 1
        if not ((could_hide or is_drill) and (cuts := _cuts(chunk, whole))):
            return []
        parts = await self._in_parts(chunk, cuts, found.language, is_opening, drill)
        sure = [x.hypothesis for x in parts if is_convincing(x.hypothesis, self.decoder)]
        drill |= {letters(word.text) for result in sure for word in result.words}
        return [x for x in parts if x.hypothesis in sure or _is_of(drill, x.hypothesis)]

    async def _in_parts(
        self,
        chunk: Chunk,
        cuts: list[int],
        language: str | None,
        is_opening: bool,
        drill: frozenset[str],
    ) -> list[Heard]:
        parts = enumerate(chunk.split(cuts))
        each = (self.hear(part, language, is_opening and not n, drill) for n, part in parts)
        return list(itertools.chain(*await self.tasks.gather(each)))

    async def _sample(self, chunk: Chunk, first: Hypothesis, is_opening: bool) -> Hypothesis | None:
        """A draw that is no loop, that the model believes, and that lacks little of `first`."""
        request = self.request(chunk, first.language, is_opening)
        least = 0.7 * spoken_length(" ".join(dict.fromkeys(map(letters, first.text.split()))))
        for temperature in self.decoder.temperatures[1:]:
            found = await self.decode(replace(request, temperature=temperature))
            if (
                not is_loop(found.text, found.is_truncated or found.is_limited)
                and found.avg_logprob >= self.decoder.logprob_threshold
                and spoken_length(found.text) >= min(least, chunk.speech.sum() / 8)
                and not self.is_invented(chunk, found)
            ):
                return found
        return None

    def _fault(self, chunk: Chunk, found: Hypothesis, drill: frozenset[str]) -> _Fault | None:
        words, whole = found.words, (0, len(chunk))
        repeat = longest_repeat(words)
        if repeat:
            drill |= {letters(word.text) for word in words[repeat.start : repeat.end]}
        is_too_long = is_loop(found.text, False) and is_too_fast(found.text, len(chunk))
        if found.is_truncated or is_too_long:
            return _Fault(_Kind.RUNAWAY, *whole, drill=drill)
        if repeat and repeat.surplus >= _REPEATED:
            start, end = words[repeat.start].start, words[repeat.end - 1].end
            is_most = 2 * (repeat.end - repeat.start) > len(words)
            return _Fault(_Kind.REPEATS, start, end, 0 if is_most else repeat.length / 2, drill)
        if _is_of(drill, found):
            # It may have been said more often than it was written.
            return _Fault(
                _Kind.REPEATS, *whole, 0 if repeat else spoken_length(found.text) / 2, drill
            )
        if not self.is_detected and (stop := found.unheard_from) and len(chunk) - stop >= _MISSED:
            return _Fault(_Kind.MISSED, stop, len(chunk), 1)
        missed = max(_missed(chunk, found), default=(0, 0, 0))
        if missed[0] >= _MISSED * (1 if self.decoder.is_verbatim else 5):
            # If it is most of the speech, the rest may be one round of a drill.
            is_most = 2 * missed[0] > chunk.voiced.sum()
            drill |= {letters(word.text) for word in words if is_most}
            return _Fault(_Kind.MISSED, *missed[1:], max(3, 2 * missed[0] / FRAME_RATE), drill)
        return None


def _is_of(drill: frozenset[str], found: Hypothesis) -> bool:
    return 2 * sum(letters(word.text) in drill for word in found.words) > len(found.words)


def _missed(chunk: Chunk, found: Hypothesis) -> Iterator[tuple[int, int, int]]:
    """For each word and each gap between two, the speech that is unaccounted for, and its span.

    Alignment must give every frame to some token, so a skipped sentence shows as a long word.
    """
    before, position = np.concatenate([[0], np.cumsum(chunk.voiced)]).tolist(), 0
    for word in found.words:
        allowed = longest_word(word.text)
        yield before[word.start] - before[position], position, word.start
        yield before[word.end] - before[word.start] - allowed, word.start, word.end
        position = word.end
    yield before[-1] - before[position], position, len(chunk)


def _cuts(chunk: Chunk, fault: _Fault) -> list[int]:
    """The pauses on both sides of the fault, or else the one that best halves the chunk."""
    speech = np.flatnonzero(without_short(chunk.voiced, frames_in(0.15)))
    first, last = speech[[0, -1]].tolist() if len(speech) else (0, len(chunk))
    low, high = first + _SHORTEST_PART // 2, last - _SHORTEST_PART // 2
    if high <= low:
        return []
    places = np.arange(low, high)

    def pause_near(frame: float, reach: float) -> int:
        return low + int(np.argmin(chunk.cut_costs[low:high] + np.abs(places - frame) / reach))

    edges = (x for x in (fault.start, fault.end) if first + FRAME_RATE < x < last - FRAME_RATE)
    cuts = sorted(filter(chunk.is_pause, {pause_near(x, frames_in(3)) for x in edges}))
    if cuts:
        return cuts if cuts[-1] - cuts[0] >= _SHORTEST_PART else cuts[:1]
    cut = pause_near((low + high) / 2, high - low)
    must_cut = len(chunk) > _LONGEST_UNCUT and fault.kind is not _Kind.REPEATS
    return [cut] if chunk.is_pause(cut) or must_cut else []


def _is_better(parts: Sequence[Heard], whole: Heard, fault: _Fault) -> bool:
    if fault.kind is _Kind.RUNAWAY:
        return True
    first, second = whole.hypothesis, [part.hypothesis for part in parts]
    old, new = spoken_length(first.text), sum(spoken_length(x.text) for x in second)
    kept = [frame for part in parts for frame in part.chunk.source]
    left_out = (whole.chunk.voiced & ~np.isin(whole.chunk.source, kept)).sum()
    # A model is sure of what it repeats, and may write too many rounds. So neither counts here.
    if not fault.margin and left_out < _SHORTEST_PART / 2:
        return new >= 0.3 * old
    if _confidence(second) < min(_CREDIBLE, _confidence([first])):
        return False
    if fault.kind is _Kind.MISSED:
        # If what seemed to be missed is a noise, the same words now have better times.
        return new - old >= fault.margin or (left_out >= _MISSED and new >= 0.95 * old)
    return abs(new - old) >= fault.margin and new >= 0.6 * old


def _confidence(results: Sequence[Hypothesis]) -> float:
    probabilities = [word.probability for result in results for word in result.words]
    return sum(probabilities) / max(len(probabilities), 1)
