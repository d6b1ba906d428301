"""Following a container's clock, to tell where it runs without sound."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from legato.audio.blocks import package

# In seconds, and the thresholds of the `ffmpeg` command. A shorter gap is a clock's jitter.
_MIN_GAP = 0.1
# A longer jump, in a format that allows for one, is a clock that was set anew.
_MAX_GAP_OF_BROADCASTS = 10.0
# In any other format it is a damaged time, unless the picture runs through it.
_MAX_GAP = 3600.0
# FLAC's frames are numbered, so its clock has no jitter.
_MIN_GAP_OF_FLAC = 1e-4


class Timeline:
    def __init__(self, container: Any, from_zero: bool) -> None:
        av, flags = package("av"), container.format.flags
        self._is_flac = container.format.name == "flac"
        self._min_gap = _MIN_GAP_OF_FLAC if self._is_flac else _MIN_GAP
        #: Whether the clock may be set anew, as in Ogg or a transport stream.
        self.may_jump = bool(flags & av.format.Flags.ts_discont.value)
        self._max_gap = _MAX_GAP_OF_BROADCASTS if self.may_jump else _MAX_GAP
        #: Whether the file is a stream of frames alone, such as MP3.
        self.is_bare = bool(flags & av.format.Flags.generic_index.value)
        self._ticks = [float(stream.time_base or 0) for stream in container.streams]
        self._pictures = [stream.index for stream in container.streams.video[:1]]
        start = 0 if from_zero else container.start_time
        #: The time at which the sound so far ends.
        self._clock: float | None = None if start is None else start / av.time_base
        #: The times between which the picture has run without a jump.
        self._picture_from = self._picture_to = -math.inf
        #: Of the sound so far, with its gaps.
        self.seconds = 0.0
        #: The latest time of any other track.
        self.others_end = 0.0

    def pass_over(self, packet: Any) -> None:
        """Take note of a packet of another track."""
        if (stamp := packet.dts if packet.pts is None else packet.pts) is None:
            return
        tick = self._ticks[packet.stream_index]
        self.others_end = max(self.others_end, (stamp + (packet.duration or 0)) * tick)
        if packet.stream_index in self._pictures:
            time = stamp * tick
            if abs(time - self._picture_to) > self._max_gap:
                self._picture_from = time
            self._picture_to = time

    def play(self, packet: Any, frames: Sequence[Any]) -> float:
        """The seconds of silence that come before the frames of a packet."""
        # In FLAC, FFmpeg lumps a damaged frame with those before it, under a later time.
        time, gap = None if self._is_flac and len(frames) > 1 else frames[0].time, 0.0
        if self._clock is None:
            self._clock = time
        elif time is not None and abs(late := time - self._clock) > self._min_gap:
            shown = min(self._picture_to, time) - max(self._picture_from, self._clock)
            gap = late if 0 < late < max(shown, 0) + self._max_gap else 0.0
            self._clock = time
        length = sum(frame.samples / frame.sample_rate for frame in frames)
        self.seconds += gap + length
        # FFmpeg counts the times of a bare stream itself, and keeps to the first sample rate.
        is_counted = self.is_bare and len(frames) == 1 and packet.pts is not None
        # Vorbis's packets seem shorter than they are wherever its blocks get shorter.
        is_counted &= not packet.stream.codec_context.name.endswith("vorbis")
        if is_counted and time is not None and packet.duration:
            length = (packet.pts + packet.duration) * self._ticks[packet.stream_index] - time
        self._clock = None if self._clock is None else self._clock + length
        return gap
