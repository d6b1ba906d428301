"""One recording's chunks, heard by an autoregressive model in the language that suits each."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence

from legato.speech import languages
from legato.speech.chunks import Chunk, Heard
from legato.speech.decoder import Hypothesis
from legato.speech.languages import Evidence
from legato.speech.retry import Listener
from legato.speech.scheduler import Future

# How many chunks on each side have a say in a chunk's language.
_BEFORE, _AFTER = 4, 2


class Review:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        #: By the numbers of chunks: what the model takes each one's language for (None if it has
        #: no speech), and what was decided before each.
        self._evidence: defaultdict[int, Future[Evidence | None]] = defaultdict(Future)
        self._decided: defaultdict[int, Future[Sequence[Evidence]]] = defaultdict(Future)
        self._decided[0].set(())

    async def hear(self, number: int, stream: int, chunk: Chunk) -> list[Heard]:
        listener, given = self._listener, self._listener.decoder.language
        found = await listener.decode(listener.request(chunk, given, is_opening=not number))
        own = Evidence.of(chunk, found, stream)
        has_speech = not listener.is_invented(chunk, found)
        self._evidence[number].set(own if has_speech else None)

        assert found.language is not None
        before, parts = await self._decided[number], [(chunk, found.language)]
        if found.language_track:
            ahead = [await self._evidence[number + n] for n in range(1, _AFTER + 1)]
            parts = await self._by_language(chunk, found, own, before, list(filter(None, ahead)))
        decided = [Evidence.certain(*part, stream) for part in parts if has_speech or parts[1:]]
        self._decided[number + 1].set([*before, *decided][-_BEFORE:])
        del self._decided[number], self._evidence[number]

        is_opening = not before
        lacks_prompt = is_opening and number and has_speech and listener.decoder.has_prompt
        if decided and (parts != [(chunk, found.language)] or lacks_prompt):
            each = (listener.hear(*part, is_opening and not n) for n, part in enumerate(parts))
            return list(itertools.chain(*await listener.tasks.gather(each)))
        return await listener.review(chunk, found, is_opening)

    def end(self, count: int) -> None:
        """The recording has so many chunks."""
        for number in range(count, count + _AFTER):
            self._evidence[number].set(None)

    async def _by_language(
        self,
        chunk: Chunk,
        found: Hypothesis,
        own: Evidence,
        before: Sequence[Evidence],
        after: Sequence[Evidence],
    ) -> list[tuple[Chunk, str]]:
        """The chunk in parts that each have one language."""
        stream, main = own.stream, languages.choose(own, before, after)
        last = next((x.likeliest for x in reversed(before) if x.stream == stream), None)
        following = next((x for x in after if x.stream == stream), None)
        coming = languages.choose(following, [own]) if following else None
        window = self._listener.decoder.window
        is_doubted = languages.is_doubted(chunk, found.language_track, window, main)
        is_overruled = own.likeliest != main and own.seconds > languages.LONG_SECONDS
        if not (is_doubted or is_overruled or {last, coming} - {None, main}):
            return [(chunk, main)]
        # A guess at the next chunk that is as short or unsure as this one's end must not sway it.
        is_anchor = following and following.languages[following.likeliest] >= languages.CLEAR
        return await languages.split(
            chunk, main, last, coming if is_anchor else None, self._listener.probe
        )
