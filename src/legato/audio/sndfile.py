"""Decoding by libsndfile, which opens a short WAV many times faster than FFmpeg does.

It reads from a descriptor. Through a Python file object it would swallow Ctrl-C and errors.
"""

from __future__ import annotations

import os
import re
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from legato.audio.blocks import BLOCK_FRAMES, Block, Decoding, Span, Stop, package
from legato.audio.headers import has_more_samples

#: How far past what it has decoded of a FLAC it may have read.
READ_AHEAD = 1 << 14
_SAMPLE_BYTES = {
    **dict.fromkeys(("PCM_S8", "PCM_U8", "ULAW", "ALAW"), 1),
    "PCM_16": 2,
    "PCM_24": 3,
    "PCM_32": 4,
    "FLOAT": 4,
    "DOUBLE": 8,
}
# The byte order that each of these formats has by default.
_BYTE_ORDERS = {
    **dict.fromkeys(("WAV", "WAVEX", "RF64", "W64"), "LITTLE"),
    **dict.fromkeys(("AIFF", "AU", "CAF"), "BIG"),
}
# Where Vorbis has each channel of WAV's order, for the counts at which the two differ.
_VORBIS_ORDERS = {
    3: [0, 2, 1],
    5: [0, 2, 1, 3, 4],
    6: [0, 2, 1, 5, 3, 4],
    7: [0, 2, 1, 6, 5, 3, 4],
    8: [0, 2, 1, 7, 5, 6, 3, 4],
}
# Only its log tells that a header states more bytes than the file has.
_STATED_AND_LEFT = re.compile(r"(?:data|SSND|riff|Riff size|Data Size) +: (\d+) \(should be (\d+)")
_WAVE64_DATA = re.compile(r"^data : (\d+)", re.MULTILINE)
# A 32-bit length of this or more stands for one that the writer did not know.
_UNKNOWN_LENGTHS = range(0x7F000000, 1 << 32)
# Writers miscount by a header or so.
_SLACK_BYTES = 256


def open_sound(span: Span) -> Any:
    """A `SoundFile`, or None if libsndfile cannot read the span."""
    soundfile = package("soundfile")
    os.lseek(span.descriptor, span.start, os.SEEK_SET)
    try:
        # libsndfile closes the descriptor of a file that it cannot read.
        sound = soundfile.SoundFile(os.dup(span.descriptor))
    except (soundfile.SoundFileError, TypeError):
        return None
    # soundfile would seek after each read, and so repeat sound in a FLAC that was cut from another.
    sound.seekable = lambda: False
    return sound


def is_plain(sound: Any) -> bool:
    """Whether it is uncompressed samples in one stretch."""
    return sound.subtype in _SAMPLE_BYTES and sound.format in _BYTE_ORDERS


def dtype_of(sound: Any) -> str:
    return "int16" if sound.subtype == "PCM_16" else "float32"


def read(sound: Any, count: int) -> Generator[Block, None, int]:
    """Up to `count` frames, as far as they can be decoded. It returns how many those were."""
    yield np.empty((0, sound.channels), np.float32), sound.samplerate
    done, dtype = 0, dtype_of(sound)
    while done < count:
        try:
            block = sound.read(min(BLOCK_FRAMES, count - done), dtype, always_2d=True)
        except package("soundfile").SoundFileError:
            break
        if not len(block):
            break
        done += len(block)
        yield block, sound.samplerate
    return done


def decode(sound: Any, span: Span) -> Decoding:
    """All of a sound that was just opened, with the samples that its header leaves out."""
    if not is_plain(sound):
        return Stop(span.end, (yield from read(sound, sound.frames)) < sound.frames)
    first, count = span.tell(), sound.frames
    frame_bytes = _SAMPLE_BYTES[sound.subtype] * sound.channels
    # In Wave64 it would play the chunks after the samples too.
    if sound.format == "W64" and (data := _WAVE64_DATA.search(sound.extra_info)):
        count = min(count, max(int(data[1]) - 24, 0) // frame_bytes)
    is_damaged = (yield from read(sound, count)) < count or _is_cut(sound)
    end = first + count * frame_bytes
    if not has_more_samples(span, end):
        return Stop(end, is_damaged)
    yield from _headerless(sound, span, end, frame_bytes)
    return Stop(span.end, is_damaged)


def vorbis_block(link: Span, frames: int) -> Block | None:
    """All of a short Vorbis file, or None unless that is `frames`."""
    # libsndfile reads Ogg only from the start of a file to its end.
    with open(os.memfd_create("legato-audio"), "r+b", buffering=0) as copy:
        size = copy.write(link.read(link.start, link.end - link.start))
        if not (sound := open_sound(Span(copy.fileno(), 0, size, link.suffix))):
            return None
        with sound:
            samples = np.concatenate([block for block, _ in read(sound, frames)])
            order = _VORBIS_ORDERS.get(sound.channels, slice(None))
            return (samples[:, order], sound.samplerate) if len(samples) == frames else None


def _is_cut(sound: Any) -> bool:
    sizes = ((int(said), int(left)) for said, left in _STATED_AND_LEFT.findall(sound.extra_info))
    return any(left + _SLACK_BYTES < said and said not in _UNKNOWN_LENGTHS for said, left in sizes)


def _headerless(sound: Any, span: Span, start: int, frame_bytes: int) -> Iterator[Block]:
    """The bytes from `start` on, as more samples like those of `sound`."""
    order = _BYTE_ORDERS[sound.format] if sound.endian == "FILE" else sound.endian
    layout = {"samplerate": sound.samplerate, "channels": sound.channels, "subtype": sound.subtype}
    for offset in range(start, span.end, step := BLOCK_FRAMES * frame_bytes):
        # libsndfile reads headerless samples only from the start of a file.
        with open(os.memfd_create("legato-audio"), "r+b") as piece:
            piece.write(span.read(offset, step))
            piece.seek(0)
            options = {"format": "RAW", "endian": order, "closefd": False, **layout}
            with package("soundfile").SoundFile(piece.fileno(), **options) as raw:
                yield raw.read(dtype="float32", always_2d=True), sound.samplerate
