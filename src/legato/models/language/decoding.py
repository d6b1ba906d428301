"""The loop that chooses tokens, as one function for `jit`.

The rows of a batch are padded on the left, so a step writes one position of every KV cache.
"""

from typing import Any, NamedTuple

import legato as lg
from legato import Array, nn
from legato.models.language.model import CausalLM, KVCaches, RecurrentStates
from legato.models.layers.kv_cache import Positions
from legato.models.logits import penalize_repetition

#: Tokens for each launch, when the host follows the text. Fewer come sooner, with more waits.
STEPS_PER_LAUNCH = 4


class Method(NamedTuple):
    """What of the choice of a token is fixed when tracing."""

    greedy: bool
    #: How many of the likeliest tokens are sorted and drawn from. None draws from all, unsorted.
    candidates: int | None


class Controls(NamedTuple):
    """What stays the same from launch to launch, as arrays of any kind."""

    #: For each row, the cache position of its first token.
    starts: Any
    #: The cache position of the prompts' last tokens.
    origin: Any
    #: One for each row.
    seeds: Any
    temperature: Any
    top_p: Any
    repetition_penalty: Any
    #: [batch, vocabulary]: how many tokens must be generated before each is allowed. None if all
    #: always are.
    allowed_from: Any


class Progress(NamedTuple):
    #: The cache position of the latest token, which the model has yet to read.
    position: Array
    #: For each row, whether it has had a stop token. It goes on for as long as the others do.
    stopped: Array
    states: RecurrentStates
    #: [batch, vocabulary]: the tokens of the text so far. None without a repetition penalty.
    seen: Array | None


class Decoding(NamedTuple):
    #: [batch, cache length]
    tokens: Array
    caches: KVCaches
    progress: Progress


def decode(
    model: CausalLM,
    tokens: Array,
    caches: KVCaches,
    progress: Progress,
    until: Array,
    stops: Array,
    controls: Controls,
    method: Method,
) -> tuple[Decoding, Array]:
    """Fill `tokens` as far as the position `until`, or until every row has had a stop token.

    `stops` says for each token of the vocabulary whether it is one. The second result is the last
    `STEPS_PER_LAUNCH` tokens up to `until`, which is all that a stream needs to download.
    """
    batch, length = tokens.shape

    def step(state: Decoding) -> Decoding:
        position, stopped, states, seen = state.progress
        count = position - controls.origin
        positions = Positions(position[None], position, count)
        if batch > 1:
            mask = lg.arange(length, dtype=lg.int32) >= controls.starts[:, None, None, None]
            positions = Positions(position - controls.starts[:, None], position, count, mask)
        latest = lg.dynamic_slice(state.tokens, (0, position), (batch, 1))
        hidden, caches, states = model(latest, positions, state.caches, states)
        logits = model.logits(hidden)[:, 0]
        if seen is not None:
            logits = penalize_repetition(logits, seen, controls.repetition_penalty)
        if controls.allowed_from is not None:
            logits = lg.where(count < controls.allowed_from, -lg.inf, logits)
        chosen = _choose(logits, count, controls, method).astype(tokens.dtype)[:, None]
        if seen is not None:
            seen = seen | (lg.arange(seen.shape[1], dtype=chosen.dtype) == chosen)
        return Decoding(
            lg.dynamic_update_slice(state.tokens, chosen, (0, position + 1)),
            caches,
            Progress(position + 1, stopped | stops[chosen[:, 0]], states, seen),
        )

    def running(state: Decoding) -> Array:
        return (state.progress.position < until) & ~lg.all(state.progress.stopped)

    state: Decoding = lg.while_loop(running, step, Decoding(tokens, caches, progress))
    last = lg.maximum(until + lg.arange(1 - STEPS_PER_LAUNCH, 1, dtype=lg.int32), 0)
    return state, state.tokens[:, last]


def _choose(logits: Array, count: Array, controls: Controls, method: Method) -> Array:
    if method.greedy:
        return logits.argmax(axis=-1)

    @lg.vmap
    def draw(seed: Array, scores: Array) -> Array:
        """The noise depends on the row's seed alone, so a row draws what it would by itself."""
        return lg.random.categorical(lg.random.fold_in(lg.random.key(seed), count), scores)

    if method.candidates is None:
        drawn: Array = draw(controls.seeds, logits / controls.temperature)
        return drawn
    best, ids = lg.top_k(logits, method.candidates)
    scores = best / controls.temperature
    shares = nn.softmax(scores)
    likelier = lg.cumulative_sum(shares, axis=-1, include_initial=True)[:, :-1]
    places = draw(controls.seeds, lg.where(likelier <= controls.top_p, scores, -lg.inf))
    return lg.take_along_axis(ids, places[:, None], axis=1)[:, 0]
