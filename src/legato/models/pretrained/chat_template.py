"""Finding a checkpoint's chat template, and giving it what transformers would."""

from collections.abc import Mapping, Sequence
from typing import Any

import legato as lg
from legato.models.checkpoint import Checkpoint, optional
from legato.models.settings import Settings, is_text, list_of

_MAX_LENGTH = 200_000
_NAMED = "additional_chat_templates"
#: Templates differ in which of these they read a message's reasoning from.
_REASONING = ("reasoning_content", "thinking", "reasoning")


def read(checkpoint: Checkpoint, settings: Settings, name: str = "default") -> str | None:
    """The template of that name. `settings` are those of tokenizer_config.json."""
    template: str | None
    files = (f"{_NAMED}/{name}.jinja", *["chat_template.jinja"] * (name == "default"))
    if file := next(filter(checkpoint.find, files), ""):
        template = checkpoint.text(file)
    elif any(checkpoint.folder.glob(f"{_NAMED}/*.jinja")) or checkpoint.find("chat_template.jinja"):
        return None
    elif "chat_template" in settings:
        file, template = "tokenizer_config.json", _named(settings, name)
    else:
        file = "chat_template.json"
        template = _named(checkpoint.settings(file, required=False), name)
    if template and len(template) > _MAX_LENGTH:
        problem = f"the chat template is over the limit of {_MAX_LENGTH} characters"
        raise checkpoint.invalid(file, problem)
    return template


def _named(settings: Settings, name: str) -> str | None:
    is_list = list_of(
        lambda x: isinstance(x, dict) and is_text(x.get("name")) and is_text(x.get("template"))
    )
    if isinstance(settings.values.get("chat_template"), dict):
        return settings.section("chat_template").text(name)
    wanted = "text, or a list of objects with a name and a template"
    given = settings.get("chat_template", [], lambda x: is_text(x) or is_list(x), wanted)
    templates = {"default": given} if is_text(given) else {x["name"]: x["template"] for x in given}
    return templates.get(name)


def render(template: str, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
    """A conversation, up to where the assistant's answer starts. `options` are more variables."""
    if not all("role" in x and ("content" in x or "tool_calls" in x) for x in messages):
        raise lg.ArgumentError('a chat message needs a "role" and a "content"')
    optional("jinja2")
    from legato.models.pretrained import sandbox

    variables = {"tools": None, "documents": None, "add_generation_prompt": True, **options}
    try:
        return sandbox.render(template, [_normalised(x) for x in messages], variables)
    except Exception as error:  # A template's expressions raise whatever Python's would.
        line = f" in line {error.lineno}" if hasattr(error, "lineno") else ""
        problem = " ".join(str(error).split()) or type(error).__name__
        raise lg.ArgumentError(f"the model's chat template failed{line}: {problem:.300}") from None


def _normalised(message: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in message.items() if value is not None}
    for name in _REASONING:
        if name in given:
            return {"thinking": given[name], **given, "reasoning_content": given[name]}
    return given
