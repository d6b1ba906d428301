"""Transcribing recordings, with the chunks of all of them sharing batches.

    source        reads a recording in sections, on a thread
    channels      drops silent channels and copies, and later routes the rest into tracks
    unmixing      parts two voices that were panned into both channels
    vad           finds the speech in each channel, on the device
    chunks        cuts each track at pauses, and takes out the long gaps
    conditioning  amplifies a quiet chunk, and lowers steady noise
    decoder       is the model, which gives timed tokens for a chunk
    review        is for an autoregressive one. It has `languages` settle each chunk's with its
                  neighbours, `retry` hear again what looped or was left out, and `invention` drop
                  what was made up
    timing        maps the result back to the recording

`recording` holds these steps as coroutines, and `scheduler` batches what they ask of the device.
"""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

import legato as lg
from legato.speech import vad
from legato.speech.bucketing import BucketScheduler, patience
from legato.speech.decoder import Decoder
from legato.speech.frames import SAMPLE_RATE
from legato.speech.recording import Options, Recording, Shared
from legato.speech.scheduler import HEAD_START, Scheduler
from legato.speech.source import Unmeasured, is_ready
from legato.speech.staging import Inline, copying_threads
from legato.speech.transcript import Segment, Transcript

#: A recording's number, and one of its segments, or at its end its transcript or its error.
Event: TypeAlias = tuple[int, Segment | Transcript | lg.Error]

#: Decoders release Python's lock, so more threads help up to about this many.
READING_THREADS = 8
#: Samples of up to this length are read on the caller's thread, or in groups.
CLIP_SECONDS = 60
# Larger batches are hardly quicker for each chunk.
_CHUNKS_ON_GPU, _CHUNKS_ON_CPU = 64, 8
# A long recording has three such batches in memory. Smaller ones would be slower.
_CHUNKS_PER_RECORDING = 16
# The batches' worth of recordings that may be under way: at the detector, decoded, and aligned.
_BATCHES_AHEAD = 4
# Clips are cut so many at a time for buckets, as to look all those over costs a good part of one.
_CLIPS_AT_ONCE = 8


@dataclass(frozen=True)
class Batching:
    device: str
    #: The batch size that the caller gave, if any.
    given: int | None
    bytes_per_chunk: int

    @functools.cached_property
    def size(self) -> int:
        """The most chunks in a batch: by default a power of two, which seldom differs by run."""
        if self.given is not None:
            return self.given
        most = _CHUNKS_ON_GPU if self.device.startswith("cuda") else _CHUNKS_ON_CPU
        fitting = max(lg.extend.free_memory(self.device) // 2 // self.bytes_per_chunk, 1)
        return min(most, 1 << fitting.bit_length() - 1)

    @property
    def per_recording(self) -> int:
        """How many of those each unfinished recording allows for, which bounds its memory."""
        return self.given or _CHUNKS_PER_RECORDING


def transcribe(
    audios: Iterable[Any],
    options: Options,
    decoder: Decoder,
    detector: vad.Detector | None,
    batching: Batching,
    progress: Callable[[int, float], object] | None,
) -> Generator[Event, None, None]:
    on_gpu, failures = batching.device.startswith("cuda"), list[Exception]()
    # It seldom needs the default batch size, which takes a call to the driver.
    is_one_clip = (
        isinstance(audios, list) and len(audios) == 1 and is_clip(audios[0], options.sample_rate)
    )
    reading = ThreadPoolExecutor(READING_THREADS, "legato-reading")
    pool = Inline() if is_one_clip else copying_threads()
    detection = None
    if detector:
        # Beside so quick a model, the host's time for each of the detector's launches tells.
        most = vad.batch_size(on_gpu) * (2 if on_gpu and decoder.has_buckets else 1)
        most = min(most, 4 * batching.size) if on_gpu and not is_one_clip else most
        detection = vad.stage(detector, most, pool, decoder.window)
    scheduler = (BucketScheduler if decoder.has_buckets else Scheduler)(on_gpu)
    shared = Shared(options, decoder, detection, scheduler, reading, pool)
    for_clips, unmeasured = replace(shared, readers=pool), Unmeasured()
    for_ready = replace(shared, readers=Inline(), measure=unmeasured)
    waiting = enumerate(_taken(audios, failures))
    unfinished, readers, events = dict[int, Recording](), deque[Recording](), deque[Event]()

    side_by_side = 1 if is_one_clip else batching.size
    most_unfinished = (_BATCHES_AHEAD + decoder.has_buckets * patience(on_gpu)) * side_by_side

    clips: list[Recording] = []

    def tell(number: int, outcome: Any) -> None:
        events.append((number, outcome))

    def admit() -> None:
        """Short clips are read in groups, none while others are cut: they would fight for the GIL.

        The first group is only what gives the device its head start.
        """
        nonlocal clips
        if clips and clips[-1].has_more:
            return
        clips, group = [], side_by_side if unfinished else min(HEAD_START, side_by_side)
        while len(readers) < (group if clips else min(READING_THREADS, side_by_side)):
            if len(unfinished) == most_unfinished or not (item := next(waiting, None)):
                break
            number, audio = item
            is_short = is_clip(audio, options.sample_rate)
            uses = for_clips if is_short else shared
            uses = for_ready if is_short and is_ready(audio, options.sample_rate) else uses
            unfinished[number] = Recording(audio, uses, functools.partial(tell, number))
            readers.append(unfinished[number])
            clips = [*clips, readers[-1]] if is_short else []
        unmeasured.measure(pool)
        for clip in clips:
            clip.wait_until_read()

    def feed() -> bool:
        """Recordings take turns, so that their files are decoded side by side."""
        admit()
        if not readers:
            return False
        for _ in range(min(len(readers), _CLIPS_AT_ONCE if clips and decoder.has_buckets else 1)):
            if (reader := readers.popleft()).has_more:
                reader.feed()
            if reader.has_more:
                readers.append(reader)
        return True

    def batch_size() -> int:
        if is_one_clip and shared.scheduler.waiting_chunks() < 2:
            return 1
        return min(batching.size, batching.per_recording * max(len(unfinished), 1))

    told: dict[int, float] = {}
    try:
        while shared.scheduler.step(batch_size(), feed):
            for number, recording in unfinished.items() if progress else ():
                if progress and told.get(number) != (seconds := recording.seconds_done):
                    told[number] = seconds
                    progress(number, seconds)
            while events:
                number, outcome = event = events.popleft()
                if not isinstance(outcome, Segment):
                    del unfinished[number]
                    told.pop(number, None)
                yield event
    finally:
        reading.shutdown(wait=False, cancel_futures=True)
    assert not unfinished
    for failure in failures:
        raise failure


def is_clip(audio: Any, sample_rate: int) -> bool:
    """Whether it is in memory already, and short."""
    return hasattr(audio, "shape") and math.prod(audio.shape) <= CLIP_SECONDS * min(
        sample_rate, SAMPLE_RATE
    )


def _taken(audios: Iterable[Any], failures: list[Exception]) -> Iterator[Any]:
    """An iterator may refill an array once it is asked for the next. If it fails, that can wait."""
    refills = not isinstance(audios, list | tuple | np.ndarray)
    try:
        for audio in audios:
            yield np.array(audio) if refills and hasattr(audio, "shape") else audio
    except Exception as error:
        failures.append(error)


def in_order(numbered: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
    early, turn = dict[int, Any](), 0
    for number, outcome in numbered:
        early[number] = outcome
        while turn in early:
            yield turn, early.pop(turn)
            turn += 1
