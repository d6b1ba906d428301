"""Voice activity detection with pyannote's segmentation model, through the ONNX importer."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np

import legato as lg
from legato.speech import staging
from legato.speech.frames import (
    FRAME_SAMPLES,
    SILENCE,
    Floats,
    Mask,
    Spliced,
    frames_in,
    smoothed,
    without_short,
)
from legato.speech.scheduler import Stage, TaskGroup
from legato.speech.source import CONTEXT
from legato.speech.staging import Inline, laid_out

# The model hears 10 s at a time, and is least sure at the ends, where windows therefore overlap.
WINDOW = frames_in(10)
HOP = WINDOW - 2 * CONTEXT
# Its outputs are 270 samples apart, and each is of 990. The first class is that nobody speaks.
_OUTPUT_STEP, _OUTPUT_SPAN, _OUTPUT_SHAPE = 270, 990, (589, 7)
_NEAREST_OUTPUT = np.clip(
    np.rint(((np.arange(WINDOW) + 0.5) * FRAME_SAMPLES - _OUTPUT_SPAN / 2) / _OUTPUT_STEP),
    0,
    _OUTPUT_SHAPE[0] - 1,
).astype(int)
_SHORTEST_SPEECH = frames_in(0.1)
# The model misses a voice 40 dB under another in its window, so levels are first brought closer.
_LEVEL_REACH = frames_in(0.4)
_MAX_BOOST = 10
# A window takes 11 MB in fp16. A GPU takes about as long for 64 as for one.
_WINDOWS_ON_GPU, _WINDOWS_ON_CPU = 64, 8


class Window(NamedTuple):
    """The frames of `samples` from `start` to `end`."""

    samples: Spliced
    start: int
    end: int


class Detector:
    def __init__(self, path: str | os.PathLike[str], device: str | None = None) -> None:
        from legato import onnx  # Its package is needed only by those who detect speech.

        with lg.default_device(device) as self.device:
            half = lg.float16 if lg.float16 in lg.extend.fast_dtypes() else None
            self._model = onnx.load(path, dtype=half)
        ranks = [len(spec.shape) for spec in self._model.inputs.values()]
        if ranks != [3] or len(self._model.output_names) != 1:
            raise lg.FileError(f"{path} is not pyannote's segmentation model")
        self._path = path
        rows = {0: lg.Dim("windows", 1)}
        dynamic = {"audio": rows, "places": rows}
        self._program = lg.jit(self._probabilities, dynamic=dynamic, device=self.device)
        self._is_warm = False

    def warmup(self) -> None:
        """Compile now all that any audio can need."""
        if self._is_warm:
            return
        silence = Window(Spliced((np.zeros((WINDOW, FRAME_SAMPLES), np.float32),)), 0, WINDOW)
        self.launch([silence], Inline())()
        self._program.warmup()
        staging.warmup(self.device)
        if self.device.startswith("cuda"):
            # That only grows the arena. A batch that does not fit fails when it comes.
            with contextlib.suppress(MemoryError):
                self.launch([silence] * _WINDOWS_ON_GPU, Inline())()
        self._is_warm = True

    def launch(self, windows: Sequence[Window], pool: Executor) -> Callable[[], list[Floats]]:
        """Queue the windows. Gives what waits for each frame's probability."""
        rows, (spans, places) = len(windows), _packed(windows)
        if self.device.startswith("cuda"):  # A new shape costs more than a few rows.
            rows += -rows % (1 << max(rows.bit_length() - 2, 0))
        starts = [(start * FRAME_SAMPLES, span) for start, span in spans]
        audio = laid_out(starts, (rows, WINDOW * FRAME_SAMPLES), pool, self.device)
        found = self._program(audio, np.array(places + [(0, 0)] * (rows - len(places)), np.int32))
        return lambda: [row[:n] for row, (_, n) in zip(np.asarray(found), places, strict=False)]

    def _probabilities(self, audio: lg.Array, places: lg.Array) -> lg.Array:
        """`places` has each window's first frame and its count, among all those of `audio`."""
        rows, within = audio.shape[0], lg.arange(WINDOW, dtype=lg.int32)
        frames = audio.reshape(rows * WINDOW, FRAME_SAMPLES)[places[:, :1] + within]
        scores = self._model(_levelled(lg.where((within < places[:, 1:])[..., None], frames, 0)))
        if scores.shape[1:] != _OUTPUT_SHAPE:
            raise lg.FileError(f"{self._path} is not pyannote's segmentation model")
        return 1 - lg.exp(scores[:, :, 0][:, _NEAREST_OUTPUT])


def _packed(windows: Sequence[Window]) -> tuple[list[tuple[int, Spliced]], list[tuple[int, int]]]:
    """Frames that windows share are copied once, as the host is slower at that than a GPU.

    Gives what to copy to which frame, and each window's first frame and count there.
    """
    spans: list[tuple[int, Window]] = []
    places, used = [], 0
    for window in windows:
        samples, start, end = window
        last = spans[-1][1] if spans else None
        if last and last.samples is samples and last.start <= start <= last.end <= end:
            spans[-1] = spans[-1][0], Window(samples, last.start, end)
            used += end - last.end
        else:
            spans.append((used, window))
            used += end - start
        places.append((used - (end - start), end - start))
    return [(first, x.samples[x.start : x.end]) for first, x in spans], places


def batch_size(on_gpu: bool) -> int:
    return _WINDOWS_ON_GPU if on_gpu else _WINDOWS_ON_CPU


def stage(detector: Detector, most: int, pool: Executor, chunk_frames: int) -> Stage:
    return Stage(functools.partial(detector.launch, pool=pool), most, chunks=HOP / chunk_frames)


async def detect(samples: Spliced, powers: Floats, stage: Stage, tasks: TaskGroup) -> Floats:
    """The probability of speech in each frame."""
    places = list(windows(powers))
    futures = [tasks.submit(stage, Window(samples, x.start, x.stop)) for x, _ in places]
    return stitched(len(powers), places, [await future for future in futures])


def _levelled(frames: lg.Array) -> lg.Array:
    """Halves each level's distance in dB from its window's loudest, which becomes about 1."""

    def smoothed(x: lg.Array) -> lg.Array:
        size = 2 * _LEVEL_REACH + 1
        return lg.nn.avg_pool1d(x[:, None], size, 1, _LEVEL_REACH, count_include_pad=False)[:, 0]

    # Beside a DC offset, the zeros that pad a window would be its loudest sound.
    is_sound = (frames != 0).any(2, keepdims=True)
    counts = lg.maximum(is_sound.sum(1, keepdims=True), 1) * FRAME_SAMPLES
    centred = lg.where(is_sound, frames - frames.sum((1, 2), keepdims=True) / counts, 0)
    level = smoothed(lg.var(frames, axis=2))
    loudest = level.max(1, keepdims=True) + SILENCE
    level = smoothed(lg.sqrt(lg.maximum(level / loudest, _MAX_BOOST**-4.0)))
    return (centred * lg.rsqrt(level * loudest)[..., None]).reshape(
        frames.shape[0], 1, WINDOW * FRAME_SAMPLES
    )


def windows(powers: Floats) -> Iterator[tuple[slice, slice]]:
    """The frames of each window over a section that is not silent, and those it is trusted for."""
    count = len(powers)
    for start in range(0, max(count - 2 * CONTEXT, 1), HOP):
        is_last = start + WINDOW >= count
        trusted = slice(start + CONTEXT * bool(start), count if is_last else start + CONTEXT + HOP)
        if powers[trusted].max(initial=0) > SILENCE:
            first = max(count - WINDOW, 0) if is_last else start
            yield slice(first, min(first + WINDOW, count)), trusted


def stitched(count: int, places: Sequence[tuple[slice, slice]], found: Sequence[Any]) -> Floats:
    """The probability of speech in each frame of a section, from those of its `windows`."""
    probability = np.zeros(count, np.float32)
    for (window, trusted), row in zip(places, found, strict=True):
        probability[trusted] = row[trusted.start - window.start : trusted.stop - window.start]
    return probability


def is_speech(probability: Floats) -> Mask:
    return without_short(probability > 0.5, _SHORTEST_SPEECH)


def by_level(powers: Floats) -> Floats:
    """In place of the detector: 1 for a frame that is loud for its section, and else 0."""
    if not len(powers):
        return powers
    level = smoothed(powers, frames_in(0.1))
    ordered = np.sort(level)
    floor, peak = ordered[len(level) // 20], ordered[-1 - len(level) // 200]
    return (level > max(2 * floor, 1e-4 * peak, SILENCE)).astype(np.float32)
