"""Greedy CTC decoding: each frame's likeliest label, without repeats and blanks."""

from __future__ import annotations

from typing import Any

import legato as lg
from legato import Array
from legato.generation.emissions import Emissions, log_probability
from legato.generation.hotwords import Trie


def decode(logits: Array, lengths: Array, blank: int, trie: Trie | None) -> Emissions:
    """For `logits` [rows, frames, tokens], of which each row has `lengths` frames."""
    logits = logits.astype(lg.float32)
    rows, frames, _ = logits.shape
    time = lg.arange(frames, dtype=lg.int32)
    labels = logits.argmax(-1).astype(lg.int32)
    labels = labels if trie is None else _biased(logits, labels, blank, trie)
    scores = log_probability(logits, lg.take_along_axis(logits, labels[..., None], axis=2)[..., 0])
    labels = lg.where(time < lengths[:, None], labels, blank)

    neighbours = lg.pad(labels, [(0, 0), (1, 1)], constant_values=blank)
    opens, closes = (
        (labels != blank) & (labels != x) for x in (neighbours[:, :-2], neighbours[:, 2:])
    )
    numbers = lg.cumulative_sum(opens, axis=1, dtype=lg.int32) - 1

    def gathered(values: Array, is_kept: Array) -> Array:
        at = lg.arange(rows)[:, None], lg.where(is_kept, numbers, lg.asarray(frames, lg.int32))
        return lg.zeros((rows, frames), values.dtype).at[at].set(values, "drop", unique=True)

    found = (
        gathered(*x) for x in ((labels, opens), (time, opens), (time + 1, closes), (scores, opens))
    )
    return Emissions(opens.sum(1, dtype=lg.int32), *found)


def _biased(logits: Array, best: Array, blank: int, trie: Trie) -> Array:
    """Each frame's label. Where the model repeats one, so does the search."""

    def step(state: Any, frame: Any) -> tuple[Any, Array]:
        (nodes, last_best, last), (own_logits, own_best) = state, frame
        tokens, targets = trie.choose(nodes, own_logits, blank)
        is_repeat = (own_best == last_best) | (own_best == last)
        label = lg.where(own_best == blank, blank, lg.where(is_repeat, last, tokens))
        return (
            lg.where((label == blank) | (label == last), nodes, targets),
            own_best,
            label,
        ), label

    nothing = lg.full(best.shape[0], blank, dtype=lg.int32)
    start = lg.broadcast_to(trie.start, nothing.shape), nothing, nothing
    labels: Array = lg.scan(step, start, (logits.transpose(1, 0, 2), best.T))[1]
    return labels.T
