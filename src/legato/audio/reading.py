"""Audio files as samples, whole or in pieces, at any rate."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import shutil
import tempfile
import warnings
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from typing import IO

import numpy as np

from legato._util.errors import FileError, MissingFileError
from legato._util.files import as_path, reporting
from legato.audio import ffmpeg
from legato.audio.blocks import Block, Samples, Soundless, Span, Undecodable, as_floats, package
from legato.audio.decoders import decode
from legato.ops.core.arguments import as_int


class NoSoundError(FileError):
    """A file is no recording: it is text, say, or a video with no sound track."""


@dataclass(frozen=True)
class Opened:
    """For `stream`: a file with a descriptor and no path, such as an upload. It is left open."""

    file: IO[bytes]
    #: For messages, and with the ending by which a format with no header is known.
    name: str
    #: What would have been a `RuntimeWarning`.
    warnings: list[str] = field(default_factory=list)

    def lasts_over(self, seconds: float) -> bool:
        """Whether its header and packets say so. Decoding is much slower, and may find more."""
        with contextlib.suppress(Undecodable, OSError):
            return ffmpeg.lasts_over(_span(self.file, self.name), seconds)
        return False


def load(
    path: str | os.PathLike[str], sample_rate: int | None = None, mono: bool = True
) -> tuple[Samples, int]:
    """The samples of an audio file, or of the sound of a video, and their rate.

    They are float32, [time] or [channels, time], and are resampled if `sample_rate` is given.
    `mono` gives the mean of the channels. A pipe is first copied to a temporary file.

    The content decides the format. Only one with no header, such as .gsm, .ul, .al or .g722, goes
    by its ending. Of several sound tracks, the main one is read, with a `RuntimeWarning`.

    Where sound starts late or pauses, silence keeps the times, to within 0.1 s. A jump of the clock
    that the picture does not run through is closed up if it is over 10 s in Ogg or MPEG streams, or
    an hour in others. A header whose length is zero or stale loses no samples.

    Joined files of one format are read in turn, at the rate of the first. Without `mono`, a part
    with another number of channels has its mean in each. Of joined files of different formats only
    the first is read. A `RuntimeWarning` says so if the rest holds a recording in a common format,
    or is over 2% of the bytes and about 10 KB.

    A file that is cut short or damaged gives what can be decoded, with a `RuntimeWarning`, or a
    `FileError` if nothing can. Silence keeps the times where frames carry them, as in FLAC, Ogg,
    MP4 and Matroska; in bare MP3, AAC and AC-3, later sound comes early. Nothing shows a cut in a
    format that states no length, nor damage to uncompressed samples.
    """
    wanted = None if sample_rate is None else as_int("audio.load", "sample_rate", sample_rate, 1)
    blocks, rates = zip(*_read(os.fspath(as_path("audio.load", path)), wanted, mono), strict=True)
    return np.ascontiguousarray(np.concatenate(blocks, axis=-1)), rates[0]


def stream(
    path: str | os.PathLike[str] | Opened,
    sample_rate: int,
    mono: bool = True,
    *,
    int16: bool = False,
) -> Generator[Samples, None, None]:
    """The samples that `load` gives, in pieces of a few seconds, for files of any length.

    With `int16`, a piece of a 16-bit WAV, AIFF or FLAC that has one channel and the wanted rate
    may come as it was stored.
    """
    wanted = as_int("audio.stream", "sample_rate", sample_rate, 1)
    source = path if isinstance(path, Opened) else os.fspath(as_path("audio.stream", path))
    return (block for block, _ in _read(source, wanted, mono, int16) if block.size)


def _span(file: IO[bytes], name: str) -> Span:
    return Span(
        file.fileno(), 0, os.lseek(file.fileno(), 0, os.SEEK_END), os.path.splitext(name)[1]
    )


def _read(
    path: str | Opened, wanted: int | None, mono: bool, int16: bool = False
) -> Iterator[Block]:
    """Blocks with time last. Files that were joined may change their rate part way."""
    for rate, run in itertools.groupby(
        _decoded(path, mono, wanted if int16 else None), operator.itemgetter(1)
    ):
        wanted = wanted or rate
        blocks = (block for block, _ in run)
        for block in blocks if rate == wanted else _resampled(blocks, rate, wanted):
            yield block[:, 0] if mono else block.T, wanted


@contextlib.contextmanager
def _seekable(path: str) -> Iterator[IO[bytes]]:
    """The file, or a copy of a pipe. The copy has no name, so it cannot be left behind."""
    if "\0" in path:
        raise FileNotFoundError
    with open(path, "rb", buffering=0) as file:
        if file.seekable():
            yield file
            return
        with contextlib.ExitStack() as stack:
            with reporting(f"{path}: cannot copy the pipe to a temporary file (see TMPDIR)"):
                copy = stack.enter_context(tempfile.TemporaryFile(buffering=0))
                with open(copy.fileno(), "wb", closefd=False) as writer:
                    shutil.copyfileobj(file, writer)
            yield copy


def _decoded(source: str | Opened, mono: bool, int16_rate: int | None) -> Iterator[Block]:
    """Only one channel at `int16_rate` is left as integers."""
    path = source if isinstance(source, str) else source.name

    def warn(problem: str) -> None:
        if isinstance(source, Opened):
            source.warnings.append(f"{path}: {problem}")
        else:
            warnings.warn(f"{path}: {problem}", RuntimeWarning, stacklevel=1)

    try:
        opening = (
            _seekable(path) if isinstance(source, str) else contextlib.nullcontext(source.file)
        )
        with opening as file:
            span = _span(file, path)
            channels = 1 if mono else None
            with contextlib.closing(decode(span, warn)) as blocks:
                for block, rate in blocks:
                    if block.dtype != np.int16 and not np.isfinite(block).all():
                        raise FileError(f"{path}: has samples that are NaN or infinite")
                    channels = channels or block.shape[1]
                    fits = block.shape[1] == channels
                    samples = (
                        block if fits and (channels, rate) == (1, int16_rate) else as_floats(block)
                    )
                    yield samples if fits else _mixed(samples, channels), rate
    except FileError:
        raise
    except FileNotFoundError:
        raise MissingFileError(f"{path}: no such file") from None
    except OSError as error:
        raise FileError(f"{path}: {(error.strerror or str(error)).lower()}") from None
    except Undecodable as error:
        kind = NoSoundError if isinstance(error, Soundless) else FileError
        raise kind(f"{path}: cannot be read as audio ({error})") from None


def _mixed(block: Samples, channels: int) -> Samples:
    """The mean of the block's channels, in each of `channels`."""
    # NumPy's own mean is ten times slower along so short an axis.
    total: Samples = sum(block.T[1:], block[:, 0])
    mean: Samples = np.broadcast_to(total[:, None], (len(block), channels)) / np.float32(
        block.shape[1]
    )
    return mean


def _resampled(blocks: Iterator[Samples], rate: int, wanted: int) -> Iterator[Samples]:
    first = next(blocks)
    resampler = package("soxr").ResampleStream(rate, wanted, first.shape[1])
    for block in itertools.chain([first], blocks):
        # From a very low rate, a whole block would become more than memory holds.
        for start in range(0, len(block), step := 8 * rate):
            yield resampler.resample_chunk(np.ascontiguousarray(block[start : start + step]))
    yield resampler.resample_chunk(first[:0], last=True)
