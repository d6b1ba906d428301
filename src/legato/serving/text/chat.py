"""`/v1/chat/completions`"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from legato.models import Generation, TokenLogprob, ToolCall
from legato.serving.errors import blaming, refusal
from legato.serving.fields import Fields, only
from legato.serving.responses import event, event_stream, json_response
from legato.serving.text import tools
from legato.serving.text.choices import Choices, Row, finite, spelt
from legato.serving.text.messages import Message
from legato.serving.text.sampling import Sampling
from legato.serving.text.tools import Function, NamedChoice, Tool

_Lacking = Annotated[Any, only()]


class _Schema(Fields):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")
    strict: bool | None = None


class _Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @property
    def definition(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != bool(self.json_schema):
            problem = 'it is required with the type "json_schema", and allowed with no other'
            raise refusal("response_format.json_schema", problem)
        if self.json_schema:
            return self.json_schema.definition or {}
        return {"type": "object"} if self.type == "json_object" else None


class _Body(Sampling):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    response_format: _Format | None = None
    tools: Annotated[list[Tool], Field(max_length=128)] | None = None
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    #: vLLM's, as for `enable_thinking`.
    chat_template_kwargs: dict[str, Any] | None = None
    store: Annotated[bool | None, only(False)] = None
    modalities: Annotated[list[str] | None, only(["text"])] = None
    service_tier: Annotated[str | None, only("auto", "default")] = None
    verbosity: Annotated[str | None, only("medium")] = None
    audio: _Lacking = None
    function_call: _Lacking = None
    functions: _Lacking = None
    moderation: _Lacking = None
    reasoning_effort: _Lacking = None
    web_search_options: _Lacking = None
    #: These change no answer, and are not kept.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    prompt_cache_options: _Lacking = None
    prompt_cache_retention: Annotated[str | None, only("in_memory")] = None


async def chat_completions(request: Request) -> Response:
    return await _Chat(request, _Body.read(await request.body())).response()


class _Chat:
    def __init__(self, request: Request, body: _Body) -> None:
        self._body, self._messages = body, [x.for_template() for x in body.messages]
        self._tools = [] if body.tool_choice == "none" else body.tools or []
        self._required = tools.required(self._tools, body.tool_choice)
        self._schema = body.response_format.definition if body.response_format else None
        if body.top_logprobs and not body.logprobs:
            raise refusal("top_logprobs", "it needs logprobs")
        if self._schema is not None and self._tools and not self._required:
            raise refusal("response_format", "with tools, it needs a tool_choice other than auto")
        if self._schema is not None and not self._required and body.options(0)["stop"]:
            raise refusal("stop", "it could cut the JSON of a response_format short")
        fields = {
            "json_schema": "tools" if self._tools else "response_format",
            "template_options": "chat_template_kwargs",
            "place for tools": "tools",
            "stop string": "stop",
            "": "messages",
        }
        self._choices = Choices(request, body.model, fields)

    async def response(self) -> Response:
        body, choices, n = self._body, self._choices, self._body.n or 1
        # What a schema forces is a call, and none of it is text.
        streams = bool(body.stream and not self._required)
        started = await choices.start([self._row(k, self._required) for k in range(n)], streams, n)
        if body.stream:
            return event_stream(self._streamed(started))
        listed = []
        for number, result in enumerate(await choices.results(started)):
            calls, reason = await self._ending(number, result)
            text = "" if self._required else result.text
            message = {"role": "assistant", "content": text or (None if calls else "")}
            calling = {"tool_calls": calls} if calls else {}
            choice = self._choice(number, result.logprobs or (), reason)
            listed.append({**choice, "message": {**message, "refusal": None, **calling}})
        header = choices.header("chat.completion", "chatcmpl-")
        return json_response({**header, "choices": listed, "usage": choices.usage})

    async def _streamed(self, started: Sequence[Any]) -> AsyncIterator[str]:
        header = self._choices.header("chat.completion.chunk", "chatcmpl-")

        def chunk(
            number: int, delta: Any, found: Sequence[TokenLogprob] = (), reason: str | None = None
        ) -> str:
            return event(
                {**header, "choices": [{**self._choice(number, found, reason), "delta": delta}]}
            )

        yield "".join(chunk(n, {"role": "assistant", "content": ""}) for n in range(len(started)))
        async for number, (text, found), result in self._choices.pieces(started):
            events = chunk(number, {"content": text}, found) if text or found else ""
            if result:
                calls, reason = await self._ending(number, result)
                if calls:
                    delta = {"tool_calls": [{"index": n, **x} for n, x in enumerate(calls)]}
                    events += chunk(number, delta, result.logprobs or () if self._required else ())
                events += chunk(number, {}, (), reason)
            yield events
        yield self._choices.last_events(header, self._body.wants_usage)

    def _row(self, number: int, required: Sequence[Function]) -> Row:
        body, limit = self._body, self._body.max_completion_tokens
        # Stop strings end text, and must not cut a call.
        options = body.options(number) | ({"stop": ()} if required else {})
        return self._messages, options | {
            "max_tokens": body.max_tokens if limit is None else limit,
            "logprobs": body.top_logprobs or 0 if body.logprobs else None,
            "tools": [x.model_dump(exclude_none=True) for x in self._tools],
            "template_options": body.chat_template_kwargs,
            "json_schema": tools.call_schema(required) if required else self._schema,
        }

    async def _ending(self, number: int, result: Generation) -> tuple[list[dict[str, Any]], str]:
        """Its calls, and its finish reason."""
        calls = tools.held_calls(result) if self._required else result.tool_calls
        calls, reason = (
            calls[: 1 if self._body.parallel_tool_calls is False else None],
            result.finish_reason,
        )
        if calls and not self._required:
            held = [await self._held(number, call) for call in calls]
            reason = reason if all(held) else "length"
            calls = [call for call in held if call]
        reason = "tool_calls" if calls and reason == "stop" else reason
        return list(map(tools.call_body, calls)), reason

    async def _held(self, number: int, call: ToolCall) -> ToolCall | None:
        """One that breaks a strict schema is made again within it. None if that is cut."""
        function = next(x.function for x in self._tools if x.function.name == call.name)
        if not function.strict:
            return call
        with blaming("tools"):
            conforms = self._choices.model.conforms
            if await asyncio.to_thread(conforms, call.arguments, function.schema_of_arguments):
                return call
        again = await self._choices.again(self._row(number, [function]))
        return next(iter(tools.held_calls(again)), None)

    def _choice(
        self, number: int, found: Sequence[TokenLogprob], reason: str | None
    ) -> dict[str, Any]:
        def token(number: int, logprob: float) -> dict[str, Any]:
            model = self._choices.model
            text, spelling = spelt(model, number), list(model.token_bytes(number))
            return {"token": text, "bytes": spelling, "logprob": finite(logprob)}

        content = [
            token(x.token, x.logprob) | {"top_logprobs": [token(*y) for y in x.top.items()]}
            for x in found
        ]
        logprobs = {"content": content, "refusal": None} if self._body.logprobs else None
        return {"index": number, "logprobs": logprobs, "finish_reason": reason}
