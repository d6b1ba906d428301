"""Whisper's compiled programs, and the arrays that they are given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

import legato as lg
from legato.models.whisper.alignment import affinities
from legato.models.whisper.decoding import Method, decode_windows
from legato.models.whisper.network import Network
from legato.models.whisper.recording import Answer, Request
from legato.models.whisper.rules import Marks
from legato.models.whisper.source import Samples
from legato.models.whisper.transcript import SAMPLES_PER_FRAME, WINDOW_SAMPLES
from legato.models.whisper.vocabulary import Vocabulary

# Up to this many rows, products have a kernel of ours that is quicker than the library's.
_FEW_ROWS = 16


class Programs:
    def __init__(
        self, network: Network, vocabulary: Vocabulary, heads: Sequence[Any], device: str
    ) -> None:
        self.capacity: int = network.positions.shape[0]
        self._end, self._device = vocabulary.end, device
        self._decode = functools.partial(decode_windows, network, vocabulary)
        self._jitted = functools.cache(self._jit)
        self._align = lg.jit(
            functools.partial(affinities, network, heads),
            dynamic={"tokens": {0: lg.Dim("tokens", 1, self.capacity)}},
            device=device,
        )

    def _jit(self, most: int | None) -> Any:
        axes = {} if most == 1 else {0: lg.Dim("windows", 1, most)}
        dynamic = dict.fromkeys(("audio", "prompts", "marks", "temperatures"), axes)
        return lg.jit(self._decode, static_argnames="method", dynamic=dynamic, device=self._device)

    def _for(self, method: Method, count: int) -> Any:
        """There is one program for a single window, one for a few, and one for more."""
        few = _FEW_ROWS // method.beams
        return self._jitted(1 if count == 1 else few if count <= few else None)

    def decoder(self, method: Method, count: int, target: str | None = None) -> Any:
        """The program that `launch` runs for `count` windows."""
        specs = (
            lg.Spec([count, WINDOW_SAMPLES]),
            lg.Spec([count, self.capacity], lg.int32),
            lg.Spec([count, len(Marks._fields)], lg.int32),
            lg.Spec([count]),
        )
        return self._for(method, count).compile(*specs, method=method, target=target)

    def launch(self, requests: Sequence[Request], pool: Executor) -> Callable[[], list[Answer]]:
        """Queue requests that have one method. Gives the function that waits for their answers."""
        prompts = np.full((len(requests), self.capacity), self._end, np.int32)
        for row, request in zip(prompts, requests, strict=True):
            row[: len(request.prompt)] = request.prompt
        tokens, scores = self._for(requests[0].method, len(requests))(
            self._audio([request.window for request in requests], pool),
            prompts,
            np.array([request.marks for request in requests], np.int32),
            np.array([request.temperature for request in requests], np.float32),
            method=requests[0].method,
        )
        return lambda: [
            Answer(a, *b) for a, b in zip(tokens.tolist(), scores.tolist(), strict=True)
        ]

    def _audio(self, windows: Sequence[Samples], pool: Executor) -> Samples:
        if len(windows) == 1:
            return _padded(windows[0])[None]
        # Sizes are rounded up so that the pool of pinned memory has a block to give again.
        rows = 1 << (len(windows) - 1).bit_length()
        batch = lg.pinned_empty((rows, WINDOW_SAMPLES), device=self._device)[: len(windows)]

        def fill(row: Samples, window: Samples) -> None:
            row[: window.size], row[window.size :] = window, 0

        list(pool.map(fill, batch, windows))
        return batch

    def align(self, window: Samples, tokens: Sequence[int], first: int) -> Any:
        frames = max(window.size // SAMPLES_PER_FRAME, 1)
        found = self._align(_padded(window), np.array(tokens, np.int32), np.array([first, frames]))
        return np.asarray(found)[first:, :frames]


def _padded(window: Samples) -> Samples:
    missing = WINDOW_SAMPLES - window.size
    return np.pad(window, (0, missing)) if missing else window
