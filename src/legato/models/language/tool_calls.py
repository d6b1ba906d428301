"""Finding the calls of tools in a reply.

    Qwen2.5, Qwen3, Hermes  <tool_call>{"name": ..., "arguments": {...}}</tool_call>, or a list
    Qwen3.5                 <tool_call><function=NAME><parameter=NAME>...</parameter></function>...
    Llama 3                 {"name": ..., "parameters": {...}} as the whole reply

What does not parse, or names no tool that was given, stays text.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import legato as lg

_OPEN, _CLOSE, _END_OF_THOUGHT = "<tool_call>", "</tool_call>", "</think>"
_FUNCTION = re.compile(r"\s*<function=([^>]+)>(.*?)</function>\s*", re.S)
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.S)
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]


def checked_tools(tools: Any) -> list[Mapping[str, Any]]:
    """Each may be a function's description, or that under the key "function"."""
    tools = [] if tools is None else tools
    if isinstance(tools, list | tuple) and all(isinstance(x, Mapping) for x in tools):
        functions = map(_function, tools)
        if all(isinstance(x, Mapping) and isinstance(x.get("name"), str) for x in functions):
            return list(tools)
    example = '{"type": "function", "function": {"name": ..., "parameters": ...}}'
    raise lg.DTypeError(f"tools must be a list of {example}, not {tools!r:.60}")


def _function(tool: Mapping[str, Any]) -> Any:
    return tool.get("function", tool)


class ToolParser:
    """For one reply."""

    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        self._functions = {x["name"]: x for x in map(_function, tools)}
        self._held, self._has_begun, self._may_be_call = "", False, False

    def before_calls(self, piece: str) -> str:
        """As the reply comes in pieces: what is sure to be the start of the text of `split`."""
        if self._may_be_call:
            return ""
        text = self._held + piece
        if not self._has_begun and text.lstrip()[:1] in ("", "{", "["):
            self._held, self._may_be_call = text, bool(text.strip())
            return ""
        before, opening, _ = text.partition(_OPEN)
        begun = 0 if opening else max(n for n in range(len(_OPEN)) if text.endswith(_OPEN[:n]))
        cut = len(before) - begun
        self._held, self._has_begun, self._may_be_call = text[cut:], True, bool(opening)
        return text[:cut]

    def split(self, reply: str) -> tuple[str, list[ToolCall]]:
        """The text without the calls, and those. Calls that the model only thought of are text."""
        if calls := self._from_json(reply):
            return "", calls
        thought = reply.find(_END_OF_THOUGHT) + 1
        text, *parts = reply[thought:].split(_OPEN)
        kept = [reply[:thought], text]
        for part in parts:
            body, _, after = part.rpartition(_CLOSE) if _CLOSE in part else (part, "", "")
            found = self._from_json(body) or self._from_xml(body)
            kept.append((after if after.strip() else "") if found else _OPEN + part)
            calls += found
        return "".join(kept), calls

    def _from_json(self, text: str) -> list[ToolCall]:
        try:
            value = json.loads(text, strict=False)
            entries = value if isinstance(value, list) else [value]
            calls = [ToolCall(x["name"], _arguments(x)) for x in entries]
            return calls if all(x.name in self._functions for x in calls) else []
        except (KeyError, RecursionError, TypeError, ValueError):
            return []

    def _from_xml(self, text: str) -> list[ToolCall]:
        match = _FUNCTION.fullmatch(text)
        if not (match and (function := self._functions.get(match[1].strip()))):
            return []
        schemas = (function.get("parameters") or {}).get("properties") or {}
        pairs = _PARAMETER.findall(match[2])
        return [ToolCall(function["name"], {n: _typed(x, schemas.get(n)) for n, x in pairs})]


def _arguments(entry: Any) -> dict[str, Any]:
    given = entry.get("arguments", entry.get("parameters")) or {}
    given = json.loads(given) if isinstance(given, str) else given
    if not isinstance(given, dict):
        raise TypeError("the arguments are not an object")
    return given


def _typed(text: str, schema: Any) -> Any:
    """In XML a string has no quotes, so only the schema can tell "7" from 7."""
    if _takes_text(schema):
        return text
    try:
        return json.loads(text, strict=False)
    except (RecursionError, ValueError):
        return _PYTHON_CONSTANTS.get(text.strip(), text)


def _takes_text(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    is_text = "string" in schema.get("type", ()) or any(
        isinstance(x, str) for x in schema.get("enum", ())
    )
    return is_text or any(map(_takes_text, [*schema.get("anyOf", ()), *schema.get("oneOf", ())]))
