"""Whisper's compiled programs, and the arrays that they are given."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

import numpy as np

import legato as lg
from legato.generation.warmup import Build, compile_programs, grow_arena
from legato.models.whisper.alignment import Alignment, affinities, entry_frames
from legato.models.whisper.decoding import Method, decode_windows
from legato.models.whisper.logit_filters import DecodeLimits
from legato.models.whisper.model import WhisperModel
from legato.models.whisper.sharing import Sharing
from legato.models.whisper.vocabulary import Vocabulary
from legato.models.whisper.window import WINDOW_FRAMES, WINDOW_SAMPLES
from legato.speech.frames import FRAME_SAMPLES, Spliced
from legato.speech.scheduler import Launch
from legato.speech.staging import Inline, prepared, staged

# Tokens are aligned in multiples of this many, so that a few graphs serve every length.
_TOKEN_MULTIPLE = 32
_WINDOWS = lg.Dim("windows", 1)


@dataclass(frozen=True)
class Window:
    samples: Spliced
    prepare: Callable[[Spliced], Spliced] | None
    prompt: Sequence[int]
    limits: DecodeLimits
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
        model: WhisperModel,
        vocabulary: Vocabulary,
        heads: Sequence[Any],
        median_width: int,
        device: str,
    ) -> None:
        self.model = model
        self.capacity: int = model.config.max_target_positions
        self._end, self.device = vocabulary.end, device
        self._has_languages, self._on_gpu = bool(vocabulary.languages), device.startswith("cuda")
        #: After `warmup`: the methods that have a general program, which takes any number of
        #: windows, and those that also have their own for each of the `batch_buckets`.
        self._general: Collection[Method] = ()
        self._tuned: Collection[Method] = ()
        self._decode = functools.partial(decode_windows, model, vocabulary)
        self._sharing = Sharing(model, vocabulary, device)
        self._single = lg.jit(self._encode_and_decode, static_argnames="method", device=device)
        self._encoder = lg.jit(model.encode, dynamic={"audio": {0: _WINDOWS}}, device=device)
        self._join = lg.jit(
            lambda head, rest: lg.concat([head, rest]),
            dynamic={"head": {0: "first"}, "rest": {0: _WINDOWS}},
            device=device,
        )
        self._jitted = functools.cache(self._jit)
        self._has_attention_kernel = functools.cache(self._ask_for_attention_kernel)
        self._align = lg.jit(
            functools.partial(affinities, model, heads, median_width, vocabulary.end),
            dynamic={"encoded": {0: "windows"}, "tokens": {0: lg.Dim("tokens", 1, self.capacity)}},
            device=device,
        )

    def _encode_and_decode(
        self,
        audio: lg.Array,
        prompts: lg.Array,
        limits: lg.Array,
        temperatures: lg.Array,
        method: Method,
    ) -> tuple[lg.Array, ...]:
        encoded = self.model.encode(audio)
        return *self._decode(True, encoded, prompts, limits, temperatures, method), encoded

    def _jit(self, most: int | None, projected: bool) -> Any:
        axes = {0: lg.Dim("windows", 1, most)}
        dynamic = dict.fromkeys(("encoded", "prompts", "limit_rows", "temperatures"), axes)
        decode = functools.partial(self._decode, projected)
        return lg.jit(decode, static_argnames="method", dynamic=dynamic, device=self.device)

    def _for(self, method: Method, count: int, target: str | None = None) -> Any:
        """There is a decoder for a small batch, and some for more.

        A large batch is bound by reading the cross-attention KV cache, so it has none if attention
        to the encoder's output itself has a kernel.
        """
        smallest, *larger = lg.extend.batch_buckets()
        small = max(smallest // method.beams, 1)
        if count <= small:
            return self._jitted(small, True)
        config = self.model.config
        absorbed = (1, 1, config.decoder_attention_heads, config.d_model)
        if method.beams > 1 or not self._has_attention_kernel(absorbed, target):
            return self._jitted(None, True)
        return self._jitted(next((bucket for bucket in larger if count <= bucket), None), False)

    def _ask_for_attention_kernel(self, shape: Sequence[int], target: str | None) -> bool:
        qkv = [lg.Spec(shape, self.model.dtype)] * 3
        return lg.extend.has_kernel(lg.nn.attention, *qkv, device=self.device, target=target)

    def bytes_per_window(self, beams: int) -> int:
        """An upper estimate: the KV caches, the encoder's activations, and any stored scores."""
        config = self.model.config
        hidden_size, heads = config.d_model, config.encoder_attention_heads
        caches = 2 * config.decoder_layers * (WINDOW_FRAMES + self.capacity * beams) * hidden_size
        shape = (1, heads, WINDOW_FRAMES, hidden_size // heads)
        scores = 0 if self._has_attention_kernel(shape, None) else 2 * heads * WINDOW_FRAMES**2
        return int((caches + 12 * WINDOW_FRAMES * hidden_size + scores) * self.model.dtype.itemsize)

    def decoder(self, method: Method, count: int, target: str | None = None) -> Any:
        """The method's own program for `count` windows. For one, it has the encoder too."""
        encoded, *specs = self._specs(count)
        if count == 1:
            audio = lg.Spec([1, WINDOW_SAMPLES])
            return self._single.compile(audio, *specs, method=method, target=target)
        program = self._for(method, count, target)
        return program.compile(encoded, *specs, method=method, target=target)

    def _specs(self, count: int) -> tuple[lg.Spec, ...]:
        return (
            lg.Spec([count, WINDOW_FRAMES, self.model.config.d_model], self.model.dtype),
            lg.Spec([count, self.capacity], lg.int32),
            lg.Spec([count, len(DecodeLimits._fields)], lg.int32),
            lg.Spec([count]),
        )

    def warmup(self, beams: int, prompt: Sequence[int], batch_size: int) -> None:
        """Compile for every batch with so many `beams`, or sampled.

        Only a GPU gains much from a program for a size of batch, and sampling is mostly a retry.
        """
        tracks = self._has_languages
        searched = [Method(timestamps, beams, False, tracks) for timestamps in (True, False)]
        general = [*searched, *(x._replace(beams=1, sampled=True) for x in searched)]
        untracked = [x._replace(tracks_language=False) for x in searched if tracks]
        tuned = [*searched, *untracked] if self._on_gpu else []
        compile_programs(self._builds(beams, tuned, general), self.device)
        self._tuned, self._general = tuned, general

        silence = Spliced((np.zeros((1, FRAME_SAMPLES), np.float32),))
        one_token = DecodeLimits(0, len(prompt), len(prompt), len(prompt) + 1)
        window = Window(silence, None, prompt, one_token, 0.0)
        for method in tuned:
            self.launch(method, Inline(), [window])()
        if tuned:
            grow_arena(lambda: self.launch(tuned[0], Inline(), [window] * batch_size)())

    def _builds(self, beams: int, tuned: list[Method], general: list[Method]) -> list[Build]:
        smallest, *larger = lg.extend.batch_buckets()
        counts = sorted({1, max(smallest // beams, 1), *larger})
        # Threads that miss in a `functools.cache` together would each get a function of their own.
        for method, count in itertools.product(tuned, counts):
            self._for(method, count)
        specs, bind = self._specs(1), functools.partial
        tokens, bounds = lg.Spec([1], lg.int32), lg.Spec([4], lg.int32)
        return [
            *(bind(self.decoder, method, count) for count in counts for method in tuned),
            bind(self._encoder.compile, lg.Spec([1, WINDOW_SAMPLES])),
            *(bind(self._jitted(None, True).compile, *specs, method=x) for x in general),
            bind(self._align.compile, specs[0], tokens, bounds),
            bind(self._join.compile, specs[0], specs[0]),
        ]

    def _stand_in(self, method: Method, count: int) -> Method | None:
        """The method whose general program is to run, if `warmup` left out this one's own."""
        if method in self._tuned and count <= lg.extend.batch_buckets()[-1]:
            return None
        general = method._replace(tracks_language=self._has_languages)
        return general if general in self._general else None

    def head_start(self, method: Method, pool: Executor, windows: Sequence[Window]) -> Launch:
        """Queue the encoder for the first windows of a batch. Gives that batch's `launch`."""
        head = self._encoder(self._staged(pool, windows))
        return functools.partial(self.launch, method, pool, head=head)

    def launch(
        self,
        method: Method,
        pool: Executor,
        windows: Sequence[Window],
        head: lg.Array | None = None,
    ) -> Callable[[], list[Answer]]:
        """Queue a batch. Gives the function that waits for its answers."""
        rest = (
            np.array([self._padded(window.prompt, self.capacity) for window in windows]),
            np.array([window.limits for window in windows], np.int32),
            np.array([window.temperature for window in windows], np.float32),
        )
        turn, read = self._sharing.turn(len(windows)), None
        if turn.is_shared:
            encoded = self._encoded(pool, windows, head)
            read = self._sharing.submit(method, encoded, rest)
        elif stand_in := self._stand_in(method, len(windows)):
            encoded = self._encoded(pool, windows, head)
            results = self._jitted(None, True)(encoded, *rest, method=stand_in)
        elif len(windows) == 1:
            *results, encoded = self._single(self._staged(pool, windows), *rest, method=method)
        else:
            encoded, decode = self._encoded(pool, windows, head), self._for(method, len(windows))
            results = decode(encoded, *rest, method=method)

        def wait() -> list[Answer]:
            with turn:
                rows = read() if read else list(zip(*(x.tolist() for x in results), strict=True))
            # A track that was not asked for would change how the chunk is reviewed.
            kept = None if method.tracks_language else 1
            return [Answer(a, b[0], b[1], c[:kept], encoded, n) for n, (a, b, c) in enumerate(rows)]

        return wait

    def _encoded(self, pool: Executor, windows: Sequence[Window], head: lg.Array | None) -> Any:
        if head is None:
            return self._encoder(self._staged(pool, windows))
        others = windows[len(head) :]
        return self._join(head, self._encoded(pool, others, None)) if others else head

    def _staged(self, pool: Executor, windows: Sequence[Window]) -> Any:
        return staged(prepared(windows, pool), WINDOW_SAMPLES, pool, self.device)

    def align(self, items: Sequence[Transcribed]) -> Callable[[], list[Alignment]]:
        """Queue the decoder over each text. Gives the function that waits for their alignments."""
        results = []
        for item in items:
            count = len(item.tokens)
            tokens = self._padded(item.tokens, min(count + -count % _TOKEN_MULTIPLE, self.capacity))
            bounds = np.array([item.answer.row, item.first_row, count, item.frames], np.int32)
            results.append(self._align(item.answer.encoded, tokens, bounds))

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
