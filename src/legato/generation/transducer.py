"""Greedy decoding of a transducer (RNN-T or TDT) by label looping, as one loop on the device.

Each row has a frame of its own, and each trip finds its next label. The prediction network does not
change while the model gives blanks, so the joint network scores a window of frames at once, and the
trip passes over the blanks among them. So a batch takes about as many trips as its longest text has
tokens, and there is no inner loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import legato as lg
from legato import Array
from legato.generation.emissions import Emissions, log_probability
from legato.generation.hotwords import Trie

# The frames in a window. More save trips in pauses, and cost the joint network as many rows.
_WINDOW = 4


class Transducer(Protocol):
    @property
    def blank(self) -> int: ...

    @property
    def durations(self) -> Sequence[int]:
        """The numbers of frames that a TDT model chooses from. An RNN-T has none."""

    @property
    def max_symbols(self) -> int:
        """The most tokens at one frame."""

    def predict(self, tokens: Array, state: Any) -> tuple[Array, Any]:
        """The prediction network's output and state, which have rows first. None starts a text."""

    def join(self, encoded: Array, predicted: Array) -> tuple[Array, Array]:
        """The logits of the tokens and of the durations."""


class _State(NamedTuple):
    frames: Array
    #: How many tokens were emitted at that frame.
    symbols: Array
    predicted: Array
    predictor: Any
    #: Each row's place in the trie of hotwords.
    nodes: Array | None
    found: Emissions


def decode(model: Transducer, encoded: Array, lengths: Array, trie: Trie | None) -> Emissions:
    """For `encoded` [rows, frames, channels], of which each row has `lengths` frames."""
    count, frames, _ = encoded.shape
    rows, capacity = lg.arange(count, dtype=lg.int32), frames * model.max_symbols

    def trip(state: _State) -> _State:
        window = state.frames[:, None] + lg.arange(_WINDOW, dtype=lg.int32)
        window = lg.minimum(window, lg.asarray(frames - 1, lg.int32))
        logits, timing = model.join(encoded[rows[:, None], window], state.predicted[:, None])
        logits = logits.astype(lg.float32)
        best = logits.argmax(-1).astype(lg.int32)
        steps = lg.zeros_like(best)
        for number, duration in enumerate(model.durations):
            steps = lg.where(timing.argmax(-1) == number, duration, steps)

        skipped = lg.zeros_like(rows)
        for n in range(_WINDOW):
            passes = (skipped == n) & (best[:, n] == model.blank)
            skipped = lg.where(passes, n + lg.maximum(steps[:, n], 1), skipped)
        start, at = state.frames + skipped, (rows, lg.minimum(skipped, _WINDOW - 1))
        emits, step = (skipped < _WINDOW) & (start < lengths), steps[at]
        tokens, scores, nodes = best[at], log_probability(logits, logits.max(-1))[at], state.nodes
        if trie is not None and nodes is not None:
            tokens, targets = trie.choose(nodes, logits[at], model.blank)
            scores = log_probability(logits[at], logits[(*at, tokens)])
            nodes = lg.where(emits, targets, nodes)

        place = rows, lg.where(emits, state.found.counts, lg.asarray(capacity, lg.int32))
        new = tokens, start, lg.minimum(start + lg.maximum(step, 1), lengths), scores
        found = (
            x.at[place].set(y, "drop", unique=True)
            for x, y in zip(state.found[1:], new, strict=True)
        )
        symbols = lg.where(skipped == 0, state.symbols, 0) + 1
        step = lg.where(symbols < model.max_symbols, step, lg.maximum(step, 1))
        predicted, predictor = lg.tree.map(
            lambda new, old: lg.where(emits[:, None], new, old),
            model.predict(tokens, state.predictor),
            (state.predicted, state.predictor),
        )
        return _State(
            lg.minimum(lg.where(emits, start + step, start), lengths),
            lg.where(emits & (step == 0), symbols, 0),
            predicted,
            predictor,
            nodes,
            Emissions(state.found.counts + emits, *found),
        )

    zeros = lg.zeros_like(rows)
    tables = (lg.zeros((count, capacity), x) for x in (lg.int32, lg.int32, lg.int32, lg.float32))
    first = _State(
        zeros,
        zeros,
        *model.predict(zeros + model.blank, None),
        None if trie is None else zeros + trie.start,
        Emissions(zeros, *tables),
    )
    return lg.while_loop(lambda state: (state.frames < lengths).any(), trip, first).found
