"""From OpenAI's fields for speech to a recogniser's options."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from legato.models import Recognizer
from legato.serving.errors import blaming, refusal
from legato.serving.fields import Fields

#: Whisper reads only the last 223 tokens.
Prompt = Annotated[str, Field(max_length=20_000)]
Keywords = Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=900)]


class Hints(Fields):
    """What both an upload and a live session may say of their speech. Empty text says nothing."""

    language: str | None = None
    languages: Annotated[list[str], Field(max_length=1)] | None = None
    prompt: Prompt | None = None
    keywords: Keywords | None = None

    def options(self) -> dict[str, tuple[str, Any]]:
        """The option and its value, for each field that asks for something."""
        if self.language and self.languages and [self.language] != self.languages:
            raise refusal("languages", "it differs from language")
        given = {
            "languages": ("language", self.languages and self.languages[0]),
            "language": ("language", self.language),
            "prompt": ("initial_prompt", self.prompt and self.prompt.strip()),
            "keywords": ("hotwords", self.keywords),
        }
        return {field: pair for field, pair in given.items() if pair[1]}


def checked(
    model: Recognizer, given: Mapping[str, tuple[str, Any]], within: str = ""
) -> dict[str, Any]:
    """The options, each tried alone so that the field which the model refuses can be named."""
    for field, (option, value) in given.items():
        with blaming(within + field):
            model.check(**{option: value})
    return dict(given.values())
