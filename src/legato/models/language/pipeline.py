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
from legato.models.language.model import KVCaches, Network, RecurrentStates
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

# A prompt is read in pieces of this many tokens, which bounds the arena.
_PIECE = 2048
# KV caches are a multiple of this long, so that calls of about the same length share a binding.
_SLOTS = 128
# A cache starts with room for this many new tokens. When full, it grows by that or by half.
_ROOM = 1024


@dataclass(frozen=True)
class State:
    """What a network has read."""

    batch: int
    length: int
    _network: Network = field(repr=False)
    _caches: KVCaches = field(repr=False)
    _recurrent_states: RecurrentStates = field(repr=False)


class LanguageModel:
    """A language model on one device. Get one from `LanguageModel.load`."""

    def __init__(
        self, network: Network, tokenizer: Tokenizer, generation: GenerationConfig, device: str
    ) -> None:
        self._network, self._config = network, network.config
        self._tokenizer, self._device = tokenizer, device
        self._request = functools.partial(Request.checked, network.config.vocabulary, generation)
        time, slots = lg.Dim("time", min=1), lg.Dim("slots", min=1)
        self._read = lg.jit(
            network.read, dynamic={"tokens": {1: time}, "caches": {2: "past"}}, device=device
        )
        self._logits = lg.jit(network.logits, dynamic={"hidden": {1: time}}, device=device)
        # The batch stays static: only a product known to have few rows gets the fused kernel.
        self._decode = lg.jit(
            functools.partial(decode, network),
            static_argnames="method",
            donate_argnames=("tokens", "caches", "progress"),
            dynamic={"tokens": {1: slots}, "caches": {2: slots}},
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
            generation = GenerationConfig.from_settings(settings, config.vocabulary)
            tokenizer = Tokenizer.load(checkpoint, chat=True)
            prepared = {
                name: weights.prepare(config, name, tensor, precision, quantize)
                for name, tensor in weights.read(checkpoint, config)
            }
        return cls(Network(config, prepared, precision), tokenizer, generation, place)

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
        ids = token_ids(tokens, self._config.vocabulary)
        if ids.ndim not in (1, 2) or not ids.size:
            shape = list(ids.shape)
            raise lg.ShapeError(f"tokens must be [time] or [batch, time], not empty; got {shape}")
        rows = np.atleast_2d(ids)
        state = self._start(len(rows)) if state is None else state
        if not (isinstance(state, State) and state._network is self._network):
            raise lg.ArgumentError("state must come from this model's logits")
        if state.batch != len(rows):
            raise lg.ShapeError(f"the state has {state.batch} rows, but tokens has {len(rows)}")
        require_room(self._config, state.length + rows.shape[1])
        hidden, state = self._advance(rows, state)
        logits = self._logits(hidden)
        return logits.reshape(*ids.shape, self._config.vocabulary), state

    def _start(self, batch: int) -> State:
        with lg.default_device(self._device):
            return State(batch, 0, self._network, *self._network.empty_state(batch))

    def _advance(self, rows: Ids, state: State) -> tuple[Array, State]:
        start = np.array(state.length, np.int32)
        hidden, *after = self._read(rows, start, state._caches, state._recurrent_states)
        return hidden, State(state.batch, state.length + rows.shape[1], self._network, *after)

    def _reply(self, prompt: Prompt, request: Request, *, streams: bool) -> Reply:
        tokenizer, stops = self._tokenizer, request.stop_tokens
        if request.stop_strings:
            tokenizer.require("a stop string")
        # The tokenizer's end token closes a turn, and many checkpoints list only that of a text.
        if prompt.is_chat and (end := tokenizer.specials.get("eos_token")):
            stops |= {tokenizer.vocab[end]}
        limit = request.limit(prompt.ids.size, self._config.context)
        return Reply(tokenizer, limit, stops, request.stop_strings, streams=streams)

    def _launches(
        self, rows: Sequence[Ids], request: Request, replies: Sequence[Reply]
    ) -> Iterator[None]:
        """Extend `replies` to their ends, with a pause after each launch."""
        most = max(reply.limit.tokens for reply in replies)
        if not most:
            return
        slot, vocabulary = max(row.size for row in rows) - 1, self._config.vocabulary
        end, follows = slot + most, replies[0].follows
        state, controls = self._prefill(rows, request, _slots_for(slot + min(most, _ROOM)))
        common = frozenset.intersection(*(frozenset(reply.stop_tokens) for reply in replies))
        stops = lg.asarray(
            _mask([x for x in common if x < vocabulary], vocabulary), device=self._device
        )
        while not all(reply.result for reply in replies):
            if slot + 1 == state.tokens.shape[1]:
                state = _grown(state, _slots_for(min(slot + max(_ROOM, slot // 2), end)))
            until = min(slot + STEPS_PER_LAUNCH if follows else end, end, state.tokens.shape[1] - 1)
            state, last = self._decode(
                *state, np.array(until, np.int32), stops, controls, request.method
            )
            # A launch ends early only if every row has a stop token, after which nothing is read.
            new = np.asarray(last) if follows else np.asarray(state.tokens)[:, : until + 1]
            for reply, tokens in zip(replies, new[:, slot - until :].tolist(), strict=True):
                reply.extend(tokens)
            slot = until
            yield

    def _prefill(
        self, rows: Sequence[Ids], request: Request, slots: int
    ) -> tuple[Decoding, Controls]:
        """The operands of `decode`, with caches of `slots`. It reads the prompts' last tokens."""
        longest, vocabulary = max(row.size for row in rows), self._config.vocabulary
        tokens = np.zeros((len(rows), slots), np.int32)
        tokens[:, longest - 1] = [row[-1] for row in rows]
        starts = np.array([longest - row.size for row in rows], np.int32)

        # Each prompt is read alone, so no padding enters a recurrent state.
        each = []
        for row, start in zip(rows, starts.tolist(), strict=True):
            state = self._start(1)
            for first in range(0, row.size - 1, _PIECE):
                _, state = self._advance(row[None, :-1][:, first : first + _PIECE], state)
            margins = ((0, 0), (0, 0), (start, slots - start - state.length), (0, 0))
            padded = [(lg.pad(k, margins), lg.pad(v, margins)) for k, v in state._caches]
            rings = [
                (lg.pad(x, ((0, 0), (0, 1), (0, 0))), rest) for x, rest in state._recurrent_states
            ]
            each.append((padded, rings))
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


def _slots_for(last: int) -> int:
    """The length of a cache that has the slot `last`."""
    return (last // _SLOTS + 1) * _SLOTS


def _grown(state: Decoding, slots: int) -> Decoding:
    margin = (0, slots - state.tokens.shape[1])
    caches = lg.tree.map(lambda x: lg.pad(x, ((0, 0), (0, 0), margin, (0, 0))), state.caches)
    return Decoding(lg.pad(state.tokens, ((0, 0), margin)), caches, state.progress)


def _mask(tokens: Any, vocabulary: int) -> np.ndarray[Any, np.dtype[np.bool_]]:
    mask = np.zeros(vocabulary, bool)
    mask[tokens] = True
    return mask
