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
# The frames by which a window can slide before it is moved.
_SPARE = 8 * STEP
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
        #: They hold the last window, from `_first` on.
        self._frames: Floats = np.empty((context + STEP + _SPARE, FRAME_SAMPLES), np.float32)
        self._first, self._powers = 0, np.zeros(0, np.float32)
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
        old, start = self._powers, max(len(self._powers) - self._context, 0)
        if start:
            start += int(smoothed(old[start : start + _START_RANGE], _QUIET_REACH).argmin())
        samples = self._moved(start, frames)
        self._take(samples[len(samples) - frames :].reshape(-1))
        self._powers = np.concatenate([old[start:], power(samples[len(samples) - frames :])])
        self._end += frames
        return Window(Channel(samples, self._powers), self._end - len(samples), padding)

    def _moved(self, dropped: int, added: int) -> Floats:
        """The window, less its first frames and with room for more. It is seldom copied."""
        first, kept = self._first + dropped, len(self._powers) - dropped
        if first + kept + added > len(self._frames):
            old = self._frames[first : first + kept].reshape(-1)
            if kept + added > len(self._frames):
                self._frames = np.empty((kept + added + _SPARE, FRAME_SAMPLES), np.float32)
            self._frames.reshape(-1)[: len(old)], first = old, 0
        self._first = first
        return self._frames[first : first + kept + added]

    def _take(self, out: Floats) -> None:
        taken, count = [out[:0]], len(out)
        self.unheard_samples -= count
        while count:
            piece = self._unheard.popleft()
            if len(piece) > count:
                # What waits for more samples must not keep a large piece in memory.
                rest = piece[count:]
                self._unheard.appendleft(rest if self.has_step else rest.copy())
            taken.append(piece[:count])
            count -= len(taken[-1])
        np.concatenate(taken, out=out)
