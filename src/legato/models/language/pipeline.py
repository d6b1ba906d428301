"""Loading a language model, and running it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import legato as lg
from legato import Array
from legato.generation import sequence
from legato.generation.engine import Engine
from legato.generation.runner import Runner
from legato.generation.sampling import Suppression
from legato.models.arguments import model_dtype, require_count
from legato.models.gguf.checkpoint import open_checkpoint
from legato.models.language import weights
from legato.models.language.config import Config
from legato.models.language.json_schema import Grammar, Grammars
from legato.models.language.model import CausalLM
from legato.models.language.pending import Pending
from legato.models.language.reply import Reply
from legato.models.language.sampling_params import Limit, Prompt, Request, read_prompts
from legato.models.language.scoring import Scorer, State
from legato.models.language.tool_calls import ToolParser
from legato.models.pretrained import quantizer
from legato.models.pretrained.generation_config import GenerationConfig, generation_settings
from legato.models.pretrained.tokenizer import Tokenizer


class LanguageModel:
    """A language model on one device. Get one from `LanguageModel.load`."""

    def __init__(
        self,
        model: CausalLM,
        tokenizer: Tokenizer,
        generation: GenerationConfig,
        device: str,
        kv_cache_tokens: int | None = None,
    ) -> None:
        self._model, self._config, self._tokenizer = model, model.config, tokenizer
        self._kv_cache_tokens = kv_cache_tokens
        self._request = functools.partial(Request.checked, model.vocab_size, generation)
        has_minimum = generation.min_new_tokens or generation.min_length
        suppression = Suppression(
            always=generation.suppress_tokens,
            at_start=generation.begin_suppress_tokens,
            early=generation.eos_token_ids if has_minimum else (),
        )
        self._penalizes = generation.repetition_penalty != 1
        self._runner = Runner(model, suppression, device, kv_cache_tokens)
        self._engine = Engine(self._runner)
        self._scorer = Scorer(model, device)
        self._grammars = Grammars(tokenizer, model.vocab_size, generation.eos_token_ids)

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: Any = None,
        device: str | None = None,
        quantize: str | None = None,
        *,
        kv_cache_tokens: int | None = None,
    ) -> LanguageModel:
        """The model in a folder or on the Hugging Face hub, in transformers' layout or as GGUF.

        A GGUF file on the hub is "owner/repo/file.gguf", or "owner/repo:Q4_K_M". Matrices that come
        quantised, as GGUF, AWQ, GPTQ or FP8, stay so.

        `dtype` is float32, float16 or bfloat16. The default is bfloat16 on a GPU, float16 on one
        without bfloat16 (sm_75), and float32 on the CPU.
        `quantize` may be "int8", "int4" or "fp8", to keep the matrices in that format, the
        embedding too. The most sensitive ones are int8 instead. One whose rows are not a multiple
        of 32 long stays as it is, and so does one that came quantised.

        The KV cache grows as tokens come, up to three quarters of the free memory. With
        `kv_cache_tokens` it has that size from the first call on.
        """
        if kv_cache_tokens is not None:
            kv_cache_tokens = require_count("kv_cache_tokens", kv_cache_tokens, 1)
        quantizer.require_kind(quantize)
        with lg.default_device(device) as place:
            precision = model_dtype("a language model", dtype, place, lg.bfloat16)
            checkpoint = open_checkpoint(name_or_folder)
            config = Config.from_settings(checkpoint.config)
            settings = generation_settings(checkpoint)
            settings.require({"num_beams": 1})
            generation = GenerationConfig.from_settings(settings, config.vocab_size)
            tokenizer = Tokenizer.load(checkpoint, chat=True)
            model = weights.load(checkpoint, config, precision, quantize)
        return cls(model, tokenizer, generation, place, kv_cache_tokens)

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that turns messages into text, if the model has one."""
        return self._tokenizer.template

    def warmup(self) -> None:
        """Compile now, so that `generate`, `stream` and `submit` never do, whatever they are given.

        To keep the programs few, a batch with `logprobs`, a `json_schema` or a penalty that the
        checkpoint does not have then runs on one that has all three. Its results are the same.
        """
        self._runner.warmup(self._penalizes, self._engine.prefill_chunk)
        self._grammars.warmup()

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
        min_p: float = 0.0,
        repetition_penalty: float | None = None,
        logprobs: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
    ) -> Any:
        """The `Generation` that continues `prompt`: text, token ids or chat messages.

        A list of prompts is a batch, and gives a list. A `temperature` of 0 takes the likeliest
        token. Any other draws one from the `top_k` likeliest, of those from the fewest that hold
        `top_p` of the probability, and of those from the ones at least `min_p` times as likely as
        the first. Without a `seed`, each call and row draws afresh. `stop` has strings and token
        ids that end the text. For `max_tokens` and `repetition_penalty`, None is the checkpoint's
        setting, if it has one. A full context ends the text, and a longer prompt is an error.

        `logprobs`, from 0 to 20, asks for each token's log-probability, and for those of so many
        alternatives. `tools`, in OpenAI's format, and `template_options` go to the chat template.
        With a `json_schema`, the text is a JSON value that it accepts, unless a limit or `stop`
        cuts it.

        Any thread may call this, and calls that overlap share batches. Each row gives what it would
        alone, rounding aside, and so with a `seed` the same draws. Nothing is traced for a new
        batch size, length or `top_k`.
        """
        sampling = max_tokens, temperature, top_p, top_k, seed, stop, min_p, repetition_penalty
        request = self._request(*sampling, logprobs, tools, template_options, json_schema)
        replies, sequences, is_batch = self._prepare(prompt, request, streams=False)
        list(self._engine.run(sequences))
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
        min_p: float = 0.0,
        repetition_penalty: float | None = None,
        logprobs: int | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_options: Mapping[str, Any] | None = None,
        json_schema: Mapping[str, Any] | str | None = None,
    ) -> Generator[Any, None, Any]:
        """The text of `generate`, in pieces as it comes. A batch gives lists of pieces.

        The generator's return value is what `generate` gives. It holds back what a later token
        could change: half a character, byte-fallback tokens, and what may start a stop string or a
        tool call. Closing it cancels the rest, and one that is not read pauses.
        """
        self._tokenizer.require("stream")
        sampling = max_tokens, temperature, top_p, top_k, seed, stop, min_p, repetition_penalty
        request = self._request(*sampling, logprobs, tools, template_options, json_schema)
        replies, sequences, is_batch = self._prepare(prompt, request, streams=True)

        def pieces() -> Generator[Any, None, Any]:
            reports = self._engine.run(sequences, lambda: [reply.take() for reply in replies])
            with contextlib.closing(reports):
                for news in filter(any, reports):
                    yield news if is_batch else news[0]
            return [reply.result for reply in replies] if is_batch else replies[0].result

        return pieces()

    def submit(
        self, prompt: Any, notify: Callable[[], object], *, streams: bool = False, **options: Any
    ) -> Pending:
        """Start on one prompt with the options of `generate`, and return without waiting.

        `notify` is called on the engine's thread whenever `poll()` has news: the end, or if it
        `streams`, a piece too. It must be quick, and not raise. One that is not polled pauses.
        """
        if streams:
            self._tokenizer.require("stream")
        given = _GENERATE.bind(self, prompt, **options)
        given.apply_defaults()
        request = self._request(*list(given.arguments.values())[2:])
        rows, is_batch = self._rows(prompt, request, streams)
        if is_batch:
            raise lg.ArgumentError("submit takes one prompt, not a batch")
        return Pending(self._engine, *rows[0], notify, streams)

    def token_bytes(self, token: int) -> bytes:
        """What a token spells in UTF-8, which may be only part of a character."""
        return self._grammars.token_bytes(token)

    def conforms(self, value: Any, json_schema: Mapping[str, Any] | str) -> bool:
        """Whether `generate` could have written `value` with that schema, keys in that order."""
        text = json.dumps(value, ensure_ascii=False)
        return self._grammars.for_schema(json_schema).accepts(text)

    def logits(self, tokens: Any, state: State | None = None) -> tuple[Array, State]:
        """float32 scores for the token after each of `tokens`, which are [time] or [batch, time].

        The second result may be given as `state`, any number of times, to go on from there. Each
        call therefore copies the KV cache.
        """
        return self._scorer.logits(tokens, state)

    def _prepare(
        self, prompt: Any, request: Request, *, streams: bool
    ) -> tuple[list[Reply], list[sequence.Sequence], bool]:
        """A reply for each row, the sequences that will fill them, and whether it is a batch."""
        rows, is_batch = self._rows(prompt, request, streams)
        return [x for x, _ in rows], [x for reply, x in rows if not reply.result], is_batch

    def _rows(
        self, prompt: Any, request: Request, streams: bool
    ) -> tuple[list[tuple[Reply, sequence.Sequence]], bool]:
        if request.stop_strings:
            self._tokenizer.require("a stop string")
        options = request.template_options
        prompts, is_batch = read_prompts(prompt, self._tokenizer, self._config, options)
        schema = request.json_schema
        grammar = None if schema is None else self._grammars.for_schema(schema)
        return [self._row(x, request, grammar, streams) for x in prompts], is_batch

    def _row(
        self, prompt: Prompt, request: Request, grammar: Grammar | None, streams: bool
    ) -> tuple[Reply, sequence.Sequence]:
        tokenizer, stops = self._tokenizer, list(grammar.end_tokens if grammar else ())
        # The tokenizer's end token closes a turn, and many checkpoints list only that of a text.
        if prompt.is_chat:
            stops += tokenizer.end_tokens
        params, limit = request.params_for(prompt.ids.size, stops), self._limit(prompt, request)
        tools = None if grammar else request.template_options.get("tools")
        reply = Reply(
            replace(tokenizer, cleans_up_spaces=False) if grammar else tokenizer,
            limit,
            params.stop_tokens,
            request.stop_strings,
            streams=streams,
            has_logprobs=params.logprobs is not None,
            tools=ToolParser(tools, tokenizer.decode_raw(prompt.ids[-8:].tolist()))
            if tools
            else None,
        )
        tokens, constraint = prompt.ids.tolist(), grammar and grammar.copy()
        return reply, sequence.Sequence(
            tokens, limit.tokens, reply, params, constraint, reply.is_watched
        )

    def _limit(self, prompt: Prompt, request: Request) -> Limit:
        length, room = prompt.ids.size, self._kv_cache_tokens
        limit = request.limit(length, self._config.max_position_embeddings)
        if room is None:
            return limit
        if length > room:
            raise lg.ArgumentError(f"{length} tokens are more than kv_cache_tokens, {room}")
        return min(limit, Limit(room + 1 - length, "kv_cache"), key=lambda x: x.tokens)


_GENERATE = inspect.signature(LanguageModel.generate)
