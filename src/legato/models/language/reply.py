"""Following one row's tokens as they come: where it ends, and how much of its text is certain."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from legato.generation.sequence import TokenLogprob
from legato.models.language.sampling_params import Limit
from legato.models.language.tool_calls import ToolCall, ToolParser
from legato.models.pretrained.detokenizer import Detokenizer
from legato.models.pretrained.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Generation:
    """What a language model added to a prompt."""

    #: Up to the stop string, if there was one, and without tool calls. It is empty for a model
    #: without a tokenizer.
    text: str
    #: Without the stop token, but with those that spell a stop string.
    tokens: list[int]
    #: "stop" for a stop token or string, and "length" for a limit.
    finish_reason: str
    #: That limit: "max_tokens", "context", "kv_cache", or the checkpoint's "max_new_tokens" or
    #: "max_length".
    cut_by: str | None = None
    #: One for each of `tokens`, if they were asked for.
    logprobs: list[TokenLogprob] | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)


class Reply:
    def __init__(
        self,
        tokenizer: Tokenizer,
        limit: Limit,
        stop_tokens: Collection[int],
        stop_strings: Sequence[str],
        *,
        streams: bool,
        has_logprobs: bool = False,
        tools: ToolParser | None = None,
    ) -> None:
        self._limit, self._stop_tokens = limit, stop_tokens
        self._tokenizer, self._stop_strings = tokenizer, stop_strings
        self._longest_stop = max(map(len, stop_strings), default=0)
        #: Whether the text is needed as it comes, and not only at the end.
        self.is_watched = streams or bool(stop_strings)
        self._detokenizer = Detokenizer(tokenizer)
        self._tokens: list[int] = []
        self._logprobs: list[TokenLogprob] | None = [] if has_logprobs else None
        self._tools = tools
        #: Final text that was not taken yet, and then what may be the start of a stop string.
        self._ready: list[str] = []
        self._held = ""
        self._taken = self._logprobs_taken = self._decoded = 0
        self.result: Generation | None = None
        if not limit.tokens:
            self.end(limit.name)

    def add(self, token: int, logprob: TokenLogprob | None = None) -> bool:
        """Whether that was the last."""
        if token in self._stop_tokens:
            self.end(None)
            return True
        self._tokens.append(token)
        if logprob and self._logprobs is not None:
            self._logprobs.append(logprob)
        if self._stop_strings and self._completes_stop_string():
            self.end(None)
        elif len(self._tokens) == self._limit.tokens:
            self.end(self._limit.name)
        return self.result is not None

    def end(self, cut_by: str | None) -> None:
        text = self._tokenizer.decode(self._tokens)
        if stops := self._stops_in(text):
            text, cut_by = text[: min(stops)], None
        text, calls = self._tools.split(text) if self._tools else (text, [])
        self.result = Generation(
            text=text,
            tokens=self._tokens,
            finish_reason="length" if cut_by else "stop",
            cut_by=cut_by,
            logprobs=self._logprobs,
            tool_calls=calls,
        )

    def take(self) -> str:
        """The text that is new since the last call, and that no later token can change."""
        if not self.result and self._decoded < len(self._tokens):
            self._decode()
        piece = self.result.text[self._taken :] if self.result else "".join(self._ready)
        self._ready.clear()
        self._taken += len(piece)
        return piece

    def take_logprobs(self) -> list[TokenLogprob]:
        """Those that are new since the last call."""
        new = (self._logprobs or [])[self._logprobs_taken :]
        self._logprobs_taken += len(new)
        return new

    def _decode(self) -> str:
        """The text that was held back, and that of the new tokens."""
        text = self._held + self._detokenizer.add(*self._tokens[self._decoded :])
        stops, self._decoded = self._stop_strings, len(self._tokens)
        begun = (n for stop in stops for n in range(len(stop)) if text.endswith(stop[:n]))
        cut = len(text) - max(begun, default=0)
        self._ready.append(self._tools.before_calls(text[:cut]) if self._tools else text[:cut])
        self._held = text[cut:]
        return text

    def _completes_stop_string(self) -> bool:
        text = self._decode() + self._detokenizer.pending(self._longest_stop)
        # Pending text is a guess, so the whole text has the last word.
        return bool(self._stops_in(text) and self._stops_in(self._tokenizer.decode(self._tokens)))

    def _stops_in(self, text: str) -> list[int]:
        return [text.index(stop) for stop in self._stop_strings if stop in text]
