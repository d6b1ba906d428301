"""Laying a segment out as cues: short, broken at clauses, and timed by their words."""

from __future__ import annotations

import itertools
import numbers
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

import legato as lg
from legato.speech.scripts import ends_clause, ends_sentence, is_shortened, is_unspaced

if TYPE_CHECKING:
    from legato.speech.transcript import Segment

# A channel's label and a wide character must fit.
_MIN_WIDTH = 12
_CONTROLS = re.compile(r"[\x00-\x1f\x7f]")
# Thai and Lao vowels that are written before their consonant, and the signs that stack two.
_NEVER_LAST = "เแโใไເແໂໃໄ\u1039\u17d2\u200d"
# Thai and Lao vowels that are written after it, small kana, and marks of length and repetition.
_NEVER_FIRST = "ะาำๆະາຳໆぁぃぅぇぉっゃゅょァィゥェォッャュョー々\u200d"

# The costs of a layout. A break costs more the less the speech has one.
_AT_SENTENCE, _AT_CLAUSE, _AT_SPACE, _AT_TOKEN, _IN_WORD = 0, 1, 5, 6, 9
_PER_SECOND_OF_PAUSE = -10
_PER_CUE = 3
# For a part that fills its room, falling as the square. It evens out lengths.
_FULL = 8


@dataclass(frozen=True)
class Layout:
    max_line_width: int
    max_lines: int
    max_seconds: float

    def __post_init__(self) -> None:
        for name, least in (("max_line_width", _MIN_WIDTH), ("max_lines", 1)):
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or int(value) < least:
                problem = f"must be an integer of at least {least}, not {value!r}"
                raise lg.ArgumentError(f"{name} {problem}")
        if not (isinstance(self.max_seconds, numbers.Real) and float(self.max_seconds) >= 0.1):
            raise lg.ArgumentError(f"max_seconds must be at least 0.1, not {self.max_seconds!r}")


@dataclass(frozen=True)
class Cue:
    start: float
    end: float
    lines: list[str]


@dataclass(frozen=True)
class _Unit:
    """Text that is not broken, with the space before it, and the cost of a break before it."""

    text: str
    start: float
    end: float
    cost: float


def cues(segment: Segment, layout: Layout, label: str = "") -> list[Cue]:
    """Each starts with `label`, which counts towards its first line."""
    room = layout.max_line_width
    units = list(_units(segment, room - len(label)))
    edges = list(itertools.accumulate((display_width(unit.text) for unit in units), initial=0))

    def width(start: int, end: int, first: int) -> int:
        labelled = len(label) if start == first else 0
        return edges[end] - edges[start] - units[start].text.startswith(" ") + labelled

    def count_lines(first: int, end: int) -> int:
        count, start = 1, first
        for after in range(first + 2, end + 1):
            if width(start, after, first) > room:
                count, start = count + 1, after - 1
        return count

    def cue_cost(first: int, end: int) -> float | None:
        share = (units[end - 1].end - units[first].start) / layout.max_seconds
        if (share > 1 and end > first + 1) or count_lines(first, end) > layout.max_lines:
            return None
        share = min(max(share, width(first, end, first) / (room * layout.max_lines)), 1)
        return _PER_CUE + _FULL * share**2 + units[first].cost

    def cue(first: int, end: int) -> Cue:
        def line_cost(start: int, after: int) -> float | None:
            share = width(start, after, first) / room
            # No break is so good that it is worth a further line.
            cost = 1e6 + 2 * _FULL * share**2 + units[start].cost
            return cost if share <= 1 or after == start + 1 else None

        parts = _cheapest_partition(first, end, line_cost)
        lines = ["".join(unit.text for unit in units[a:b]).lstrip() for a, b in parts]
        start = units[first].start
        stop = min(units[end - 1].end, start + layout.max_seconds)
        return Cue(start, stop, [label + lines[0], *lines[1:]])

    if units and cue_cost(0, len(units)) is not None:
        return [cue(0, len(units))]
    return list(itertools.starmap(cue, _cheapest_partition(0, len(units), cue_cost)))


def _cheapest_partition(
    first: int, end: int, cost: Callable[[int, int], float | None]
) -> list[tuple[int, int]]:
    """`cost` is None for a part that is too long, and then for any longer one."""
    best = {end: (0.0, end)}
    for start in reversed(range(first, end)):
        options = []
        for after in range(start + 1, end + 1):
            if (own := cost(start, after)) is None:
                break
            options.append((own + best[after][0], after))
        best[start] = min(options)
    parts = []
    while first < end:
        parts.append((first, first := best[first][1]))
    return parts


def display_width(text: str) -> int:
    """A Chinese, Japanese or Korean character takes the room of two."""
    return sum(1 + (unicodedata.east_asian_width(x) in "WF") for x in text)


def _units(segment: Segment, room: int) -> Iterator[_Unit]:
    text = _CONTROLS.sub(" ", segment.text)
    starts, ends, word_starts = _times(segment, text)
    last = None
    for word in re.finditer(r"\S+", text):
        inside = (
            n for n in range(word.start() + 1, word.end()) if _may_break(text[n - 1], text[n])
        )
        places = _at_most(text, [word.start(), *inside, word.end()], room)
        for first, after in itertools.pairwise(places):
            is_spaced = first == word.start()
            unit = _Unit(" " * is_spaced + text[first:after], starts[first], ends[after - 1], 0)
            if last:
                plain = _AT_SPACE if is_spaced else _AT_TOKEN if first in word_starts else _IN_WORD
                pause = _PER_SECOND_OF_PAUSE * (unit.start - last.end)
                unit = replace(unit, cost=max(_cost_after(last.text, unit.text, plain) + pause, 0))
            yield (last := unit)


def _times(segment: Segment, text: str) -> tuple[list[float], list[float], set[int]]:
    """When each character starts and ends, and those that start a word.

    Without words that fit the segment, its characters share its time evenly.
    """
    spans = [(word.text, word.start, word.end) for word in segment._timed_words()]
    fits = spans and "".join(span[0] for span in spans) == segment.text
    # The caller may have changed the segment's text or times.
    if not (fits and (spans[0][1], spans[-1][2]) == (segment.start, segment.end)):
        spans = [(text, segment.start, segment.end)]
    starts: list[float] = []
    ends: list[float] = []
    word_starts = set()
    for word, start, end in spans:
        word_starts.add(len(starts))
        shown = np.cumsum([0, *(not x.isspace() for x in text[len(starts) :][: len(word)])])
        times = np.clip(start + (end - start) * shown / max(shown[-1], 1), 0, segment.end).tolist()
        starts += times[:-1]
        ends += times[1:]
    return starts, ends, word_starts


def _may_break(before: str, after: str) -> bool:
    """Whether a line may end between two characters that have no space between them."""
    if not (is_unspaced(before) or is_unspaced(after)):
        return False
    opens = unicodedata.category(before) in ("Ps", "Pi") or before in _NEVER_LAST
    starts = after.isalnum() or unicodedata.category(after) in ("Ps", "Pi")
    return starts and not opens and after not in _NEVER_FIRST


def _at_most(text: str, places: Sequence[int], room: int) -> Iterator[int]:
    """`places`, and more wherever the text between two is wider than a line."""
    for start, end in itertools.pairwise(places):
        yield start
        used = 0
        for n in range(start, end):
            if (used := used + display_width(text[n])) > room:
                yield n
                used = display_width(text[n])
    yield places[-1]


def _cost_after(before: str, after: str, plain: float) -> float:
    # French sets a space before some punctuation.
    if not any(map(str.isalnum, after)) or is_shortened(before):
        return _IN_WORD
    if ends_sentence(before, after):
        return _AT_SENTENCE
    return _AT_CLAUSE if ends_clause(before, after) else plain
