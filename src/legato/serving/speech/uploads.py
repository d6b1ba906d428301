"""Decoding an upload, within the limits. Its file has no name, so it cannot be left behind."""

import io
import os
import re
import threading
import wave
from collections.abc import Generator, Iterator
from typing import IO, Any

import numpy as np

import legato as lg
from legato.speech.frames import SAMPLE_RATE, Floats, concatenated
from legato.speech.pipeline import CLIP_SECONDS
from legato.speech.source import Decoded

# Channels are compared in pairs, so their cost grows with the square.
_MAX_CHANNELS = 16
# Of 16-bit samples, Starlette keeps about so many in memory.
_PLAIN_SECONDS = 32
_PLAIN_HEADER_BYTES = 4096
_ENDING = re.compile(r"\.[A-Za-z0-9]{1,8}")


class Upload:
    """Of its name only the ending is used, by which a format with no header is known."""

    def __init__(self, file: IO[bytes], name: str | None, max_seconds: float) -> None:
        ending = os.path.splitext(name or "")[1]
        self._source = lg.audio.Opened(file, "audio" + ending * bool(_ENDING.fullmatch(ending)))
        self._max_seconds = max_seconds
        #: It is held while a thread reads, so that the descriptor is not closed and used again.
        self._lock = threading.Lock()
        self._blocks: Generator[Floats, None, None] | None = None
        self.is_closed = False

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(self._source.warnings))

    def plain_samples(self) -> Any:
        """Those of a short WAV that holds just what a model takes, and else None.

        This needs no thread and no system call, which together cost more than a GPU does.
        """
        file, most = self._source.file, min(self._max_seconds, _PLAIN_SECONDS) * SAMPLE_RATE
        if (size := file.seek(0, os.SEEK_END)) > 2 * most:
            return None
        file.seek(0)
        try:
            with wave.open(header := io.BytesIO(file.read(_PLAIN_HEADER_BYTES)), "rb") as sound:
                *layout, count = sound.getparams()[:4]
        except (wave.Error, EOFError, RuntimeError):
            return None
        # What is cut short, or goes on after its samples, takes the decoders' care.
        if layout != [1, 2, SAMPLE_RATE] or not 0 < 2 * count == size - file.seek(header.tell()):
            return None
        data = file.read()
        self.close()
        return np.frombuffer(data, np.int16)

    def audio(self) -> Any:
        """The samples of a clip, or what decodes a longer recording as it is transcribed."""
        blocks, count = [], 0
        for block in self._read():
            blocks.append(block)
            if (count := count + block.size) > CLIP_SECONDS * SAMPLE_RATE:
                break
        else:
            self.close()
            return blocks[0] if len(blocks) == 1 else concatenated(blocks or [np.zeros((1, 0))], 1)
        with self._lock:
            self._stop_reading()
            if not self.is_closed and self._source.lasts_over(self._max_seconds):
                raise self._too_long()
        return Decoded(self._read())

    def close(self) -> None:
        """It may wait for a thread that reads."""
        self.is_closed = True
        with self._lock:
            self._stop_reading()
            self._source.file.close()

    def _stop_reading(self) -> None:
        if self._blocks:
            self._blocks.close()

    def _read(self) -> Iterator[Floats]:
        """From the start. What it raises ends only this recording."""
        self._blocks = blocks = lg.audio.stream(self._source, SAMPLE_RATE, mono=False, int16=True)
        count = 0
        while (block := self._next(blocks)) is not None:
            if len(block) > _MAX_CHANNELS:
                raise lg.FileError(f"it has {len(block)} channels; the limit is {_MAX_CHANNELS}")
            if (count := count + block.shape[1]) > self._max_seconds * SAMPLE_RATE:
                raise self._too_long()
            yield block

    def _next(self, blocks: Iterator[Floats]) -> Floats | None:
        with self._lock:
            if self.is_closed:
                raise lg.FileError("the request has ended")
            return next(blocks, None)

    def _too_long(self) -> lg.Error:
        return lg.FileError(f"the audio lasts over the limit of {self._max_seconds:g} s")
