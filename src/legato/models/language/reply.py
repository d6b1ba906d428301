"""Following one row's tokens as they come: where it ends, and how much of its text is certain."""

from collections.abc import Iterable
from dataclasses import dataclass

from legato.models.language.request import Request
from legato.models.language.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What a language model added to a prompt."""

    #: Up to the stop string, if there was one. It is empty for a model without a tokenizer.
    text: str
    #: Without the stop token, but with those that spell a stop string.
    tokens: list[int]
    #: "stop" for a stop token or string, and "length" for `max_tokens` or a full context.
    finish_reason: str


class Reply:
    def __init__(self, tokenizer: Tokenizer, request: Request, limit: int) -> None:
        self._tokenizer, self._request, self.limit = tokenizer, request, limit
        self._tokens: list[int] = []
        self._text = ""
        self._taken = 0
        self.finish_reason = "" if limit else "length"

    def extend(self, tokens: Iterable[int]) -> None:
        if self.finish_reason:
            return
        for token in tokens:
            if token in self._request.stop_tokens:
                self.finish_reason = "stop"
                break
            self._tokens.append(token)
            if len(self._tokens) == self.limit:
                self.finish_reason = "length"
                break
        # A token's text depends on its neighbours, so all are decoded again.
        self._text = self._tokenizer.decode(self._tokens)
        if self._stops_in(self._text):
            # Go back to the token that completed it, so that launches leave no mark.
            while self._stops_in(shorter := self._tokenizer.decode(self._tokens[:-1])):
                self._tokens, self._text = self._tokens[:-1], shorter
            self._text, self.finish_reason = self._text[: min(self._stops_in(self._text))], "stop"

    def take(self) -> str:
        """The text that is new since the last call, and that no later token can change."""
        text = self._text
        if not self.finish_reason:
            # This is what the first bytes of a character decode to.
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
            stops = self._request.stop_strings
            begun = (n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))
            text = text[: len(text) - max(begun, default=0)]
        piece = text[self._taken :]
        self._taken += len(piece)
        return piece

    def result(self) -> Generation:
        return Generation(text=self._text, tokens=self._tokens, finish_reason=self.finish_reason)

    def _stops_in(self, text: str) -> list[int]:
        return [text.index(stop) for stop in self._request.stop_strings if stop in text]
