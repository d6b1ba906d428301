"""From the encoder's output to tokens: a decode step, and a batch's whole loop of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import legato as lg
from legato import Array
from legato.models.layers.kv_cache import KVCache
from legato.models.whisper.logit_filters import DecodeLimits, Text, restrict
from legato.models.whisper.model import EncoderKV, Paging, WhisperModel
from legato.models.whisper.search import Beams, OneBest, Search
from legato.models.whisper.vocabulary import DETECT, Vocabulary

#: Stretches of 5 s. In those of 3 s, whisper-tiny often takes one language for another.
STRETCHES = 6


class Method(NamedTuple):
    """What of the choice of tokens is fixed when tracing."""

    timestamps: bool
    beams: int = 1
    sampled: bool = False
    #: Whether each stretch of a window gets its own language.
    tracks_language: bool = False


class State(NamedTuple):
    """How far each window has come."""

    text: Text
    #: The hidden state at the start token, which says whether there is speech.
    opening: Array
    search: Any


@dataclass(frozen=True)
class Decoding:
    """A batch of windows. A position is a scalar that they share, or [windows, 1]."""

    model: WhisperModel
    vocabulary: Vocabulary
    method: Method
    #: Each window's `DecodeLimits`, and its temperature.
    limit_rows: Array
    temperatures: Array

    @property
    def limits(self) -> DecodeLimits:
        return DecodeLimits(
            *(self.limit_rows[:, n, None] for n in range(len(DecodeLimits._fields)))
        )

    @property
    def search(self) -> Search:
        if self.method.beams > 1:
            return Beams(self.vocabulary, self.limits)
        return OneBest(
            self.vocabulary, self.limits, self.temperatures if self.method.sampled else None
        )

    def begin(self, prompts: Array) -> State:
        """`prompts` are padded with end tokens, as the results are."""
        windows, places = prompts.shape
        tokens = lg.broadcast_to(prompts[:, None], (windows, self.method.beams, places))
        text = Text(tokens, lg.zeros(tokens.shape[:2], tokens.dtype))
        opening = lg.zeros((windows, self.model.config.d_model), self.model.dtype)
        return State(text, opening, self.search.begin(text))

    def step(
        self,
        state: State,
        position: Array,
        kv_caches: Sequence[KVCache],
        encoder_kv: Sequence[EncoderKV],
        paging: Paging | None = None,
    ) -> tuple[State, list[KVCache]]:
        """Read the tokens at `position`, and choose the next."""
        search, limits, text, place = self.search, self.limits, state.text, position + 1
        mask = search.attention_mask(state.search, position)
        hidden, kv_caches = self.model.decoder(
            text.at(position), position, kv_caches, encoder_kv, mask, paging
        )
        scores = search.prepare(self.model.logits(hidden))
        scores = restrict(self.vocabulary, scores, text, place, limits, self.method.timestamps)
        given = text.at(place)
        prompted = lg.where(given == DETECT, scores.argmax(-1).astype(given.dtype), given)
        text, progress = search.choose(state.search, text, scores, prompted, place)
        opening = lg.where(position == limits.start, hidden[:, 0], state.opening)
        return State(text, opening, progress), kv_caches

    def stretch_openings(self, encoder_kv: Sequence[EncoderKV]) -> Array | None:
        """The hidden state at the start token, were the decoder to attend to one stretch alone.

        That costs one step, where hearing each stretch would cost the encoder again.
        """
        if not self.method.tracks_language:
            return None
        decoder, windows = self.model.decoder, self.limit_rows.shape[0]
        rows = windows * STRETCHES
        parts = lg.tree.map(
            lambda x: x.reshape(rows, x.shape[1] // STRETCHES, x.shape[2]), encoder_kv
        )
        tokens = lg.full((rows, 1), self.vocabulary.start, dtype=lg.int32)
        hidden, _ = decoder(tokens, lg.asarray(0), decoder.empty_caches(rows, 1), parts, None)
        return hidden.reshape(windows, STRETCHES, hidden.shape[-1])

    def finish(self, state: State, stretches: Array | None) -> tuple[Array, Array, Array]:
        """For each window: its tokens; their summed log-probability beside the probability of no
        speech; and the probabilities of the languages, for it and any stretches.
        """
        model, vocabulary = self.model, self.vocabulary
        no_speech = lg.nn.softmax(model.logits(state.opening))[:, vocabulary.no_speech]
        tokens, log_probability = self.search.finish(state.search, state.text)
        openings = state.opening[:, None]
        openings = openings if stretches is None else lg.concat([openings, stretches], axis=1)
        ids, windows = list(vocabulary.languages.values()), tokens.shape[0]
        languages = lg.nn.softmax(model.logits(openings, ids)) if ids else lg.zeros((windows, 1, 0))
        return tokens, lg.stack([log_probability, no_speech], axis=1), languages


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
    """`Decoding.finish` of a batch that nothing joins, as one function for `jit`.

    `projected` says whether each layer has a cross-attention KV cache.
    """
    decoding, decoder = Decoding(model, vocabulary, method, limit_rows, temperatures), model.decoder
    encoder_kv = decoder.project_kv(encoded) if projected else [encoded] * len(decoder.layers)

    def step(loop: Any) -> Any:
        position, state, kv_caches = loop
        return position + 1, *decoding.step(state, position, kv_caches, encoder_kv)

    windows, places = prompts.shape
    kv_caches = decoder.empty_caches(windows, places * method.beams)
    start = lg.zeros((), prompts.dtype), decoding.begin(prompts), kv_caches
    _, state, _ = lg.while_loop(lambda loop: loop[1].search.running.any(), step, start)
    return decoding.finish(state, decoding.stretch_openings(encoder_kv))
