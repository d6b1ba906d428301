"""Decoding by FFmpeg, through PyAV. As its command does, it reads on past what is damaged."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from legato.audio.blocks import (
    BLOCK_FRAMES,
    TAGS,
    Block,
    Decoding,
    Soundless,
    Span,
    Stop,
    Undecodable,
    package,
)
from legato.audio.timeline import Timeline

# A file may fall this many seconds short of its stated length, for a codec's delay and padding.
_SLACK_SECONDS = 0.5
# A packet this small marks a pause, as in AMR. FFmpeg cannot decode it, and no sound is lost.
_MAX_PAUSE_BYTES = 8
# More bytes than a container's own between two packets. With a gap in time, they were sound.
_MAX_FRAMING_BYTES = 1024
# A lossy codec overshoots 1 a little, but a damaged packet can decode to any number.
_MAX_LOSSY_PEAK = 4.0
# FFmpeg knows these for certain. It also guesses at bare streams, and finds them in any binary.
_CONTAINERS = "aiff,amr,ape,asf,au,avi,caf,flac,flv,matroska,mov,ogg,w64,wav,wv"
# These are believed if their first frames follow each other and decode. A header may come first.
_BARE_STREAMS, _PROOF_FRAMES, _MAX_HEADER_BYTES = "aac,ac3,eac3,mp3", 4, 1441
# What an index, as in MP4, takes for each packet at most.
_INDEX_BYTES = 32


@contextlib.contextmanager
def _opened(span: Span, **options: str) -> Iterator[Any]:
    """No protocol is allowed that could open a file or an address, as a playlist would ask."""
    av = package("av")
    # Its methods run no Python, in which PyAV would swallow Ctrl-C.
    with io.FileIO(span.descriptor, closefd=False) as file:
        is_whole = (span.start, span.end) == (0, file.seek(0, os.SEEK_END))
        file.seek(0)
        file.name = _name(span)
        source = file if is_whole else f"subfile,,start,{span.start},end,{span.end},,:fd:"
        options["protocol_whitelist"] = "none" if is_whole else "subfile,fd"
        options["fd"] = str(span.descriptor)
        try:
            container = av.open(source, container_options=options, metadata_errors="ignore")
        except (av.FFmpegError, OSError) as error:
            # A damaged header can send FFmpeg to an offset that no file has.
            if not isinstance(error, av.FFmpegError) and error.errno != errno.EINVAL:
                raise
            raise Undecodable(str(error.strerror).lower()) from error
        try:
            with container:
                yield container
        except av.FFmpegError as error:
            raise OSError(f"FFmpeg cannot convert its sound ({error.strerror})") from None


def _name(span: Span) -> str:
    """FFmpeg is told only the ending, as it would take the rest for a protocol or a pattern."""
    return "audio" + span.suffix * (span.suffix.isascii() and span.suffix[1:].isalnum())


def is_container(span: Span) -> bool:
    """Whether the content starts as a container of sound, however damaged the rest may be."""

    def is_other_than(formats: str) -> bool:
        try:
            with _opened(replace(span, suffix=""), format_whitelist=formats):
                return False
        except Undecodable as error:
            return getattr(error.__cause__, "errno", None) == errno.EINVAL

    return is_other_than("none") and not is_other_than(_CONTAINERS)


def is_bare_stream(span: Span) -> bool:
    """Whether the content starts as compressed frames of sound, with no container."""
    packets = _first_packets(span, _BARE_STREAMS)
    return (
        len(packets) == _PROOF_FRAMES
        and packets[0].start <= _MAX_HEADER_BYTES
        and all(a.stop == b.start for a, b in itertools.pairwise(packets))
    )


def is_playable_container(span: Span) -> bool:
    return bool(_first_packets(span, _CONTAINERS))


def _first_packets(span: Span, formats: str) -> list[range]:
    """The bytes of each, or none unless they all decode."""
    with (
        contextlib.suppress(Undecodable, OSError),
        _opened(replace(span, suffix=""), format_whitelist=formats) as container,
    ):
        track = _main_track(container)
        packets = [x for x in itertools.islice(container.demux(track), _PROOF_FRAMES) if x.size]
        # Samples near zero pass for the headers of MPEG's layer 1.
        is_layer_1 = track.codec_context.codec.canonical_name == "mp1"
        if not is_layer_1 and [frame for x in packets for frame in x.decode()]:
            return [range(x.pos or 0, (x.pos or 0) + x.size) for x in packets]
    return []


def lasts_over(span: Span, seconds: float) -> bool:
    """A stated length may be stale or a guess, so one that is too long is checked by packets."""
    with _opened(span) as container:
        if 0 < (container.duration or 0) <= seconds * package("av").time_base:
            return False
        track = _main_track(container)
        lengths = itertools.accumulate(x.duration or 0 for x in container.demux(track))
        most = int(seconds / track.time_base)
        return any(length > most for length in lengths)


def is_named_as_sound(span: Span) -> bool:
    """Whether the ending is that of a format that FFmpeg writes sound to."""
    file = io.BytesIO()
    file.name = _name(span)
    try:
        with package("av").open(file, "w") as container:
            return bool(container.default_audio_codec != "none")
    except ValueError:
        return False


def hides_a_codec(span: Span) -> bool:
    """Whether what a WAV calls 16-bit samples is a compressed stream, as on a DTS disc."""
    position = span.tell()
    try:
        with _opened(span, probesize="32", max_probe_packets="2") as container:
            return not all(x.name.startswith("pcm_") for x in container.streams.audio)
    except Undecodable:
        return False
    finally:
        os.lseek(span.descriptor, position, os.SEEK_SET)


def decode(
    span: Span, warn: Callable[[str], None], from_zero: bool = False, **options: str
) -> Decoding:
    """The main sound track, with silence wherever the file's clock runs without sound.

    The clock starts with the first packet of any track, unless it is known to run `from_zero`.
    """
    with _opened(span, **options) as container:
        track = _main_track(container)
        reader = _Reader(container, track, Timeline(container, from_zero))
        yield from _blocks(reader.frames(), not track.codec_context.codec.lossless)
        if not reader.timeline.seconds:
            if reader.is_damaged or reader.gave_up or not (track.rate and track.channels):
                raise Undecodable("none of its sound can be decoded")
            yield np.empty((0, track.channels), np.float32), track.rate
        if len(container.streams.audio) > 1:
            warn(f"only one of its {len(container.streams.audio)} sound tracks is read")
        is_early = reader.gave_up or reader.is_short()
        position, slack = span.start + reader.position, _INDEX_BYTES * reader.packets
        return Stop(position, reader.is_damaged, is_early, container.format.name, slack)


def _main_track(container: Any) -> Any:
    """The one that the `ffmpeg` command takes."""
    if not container.streams.audio:
        raise Soundless("it has no sound")
    tracks = [track for track in container.streams.audio if track.codec_context]
    if not tracks:
        raise Undecodable("FFmpeg has no decoder for its sound")
    default = package("av").stream.Disposition.default
    return max(tracks, key=lambda x: (bool(x.channels), bool(x.disposition & default), x.channels))


class _Reader:
    """The frames of a track, and what was learnt about the file on the way."""

    def __init__(self, container: Any, track: Any, timeline: Timeline) -> None:
        self._container, self._track, self._decoder = container, track, track.codec_context
        self._av, self.timeline = package("av"), timeline
        self.is_damaged = self.gave_up = False
        #: The byte that the packets of all tracks have reached.
        self.position = 0
        self.packets = 0

    def frames(self) -> Iterator[tuple[float, Any]]:
        """Each after the seconds of silence that come before it."""
        never_pauses, skipped = self._container.format.name in ("flac", "ogg"), 0
        page = None
        for packet in self._packets():
            # The packets of one page or block all have its position.
            start = self.position if packet.pos in (None, page) else packet.pos
            page, self.packets = packet.pos, self.packets + 1
            skipped = max(skipped, start - self.position)
            self.position = max(self.position, start + packet.size)
            if packet.stream is not self._track:
                self.timeline.pass_over(packet)
            elif frames := self._decoded(packet):
                has_started = self.timeline.seconds > 0
                gap = self.timeline.play(packet, frames)
                if gap and has_started:
                    self.is_damaged |= never_pauses or skipped > _MAX_FRAMING_BYTES
                for frame in frames:
                    yield gap, frame
                    gap = 0.0
                skipped = 0

    def is_short(self) -> bool:
        container, track = self._container, self._track
        # Such a format states no length, and FFmpeg takes the last time for one.
        if self.timeline.may_jump:
            return False
        stated = (container.duration or 0) / self._av.time_base
        # Where nothing states a length, FFmpeg guesses one from the size and the first bit rate.
        if self.timeline.is_bare and 0 < stated * (track.bit_rate or 0) / 8 < 1.01 * container.size:
            return False
        return bool(max(self.timeline.seconds, self.timeline.others_end) < stated - _SLACK_SECONDS)

    def _packets(self) -> Iterator[Any]:
        try:
            yield from self._container.demux()
        except (self._av.FFmpegError, OSError) as error:
            if not isinstance(error, self._av.FFmpegError) and error.errno != errno.EINVAL:
                raise
            self.gave_up = self.position < self._container.size
            flush = self._av.Packet()
            flush.stream, flush.time_base = self._track, self._track.time_base
            yield flush

    def _decoded(self, packet: Any) -> list[Any]:
        with contextlib.suppress(self._av.FFmpegError):
            return list(self._decoder.decode(packet))
        # FLAC's decoder refuses a rate or depth other than the header's. A new one has no header.
        if self._decoder.name == "flac" and packet.size:
            with contextlib.suppress(self._av.FFmpegError):
                decoder = self._av.CodecContext.create("flac", "r")
                frames, self._decoder = list(decoder.decode(packet)), decoder
                return frames
        if packet.size > _MAX_PAUSE_BYTES and not bytes(packet).startswith(TAGS):
            self.is_damaged = True
        return []


def _blocks(frames: Iterable[tuple[float, Any]], is_lossy: bool) -> Iterator[Block]:
    converter: Any = None
    kind = None

    def converted(frame: Any) -> Iterator[Block]:
        for block in converter.resample(frame) if converter else ():
            samples = block.to_ndarray().reshape(block.samples, -1)
            if is_lossy and not max(samples.max(), -samples.min()) <= _MAX_LOSSY_PEAK:
                samples = np.nan_to_num(samples).clip(-_MAX_LOSSY_PEAK, _MAX_LOSSY_PEAK)
            yield samples, block.sample_rate

    for gap, frame in frames:
        rate, layout = frame.sample_rate, frame.layout
        if gap or kind != (rate, layout.name, frame.format.name):
            yield from converted(None)
            for left in range(round(gap * rate), 0, -BLOCK_FRAMES):
                yield np.zeros((min(left, BLOCK_FRAMES), layout.nb_channels), np.float32), rate
            kind = rate, layout.name, frame.format.name
            converter = package("av").AudioResampler("flt", frame_size=BLOCK_FRAMES)
        yield from converted(frame)
    yield from converted(None)
