"""The 30 s that Whisper hears at once, and how its tokens for them fall into phrases."""

import itertools
from collections.abc import Sequence

from legato.speech.decoder import Span
from legato.speech.frames import FRAME_SAMPLES, frames_in

#: A frame of the encoder, and a step of the timestamps, is one of `speech.frames`.
WINDOW_FRAMES = frames_in(30)
WINDOW_SAMPLES = WINDOW_FRAMES * FRAME_SAMPLES


def phrases(tokens: Sequence[int], first_timestamp: int, frames: int) -> list[Span]:
    """As yet without text. Two timestamps in a row close one phrase and open the next."""

    def time(token: int, default: int) -> int:
        return min(token - first_timestamp, frames) if token >= first_timestamp else default

    stamps = [n for n, token in enumerate(tokens) if token >= first_timestamp]
    cuts = [n for before, n in itertools.pairwise(stamps) if n == before + 1]
    groups = (list(tokens[a:b]) for a, b in zip([0, *cuts], [*cuts, len(tokens)], strict=True))
    return [Span("", x, time(x[0], 0), time(x[-1], frames)) for x in groups if x]
