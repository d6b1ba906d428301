"""Text and chat messages to tokens, and back."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import legato as lg
from legato.models.checkpoint import Checkpoint, optional


@dataclass(frozen=True)
class Tokenizer:
    #: Of the package tokenizers, or None for a model that has no tokenizer.json.
    codec: Any
    template: str | None
    #: The text of each special token, by a name such as eos_token.
    specials: Mapping[str, str]

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Tokenizer":
        if not checkpoint.find("tokenizer.json"):
            return cls(None, None, {})
        settings = checkpoint.settings("tokenizer_config.json", required=False)
        template = settings.get("chat_template")
        if not template and (file := checkpoint.find("chat_template.jinja")):
            template = file.read_text("utf-8", "replace")
        try:
            if isinstance(template, list):
                template = {x["name"]: x["template"] for x in template}.get("default")
            specials = {
                name: token["content"] if isinstance(token, dict) else token
                for name, token in settings.items()
                if name.endswith("_token") and isinstance(token, str | dict)
            }
        except (KeyError, TypeError):
            raise checkpoint.invalid(
                "tokenizer_config.json", "a template or a token is malformed"
            ) from None
        return cls(checkpoint.tokenizer(), template, specials)

    def require(self, purpose: str) -> None:
        if self.codec is None:
            raise lg.ArgumentError(f"the model has no tokenizer.json, which {purpose} needs")

    def encode(self, text: str, *, add_specials: bool = True) -> list[int]:
        self.require("a prompt of text")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise lg.ArgumentError(f"the prompt is not valid Unicode: {error}") from None
        return list(self.codec.encode(text, add_special_tokens=add_specials).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The tokens of a conversation, up to where the assistant's answer starts."""
        if self.template is None:
            raise lg.ArgumentError("the model has no chat template; give it text or token ids")
        if not all("role" in x and ("content" in x or "tool_calls" in x) for x in messages):
            raise lg.ArgumentError('a chat message needs a "role" and a "content"')
        environment = _environment()
        try:
            text = _compiled(environment, self.template).render(
                messages=messages, tools=None, add_generation_prompt=True, **self.specials
            )
        except Exception as error:  # A template's expressions raise whatever Python's would.
            raise lg.ArgumentError(f"the model's chat template failed: {error}") from None
        return self.encode(text, add_specials=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return "" if self.codec is None else str(self.codec.decode(list(tokens)))

    def end_tokens(self) -> list[int]:
        end = self.specials.get("eos_token")
        tokens = self.encode(end, add_specials=False) if end else []
        return tokens if len(tokens) == 1 else []


@functools.cache
def _environment() -> Any:
    """A sandbox, as templates come from strangers, with what transformers gives to them."""

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = optional("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment


@functools.lru_cache
def _compiled(environment: Any, template: str) -> Any:
    return environment.from_string(template)
