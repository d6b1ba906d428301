"""What a model family gives this package: for a chunk of audio, timed tokens."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias, cast

from legato.speech.frames import Spliced
from legato.speech.scheduler import TaskGroup

#: The probability of each language, by its code. Unlikely ones may be left out.
Languages: TypeAlias = Mapping[str, float]


class Span(NamedTuple):
    """A word or a phrase. Its times are frames of the chunk."""

    text: str
    tokens: list[int]
    start: int
    end: int
    probability: float = 1.0
    #: Those of a phrase, with all its text and tokens, if they were aligned.
    words: Sequence[Span] = ()

    @classmethod
    def of(cls, words: Sequence[Span]) -> Span:
        text, tokens = "".join(x.text for x in words), [n for x in words for n in x.tokens]
        return cls(text, tokens, words[0].start, words[-1].end, words=words)


@dataclass(frozen=True, kw_only=True)
class Hypothesis:
    phrases: Sequence[Span]
    language: str | None
    avg_logprob: float
    #: The rest is an `Autoregressive` model's.
    #: What the model takes the chunk for, whatever it was told. Empty if it knows one language.
    languages: Languages = field(default_factory=dict)
    #: The same for equal stretches of its window, if it can tell and was to detect the language.
    language_track: Sequence[Languages] = ()
    no_speech_prob: float = 0.0
    temperature: float = 0.0
    #: The frame at which the model said that it stops, though the speech goes on.
    unheard_from: int | None = None
    #: Whether the model had no room for more tokens.
    is_truncated: bool = False
    #: Whether a limit of the caller's decided its length, which no retry should then undo.
    is_limited: bool = False

    @property
    def text(self) -> str:
        return "".join(phrase.text for phrase in self.phrases)

    @property
    def words(self) -> list[Span]:
        return [word for phrase in self.phrases for word in phrase.words]


@dataclass(frozen=True)
class Request:
    samples: Spliced
    #: What is first to be done to them. It may be slow, and is best left to a thread.
    prepare: Callable[[Spliced], Spliced] | None
    #: None has it detected.
    language: str | None = None
    temperature: float = 0.0
    #: Whether this is where the speech starts, and so what the caller's prompt leads to.
    is_opening: bool = False
    #: Whether words must be aligned even if the result `is_limited` and no times are wanted.
    needs_words: bool = False
    #: Whether only `Hypothesis.languages` is wanted.
    language_only: bool = False
    #: The zeros that fill up its last frame, where the recording ends.
    padding: int = 0
    #: For a live stream: the frames that its windows will grow to, so that all share batches, and
    #: the frame before which words are not needed.
    usual_length: int = 0
    wanted_from: int = 0


class Decoder(Protocol):
    """A model with the options of one call."""

    #: The most frames in a chunk, and in one that is cut from longer speech.
    window: int
    fill: int
    #: About the most device memory that each chunk of a batch takes.
    bytes_per_chunk: int
    #: Whether its stages are `bucketing.Bucket`s.
    has_buckets: bool
    #: The one that was given, or None to detect it.
    language: str | None

    async def decode(self, request: Request, tasks: TaskGroup, pool: Executor) -> Hypothesis:
        """It submits its work to `tasks`, and may copy arrays on the threads of `pool`."""


class Autoregressive(Decoder, Protocol):
    """One whose text is not tied to frames. It can loop, skip or make words up."""

    #: The first is the usual one. The others are tried in turn on a loop.
    temperatures: Sequence[float]
    has_prompt: bool
    #: Whether the text is in the spoken language, so that its words follow the audio.
    is_verbatim: bool
    #: There is no speech if its probability is over the first, and the text's mean
    #: log-probability is under the second.
    no_speech_threshold: float
    logprob_threshold: float


def autoregressive(decoder: Decoder) -> Autoregressive | None:
    """The same, if it is of that kind. To check a whole protocol would be slow."""
    return cast(Autoregressive, decoder) if hasattr(decoder, "temperatures") else None
