"""Decoding by FFmpeg, through PyAV, with silence wherever the file's clock runs without sound."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from legato.audio.blocks import BLOCK_FRAMES, Block, Undecodable, package

# In seconds. A shorter gap is a clock's jitter, and a longer one is a clock that was set anew.
_GAPS = (0.1, 3600.0)
# A file that gives less than this share of its stated length, less a second, is taken for damaged.
_COMPLETE = 0.97


def decode(descriptor: int, ignore_length: bool, warn: Callable[[str], None]) -> Iterator[Block]:
    av = package("av")
    os.lseek(descriptor, 0, os.SEEK_SET)
    # A playlist could otherwise name other files, or addresses, to open.
    options = {
        "fd": str(descriptor),
        "protocol_whitelist": "fd",
        "ignore_length": f"{ignore_length:d}",
    }
    try:
        with av.open("fd:", container_options=options, metadata_errors="ignore") as container:
            track = container.streams.best("audio")
            if track is None:
                raise Undecodable("it has no sound")
            if len(container.streams.audio) > 1:
                warn(f"only one of its {len(container.streams.audio)} sound tracks is read")
            stated, seconds = _stated_seconds(container, track), 0.0
            origin = None if container.start_time is None else container.start_time / av.time_base
            for block, rate in _blocks(av, _frames(av, container, track), origin):
                seconds += len(block) / rate
                yield block, rate
            if not seconds:
                yield np.empty((0, track.channels or 1), np.float32), track.rate or 1
            if seconds < _COMPLETE * stated - 1:
                warn(f"it seems to be cut short or damaged: {seconds:.1f} s of {stated:.1f}")
    except av.FFmpegError as error:
        raise Undecodable(str(error.strerror).lower()) from None


def _stated_seconds(container: Any, track: Any) -> float:
    if track.duration:
        return float(track.duration * track.time_base)
    return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0.0


def _frames(av: Any, container: Any, track: Any) -> Iterator[Any]:
    """As players do, it passes over a packet that cannot be decoded, as a tag in mid-file."""
    good = bad = 0
    for packet in container.demux(track):
        try:
            yield from packet.decode()
            good += bool(packet.size)
        except av.InvalidDataError:
            bad += 1
    if bad > good / 100 + bool(good) * 2:
        raise Undecodable(f"{bad} of its {good + bad} packets are damaged")


def _with_gaps(frames: Iterable[Any], clock: float | None) -> Iterator[tuple[Any, Any]]:
    """Each frame, after what it shares with the others of an unbroken run of one format."""
    run, gap = 0, 0.0
    for frame in frames:
        late = 0.0 if frame.time is None or clock is None else frame.time - clock
        if abs(late) > _GAPS[0]:
            run, gap = run + 1, late if 0 < late < _GAPS[1] else 0.0
        if clock is None or abs(late) > _GAPS[0]:
            clock = frame.time
        clock = None if clock is None else clock + frame.samples / frame.sample_rate
        layout = frame.layout
        yield (
            (gap, frame.sample_rate, layout.nb_channels, layout.name, frame.format.name, run),
            frame,
        )


def _blocks(av: Any, frames: Iterable[Any], origin: float | None) -> Iterator[Block]:
    filled = -1
    for kind, pairs in itertools.groupby(_with_gaps(frames, origin), lambda pair: pair[0]):
        gap, rate, channels, *_, run = kind
        for left in range(round(gap * rate) * (run > filled), 0, -BLOCK_FRAMES):
            yield np.zeros((min(left, BLOCK_FRAMES), channels), np.float32), rate
        filled, converter = run, av.AudioResampler("flt", frame_size=BLOCK_FRAMES)
        for frame in itertools.chain((frame for _, frame in pairs), [None]):
            for block in converter.resample(frame):
                yield block.to_ndarray().reshape(block.samples, -1), rate
