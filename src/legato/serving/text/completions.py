"""`/v1/completions`"""

from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any

from pydantic import Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from legato.models import Generation, LanguageModel, TokenLogprob
from legato.serving.errors import refusal
from legato.serving.fields import only
from legato.serving.responses import event, event_stream, json_response
from legato.serving.text.choices import Choices, finite, spelt
from legato.serving.text.sampling import MAX_CHOICES, Sampling

_Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]


class _Body(Sampling):
    prompt: str | Annotated[list[str | _Tokens], Field(fail_fast=True)] | _Tokens
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool | None = None
    best_of: int | None = None
    suffix: Annotated[str | None, only("")] = None

    @property
    def prompts(self) -> list[Any]:
        given = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else list(given)


async def completions(request: Request) -> Response:
    body = _Body.read(await request.body())
    prompts, n = body.prompts, body.n or 1
    if len(prompts) * n > MAX_CHOICES:
        raise refusal("prompt", f"a request may have at most {MAX_CHOICES} choices in all")
    if body.best_of not in (None, n):
        raise refusal("best_of", "this server does not support it, other than equal to n")
    if body.echo and body.logprobs is not None:
        raise refusal("echo", "this server gives no log-probabilities of a prompt")
    if body.echo and not all(isinstance(x, str) for x in prompts):
        raise refusal("echo", "it needs a prompt of text")
    choices = Choices(request, body.model, {"stop string": "stop", "": "prompt"})
    rows = [(x, body.options(k) | {"logprobs": body.logprobs}) for x in prompts for k in range(n)]
    started = await choices.start(rows, bool(body.stream), n)
    header = choices.header("text_completion", "cmpl-")
    echoes = [x if body.echo else "" for x, _ in rows]
    offsets = [len(x) if isinstance(x, str) else 0 for x, _ in rows]

    def choice(
        number: int, text: str, found: Sequence[TokenLogprob], result: Generation | None
    ) -> dict[str, Any]:
        logprobs = None
        if body.logprobs is not None:
            logprobs, offsets[number] = _logprobs(choices.model, found, offsets[number])
        text, echoes[number] = echoes[number] + text, ""
        reason = result and result.finish_reason
        return {"index": number, "text": text, "logprobs": logprobs, "finish_reason": reason}

    async def streamed() -> AsyncIterator[str]:
        async for number, piece, result in choices.pieces(started):
            yield event({**header, "choices": [choice(number, *piece, result)]})
        yield choices.last_events(header, body.wants_usage)

    if body.stream:
        return event_stream(streamed())
    results = enumerate(await choices.results(started))
    listed = [choice(number, x.text, x.logprobs or (), x) for number, x in results]
    return json_response({**header, "choices": listed, "usage": choices.usage})


def _logprobs(
    model: LanguageModel, found: Sequence[TokenLogprob], offset: int
) -> tuple[dict[str, Any], int]:
    """With the offset of the text that follows."""
    tokens, offsets = [spelt(model, x.token) for x in found], []
    for x in found:
        offsets.append(offset)
        # A character counts at its first byte.
        offset += sum(byte & 0xC0 != 0x80 for byte in model.token_bytes(x.token))
    # Parts of characters are all spelt alike, and the likeliest must be the one that stays.
    tops = [reversed([*x.top.items(), (x.token, x.logprob)]) for x in found]
    top = [{spelt(model, token): finite(value) for token, value in each} for each in tops]
    values = [finite(x.logprob) for x in found]
    table = {"tokens": tokens, "token_logprobs": values, "text_offset": offsets}
    return {**table, "top_logprobs": top}, offset
