"""One window, from waveform to tokens, as one function for `jit`."""

from typing import NamedTuple

import legato as lg
from legato import Array
from legato.models.whisper.network import KeysValues, Network
from legato.models.whisper.vocabulary import DETECT, FIRST, LANGUAGE, LATER, Vocabulary


class Decoded(NamedTuple):
    #: The prompt, then what was generated, then the end token to the last place.
    tokens: Array
    #: The sum of the log-probabilities of what was generated, and the probability of no speech.
    scores: Array


class _State(NamedTuple):
    running: Array
    position: Array
    tokens: Array
    cache: KeysValues
    log_probability: Array
    #: The hidden state at the start token, which says whether there is speech.
    opening: Array
    last_timestamp: Array


def decode_window(
    network: Network,
    vocabulary: Vocabulary,
    audio: Array,
    tokens: Array,
    marks: Array,
    timestamps: bool,
) -> Decoded:
    """Greedy decoding.

    `tokens` is the prompt, padded with end tokens. `marks` holds four places in it: the start
    token, the first to generate, the first at which the text may end, and the one to stop before.
    """
    start, first, earliest_end, limit = marks
    heard = network.encode(audio[None])
    size, width = network.embedding.shape
    banned = lg.asarray(vocabulary.banned(size, timestamps))

    def step(state: _State) -> _State:
        position, tokens, place = state.position, state.tokens, state.position + 1
        hidden, cache = network.decode(tokens[position].reshape(1, 1), position, state.cache, heard)
        hidden = hidden.reshape(width)

        given, free = tokens[place], place >= first
        excluded = banned[lg.where(free, lg.where(place == first, FIRST, LATER), LANGUAGE)]
        excluded |= (lg.arange(size) == vocabulary.end) & (place < earliest_end)
        logits = lg.where(excluded, -lg.inf, network.logits(hidden))
        if timestamps:
            logits = _apply_timestamp_rules(vocabulary, logits, state, place - first)
        best = logits.argmax().astype(tokens.dtype)
        log_probability = -lg.log(lg.exp(logits - logits.max()).sum())

        token = lg.where(free | (given == DETECT), best, given)
        stamped = free & (token >= vocabulary.first_timestamp)
        return _State(
            running=(place + 1 < limit) & ~(free & (token == vocabulary.end)),
            position=place,
            tokens=lg.dynamic_update_slice(tokens, token[None], (place,)),
            cache=cache,
            log_probability=state.log_probability + lg.where(free, log_probability, 0),
            opening=lg.where(position == start, hidden, state.opening),
            last_timestamp=lg.where(stamped, token, state.last_timestamp),
        )

    zero = lg.zeros((), tokens.dtype)
    opening = lg.zeros(width, network.embedding.dtype)
    state = _State(
        lg.asarray(True), zero, tokens, network.empty_cache(1), lg.zeros(()), opening, zero
    )
    state = lg.while_loop(lambda state: state.running, step, state)
    no_speech = lg.nn.softmax(network.logits(state.opening))[vocabulary.no_speech]
    return Decoded(state.tokens, lg.stack([state.log_probability, no_speech]))


def _apply_timestamp_rules(
    vocabulary: Vocabulary, logits: Array, state: _State, count: Array
) -> Array:
    """Timestamps come in pairs and never go back. `count` tokens have been generated so far."""
    ids = lg.arange(logits.shape[0], dtype=state.tokens.dtype)
    is_stamp = ids >= vocabulary.first_timestamp
    last, before = state.tokens[state.position], state.tokens[lg.maximum(state.position - 1, 0)]
    after_stamp = (count >= 1) & (last >= vocabulary.first_timestamp)
    closed = after_stamp & (count >= 2) & (before < vocabulary.first_timestamp)

    # A segment that has just closed is followed by the next one's start, which may be the same
    # time, or by the end. One that has just opened is followed by text.
    earliest = state.last_timestamp + lg.where(closed, 0, 1)
    excluded = lg.where(
        is_stamp, (ids < earliest) | (after_stamp & ~closed), closed & (ids < vocabulary.end)
    )
    logits = lg.where(excluded, -lg.inf, logits)

    # A timestamp comes next if all of them together are likelier than any one other token.
    best_text = lg.where(is_stamp, -lg.inf, logits).max()
    stamps_win = lg.where(is_stamp, lg.exp(logits - best_text), 0).sum() > 1
    return lg.where(stamps_win & ~is_stamp, -lg.inf, logits)
