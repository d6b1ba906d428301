"""The tools of a chat. A call that is required, or `strict`, is held to its schema."""

import json
from collections.abc import Sequence
from typing import Any, Literal

from legato.models import Generation, ToolCall
from legato.serving.errors import refusal
from legato.serving.fields import Fields
from legato.serving.responses import new_id

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    @property
    def schema_of_arguments(self) -> dict[str, Any]:
        return {"type": "object", **(self.parameters or _NO_PARAMETERS)}


class Tool(Fields):
    type: Literal["function"]
    function: Function


class _Name(Fields):
    name: str


class NamedChoice(Fields):
    type: Literal["function"]
    function: _Name


def required(tools: Sequence[Tool], choice: str | NamedChoice | None) -> list[Function]:
    """Those of which one must be called."""
    functions = [x.function for x in tools]
    if isinstance(choice, NamedChoice):
        functions = [x for x in functions if x.name == choice.function.name]
    elif choice != "required":
        return []
    if not functions:
        raise refusal("tool_choice", "tools has no such function")
    return functions


def call_schema(functions: Sequence[Function]) -> dict[str, Any]:
    """Each has an `$id`, so that its references keep their meaning within the whole."""
    calls = [
        {
            "type": "object",
            "properties": {
                "name": {"const": x.name},
                "arguments": _identified(x.schema_of_arguments, f"urn:tool:{number}"),
            },
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for number, x in enumerate(functions)
    ]
    return {"anyOf": calls}


def _identified(schema: dict[str, Any], name: str) -> dict[str, Any]:
    """Without its draft, as the fourth knows no `$id`."""
    return {key: value for key, value in schema.items() if key != "$schema"} | {"$id": name}


def held_calls(result: Generation) -> list[ToolCall]:
    """The call in a reply that had a `call_schema`, unless it was cut."""
    try:
        return [ToolCall(**json.loads(result.text))]
    except (ValueError, RecursionError):
        return []


def call_body(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": new_id("call_"), "type": "function", "function": function}
