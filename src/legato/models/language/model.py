"""Loading a language model, and running it."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.models.arguments import model_dtype
from legato.models.checkpoint import Checkpoint
from legato.models.language import quantization, weights
from legato.models.language.config import Config
from legato.models.language.decoding import Controls, Decoding, Progress, decode
from legato.models.language.network import Caches, Memories, Network
from legato.models.language.reply import Reply
from legato.models.language.request import Ids, Request, read_prompts, require_room, token_ids
from legato.models.language.tokenizer import Tokenizer

# Tokens for each launch, when the host follows the text. Fewer come sooner, with more waits.
_BURST = 4
# A prompt is read in pieces of this many tokens, which bounds the arena.
_PIECE = 2048
# Caches are a multiple of this long, so that calls of about the same length share a binding.
_SLOTS = 128


@dataclass(frozen=True)
class State:
    """What a network has read."""

    batch: int
    length: int
    _network: Network = field(repr=False)
    _caches: Caches = field(repr=False)
    _memories: Memories = field(repr=False)


class LanguageModel:
    """A language model on one device. Get one from `LanguageModel.load`."""

    def __init__(
        self, network: Network, tokenizer: Tokenizer, end_tokens: Iterable[int], device: str
    ) -> None:
        self._network, self._config = network, network.config
        self._tokenizer, self._device = tokenizer, device
        self._request = functools.partial(
            Request.checked, network.config.vocabulary, tuple(end_tokens)
        )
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

        `dtype` is float32, float16 or bfloat16. The default is bfloat16 on a GPU and else float32.
        `quantize` may be "int8" or "int4", to keep the matrices in that many bits.
        """
        if quantize not in (None, *quantization.KINDS):
            raise lg.ArgumentError(f'quantize must be "int8", "int4" or None, not {quantize!r}')
        with lg.default_device(device) as place:
            precision = model_dtype("a language model", dtype, place, lg.bfloat16)
            checkpoint = Checkpoint(name_or_folder)
            settings = checkpoint.settings("config.json")
            try:
                config = Config.from_settings(settings)
            except KeyError as error:
                raise checkpoint.invalid("config.json", f"{error} is missing") from None
            except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
                raise checkpoint.invalid("config.json", error) from None
            tokenizer = Tokenizer.load(checkpoint)
            generation = checkpoint.settings("generation_config.json", required=False)
            prepared = {
                name: weights.prepare(config, name, tensor, precision, quantize)
                for name, tensor in weights.read(checkpoint, config)
            }
        ends = _end_tokens(generation) or _end_tokens(settings.get("text_config", settings))
        return cls(
            Network(config, prepared, precision), tokenizer, ends + tokenizer.end_tokens(), place
        )

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that turns messages into text, if the model has one."""
        return self._tokenizer.template

    def generate(
        self,
        prompt: Any,
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int = 0,
        stop: str | int | Sequence[str | int] = (),
    ) -> Any:
        """The `Generation` that continues `prompt`: text, token ids or chat messages.

        A list of prompts is a batch, and gives a list. A `temperature` of 0 takes the likeliest
        token. Any other draws one from the `top_k` likeliest, and of those from the fewest that
        hold `top_p` of the probability. `stop` has strings and token ids that end the text.
        """
        request = self._request(max_tokens, temperature, top_p, top_k, seed, stop)
        rows, is_batch = read_prompts(prompt, self._tokenizer, self._config)
        replies = self._replies(rows, request)
        for _ in self._launches(rows, request, replies, follow=bool(request.stop_strings)):
            pass
        results = [reply.result() for reply in replies]
        return results if is_batch else results[0]

    def stream(
        self,
        prompt: Any,
        max_tokens: int = 128,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int | None = None,
        seed: int = 0,
        stop: str | int | Sequence[str | int] = (),
    ) -> Iterator[Any]:
        """The text of `generate`, in pieces as it comes. A batch gives lists of pieces."""
        self._tokenizer.require("stream")
        request = self._request(max_tokens, temperature, top_p, top_k, seed, stop)
        rows, is_batch = read_prompts(prompt, self._tokenizer, self._config)
        replies = self._replies(rows, request)
        launches = self._launches(rows, request, replies, follow=True)
        news = ([reply.take() for reply in replies] for _ in launches)
        return (pieces if is_batch else pieces[0] for pieces in news if any(pieces))

    def logits(self, tokens: Any, state: State | None = None) -> tuple[Array, State]:
        """float32 scores for the token after each of `tokens`, which are [time] or [batch, time].

        The second result may be given as `state`, any number of times, to go on from there.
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
        hidden, *after = self._read(rows, start, state._caches, state._memories)
        return hidden, State(state.batch, state.length + rows.shape[1], self._network, *after)

    def _replies(self, rows: Sequence[Ids], request: Request) -> list[Reply]:
        if request.stop_strings:
            self._tokenizer.require("a stop string")
        # The last token is never read, so it needs no place in the context.
        rooms = (self._config.context + 1 - row.size for row in rows)
        return [Reply(self._tokenizer, request, min(request.max_tokens, room)) for room in rooms]

    def _launches(
        self, rows: Sequence[Ids], request: Request, replies: Sequence[Reply], *, follow: bool
    ) -> Iterator[None]:
        """Extend `replies` to their ends, with a pause after each launch."""
        most = max(reply.limit for reply in replies)
        if not most:
            return
        state, stops, controls = self._prefill(rows, request, most)
        slot = int(controls.origin)
        end = slot + most
        while not all(reply.finish_reason for reply in replies):
            until = min(slot + _BURST, end) if follow else end
            state = self._decode(*state, np.array(until, np.int32), stops, controls, request.method)
            # A launch ends early only if every row has a stop token, after which nothing is read.
            for reply, tokens in zip(replies, np.asarray(state.tokens), strict=True):
                reply.extend(tokens[slot + 1 : until + 1].tolist())
            slot = until
            yield

    def _prefill(
        self, rows: Sequence[Ids], request: Request, count: int
    ) -> tuple[Decoding, Array, Controls]:
        """The operands of `decode` for `count` more tokens. It reads the prompts' last ones."""
        longest = max(row.size for row in rows)
        slots = -(-(longest + count) // _SLOTS) * _SLOTS
        tokens = np.zeros((len(rows), slots), np.int32)
        tokens[:, longest - 1] = [row[-1] for row in rows]
        starts = np.array([longest - row.size for row in rows], np.int32)

        # Each prompt is read alone, so no padding enters a recurrent state.
        states = []
        for row, start in zip(rows, starts.tolist(), strict=True):
            state = self._start(1)
            for first in range(0, row.size - 1, _PIECE):
                _, state = self._advance(row[None, :-1][:, first : first + _PIECE], state)
            margins = ((0, 0), (0, 0), (start, slots - start - state.length), (0, 0))
            padded = [(lg.pad(k, margins), lg.pad(v, margins)) for k, v in state._caches]
            rings = [(lg.pad(x, ((0, 0), (0, 1), (0, 0))), rest) for x, rest in state._memories]
            states.append((padded, rings))
        caches, memories = lg.tree.map(lambda *x: lg.concat(x) if x[1:] else x[0], *states)

        put = functools.partial(lg.asarray, device=self._device)
        controls = Controls(
            starts=put(starts),
            origin=put(longest - 1, lg.int32),
            seed=put(request.seed),
            temperature=put(request.temperature),
            top_p=put(request.top_p),
        )
        progress = Progress(put(longest - 1, lg.int32), put([False] * len(rows)), memories)
        stops = np.zeros(self._config.vocabulary, bool)
        stops[[token for token in request.stop_tokens if 0 <= token < stops.size]] = True
        return Decoding(put(tokens), caches, progress), put(stops), controls


def _end_tokens(settings: dict[str, Any]) -> list[int]:
    ends = settings.get("eos_token_id")
    return [x for x in (ends if isinstance(ends, list) else [ends]) if isinstance(x, int)]
