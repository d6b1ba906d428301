"""Choosing the next token on the device, with settings for each row."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import legato as lg
from legato import Array, nn

#: The most alternatives whose log-probabilities can be asked for.
MAX_LOGPROBS = 20
# Up to this top-k, candidates are selected, which is several times quicker than a sort of all.
_FEW_CANDIDATES = 128
# Dividing by less could overflow, and would choose the same tokens.
_MIN_TEMPERATURE = 1e-20


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """One sequence's. They apply in transformers' order: penalty, temperature, k, p and min-p."""

    #: 0 takes the likeliest token.
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0
    #: How many tokens must be generated before an end token is allowed.
    min_tokens: int = 0
    #: How many alternatives to report beside each token's log-probability. None reports nothing.
    logprobs: int | None = None
    stop_tokens: frozenset[int] = frozenset()

    def candidates(self, vocab_size: int) -> int:
        """How many of the likeliest tokens are ranked and drawn from. With 0, all are, unranked."""
        count = min(self.top_k or vocab_size, vocab_size)
        return count if self.temperature and (count < vocab_size or self.top_p != 1) else 0


class Sampler(NamedTuple):
    """The `SamplingParams` of a batch, as [rows] each."""

    temperature: Array
    top_p: Array
    min_p: Array
    candidates: Array
    seed: Array

    def sample(self, logits: Array, count: Array) -> Array:
        """A token for each row of `logits`, which has generated `count` so far."""
        temperature = lg.maximum(self.temperature, _MIN_TEMPERATURE)[:, None]
        keys = lg.vmap(step_key)(self.seed, count)

        def unranked() -> Array:
            scores = logits / temperature
            return draw(keys, self._above_min_p(scores, scores.max(-1, keepdims=True)))

        def ranked(most: int) -> Array:
            best, ids = lg.top_k(logits, most)
            is_candidate = lg.arange(most) < self.candidates[:, None]
            scores = lg.where(is_candidate, best / temperature, -lg.inf)
            shares = nn.softmax(scores)
            likelier = lg.cumulative_sum(shares, axis=-1, include_initial=True)[:, :-1]
            scores = lg.where(likelier <= self.top_p[:, None], scores, -lg.inf)
            places = draw(keys, self._above_min_p(scores, scores[:, :1]))
            drawn = lg.take_along_axis(ids, places[:, None], axis=1)[:, 0]
            return lg.where(self.temperature == 0, ids[:, 0], drawn)

        def any_ranked() -> Array:
            size = int(logits.shape[1])
            few = min(_FEW_CANDIDATES, size)
            return lg.cond(self.candidates.max() <= few, lambda: ranked(few), lambda: ranked(size))

        def mixed() -> Array:
            return lg.where(self.temperature == 0, logits.argmax(-1), unranked())

        is_ranked = self.candidates > 0
        nothing = lg.zeros(is_ranked.shape, lg.int64)
        of_ranked = lg.cond(is_ranked.any(), any_ranked, lambda: nothing)
        return lg.where(is_ranked, of_ranked, mixed())

    def _above_min_p(self, scores: Array, peak: Array) -> Array:
        return lg.where(scores - peak < lg.log(self.min_p)[:, None], -lg.inf, scores)


def step_key(seed: Array, count: Array) -> Array:
    """A row's noise depends on these alone, so it draws the same in any batch."""
    return lg.random.fold_in(lg.random.key(seed), count)


def draw(keys: Array, scores: Array) -> Array:
    """For each key, positions along the last axis with the probabilities `softmax(scores)`."""
    drawn: Array = lg.vmap(lg.random.categorical)(keys, scores)
    return drawn


def penalize_repetition(scores: Array, seen: Array, penalty: Any) -> Array:
    """transformers' repetition penalty, for the tokens where `seen` is true."""
    return lg.where(seen, lg.where(scores < 0, scores * penalty, scores / penalty), scores)


@dataclass(frozen=True, kw_only=True)
class Suppression:
    """The tokens that a checkpoint bans."""

    always: tuple[int, ...] = ()
    at_start: tuple[int, ...] = ()
    #: Until a row has its `min_tokens`.
    early: tuple[int, ...] = ()

    def apply(self, logits: Array, count: Array, min_tokens: Array) -> Array:
        cases = (self.always, count >= 0), (self.at_start, count == 0)
        for tokens, applies in (*cases, (self.early, count < min_tokens)):
            if tokens:
                is_banned = lg.asarray(np.isin(np.arange(logits.shape[1]), tokens))
                logits = lg.where(applies[:, None] & is_banned, -lg.inf, logits)
        return logits


class Logprobs(NamedTuple):
    #: [..., 1 + alternatives]: a token, and then the likeliest ones in order.
    tokens: Any
    values: Any

    @classmethod
    def of(cls, logits: Array, chosen: Array) -> Logprobs:
        _, likeliest = lg.top_k(logits, min(MAX_LOGPROBS, int(logits.shape[1])))
        tokens = lg.concat([chosen[:, None], likeliest.astype(chosen.dtype)], axis=1)
        return cls(tokens, lg.take_along_axis(nn.log_softmax(logits), tokens, axis=1))


def unpack_bits(bitmask: Array, size: int) -> Array:
    """[rows, size] bools from [rows, words] of uint32, lowest bit first."""
    bits = (bitmask[..., None] >> lg.arange(32, dtype=lg.uint32)) & 1
    return bits.reshape(bitmask.shape[0], bitmask.shape[1] * 32)[:, :size] != 0
