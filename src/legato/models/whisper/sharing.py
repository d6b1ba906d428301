"""Whether a batch of windows runs alone, or joins those of other threads on the engine.

Alone it is one launch, which needs nothing of the host. That keeps the GPU busy while the caller
reads and cuts audio, and the bits the same in every run.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import legato as lg
from legato.generation.engine import Engine
from legato.generation.sequence import Call
from legato.models.whisper.decoding import Method
from legato.models.whisper.model import WhisperModel
from legato.models.whisper.runner import Job, WhisperRunner
from legato.models.whisper.vocabulary import Vocabulary


class Turn:
    """A batch, from before its launch until its `with` block ends or it is dropped."""

    def __init__(self, is_shared: bool) -> None:
        self.thread: int | None = threading.get_ident()
        self.is_shared = is_shared

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.thread = None


class Sharing:
    def __init__(self, model: WhisperModel, vocabulary: Vocabulary, device: str) -> None:
        self._model, self._vocabulary, self._device = model, vocabulary, device
        #: A CPU gains less from a batch than it loses by gathering pages.
        self.pays = device.startswith("cuda")
        self._lock = lg.extend.Lock()
        self._turns: weakref.WeakSet[Turn] = weakref.WeakSet()
        self._engines: dict[Method, Engine] = {}

    def turn(self, windows: int) -> Turn:
        """A batch that is large already gains nothing from others."""
        is_small = windows < lg.extend.batch_buckets()[0]
        with self._lock:
            others = {turn.thread for turn in self._turns} - {None, threading.get_ident()}
            turn = Turn(self.pays and is_small and bool(others))
            self._turns.add(turn)
        return turn

    def submit(
        self, method: Method, encoded: lg.Array, settings: tuple[Any, ...]
    ) -> Callable[[], list[Any]]:
        """Gives the function that waits for each window's row of `Decoding.finish`."""
        with self._lock:
            if method not in self._engines:
                runner = WhisperRunner(self._model, self._vocabulary, method, self._device)
                self._engines[method] = Engine(runner)
        engine, jobs = (
            self._engines[method],
            [Job(encoded, n, settings) for n in range(len(encoded))],
        )
        call = engine.submit([job.sequence() for job in jobs], Call(len(jobs)))

        def read() -> list[Any]:
            try:
                list(engine.reports(call))
            finally:
                call.is_cancelled = True
            return [job.results for job in jobs]

        return read
