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

_OPEN, _THINK, _END_OF_THOUGHT = "<tool_call>", "<think>", "</think>"
_CLOSE = re.compile(r"\s*(</tool_call>|\Z)")
_SPACE = re.compile(r"\s*")
_FUNCTION = re.compile(r"<function=([^<>]+)>(.*?)</function>", re.S)
_PARAMETER = re.compile(r"<parameter=([^<>]+)>\n?(.*?)\n?</parameter>", re.S)
_KEYS = {"name", "arguments", "parameters", "type", "id"}
# References may go in a circle.
_MAX_SCHEMA_DEPTH = 8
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
    """For one reply. A template may have opened its reasoning, at the end of the `prompt`."""

    def __init__(self, tools: Sequence[Mapping[str, Any]], prompt: str = "") -> None:
        self._starts_in_thought = prompt.rstrip().endswith(_THINK)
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
        done = 0
        if self._starts_in_thought or reply.lstrip().startswith(_THINK):
            if (done := reply.find(_END_OF_THOUGHT)) < 0:
                return reply, []
        elif (found := self._from_json(reply, 0)) and not reply[found[1] :].strip():
            return "", found[0]
        kept, calls, start = [reply[:done]], list[ToolCall](), done
        while (start := reply.find(_OPEN, start)) >= 0:
            before, start = reply[done:start], start + len(_OPEN)
            found = self._from_json(reply, start) or self._from_xml(reply, start)
            if found and (end := _CLOSE.match(reply, found[1])):
                kept.append(before if before.strip() or not calls else "")
                calls += found[0]
                done = start = end.end()
        rest = reply[done:]
        return "".join(kept) + (rest if rest.strip() or not calls else ""), calls

    def _from_json(self, text: str, start: int) -> tuple[list[ToolCall], int] | None:
        """The calls that stand at `start`, and where they end."""
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, _after_space(text, start))
            calls = list(map(_call, value if isinstance(value, list) else [value]))
            return (calls, end) if calls and all(x.name in self._functions for x in calls) else None
        except (KeyError, RecursionError, TypeError, ValueError):
            return None

    def _from_xml(self, text: str, start: int) -> tuple[list[ToolCall], int] | None:
        match = _FUNCTION.match(text, _after_space(text, start))
        if not match or _PARAMETER.sub("", match[2]).strip():
            return None
        if not (function := self._functions.get(match[1].strip())):
            return None
        root = function.get("parameters")
        arguments = {
            name: _typed(value, _types(_at(root, "properties", name), root))
            for name, value in _PARAMETER.findall(match[2])
        }
        return [ToolCall(function["name"], arguments)], match.end()


def _after_space(text: str, start: int) -> int:
    match = _SPACE.match(text, start)
    assert match
    return match.end()


def _call(entry: Any) -> ToolCall:
    name = entry["name"]
    given = entry.get("arguments", entry.get("parameters")) or {}
    given = json.loads(given) if isinstance(given, str) else given
    if not (isinstance(given, dict) and entry.keys() <= _KEYS):
        raise TypeError("it is not a call")
    return ToolCall(name, given)


def _typed(text: str, types: set[str]) -> Any:
    """In XML a string has no quotes, so only the schema can tell "7" from 7."""
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    try:
        return json.loads(text, strict=False)
    except (RecursionError, ValueError):
        return _PYTHON_CONSTANTS.get(text.strip(), text)


def _at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _types(schema: Any, root: Any, depth: int = 0) -> set[str]:
    """The JSON types that `schema` names, and "string" if it has such a literal."""

    def listed(key: str) -> list[Any]:
        value = _at(schema, key)
        return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]

    found = {x for x in listed("type") if isinstance(x, str)}
    found |= {"string" for x in (*listed("enum"), _at(schema, "const")) if isinstance(x, str)}
    parts = [*listed("anyOf"), *listed("oneOf"), *listed("allOf")]
    parts += [_at(root, *str(reference).split("/")[1:]) for reference in listed("$ref")]
    return found.union(*(_types(x, root, depth + 1) for x in parts if depth < _MAX_SCHEMA_DEPTH))
