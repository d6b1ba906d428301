"""Whisper's compiled programs, and the arrays that they are given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

import legato as lg
from legato.models.whisper.alignment import Alignment, affinities, entry_frames
from legato.models.whisper.decoding import Method, decode_windows
from legato.models.whisper.logit_filters import DecodeLimits
from legato.models.whisper.model import Network
from legato.models.whisper.vocabulary import Vocabulary
from legato.models.whisper.window import WINDOW_FRAMES, WINDOW_SAMPLES
from legato.speech.frames import Spliced
from legato.speech.staging import staged

# Our GEMV is quicker than cuBLASLt for a few rows, and in fp16 or bf16 for some more.
_FEW_ROWS = 16
_SOME_ROWS = 64
# Tokens are aligned in multiples of this many, so that a few graphs serve every length.
_TOKEN_MULTIPLE = 32


@dataclass(frozen=True)
class Window:
    samples: Spliced
    prepare: Callable[[Spliced], Spliced] | None
    prompt: Sequence[int]
    marks: DecodeLimits
    temperature: float


@dataclass(frozen=True)
class Answer:
    #: The prompt, what was generated, and then end tokens.
    tokens: list[int]
    log_probability: float
    no_speech: float
    #: The probability of each language, for the window and then for each stretch of its track.
    languages: list[list[float]]
    #: The encoder's output for its whole batch, still on the device, and its row there.
    encoded: lg.Array
    row: int


@dataclass(frozen=True)
class Transcribed:
    answer: Answer
    #: Up to the end token. Those before `first` are the prompt.
    tokens: list[int]
    first: int
    has_timestamps: bool
    frames: int

    @property
    def first_row(self) -> int:
        """A token's own row says when the next starts. A first timestamp needs no time."""
        return self.first - (not self.has_timestamps)


class Programs:
    def __init__(
        self,
        network: Network,
        vocabulary: Vocabulary,
        heads: Sequence[Any],
        median_width: int,
        device: str,
    ) -> None:
        self.network = network
        self.capacity: int = network.positions.shape[0]
        self._end, self.device = vocabulary.end, device
        self._decode = functools.partial(decode_windows, network, vocabulary)
        self._jitted = functools.cache(self._jit)
        self._has_wide_attention = functools.cache(self._ask_for_wide_attention)
        self._align = lg.jit(
            functools.partial(affinities, network, heads, median_width, vocabulary.end),
            dynamic={"encoded": {0: "windows"}, "tokens": {0: lg.Dim("tokens", 1, self.capacity)}},
            device=device,
        )

    def _jit(self, most: int | None, projected: bool) -> Any:
        axes = {} if most == 1 else {0: lg.Dim("windows", 1, most)}
        dynamic = dict.fromkeys(("audio", "prompts", "marks", "temperatures"), axes)
        decode = functools.partial(self._decode, projected)
        return lg.jit(decode, static_argnames="method", dynamic=dynamic, device=self.device)

    def _for(self, method: Method, count: int, target: str | None = None) -> Any:
        """There is a program for a single window, one for a few, and one or two for more.

        Many windows are bound by reading the audio's keys and values, so those are not made if
        attention can read the encoder's output instead.
        """
        few = max(_FEW_ROWS // method.beams, 1)
        if count <= few:
            return self._jitted(1 if count == 1 else few, True)
        if method.beams > 1 or not self._has_wide_attention(target):
            return self._jitted(None, True)
        return self._jitted(_SOME_ROWS if count <= _SOME_ROWS else None, False)

    def _ask_for_wide_attention(self, target: str | None) -> bool:
        """Whether attention to the encoder's output itself has a kernel. Without, it is slower."""
        if target is None and not self.device.startswith("cuda"):
            return False
        embedding, heads = self.network.embedding, self.network.decoder_heads
        rows = lg.Spec([1, 1, heads, embedding.shape[1]], embedding.dtype)
        attend = lg.jit(lambda x: lg.nn.attention(x, x, x), device=self.device)
        kernels = attend.compile(rows, target=target).explain().kernels
        return any(kernel.name == "wide_attention" for kernel in kernels)

    def bytes_per_window(self, beams: int) -> int:
        """An upper estimate: the KV caches, the encoder's activations, and any stored scores."""
        network = self.network
        width, dtype = network.embedding.shape[1], network.embedding.dtype
        caches = 2 * network.decoder_layers * (WINDOW_FRAMES + self.capacity * beams) * width
        is_fused = len(lg.extend.fast_dtypes(self.device)) > 1 and dtype != lg.float32
        scores = 0 if is_fused else 2 * network.encoder_heads * WINDOW_FRAMES**2
        return int((caches + 12 * WINDOW_FRAMES * width + scores) * dtype.itemsize)

    def decoder(self, method: Method, count: int, target: str | None = None) -> Any:
        """The program that `launch` runs for `count` windows."""
        specs = (
            lg.Spec([count, WINDOW_SAMPLES]),
            lg.Spec([count, self.capacity], lg.int32),
            lg.Spec([count, len(DecodeLimits._fields)], lg.int32),
            lg.Spec([count]),
        )
        return self._for(method, count, target).compile(*specs, method=method, target=target)

    def launch(
        self, method: Method, pool: Executor, windows: Sequence[Window]
    ) -> Callable[[], list[Answer]]:
        """Queue a batch. Gives the function that waits for its answers."""
        jobs = [pool.submit(x.prepare, x.samples) if x.prepare else None for x in windows]
        samples = [job.result() if job else x.samples for job, x in zip(jobs, windows, strict=True)]
        tokens, scores, languages, encoded = self._for(method, len(windows))(
            staged(samples, WINDOW_SAMPLES, pool, self.device),
            np.array([self._padded(window.prompt, self.capacity) for window in windows]),
            np.array([window.marks for window in windows], np.int32),
            np.array([window.temperature for window in windows], np.float32),
            method=method,
        )

        def wait() -> list[Answer]:
            rows = zip(tokens.tolist(), scores.tolist(), languages.tolist(), strict=True)
            return [Answer(a, b[0], b[1], c, encoded, n) for n, (a, b, c) in enumerate(rows)]

        return wait

    def align(self, items: Sequence[Transcribed]) -> Callable[[], list[Alignment]]:
        """Queue the decoder over each text. Gives the function that waits for their alignments."""
        results = []
        for item in items:
            count = len(item.tokens)
            tokens = self._padded(item.tokens, min(count + -count % _TOKEN_MULTIPLE, self.capacity))
            marks = np.array([item.answer.row, item.first_row, count, item.frames], np.int32)
            results.append(self._align(item.answer.encoded, tokens, marks))

        def finish(item: Transcribed, gains: lg.Array, probabilities: lg.Array) -> Alignment:
            count = len(item.tokens)
            starts = entry_frames(np.asarray(gains)[item.first_row : count, : item.frames])
            following = probabilities.tolist()[item.first - 1 : count - 1]
            return Alignment([0] * item.has_timestamps + starts, following)

        return lambda: [finish(item, *result) for item, result in zip(items, results, strict=True)]

    def _padded(self, tokens: Sequence[int], length: int) -> np.ndarray[Any, Any]:
        row = np.full(length, self._end, np.int32)
        row[: len(tokens)] = tokens
        return row
