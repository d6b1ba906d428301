"""Holding a reply to a JSON schema, with llguidance."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato.models.checkpoint import optional
from legato.models.pretrained.tokenizer import Tokenizer

# As `json.dumps` writes. Free to choose, a model can fill its whole limit with white space.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}


class Grammar:
    """A schema, and how far one reply has come in it."""

    def __init__(self, matcher: Any, vocabulary: Any) -> None:
        self._matcher, self._vocabulary = matcher, vocabulary
        self.end_tokens: Sequence[int] = vocabulary.eos_tokens
        self._advance()

    def copy(self) -> Grammar:
        other = copy.copy(self)
        other._matcher = self._matcher.deep_copy()
        return other

    def allowed(self) -> np.ndarray[Any, np.dtype[np.uint32]]:
        return self._allowed

    def add(self, token: int) -> bool:
        """Whether the value is now complete."""
        if token in self.end_tokens and self._matcher.is_accepting():
            return True
        self._matcher.consume_token(token)
        self._advance()
        return bool(self._matcher.is_stopped())

    def accepts(self, text: str) -> bool:
        """Whether that is all of a value. It uses the grammar up."""
        tokens = self._vocabulary.tokenize_bytes(text.encode(errors="replace"))
        return self._matcher.try_consume_tokens(tokens) == len(tokens) and bool(
            self._matcher.is_accepting()
        )

    def _advance(self) -> None:
        self._allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)
        if self._matcher.is_error():
            # What follows the cause is the parser's state, or the grammar with line numbers.
            problem = " ".join(re.split(r"<state>|\n +1 \| ", self._matcher.get_error())[0].split())
            raise lg.ArgumentError(f"json_schema cannot be followed: {problem:.300}")


class Grammars:
    """Makes those of one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self._end_tokens = tokenizer, vocab_size, end_tokens

    def warmup(self) -> None:
        """Build the vocabulary. If that cannot be done, a request that needs it is told why."""
        if self._tokenizer.backend is not None:
            with contextlib.suppress(lg.ArgumentError, lg.DependencyError):
                self._vocabulary  # noqa: B018

    def for_schema(self, schema: Any) -> Grammar:
        self._tokenizer.require("json_schema")
        matcher = optional("llguidance").LLMatcher
        try:
            schema = json.loads(schema) if isinstance(schema, str) else schema
            if not isinstance(schema, Mapping):
                raise TypeError(f"it is a {type(schema).__name__}")
            text = json.dumps({**schema, "x-guidance": _LAYOUT}, allow_nan=False)
            text = json.dumps(json.loads(text, object_hook=_in_float64))
        except (OverflowError, RecursionError, TypeError, ValueError) as error:
            raise lg.ArgumentError(f"json_schema is not a usable JSON object: {error}") from None
        # Forced text would be tokenised, and "</s>" in a literal would become that special token.
        grammar = matcher.grammar_from_lark(
            f'%llguidance {{"no_forcing": true}}\nstart: %json {text}'
        )
        vocabulary = self._vocabulary
        return Grammar(matcher(vocabulary, grammar, log_level=0), vocabulary)

    def token_bytes(self, token: int) -> bytes:
        self._tokenizer.require("a token's text")
        # llguidance drops the byte 0xFF, with which it marks special tokens.
        is_text = token in self._tokenizer.text_ids
        return bytes(self._vocabulary.decode_bytes([token])) or b"\xff" * is_text

    @functools.cached_property
    def _vocabulary(self) -> Any:
        tokenizer = self._tokenizer
        size = max(self._vocab_size, max(tokenizer.vocab.values()) + 1)
        ends = list(dict.fromkeys([*tokenizer.end_tokens, *self._end_tokens])) or None
        try:
            return optional("llguidance").LLTokenizer(tokenizer.description, size, ends)
        except ValueError as error:
            raise lg.ArgumentError(f"json_schema cannot use this tokenizer: {error}") from None


def _in_float64(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance reads numbers so. A bound that it would loosen is tightened, and a literal that it
    could change is refused.
    """

    def exact(digits: str) -> int:
        if abs(int(digits)) > 2**53:
            raise ValueError(f"the literal {digits} is beyond 2**53")
        return 0

    json.loads(json.dumps([schema.get("const"), schema.get("enum")]), parse_int=exact)
    for key, inwards in _BOUNDS.items():
        bound = schema.get(key)
        if isinstance(bound, int) and (int(float(bound)) - bound) * inwards < 0:
            schema[key] = int(math.nextafter(bound, inwards * math.inf))
    return schema
