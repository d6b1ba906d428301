"""A live stream: samples in, updates of its text out."""

from __future__ import annotations

import importlib
import math
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

import legato as lg
from legato.speech.batcher import Batcher, Step
from legato.speech.decoder import Decoder
from legato.speech.frames import FRAME_RATE, FRAME_SAMPLES, SAMPLE_RATE, as_floats, frames_in
from legato.speech.live.buffer import STEP, Buffer, Window
from legato.speech.live.hearing import Hearing
from legato.speech.live.mixing import Mixer
from legato.speech.live.settling import Settling
from legato.speech.scheduler import Stage, TaskGroup
from legato.speech.source import as_channels, checked
from legato.speech.transcript import Word
from legato.speech.vad import WINDOW, Detector

# The frames that a window has from before its step, and the seconds after which a word is final.
# A frame-synchronous model's cost grows with its window, which here fits the detector's. An
# autoregressive one always pays for 30 s, and is less sure of a window's last words.
_FRAME_SYNCHRONOUS = WINDOW - STEP, 0.8
_AUTOREGRESSIVE = frames_in(18), 1.5
# Even `push(wait=False)` waits while more than this is unheard.
_MAX_BACKLOG = 30 * SAMPLE_RATE
# So many rows are channels even if a piece has fewer samples.
_SURELY_CHANNELS = 8


@dataclass(frozen=True, kw_only=True)
class Update:
    """Final text follows the final text before it, and never changes.

    Partial text follows all that is final, and stands until the next update of either kind.
    """

    #: With the space before it, so that final texts can be joined as they are.
    text: str
    #: Seconds from the start of the stream.
    start: float
    end: float
    is_final: bool
    words: list[Word]


class LiveStream:
    """Get one from `Recognizer.live`. Each stream is for one thread at a time."""

    def __init__(
        self, sample_rate: int, decoder: Decoder, detector: Detector | None, batcher: Batcher
    ) -> None:
        self._decoder, self._detector, self._batcher = decoder, detector, batcher
        self._hearing = Hearing(decoder)
        context, delay = _AUTOREGRESSIVE if self._hearing.reviewed else _FRAME_SYNCHRONOUS
        self._buffer, self._settling = Buffer(context), Settling(delay)
        self._mix, self._resampler = Mixer(), None
        if sample_rate != SAMPLE_RATE:
            soxr = importlib.import_module("soxr")
            self._resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1)
        #: Guards the buffer and all that follows.
        self._changed = threading.Condition()
        #: The window of the step that is under way, or that failed and is to be tried again.
        self._window: Window | None = None
        self._is_busy = self._is_paused = self._is_closed = self._has_ended = False
        self._error: BaseException | None = None
        self._updates: list[Update] = []
        self._partial, self._rate = "", sample_rate
        self._heard = self._given = 0.0
        #: It is called on the recogniser's thread after each step, and must be quick. With it, a
        #: `push` without `wait` never waits.
        self.on_step: Callable[[], object] | None = None

    @property
    def heard(self) -> float:
        """The seconds that the updates given so far cover. Once it is over, infinity."""
        return self._given

    @property
    def is_busy(self) -> bool:
        """Whether a step is under way."""
        return self._is_busy

    @property
    def backlog(self) -> float:
        """The seconds that wait for a step."""
        return self._buffer.unheard_samples / SAMPLE_RATE

    @property
    def samples_wanted(self) -> int:
        """How many more complete a step. To push fewer only stores them."""
        step = STEP * FRAME_SAMPLES
        return (step - self._buffer.unheard_samples % step) * self._rate // SAMPLE_RATE

    def push(self, samples: Any, *, wait: bool = True) -> list[Update]:
        """Add samples like those of `transcribe`, and give the updates so far.

        Channels are mixed. The model is run for every 0.64 s, or once for several such steps if
        they come together. Without `wait`, that happens meanwhile and a later call gives its
        updates, so one thread can feed many streams; but it waits if it is over 30 s ahead.

        Samples that are refused change nothing. After any other error the samples are kept, and
        the next call goes on.
        """
        if self._is_closed:
            raise lg.ArgumentError("the live stream is closed")
        channels = checked(as_floats(as_channels(samples, _SURELY_CHANNELS)))
        if channels.size:
            self._add(self._mix(channels))
        return self._collect(wait)

    def close(self, *, wait: bool = True) -> list[Update]:
        """End the stream, and give the remaining updates. All its text is then final.

        Without `wait`, call it again until `heard` is infinite.
        """
        if not self._is_closed:
            self._add(np.zeros(0, np.float32), is_last=True)
        return self._collect(wait)

    def poll(self) -> list[Update]:
        """The updates so far, as a `push` of no samples would give them without `wait`."""
        return self._collect(wait=False)

    def cancel(self) -> None:
        """End the stream without hearing the rest."""
        with self._changed:
            self._is_closed = self._has_ended = True

    def _add(self, samples: Any, is_last: bool = False) -> None:
        if self._resampler:
            samples = self._resampler.resample_chunk(samples, is_last)
        with self._changed:
            self._buffer.add(samples)
            self._is_closed = is_last

    def _collect(self, wait: bool) -> list[Update]:
        with self._changed:
            self._is_paused = False
            self._go_on()
            try:
                most = math.inf if self.on_step else _MAX_BACKLOG
                while self._is_busy and (wait or self._buffer.unheard_samples > most):
                    self._changed.wait()
            except KeyboardInterrupt:
                self._is_paused = True
                raise
            if error := self._error:
                self._error = None
                raise error
            updates, self._updates, self._given = self._updates, [], self._heard
            return updates

    def _go_on(self) -> None:
        is_due = self._window or self._buffer.has_step or self._is_closed
        if is_due and not (self._is_busy or self._is_paused or self._error or self._has_ended):
            self._batcher.submit(Step(self._decoder, self._detector, self._step, self._end_step))
            self._is_busy = True

    async def _step(self, detection: Stage | None, tasks: TaskGroup, pool: Executor) -> None:
        with self._changed:
            window = self._window = self._window or self._buffer.next_window(self._is_closed)
        settling, is_last = self._settling, window.padding is not None
        words = await self._hearing.words(window, settling.end, detection, tasks, pool)
        now = (window.first + len(window.sound.powers)) / FRAME_RATE
        now = math.inf if is_last else now
        final, partial = settling.split(words, now)
        with self._changed:
            if final:
                self._tell(final, is_final=True)
            if "".join(word.text for word in partial) != self._partial:
                self._tell(partial, is_final=False)
            self._has_ended, self._heard = self._has_ended or is_last, now

    def _tell(self, words: list[Word], is_final: bool) -> None:
        text = "".join(word.text for word in words)
        start, end = (words[0].start, words[-1].end) if words else (self._settling.end,) * 2
        self._updates.append(
            Update(text=text, start=start, end=end, is_final=is_final, words=words)
        )
        self._partial = "" if is_final else text

    def _end_step(self, error: BaseException | None) -> None:
        with self._changed:
            # A window that is at fault itself would fail again, and so is passed over.
            is_retried = error is not None and not isinstance(error, lg.ArgumentError)
            self._window = self._window if is_retried else None
            self._is_busy, self._error = False, error
            self._go_on()
            self._changed.notify_all()
        if self.on_step:
            self.on_step()
