"""What transcribing gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import legato as lg
from legato.speech.formats import FORMATS
from legato.speech.subtitles import Layout

_ALIGNED = "_aligned"


@dataclass(frozen=True, kw_only=True)
class Word:
    #: Seconds from the start of the audio.
    start: float
    end: float
    #: With the space before it and its punctuation. A token or a character where a script has no
    #: spaces.
    text: str
    #: The mean of the model's probabilities for its tokens.
    probability: float = 1.0


@dataclass(frozen=True, kw_only=True)
class Segment:
    #: Seconds from the start of the audio.
    start: float
    end: float
    text: str
    #: What the model generated, without the end token. Timestamps count from the chunk's start.
    tokens: list[int]
    #: These three are of the chunk that the segment came from.
    avg_logprob: float
    no_speech_prob: float
    temperature: float
    #: None unless `word_timestamps` asked for them.
    words: list[Word] | None
    #: Counted from 0. None if the channels were heard as one.
    channel: int | None = None
    language: str | None = None

    def _keep_aligned(self, words: Callable[[], Sequence[Word]]) -> None:
        """Words that were not asked for still time the subtitles. A changed copy forgets them."""
        object.__setattr__(self, _ALIGNED, words)

    def _timed_words(self) -> Sequence[Word]:
        return self.words or getattr(self, _ALIGNED, tuple)()


@dataclass(frozen=True, kw_only=True)
class Transcript:
    text: str
    #: The code that was given, or else the one spoken longest. None if there was no speech.
    language: str | None
    #: In order of their starts.
    segments: list[Segment]
    #: The length of the audio in seconds.
    duration: float

    def format(
        self, kind: str, *, max_line_width: int = 42, max_lines: int = 2, max_seconds: float = 7
    ) -> str:
        """The content of a "txt", "json", "srt" or "vtt" file. The limits are a subtitle's.

        A Chinese, Japanese or Korean character counts as two. Cues are timed by their words; in a
        segment whose text or times were changed, the characters share its time evenly. If several
        channels have speech, each cue, and each turn in "txt", starts with a label such as [ch 1].

        SRT has no escapes, so an invisible word joiner (U+2060) breaks up text that would be
        markup. An opening brace with a closing one after it also gets a backslash, which libass
        needs and other players may show. VTT has its own escapes, and the joiner after an opening
        brace or a backslash.
        """
        if kind not in FORMATS:
            raise lg.ArgumentError(f"unknown format {kind!r}; there are {', '.join(FORMATS)}")
        return FORMATS[kind](self, Layout(max_line_width, max_lines, max_seconds))
