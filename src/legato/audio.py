"""Reading audio files."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from legato.ir.errors import DependencyError, FileError, MissingFileError
from legato.ops.arguments import as_int

__all__ = ["load"]

# Frames read at a time. A header may claim any length, so nothing is allocated on its word.
_BLOCK_FRAMES = 1 << 18


def _seekable(file: BinaryIO) -> BinaryIO:
    return file if file.seekable() else io.BytesIO(file.read())


def load(
    path: str | os.PathLike[str], sample_rate: int | None = None, mono: bool = True
) -> tuple[np.ndarray[Any, np.dtype[np.float32]], int]:
    """The samples of a WAV, FLAC, MP3, Ogg or Opus file, and their rate.

    They are float32, [time] or [channels, time], and are resampled if `sample_rate` is given.
    `mono` gives the mean of the channels.
    """
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise DependencyError('reading audio needs legato\'s extra "models"') from error

    wanted = None if sample_rate is None else as_int("audio.load", "sample_rate", sample_rate, 1)
    try:
        with Path(path).open("rb") as file, soundfile.SoundFile(_seekable(file)) as sound:
            rate = sound.samplerate
            blocks = [np.empty((0, 1 if mono else sound.channels), np.float32)]
            while len(block := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                blocks.append(block.mean(axis=1, keepdims=True) if mono else block)
    except FileNotFoundError:
        raise MissingFileError(f"{path}: no such file") from None
    except OSError as error:
        raise FileError(f"{path}: {(error.strerror or str(error)).lower()}") from None
    except (soundfile.SoundFileError, TypeError) as error:
        reason = getattr(error, "error_string", str(error)).rstrip(".")
        raise FileError(f"{path}: cannot be read as audio ({reason})") from None

    samples = np.concatenate(blocks)
    if not np.isfinite(samples).all():
        raise FileError(f"{path}: has samples that are NaN or infinite")
    if wanted not in (None, rate):
        samples = soxr.resample(samples, rate, wanted)
    return np.ascontiguousarray(samples[:, 0] if mono else samples.T), wanted or rate
