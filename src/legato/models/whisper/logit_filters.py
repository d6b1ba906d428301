"""Which tokens may come next. Each window of a batch has one or more hypotheses."""

from typing import Any, NamedTuple

import legato as lg
from legato import Array
from legato.generation.sampling import penalize_repetition
from legato.models.whisper.vocabulary import FIRST, LANGUAGE, LATER, Vocabulary


class DecodeLimits(NamedTuple):
    """Places among a window's tokens."""

    #: The start token.
    start: Any
    #: The first to generate.
    first: Any
    #: The first at which the text may end.
    earliest_end: Any
    #: The one to stop before.
    limit: Any


class Text(NamedTuple):
    #: [windows, hypotheses, places]: the prompt, what was generated, and then end tokens.
    tokens: Array
    #: [windows, hypotheses]
    last_timestamp: Array

    def at(self, place: Array) -> Array:
        """A place is a scalar, or [windows, 1]."""
        if place.ndim:
            places = lg.broadcast_to(place[..., None], (*self.tokens.shape[:2], 1))
            return lg.take_along_axis(self.tokens, places)[..., 0]
        return lg.dynamic_slice(self.tokens, (0, 0, place), (*self.tokens.shape[:2], 1))[..., 0]

    def seen(self, place: Array, size: int) -> Array:
        """[windows, hypotheses, size]: which tokens stand before `place`."""
        windows, hypotheses, places = self.tokens.shape
        earlier = lg.where(lg.arange(places) < place[..., None], self.tokens, self.tokens[..., :1])
        where = lg.arange(windows)[:, None, None], lg.arange(hypotheses)[:, None], earlier
        return lg.zeros((windows, hypotheses, size), lg.bool).at[where].set(True)

    def then(self, token: Array, place: Array, is_timestamp: Array) -> "Text":
        here = lg.arange(self.tokens.shape[2]) == place[..., None]
        tokens = lg.where(here, token[..., None], self.tokens)
        return Text(tokens, lg.where(is_timestamp, token, self.last_timestamp))


def restrict(
    vocabulary: Vocabulary,
    scores: Array,
    text: Text,
    place: Array,
    limits: DecodeLimits,
    timestamps: bool,
) -> Array:
    """`scores` [windows, hypotheses, vocabulary], with -inf for what cannot stand at `place`.

    Within a prompt only languages are left, in case it is the place to detect one.
    """
    size, count = scores.shape[-1], place - limits.first
    if vocabulary.repetition_penalty != 1:
        scores = penalize_repetition(scores, text.seen(place, size), vocabulary.repetition_penalty)
    ids, banned = lg.arange(size, dtype=lg.int32), lg.asarray(vocabulary.banned(size, timestamps))
    excluded = banned[lg.where(count < 0, LANGUAGE, lg.where(count == 0, FIRST, LATER))]
    excluded |= (ids == vocabulary.end) & (place < limits.earliest_end)[..., None]
    scores = lg.where(excluded, -lg.inf, scores)
    if not timestamps:
        return scores

    # Timestamps come in pairs and never go back.
    is_stamp = ids >= vocabulary.first_timestamp
    last, before = (text.at(lg.maximum(place - back, 0)) for back in (1, 2))
    after_stamp = ((count >= 1) & (last >= vocabulary.first_timestamp))[..., None]
    closed = after_stamp & ((count >= 2) & (before < vocabulary.first_timestamp))[..., None]
    # A segment that has just closed is followed by the next one's start, which may be the same
    # time, or by the end. One that has just opened is followed by text.
    earliest = text.last_timestamp[..., None] + lg.where(closed, 0, 1)
    excluded = lg.where(
        is_stamp, (ids < earliest) | (after_stamp & ~closed), closed & (ids < vocabulary.end)
    )
    scores = lg.where(excluded, -lg.inf, scores)

    # A timestamp comes next if all of them together are likelier than any one other token.
    best_text = lg.where(is_stamp, -lg.inf, scores).max(-1, keepdims=True)
    stamps_win = lg.where(is_stamp, lg.exp(scores - best_text), 0).sum(-1, keepdims=True) > 1
    return lg.where(stamps_win & ~is_stamp, -lg.inf, scores)
