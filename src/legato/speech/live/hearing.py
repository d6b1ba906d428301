"""The words in a live stream's window."""

from __future__ import annotations

import math
from concurrent.futures import Executor

from legato.speech import vad
from legato.speech.channels import Track
from legato.speech.chunks import SHORTEST_CHUNK, Chunk
from legato.speech.conditioning import amplifier
from legato.speech.decoder import Autoregressive, Decoder, Hypothesis, Request
from legato.speech.frames import FRAME_RATE, SAMPLE_RATE, SILENCE, frames_in
from legato.speech.invention import knows_language, without_loop, without_unspeakable
from legato.speech.languages import CLEAR
from legato.speech.live.buffer import Window
from legato.speech.repetition import is_loop
from legato.speech.retry import Listener
from legato.speech.scheduler import Stage, TaskGroup
from legato.speech.timing import Timer, timed_words
from legato.speech.transcript import Word

# A word that is further than this from any speech is dropped.
_MARGIN = frames_in(0.4)
# Less speech cannot change the stream's language.
_CLEAR_SECONDS = 3


class Hearing:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self.reviewed = decoder if isinstance(decoder, Autoregressive) else None
        #: The one that was last heard clearly.
        self._language: str | None = None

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
        probability = None
        if detection:
            probability = await vad.detect(sound.samples, sound.powers, detection, tasks)
        chunk = Chunk.of(Track(sound, probability, None), window.first)
        if detection and not chunk.speech[first:].any():
            return []
        if self.reviewed:
            found = await self._checked(
                chunk, Listener(self.reviewed, tasks, pool, bool(detection))
            )
        else:
            prepare = amplifier(chunk) if detection else None
            request = Request(chunk.samples, prepare, padding=window.padding or 0)
            found = await self._decoder.decode(request, tasks, pool)
        seconds = (window.first + len(chunk)) / FRAME_RATE - (window.padding or 0) / SAMPLE_RATE
        timer, phrases = Timer(chunk, math.inf, bool(self.reviewed)), found.phrases if found else ()
        words = [x for phrase in phrases for x in timer.placed(phrase.words)]
        words = [x for x in words if x.end >= first - 3 * FRAME_RATE]
        if detection:
            is_near = chunk.speech
            words = [x for x in words if is_near[max(x.start - _MARGIN, 0) : x.end + _MARGIN].any()]
        return timed_words(words, chunk.source, seconds)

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
