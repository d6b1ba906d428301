"""One recording on its way through: sections, tracks, chunks, and then segments in order."""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import legato as lg
from legato.speech import vad
from legato.speech.channels import Candidates, Router, Track, candidates, talk_at_once
from legato.speech.chunks import SHORTEST_CHUNK, Chunk, Chunker, Heard, has_no_gap
from legato.speech.conditioning import amplifier
from legato.speech.decoder import Decoder, Hypothesis, Request, autoregressive
from legato.speech.frames import FRAME_RATE, SAMPLE_RATE, Floats, moments
from legato.speech.retry import Listener
from legato.speech.review import Review
from legato.speech.scheduler import Future, Scheduler, Stage, TaskGroup
from legato.speech.scripts import joined
from legato.speech.source import Measure, Section, centred, sections
from legato.speech.timing import Timer
from legato.speech.transcript import Segment, Transcript

#: What can be wrong with one recording, and leave the others alone.
_ERRORS = (lg.ArgumentError, lg.DTypeError, lg.FileError, lg.ShapeError)


@dataclass(frozen=True)
class Options:
    """Those that no family has to know of."""

    sample_rate: int
    channels: str
    word_timestamps: bool
    #: Whether each sentence is a segment.
    timestamps: bool


@dataclass(frozen=True)
class Shared:
    """What all the recordings of a call use."""

    options: Options
    decoder: Decoder
    #: The detector's, or None to go without.
    detection: Stage | None
    scheduler: Scheduler
    #: The threads that read, and those that the device waits for, which must not queue behind them.
    readers: Executor
    pool: Executor
    measure: Measure = moments


class Recording:
    """`tell` is given each `Segment` in order, and then the `Transcript` or an `lg.Error`."""

    def __init__(self, audio: Any, shared: Shared, tell: Callable[[Any], None]) -> None:
        self._shared, self._tell = shared, tell
        self._is_detected = shared.detection is not None
        self._tasks = TaskGroup(shared.scheduler, _ERRORS, self._fail)
        self._review = (reviewed := autoregressive(shared.decoder)) and Review(
            Listener(reviewed, self._tasks, shared.pool, self._is_detected)
        )
        self._sections = sections(audio, shared.options.sample_rate, shared.measure)
        self._reading: Any = shared.readers.submit(self._read)
        self._router = Router(shared.options.channels)
        self._chunkers: dict[int, Chunker] = {}
        self._routed: Future[None] | None = None
        #: The frame up to which it has been cut into chunks, and at the end its seconds.
        self._position, self._duration = 0, math.inf
        self._count = 0
        #: The first frame of each unfinished chunk, by its number.
        self._starts: dict[int, int] = {}
        self._early: list[tuple[float, int, int, Segment]] = []
        self._segments: list[Segment] = []
        #: The frames of a clip that was started whole before its detection ended, and its result.
        self._guessed: tuple[int, Future[Hypothesis]] | None = None

    @property
    def has_more(self) -> bool:
        """Whether `feed` has more to read."""
        return self._reading is not None

    @property
    def seconds_done(self) -> float:
        return min(self._settled() / FRAME_RATE, self._duration)

    def wait_until_read(self) -> None:
        """An error is left for `feed`."""
        self._reading.exception()

    @property
    def is_read(self) -> bool:
        """Whether `feed` has more, and need not wait for it."""
        return self.has_more and self._reading.done()

    def when_read(self, callback: Callable[[], object]) -> None:
        if self.has_more:
            self._reading.add_done_callback(lambda _: callback())

    def cancel(self) -> None:
        self._tasks.close()
        self._reading = None

    def feed(self) -> None:
        """Start on the next section, and have a thread read the one after."""
        self._routed = self._tasks.spawn(self._cut(self._routed))

    def _read(self) -> tuple[Section, Candidates | None]:
        """Small arrays are left to the caller's thread: each op on one would hand over the GIL."""
        section = next(self._sections)
        return self._sorted_out(section) if len(section.samples) > 1 else (section, None)

    def _sorted_out(self, section: Section) -> tuple[Section, Candidates]:
        section = centred(section)
        return section, candidates(section, self._shared.options.channels)

    def _fail(self, error: lg.Error) -> None:
        self._reading = None
        self._tell(error)

    async def _cut(self, previous: Future[None] | None) -> None:
        section, found = self._reading.result()
        if not found:
            section, found = self._sorted_out(section)
        is_last = section.duration is not None
        self._reading = None if is_last else self._shared.readers.submit(self._read)
        probabilities = None
        if self._shared.detection:
            if section.duration and not section.first and len(section.samples) == 1:
                guess = functools.partial(self._guess, found, section.duration)
                self._shared.scheduler.speculate(guess)
            found, probabilities = await self._find_speech(found, self._shared.detection)
        if previous:
            await previous
        tracks = self._router.route(found, probabilities)
        end, chunks = section.first + section.own.stop, list[tuple[int, Chunk]]()
        for stream, track in tracks.items():
            if stream not in self._chunkers:
                decoder = self._shared.decoder
                self._chunkers[stream] = Chunker(decoder.window, decoder.fill, self._is_detected)
            cut = self._chunkers[stream].add(Chunk.of(track, section.first), section.own)
            chunks += ((stream, chunk) for chunk in cut)
        for stream, chunker in self._chunkers.items():
            chunks += ((stream, chunk) for chunk in chunker.close(None if is_last else end))
        self._duration = math.inf if section.duration is None else section.duration
        for stream, chunk in sorted(chunks, key=lambda pair: pair[1].source[0]):
            self._starts[self._count] = int(chunk.source[0])
            self._tasks.spawn(self._transcribe(self._count, stream, chunk))
            self._count += 1
        self._position = end
        if is_last:
            del self._sections, self._router
            self._chunkers.clear()
            if self._review:
                self._review.end(self._count)
        self._deliver()

    async def _find_speech(
        self, found: Candidates, detection: Stage
    ) -> tuple[Candidates, dict[int, Floats]]:
        if found.voices:
            voices, probabilities = await self._find_speech(found.voices, detection)
            if talk_at_once(probabilities):
                return voices, probabilities
        work = [
            vad.detect(x.spliced, x.powers, detection, self._tasks) for x in found.channels.values()
        ]
        each = [await work[0]] if len(work) == 1 else await self._tasks.gather(work)
        return found, dict(zip(found.channels, each, strict=True))

    async def _transcribe(self, number: int, stream: int, chunk: Chunk) -> None:
        if self._review:
            self._shared.scheduler.meanwhile(lambda: (chunk.seconds, chunk.stretches))
            self._finish(number, await self._review.hear(number, stream, chunk))
            return
        if self._guessed and self._guessed[0] == len(chunk):
            found = await self._guessed[1]
        else:
            found = await self._decode(chunk, self._duration)
        self._finish(number, [Heard(chunk, found)])

    def _guess(self, found: Candidates, duration: float) -> None:
        """A clip that is loud throughout mostly reaches the model as it is."""
        is_undecided = self._duration == math.inf and found.is_mixed
        if is_undecided and len(found.channels[0].powers) <= self._shared.decoder.window:
            whole = Chunk.of(Track(found.channels[0], None, None), 0)
            if len(whole) >= SHORTEST_CHUNK and has_no_gap(whole):
                self._guessed = len(whole), self._tasks.spawn(self._decode(whole, duration))

    def _decode(self, chunk: Chunk, duration: float) -> Coroutine[Any, Any, Hypothesis]:
        beyond = (int(chunk.source[-1]) + 1) / FRAME_RATE - duration
        request = Request(
            chunk.samples,
            amplifier(chunk) if self._is_detected else None,
            padding=round(max(beyond, 0) * SAMPLE_RATE),
        )
        return self._shared.decoder.decode(request, self._tasks, self._shared.pool)

    def _finish(self, number: int, heard: Sequence[Heard]) -> None:
        options, order = self._shared.options, itertools.count()
        for part in heard:
            timer = Timer(part.chunk, self._duration, fits=bool(self._review))
            for segment in timer.segments(
                part.hypothesis, options.timestamps, options.word_timestamps
            ):
                heapq.heappush(self._early, (segment.start, number, next(order), segment))
        del self._starts[number]
        self._deliver()

    def _settled(self) -> int:
        """The frame before which no further segment can start."""
        held = (x.start for x in self._chunkers.values() if x.start is not None)
        return min([self._position, *held, *self._starts.values()])

    def _deliver(self) -> None:
        is_finished = self._duration < math.inf and not self._starts
        settled = math.inf if is_finished else self._settled() / FRAME_RATE
        while self._early and self._early[0][0] < settled:
            self._segments.append(heapq.heappop(self._early)[-1])
            self._tell(self._segments[-1])
        if is_finished:
            self._tell(self._transcript())
            self._tasks.close()

    def _transcript(self) -> Transcript:
        spoken: Counter[str | None] = Counter()
        for segment in self._segments:
            spoken[segment.language] += round((segment.end - segment.start) * FRAME_RATE)
        return Transcript(
            text=joined(segment.text for segment in self._segments),
            language=max(spoken, key=spoken.__getitem__, default=self._shared.decoder.language),
            segments=self._segments,
            duration=self._duration,
        )
