"""From the frames of a chunk back to seconds of the recording, and from phrases to segments."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from legato.speech.chunks import MIXED, Chunk
from legato.speech.decoder import Hypothesis, Span
from legato.speech.frames import FRAME_RATE, frames_in
from legato.speech.scripts import ends_sentence, longest_word, spoken_length
from legato.speech.transcript import Segment, Word

# The pause around a phrase may not be known, so its first and last words are cut to this.
_LONGEST_EDGE_WORD = frames_in(1.4)
# The frames that are enough for a word: so many, and one for each of its `spoken_length`.
_SHORT_WORD = frames_in(0.12)


@dataclass(frozen=True, slots=True)
class TimedWords:
    """A call gives them."""

    words: Sequence[Span]
    #: The recording's frame for each of the chunk's.
    source: Any
    duration: float

    def __call__(self) -> list[Word]:
        times = (_seconds(word, self.source, self.duration) for word in self.words)
        return [
            Word(start=start, end=end, text=word.text, probability=word.probability)
            for word, (start, end) in zip(self.words, times, strict=True)
        ]


def _seconds(span: Span, source: Any, duration: float) -> tuple[float, float]:
    start = source.item(min(span.start, len(source) - 1))
    end = source.item(span.end - 1) + 1 if span.end > span.start else start
    return min(start / FRAME_RATE, duration), min(end / FRAME_RATE, duration)


class Timer:
    """Times what was heard in one chunk of a recording of `duration` seconds.

    It `fits` words to the speech if they were aligned afterwards, and not found at their frames.
    """

    def __init__(self, chunk: Chunk, duration: float, fits: bool) -> None:
        self._chunk, self._duration, self._fits = chunk, duration, fits

    def segments(self, found: Hypothesis, by_sentence: bool, with_words: bool) -> Iterator[Segment]:
        """None spans a gap that was taken out of the chunk."""
        chunk = self._chunk
        for phrase in found.phrases:
            # A frame-synchronous model's phrases are sentences already.
            may_split = self._fits or chunk.splices
            parts = list(self._parts(self.placed(phrase.words), by_sentence)) if may_split else []
            for part in parts or [phrase]:
                words = TimedWords(part.words, chunk.source, self._duration)
                start, end = _seconds(part, chunk.source, self._duration)
                label = int(chunk.labels[min(part.start, len(chunk) - 1)])
                segment = Segment(
                    start=start,
                    end=end,
                    text=part.text,
                    tokens=part.tokens,
                    avg_logprob=found.avg_logprob,
                    no_speech_prob=found.no_speech_prob,
                    temperature=found.temperature,
                    words=words() if with_words else None,
                    channel=None if label == MIXED else label,
                    language=found.language,
                )
                segment._keep_aligned(words)
                yield segment

    def placed(self, words: Sequence[Span]) -> Sequence[Span]:
        """With the frames that they are said in."""
        if self._fits:
            return self._fitted(words)
        for splice in self._chunk.splices:
            words = [x._replace(end=splice) if x.start < splice < x.end else x for x in words]
        return words

    def _parts(self, words: Sequence[Span], by_sentence: bool) -> Iterator[Span]:
        first, splices = 0, self._chunk.splices
        for n, (a, b) in enumerate(itertools.pairwise(words), 1):
            is_spliced = splices and bisect.bisect(splices, a.start) != bisect.bisect(
                splices, b.start
            )
            if is_spliced or (by_sentence and ends_sentence(a.text, b.text)):
                yield Span.of(words[first:n])
                first = n
        if words:
            yield Span.of(words[first:])

    def _fitted(self, words: Sequence[Span]) -> list[Span]:
        """Alignment gives the pauses to the words beside them. This takes them out again."""
        fitted: list[Span] = []
        for n, word in enumerate(words):
            # Where the rest of the phrase lies, for a word at its edge.
            inwards = (n == 0) - (n == len(words) - 1)
            start, end = self._within_speech(word, inwards)
            if inwards > 0:
                start = max(start, end - min(_LONGEST_EDGE_WORD, longest_word(word.text)))
            elif inwards < 0:
                end = min(end, start + _LONGEST_EDGE_WORD)
            start = max(start, fitted[-1].end if fitted else 0)
            fitted.append(word._replace(start=start, end=max(end, start)))
        return fitted

    def _within_speech(self, word: Span, inwards: int) -> tuple[int, int]:
        """The part of the word in the stretch that has most of it, or the edge of the nearest."""
        stretches, count = self._chunk.stretches, len(self._chunk)
        low, high = (bisect.bisect(stretches, (x, count)) for x in (word.start, word.end))
        near = stretches[max(low - 1, 0) : high + 1]
        if not near:
            return word.start, word.end

        def fit(stretch: tuple[int, int]) -> tuple[float, float]:
            """Music or a noise before a phrase falls to its first word, and can outlast it."""
            start, end = max(stretch[0], word.start), min(stretch[1], word.end)
            clear = (self._chunk.probability[start:end] ** 4).sum() if start < end else end - start
            return min(clear, _SHORT_WORD + spoken_length(word.text)), inwards * start or clear

        first, after = near[0]
        if not first <= word.start < word.end <= after:
            first, after = max(near, key=fit)
        start = min(max(word.start, first), after - 1)
        return start, max(min(word.end, after), start)
