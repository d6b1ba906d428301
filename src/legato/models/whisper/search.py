"""Choosing the next token: the likeliest, a draw, or by beam search.

Arrays are [windows, hypotheses, ...], with 1 for a window's own. A window that has finished waits
for the others, and nothing that it gives changes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import legato as lg
from legato import Array, nn
from legato.models.whisper.logit_filters import DecodeLimits, Text
from legato.models.whisper.vocabulary import Vocabulary


class _Progress(NamedTuple):
    running: Array
    log_probability: Array


@dataclass(frozen=True)
class OneBest:
    vocabulary: Vocabulary
    limits: DecodeLimits
    #: Each window's, or None for the likeliest token.
    temperatures: Array | None

    def begin(self, text: Text) -> _Progress:
        return _Progress(lg.ones(text.tokens.shape[:2], lg.bool), lg.zeros(text.tokens.shape[:2]))

    def attention_mask(self, progress: _Progress, position: Array) -> None:
        return None

    def prepare(self, logits: Array) -> Array:
        return logits

    def choose(
        self, progress: _Progress, text: Text, scores: Array, prompted: Array, place: Array
    ) -> tuple[Text, _Progress]:
        peak = scores.max(-1, keepdims=True)
        log_probability = -lg.log(lg.exp(scores - peak).sum(-1))
        if self.temperatures is None:
            chosen = scores.argmax(-1)
        else:
            chosen = lg.vmap(self._draw)(scores, self.temperatures, place - self.limits.first[:, 0])
            log_probability += lg.take_along_axis(scores - peak, chosen[..., None])[..., 0]
        free = progress.running & (place >= self.limits.first)
        token = lg.where(free, chosen.astype(prompted.dtype), prompted)
        ended = (free & (token == self.vocabulary.end)) | (place + 1 >= self.limits.limit)
        total = progress.log_probability + lg.where(free, log_probability, 0)
        stamped = free & (token >= self.vocabulary.first_timestamp)
        return text.then(token, place, stamped), _Progress(progress.running & ~ended, total)

    @staticmethod
    def _draw(scores: Array, temperature: Array, count: Array) -> Array:
        """The noise depends on the temperature alone, so a window draws alike in any batch."""
        key = lg.random.fold_in(lg.random.key((temperature * 1000).astype(lg.int32)), count)
        return lg.random.categorical(key, (scores - scores.max()) / temperature)

    def finish(self, progress: _Progress, text: Text) -> tuple[Array, Array]:
        return text.tokens[:, 0], progress.log_probability[:, 0]


class _Beams(NamedTuple):
    running: Array
    #: The summed log-probability of each beam.
    totals: Array
    #: For each beam and place, the beam that computed its key and value there. Those never move.
    ancestors: Array
    #: The mean log-probabilities of the best finished hypotheses, best first.
    finished: Array
    best_tokens: Array
    best_total: Array


@dataclass(frozen=True)
class Beams:
    """The search of transformers' `generate`, with its default length penalty and way to stop."""

    vocabulary: Vocabulary
    limits: DecodeLimits
    width: int

    def begin(self, text: Text) -> _Beams:
        shape = text.last_timestamp.shape
        return _Beams(
            running=lg.ones((shape[0], 1), lg.bool),
            # The beams start alike, so only one may be continued.
            totals=lg.broadcast_to(lg.where(lg.arange(self.width) == 0, 0.0, -lg.inf), shape),
            ancestors=lg.zeros(text.tokens.shape, lg.int32),
            finished=lg.full(shape, -lg.inf),
            best_tokens=text.tokens[:, :1],
            best_total=lg.full((shape[0], 1), lg.nan),
        )

    def _with_own(self, ancestors: Array, position: Array) -> Array:
        own = lg.arange(self.width, dtype=lg.int32)[:, None]
        return lg.where(lg.arange(ancestors.shape[-1]) == position, own, ancestors)

    def attention_mask(self, beams: _Beams, position: Array) -> Array:
        """Which of its window's cached keys each beam attends to."""
        windows, _, places = beams.ancestors.shape
        mask = self._with_own(beams.ancestors, position)[..., None] == lg.arange(self.width)
        return mask.reshape(windows, 1, self.width, places * self.width)

    def prepare(self, logits: Array) -> Array:
        return nn.log_softmax(logits)

    def choose(
        self, beams: _Beams, text: Text, scores: Array, prompted: Array, place: Array
    ) -> tuple[Text, _Beams]:
        windows, width, size = scores.shape
        free, count = beams.running & (place >= self.limits.first), place + 1 - self.limits.first
        # Twice as many candidates leave enough to go on with, even if every beam ends.
        candidates = (scores + beams.totals[..., None]).reshape(windows, width * size)
        totals, chosen = lg.top_k(candidates, 2 * width)
        parents, tokens = chosen // size, (chosen % size).astype(prompted.dtype)
        at_limit = place + 1 >= self.limits.limit
        ends = (tokens == self.vocabulary.end) | at_limit

        means = lg.where(free & ends, totals / count, -lg.inf)[:, :width]
        winner = means.argmax(-1, keepdims=True)
        wins = _pick(means, winner) > beams.finished[:, :1]
        before = _pick(text.tokens, _pick(parents, winner))
        here = lg.arange(before.shape[-1]) == place
        best = lg.where(here, _pick(tokens, winner)[..., None], before)
        finished, _ = lg.top_k(lg.concat([beams.finished, means], axis=1), width)

        going, kept = lg.top_k(lg.where(ends, -lg.inf, totals), width)
        parents = lg.where(free, _pick(parents, kept), lg.arange(width))
        token = lg.where(free, _pick(tokens, kept), prompted)
        promising = going[:, :1] / count > finished[:, -1:]
        stamped = free & (token >= self.vocabulary.first_timestamp)
        return Text(*(_pick(x, parents) for x in text)).then(token, place, stamped), _Beams(
            running=beams.running & ~at_limit & (promising | ~free),
            totals=lg.where(free, going, beams.totals),
            ancestors=_pick(self._with_own(beams.ancestors, place - 1), parents),
            finished=finished,
            best_tokens=lg.where(wins[..., None], best, beams.best_tokens),
            best_total=lg.where(wins, _pick(totals, winner), beams.best_total),
        )

    def finish(self, beams: _Beams, text: Text) -> tuple[Array, Array]:
        return beams.best_tokens[:, 0], beams.best_total[:, 0]


def _pick(x: Array, hypotheses: Array) -> Array:
    return x[lg.arange(x.shape[0])[:, None], hypotheses]


Search: TypeAlias = OneBest | Beams
