"""A batch of windows, from the encoder's output to tokens, as one function for `jit`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import legato as lg
from legato import Array
from legato.models.layers.kv_cache import KVCache
from legato.models.whisper.logit_filters import DecodeLimits, Text, restrict
from legato.models.whisper.model import Decoder, EncoderKV, WhisperModel
from legato.models.whisper.search import Beams, OneBest, Search
from legato.models.whisper.vocabulary import DETECT, Vocabulary

# Stretches of 5 s. In those of 3 s, whisper-tiny often takes one language for another.
_STRETCHES = 6


class Method(NamedTuple):
    """What of the choice of tokens is fixed when tracing."""

    timestamps: bool
    beams: int = 1
    sampled: bool = False
    #: Whether each stretch of a window gets its own language.
    tracks_language: bool = False


class _State(NamedTuple):
    position: Array
    text: Text
    kv_caches: list[KVCache]
    #: The hidden state at the start token, which says whether there is speech.
    opening: Array
    search: Any


def decode_windows(
    model: WhisperModel,
    vocabulary: Vocabulary,
    projected: bool,
    encoded: Array,
    prompts: Array,
    limit_rows: Array,
    temperatures: Array,
    method: Method,
) -> tuple[Array, Array, Array]:
    """For each window: its tokens; their summed log-probability beside the probability of no
    speech; and the probabilities of the languages, for it and any stretches.

    `prompts` are padded with end tokens, as the results are. `limit_rows` has their `DecodeLimits`.
    `projected` says whether each layer has a cross-attention KV cache.
    """
    windows, places = prompts.shape
    limits = DecodeLimits(*(limit_rows[:, n, None] for n in range(len(DecodeLimits._fields))))
    decoder = model.decoder
    encoder_kv = decoder.project_kv(encoded) if projected else [encoded] * len(decoder.layers)
    search: Search = (
        Beams(vocabulary, limits, method.beams)
        if method.beams > 1
        else OneBest(vocabulary, limits, temperatures if method.sampled else None)
    )

    def step(state: _State) -> _State:
        position, place = state.position, state.position + 1
        mask = search.attention_mask(state.search, position)
        hidden, kv_caches = decoder(
            state.text.at(position), position, state.kv_caches, encoder_kv, mask
        )
        scores = search.prepare(model.logits(hidden))
        scores = restrict(vocabulary, scores, state.text, place, limits, method.timestamps)
        given = state.text.at(place)
        prompted = lg.where(given == DETECT, scores.argmax(-1).astype(given.dtype), given)
        text, progress = search.choose(state.search, state.text, scores, prompted, place)
        opening = lg.where(position == limits.start, hidden[:, 0], state.opening)
        return _State(place, text, kv_caches, opening, progress)

    tokens = lg.broadcast_to(prompts[:, None], (windows, method.beams, places))
    text = Text(tokens, lg.zeros(tokens.shape[:2], tokens.dtype))
    state = _State(
        lg.zeros((), tokens.dtype),
        text,
        decoder.empty_caches(windows, places * method.beams),
        lg.zeros((windows, model.config.d_model), model.dtype),
        search.begin(text),
    )
    state = lg.while_loop(lambda state: state.search.running.any(), step, state)
    no_speech = lg.nn.softmax(model.logits(state.opening))[:, vocabulary.no_speech]
    tokens, log_probability = search.finish(state.search, state.text)
    openings = state.opening[:, None]
    if method.tracks_language:
        openings = lg.concat(
            [openings, _stretch_openings(decoder, vocabulary, encoder_kv, windows)], axis=1
        )
    ids = list(vocabulary.languages.values())
    languages = lg.nn.softmax(model.logits(openings, ids)) if ids else lg.zeros((windows, 1, 0))
    return tokens, lg.stack([log_probability, no_speech], axis=1), languages


def _stretch_openings(
    decoder: Decoder, vocabulary: Vocabulary, encoder_kv: Sequence[EncoderKV], windows: Any
) -> Array:
    """The hidden state at the start token, were the decoder to attend to one stretch alone.

    That costs one step, where hearing each stretch would cost the encoder again.
    """
    rows = windows * _STRETCHES
    parts = lg.tree.map(lambda x: x.reshape(rows, x.shape[1] // _STRETCHES, x.shape[2]), encoder_kv)
    tokens = lg.full((rows, 1), vocabulary.start, dtype=lg.int32)
    hidden, _ = decoder(tokens, lg.asarray(0), decoder.empty_caches(rows, 1), parts, None)
    return hidden.reshape(windows, _STRETCHES, hidden.shape[-1])
