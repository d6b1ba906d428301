"""Checking what a caller asks a language model for."""

import math
import numbers
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import legato as lg
from legato.generation.sampling import MAX_LOGPROBS, SamplingParams
from legato.models.arguments import require_count
from legato.models.language.config import NO_LIMIT, Config
from legato.models.language.tool_calls import checked_tools
from legato.models.pretrained.generation_config import GenerationConfig
from legato.models.pretrained.tokenizer import Tokenizer

Ids: TypeAlias = np.ndarray[Any, np.dtype[np.int32]]

# Any more would overflow float32, and draw the same tokens.
_MAX_TEMPERATURE = 1e38
# With no context to fill, a text that repeats itself would never end.
_DEFAULT_MAX_TOKENS = 8192


class Prompt(NamedTuple):
    ids: Ids
    is_chat: bool


class Limit(NamedTuple):
    """The most tokens that a row may generate, and the setting that says so."""

    tokens: int
    name: str


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of a call."""

    generation: GenerationConfig
    max_tokens: int | None
    #: Without what differs from row to row.
    params: SamplingParams
    seed: int | None
    stop_strings: tuple[str, ...]
    #: The variables of the chat template, with any "tools".
    template_options: Mapping[str, Any]
    json_schema: Any

    @classmethod
    def checked(
        cls,
        vocabulary: int,
        generation: GenerationConfig,
        max_tokens: Any,
        temperature: Any,
        top_p: Any,
        top_k: Any,
        seed: Any,
        stop: Any,
        min_p: Any,
        repetition_penalty: Any,
        logprobs: Any,
        tools: Any,
        template_options: Any,
        json_schema: Any,
    ) -> "Request":
        if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
            raise lg.ArgumentError(f"temperature must be 0 or more, not {temperature!r}")
        if not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
            raise lg.ArgumentError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        if not (isinstance(min_p, numbers.Real) and 0 <= float(min_p) <= 1):
            raise lg.ArgumentError(f"min_p must be from 0 to 1, not {min_p!r}")
        penalty = (
            generation.repetition_penalty if repetition_penalty is None else repetition_penalty
        )
        if not (isinstance(penalty, numbers.Real) and 1e-20 < float(penalty) < 1e38):
            raise lg.ArgumentError(f"repetition_penalty must be above 0, not {penalty!r}")
        if logprobs is not None and require_count("logprobs", logprobs, 0) > MAX_LOGPROBS:
            raise lg.ArgumentError(f"logprobs must be at most {MAX_LOGPROBS}, not {logprobs}")

        stops = list(stop) if _is_list(stop) else [] if stop is None else [stop]
        strings = tuple(x for x in stops if isinstance(x, str))
        if "" in strings:
            raise lg.ArgumentError("a stop string cannot be empty")
        ids = [require_count("a stop token", x, 0) for x in stops if not isinstance(x, str)]
        params = SamplingParams(
            temperature=min(float(temperature), _MAX_TEMPERATURE),
            top_k=None if top_k is None else require_count("top_k", top_k, 1),
            top_p=float(top_p),
            min_p=float(min_p),
            repetition_penalty=float(penalty),
            logprobs=None if logprobs is None else int(logprobs),
            stop_tokens=frozenset(
                [*generation.eos_token_ids, *token_ids(ids, vocabulary).tolist()]
            ),
        )
        return cls(
            generation=generation,
            max_tokens=None if max_tokens is None else require_count("max_tokens", max_tokens, 0),
            params=params,
            seed=None if seed is None else require_count("seed", seed, 0) % 2**63,
            stop_strings=generation.stop_strings + strings,
            template_options=_template_options(template_options, tools),
            json_schema=json_schema,
        )

    def params_for(self, length: int, more_stops: Iterable[int]) -> SamplingParams:
        """For a prompt of `length` tokens."""
        least = self.generation.min_new_tokens
        return replace(
            self.params,
            seed=secrets.randbits(63) if self.seed is None else self.seed,
            min_tokens=self.generation.min_length - length if least is None else least,
            stop_tokens=self.params.stop_tokens.union(more_stops),
        )

    def limit(self, length: int, context: int) -> Limit:
        """For a prompt of `length` tokens. The caller's limit replaces the checkpoint's."""
        # The last token is never read, so it needs no place in the context.
        limits, generation = [Limit(context + 1 - length, "context")], self.generation
        if self.max_tokens is not None:
            limits.append(Limit(self.max_tokens, "max_tokens"))
        elif generation.max_new_tokens is not None:
            limits.append(Limit(generation.max_new_tokens, "max_new_tokens"))
        elif generation.max_length is not None:
            if length >= generation.max_length:
                raise lg.ArgumentError(
                    f"a prompt of {length} tokens fills the model's max_length of "
                    f"{generation.max_length}; give max_tokens"
                )
            limits.append(Limit(generation.max_length - length, "max_length"))
        elif context == NO_LIMIT:
            limits.append(Limit(_DEFAULT_MAX_TOKENS, "max_tokens"))
        return min(limits)


def _template_options(options: Any, tools: Any) -> dict[str, Any]:
    options = {} if options is None else options
    if not (isinstance(options, Mapping) and all(isinstance(name, str) for name in options)):
        raise lg.DTypeError(f"template_options must be a dict of names, not {options!r:.60}")
    if "messages" in options or "tools" in options:
        raise lg.ArgumentError("template_options cannot set messages or tools; give them directly")
    return {**options, **({"tools": tools} if (tools := checked_tools(tools)) else {})}


def token_ids(tokens: Any, vocabulary: int) -> Ids:
    try:
        ids = np.asarray(tokens)
    except ValueError:
        raise lg.ShapeError("the rows of token ids must be equally long") from None
    if ids.size and ids.dtype.kind not in "iu":
        raise lg.DTypeError(f"token ids must be integers, not {tokens!r:.60}")
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise lg.ArgumentError(f"token {outside[0]} is outside the vocabulary of {vocabulary}")
    return ids.astype(np.int32)


def require_room(config: Config, count: int) -> None:
    if count > (most := config.max_position_embeddings):
        raise lg.ArgumentError(f"{count} tokens are more than the context of {most}")


def read_prompts(
    prompt: Any, tokenizer: Tokenizer, config: Config, options: Mapping[str, Any]
) -> tuple[list[Prompt], bool]:
    """Each row, and whether `prompt` is a batch. `options` are for the chat template."""
    is_batch = getattr(prompt, "ndim", 0) == 2
    if isinstance(prompt, list | tuple) and prompt:
        is_batch = all(isinstance(x, str) or _is_list(x) for x in prompt)
    if is_batch and not len(prompt):
        raise lg.ArgumentError("the batch has no prompts")
    rows = prompt if is_batch else [prompt]
    return [_read(x, tokenizer, config, options) for x in rows], is_batch


def _is_list(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 or isinstance(value, list | tuple | set | frozenset)


def _read(prompt: Any, tokenizer: Tokenizer, config: Config, options: Mapping[str, Any]) -> Prompt:
    is_chat, most = False, config.max_position_embeddings
    if isinstance(prompt, str):
        prompt = tokenizer.encode(prompt, most=most)
    elif not _is_list(prompt):
        kind = type(prompt).__name__
        raise lg.DTypeError(f"a prompt is text, or a list of token ids or messages, not {kind}")
    elif isinstance(prompt, Sequence) and prompt and all(isinstance(x, Mapping) for x in prompt):
        prompt, is_chat = tokenizer.encode_chat(prompt, most, **options), True
    if options and not is_chat:
        raise lg.ArgumentError("tools and template_options need a prompt of chat messages")
    ids = token_ids(prompt, config.vocab_size)
    if ids.ndim != 1:
        raise lg.ShapeError(f"a prompt's token ids must be [time], not {list(ids.shape)}")
    if not ids.size:
        raise lg.ArgumentError("the prompt is empty")
    require_room(config, ids.size)
    return Prompt(ids, is_chat)
