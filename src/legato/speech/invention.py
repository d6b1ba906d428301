"""Telling text that the model made up from text that was said.

The detector passes laughter, some music and many short noises. For those a model writes a stock
phrase or one syllable over and over, and is unsure of the language.
"""

from __future__ import annotations

import re
from dataclasses import replace

from legato.speech.chunks import Chunk
from legato.speech.decoder import Autoregressive, Hypothesis, Span
from legato.speech.frames import FRAME_RATE
from legato.speech.repetition import compresses, is_loop, longest_repeat
from legato.speech.scripts import letters, spoken_length

# In `spoken_length` for each second of speech: less than anyone says, the usual, and more.
_TOO_SLOW, _USUAL_RATE, _TOO_FAST = 4.5, 13, 45
_STOCK_PHRASE = 25
# A single word can be drawn out for this many seconds.
_SPARSE_FROM = 1.5
# These were set on 120 noises and pieces of music and 40 single words, with tiny, base and small.
# The probability of the likeliest language: over that of few noises, and of none.
_FAIRLY_SURE, _SURE = 0.8, 0.9
# What stands for it if the model knows one language.
_UNKNOWN = 0.75
# The detector's mean probability: under that of every word, and over that of most noises.
_FAINT_VOICE, _CLEAR_VOICE = 0.65, 0.83
_LIKELY_WORD = 0.28
# The model's probability of no speech: under that of a crowd's babble, and over that of any word.
_BABBLE, _NO_SPEECH = 0.5, 0.8
# Single words were measured up to 2.85, and most noises over 3.
_MAX_DOUBT = 2.9
_LAUGHTER = re.compile(
    r"[aeo]*(?:h+[aeio]+){2,}h*|(?:j[aei]){2,}|lol|[а]*(?:х[аеио]){2,}|[哈呵嘿하호흐はハ]{2,}"  # noqa: RUF001
)
_ONE_SOUND = re.compile(r".{0,4}?(.{1,3}?)\1{3,}.{0,3}")


def is_invented(
    chunk: Chunk, found: Hypothesis, decoder: Autoregressive, is_detected: bool
) -> bool:
    """Whether the chunk holds no speech after all."""
    text, is_quiet = found.text, found.no_speech_prob > decoder.no_speech_threshold
    if found.is_limited and not is_quiet:
        return not text
    if not (plain := letters(text)):
        return True
    length = spoken_length(text)
    is_stock = length <= _STOCK_PHRASE or is_loop(text, found.is_truncated or found.is_limited)
    is_unlikely = found.avg_logprob < decoder.logprob_threshold
    if found.is_limited or not is_detected:
        return is_quiet and (is_unlikely or is_stock)

    sure = max(found.languages.values(), default=_UNKNOWN)
    seconds = chunk.voiced.sum() / FRAME_RATE
    voice = float(chunk.probability[chunk.speech].mean()) if seconds else 0
    # Once a stock phrase has begun, the rest of it is likely. Its first word is not.
    is_credible = voice >= _CLEAR_VOICE and found.words[0].probability >= _LIKELY_WORD
    if _LAUGHTER.fullmatch(plain):
        return True
    if sure >= _SURE:
        return False
    if _ONE_SOUND.fullmatch(plain) and not (is_credible and len(found.words) > 1 and seconds < 3):
        return True
    if seconds >= _SPARSE_FROM and length < _TOO_SLOW * seconds and not knows_language(found):
        # With pauses it may be a drill, of which the model wrote one round.
        return not (is_credible and len(chunk.stretches) > 1)
    if is_credible and found.no_speech_prob < _NO_SPEECH:
        return False
    if is_quiet and (is_unlikely or (is_stock and not knows_language(found))):
        return True
    doubt = 2 * found.no_speech_prob - found.avg_logprob + (1 - sure) + 3 * (1 - voice)
    is_faint = is_stock and voice < _FAINT_VOICE
    # A long text in a language that the model hardly knows is doubtful too, but passes for speech.
    is_suspect = is_stock or voice < _CLEAR_VOICE or found.no_speech_prob > _BABBLE
    return is_faint or (is_suspect and doubt > _MAX_DOUBT)


def drill_words(chunk: Chunk, found: Hypothesis) -> frozenset[str]:
    """Those that it repeats, if the chunk has pauses enough for each round to be a stretch."""
    repeat = longest_repeat(found.words)
    if not repeat or repeat.count > 2 * len(chunk.stretches) or len(chunk.stretches) < 2:
        return frozenset()
    return frozenset(letters(word.text) for word in found.words[repeat.start : repeat.end])


def is_convincing(found: Hypothesis, decoder: Autoregressive) -> bool:
    """The higher bar for a part of what was taken for no speech, as of many some pass by chance."""
    return knows_language(found) or found.avg_logprob >= decoder.logprob_threshold


def knows_language(found: Hypothesis) -> bool:
    return max(found.languages.values(), default=_UNKNOWN) >= _FAIRLY_SURE


def is_too_fast(text: str, frames: int) -> bool:
    return spoken_length(text) > _TOO_FAST * (frames / FRAME_RATE + 0.1)


def without_unspeakable(chunk: Chunk, found: Hypothesis, is_detected: bool) -> Hypothesis:
    """Without the phrases that have no time to be said in, by their timestamps and their words."""

    def frames(start: int, end: int) -> int:
        return int(chunk.speech[start:end].sum()) if is_detected else end - start

    def is_possible(phrase: Span) -> bool:
        if not phrase.words:
            return True
        aligned = frames(phrase.words[0].start, phrase.words[-1].end)
        return not is_too_fast(phrase.text, max(aligned, frames(phrase.start, phrase.end)))

    return replace(found, phrases=list(filter(is_possible, found.phrases)))


def without_loop(chunk: Chunk, found: Hypothesis) -> Hypothesis:
    """With only as many rounds of a loop as its speech has time for.

    A word or two over and over, in no clear language, is how a model writes a cry.
    """
    words = found.words
    is_unclear = bool(found.languages) and not knows_language(found)
    if is_unclear and len({letters(word.text) for word in words}) <= 2:
        return replace(found, phrases=[])
    dropped = {n for n, word in enumerate(words) if compresses(word.text)}
    if repeat := longest_repeat(words):
        seconds = (
            chunk.speech[words[repeat.start].start : words[repeat.end - 1].end].sum() / FRAME_RATE
        )
        rounds = max(round(seconds * _USUAL_RATE / max(repeat.length, 1)), 1)
        dropped |= set(range(repeat.start + rounds * repeat.period, repeat.end))
    phrases, first = [], 0
    for phrase in found.phrases:
        kept = [word for n, word in enumerate(phrase.words, first) if n not in dropped]
        first += len(phrase.words)
        if kept:
            phrases.append(Span.of(kept))
    return replace(found, phrases=phrases)
