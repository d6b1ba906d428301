"""Which words of a window are new, and which of those are final."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

from legato.speech.scripts import letters
from legato.speech.transcript import Word

# The seconds by which a word may move from one window to the next.
_MAX_SHIFT = 0.5


class Settling:
    """A word is final once `delay` seconds that follow it have been heard."""

    def __init__(self, delay: float) -> None:
        self._delay = delay
        self._last: Word | None = None
        self._before_last = ""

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
        for word in final[-2:]:
            self._before_last, self._last = letters(self._last.text) if self._last else "", word
        return final, new[len(final) :]

    def _count_known(self, words: Sequence[Word]) -> int:
        """Up to the last final word, by its text if that is found nearby, or else by its time."""
        if (last := self._last) is None:
            return 0
        by_time = sum(x.start + x.end <= 2 * last.end for x in words)
        same = (n for n, x in enumerate(words) if letters(x.text) == letters(last.text))
        nearest = min(same, key=lambda n: abs(words[n].end - last.end), default=None)
        if nearest is None or abs(words[nearest].end - last.end) >= _MAX_SHIFT:
            return by_time
        if nearest < by_time or not by_time:
            return nearest + 1
        # It is late if it follows the word that it followed. Otherwise it was spelt in another way,
        # and this is the same word said again.
        is_late = letters(words[nearest - 1].text) == self._before_last
        is_replaced = words[by_time - 1].start + words[by_time - 1].end >= 2 * last.start
        return by_time if is_replaced and not is_late else nearest + 1
