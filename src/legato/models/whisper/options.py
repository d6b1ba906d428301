"""The options of a transcription, once they have been checked."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import legato as lg

_FALLBACK = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)


@dataclass(frozen=True, kw_only=True)
class Options:
    language: str | None
    task: str
    #: The text before each chunk, and before the first with speech, as tokens with their marker.
    context: Sequence[int]
    opening_context: Sequence[int]
    timestamps: bool
    word_timestamps: bool
    beam_size: int
    #: Each is tried only if the one before gave a loop.
    temperatures: Sequence[float]
    min_tokens: int
    max_tokens: int | None
    #: A window has no speech if its probability of that is over the first, and the mean
    #: log-probability of its text is under the second.
    no_speech_threshold: float
    logprob_threshold: float


def as_temperatures(temperature: Any) -> Sequence[float]:
    if temperature is None:
        return _FALLBACK
    listed = temperature if isinstance(temperature, list | tuple) else [temperature]
    if not (
        listed and all(isinstance(t, numbers.Real) and 0 <= float(t) < math.inf for t in listed)
    ):
        raise lg.ArgumentError(
            f"temperature must be a number of at least 0, or a list of them, not {temperature!r}"
        )
    # Below this a draw is the likeliest token anyway, and dividing by it could overflow.
    return [float(t) if t >= 1e-6 else 0.0 for t in listed]
