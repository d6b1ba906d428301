"""Whisper as `speech` wants a family: from a chunk to a prompt, and from tokens to timed words."""

from __future__ import annotations

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from concurrent.futures import Executor

import legato as lg
from legato.models.pretrained.detokenizer import decode_groups
from legato.models.pretrained.tokenizer import Tokenizer
from legato.models.whisper.alignment import Alignment
from legato.models.whisper.decoding import Method
from legato.models.whisper.logit_filters import DecodeLimits
from legato.models.whisper.options import Options
from legato.models.whisper.programs import Answer, Programs, Transcribed, Window
from legato.models.whisper.vocabulary import Vocabulary
from legato.models.whisper.window import WINDOW_FRAMES, phrases
from legato.speech.decoder import Hypothesis, Languages, Request, Span
from legato.speech.frames import FRAME_RATE, frames_in
from legato.speech.scheduler import Stage, TaskGroup
from legato.speech.scripts import split_words

# Windows are aligned one by one, so this only bounds the results that wait on the device.
_ALIGNED_AT_ONCE = 64
_UNLIKELY = 1e-4
# More than speech takes even in a script with a token for each byte. A loop is stopped there.
_TOKENS_PER_SECOND, _SPARE_TOKENS = 60, 20
# With timestamps, Whisper leaves out a phrase that seems to run past the end of its window.
_FILL_WITH_TIMESTAMPS = frames_in(28.5)


class WhisperDecoder:
    window, has_buckets = WINDOW_FRAMES, False

    def __init__(
        self, programs: Programs, vocabulary: Vocabulary, tokenizer: Tokenizer, options: Options
    ) -> None:
        self._programs, self._vocabulary, self._tokenizer = programs, vocabulary, tokenizer
        self._options = options
        self.language, self.temperatures = options.language, options.temperatures
        self.fill = _FILL_WITH_TIMESTAMPS if options.timestamps else WINDOW_FRAMES
        self.has_prompt = options.opening_context != options.context
        self.is_verbatim = options.task == "transcribe"
        self.no_speech_threshold = options.no_speech_threshold
        self.logprob_threshold = options.logprob_threshold
        self.bytes_per_chunk = programs.bytes_per_window(options.beam_size)
        self._text_of = functools.lru_cache(1 << 14)(tokenizer.decode)

    async def decode(self, request: Request, tasks: TaskGroup, pool: Executor) -> Hypothesis:
        options, window = self._options, self._window(request)
        beams = 1 if request.temperature else options.beam_size
        tracks = options.language is None and bool(self._vocabulary.languages)
        method = Method(options.timestamps, beams, request.temperature > 0, tracks)
        if method not in (stages := tasks.scheduler.stages):
            stages[method] = Stage(
                functools.partial(self._programs.launch, method, pool),
                head_start=functools.partial(self._programs.head_start, method, pool),
            )
        answer: Answer = await tasks.submit(stages[method], window)
        if not math.isfinite(answer.log_probability):
            raise lg.ArgumentError("the model overflowed; try the dtype float32")

        start, first, earliest_end, limit = window.limits
        tokens = [*answer.tokens[:limit], self._vocabulary.end]
        tokens = tokens[: tokens.index(self._vocabulary.end, first)]
        is_cut = len(tokens) == limit
        is_bounded = options.max_tokens is not None and limit < self._programs.capacity
        is_limited = earliest_end > first or (is_cut and (is_bounded or request.language_only))
        # Without timestamps, no token counts as one.
        stamp = self._vocabulary.first_timestamp if options.timestamps else 2**31
        found = phrases(tokens[first:], stamp, len(request.samples))
        alignment = None
        wants_times = options.timestamps or options.word_timestamps or request.needs_words
        has_text = any(map(self._is_text, tokens[first:]))
        if has_text and not request.language_only and (wants_times or not is_limited):
            item = Transcribed(answer, tokens, first, options.timestamps, len(request.samples))
            aligning = Stage(self._programs.align, _ALIGNED_AT_ONCE)
            alignment = await tasks.submit(stages.setdefault("aligning", aligning), item)
        languages = list(map(self._languages, answer.languages))
        # A last timestamp that opens a phrase says that the speech goes on.
        stops_early = len(found) > 1 and found[-1].tokens[1:] == [] and not is_cut
        return Hypothesis(
            phrases=self._with_text(found, alignment),
            language=self._vocabulary.language_of(tokens[start:first]),
            languages=languages[0],
            language_track=languages[1:],
            avg_logprob=answer.log_probability / min(len(tokens) - first + 1, limit - first),
            no_speech_prob=answer.no_speech,
            temperature=request.temperature,
            unheard_from=found[-2].end if stops_early else None,
            is_truncated=is_cut and not is_limited,
            is_limited=is_limited,
        )

    def _window(self, request: Request) -> Window:
        options, capacity = self._options, self._programs.capacity
        context = options.opening_context if request.is_opening else options.context
        context = [] if request.language_only else context
        opening = self._vocabulary.prompt(request.language, options.task, options.timestamps)
        first = len(context) + len(opening)
        sayable = _SPARE_TOKENS + len(request.samples) * _TOKENS_PER_SECOND // FRAME_RATE
        most = options.max_tokens or (capacity if options.min_tokens else sayable)
        most = 1 if request.language_only else most
        limit = min(first + most, capacity)
        limits = DecodeLimits(len(context), first, min(first + options.min_tokens, limit), limit)
        prompt = [*context, *opening]
        return Window(request.samples, request.prepare, prompt, limits, request.temperature)

    def _is_text(self, token: int) -> bool:
        return token < self._vocabulary.end

    def _languages(self, probabilities: Sequence[float]) -> Languages:
        pairs = zip(self._vocabulary.languages, probabilities, strict=True)
        return {language: value for language, value in pairs if value > _UNLIKELY}

    def _with_text(self, found: Sequence[Span], alignment: Alignment | None) -> list[Span]:
        """The tokens are decoded together, as the bytes of a character may lie in two phrases."""
        end = self._vocabulary.end
        groups = [tuple([token for token in phrase.tokens if token < end]) for phrase in found]
        if alignment:
            texts = iter(self._texts([(token,) for group in groups for token in group]))
            pieces = [list(itertools.islice(texts, len(group))) for group in groups]
        else:
            pieces = [[text] for text in self._texts(groups)]
        finished, offset = [], 0
        for phrase, own in zip(found, pieces, strict=True):
            if "".join(own).strip():
                words = self._words(phrase.tokens, own, alignment, offset) if alignment else ()
                finished.append(phrase._replace(text="".join(own), words=words))
            offset += len(phrase.tokens)
        return finished

    def _texts(self, groups: Sequence[tuple[int, ...]]) -> list[str]:
        """Each group's share of their text, which is mostly what it gives alone."""
        alone = list(map(self._text_of, groups))
        if len(groups) < 2 or "".join(alone) == self._tokenizer.decode([*itertools.chain(*groups)]):
            return alone
        return decode_groups(self._tokenizer, groups)

    def _words(
        self, tokens: list[int], texts: Sequence[str], alignment: Alignment, offset: int
    ) -> list[Span]:
        """`texts` has those of the text tokens. Any other token goes with the word beside it."""
        places = [n for n, token in enumerate(tokens) if self._is_text(token)]
        starts, probabilities = alignment.starts[offset:], alignment.probabilities[offset:]
        bounds = [0, *places[1:], len(tokens)]
        return [
            Span(
                text,
                tokens[bounds[first] : bounds[after]],
                starts[places[first]],
                starts[places[after - 1] + 1],
                statistics.fmean(probabilities[n] for n in places[first:after]),
            )
            for text, first, after in split_words(texts)
        ]
