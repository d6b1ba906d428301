"""Transcribing many recordings at once, with a window of each in a batch.

While the device decodes one batch, threads read the audio for the next, which is then uploaded.
Which windows share a batch depends on the recordings alone, never on timing, so a run repeats.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

import legato as lg
from legato.models.whisper.recording import Answer, Request, Transcriber
from legato.models.whisper.source import Source
from legato.models.whisper.transcript import SAMPLE_RATE, Transcript

Outcome: TypeAlias = Transcript | lg.Error
#: Queues a batch, and gives the function that waits for its answers.
Launch: TypeAlias = Callable[[Sequence[Request], Executor], Callable[[], Sequence[Answer]]]

# Decoders and NumPy's copies release Python's lock, so more threads help up to about this many.
_THREADS = 8


class _AtOnce(Executor):
    """For one recording that is in memory already, threads would only add to its latency."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_result(fn(*args, **kwargs))
        return future


class _Job:
    """One recording. At most one thread works on it at a time."""

    def __init__(self, number: int, audio: Any, transcriber: Transcriber, pool: Executor) -> None:
        self.number, self._pool = number, pool
        self.source = Source(audio, transcriber.options.sample_rate)
        self._conversation = transcriber.transcribe(self.source)
        self.state: Future[Request | Outcome] = pool.submit(self._resume, None, None)

    def read_ahead(self) -> None:
        self._reading = self._pool.submit(self.source.read_ahead)

    def answer(self, answer: Answer) -> None:
        self.state = self._pool.submit(self._resume, answer, self._reading)

    def _resume(self, answer: Any, reading: Future[None] | None) -> Request | Outcome:
        try:
            if reading:
                reading.result()
            return self._conversation.send(answer)
        except StopIteration as end:
            transcript: Transcript = end.value
            return transcript
        except (lg.ArgumentError, lg.DTypeError, lg.FileError, lg.ShapeError) as error:
            self.source.close()
            return error


def in_batches(
    audios: Iterable[Any],
    transcriber: Transcriber,
    launch: Launch,
    batch_size: int,
    progress: Callable[[int, float], object] | None,
) -> Generator[tuple[int, Outcome], None, None]:
    """As each recording is finished: its number, and its transcript or what was wrong with it."""
    failures: list[Exception] = []
    waiting = enumerate(_taken(audios, failures))
    active, finished = deque[_Job](), deque[tuple[int, Outcome]]()
    running: deque[tuple[list[_Job], Callable[[], Sequence[Answer]]]] = deque()
    alone = isinstance(audios, list) and len(audios) == 1 and hasattr(audios[0], "shape")
    pool = _AtOnce() if alone else ThreadPoolExecutor(_THREADS, "legato-audio")

    def admit(count: int) -> bool:
        while len(active) < count and (item := next(waiting, None)):
            active.append(_Job(*item, transcriber, pool))
        return bool(active)

    def next_batch() -> list[tuple[_Job, Request]]:
        """The oldest request, and those after it that need the same program."""
        batch: list[tuple[_Job, Request]] = []
        others: list[_Job] = []
        while len(batch) < batch_size > len(others) and admit(batch_size - len(batch)):
            job = active.popleft()
            state = job.state.result()
            if progress:
                progress(job.number, job.source.offset / SAMPLE_RATE)
            if not isinstance(state, Request):
                finished.append((job.number, state))
                if not (batch or running):
                    break  # Nothing is gained by holding it back.
            elif batch and state.method != batch[0][1].method:
                others.append(job)
            else:
                batch.append((job, state))
        active.extendleft(reversed(others))
        return batch

    try:
        while admit(batch_size) or running:
            if batch := next_batch():
                jobs, requests = map(list, zip(*batch, strict=True))
                running.append((jobs, launch(requests, pool)))
                for job in jobs:
                    job.read_ahead()
            if len(running) > 1 or (running and not batch):
                jobs, wait = running.popleft()
                for job, answer in zip(jobs, wait(), strict=True):
                    job.answer(answer)
                active.extend(jobs)
            while finished:
                yield finished.popleft()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    for failure in failures:
        raise failure


def _taken(audios: Iterable[Any], failures: list[Exception]) -> Iterator[Any]:
    """An iterator may refill an array once it is asked for the next. If it fails, that can wait."""
    refills = not isinstance(audios, list | tuple | np.ndarray)
    try:
        for audio in audios:
            yield np.array(audio) if refills and hasattr(audio, "shape") else audio
    except Exception as error:
        failures.append(error)


def in_order(numbered: Iterable[tuple[int, Outcome]]) -> Iterator[tuple[int, Outcome]]:
    early, turn = dict[int, Outcome](), 0
    for number, outcome in numbered:
        early[number] = outcome
        while turn in early:
            yield turn, early.pop(turn)
            turn += 1
