"""From files to the text of their transcripts, with one model."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import legato as lg
from legato.models import Recognizer

#: A file's number, and its transcript's text or what was wrong with it.
Result: TypeAlias = tuple[int, str | lg.Error]


@dataclasses.dataclass(frozen=True)
class Task:
    model: str
    device: str | None
    dtype: str | None
    format: str
    #: For `Transcript.format`.
    layout: Mapping[str, Any]
    batch_size: int | None
    #: Whether a file may be given before an earlier one that takes longer.
    any_order: bool
    #: For `transcribe_many`.
    options: Mapping[str, Any]
    quantize: str | None = None

    def load(self) -> Recognizer:
        return Recognizer.load(self.model, self.dtype, self.device, quantize=self.quantize)


class Worker:
    def __init__(self, task: Task) -> None:
        self._task, self._model = task, task.load()

    def transcribe(
        self, paths: Sequence[Path], progress: Callable[[int, float], object] | None = None
    ) -> Generator[Result, None, None]:
        task = self._task
        how: dict[str, Any] = {
            "return_errors": True,
            "as_completed": task.any_order,
            "progress": progress,
        }
        outcomes = self._model.transcribe_many(paths, task.batch_size, **how | dict(task.options))
        for number, outcome in outcomes if task.any_order else enumerate(outcomes):
            is_error = isinstance(outcome, lg.Error)
            yield number, outcome if is_error else outcome.format(task.format, **task.layout)
