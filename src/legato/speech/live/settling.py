"""Which words of a window are new, and which of those are final."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from legato.speech.scripts import letters
from legato.speech.transcript import Word

_SAME_WORD = 0.5


class Settling:
    """A word is final once `delay` seconds that follow it have been heard."""

    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._last: Word | None = None

    @property
    def end(self) -> float:
        """That of the final text."""
        return self._last.end if self._last else 0.0

    def split(self, words: Sequence[Word], now: float) -> tuple[list[Word], list[Word]]:
        """The words that have become final, and the partial ones after them."""
        new = list(words[self._count_known(words) :])
        for n, word in enumerate(itertools.takewhile(lambda x: x.start < self.end, new)):
            new[n] = replace(word, start=self.end, end=max(word.end, self.end))
        final = list(itertools.takewhile(lambda x: x.end <= now - self._delay, new))
        self._last = final[-1] if final else self._last
        return final, new[len(final) :]

    def _count_known(self, words: Sequence[Word]) -> int:
        if (last := self._last) is None:
            return 0
        same = [
            (abs(x.end - last.end), n)
            for n, x in enumerate(words)
            if letters(x.text) == letters(last.text)
        ]
        if same and min(same)[0] < _SAME_WORD:
            return min(same)[1] + 1
        return sum(x.start + x.end <= 2 * last.end for x in words)
