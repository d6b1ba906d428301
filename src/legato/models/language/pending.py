"""A reply that is under way, for a caller that must not wait, such as an event loop."""

from collections.abc import Callable
from typing import NamedTuple

from legato.generation.engine import Engine
from legato.generation.sequence import Call, Sequence, TokenLogprob
from legato.models.language.reply import Generation, Reply


class Piece(NamedTuple):
    text: str
    logprobs: list[TokenLogprob]


class Pending:
    """Get one from `LanguageModel.submit`."""

    def __init__(
        self,
        engine: Engine,
        reply: Reply,
        sequence: Sequence,
        notify: Callable[[], object],
        streams: bool,
    ) -> None:
        self._engine, self._reply, self.prompt_tokens = engine, reply, sequence.prompt_length
        #: What `generate` would give, once `poll` has given all else.
        self.result: Generation | None = None
        report = (lambda: Piece(reply.take(), reply.take_logprobs())) if streams else None
        self._call = Call(1, report, notify)
        if reply.result:
            self._call.tell(None)
        else:
            engine.submit([sequence], self._call)

    def poll(self) -> Piece:
        """What is new of a stream, without waiting. It raises if generating failed."""
        text, logprobs = "", list[TokenLogprob]()
        for event in self._engine.poll(self._call):
            if isinstance(event, BaseException):
                raise event
            if event is None:
                self.result = self._reply.result
            else:
                text += event.text
                logprobs += event.logprobs
        return Piece(text, logprobs)

    def cancel(self) -> None:
        self._call.is_cancelled = True
        self._engine.poll(self._call)
