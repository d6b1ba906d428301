"""Audio files as samples, whole or in pieces, at any rate."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from typing import IO

import numpy as np

from legato.audio.blocks import Block, Samples, Undecodable, package
from legato.audio.decoders import decode
from legato.ir.errors import FileError, MissingFileError
from legato.ops.arguments import as_int
from legato.runtime.files import as_path

# FFmpeg takes whatever follows a tag of 1 MiB, as a picture makes it, for MP3.
_LARGE_TAG = 1 << 19


def load(
    path: str | os.PathLike[str], sample_rate: int | None = None, mono: bool = True
) -> tuple[Samples, int]:
    """The samples of an audio file, or of the sound of a video, and their rate.

    They are float32, [time] or [channels, time], and are resampled if `sample_rate` is given.
    `mono` gives the mean of the channels.
    """
    wanted = None if sample_rate is None else as_int("audio.load", "sample_rate", sample_rate, 1)
    blocks, rates = zip(*_read(os.fspath(as_path("audio.load", path)), wanted, mono), strict=True)
    return np.ascontiguousarray(np.concatenate(blocks, axis=-1)), rates[0]


def stream(path: str | os.PathLike[str], sample_rate: int, mono: bool = True) -> Iterator[Samples]:
    """The samples that `load` gives, in pieces of a few seconds, for files of any length."""
    wanted = as_int("audio.stream", "sample_rate", sample_rate, 1)
    blocks = _read(os.fspath(as_path("audio.stream", path)), wanted, mono)
    return (block for block, _ in blocks if block.size)


def _read(path: str, wanted: int | None, mono: bool) -> Iterator[Block]:
    """Blocks with time last. Files that were joined may change their rate part way."""
    for rate, run in itertools.groupby(_decoded(path, mono), operator.itemgetter(1)):
        wanted = wanted or rate
        blocks = (block for block, _ in run)
        for block in blocks if rate == wanted else _resampled(blocks, rate, wanted):
            yield block[:, 0] if mono else block.T, wanted


def _tag_bytes(header: bytes) -> int:
    """The length of an ID3v2 tag, of which each of four bytes holds seven bits."""
    bits = enumerate(reversed(header[6:]))
    return 10 + sum((byte & 127) << 7 * n for n, byte in bits) if header[:3] == b"ID3" else 0


@contextlib.contextmanager
def _seekable(path: str) -> Iterator[IO[bytes]]:
    """The file, or a copy of it if it is a pipe or starts with a large tag."""
    if "\0" in path:
        raise FileNotFoundError
    with open(path, "rb") as file:
        tag = _tag_bytes(file.peek(10)[:10])
        if file.seekable() and tag < _LARGE_TAG:
            os.lseek(file.fileno(), 0, os.SEEK_SET)
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            file.read(tag)
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _decoded(path: str, mono: bool) -> Iterator[Block]:
    def warn(problem: str) -> None:
        warnings.warn(f"{path}: {problem}", RuntimeWarning, stacklevel=1)

    try:
        with _seekable(path) as file:
            channels = None
            for block, rate in decode(file.fileno(), warn):
                channels = channels or block.shape[1]
                if not np.isfinite(block).all():
                    raise FileError(f"{path}: has samples that are NaN or infinite")
                if not mono and block.shape[1] != channels:
                    raise Undecodable("its number of channels changes, so it can only be mono")
                yield _mean(block) if mono else block, rate
    except FileError:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"{path}: no such file") from None
    except OSError as error:
        raise FileError(f"{path}: {(error.strerror or str(error)).lower()}") from None
    except Undecodable as error:
        raise FileError(f"{path}: cannot be read as audio ({error})") from None


def _mean(block: Samples) -> Samples:
    # NumPy's own mean is ten times slower along so short an axis.
    total: Samples = sum(block.T[1:], block[:, 0])
    return total[:, None] / np.float32(block.shape[1])


def _resampled(blocks: Iterator[Samples], rate: int, wanted: int) -> Iterator[Samples]:
    first = next(blocks)
    resampler = package("soxr").ResampleStream(rate, wanted, first.shape[1])
    for block in itertools.chain([first], blocks):
        # From a very low rate, a whole block would become more than memory holds.
        for start in range(0, len(block), step := 8 * rate):
            yield resampler.resample_chunk(np.ascontiguousarray(block[start : start + step]))
    yield resampler.resample_chunk(first[:0], last=True)
