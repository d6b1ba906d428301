"""The fields that both kinds of completion have, as a language model's options."""

from typing import Annotated, Any

from pydantic import Field

from legato.serving.errors import refusal
from legato.serving.fields import Fields, only

#: The most choices of a request, over all its prompts.
MAX_CHOICES = 128
# Each stop string is compared with the text at every token.
_Stop = Annotated[str, Field(max_length=256)]


class StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: Annotated[bool | None, only(False)] = None


class Sampling(Fields):
    model: str | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=32)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    frequency_penalty: Annotated[float | None, only(0)] = None
    presence_penalty: Annotated[float | None, only(0)] = None
    logit_bias: Annotated[dict[str, float] | None, only({})] = None
    #: It changes no answer, and is not kept.
    user: str | None = None
    #: These are vLLM's, where a `top_k` of 0 or -1 stands for all.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=1e-6, lt=1e6)] | None = None

    @property
    def wants_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def options(self, choice: int) -> dict[str, Any]:
        """Each choice has the next seed, or all would be alike. The defaults are OpenAI's."""
        if self.stream_options and not self.stream:
            raise refusal("stream_options", "they need stream")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return {
            "max_tokens": self.max_tokens,
            "temperature": 1.0 if self.temperature is None else self.temperature,
            "top_p": self.top_p or 1.0,
            "top_k": 1 if self.top_p == 0 else max(self.top_k or 0, 0) or None,
            "min_p": self.min_p or 0.0,
            "repetition_penalty": self.repetition_penalty,
            "seed": None if self.seed is None else (self.seed + choice) % 2**63,
            "stop": [x for x in stops if x],
        }
