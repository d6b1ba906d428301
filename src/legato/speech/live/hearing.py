"""The words in a live stream's window."""

from __future__ import annotations

import math
from concurrent.futures import Executor

import numpy as np

from legato.speech import vad
from legato.speech.channels import Track
from legato.speech.chunks import SHORTEST_CHUNK, Chunk
from legato.speech.conditioning import amplifier
from legato.speech.decoder import Decoder, Hypothesis, Request, autoregressive
from legato.speech.frames import FRAME_RATE, SAMPLE_RATE, SILENCE, Floats, frames_in, runs
from legato.speech.invention import knows_language, without_loop, without_unspeakable
from legato.speech.languages import CLEAR
from legato.speech.live.buffer import STEP, Window
from legato.speech.repetition import is_loop
from legato.speech.retry import Listener
from legato.speech.scheduler import Stage, TaskGroup
from legato.speech.timing import TimedWords, Timer
from legato.speech.transcript import Word

# A word that is further than this from any speech is dropped.
_MARGIN = frames_in(0.4)
# How much of the final text is found again, to tell where the new text starts.
_OVERLAP = frames_in(1.5)
# Less speech cannot change the stream's language.
_CLEAR_SECONDS = 3


class Hearing:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.reviewed = autoregressive(decoder)
        #: The one that was last heard clearly.
        self._language: str | None = None
        #: What the detector last gave, and the frame at which that ends.
        self._detected: tuple[Floats, int] = np.zeros(0, np.float32), 0

    async def words(
        self,
        window: Window,
        after: float,
        detection: Stage | None,
        tasks: TaskGroup,
        pool: Executor,
    ) -> list[Word]:
        """Those that end `after` so many seconds of the stream, and perhaps a few before."""
        sound, first = window.sound, max(round(after * FRAME_RATE) - window.first, 0)
        if len(sound.powers) < SHORTEST_CHUNK or sound.powers[first:].max(initial=0) <= SILENCE:
            return []
        probability = await self._probability(window, detection, tasks) if detection else None
        chunk = Chunk.of(Track(sound, probability, None), window.first)
        if detection and not chunk.speech[first:].any():
            return []
        first = max(first - _OVERLAP, 0)
        if self.reviewed:
            listener = Listener(self.reviewed, tasks, pool, bool(detection))
            found = await self._checked(chunk, listener)
        else:
            request = Request(
                chunk.samples,
                amplifier(chunk) if detection else None,
                padding=window.padding or 0,
                usual_length=vad.WINDOW,
                wanted_from=first,
            )
            found = await self._decoder.decode(request, tasks, pool)
        timer, phrases = Timer(chunk, math.inf, bool(self.reviewed)), found.phrases if found else ()
        words = [x for phrase in phrases for x in timer.placed(phrase.words) if x.end >= first]
        if detection and not chunk.speech[first:].all():
            speech = runs(chunk.speech)
            words = [
                x
                for x in words
                if any(a - _MARGIN < x.end and x.start < b + _MARGIN for a, b in speech)
            ]
        seconds = (window.first + len(chunk)) / FRAME_RATE - (window.padding or 0) / SAMPLE_RATE
        return TimedWords(words, chunk.source, seconds)()

    async def _probability(self, window: Window, detection: Stage, tasks: TaskGroup) -> Floats:
        """Of speech. While that goes on, every other step takes its own frames for speech too.

        The detector still hears each word before it is final.
        """
        sound, (known, end) = window.sound, self._detected
        new = window.first + len(sound.powers) - end
        if new == STEP and window.padding is None and known[-STEP:].max(initial=0) > 0.5:
            return np.concatenate([known[window.first - end :], np.ones(new, known.dtype)])
        probability = await vad.detect(sound.spliced, sound.powers, detection, tasks)
        self._detected = probability, end + new
        return probability

    async def _checked(self, chunk: Chunk, listener: Listener) -> Hypothesis | None:
        """There is no time to hear it again in parts. The next step is the second try."""
        given, is_opening = listener.decoder.language, not chunk.source[0]
        found = await listener.decode(listener.request(chunk, given, is_opening))
        is_clear = (
            max(found.languages.values(), default=0) >= CLEAR and chunk.seconds > _CLEAR_SECONDS
        )
        if is_clear or (knows_language(found) and not self._language):
            self._language = found.language
        if self._language not in (None, found.language):
            found = await listener.decode(listener.request(chunk, self._language, is_opening))
        if found.is_truncated and is_loop(found.text, is_cut=True):
            found = without_loop(chunk, found)
        found = without_unspeakable(chunk, found, listener.is_detected)
        return None if listener.is_invented(chunk, found) else found
