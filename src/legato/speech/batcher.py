"""The thread on which a recogniser's live streams and submitted recordings share batches."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import legato as lg
from legato.speech import vad
from legato.speech.bucketing import BucketScheduler
from legato.speech.decoder import Decoder
from legato.speech.pipeline import READING_THREADS, Batching, is_clip
from legato.speech.recording import Options, Recording, Shared
from legato.speech.scheduler import Scheduler, Stage, TaskGroup
from legato.speech.source import Unmeasured, is_ready
from legato.speech.staging import Inline, copying_threads
from legato.speech.transcript import Segment, Transcript

# The sections of long recordings in a round. More fill batches better, and hold up the rest longer.
_SECTIONS_ON_GPU, _SECTIONS_ON_CPU = 4, 1


@dataclass(frozen=True, eq=False)
class Step:
    """One of a live stream."""

    decoder: Decoder
    detector: vad.Detector | None
    #: It is given the detector's stage.
    run: Callable[[Stage | None, TaskGroup, Executor], Coroutine[Any, Any, None]]
    #: It is called once, with any error.
    end: Callable[[BaseException | None], None]


@dataclass(eq=False)
class Job:
    """A recording that was submitted."""

    decoder: Decoder
    detector: vad.Detector | None
    audio: Any
    options: Options
    #: It is given each segment in order, and then the transcript or an error.
    tell: Callable[[Segment | Transcript | BaseException], object]
    is_cancelled: bool = False

    def cancel(self) -> None:
        """No more of it is started."""
        self.is_cancelled = True


class Batcher:
    """It works in rounds, of all that came during the round before.

    So batches grow with the load. Long recordings take turns with a section each, so that nothing
    waits for a whole one. The thread ends whenever there is nothing to do.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._lock = lg.extend.Lock()
        self._waiting: list[Step | Job] = []
        self._thread: threading.Thread | None = None
        self._has_news = threading.Event()

    def submit(self, work: Step | Job) -> None:
        with self._lock:
            self._waiting.append(work)
            # A forked child has none of its parent's threads.
            if self._thread and self._thread.is_alive():
                self._has_news.set()
            else:
                self._has_news = threading.Event()
                self._thread = threading.Thread(
                    target=self._serve, name="legato-batcher", daemon=False
                )
                self._thread.start()

    def _serve(self) -> None:
        rounds: _Rounds | None = None
        while True:
            with self._lock:
                self._has_news.clear()
                new, self._waiting = self._waiting, []
                if not (new or (rounds and rounds.unfinished)):
                    self._thread = None
                    return
            rounds = rounds or _Rounds(self._device, new[0].decoder.has_buckets, self._has_news.set)
            try:
                if not rounds.run(new):
                    self._has_news.wait()
            except BaseException as error:  # Whatever it is, callers must not wait for ever.
                rounds.fail(error)
                rounds = None


class _Rounds:
    """`wake` is called when a section has been read."""

    def __init__(self, device: str, has_buckets: bool, wake: Callable[[], None]) -> None:
        self._device, self._on_gpu, self._wake = device, device.startswith("cuda"), wake
        self._scheduler = (BucketScheduler if has_buckets else Scheduler)(self._on_gpu)
        self._reading = ThreadPoolExecutor(READING_THREADS, "legato-reading")
        self._batching: Batching | None = None
        self.unfinished: dict[Step | Job, None] = {}
        self._recordings: dict[Job, Recording] = {}
        #: In the order of their turns.
        self._long: dict[Job, Recording] = {}
        self._detections: dict[vad.Detector, Stage] = {}
        self._clips, self._unmeasured = list[Recording](), Unmeasured()

    def run(self, new: list[Step | Job]) -> bool:
        """Whether there was anything to do."""
        self.unfinished |= dict.fromkeys(new)
        most = max(work.decoder.bytes_per_chunk for work in self.unfinished)
        if self._batching is None or self._batching.bytes_per_chunk != most:
            self._batching = Batching(self._device, None, most)
        for work in new:
            if isinstance(work, Step):
                self._start_step(work)
            elif work.is_cancelled:
                del self.unfinished[work]
            else:
                self._start_job(work)
        self._feed_clips()
        has_work = self._drop_cancelled() | self._take_turns() | bool(new)
        while self._scheduler.step(self._batch_size(self._batching), lambda: False):
            self._drop_cancelled()
        self._scheduler.stages.clear()
        return has_work

    def fail(self, error: BaseException) -> None:
        for work in self.unfinished:
            (work.end if isinstance(work, Step) else work.tell)(error)

    def _batch_size(self, batching: Batching) -> int:
        """One chunk alone is spared the default, which takes a call to the driver."""
        is_alone = len(self.unfinished) < 2 and self._scheduler.waiting_chunks() < 2
        return 1 if is_alone else batching.size

    def _detection(self, detector: vad.Detector | None) -> Stage | None:
        if detector and detector not in self._detections:
            most = vad.batch_size(self._on_gpu)
            self._detections[detector] = vad.stage(detector, most, copying_threads(), vad.HOP)
        return self._detections[detector] if detector else None

    def _start_step(self, step: Step) -> None:
        def end(error: BaseException | None) -> None:
            del self.unfinished[step]
            tasks.close()
            step.end(error)

        async def run() -> None:
            await step.run(self._detection(step.detector), tasks, copying_threads())
            end(None)

        tasks = TaskGroup(self._scheduler, (lg.Error,), end)
        tasks.spawn(run())

    def _start_job(self, job: Job) -> None:
        def tell(event: Segment | Transcript | lg.Error) -> None:
            if not isinstance(event, Segment):
                self._forget(job)
            job.tell(event)

        is_short = is_clip(job.audio, job.options.sample_rate)
        threads = Inline() if is_short else self._reading, copying_threads()
        detection = self._detection(job.detector)
        shared = Shared(job.options, job.decoder, detection, self._scheduler, *threads)
        if is_short and is_ready(job.audio, job.options.sample_rate):
            shared = replace(shared, measure=self._unmeasured)
        recording, job.audio = Recording(job.audio, shared, tell), None
        self._recordings[job] = recording
        if is_short:
            self._clips.append(recording)
        else:
            self._long[job] = recording
            recording.when_read(self._wake)

    def _feed_clips(self) -> None:
        self._unmeasured.measure(copying_threads())
        for recording in self._clips:
            while recording.has_more:
                recording.feed()
        self._clips.clear()

    def _forget(self, job: Job) -> None:
        del self.unfinished[job], self._recordings[job]
        self._long.pop(job, None)

    def _drop_cancelled(self) -> bool:
        """Whether there were any."""
        cancelled = [job for job in self._recordings if job.is_cancelled]
        for job in cancelled:
            self._recordings[job].cancel()
            self._forget(job)
        if cancelled:
            self._scheduler.drop_closed()
        return bool(cancelled)

    def _take_turns(self) -> bool:
        """Whether any recording went on."""
        ready = [job for job, recording in self._long.items() if recording.is_read]
        for job in ready[: _SECTIONS_ON_GPU if self._on_gpu else _SECTIONS_ON_CPU]:
            recording = self._long[job] = self._long.pop(job)
            recording.feed()
            recording.when_read(self._wake)
        return bool(ready)
