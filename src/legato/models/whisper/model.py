"""Loading Whisper, and running it over audio of any length."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

import legato as lg
from legato.models.arguments import model_dtype, require_count
from legato.models.checkpoint import Checkpoint, optional
from legato.models.whisper.decoding import decode_window
from legato.models.whisper.network import Network
from legato.models.whisper.transcript import (
    SAMPLE_RATE,
    WINDOW_SAMPLES,
    Segment,
    Transcript,
    cut_window,
)
from legato.models.whisper.vocabulary import Vocabulary

# Whisper's own test for a window without speech: it says so, and is unsure of its text.
_NO_SPEECH_PROBABILITY = 0.6
_UNSURE_LOG_PROBABILITY = -1.0
# The model makes words up for a scrap too short to hold one, and for a long run of zeros.
_SHORTEST_WINDOW = SAMPLE_RATE // 10
_LONG_SILENCE = 2 * SAMPLE_RATE

Samples = np.ndarray[Any, np.dtype[np.float32]]


class Whisper:
    """A Whisper model on one device. Get one from `Whisper.load`."""

    def __init__(
        self, network: Network, vocabulary: Vocabulary, tokenizer: Any, device: str
    ) -> None:
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._capacity: int = network.positions.shape[0]
        self._window = lg.jit(
            functools.partial(decode_window, network, vocabulary),
            static_argnames="timestamps",
            device=device,
        )

    @classmethod
    def load(
        cls, name_or_folder: str | os.PathLike[str], dtype: Any = None, device: str | None = None
    ) -> Whisper:
        """The model in a folder or on the Hugging Face hub, in transformers' layout.

        `dtype` is float32, float16 or bfloat16. The default is float16 on a GPU and else float32.
        """
        with lg.default_device(device) as place:
            precision = model_dtype("Whisper", dtype, place, lg.float16)
            checkpoint = Checkpoint(name_or_folder)
            config = checkpoint.settings("config.json")
            if config.get("model_type") != "whisper":
                raise checkpoint.invalid(
                    "config.json", f"it is a {config.get('model_type')}, not a Whisper"
                )
            settings, tokenizer = (
                checkpoint.settings("generation_config.json"),
                checkpoint.tokenizer(),
            )
            weights = {
                name.removeprefix("model."): lg.asarray(tensor, precision)
                for name, tensor in checkpoint.tensors()
            }
        try:
            sizes = (
                "encoder_layers",
                "encoder_attention_heads",
                "decoder_layers",
                "decoder_attention_heads",
            )
            network = Network(_Weights(checkpoint, weights), *(config[name] for name in sizes))
            return cls(network, Vocabulary.from_settings(settings), tokenizer, place)
        except KeyError as error:
            raise checkpoint.invalid("its configuration", f"{error} is missing") from None

    def transcribe(
        self,
        audio: Any,
        language: str | None = None,
        task: str = "transcribe",
        sample_rate: int = SAMPLE_RATE,
        initial_prompt: str | None = None,
        timestamps: bool = True,
        *,
        min_tokens: int = 0,
        max_tokens: int | None = None,
    ) -> Transcript:
        """The text of `audio`: a path, or floats at `sample_rate` as [time] or [channels, time].

        `language` is a code such as "en", and is detected if None. `task` may be "translate", into
        English. `initial_prompt` is text that the first window continues from. With `timestamps`, a
        window starts where the last finished segment ended; without, windows are cut every 30 s and
        each is one segment. `min_tokens` and `max_tokens` bound what each window generates.
        """
        self._vocabulary.prompt(language, task, timestamps)
        require_count("min_tokens", min_tokens, 0)
        most = self._capacity if max_tokens is None else require_count("max_tokens", max_tokens, 1)
        samples, context = _read(audio, sample_rate), self._context(initial_prompt)

        segments: list[Segment] = []
        offset = 0
        while offset < samples.size:
            window = samples[offset : offset + WINDOW_SAMPLES]
            used = window.size
            onset = 0 if window[0] else int(np.argmax(window != 0))  # 0 if it is all zeros.
            if timestamps and onset > _LONG_SILENCE:
                used = onset - _SHORTEST_WINDOW
            elif window.size >= _SHORTEST_WINDOW and window[onset]:
                prompt = [*context, *self._vocabulary.prompt(language, task, timestamps)]
                found, used, language = self._decode(
                    window, offset, prompt, timestamps, min_tokens, most
                )
                segments += found
                context = []
            offset += used
        text = "".join(segment.text for segment in segments).strip()
        return Transcript(text=text, language=language, segments=segments)

    def explain(self, *, timestamps: bool = True, target: str | None = None) -> Any:
        """`Program.explain` for one window, on this device or for the GPU `target`."""
        specs = (
            lg.Spec([WINDOW_SAMPLES]),
            lg.Spec([self._capacity], lg.int32),
            lg.Spec([4], lg.int32),
        )
        return self._window.compile(*specs, timestamps=timestamps, target=target).explain()

    def _context(self, text: str | None) -> list[int]:
        if not isinstance(text, str | None):
            raise lg.DTypeError(f"initial_prompt must be text, not {type(text).__name__}")
        if not text:
            return []
        ids = self._tokenizer.encode(" " + text.strip(), add_special_tokens=False).ids
        kept = [token for token in ids if token < self._vocabulary.end][
            -(self._capacity // 2 - 1) :
        ]
        return [self._vocabulary.previous_text, *kept]

    def _decode(
        self,
        window: Samples,
        offset: int,
        prompt: Sequence[int],
        timestamps: bool,
        least: int,
        most: int,
    ) -> tuple[list[Segment], int, str]:
        """A window's segments, the samples that they account for, and its language."""
        vocabulary, first = self._vocabulary, len(prompt)
        start, limit = prompt.index(vocabulary.start), min(first + most, self._capacity)
        given = np.full(self._capacity, vocabulary.end, np.int32)
        given[:first] = prompt
        marks = np.array([start, first, min(first + least, limit), limit], np.int32)
        audio = (
            np.pad(window, (0, WINDOW_SAMPLES - window.size))
            if window.size < WINDOW_SAMPLES
            else window
        )
        decoded = self._window(audio, given, marks, timestamps=bool(timestamps))

        tokens, (total, no_speech) = decoded.tokens.tolist(), decoded.scores.tolist()
        if not math.isfinite(total):
            raise lg.ArgumentError("the model overflowed; audio samples should be from -1 to 1")
        language = vocabulary.language_of(tokens[start + 1])
        generated = tokens[first : [*tokens, vocabulary.end].index(vocabulary.end, first)]
        average = total / min(len(generated) + 1, limit - first)
        if no_speech > _NO_SPEECH_PROBABILITY and average < _UNSURE_LOG_PROBABILITY:
            return [], window.size, language

        # Without timestamps, no token counts as one.
        first_timestamp = vocabulary.first_timestamp if timestamps else np.iinfo(np.int32).max
        pieces, used = cut_window(generated, first_timestamp, window.size)
        segments = [
            Segment(
                start=(offset + piece.start) / SAMPLE_RATE,
                end=(offset + piece.end) / SAMPLE_RATE,
                text=self._tokenizer.decode(
                    [token for token in piece.tokens if token < vocabulary.end]
                ),
                tokens=piece.tokens,
                avg_logprob=average,
                no_speech_prob=no_speech,
            )
            for piece in pieces
        ]
        return segments, used, language


class _Weights(dict[str, lg.Array]):
    def __init__(self, checkpoint: Checkpoint, weights: dict[str, lg.Array]) -> None:
        super().__init__(weights)
        self._checkpoint = checkpoint

    def __missing__(self, name: str) -> lg.Array:
        raise self._checkpoint.invalid("its weights", f"{name} is missing")


def _read(audio: Any, sample_rate: int) -> Samples:
    """Mono float32 samples at Whisper's rate."""
    if isinstance(audio, str | os.PathLike):
        return lg.audio.load(audio, SAMPLE_RATE)[0]
    samples = np.asarray(audio)
    if samples.dtype.kind not in "fV":
        raise lg.DTypeError(f"audio must be a path, or floats from -1 to 1, not {samples.dtype}")
    if samples.ndim not in (1, 2) or (
        samples.ndim == 2 and samples.shape[0] > samples.shape[1] > 0
    ):
        raise lg.ShapeError(f"audio must be [time] or [channels, time], not {list(samples.shape)}")
    samples = samples.astype(np.float32, copy=False) if samples.size else np.zeros(0, np.float32)
    # The extremes tell, and take no temporary array.
    if samples.size and not (math.isfinite(samples.min()) and math.isfinite(samples.max())):
        raise lg.ArgumentError("the audio has samples that are NaN or infinite")
    samples = samples.mean(axis=0) if samples.ndim == 2 else samples
    if sample_rate != SAMPLE_RATE:
        samples = optional("soxr").resample(
            samples, require_count("sample_rate", sample_rate, 1), SAMPLE_RATE
        )
    return samples
