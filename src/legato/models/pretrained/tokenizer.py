"""Text and chat messages to tokens, and back."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import legato as lg
from legato.models.checkpoint import Checkpoint, optional
from legato.models.pretrained import chat_template
from legato.models.pretrained.tokenizer_files import read_tokenizer

_BYTE = re.compile("<0x([0-9A-Fa-f]{2})>")
#: What clean_up_tokenization_spaces takes the spaces out of, in order.
CLEANED_UP = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")

# More than most text has, and more tokens than can differ because a text was cut.
_CHARACTERS_PER_TOKEN, _TOKENS_AT_A_CUT = 6, 256


@dataclass(frozen=True, kw_only=True, repr=False)
class Tokenizer:
    """With no arguments, that of a model which has none, and works on token ids."""

    #: Of the package tokenizers.
    backend: Any = None
    vocab: Mapping[str, int] = field(default_factory=dict)
    #: The text of each special token, by a name such as eos_token.
    specials: Mapping[str, str] = field(default_factory=dict)
    template: str | None = None
    #: Gives the template for tools, if that is another. Looking for it may need the network.
    tool_template: Callable[[], str | None] = lambda: None
    #: As in tokenizer.json.
    description: str = ""
    #: The ids that decoding does not skip, as it does special and unknown ones.
    text_ids: frozenset[int] = frozenset()
    #: The byte of each token that is decoded by byte fallback.
    byte_ids: Mapping[int, int] = field(default_factory=dict)
    cleans_up_spaces: bool = False
    #: Keyword arguments for the backend's `encode`.
    encode_options: Mapping[str, bool] = field(default_factory=dict)

    @classmethod
    def load(cls, checkpoint: Checkpoint, *, chat: bool = False) -> Tokenizer:
        """`chat` says whether to look for a chat template too."""
        settings = checkpoint.settings("tokenizer_config.json", required=False)
        files = read_tokenizer(checkpoint, settings)
        if files is None:
            return cls()
        description, splits = files.description, settings.flag("split_special_tokens")
        tokenizers, text = optional("tokenizers"), json.dumps(description)
        try:
            backend = tokenizers.Tokenizer.from_str(text)
            # From 1.0, only a compiled one encodes and decodes. transformers still needs 0.x.
            if hasattr(backend, "compile"):
                backend, options = backend.compile(), {"encode_special_tokens": splits}
            else:
                backend.encode_special_tokens, options = splits, {}
        except Exception as error:  # It raises nothing more specific.
            source = files.source.replace("vocab.json", "vocab.json and merges.txt")
            # The place is one in the description, not in the file.
            raise checkpoint.invalid(source, str(error).partition(" at line ")[0]) from None

        skipped = {token["id"] for token in description["added_tokens"] if token["special"]}
        pieces = files.vocab if "'ByteFallback'" in repr(description.get("decoder")) else {}
        cleans_up = settings.flag("clean_up_tokenization_spaces") and (
            "merges" not in description["model"]
            or settings.flag(
                "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
            )
        )
        return cls(
            backend=backend,
            vocab=files.vocab,
            specials=files.specials,
            template=chat_template.read(checkpoint, settings) if chat else None,
            tool_template=functools.cache(
                lambda: chat_template.read(checkpoint, settings, "tool_use")
            ),
            description=text if chat else "",
            text_ids=frozenset(files.vocab.values()) - skipped,
            byte_ids={n: int(m[1], 16) for x, n in pieces.items() if (m := _BYTE.fullmatch(x))},
            cleans_up_spaces=cleans_up,
            encode_options=options,
        )

    @property
    def end_tokens(self) -> list[int]:
        """Its `eos_token`, if it has one."""
        return [self.vocab[end]] if (end := self.specials.get("eos_token")) else []

    def require(self, purpose: str) -> None:
        if self.backend is None:
            raise lg.ArgumentError(f"the model has no tokenizer.json, which {purpose} needs")

    def encode(self, text: str, *, add_specials: bool = True, most: int | None = None) -> list[int]:
        """A text with far more than `most` tokens is refused once its start shows that."""
        self.require("a prompt of text")
        length = most and _CHARACTERS_PER_TOKEN * most
        while most and length and length < len(text):
            ids = self.encode(text[:length], add_specials=add_specials)
            if len(ids) > most + _TOKENS_AT_A_CUT:
                raise lg.ArgumentError(f"the prompt has more tokens than the context of {most}")
            length *= 2
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise lg.ArgumentError(f"the prompt is not valid Unicode: {error}") from None
        options = {"add_special_tokens": add_specials, **self.encode_options}
        try:
            return list(self.backend.encode(text, **options).ids)
        except Exception as error:  # As for a word that is unknown, with no token for such.
            raise lg.ArgumentError(f"the model's tokenizer failed: {error}") from None

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], most: int | None = None, /, **options: Any
    ) -> list[int]:
        """The tokens of a conversation, up to where the assistant's answer starts.

        `options`, such as `tools`, are variables of the template.
        """
        tools = options.get("tools")
        if (template := (tools and self.tool_template()) or self.template) is None:
            raise lg.ArgumentError(
                'the model has no chat template, or none named "default"; give it text or token ids'
            )
        if tools and "tools" not in template:
            raise lg.ArgumentError("the model's chat template has no place for tools")
        text = chat_template.render(template, messages, {**self.specials, **options})
        return self.encode(text, add_specials=False, most=most)

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of `tokens`, without the special ones."""
        return self.clean_up(self.decode_raw(tokens))

    def decode_raw(self, tokens: Sequence[int]) -> str:
        kept = [token for token in tokens if token in self.text_ids]
        return str(self.backend.decode(kept)) if kept else ""

    def clean_up(self, text: str) -> str:
        for spaced in CLEANED_UP if self.cleans_up_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text
