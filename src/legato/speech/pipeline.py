"""Transcribing recordings, with the chunks of all of them sharing batches.

    source        reads a recording in sections, on a thread
    channels      drops silent channels and copies, and later routes the rest into tracks
    unmixing      parts two voices that were panned into both channels
    vad           finds the speech in each channel, on the device
    chunks        cuts each track at pauses, and takes out the long gaps
    conditioning  amplifies a quiet chunk, and lowers steady noise
    decoder       is the model, which gives timed tokens for a chunk
    languages     settles each chunk's language with its neighbours
    retry         hears again what looped or was left out, and `invention` drops what was made up
    timing        maps the result back to the recording

`recording` holds these steps as coroutines, and `scheduler` batches what they ask of the device.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

import legato as lg
from legato.speech import vad
from legato.speech.decoder import Decoder
from legato.speech.frames import SAMPLE_RATE
from legato.speech.recording import Options, Recording, Shared
from legato.speech.scheduler import Scheduler, Stage
from legato.speech.staging import Inline
from legato.speech.transcript import Segment, Transcript

#: A recording's number, and one of its segments, or at its end its transcript or its error.
Event: TypeAlias = tuple[int, Segment | Transcript | lg.Error]

# Decoders and NumPy's copies release Python's lock, so more threads help up to about this many.
_THREADS = 8
# Larger batches are hardly quicker for each chunk.
_CHUNKS_ON_GPU, _CHUNKS_ON_CPU = 64, 8
# A long recording has three such batches in memory. Smaller ones would be slower.
_CHUNKS_PER_RECORDING = 16
# The batches' worth of recordings that may be under way: at the detector, decoded, and aligned.
_BATCHES_AHEAD = 4
# A window of the detector takes 11 MB in fp16. A GPU takes about as long for 64 as for one.
_WINDOWS_ON_GPU, _WINDOWS_ON_CPU = 64, 8


@dataclass(frozen=True)
class Batching:
    device: str
    #: The most chunks in a batch.
    size: int
    #: How many of those each unfinished recording allows for, which bounds the memory of one.
    per_recording: int

    @classmethod
    def on(cls, device: str, size: int | None, bytes_per_chunk: int) -> Batching:
        """By default a power of two, so that it seldom differs from one run to the next."""
        if size is not None:
            return cls(device, size, size)
        most = _CHUNKS_ON_GPU if device.startswith("cuda") else _CHUNKS_ON_CPU
        fitting = max(lg.extend.free_memory(device) // 2 // bytes_per_chunk, 1)
        return cls(device, min(most, 1 << fitting.bit_length() - 1), _CHUNKS_PER_RECORDING)


def transcribe(
    audios: Iterable[Any],
    options: Options,
    decoder: Decoder,
    detector: vad.Detector | None,
    batching: Batching,
    progress: Callable[[int, float], object] | None,
) -> Generator[Event, None, None]:
    on_gpu, failures = batching.device.startswith("cuda"), list[Exception]()
    reading, pool = (
        Inline() if _is_one_clip(audios) else ThreadPoolExecutor(_THREADS, f"legato-{name}")
        for name in ("reading", "staging")
    )
    detection = None
    if detector:
        most = min(_WINDOWS_ON_GPU, 4 * batching.size) if on_gpu else _WINDOWS_ON_CPU
        launch = functools.partial(detector.launch, pool=pool)
        detection = Stage(launch, most, chunks=vad.HOP / decoder.window)
    shared = Shared(options, decoder, detection, Scheduler(on_gpu), reading, pool)
    waiting = enumerate(_taken(audios, failures))
    unfinished, readers, events = dict[int, Recording](), deque[Recording](), deque[Event]()

    most_unfinished = _BATCHES_AHEAD * batching.size

    def tell(number: int, outcome: Any) -> None:
        events.append((number, outcome))

    def feed() -> bool:
        """Recordings take turns, so that their files are decoded side by side."""
        while len(readers) < min(_THREADS, batching.size) and len(unfinished) < most_unfinished:
            if not (item := next(waiting, None)):
                break
            unfinished[item[0]] = Recording(item[1], shared, functools.partial(tell, item[0]))
            readers.append(unfinished[item[0]])
        if not readers:
            return False
        if (reader := readers.popleft()).has_more:
            reader.feed()
        if reader.has_more:
            readers.append(reader)
        return True

    def batch_size() -> int:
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
        for threads in (reading, pool):
            threads.shutdown(wait=False, cancel_futures=True)
    assert not unfinished
    for failure in failures:
        raise failure


def _is_one_clip(audios: Iterable[Any]) -> bool:
    alone = isinstance(audios, list) and len(audios) == 1 and hasattr(audios[0], "shape")
    return alone and np.prod(audios[0].shape) <= 60 * SAMPLE_RATE  # type: ignore[index, return-value]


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
