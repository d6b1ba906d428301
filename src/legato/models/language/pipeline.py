"""Loading a language model, and running it."""

from __future__ import annotations

import functools
import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.models.arguments import model_dtype
from legato.models.checkpoint import Checkpoint
from legato.models.language import quantization, weights
from legato.models.language.config import Config
from legato.models.language.decoding import STEPS_PER_LAUNCH, Controls, Decoding, Progress, decode
from legato.models.language.model import CausalLM, KVCaches, RecurrentStates
from legato.models.language.reply import Reply
from legato.models.language.sampling_params import (
    Ids,
    Prompt,
    Request,
    read_prompts,
    require_room,
    token_ids,
)
from legato.models.pretrained.generation_config import GenerationConfig, generation_settings
from legato.models.pretrained.tokenizer import Tokenizer

# A prefill goes in chunks of this many tokens, which bounds the arena.
_PREFILL_CHUNK = 2048
# KV caches are a multiple of this long, so that calls of about the same length share a binding.
_CACHE_MULTIPLE = 128
# A cache starts with room for this many new tokens. When full, it grows by that or by half.
_ROOM = 1024


@dataclass(frozen=True)
class State:
    """The caches after some tokens."""

    batch: int
    length: int
    _model: CausalLM = field(repr=False)
    _caches: KVCaches = field(repr=False)
    _recurrent_states: RecurrentStates = field(repr=False)


class LanguageModel:
    """A language model on one device. Get one from `LanguageModel.load`."""

    def __init__(
        self, model: CausalLM, tokenizer: Tokenizer, generation: GenerationConfig, device: str
    ) -> None:
        self._model, self._config = model, model.config
        self._tokenizer, self._device = tokenizer, device
        self._request = functools.partial(Request.checked, model.config.vocab_size, generation)
        time, cache_length = lg.Dim("time", min=1), lg.Dim("cache_length", min=1)
        self._prefill_chunk = lg.jit(
            model.prefill, dynamic={"tokens": {1: time}, "kv_caches": {2: "past"}}, device=device
        )
        self._logits = lg.jit(model.logits, dynamic={"hidden": {1: time}}, device=device)
        self._decode = lg.jit(
            functools.partial(decode, model),
            static_argnames="method",
            donate_argnames=("tokens", "caches", "progress"),
            dynamic={"tokens": {1: cache_length}, "caches": {2: cache_length}},
            device=device,
        )

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: Any = None,
        device: str | None = None,
        quantize: str | None = None,
    ) -> LanguageModel:
        """The model in a folder or on the Hugging Face hub, in transformers' layout.

        `dtype` is float32, float16 or bfloat16. The default is bfloat16 on a GPU, float16 on one
        without bfloat16 (sm_75), and float32 on the CPU.
        `quantize` may be "int8" or "int4", to keep the matrices in that many bits, the embedding
        too. One whose rows are not a multiple of 32 long stays as it is. A decode step for up to 16
        sequences (64 with small matrices) dequantises as it loads; other matmuls first dequantise a
        matrix into the arena.
        """
        if quantize not in (None, *quantization.KINDS):
            raise lg.ArgumentError(f'quantize must be "int8", "int4" or None, not {quantize!r}')
        with lg.default_device(device) as place:
            precision = model_dtype("a language model", dtype, place, lg.bfloat16)
            checkpoint = Checkpoint(name_or_folder)
            config = Config.from_settings(checkpoint.config)
            settings = generation_settings(checkpoint)
            settings.require({"num_beams": 1})
            generation = GenerationConfig.from_settings(settings, config.vocab_size)
            tokenizer = Tokenizer.load(checkpoint, chat=True)
            model = weights.load(checkpoint, config, precision, quantize)
        return cls(model, tokenizer, generation, place)

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that turns messages into text, if the model has one."""
        return self._tokenizer.template

    def generate(
        self,
        prompt: Any,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | int | Sequence[str | int] = (),
        *,
        repetition_penalty: float | None = None,
    ) -> Any:
        """The `Generation` that continues `prompt`: text, token ids or chat messages.

        A list of prompts is a batch, and gives a list. A `temperature` of 0 takes the likeliest
        token. Any other draws one from the `top_k` likeliest, and of those from the fewest that
        hold `top_p` of the probability. Without a `seed`, each call and row draws afresh. `stop`
        has strings and token ids that end the text. For `max_tokens` and `repetition_penalty`,
        None is the checkpoint's setting, if it has one.

        Each row gives what it would alone, rounding aside, and so with a `seed` the same draws.
        Prompts are prefilled one after another, and a batch runs until its last row ends. A full
        context ends the text, and a longer prompt is an error. The decode loop is traced once for
        each batch size and way of choosing tokens (each `top_k` is one), never for a new length.
        """
        request = self._request(
            max_tokens, temperature, top_p, top_k, seed, stop, repetition_penalty
        )
        prompts, is_batch = read_prompts(prompt, self._tokenizer, self._config)
        replies = [self._reply(x, request, streams=False) for x in prompts]
        for _ in self._launches([x.ids for x in prompts], request, replies):
            pass
        return [reply.result for reply in replies] if is_batch else replies[0].result

    def stream(
        self,
        prompt: Any,
        max_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
        stop: str | int | Sequence[str | int] = (),
        *,
        repetition_penalty: float | None = None,
    ) -> Generator[Any, None, Any]:
        """The text of `generate`, in pieces as it comes. A batch gives lists of pieces.

        The generator's return value is what `generate` gives. It holds back what a later token
        could change: half a character, byte-fallback tokens, and what may start a stop string.
        """
        self._tokenizer.require("stream")
        request = self._request(
            max_tokens, temperature, top_p, top_k, seed, stop, repetition_penalty
        )
        prompts, is_batch = read_prompts(prompt, self._tokenizer, self._config)
        replies = [self._reply(x, request, streams=True) for x in prompts]

        def pieces() -> Generator[Any, None, Any]:
            for _ in self._launches([x.ids for x in prompts], request, replies):
                if any(news := [reply.take() for reply in replies]):
                    yield news if is_batch else news[0]
            return [reply.result for reply in replies] if is_batch else replies[0].result

        return pieces()

    def logits(self, tokens: Any, state: State | None = None) -> tuple[Array, State]:
        """float32 scores for the token after each of `tokens`, which are [time] or [batch, time].

        The second result may be given as `state`, any number of times, to go on from there. Each
        call therefore copies the KV cache.
        """
        ids = token_ids(tokens, self._config.vocab_size)
        if ids.ndim not in (1, 2) or not ids.size:
            shape = list(ids.shape)
            raise lg.ShapeError(f"tokens must be [time] or [batch, time], not empty; got {shape}")
        rows = np.atleast_2d(ids)
        state = self._start(len(rows)) if state is None else state
        if not (isinstance(state, State) and state._model is self._model):
            raise lg.ArgumentError("state must come from this model's logits")
        if state.batch != len(rows):
            raise lg.ShapeError(f"the state has {state.batch} rows, but tokens has {len(rows)}")
        require_room(self._config, state.length + rows.shape[1])
        hidden, state = self._advance(rows, state)
        logits = self._logits(hidden)
        return logits.reshape(*ids.shape, self._config.vocab_size), state

    def _start(self, batch: int) -> State:
        with lg.default_device(self._device):
            return State(batch, 0, self._model, *self._model.empty_caches(batch))

    def _advance(self, rows: Ids, state: State) -> tuple[Array, State]:
        start = np.array(state.length, np.int32)
        hidden, *after = self._prefill_chunk(rows, start, state._caches, state._recurrent_states)
        return hidden, State(state.batch, state.length + rows.shape[1], self._model, *after)

    def _reply(self, prompt: Prompt, request: Request, *, streams: bool) -> Reply:
        tokenizer, stops = self._tokenizer, request.stop_tokens
        if request.stop_strings:
            tokenizer.require("a stop string")
        # The tokenizer's end token closes a turn, and many checkpoints list only that of a text.
        if prompt.is_chat and (end := tokenizer.specials.get("eos_token")):
            stops |= {tokenizer.vocab[end]}
        limit = request.limit(prompt.ids.size, self._config.max_position_embeddings)
        return Reply(tokenizer, limit, stops, request.stop_strings, streams=streams)

    def _launches(
        self, rows: Sequence[Ids], request: Request, replies: Sequence[Reply]
    ) -> Iterator[None]:
        """Extend `replies` to their ends, with a pause after each launch."""
        most = max(reply.limit.tokens for reply in replies)
        if not most:
            return
        position, vocabulary = max(row.size for row in rows) - 1, self._config.vocab_size
        end, follows = position + most, replies[0].follows
        state, controls = self._prefill(
            rows, request, _cache_length_for(position + min(most, _ROOM))
        )
        common = frozenset.intersection(*(frozenset(reply.stop_tokens) for reply in replies))
        stops = lg.asarray(
            _mask([x for x in common if x < vocabulary], vocabulary), device=self._device
        )
        while not all(reply.result for reply in replies):
            if position + 1 == state.tokens.shape[1]:
                state = _grown(
                    state, _cache_length_for(min(position + max(_ROOM, position // 2), end))
                )
            until = min(
                position + STEPS_PER_LAUNCH if follows else end, end, state.tokens.shape[1] - 1
            )
            state, last = self._decode(
                *state, np.array(until, np.int32), stops, controls, request.method
            )
            # A launch ends early only if every row has a stop token, after which nothing is read.
            new = np.asarray(last) if follows else np.asarray(state.tokens)[:, : until + 1]
            for reply, tokens in zip(replies, new[:, position - until :].tolist(), strict=True):
                reply.extend(tokens)
            position = until
            yield

    def _prefill(
        self, rows: Sequence[Ids], request: Request, cache_length: int
    ) -> tuple[Decoding, Controls]:
        """The operands of `decode`, whose first step takes the prompts' last tokens."""
        longest, vocabulary = max(row.size for row in rows), self._config.vocab_size
        tokens = np.zeros((len(rows), cache_length), np.int32)
        tokens[:, longest - 1] = [row[-1] for row in rows]
        starts = np.array([longest - row.size for row in rows], np.int32)

        # Each prompt has its own prefill, so no padding enters a recurrent state.
        each = []
        for row, start in zip(rows, starts.tolist(), strict=True):
            state = self._start(1)
            for first in range(0, row.size - 1, _PREFILL_CHUNK):
                _, state = self._advance(row[None, :-1][:, first : first + _PREFILL_CHUNK], state)
            margins = start, cache_length - start - state.length
            padded = {n: x.padded(*margins) for n, x in state._caches.items()}
            each.append((padded, {n: x.for_decoding() for n, x in state._recurrent_states.items()}))
        caches, states = lg.tree.map(lambda *x: lg.concat(x) if x[1:] else x[0], *each)

        put = functools.partial(lg.asarray, device=self._device)
        allowed_from = request.allowed_from(rows, vocabulary)
        controls = Controls(
            starts=put(starts),
            origin=put(longest - 1, lg.int32),
            seeds=put(request.seeds(len(rows)), lg.int64),
            temperature=put(request.temperature),
            top_p=put(request.top_p),
            repetition_penalty=put(request.repetition_penalty),
            allowed_from=None if allowed_from is None else put(allowed_from),
        )
        penalizes = request.repetition_penalty != 1
        seen = put(np.stack([_mask(row, vocabulary) for row in rows])) if penalizes else None
        progress = Progress(put(longest - 1, lg.int32), put([False] * len(rows)), states, seen)
        return Decoding(put(tokens), caches, progress), controls


def _cache_length_for(last: int) -> int:
    """The length of a cache that has the position `last`."""
    return (last // _CACHE_MULTIPLE + 1) * _CACHE_MULTIPLE


def _grown(state: Decoding, cache_length: int) -> Decoding:
    margin = (0, cache_length - state.tokens.shape[1])
    caches = {n: x.padded(*margin) for n, x in state.caches.items()}
    return Decoding(lg.pad(state.tokens, ((0, 0), margin)), caches, state.progress)


def _mask(tokens: Any, vocabulary: int) -> np.ndarray[Any, np.dtype[np.bool_]]:
    mask = np.zeros(vocabulary, bool)
    mask[tokens] = True
    return mask
