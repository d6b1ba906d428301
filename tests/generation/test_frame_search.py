"""Greedy CTC and transducer decoding, and their hotwords, on made-up logits."""

from dataclasses import dataclass

import numpy as np
import pytest

import legato as lg
from legato.generation import ctc, transducer
from legato.generation.hotwords import Trie

LETTERS = ["", " ", *"abcdkty"]
PIECES = ["", " c", " k", "a", "at", "t", "y", " d", " ca"]


def rows_of(found):
    counts, *fields = (x.tolist() for x in found)
    return [
        list(zip(*(x[n][:count] for x in fields[:3]), strict=True))
        for n, count in enumerate(counts)
    ]


def heard(pieces, frames, hotwords, device):
    """Each frame names its likeliest piece, and may name a runner-up with how far it is behind."""
    logits = np.full((1, len(frames), len(pieces)), -30, np.float32)
    for row, frame in zip(logits[0], frames, strict=True):
        best, second, gap = frame if isinstance(frame, tuple) else (frame, frame, 0)
        row[pieces.index(second)], row[pieces.index(best)] = -gap, 0
    trie = Trie.of(hotwords, pieces, device)
    found = lg.jit(lambda x, n, trie: ctc.decode(x, n, 0, trie))(
        logits, np.int32([len(frames)]), trie
    )
    return "".join(pieces[token] for token, _, _ in rows_of(found)[0])


def test_ctc_joins_repeats_unless_a_blank_parts_them(device):
    labels = np.array([[0, 1, 1, 0, 1, 2, 2, 2], [3, 3, 0, 2, 2, 1, 1, 1], [1] * 8])
    logits = np.eye(4, dtype=np.float32)[labels] * np.log(np.float32(7))
    found = lg.jit(lambda x, n: ctc.decode(x, n, 0, None))(logits, np.int32([8, 4, 0]))
    assert rows_of(found) == [[(1, 1, 3), (1, 4, 5), (2, 5, 8)], [(3, 0, 2), (2, 3, 4)], []]
    assert np.exp(found.log_probabilities[0, 0].item()) == pytest.approx(0.7)


@pytest.mark.parametrize(
    ("pieces", "frames", "hotwords", "text"),
    [
        (PIECES, [" c", "a", ("y", "t", 2)], ["cat"], " cat"),
        (PIECES, [" ca", ("y", "t", 2)], ["CAT"], " cat"),
        (PIECES, [(" k", " c", 0.5), "at"], ["cat"], " cat"),
        (PIECES, [" d", "a", ("y", "t", 2)], ["cat"], " day"),
        (PIECES, [" c", "a", ("y", "t", 20)], ["cat"], " cay"),
        (PIECES, [" c", "a", ("", "t", 0.1)], ["cat"], " ca"),
        (PIECES, [" c", " c", "", " c", "a", "a", ("y", "t", 2), "y"], ["cat"], " c cat"),
        (LETTERS, ["c", "a", ("y", "t", 2), " ", "c", "a", ("y", "t", 2)], ["cat"], "cat cat"),
        (LETTERS, ["b", "c", "a", ("y", "t", 2)], ["cat"], "bcay"),
        (LETTERS, ["a", " ", "c", "a", ("y", "t", 2)], ["a day", "cat"], "a cat"),
    ],
)
def test_a_hotword_settles_a_close_choice_and_never_outweighs_a_blank(
    pieces, frames, hotwords, text, device
):
    assert heard(pieces, frames, hotwords, device) == text


@dataclass
class Table:
    """A transducer whose logits are looked up by the frame and by a hash of the tokens so far."""

    durations: tuple
    blank, max_symbols, states = 5, 3, 7

    def __post_init__(self):
        self.logits = np.random.default_rng(0).standard_normal((50, self.states, 10), np.float32)
        self.logits[..., self.blank] += np.random.default_rng(1).normal(1, 2, (50, 1))

    def predict(self, tokens, state):
        state = (tokens[:, None] + (0 if state is None else 3 * state)) % self.states
        return state, state

    def join(self, encoded, predicted):
        logits = lg.asarray(self.logits)[encoded[..., 0], predicted[..., 0]]
        return logits[..., :6], logits[..., 6 : 6 + len(self.durations)]

    def frame_by_frame(self, frames):
        time, state, symbols = 0, self.blank % self.states, 0
        while time < len(frames):
            logits = self.logits[frames[time], state]
            token = logits[:6].argmax()
            step = self.durations[logits[6:].argmax()] if self.durations else 0
            if token != self.blank:
                yield token, time, min(time + max(step, 1), len(frames))
                state, symbols = (token + 3 * state) % self.states, symbols + 1
            step = max(step, token == self.blank, symbols == self.max_symbols)
            time, symbols = time + step, 0 if step else symbols


@pytest.mark.parametrize("durations", [(), (0, 1, 2, 7)])
@pytest.mark.parametrize("lengths", [[60], [60, 0, 1, 33, 59, 4]])
def test_label_looping_finds_what_a_search_by_frames_does(durations, lengths, device):
    model, frames = Table(durations), np.random.default_rng(2).integers(50, size=(len(lengths), 60))
    found = lg.jit(lambda x, n: transducer.decode(model, x, n, None))(
        frames[..., None], np.int32(lengths)
    )
    expected = [list(model.frame_by_frame(row[:n])) for row, n in zip(frames, lengths, strict=True)]
    assert rows_of(found) == expected and len(expected[0]) > 10
