"""When each word was said, from where the decoder looks in the audio as it writes the word."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import legato as lg
from legato import Array
from legato.models.whisper.model import WhisperModel


@dataclass(frozen=True)
class Alignment:
    #: The frame at which each generated token starts, and that at which the last one ends.
    starts: list[int]
    #: Of each generated token, among the tokens of text.
    probabilities: list[float]


def affinities(
    model: WhisperModel,
    heads: Sequence[tuple[int, int]],
    median_width: int,
    text_tokens: int,
    encoded: Array,
    tokens: Array,
    bounds: Array,
) -> tuple[Array, Array]:
    """For each token's successor: how much it belongs to each frame, and its probability.

    `bounds` has the row of `encoded`, the range of the tokens that count, and the frames that do.
    """
    row, first, end, frames = bounds
    encoder_kv = model.decoder.project_kv(encoded[row][None])
    weights, hidden = model.decoder.cross_attention_probabilities(tokens[None], encoder_kv, heads)
    places = lg.arange(tokens.shape[0])
    counted = ((places >= first) & (places < end))[:, None]
    following = lg.minimum(tokens[lg.minimum(places + 1, end - 1)], text_tokens - 1)
    likely = lg.nn.softmax(model.logits(hidden[0])[:, :text_tokens])[places, following]

    def mean(x: Array) -> Array:
        return lg.where(counted, x, 0).sum(1, keepdims=True) / counted.sum()

    centred = weights - mean(weights)
    scores = centred * lg.rsqrt(lg.maximum(mean(centred * centred), 1e-30))
    places, half = lg.arange(weights.shape[-1]), median_width // 2
    mirrored = (frames - 1 - abs(frames - 1 - abs(places + n)) for n in range(-half, half + 1))
    return _median([scores[..., lg.maximum(at, 0)] for at in mirrored]).mean(0), likely


def _median(values: list[Array]) -> Array:
    """Elementwise, by an odd-even sorting network."""
    for turn in range(len(values)):
        for n in range(turn % 2, len(values) - 1, 2):
            values[n : n + 2] = lg.minimum(*values[n : n + 2]), lg.maximum(*values[n : n + 2])
    return values[len(values) // 2]


def entry_frames(gains: np.ndarray[Any, Any]) -> list[int]:
    """The frame at which the best monotonic path through [rows, frames] comes to each row."""
    # A path enters a row from above or diagonally, and then runs along it.
    along = np.cumsum(gains, axis=1)
    entering = gains - along
    best = np.full((len(gains) + 1, gains.shape[1] + 1), -np.inf, gains.dtype)
    best[0, 0] = 0
    for n, row in enumerate(entering):
        row += np.maximum(best[n, 1:], best[n, :-1])
        best[n + 1, 1:] = np.maximum.accumulate(row) + along[n]
    found, frame = [], gains.shape[1] - 1
    for n in reversed(range(len(gains))):
        frame -= int(entering[n, frame::-1].argmax())
        found.append(frame)
        frame -= int(best[n, frame] > best[n, frame + 1])
    return found[::-1]
