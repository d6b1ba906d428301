"""Finding text that repeats itself, which a model writes both for a drill and when it is lost."""

from __future__ import annotations

import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from legato.speech.decoder import Span
from legato.speech.scripts import letters, spoken_length

# Whisper's own test for a loop is that zlib shrinks the text by more than this.
_MAX_COMPRESSION = 2.4
_THRICE_IN_A_ROW = re.compile(r"(.{8,}?)\1\1", re.DOTALL)


@dataclass(frozen=True)
class Repeat:
    """The words from `start` to `end`, of which each is the same as that `period` before."""

    start: int
    end: int
    period: int
    #: The `spoken_length` of one period.
    length: int

    @property
    def count(self) -> int:
        return (self.end - self.start) // self.period

    @property
    def surplus(self) -> int:
        return (self.count - 1) * self.length


def longest_repeat(words: Sequence[Span]) -> Repeat | None:
    places, streaks = defaultdict[str, list[int]](list), dict[int, int]()
    best = 0, 0, 0
    for n, word in enumerate(words):
        earlier = places[letters(word.text)]
        streaks = {n - m: streaks.get(n - m, 0) + 1 for m in earlier}
        earlier.append(n)
        best = max(
            [best, *((size, -period, n) for period, size in streaks.items() if size >= period)]
        )
    size, period, end = best[0], -best[1], best[2] + 1
    if not size:
        return None
    length = spoken_length("".join(word.text for word in words[end - period : end]))
    return Repeat(end - size - period, end, period, length)


def compresses(text: str) -> bool:
    content = text.encode()
    return len(content) > _MAX_COMPRESSION * len(zlib.compress(content))


def is_loop(text: str, is_cut: bool) -> bool:
    """Like sentences compress well too, so it must also repeat outright or never come to an end."""
    return compresses(text) and (is_cut or bool(_THRICE_IN_A_ROW.search(text)))
