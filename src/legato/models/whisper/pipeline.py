"""Loading Whisper, and running it over recordings of any length."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import legato as lg
from legato.models.arguments import as_hotwords, model_dtype, require_count
from legato.models.checkpoint import Checkpoint
from legato.models.pretrained.quantizer import require_kind
from legato.models.pretrained.state_dict import Tensor, load_weights
from legato.models.pretrained.tokenizer import Tokenizer
from legato.models.recognizer import Recognizer
from legato.models.recognizer_quantization import quantized
from legato.models.whisper.config import Config
from legato.models.whisper.decoder import WhisperDecoder
from legato.models.whisper.decoding import Method
from legato.models.whisper.generation_config import MAX_BEAMS, Defaults, read_generation_config
from legato.models.whisper.model import WhisperModel
from legato.models.whisper.options import Options, as_temperatures
from legato.models.whisper.programs import Programs
from legato.models.whisper.vocabulary import Vocabulary
from legato.speech.frames import SAMPLE_RATE
from legato.speech.transcript import Transcript

# The vocabulary is padded to a multiple of this, so that each row of logits is aligned.
_VOCAB_MULTIPLE = 8
_EMBEDDING, _OUTPUT = "decoder.embed_tokens.weight", "proj_out.weight"
# Absorbed cross-attention multiplies by these head by head. No other decode step reads them.
_ABSORBED = "encoder_attn.k_proj", "encoder_attn.v_proj"


class Whisper(Recognizer):
    """A Whisper model on one device. Get one from `Whisper.load`."""

    _model_types = ("whisper",)

    def __init__(
        self, programs: Programs, vocabulary: Vocabulary, tokenizer: Tokenizer, defaults: Defaults
    ) -> None:
        super().__init__(programs.device)
        self._programs, self._vocabulary, self._tokenizer = programs, vocabulary, tokenizer
        self._defaults = defaults

    @classmethod
    def load(
        cls,
        name_or_folder: str | os.PathLike[str],
        dtype: Any = None,
        device: str | None = None,
        *,
        quantize: str | None = None,
    ) -> Whisper:
        require_kind(quantize)
        with lg.default_device(device) as place:
            precision = model_dtype("Whisper", dtype, place, lg.float16)
            checkpoint = Checkpoint(name_or_folder)
            config, tokenizer = Config.load(checkpoint), Tokenizer.load(checkpoint)
            if tokenizer.backend is None:
                problem = "it has no tokenizer.json, and no vocab.json with a merges.txt"
                raise checkpoint.missing(problem)
            vocabulary, defaults = read_generation_config(checkpoint, config, tokenizer)
            model = load_weights(
                lg.nn.skip_init(WhisperModel, config),
                checkpoint,
                ["model."],
                {_OUTPUT: _EMBEDDING} if config.tie_word_embeddings else {},
                functools.partial(_prepare, precision),
            )
            model = quantized(model, quantize, _ABSORBED)
        heads, width = defaults.alignment_heads, config.median_filter_width
        return cls(
            Programs(model, vocabulary, heads, width, place), vocabulary, tokenizer, defaults
        )

    def transcribe(
        self,
        audio: Any,
        language: str | None = None,
        task: str | None = None,
        sample_rate: int = SAMPLE_RATE,
        initial_prompt: str | None = None,
        timestamps: bool = True,
        word_timestamps: bool = False,
        beam_size: int | None = None,
        temperature: float | Sequence[float] | None = None,
        min_tokens: int = 0,
        max_tokens: int | None = None,
        **options: Any,
    ) -> Transcript:
        """The text of `audio`: a path, or floats at `sample_rate` as [time] or [channels, time].

        `language` is a code such as "en". `task` is "transcribe", or "translate" into English. For
        these and `beam_size`, None is the checkpoint's setting; if it has none, the language is
        detected and transcribed with one beam. Without `timestamps`, a segment is a chunk's speech
        up to a long gap. `word_timestamps` gives each segment its `words`.

        `hotwords`, of up to 223 tokens in all, are the prompt of every chunk. `initial_prompt` is
        text that the first chunk with speech continues from. Only its last 223 tokens count, less
        those of the hotwords.

        Beam search is that of transformers, with up to 64 beams, and applies at a `temperature` of
        0. Of a list of temperatures, the later ones are tried on a repetition that cutting the
        chunk does not cure; None stands for 0, 0.2 and so on to 1. Draws are the same in every run.
        `min_tokens` and `max_tokens` bound what each chunk generates. With the first, or where the
        second cuts the text short, a chunk is not tried again in parts.

        `Recognizer.transcribe` describes `vad=True`, `channels="auto"` and `batch_size=None`.
        """
        return super().transcribe(
            audio,
            language,
            task=task,
            sample_rate=sample_rate,
            initial_prompt=initial_prompt,
            timestamps=timestamps,
            word_timestamps=word_timestamps,
            beam_size=beam_size,
            temperature=temperature,
            min_tokens=min_tokens,
            max_tokens=max_tokens,
            **options,
        )

    def explain(self, *, timestamps: bool = True, target: str | None = None) -> Any:
        """`Program.explain` for one window, on this device or for the GPU `target`."""
        return self._programs.decoder(Method(bool(timestamps)), 1, target).explain()

    def _warmup(self, batch_size: int) -> None:
        defaults, vocabulary = self._defaults, self._vocabulary
        prompt = vocabulary.prompt(*defaults.language_and_task(None, None), True)
        self._programs.warmup(defaults.beam_size, prompt, batch_size)

    def _decoder(
        self,
        language: str | None = None,
        task: str | None = None,
        initial_prompt: str | None = None,
        hotwords: str | Iterable[str] | None = (),
        timestamps: bool = True,
        word_timestamps: bool = False,
        beam_size: int | None = None,
        temperature: float | Sequence[float] | None = None,
        min_tokens: int = 0,
        max_tokens: int | None = None,
    ) -> WhisperDecoder:
        defaults = self._defaults
        language, task = defaults.language_and_task(language, task)
        self._vocabulary.prompt(language, task, timestamps)
        beams = (
            defaults.beam_size if beam_size is None else require_count("beam_size", beam_size, 1)
        )
        if beams > MAX_BEAMS:
            raise lg.ArgumentError(f"beam_size must be at most {MAX_BEAMS}, not {beam_size}")
        if beams > 1:
            defaults.require_usual_beam_search()
        context, opening_context = self._contexts(hotwords, initial_prompt)
        options = Options(
            language=language,
            task=task,
            context=context,
            opening_context=opening_context,
            timestamps=bool(timestamps),
            word_timestamps=bool(word_timestamps),
            beam_size=beams,
            temperatures=as_temperatures(temperature),
            min_tokens=require_count("min_tokens", min_tokens, 0),
            max_tokens=None if max_tokens is None else require_count("max_tokens", max_tokens, 1),
            no_speech_threshold=defaults.no_speech_threshold,
            logprob_threshold=defaults.logprob_threshold,
        )
        return WhisperDecoder(self._programs, self._vocabulary, self._tokenizer, options)

    def _contexts(self, hotwords: Any, prompt: str | None) -> tuple[list[int], list[int]]:
        """What the model is told came before each chunk, and before the first with speech."""
        if not isinstance(prompt, str | None):
            raise lg.DTypeError(f"initial_prompt must be text, not {type(prompt).__name__}")
        room, listed = self._programs.capacity // 2 - 1, ", ".join(as_hotwords(hotwords))
        # A token has fewer characters than this, so a longer list need not be encoded.
        words = self._encode("hotwords", listed and listed[: 256 * room] + ".")
        if len(words) > room:
            raise lg.ArgumentError(f"the hotwords are over this model's limit of {room} tokens")
        text = self._encode("initial_prompt", prompt or "")
        both = [*words, *text[max(len(text) + len(words) - room, 0) :]]
        marker = self._vocabulary.previous_text
        return words and [marker, *words], both and [marker, *both]

    def _encode(self, name: str, text: str) -> list[int]:
        if any("\ud800" <= letter <= "\udfff" for letter in text):
            raise lg.ArgumentError(f"{name} is not valid Unicode")
        ids = self._tokenizer.encode(" " + text.strip(), add_specials=False) if text else []
        return [token for token in ids if token < self._vocabulary.end]


def _prepare(dtype: Any, name: str, tensor: Tensor) -> lg.Array:
    if name in (_EMBEDDING, _OUTPUT):
        tensor = np.pad(tensor, [(0, -len(tensor) % _VOCAB_MULTIPLE), (0, 0)])
    return lg.asarray(tensor, dtype)
