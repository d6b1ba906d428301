"""Transcribing on a Ray cluster, whose workers may be lost, or killed by a file."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import legato as lg
from legato.cli.transcription.workers import Result, Task, Worker
from legato.serving.cluster import connect, for_workers, gave_up, lay_out

#: A file's place in its batch, and its text or else the class and message of its error.
_Outcome: TypeAlias = tuple[int, str | tuple[type[lg.Error], str]]

# How many files a worker is given at a time, unless the batch size is set.
_FILES_AT_ONCE = 16
# How many workers one file may take with it, and how often each may die as it starts.
_MAX_TRIES = 3


class _Actor:
    """It only gives text back. The caller writes it, so trying a batch again is harmless."""

    def load(self, task: Task) -> None:
        self._worker = Worker(task)

    def transcribe(self, paths: Sequence[Path]) -> tuple[list[_Outcome], list[str]]:
        """The outcomes, and the warnings."""
        with warnings.catch_warnings(record=True) as caught:
            results = list(self._worker.transcribe(paths))
        outcomes = [(n, x if isinstance(x, str) else (type(x), x.message)) for n, x in results]
        return outcomes, [str(x.message) for x in caught if x.category is RuntimeWarning]


class _Pool:
    """Ray's own retries would give a batch to worker after worker, its good files with the bad."""

    def __init__(
        self, ray: Any, start: Callable[[], Any], task: Task, paths: Sequence[Path], workers: int
    ) -> None:
        self._ray, self._start, self._task, self._paths = ray, start, task, paths
        self._workers = workers
        self._batches = deque[Sequence[int]]()
        self._idle: list[Any] = []
        #: The worker of each call, and its files. One that is loading the model has none.
        self._calls: dict[Any, tuple[Any, Sequence[int]]] = {}
        self._tries, self._failed_starts = Counter[int](), 0

    def results(self, numbers: Sequence[int]) -> Iterator[Result]:
        size = max(min(self._task.batch_size or _FILES_AT_ONCE, len(numbers) // self._workers), 1)
        self._batches += (numbers[n : n + size] for n in range(0, len(numbers), size))
        for _ in range(self._workers):
            self._add_worker()
        while self._batches or any(batch for _, batch in self._calls.values()):
            (call,), _ = self._ray.wait(list(self._calls))
            results = self._finish(call)
            while self._idle and self._batches:
                worker, batch = self._idle.pop(), self._batches.popleft()
                paths = [self._paths[number].absolute() for number in batch]
                self._calls[worker.transcribe.remote(paths)] = worker, batch
            yield from results

    def _add_worker(self) -> None:
        worker = self._start()
        self._calls[worker.load.remote(self._task)] = worker, ()

    def _finish(self, call: Any) -> list[Result]:
        worker, batch = self._calls.pop(call)
        try:
            answer = self._ray.get(call)
        except self._ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, lg.Error):
                raise lg.Error(error.cause.message) from None
            raise
        except self._ray.exceptions.RayError:
            self._failed_starts += not batch
            if self._failed_starts >= _MAX_TRIES * self._workers:
                raise lg.DeviceError("Ray's workers keep dying as they load the model") from None
            self._ray.kill(worker)
            self._add_worker()
            return self._lost(batch)
        self._idle.append(worker)
        if not batch:
            self._failed_starts = 0
            return []
        outcomes, problems = answer
        for problem in problems:
            warnings.warn(problem, RuntimeWarning, stacklevel=1)
        return [(batch[n], x if isinstance(x, str) else x[0](x[1])) for n, x in outcomes]

    def _lost(self, batch: Sequence[int]) -> list[Result]:
        """Each of its files is tried again alone, so that only the guilty one fails."""
        self._tries.update(batch)
        self._batches += ([number] for number in batch if self._tries[number] < _MAX_TRIES)
        problem = f"each of the {_MAX_TRIES} Ray workers that were given it died"
        return [(n, lg.FileError(problem)) for n in batch if self._tries[n] >= _MAX_TRIES]


def on_ray(
    task: Task, paths: Sequence[Path], address: str, workers: int | None
) -> Generator[Result, None, None]:
    """In the order in which they finish. Every node must see the files at the same paths."""
    numbers = []
    for number, path in enumerate(paths):
        # A worker has its own standard input and descriptors.
        if os.path.abspath(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/")) or (
            os.path.exists(path) and not os.path.isfile(path)
        ):
            yield number, lg.FileError("a pipe cannot be read with --ray")
        else:
            numbers.append(number)
    if not numbers:
        return
    ray = connect(address)
    try:
        layout = lay_out(ray.cluster_resources(), task.device, workers, len(numbers))
        model = for_workers(task.model)
        options = dict(task.options)
        if isinstance(vad := options.get("vad"), str) and os.path.exists(vad):
            options["vad"] = os.path.abspath(vad)
        task = dataclasses.replace(task, model=model, device=layout.device, options=options)
        pool = _Pool(ray, ray.remote(**layout.needs)(_Actor).remote, task, paths, layout.count)
        yield from pool.results(numbers)
    except ray.exceptions.RayError as error:
        raise gave_up(error) from error
    finally:
        ray.shutdown()
