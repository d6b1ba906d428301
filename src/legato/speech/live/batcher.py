"""The thread on which the steps of a recogniser's live streams share batches."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import legato as lg
from legato.speech import vad
from legato.speech.bucketing import BucketScheduler
from legato.speech.decoder import Decoder
from legato.speech.pipeline import Batching
from legato.speech.scheduler import Scheduler, Stage, TaskGroup
from legato.speech.staging import copying_threads


@dataclass(frozen=True, eq=False)
class Step:
    decoder: Decoder
    detector: vad.Detector | None
    #: It is given the detector's stage.
    run: Callable[[Stage | None, TaskGroup, Executor], Coroutine[Any, Any, None]]
    #: It is called once, with any error.
    end: Callable[[BaseException | None], None]


class Batcher:
    """It works in rounds, of all the steps that came during the round before.

    So batches grow with the load. The thread ends whenever there is nothing to do.
    """

    def __init__(self, device: str) -> None:
        self._device, self._on_gpu = device, device.startswith("cuda")
        self._lock = lg.extend.Lock()
        self._waiting: list[Step] = []
        self._thread: threading.Thread | None = None

    def submit(self, step: Step) -> None:
        with self._lock:
            self._waiting.append(step)
            # A forked child has none of its parent's threads.
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=self._serve, name="legato-live", daemon=False
                )
                self._thread.start()

    def _serve(self) -> None:
        batching: Batching | None = None
        while True:
            with self._lock:
                steps, self._waiting = self._waiting, []
                if not steps:
                    self._thread = None
                    return
            unfinished = dict.fromkeys(steps)
            try:
                most = max(step.decoder.bytes_per_chunk for step in steps)
                if batching is None or batching.bytes_per_chunk != most:
                    batching = Batching(self._device, None, most)
                self._round(unfinished, batching.size if steps[1:] else 1)
            except BaseException as error:  # Whatever it is, streams must not wait for ever.
                for step in unfinished:
                    step.end(error)

    def _round(self, unfinished: dict[Step, None], batch_size: int) -> None:
        kind = BucketScheduler if next(iter(unfinished)).decoder.has_buckets else Scheduler
        scheduler, pool = kind(self._on_gpu), copying_threads()
        most = min(vad.batch_size(self._on_gpu), 4 * batch_size)
        stages = {
            x.detector: vad.stage(x.detector, most, pool, vad.HOP) for x in unfinished if x.detector
        }

        def start(step: Step) -> None:
            def end(error: BaseException | None) -> None:
                del unfinished[step]
                step.end(error)

            async def run() -> None:
                await step.run(stages[step.detector] if step.detector else None, tasks, pool)
                end(None)

            tasks = TaskGroup(scheduler, (lg.Error,), end)
            tasks.spawn(run())

        for step in list(unfinished):
            start(step)
        while scheduler.step(batch_size, lambda: False):
            pass
