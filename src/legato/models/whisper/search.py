"""Choosing the next token: the likeliest, a draw, or by beam search.

Arrays are [windows, hypotheses, ...], with 1 for a window's own. Nothing that a window gives
changes once it has finished.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import legato as lg
from legato import Array, nn
from legato.generation.beam_search import BeamSearch, pick
from legato.generation.sampling import draw, step_key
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
            # The seed is the temperature, so a window draws alike in any batch and any run.
            seeds = (self.temperatures * 1000).astype(lg.int32)
            keys = lg.vmap(step_key)(seeds, (place - self.limits.first)[:, 0])
            chosen = draw(keys, (scores - peak) / self.temperatures[:, None, None])
            log_probability += lg.take_along_axis(scores - peak, chosen[..., None])[..., 0]
        free = progress.running & (place >= self.limits.first)
        token = lg.where(free, chosen.astype(prompted.dtype), prompted)
        ended = (free & (token == self.vocabulary.end)) | (place + 1 >= self.limits.limit)
        total = progress.log_probability + lg.where(free, log_probability, 0)
        stamped = free & (token >= self.vocabulary.first_timestamp)
        return text.then(token, place, stamped), _Progress(progress.running & ~ended, total)

    def finish(self, progress: _Progress, text: Text) -> tuple[Array, Array]:
        return text.tokens[:, 0], progress.log_probability[:, 0]


@dataclass(frozen=True)
class Beams:
    vocabulary: Vocabulary
    limits: DecodeLimits

    def begin(self, text: Text) -> BeamSearch:
        return BeamSearch.begin(text.tokens)

    def attention_mask(self, beams: BeamSearch, position: Array) -> Array:
        return beams.attention_mask(position)

    def prepare(self, logits: Array) -> Array:
        return nn.log_softmax(logits)

    def choose(
        self, beams: BeamSearch, text: Text, scores: Array, prompted: Array, place: Array
    ) -> tuple[Text, BeamSearch]:
        first, limit, end = self.limits.first, self.limits.limit, self.vocabulary.end
        parents, chosen, after = beams.advance(text.tokens, scores, place, first, limit, end)
        free = beams.running & (place >= first)
        token = lg.where(free, chosen, prompted)
        stamped = free & (token >= self.vocabulary.first_timestamp)
        return Text(*(pick(x, parents) for x in text)).then(token, place, stamped), after

    def finish(self, beams: BeamSearch, text: Text) -> tuple[Array, Array]:
        return beams.best_tokens[:, 0], beams.best_total[:, 0]


Search: TypeAlias = OneBest | Beams
