"""What transcribing gives, and how a window's tokens are cut into segments."""

from collections.abc import Sequence
from dataclasses import dataclass

import legato as lg
from legato.models.whisper.formats import FORMATS

SAMPLE_RATE = 16000
WINDOW_SAMPLES = 30 * SAMPLE_RATE
#: A frame of the encoder, and a step of the timestamps.
SAMPLES_PER_FRAME = SAMPLE_RATE // 50


@dataclass(frozen=True, kw_only=True)
class Word:
    #: Seconds from the start of the audio.
    start: float
    end: float
    #: With the space before it and its punctuation.
    text: str


@dataclass(frozen=True, kw_only=True)
class Segment:
    #: Seconds from the start of the audio.
    start: float
    end: float
    text: str
    #: What the model generated, timestamps included, without the end token.
    tokens: list[int]
    #: These three are of the 30 s window that the segment came from.
    avg_logprob: float
    no_speech_prob: float
    temperature: float
    #: None unless `word_timestamps` asked for them.
    words: list[Word] | None


@dataclass(frozen=True, kw_only=True)
class Transcript:
    text: str
    #: The code that was given or detected, or None if there was no speech to detect it from.
    language: str | None
    segments: list[Segment]
    #: The length of the audio in seconds.
    duration: float

    def format(self, kind: str) -> str:
        """The content of a "txt", "json", "srt" or "vtt" file."""
        if kind not in FORMATS:
            raise lg.ArgumentError(f"unknown format {kind!r}; there are {', '.join(FORMATS)}")
        return FORMATS[kind](self)


@dataclass(frozen=True)
class Piece:
    """Some of a window's tokens, and the samples of the window that they cover."""

    tokens: list[int]
    start: int
    end: int


def cut_window(
    tokens: Sequence[int], first_timestamp: int, samples: int
) -> tuple[list[Piece], int]:
    """The finished segments in a window of `samples`, and how many samples they account for.

    Two timestamps in a row close one segment and open the next. If the last was left open, the
    speech goes on past the window, so it is dropped and the next window starts where it did.
    """

    def time(token: int, default: int) -> int:
        stamp = token - first_timestamp
        return min(stamp * SAMPLES_PER_FRAME, samples) if stamp >= 0 else default

    stamps = [token >= first_timestamp for token in tokens]
    cuts = [n for n in range(1, len(tokens)) if stamps[n - 1] and stamps[n]]
    groups = [
        list(tokens[a:b]) for a, b in zip([0, *cuts], [*cuts, len(tokens)], strict=True) if b > a
    ]
    pieces = [Piece(group, time(group[0], 0), time(group[-1], samples)) for group in groups]
    unfinished = cuts and stamps[-2:] != [False, True]
    if unfinished and pieces[-2].end > 0:
        return pieces[:-1], pieces[-2].end
    return pieces, samples
