"""Giving a file to the library that reads all of it, and then giving it whatever is left over."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

from legato.audio import ffmpeg, flac, sndfile
from legato.audio.blocks import Block, Decoding, Soundless, Span, Stop, Undecodable
from legato.audio.headers import (
    first_ogg_link,
    has_last_ogg_page,
    has_more_samples,
    id3_size,
    metadata_size,
    one_page_vorbis,
)

Warn: TypeAlias = Callable[[str], None]

# libsndfile hands these to an MP3 decoder that writes its complaints on standard error.
_LIKE_MP3 = (b"ID3", b"\xff")
# What a WAV of DTS or AC-3 calls itself, to pass for the samples of a disc.
_DISCS = {("WAV", "PCM_16", 2, rate) for rate in (44100, 48000)}
# How many places in the bytes left over are tried as the start of another file.
_MAX_STARTS = 8
# Bytes after the sound get a warning if they are more than this many, and this share of the file.
_MIN_UNREAD_BYTES, _MIN_UNREAD_SHARE = 8192, 0.02
# Fewer get it if they hold a recording. These mark where one may start, so many bytes in.
_MARKS = {b"ftyp": 4, **dict.fromkeys((b"RIFF", b"FORM", b"fLaC", b"OggS", b"\x1aE\xdf\xa3"), 0)}
# How the frames of AC-3, AAC and MPEG audio start.
_SYNC_WORDS = (b"\x0b\x77", *(bytes((0xFF, x)) for x in (0xF1, 0xF9, 0xFB, 0xFD, 0xF3, 0xE3)))
# How many chunks and tags after the sound are passed over.
_MAX_CHUNKS = 64
# What libsndfile gives as the length of a FLAC that was written to a pipe.
_UNKNOWN_FRAMES = 1 << 62


def decode(span: Span, warn: Warn) -> Generator[Block, None, None]:
    try:
        if not span.end:
            raise Undecodable("it is empty")
        # FFmpeg finds few containers behind an ID3 tag.
        if (size := id3_size(span, 0)) and ffmpeg.is_container(replace(span, start=size)):
            span = replace(span, start=size)
        stop: Stop | None = yield from _decode_one(span, warn)
    except Soundless:
        raise
    except Undecodable as error:
        if ffmpeg.is_named_as_sound(span) or (span.end and ffmpeg.is_container(span)):
            raise
        raise Soundless("it is in no format that holds sound" if span.end else error) from None
    is_damaged = False
    while stop:
        last, stop = stop, (yield from _decode_joined(span, stop, warn))
        is_damaged |= last.is_damaged
    if is_damaged or last.is_early:
        warn("it seems to be cut short or damaged")
    elif unread := _unread(span, last):
        share = max(unread / span.end, 0.01)
        warn(f"its last {share:.0%} is not read, and may be a file of another format")


def _unread(span: Span, stop: Stop) -> int:
    """The bytes at the end that are no metadata, if they are many or hold a recording."""
    position = stop.position
    for _ in range(_MAX_CHUNKS):
        if position >= span.end:
            return 0
        size = metadata_size(span, position)
        if not size or ffmpeg.is_container(replace(span, start=position)):
            break
        position += size
    allowed = max(_MIN_UNREAD_BYTES + stop.slack, _MIN_UNREAD_SHARE * span.end)
    left = span.end - position
    return left if left > allowed or _holds_another_format(span, position) else 0


def _holds_another_format(span: Span, position: int) -> bool:
    opening = _opening(span)
    first = max(position - sndfile.READ_AHEAD * (opening == b"fLaC"), span.start)

    def starts(mark: bytes, offset: int = 0) -> Iterator[Span]:
        places = () if mark in opening else span.find(mark, first + offset)
        return (replace(span, start=x - offset) for x in itertools.islice(places, _MAX_STARTS))

    containers = itertools.chain.from_iterable(itertools.starmap(starts, _MARKS.items()))
    streams = itertools.chain.from_iterable(map(starts, _SYNC_WORDS))
    has_container = any(map(ffmpeg.is_playable_container, containers))
    return has_container or any(map(ffmpeg.is_bare_stream, streams))


def _opening(span: Span) -> bytes:
    """A file that is joined on starts as the first does. A leading length says too little."""
    start = span.read(span.start, 8)
    return start if start.startswith(b"\0") else start[:4]


def _decode_joined(span: Span, stop: Stop, warn: Warn) -> Generator[Block, None, Stop | None]:
    """The next file of the same format, if there is one."""
    options = {"format_whitelist": stop.demuxer} if stop.demuxer else {}
    for start in itertools.islice(span.find(_opening(span), stop.position), _MAX_STARTS):
        with contextlib.suppress(Undecodable):
            after = yield from _decode_one(replace(span, start=start), warn, **options)
            return replace(after, position=max(after.position, start + 1))
    return None


def _decode_one(span: Span, warn: Warn, **options: str) -> Decoding:
    if span.read(span.start, 4) == b"OggS":
        return (yield from _decode_ogg(span, warn, **options))
    if not span.read(span.start, 3).startswith(_LIKE_MP3) and (sound := sndfile.open_sound(span)):
        with sound:
            if sound.format == "FLAC":
                return (yield from _decode_flac(sound, span, warn))
            may_hide = (sound.format, sound.subtype, sound.channels, sound.samplerate) in _DISCS
            if sndfile.is_plain(sound) and not (may_hide and ffmpeg.hides_a_codec(span)):
                return (yield from sndfile.decode(sound, span))
    try:
        return (yield from _by_ffmpeg(span, warn, **options))
    except Undecodable:
        if span.read(span.start, 1) == b"\xff" or not (sound := sndfile.open_sound(span)):
            raise
        with sound:
            if sound.format in ("MP3", "OGG"):
                raise
            return (yield from sndfile.decode(sound, span))


def _by_ffmpeg(span: Span, warn: Warn, **options: str) -> Decoding:
    stop, frames = yield from _after(0, ffmpeg.decode(span, warn, False, **options))
    if stop.demuxer == "ogg":
        return replace(stop, is_early=stop.is_early or not has_last_ogg_page(span))
    if stop.demuxer == "wav" and frames and has_more_samples(span, stop.position):
        stop, _ = yield from _after(frames, ffmpeg.decode(span, warn, ignore_length="1"))
        return replace(stop, position=span.end)
    return stop


def _decode_ogg(span: Span, warn: Warn, **options: str) -> Decoding:
    """FFmpeg leaves padding at a join, and ends Vorbis of one page up to a block early or late."""
    link = first_ogg_link(span)
    if (short := one_page_vorbis(link)) and (block := sndfile.vorbis_block(*short)):
        yield block
        return Stop(short[0].end, demuxer="ogg")
    stop = yield from _by_ffmpeg(link, warn, **options)
    return stop if link.end == span.end else replace(stop, position=link.end)


def _decode_flac(sound: Any, span: Span, warn: Warn) -> Decoding:
    """Neither library ends at a join: libsndfile reads ahead, and FFmpeg loses frames there."""
    stated = sound.frames if sound.frames < _UNKNOWN_FRAMES else 0
    frames = yield from flac.read(sound, span, stated)
    reached, starts = span.tell(), span.find(_opening(span), span.start + 1)
    span = replace(span, end=next((x for x in starts if _opens(replace(span, start=x))), span.end))
    if stated and frames == stated and reached >= span.end:
        return Stop(span.end)
    # libsndfile gives up at a bad frame, and at the stated length. FFmpeg reads on.
    from_zero = bool(stated and not frames)
    try:
        stop, total = yield from _after(frames, ffmpeg.decode(span, warn, from_zero))
    except Undecodable:
        if not frames:
            raise
        return Stop(span.end, is_damaged=True)
    # FFmpeg takes whatever follows the last frame for a part of it.
    end = min(reached, span.end) if total <= frames else span.end
    return Stop(end, stop.is_damaged or stop.is_early or frames < stated)


def _opens(span: Span) -> bool:
    sound: Any = sndfile.open_sound(span)
    with sound or contextlib.nullcontext():
        return sound is not None


def _after(passed: int, decoding: Decoding) -> Generator[Block, None, tuple[Stop, int]]:
    """A decoding without its first frames. It also returns how many there were in all."""
    frames = 0
    with contextlib.closing(decoding):
        while True:
            try:
                block, rate = next(decoding)
            except StopIteration as end:
                return end.value, frames
            yield block[max(passed - frames, 0) :], rate
            frames += len(block)
