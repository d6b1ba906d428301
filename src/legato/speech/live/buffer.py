"""The audio of a live stream that its steps still need."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass

import numpy as np

from legato.speech.channels import Channel
from legato.speech.frames import FRAME_SAMPLES, Floats, frames_in, power, smoothed

#: The frames from one step to the next. Each step costs about a whole window.
STEP = frames_in(0.64)
# A stream that is behind takes several steps as one, up to so many frames.
_LONGEST_STEP = 16 * STEP
# A window starts at the quietest frame of so many, and so seldom within a word.
_START_RANGE = frames_in(1)
_QUIET_REACH = frames_in(0.06)


@dataclass(frozen=True)
class Window:
    sound: Channel
    #: The number of its first frame in the stream.
    first: int
    #: If it is the stream's last, the zeros that fill up its last frame. Otherwise None.
    padding: int | None


class Buffer:
    """Windows have up to `context` frames from before their step."""

    def __init__(self, context: int) -> None:
        self._context = context
        self._unheard: deque[Floats] = deque()
        self.unheard_samples = 0
        self._recent = Channel.of(np.zeros((0, FRAME_SAMPLES), np.float32))
        self._end = 0

    @property
    def has_step(self) -> bool:
        return self.unheard_samples >= STEP * FRAME_SAMPLES

    def add(self, samples: Floats) -> None:
        self._unheard.append(samples)
        self.unheard_samples += len(samples)

    def next_window(self, is_closed: bool) -> Window:
        frames, padding = self.unheard_samples // FRAME_SAMPLES, None
        if is_closed and frames < _LONGEST_STEP:
            padding = -self.unheard_samples % FRAME_SAMPLES
            self.add(np.zeros(padding, np.float32))
            frames += padding > 0
        else:
            frames = min(frames // STEP * STEP, _LONGEST_STEP)
        old, start = self._recent, len(self._recent.powers) - self._context
        if start > 0:
            start += int(smoothed(old.powers[start : start + _START_RANGE], _QUIET_REACH).argmin())
        start = max(start, 0)
        pieces = [old.samples[start:].ravel(), *self._take(frames * FRAME_SAMPLES)]
        samples = np.concatenate(pieces).reshape(-1, FRAME_SAMPLES)
        powers = np.concatenate([old.powers[start:], power(samples[len(samples) - frames :])])
        self._recent, self._end = Channel(samples, powers), self._end + frames
        return Window(self._recent, self._end - len(powers), padding)

    def _take(self, count: int) -> list[Floats]:
        taken, self.unheard_samples = [], self.unheard_samples - count
        while count:
            piece = self._unheard.popleft()
            if len(piece) > count:
                self._unheard.appendleft(piece[count:])
            taken.append(piece[:count])
            count -= len(taken[-1])
        return taken
