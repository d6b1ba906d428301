"""What lies around the sound in a file, where neither library tells."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

from legato.audio import ffmpeg
from legato.audio.blocks import TAGS, Span

# Writers pad a file with zeros to a whole sector or page.
_MAX_PADDING = 4096
_MAX_OGG_PAGE = 65307
_FIRST_PAGE, _LAST_PAGE = 2, 4
# A first page, up to the end of its granule position.
_OGG_OPENING = b"OggS\0\2" + bytes(8)


def id3_size(span: Span, position: int) -> int:
    """Of the ID3v2 tag that starts there, or 0. Its header gives that in four digits of 7 bits."""
    header = span.read(position, 10)
    if len(header) < 10 or not header.startswith((b"ID3\2", b"ID3\3", b"ID3\4")):
        return 0
    return 10 + sum(digit << 7 * n for n, digit in enumerate(reversed(header[6:])))


def metadata_size(span: Span, position: int) -> int:
    """Of the chunk, tag or padding that starts there, or 0."""
    rest, left = span.read(position, _MAX_PADDING + 1), span.end - position
    if left < 8 or (left <= _MAX_PADDING and not any(rest)):
        return left
    # A chunk starts on an even byte, or in Wave64 on a multiple of 8, with a 16-byte name.
    wide = rest[(gap := -(position - span.start) % 8) :]
    if 24 <= (length := int.from_bytes(wide[16:24], "little")) <= left and len(set(wide[:16])) > 10:
        return gap + length
    for gap, chunk in enumerate((rest, rest[1:])):
        length = min(int.from_bytes(chunk[4:8], "little"), int.from_bytes(chunk[4:8], "big"))
        if all(32 <= letter < 127 for letter in chunk[:4]) and length <= left:
            return gap + 8 + length
        if chunk.startswith((*TAGS, b"LIST")):
            return gap + (id3_size(span, position + gap) or left)
    return 0


def has_more_samples(span: Span, position: int) -> bool:
    """Whether the bytes after the stated end of the samples are no metadata, and no other file.

    A recorder that was stopped leaves an earlier length in the header. Both libraries stop there,
    and FFmpeg's `ignore_length` would play a trailing picture as noise.
    """
    if position >= span.end or metadata_size(span, position):
        return False
    rest = replace(span, start=position)
    return not (ffmpeg.is_container(rest) or ffmpeg.is_bare_stream(rest))


def has_last_ogg_page(span: Span) -> bool:
    """Ogg states no length, but a flag marks the last page of a stream (RFC 3533, section 6)."""
    tail = span.read(max(span.end - _MAX_OGG_PAGE, span.start), _MAX_OGG_PAGE)
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < 27:
        return False
    body = 27 + page[26]
    return bool(page[5] & _LAST_PAGE) and body + sum(page[27:body]) <= len(page)


def _ogg_pages(span: Span) -> Iterator[tuple[int, int, int]]:
    """The flags, granule position and end of each, as far as they follow each other."""
    position = span.start
    while len(page := span.read(position, 27 + 255)) >= 27 and page.startswith(b"OggS\0"):
        body = 27 + page[26]
        position += body + sum(page[27:body])
        yield page[5], int.from_bytes(page[6:14], "little", signed=True), position


def first_ogg_link(span: Span) -> Span:
    """The first of joined Ogg files, each of which opens with a page for every stream."""
    ends = (end for flags, _, end in _ogg_pages(span) if not flags & _FIRST_PAGE)
    return replace(span, end=next(span.find(_OGG_OPENING, next(ends, span.end)), span.end))


def one_page_vorbis(link: Span) -> tuple[Span, int] | None:
    """The bytes and frames of an Ogg file of Vorbis alone, if all its sound is in its last page."""
    if link.read(link.start + 28, 7) != b"\1vorbis":
        return None
    for flags, granule, end in itertools.islice(_ogg_pages(link), 1, None):
        # The granule position of a page of headers is 0, or -1 if none ends in it.
        if granule > 0 or flags & _FIRST_PAGE:
            is_whole = granule > 0 and flags & _LAST_PAGE and end <= link.end
            return (replace(link, end=end), granule) if is_whole else None
    return None
