"""Beam search as in transformers' `generate`, with its default length penalty and way to stop.

Arrays are [rows, beams, ...], with 1 for a row's own. A row's beams share its KV cache: position p
of beam b is at `p * beams + b`, and never moves. Each beam attends to its ancestors' keys alone.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import legato as lg
from legato import Array


class BeamSearch(NamedTuple):
    running: Array
    #: The summed log-probability of each beam.
    totals: Array
    #: For each beam and position, the beam that computed its key and value there.
    ancestors: Array
    #: The mean log-probabilities of the best finished hypotheses, best first.
    finished: Array
    best_tokens: Array
    best_total: Array

    @classmethod
    def begin(cls, tokens: Array) -> BeamSearch:
        """For `tokens` [rows, beams, positions], which are alike in every beam."""
        rows, width, _ = tokens.shape
        return cls(
            running=lg.ones((rows, 1), lg.bool),
            # Only one of the equal beams may be continued.
            totals=lg.broadcast_to(lg.where(lg.arange(width) == 0, 0.0, -lg.inf), (rows, width)),
            ancestors=lg.zeros(tokens.shape, lg.int32),
            finished=lg.full((rows, width), -lg.inf),
            best_tokens=tokens[:, :1],
            best_total=lg.full((rows, 1), lg.nan),
        )

    def attention_mask(self, position: Array) -> Array:
        """[rows, 1, beams, cached keys], for the step that reads the tokens at `position`."""
        rows, width, positions = self.ancestors.shape
        mask = self._with_own(position)[..., None] == lg.arange(width)
        return mask.reshape(rows, 1, width, positions * width)

    def advance(
        self,
        history: Array,
        log_probabilities: Array,
        place: Array,
        first: Any,
        limit: Any,
        end: int,
    ) -> tuple[Array, Array, BeamSearch]:
        """For each new beam its parent and its token at `place`, and the search after them.

        `history` has the tokens so far. A row searches from `first` until `limit` or the token
        `end`. Before and after, each beam is its own parent, and the tokens mean nothing.
        """
        rows, width, size = log_probabilities.shape
        free, count = self.running & (place >= first), place + 1 - first
        # Twice as many candidates leave enough to go on with, even if every beam ends.
        candidates = (log_probabilities + self.totals[..., None]).reshape(rows, width * size)
        totals, chosen = lg.top_k(candidates, 2 * width)
        parents, tokens = chosen // size, (chosen % size).astype(history.dtype)
        at_limit = place + 1 >= limit
        ends = (tokens == end) | at_limit

        means = lg.where(free & ends, totals / count, -lg.inf)[:, :width]
        winner = means.argmax(-1, keepdims=True)
        wins = pick(means, winner) > self.finished[:, :1]
        before = pick(history, pick(parents, winner))
        here = lg.arange(before.shape[-1]) == place[..., None]
        best = lg.where(here, pick(tokens, winner)[..., None], before)
        finished, _ = lg.top_k(lg.concat([self.finished, means], axis=1), width)

        going, kept = lg.top_k(lg.where(ends, -lg.inf, totals), width)
        parents = lg.where(free, pick(parents, kept), lg.arange(width))
        promising = going[:, :1] / count > finished[:, -1:]
        after = BeamSearch(
            running=self.running & ~at_limit & (promising | ~free),
            totals=lg.where(free, going, self.totals),
            ancestors=pick(self._with_own(place - 1), parents),
            finished=finished,
            best_tokens=lg.where(wins[..., None], best, self.best_tokens),
            best_total=lg.where(wins, pick(totals, winner), self.best_total),
        )
        return parents, pick(tokens, kept), after

    def _with_own(self, position: Array) -> Array:
        _, width, positions = self.ancestors.shape
        own = lg.arange(width, dtype=lg.int32)[:, None]
        return lg.where(lg.arange(positions) == position[..., None], own, self.ancestors)


def pick(x: Array, beams: Array) -> Array:
    """Those `beams` of each row."""
    return x[lg.arange(x.shape[0])[:, None], beams]
