"""The 30 s that Whisper hears at once, and how its tokens for them fall into phrases."""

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

    stamps = [token >= first_timestamp for token in tokens]
    cuts = [n for n in range(1, len(tokens)) if stamps[n - 1] and stamps[n]]
    groups = (list(tokens[a:b]) for a, b in zip([0, *cuts], [*cuts, len(tokens)], strict=True))
    return [Span("", x, time(x[0], 0), time(x[-1], frames)) for x in groups if x]
