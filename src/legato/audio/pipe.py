"""Decoding sound as it arrives, with no seek and no waiting for its end."""

from __future__ import annotations

import contextlib
import itertools
import operator
import warnings
from collections.abc import Iterator
from typing import IO, Any

from legato._util.errors import DTypeError, FileError
from legato.audio.blocks import Samples, package
from legato.ops.core.arguments import as_int

# FFmpeg would otherwise read seconds ahead. A broadcast's tracks show within this one.
_AT_ONCE = {"analyzeduration": "1000000", "max_probe_packets": "1"}
# A WAV in a pipe cannot know its length.
_ANY_LENGTH = {"ignore_length": "1"}


def listen(
    file: IO[Any], sample_rate: int, mono: bool = True, *, raw_rate: int | None = None
) -> Iterator[Samples]:
    """The pieces that `stream` would give of an open pipe or file, each as soon as it arrives.

    The format is any that FFmpeg reads without seeking, such as WAV, FLAC, Ogg or MP3. With a
    `raw_rate` there is no header, but one channel of little-endian 16-bit samples at that rate.
    Nothing must have been read from `file`. The first piece of a WAV comes once 64 KiB have.
    Damaged packets are left out, with a `RuntimeWarning`.
    """
    try:
        file.fileno()
    except (AttributeError, ValueError):
        wanted = "an open pipe or file that has a descriptor"
        raise DTypeError(f"audio.listen takes {wanted}, not {type(file).__name__}") from None
    rate, raw = as_int("audio.listen", "sample_rate", sample_rate, 1), {}
    if raw_rate is not None:
        raw = {"sample_rate": str(as_int("audio.listen", "raw_rate", raw_rate, 1))}
    return (x.mean(0) if mono else x for x in _pieces(_frames(file, raw), rate))


def _frames(file: IO[Any], raw: dict[str, str]) -> Iterator[Any]:
    av, name = package("av"), getattr(file, "name", None)
    name = name if isinstance(name, str) else "the pipe"
    # No other protocol is allowed, which could open a file or an address, as a playlist would ask.
    options = _AT_ONCE | _ANY_LENGTH | raw | {"protocol_whitelist": "pipe"}
    try:
        with av.open(
            f"pipe:{file.fileno()}",
            format="s16le" if raw else None,
            container_options=options,
            metadata_errors="ignore",
        ) as container:
            if (track := container.streams.best("audio")) is None:
                raise FileError(f"{name}: it has no sound")
            for packet in _packets(container, track):
                try:
                    yield from packet.decode()
                except av.InvalidDataError:
                    warnings.warn(f"{name}: it seems to be damaged", RuntimeWarning, stacklevel=1)
    except av.FFmpegError as error:
        hint = "MP4 needs a file, and samples with no header need their rate given"
        problem = f"{str(error.strerror).lower()}; {hint}"
        raise FileError(f"{name}: cannot be read as audio ({problem})") from None


def _packets(container: Any, track: Any) -> Iterator[Any]:
    # At the end, PyAV trips over any track that began after the others.
    with contextlib.suppress(IndexError):
        yield from container.demux(track)


def _pieces(frames: Iterator[Any], rate: int) -> Iterator[Samples]:
    for _, run in itertools.groupby(
        frames, operator.attrgetter("format.name", "layout.name", "rate")
    ):
        converter = package("av").AudioResampler("flt", rate=rate)
        for frame in itertools.chain(run, [None]):
            for converted in converter.resample(frame):
                yield converted.to_ndarray().reshape(converted.samples, -1).T
