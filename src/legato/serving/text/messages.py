"""OpenAI's messages, as chat templates want them."""

import contextlib
import json
from typing import Annotated, Any, Literal

from pydantic import Field

from legato.serving.fields import Fields, only


class _Part(Fields):
    """An image, audio or a file is refused by its type, so no URL is ever looked at."""

    type: Literal["text"]
    text: str


class _Function(Fields):
    name: str
    arguments: str
    #: This and the like below are there when a client sends a reply back as it got it.
    parsed_arguments: Any = None


class _Call(Fields):
    id: str | None = None
    type: Literal["function"] | None = None
    function: _Function
    index: int | None = None

    def for_template(self) -> dict[str, Any]:
        arguments = self.function.arguments
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments or "{}")
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


class Message(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[_Part], Field(fail_fast=True)] | None = None
    name: str | None = None
    tool_calls: Annotated[list[_Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    annotations: list[Any] | None = None
    parsed: Any = None
    audio: Annotated[Any, only()] = None
    function_call: Annotated[Any, only()] = None

    def for_template(self) -> dict[str, Any]:
        content = self.content or self.refusal or ""
        fields = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(x.text for x in content),
            "name": self.name,
            "tool_calls": [x.for_template() for x in self.tool_calls or ()] or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content,
        }
        return {name: value for name, value in fields.items() if value is not None}
