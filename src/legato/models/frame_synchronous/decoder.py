"""A CTC or transducer model as `speech` wants a family: from a chunk to timed words."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

import legato as lg
from legato.generation.hotwords import Trie
from legato.models.frame_synchronous.pieces import Pieces
from legato.models.frame_synchronous.programs import WINDOW, Programs
from legato.speech.bucketing import Bucket
from legato.speech.decoder import Hypothesis, Request
from legato.speech.frames import FRAME_SAMPLES
from legato.speech.scheduler import TaskGroup
from legato.speech.timed_tokens import TimedTokens


class FrameSynchronousDecoder:
    window = fill = WINDOW
    has_buckets = True

    def __init__(
        self,
        programs: Programs,
        pieces: Pieces,
        trie: Trie | None,
        language: str | None,
        timestamps: bool,
    ) -> None:
        self._programs, self._pieces, self._trie = programs, pieces, trie
        self.language, self.bytes_per_chunk = language, programs.bytes_per_chunk
        self._timestamps = timestamps
        self._cuts = TimedTokens.sentence_starts if pieces.has_punctuation else TimedTokens.pauses

    async def decode(self, request: Request, tasks: TaskGroup, pool: Executor) -> Hypothesis:
        length = self._programs.padded_length(max(len(request.samples), request.usual_length))
        stages, owner = tasks.scheduler.stages, id(self._trie)
        if (owner, length) not in stages:
            launch, most = functools.partial(self._launch, pool), self._programs.capacity(length)
            stages[owner, length] = Bucket(launch, owner=owner, length=length, capacity=most)
        tokens, *timing, mean = await tasks.submit(stages[owner, length], request)
        if not math.isfinite(mean):
            raise lg.ArgumentError("the model overflowed; try the dtype float32")
        # Python's collector ignores a tuple of numbers or strings.
        fields: Any = map(tuple, (self._pieces.of(tokens), *timing))
        found = TimedTokens(tokens, *fields)
        phrases = found.phrases(self._cuts(found) if self._timestamps else ())
        return Hypothesis(phrases=phrases, language=self.language, avg_logprob=mean)

    def _launch(self, pool: Executor, requests: Sequence[Request]) -> Callable[[], list[Any]]:
        wait = self._programs.launch(self._trie, pool, requests)
        frames = np.array([len(request.samples) for request in requests])[:, None]
        wanted = np.array([request.wanted_from for request in requests])[:, None]

        def read() -> list[Any]:
            """Each row's tokens, their starts, ends and probabilities, and their mean logarithm."""
            counts, tokens, starts, ends, scores = wait()
            is_live = np.arange(tokens.shape[1]) < counts[:, None]
            ends[:, :-1] = np.where(
                is_live[:, 1:], np.minimum(ends[:, :-1], starts[:, 1:]), ends[:, :-1]
            )
            step = self._programs.model.frame_samples
            starts, ends = (np.minimum(x * step // FRAME_SAMPLES, frames) for x in (starts, ends))
            means = scores.sum(1, where=is_live) / np.maximum(counts, 1)
            firsts, tables = (
                (is_live & (starts < wanted)).sum(1),
                (tokens, starts, ends, np.exp(scores)),
            )
            rows = enumerate(zip(firsts.tolist(), counts.tolist(), means.tolist(), strict=True))
            return [(*(x[n, a:b].tolist() for x in tables), mean) for n, (a, b, mean) in rows]

        return read
