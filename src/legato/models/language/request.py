"""Checking what a caller asks a language model for."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import legato as lg
from legato.models.arguments import require_count
from legato.models.language.config import Config
from legato.models.language.decoding import Method
from legato.models.language.tokenizer import Tokenizer

Ids: TypeAlias = np.ndarray[Any, np.dtype[np.int32]]

# Dividing by less could overflow, and would choose the same tokens.
_LEAST_TEMPERATURE = 1e-20


@dataclass(frozen=True)
class Request:
    max_tokens: int
    method: Method
    temperature: float
    top_p: float
    seed: int
    stop_tokens: frozenset[int]
    stop_strings: tuple[str, ...]

    @classmethod
    def checked(
        cls,
        vocabulary: int,
        end_tokens: Iterable[int],
        max_tokens: Any,
        temperature: Any,
        top_p: Any,
        top_k: Any,
        seed: Any,
        stop: Any,
    ) -> "Request":
        if not (isinstance(temperature, numbers.Real) and 0 <= float(temperature) < math.inf):
            raise lg.ArgumentError(f"temperature must be 0 or more, not {temperature!r}")
        if not (isinstance(top_p, numbers.Real) and 0 < float(top_p) <= 1):
            raise lg.ArgumentError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        most = vocabulary if top_k is None else min(require_count("top_k", top_k, 1), vocabulary)
        greedy, sorts = temperature == 0, most < vocabulary or top_p != 1

        stops = list(stop) if _is_list(stop) else [] if stop is None else [stop]
        strings = tuple(x for x in stops if isinstance(x, str))
        if "" in strings:
            raise lg.ArgumentError("a stop string cannot be empty")
        ids = [require_count("a stop token", x, 0) for x in stops if not isinstance(x, str)]
        return cls(
            max_tokens=require_count("max_tokens", max_tokens, 0),
            method=Method(greedy, most if sorts and not greedy else None),
            temperature=max(float(temperature), _LEAST_TEMPERATURE),
            top_p=float(top_p),
            seed=require_count("seed", seed, 0) % 2**63,
            stop_tokens=frozenset([*end_tokens, *token_ids(ids, vocabulary).tolist()]),
            stop_strings=strings,
        )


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
    if count > config.context:
        raise lg.ArgumentError(f"{count} tokens are more than the context of {config.context}")


def read_prompts(prompt: Any, tokenizer: Tokenizer, config: Config) -> tuple[list[Ids], bool]:
    """The tokens of each row, and whether `prompt` is a batch."""
    is_batch = getattr(prompt, "ndim", 0) == 2
    if isinstance(prompt, list | tuple) and prompt:
        is_batch = all(isinstance(x, str) or _is_list(x) for x in prompt)
    if is_batch and not len(prompt):
        raise lg.ArgumentError("the batch has no prompts")
    return [_read(x, tokenizer, config) for x in (prompt if is_batch else [prompt])], is_batch


def _is_list(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0 or isinstance(value, list | tuple | set | frozenset)


def _read(prompt: Any, tokenizer: Tokenizer, config: Config) -> Ids:
    if isinstance(prompt, str):
        prompt = tokenizer.encode(prompt)
    elif not _is_list(prompt):
        kind = type(prompt).__name__
        raise lg.DTypeError(f"a prompt is text, or a list of token ids or messages, not {kind}")
    elif isinstance(prompt, Sequence) and prompt and all(isinstance(x, Mapping) for x in prompt):
        prompt = tokenizer.encode_chat(prompt)
    ids = token_ids(prompt, config.vocabulary)
    if ids.ndim != 1:
        raise lg.ShapeError(f"a prompt's token ids must be [time], not {list(ids.shape)}")
    if not ids.size:
        raise lg.ArgumentError("the prompt is empty")
    require_room(config, ids.size)
    return ids
