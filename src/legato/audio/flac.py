"""Decoding a long FLAC on several threads, as one is slower than a GPU is at transcribing it.

Each thread seeks to a stretch of its own. A seek goes by frame numbers, which mislead in a file
that was cut, joined or damaged. So a stretch counts only if it starts with the very samples that
the one before ended with, and is otherwise decoded in turn.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from legato.audio import sndfile
from legato.audio.blocks import Block, Samples, Span, package

_THREADS = min(len(os.sched_getaffinity(0)), 8)
# Over all channels. Longer stretches take fewer seeks, and more memory.
_STRETCH_SAMPLES = 1 << 18
_OVERLAP = 1024


@dataclass(frozen=True)
class _Stretch:
    #: With the overlap before it.
    samples: Samples
    #: The file, opened anew, and its decoder, which has got to the end of the stretch.
    span: Span
    sound: Any
    resources: contextlib.ExitStack


def read(sound: Any, span: Span, count: int) -> Generator[Block, None, int]:
    """`sndfile.read` for a FLAC that was just opened. `span.tell()` then says how far it got."""
    size = _STRETCH_SAMPLES // sound.channels
    if span.start or count < 4 * size:
        return (yield from sndfile.read(sound, count))
    starts = iter(range(size, count - size + 1, size))
    ahead, current, done = deque[Future[_Stretch | None]](), span, 0
    tail = np.empty((0, sound.channels), np.float32)
    with ThreadPoolExecutor(_THREADS, "legato-flac") as pool, contextlib.ExitStack() as adopted:
        try:
            while done < count:
                stretch = ahead.popleft().result() if ahead else None
                while len(ahead) < _THREADS and (start := next(starts, None)):
                    ahead.append(pool.submit(_decode, span, start, size))
                if stretch and _follows(stretch, current, tail):
                    adopted.close()
                    adopted.push(stretch.resources)
                    sound, current, tail = stretch.sound, stretch.span, stretch.samples[-_OVERLAP:]
                    done += size
                    yield stretch.samples[_OVERLAP:], sound.samplerate
                    continue
                if stretch:
                    stretch.resources.close()
                end = min(done + size, count)
                for block, rate in sndfile.read(sound, end - done):
                    done, tail = done + len(block), block[-_OVERLAP:]
                    yield block, rate
                if done < end:
                    break
            os.lseek(span.descriptor, current.tell(), os.SEEK_SET)
        finally:
            for unused in filter(None, (future.result() for future in ahead)):
                unused.resources.close()
    return done


def _follows(stretch: _Stretch, before: Span, tail: Samples) -> bool:
    """Silence proves nothing. Nor does a file that is joined on, which may have the same sound."""
    start, end = max(before.tell() - sndfile.READ_AHEAD, 1), stretch.span.tell()
    is_same_file = start < end and not any(replace(before, end=end).find(b"fLaC", start))
    is_same = np.array_equal(stretch.samples[:_OVERLAP], tail)
    return is_same_file and is_same and bool(np.ptp(tail, axis=0).any())


def _decode(span: Span, start: int, size: int) -> _Stretch | None:
    errors = OSError, package("soundfile").SoundFileError
    with contextlib.ExitStack() as resources, contextlib.suppress(*errors):
        # A duplicate of the descriptor would share its position.
        own = replace(span, descriptor=os.open(f"/proc/self/fd/{span.descriptor}", os.O_RDONLY))
        resources.callback(os.close, own.descriptor)
        if sound := sndfile.open_sound(own):
            resources.enter_context(sound).seek(start - _OVERLAP)
            samples = sound.read(_OVERLAP + size, sndfile.dtype_of(sound), always_2d=True)
            if len(samples) == _OVERLAP + size:
                return _Stretch(samples, own, sound, resources.pop_all())
    return None
