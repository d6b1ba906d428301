"""Incremental detokenisation: the text of all tokens together, at a constant cost for each."""

import codecs
import itertools
from collections.abc import Sequence

from legato.models.pretrained.tokenizer import CLEANED_UP, Tokenizer

# A token's text depends on those before it, but no further back than a character's four bytes.
_CONTEXT = 4
#: What stands for part of a character.
REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_MAY_BE_CLEANED_UP = "".join(text[:-1] for text in CLEANED_UP)


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._context: list[int] = []
        #: What is held back: text that may yet lose a space, and then the start of a character.
        self._spaced = self._partial = ""
        #: Byte fallback decodes a run of bytes as one, and one bad byte spoils it all. So the run
        #: is held back until it ends. Its characters so far are None once it is spoilt.
        self._run: list[int] = []
        self._run_text: list[str] | None = []
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    def add(self, *tokens: int) -> str:
        """The text that `tokens` make final. Several cost about as much as one."""
        kept = [token for token in tokens if token in self._tokenizer.text_ids]
        end = len(kept)
        while end and kept[end - 1] in self._tokenizer.byte_ids:
            end -= 1
        text = self._add_text(kept[:end]) if end else ""
        for token in kept[end:]:
            self._add_byte(token)
        return text

    def _add_text(self, new: list[int]) -> str:
        tokenizer, tokens = self._tokenizer, [*self._context, *self._run, *new]
        known = len(tokenizer.decode_raw(self._context)) - len(self._partial)
        text = self._spaced + tokenizer.decode_raw(tokens)[known:]
        self._context, self._run, self._run_text = tokens[-_CONTEXT:], [], []
        self._utf8.reset()

        whole = text.removesuffix(REPLACEMENT)
        final = whole.rstrip(_MAY_BE_CLEANED_UP) if tokenizer.cleans_up_spaces else whole
        self._spaced, self._partial = whole[len(final) :], text[len(whole) :]
        return tokenizer.clean_up(final)

    def pending(self, count: int) -> str:
        """What is held back, as it stands now. Of a run of bytes, the last `count` characters."""
        if self._run_text is None or self._utf8.getstate()[0]:
            run = REPLACEMENT * min(count, len(self._run))
        else:
            run = "".join(self._run_text[-count:])
        return self._tokenizer.clean_up(self._spaced + self._partial + run)

    def _add_byte(self, token: int) -> None:
        self._run.append(token)
        if self._run_text is not None:
            try:
                self._run_text += self._utf8.decode(bytes([self._tokenizer.byte_ids[token]]))
            except UnicodeDecodeError:
                self._run_text = None


def decode_groups(tokenizer: Tokenizer, groups: Sequence[Sequence[int]]) -> list[str]:
    """The text of all the tokens, cut by group. A character goes with the one that ends it."""
    text = tokenizer.decode([token for group in groups for token in group])
    detokenizer, final, cuts = Detokenizer(tokenizer), 0, [0]
    for group in groups:
        final += len(detokenizer.add(*group))
        pending = detokenizer.pending(len(text))
        cuts.append(max(cuts[-1], final + len(pending) * text.startswith(pending, final)))
    cuts[-1] = len(text)
    return [text[start:end] for start, end in itertools.pairwise(cuts)]
