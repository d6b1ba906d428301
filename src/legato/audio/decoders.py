"""Decoding a file into blocks: by libsndfile where that is reliable, and else by FFmpeg."""

from __future__ import annotations

import importlib
import itertools
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from legato.ir.errors import DependencyError

Samples: TypeAlias = np.ndarray[Any, np.dtype[np.float32]]
#: [frames, channels], and their rate.
Block: TypeAlias = tuple[Samples, int]

# Frames read at a time. A header may claim any length, so nothing is allocated on its word.
_BLOCK_FRAMES = 1 << 17
# libsndfile guesses the length of an MP3 that has no header, and stops there. It also stops after
# the first of several Ogg streams in a row. Both would lose audio without a word.
_UNRELIABLE = ("MP3", "OGG")


class Undecodable(Exception):
    """Its text says why."""


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise DependencyError(f'reading audio needs {name}, of legato\'s extra "models"') from error


def decode(file: BinaryIO) -> Iterator[Block]:
    """At least one block, which may be empty."""
    soundfile = package("soundfile")
    try:
        sound = soundfile.SoundFile(file)
    except (soundfile.SoundFileError, TypeError):
        sound = None
    if sound is not None:
        with sound:
            if sound.format not in _UNRELIABLE and _has_true_length(sound, file):
                yield from _by_libsndfile(sound, soundfile.SoundFileError)
                return
    if not file.seek(0, os.SEEK_END):
        raise Undecodable("it is empty")
    file.seek(0)
    yield from _by_ffmpeg(file)


def _has_true_length(sound: Any, file: BinaryIO) -> bool:
    """A recorder that was stopped, or wrote to a pipe, leaves 0 in its header for the length."""
    if sound.frames:
        return bool(sound.frames < 2**62)
    start = file.tell()
    is_empty = not file.read(1024)[1023:]
    file.seek(start)
    return is_empty


def _by_libsndfile(sound: Any, failure: type[Exception]) -> Iterator[Block]:
    yield np.empty((0, sound.channels), np.float32), sound.samplerate
    try:
        while len(block := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)):
            yield block, sound.samplerate
    except failure as error:
        raise Undecodable(getattr(error, "error_string", str(error)).rstrip(".")) from None


def _by_ffmpeg(file: BinaryIO) -> Iterator[Block]:
    av = package("av")
    try:
        # A playlist could otherwise name other files, or addresses, to open.
        options = {"protocol_whitelist": "none"}
        with av.open(file, "r", container_options=options, metadata_errors="ignore") as container:
            track = container.streams.best("audio")
            if track is None:
                raise Undecodable("it has no sound")
            found = False
            for (_, _, rate), frames in itertools.groupby(_frames(av, container, track), _kind):
                found = True
                yield from ((block, rate) for block in _as_floats(av, frames))
            if not found:
                yield np.empty((0, track.channels or 1), np.float32), track.rate or 1
    except av.FFmpegError as error:
        raise Undecodable(str(error.strerror).lower()) from None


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


def _kind(frame: Any) -> tuple[str, str, int]:
    return frame.format.name, frame.layout.name, frame.sample_rate


def _as_floats(av: Any, frames: Iterator[Any]) -> Iterator[Samples]:
    converter = av.AudioResampler("flt", frame_size=_BLOCK_FRAMES)
    for frame in itertools.chain(frames, [None]):
        for block in converter.resample(frame):
            yield block.to_ndarray().reshape(block.samples, -1)
