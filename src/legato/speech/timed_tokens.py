"""From tokens that have their own times to phrases and words."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from legato.speech.decoder import Span
from legato.speech.frames import frames_in
from legato.speech.scripts import ends_sentence, is_unspaced, opens_word, split_words

# Without punctuation, a pause of this length ends a phrase.
_PAUSE = frames_in(0.6)
# More tokens than the longest abbreviation has.
_LOOK_BACK = 12


class TimedTokens(NamedTuple):
    tokens: list[int]
    #: Each one's share of the text.
    texts: Sequence[str]
    #: In frames of the chunk.
    starts: Sequence[int]
    ends: Sequence[int]
    probabilities: Sequence[float]

    def sentence_starts(self) -> Iterator[int]:
        texts = self.texts
        for n in [n for n, text in enumerate(texts[:-1], 1) if not text[-1:].isalnum()]:
            word = "".join(texts[max(n - _LOOK_BACK, 0) : n]).rpartition(" ")[2]
            if opens_word(word, texts[n]) and ends_sentence(word, "".join(texts[n : n + 2])):
                yield n

    def pauses(self) -> Iterator[int]:
        """The tokens that start a word after one."""
        spoken = [n for n, text in enumerate(self.texts) if text.strip()]
        for a, b in itertools.pairwise(spoken):
            is_long = self.starts[b] - self.ends[a] >= _PAUSE
            if is_long and opens_word(self.texts[a], "".join(self.texts[a + 1 : b + 1])):
                yield a + 1

    def phrases(self, cuts: Iterable[int]) -> list[Span]:
        """Cut before the tokens `cuts`, wherever there are letters on both sides."""
        spoken, bounds = self._spoken(0, len(self.tokens)), [0]
        if spoken is None:
            return []
        for cut in cuts:
            bounds += [cut] if cut <= spoken[1] and self._spoken(bounds[-1], cut) else []
        edges = itertools.pairwise([*bounds, len(self.tokens)])
        return [TimedTokens(*(x[a:b] for x in self))._phrase() for a, b in edges]  # type: ignore[arg-type]

    def words(self) -> list[Span]:
        words: list[Span] = []
        for text, first, after in split_words(self.texts):
            if not (spoken := self._spoken(first, after)):
                last = words.pop()
                tokens = last.tokens + self.tokens[first:after]
                words.append(last._replace(text=_tidy(last.text + text), tokens=tokens))
                continue
            head, tail = spoken
            probability = sum(self.probabilities[head : tail + 1]) / (tail + 1 - head)
            text = _tidy(text if words else _spaced(text))
            words.append(
                Span(
                    text, self.tokens[first:after], self.starts[head], self.ends[tail], probability
                )
            )
        return words

    def _phrase(self) -> Span:
        head, tail = self._spoken(0, len(self.tokens)) or (0, -1)
        text = _tidy(_spaced("".join(self.texts)))
        return Span(text, self.tokens, self.starts[head], self.ends[tail], words=_Words(self))

    def _spoken(self, first: int, after: int) -> tuple[int, int] | None:
        """The first and last with a letter. Spaces and punctuation come at any time in a pause."""
        texts = self.texts
        while first < after and not any(map(str.isalnum, texts[first])):
            first += 1
        while first + 1 < after and not any(map(str.isalnum, texts[after - 1])):
            after -= 1
        return (first, after - 1) if first < after else None


def _spaced(text: str) -> str:
    return text if is_unspaced(text[:1]) else " " + text


def _tidy(text: str) -> str:
    """With single spaces, and none at its end."""
    return " " * text[:1].isspace() + " ".join(text.split())


@dataclass(frozen=True)
class _Words(Sequence[Span]):
    """Made when first read. An object for each word would take the host longer than a GPU takes."""

    found: TimedTokens

    @functools.cached_property
    def _all(self) -> list[Span]:
        return self.found.words()

    def __len__(self) -> int:
        return len(self._all)

    def __getitem__(self, index: Any) -> Any:
        return self._all[index]

    def __iter__(self) -> Iterator[Span]:
        return iter(self._all)
