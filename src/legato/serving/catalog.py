"""The models of a server, and the names that requests know them by."""

import os
import re
import time
from collections.abc import Collection
from typing import Any, TypeVar

from legato.models import LanguageModel, Recognizer
from legato.models.gguf.checkpoint import open_checkpoint
from legato.serving.errors import ApiError, refusal
from legato.serving.settings import Settings

_Model = TypeVar("_Model", Recognizer, LanguageModel)

# A client of OpenAI's need not change these names. Each stands for the first model of its kind.
_OPENAI_NAME = re.compile(r"whisper-1|(gpt-(?!oss)|chatgpt-|o\d|davinci-|babbage-)[\w.-]*")
_SPEECH_TASK = "automatic-speech-recognition"
_KINDS = {Recognizer: "speech recogniser", LanguageModel: "language model"}


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._created = settings, int(time.time())
        self._models: dict[str, Recognizer | LanguageModel] = {}
        self.is_warm = False

    def load(self) -> None:
        """All are loaded before any is compiled, so that a wrong name is reported soon."""
        settings = self._settings
        options: dict[str, Any] = {"device": settings.device, "quantize": settings.quantize}
        for name, source in settings.models.items():
            if open_checkpoint(source).config.text("model_type") in Recognizer._families:
                self._models[name] = Recognizer.load(source, **options)
            else:
                self._models[name] = LanguageModel.load(source, **options)
        for model in self._models.values():
            model.warmup()
        self.is_warm = True

    def recognizer(self, name: str | None) -> tuple[str, Recognizer]:
        return self._find(name, Recognizer)  # type: ignore[type-abstract]

    def language_model(self, name: str | None) -> tuple[str, LanguageModel]:
        return self._find(name, LanguageModel)

    def entries(self) -> list[dict[str, Any]]:
        """OpenAI's `Model`s. The task is the hub's word for what each does."""
        common = {"object": "model", "created": self._created, "owned_by": "legato"}
        return [
            {"id": name, **common, "task": _task(model)} for name, model in self._models.items()
        ]

    def entry(self, name: str) -> dict[str, Any]:
        entries = {x["id"]: x for x in self.entries()}
        if same := _named(entries, name):
            return entries[same[0]]
        if _OPENAI_NAME.fullmatch(name):
            is_speech = any(x in name for x in ("whisper", "transcribe"))
            for found in entries.values():
                if (found["task"] == _SPEECH_TASK) == is_speech:
                    return found
        raise self._not_found(name)

    def _find(self, name: str | None, kind: type[_Model]) -> tuple[str, _Model]:
        """With its own name. Only what was loaded can be found."""
        fitting = {n: x for n, x in self._models.items() if isinstance(x, kind)}
        same = _named(self._models, name)
        if not same and (not name or _OPENAI_NAME.fullmatch(name)):
            if not fitting:
                problem = f"this server has no {_KINDS[kind]}"
                raise ApiError(f"model: {problem}", "model", 404, "model_not_found")
            same = list(fitting)
        if not same:
            raise self._not_found(name)
        if same[0] not in fitting:
            raise refusal("model", f"{name} is no {_KINDS[kind]}")
        return same[0], fitting[same[0]]

    def _not_found(self, name: str | None) -> ApiError:
        names = ", ".join(x["id"] for x in self.entries())
        message = f"model: there is no {name!r:.200}; this server has {names}"
        return ApiError(message, "model", 404, "model_not_found")


def _named(names: Collection[str], name: str | None) -> list[str]:
    same = [x for x in names if x == name]
    return same or [x for x in names if os.path.basename(os.path.normpath(x)) == name]


def _task(model: Recognizer | LanguageModel) -> str:
    return _SPEECH_TASK if isinstance(model, Recognizer) else "text-generation"
