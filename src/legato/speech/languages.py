"""Which language each chunk is in, and where within one it changes."""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from legato.speech.chunks import Chunk
from legato.speech.decoder import Hypothesis, Languages
from legato.speech.frames import frames_in

# A detected probability counts in full for this many seconds of speech, and at most so many times.
_FULL_SECONDS, _MAX_WEIGHT = 6, 1.5
#: A chunk with more speech is looked into if its neighbours overrule it.
LONG_SECONDS = 10
# The prior of a language that no neighbour has.
_NEW_LANGUAGE = 0.04
# A neighbour counts half for so many seconds of speech between, and so much on another channel.
_HALF_LIFE, _OTHER_CHANNEL = 10, 0.1
_NEVER = 1e-4
# A stretch with this much speech suggests a change if it leaves so little for the chunk's language.
_HINT_SECONDS, _DOUBTED, _DOUBTED_ENGLISH = 2, 0.08, 0.2
# Suggested changes are looked for in pieces of at least this length, each heard alone.
_SHORTEST_PIECE = frames_in(2)
_LONGEST_PIECE = frames_in(6)
# The probability that a piece must give a language for that to be considered, or two in a row.
CLEAR, _CLEAR_TWICE = 0.7, 0.4
# Models heard mostly English, and lean to it when unsure. For English itself they are seldom so.
_ENGLISH_BIAS = 12
# In nats: of a change, and of each piece in a language that neither the chunk nor a neighbour has.
_CHANGE_COST, _STRANGER_COST = 2.5, 0.7
# A change is then placed at one of so many further cuts, a word or more apart. In nats, what each
# of `Chunk.cut_costs` counts against it.
_FINE_CUTS, _WORD, _CUT_COST = 5, frames_in(0.6), 1.5


@dataclass(frozen=True)
class Evidence:
    languages: Languages
    #: Of speech.
    seconds: float
    stream: int = 0

    @classmethod
    def of(cls, chunk: Chunk, hypothesis: Hypothesis, stream: int = 0) -> Evidence:
        assert hypothesis.language is not None
        return cls(hypothesis.languages or {hypothesis.language: 1}, chunk.seconds, stream)

    @classmethod
    def certain(cls, chunk: Chunk, language: str, stream: int) -> Evidence:
        return cls({language: 1}, chunk.seconds, stream)

    @property
    def likeliest(self) -> str:
        return max(self.languages, key=self.languages.__getitem__)

    def log_likelihood(self, language: str, full_seconds: float = _FULL_SECONDS) -> float:
        weight = min(self.seconds / full_seconds, _MAX_WEIGHT)
        return weight * math.log(self.languages.get(language, 0) + _NEVER)

    def support(self, language: str, full_seconds: float) -> float:
        """The log-likelihood, for a choice among languages that are all known to be there."""
        bias = math.log(_ENGLISH_BIAS) * (language == "en")
        weight = min(self.seconds / full_seconds, _MAX_WEIGHT)
        return self.log_likelihood(language, full_seconds) - weight * bias


Probe: TypeAlias = Callable[[Sequence[Chunk]], Awaitable[list[Evidence]]]


def choose(own: Evidence, before: Sequence[Evidence], after: Sequence[Evidence] = ()) -> str:
    """The neighbours give the prior, so the shorter or less sure a chunk is, the more they say."""
    prior, total = defaultdict[str, float](float), _FULL_SECONDS / 2
    for side in (before[::-1], after):
        nearness = 1.0
        for other in side:
            weight = other.seconds * (nearness if other.stream == own.stream else _OTHER_CHANNEL)
            nearness *= 0.5 ** (other.seconds / _HALF_LIFE) if other.stream == own.stream else 1
            total += weight
            for language, probability in other.languages.items():
                prior[language] += weight * probability

    def score(language: str) -> float:
        likelihood = own.log_likelihood(language) * own.languages[own.likeliest]
        return likelihood + math.log(prior[language] / total + _NEW_LANGUAGE)

    return max(sorted({*own.languages, *prior}), key=score)


def is_doubted(chunk: Chunk, track: Sequence[Languages], window: int, language: str) -> bool:
    """Whether some stretch of the chunk does not seem to be in `language`."""
    least = _DOUBTED_ENGLISH if language == "en" else _DOUBTED
    for number, languages in enumerate(track):
        speech = chunk.speech[number * window // len(track) : (number + 1) * window // len(track)]
        if speech.sum() >= frames_in(_HINT_SECONDS) and languages.get(language, 0) < least:
            return True
    return False


async def split(
    chunk: Chunk, main: str, before: str | None, after: str | None, probe: Probe
) -> list[tuple[Chunk, str]]:
    """The chunk in parts of one language each. `before` and `after` are those of its neighbours."""
    inner = _piece_cuts(chunk)
    if not inner:
        return [(chunk, main)]
    found = _label(await probe(chunk.split(inner)), main, before, after)
    # The neighbours are pieces of no length, as a change beside one may lie just inside the chunk.
    labels = [before or found[0], *found, after or found[-1]]
    edges, parts, start = [0, 0, *inner, len(chunk), len(chunk)], [], 0
    for n in range(1, len(labels)):
        if labels[n] != labels[n - 1]:
            first = max(edges[n - 1], start)
            both, near = chunk[first : edges[n + 1]], max(edges[n] - first, 0)
            cut = first + await _change(both, near, labels[n - 1], labels[n], probe)
            parts.append((chunk[start:cut], labels[n - 1]))
            start = cut
    parts = [part for part in [*parts, (chunk[start:], labels[-1])] if len(part[0])]
    return parts if len(parts) > 1 else [(chunk, parts[0][1])]


async def _change(chunk: Chunk, near: int, old: str, new: str, probe: Probe) -> int:
    """The frame at which `old` gives way to `new`. Between just two, even a word can tell."""
    if len(chunk) < 2 * _WORD:
        return near
    # A cut at either end is the one that is there already.
    costs, places = np.pad(chunk.cut_costs[1:], 1), np.arange(len(chunk) + 1)
    is_open, cuts = np.minimum(places, places[::-1]) >= _WORD, [near]
    is_open &= abs(places - near) <= _LONGEST_PIECE * 2 // 3
    for _ in range(_FINE_CUTS):
        is_open &= abs(places - cuts[-1]) >= _WORD
        if is_open.any():
            cuts.append(int(np.argmin(np.where(is_open, costs, np.inf))))
    cuts.sort()
    pieces = chunk.split(cuts)
    found = iter(await probe(list(filter(len, pieces))))
    evidence = (next(found) if len(piece) else None for piece in pieces)
    leads = np.cumsum([x.support(old, 1) - x.support(new, 1) if x else 0 for x in evidence])
    return cuts[int(np.argmax(leads[:-1] - _CUT_COST * costs[cuts]))]


def _piece_cuts(chunk: Chunk) -> list[int]:
    """Cuts at the clearest pauses, and wherever else a piece would be too long."""

    def within(start: int, end: int) -> list[int]:
        costs = chunk.cut_costs[start + _SHORTEST_PIECE : max(end - _SHORTEST_PIECE, 0)]
        if not len(costs):
            return []
        cut = start + _SHORTEST_PIECE + int(np.argmin(costs))
        if not chunk.is_pause(cut) and end - start <= _LONGEST_PIECE:
            return []
        return [*within(start, cut), cut, *within(cut, end)]

    return within(0, len(chunk))


def _label(
    pieces: Sequence[Evidence], main: str, before: str | None, after: str | None
) -> list[str]:
    """Each piece's language, by the Viterbi path between those of the chunks on both sides."""
    clear = Counter(x.likeliest for x in pieces if x.languages[x.likeliest] >= CLEAR)
    known = {main, before or main, after or main, *(x for x in clear if clear[x] > 2)}
    twice = (
        a.likeliest
        for a, b in itertools.pairwise(pieces)
        if a.likeliest == b.likeliest
        and a.languages[a.likeliest] + b.languages[b.likeliest] >= 2 * _CLEAR_TWICE
    )
    states = sorted({*known, *clear, *twice})

    def change(old: str | None, new: str | None) -> float:
        return _CHANGE_COST * (old != new) if old and new else 0

    paths = {x: (change(before, x), list[str]()) for x in states}
    for piece in pieces:
        following = {}
        for state in states:
            cost, path = min((c + change(old, state), p) for old, (c, p) in paths.items())
            cost += _STRANGER_COST * (state not in known)
            following[state] = cost - piece.support(state, _FULL_SECONDS / 2), [*path, state]
        paths = following
    return min((cost + change(last, after), path) for last, (cost, path) in paths.items())[1]
