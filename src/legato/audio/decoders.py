"""Choosing a file's decoder: libsndfile where that is reliable, and else FFmpeg.

Both read from a descriptor. Through Python's file objects they would swallow Ctrl-C and errors.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from legato.audio import ffmpeg
from legato.audio.blocks import BLOCK_FRAMES, Block, Undecodable, package

# libsndfile guesses the length of an MP3 that has no header and stops there, reads only the first
# of several Ogg streams in a row, and miscounts after a tag. All would lose audio without a word.
_FOR_FFMPEG = (b"ID3", b"OggS", b"\xff")
_TAGS = (b"ID3", b"id3 ", b"TAG", b"APET", b"LIST")
# A header with a length of this or more does not know it.
_UNKNOWN_LENGTH = 0x7FFF0000
_SLACK_BYTES = 4096
_LONGEST_OGG_PAGE = 65307


def decode(descriptor: int, warn: Callable[[str], None]) -> Iterator[Block]:
    start, size = os.pread(descriptor, 12, 0), os.fstat(descriptor).st_size
    if not start:
        raise Undecodable("it is empty")
    outgrown = _has_outgrown_its_header(descriptor, start, size)
    sound = None if outgrown or start.startswith(_FOR_FFMPEG) else _open(descriptor)
    if sound is not None:
        with sound:
            # A recorder that wrote to a pipe leaves 0 for the length.
            if sound.format != "MP3" and (0 < sound.frames < 2**62 or size < _SLACK_BYTES):
                yield from _by_libsndfile(sound, descriptor, warn)
                return
    yield from ffmpeg.decode(descriptor, outgrown, warn)
    if start.startswith(b"OggS") and not _ogg_has_its_end(descriptor, size):
        warn("it seems to be cut short")


def _ogg_has_its_end(descriptor: int, size: int) -> bool:
    """Ogg states no length, but a flag marks the last page of a stream (RFC 3533, section 6)."""
    tail = os.pread(descriptor, _LONGEST_OGG_PAGE, max(size - _LONGEST_OGG_PAGE, 0))
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < 27:
        return False
    body = 27 + page[26]
    return bool(page[5] & 4) and body + sum(page[27:body]) <= len(page)


def _has_outgrown_its_header(descriptor: int, start: bytes, size: int) -> bool:
    """A recorder that was stopped leaves a WAV whose header has an earlier length."""
    end = 8 + int.from_bytes(start[4:8], "little")
    is_wav = start.startswith(b"RIFF") and start.endswith(b"WAVE")
    if not (is_wav and size > end + _SLACK_BYTES):
        return False
    return not os.pread(descriptor, 4, end + end % 2).startswith(_TAGS)


def _open(descriptor: int) -> Any:
    soundfile = package("soundfile")
    try:
        # libsndfile closes the descriptor of a file that it cannot read.
        return soundfile.SoundFile(os.dup(descriptor))
    except (soundfile.SoundFileError, TypeError):
        return None


def _by_libsndfile(sound: Any, descriptor: int, warn: Callable[[str], None]) -> Iterator[Block]:
    # Only its log tells that a chunk is longer than what is left of the file.
    sizes = re.findall(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", sound.extra_info)
    is_short = any(int(left) + _SLACK_BYTES < int(said) < _UNKNOWN_LENGTH for said, left in sizes)
    yield np.empty((0, sound.channels), np.float32), sound.samplerate
    frames = 0
    try:
        while len(block := sound.read(BLOCK_FRAMES, "float32", always_2d=True)):
            frames += len(block)
            yield block, sound.samplerate
    except package("soundfile").SoundFileError as error:
        if sound.format != "FLAC":
            raise Undecodable(getattr(error, "error_string", str(error)).rstrip(".")) from None
        yield from _rest_of_flac(descriptor, frames)
        warn("it seems to be cut short or damaged")
        return
    if is_short or frames < sound.frames:
        warn(f"it seems to be cut short, after {frames / sound.samplerate:.1f} s")


def _rest_of_flac(descriptor: int, passed: int) -> Iterator[Block]:
    """libsndfile gives up at a cut or a bad frame, and drops the block. FFmpeg reads on."""
    for block, rate in ffmpeg.decode(descriptor, False, lambda _: None):
        yield block[passed:], rate
        passed = max(passed - len(block), 0)
