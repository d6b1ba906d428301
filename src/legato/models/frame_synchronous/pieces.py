"""The text of each token."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from legato.models.pretrained.detokenizer import REPLACEMENT, decode_groups
from legato.models.pretrained.tokenizer import Tokenizer
from legato.speech.scripts import ends_sentence


@dataclass(frozen=True)
class Pieces:
    #: What each token adds to a text. A space starts a word.
    texts: Sequence[str]
    #: It joins the tokens that are only part of a character.
    tokenizer: Tokenizer | None = None

    @classmethod
    def of_tokenizer(cls, tokenizer: Tokenizer, size: int, blank: int) -> Pieces:
        # The first token of a text loses its space, so each is decoded after another.
        texts, decode = [""] * size, tokenizer.decode_raw
        known = sorted(n for n in tokenizer.text_ids if n < size and n != blank)
        first = next(([n] for n in known if decode([n]).isalnum()), [])
        skipped = len(decode(first))
        for token in known:
            texts[token] = decode([*first, token])[skipped:]
        return cls(texts, tokenizer if any(REPLACEMENT in text for text in texts) else None)

    @functools.cached_property
    def has_punctuation(self) -> bool:
        return any(ends_sentence(text, "") for text in self.texts)

    def of(self, tokens: Sequence[int]) -> list[str]:
        """Each one's share of their text."""
        texts = [self.texts[token] for token in tokens]
        if self.tokenizer and REPLACEMENT in "".join(texts):
            return decode_groups(self.tokenizer, [[token] for token in tokens])
        return texts
