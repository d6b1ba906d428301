"""The replies of one request, from their start until each has ended."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.requests import Request

import legato as lg
from legato.models import Generation, LanguageModel
from legato.models.language.pending import Pending, Piece
from legato.serving.admission import at_end
from legato.serving.errors import refusal
from legato.serving.responses import event, new_id
from legato.serving.service import Service, on_this_loop

#: A prompt, and the options of `generate`.
Row = tuple[Any, dict[str, Any]]
# What OpenAI gives for a token that could not occur, as JSON has no infinity.
_LEAST_LOGPROB = -9999.0


class Choices:
    """`fields` has the field to blame for each word that may be in a model's error, and for ""."""

    def __init__(self, request: Request, name: str | None, fields: dict[str, str]) -> None:
        self._service, self._fields = Service.of(request), fields
        self._name, self.model = self._service.catalog.language_model(name)
        self._news, self._is_cancelled = asyncio.Event(), False
        self._notify = on_this_loop(self._news.set)
        self._pending: list[Pending] = []
        self._prompt_tokens = self._completion_tokens = 0
        at_end(request, self._cancel)

    def header(self, kind: str, prefix: str) -> dict[str, Any]:
        created = int(time.time())
        return {"id": new_id(prefix), "object": kind, "created": created, "model": self._name}

    async def start(self, rows: Sequence[Row], streams: bool, per_prompt: int = 1) -> list[Pending]:
        """Tokenising a long prompt, or compiling a schema, would hold up the event loop."""
        started = await asyncio.to_thread(lambda: [self._submit(*x, streams) for x in rows])
        self._prompt_tokens += sum(x.prompt_tokens for x in started[::per_prompt])
        return started

    async def pieces(
        self, started: Sequence[Pending]
    ) -> AsyncIterator[tuple[int, Piece, Generation | None]]:
        """Each one's number and what is new of it, with its result at its end."""
        waiting = dict(enumerate(started))
        while waiting:
            self._news.clear()
            for number, pending in list(waiting.items()):
                piece = pending.poll()
                if pending.result:
                    del waiting[number]
                    self._completion_tokens += len(pending.result.tokens)
                if piece.text or piece.logprobs or pending.result:
                    yield number, piece, pending.result
            if waiting:
                await self._news.wait()

    async def results(self, started: Sequence[Pending]) -> list[Generation]:
        found = {n: result async for n, _, result in self.pieces(started) if result}
        return [found[n] for n in range(len(started))]

    async def again(self, row: Row) -> Generation:
        """A further reply, which is not counted as usage."""
        counts = self._prompt_tokens, self._completion_tokens
        (result,) = await self.results(await self.start([row], streams=False))
        self._prompt_tokens, self._completion_tokens = counts
        self._news.set()
        return result

    @property
    def usage(self) -> dict[str, int]:
        prompt, completion = self._prompt_tokens, self._completion_tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": completion}
        return counts | {"total_tokens": prompt + completion}

    def last_events(self, header: dict[str, Any], wants_usage: bool) -> str:
        usage = event({**header, "choices": [], "usage": self.usage}) if wants_usage else ""
        return usage + "data: [DONE]\n\n"

    def _submit(self, prompt: Any, options: dict[str, Any], streams: bool) -> Pending:
        if self._is_cancelled:
            raise lg.Error("the request has ended")
        try:
            pending = self.model.submit(prompt, self._notify, streams=streams, **options)
        except (lg.ArgumentError, lg.DTypeError, lg.ShapeError) as error:
            text = error.message
            field = next(field for word, field in self._fields.items() if word in text)
            code = "context_length_exceeded" if "the context of" in text else "invalid_value"
            raise refusal(field, text, code) from None
        self._pending.append(pending)
        if self._is_cancelled:
            pending.cancel()
        return pending

    def _cancel(self) -> None:
        self._is_cancelled = True
        for pending in list(self._pending):
            if not pending.result:
                pending.cancel()
        tokens = self._service.metrics.tokens
        tokens.labels(self._name, "prompt").inc(self._prompt_tokens)
        tokens.labels(self._name, "completion").inc(self._completion_tokens)


def spelt(model: LanguageModel, token: int) -> str:
    return model.token_bytes(token).decode(errors="replace")


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _LEAST_LOGPROB
