"""Biasing a greedy search towards given phrases, through a trie on the device.

A node is a prefix of a phrase's text, and an edge is a token. So a phrase is followed however the
model cuts it into tokens. The bonus only chooses among tokens, and never outweighs a blank: it can
change a word's spelling, but cannot make a word of silence.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import legato as lg
from legato import Array

#: In all the phrases. The trie then takes some tens of MB at most.
MAX_CHARACTERS = 4096
# A greedy search cannot take a false start back. So what a token's logit gains grows with each
# letter of the phrase that has been heard, up to a limit. It is less, the more phrases there are.
_FIRST, _EACH_LETTER, _MOST, _EACH_DOUBLING = 3.0, 1.5, 8.0, 0.8
_ROOT = 0


class Trie(NamedTuple):
    #: [nodes, columns]: the node that a token leads to, and what its logit gains.
    targets: Array
    bonuses: Array
    #: Each token's column. Those that are in no phrase share the first.
    columns: Array
    #: The node at which a text starts.
    start: Array

    @classmethod
    def of(cls, phrases: Sequence[str], pieces: Sequence[str], device: str) -> Trie:
        """`pieces` has the text of each token, in which a space starts a word."""
        if sum(map(len, phrases)) > MAX_CHARACTERS:
            raise lg.ArgumentError(
                f"the hotwords are over the limit of {MAX_CHARACTERS} characters"
            )
        known, nodes, edges = (
            {*pieces} - {""},
            {"": _ROOT},
            dict[tuple[int, str], tuple[int, float]](),
        )
        longest, first = max(map(len, known)), _FIRST - _EACH_DOUBLING * math.log2(len(phrases))
        for text in (_spelling(phrase, known, longest) for phrase in phrases):
            for start, end in _token_spans(text, known, longest):
                source, target = (nodes.setdefault(text[:n], len(nodes)) for n in (start, end))
                heard = len(text[:start].strip())
                bonus = min(max(first + _EACH_LETTER * heard, 0), _MOST) * (end > 1)
                edges[source, text[start:end]] = target, bonus
        used = {piece: n for n, piece in enumerate(dict.fromkeys(x for _, x in edges), 1)}
        targets, bonuses = (
            np.zeros((len(nodes), len(used) + 1), x) for x in (np.int16, np.float16)
        )
        # A phrase may start anywhere, so every node has the root's edges unless it has its own.
        for (source, piece), edge in sorted(edges.items()):
            at = slice(None) if source == _ROOT else source, used[piece]
            targets[at], bonuses[at] = edge
        # Where a space is a token, it leads inside a phrase past the node from which others start.
        for text, node in nodes.items() if " " in nodes else ():
            if text.endswith(" "):
                is_free = targets[node] == _ROOT
                for table in (targets, bonuses):
                    table[node, is_free] = table[nodes[" "], is_free]
        columns = np.array([used.get(piece, 0) for piece in pieces], np.int32)
        tables = targets, bonuses, columns, np.int32(nodes.get(" ", _ROOT))
        return cls(*(lg.asarray(x, device=device) for x in tables))

    @classmethod
    def specs(cls, vocab_size: int) -> tuple[lg.Spec, ...]:
        """The fields of one with a single node, to trace with."""
        tables = lg.Spec([1, 1], lg.int16), lg.Spec([1, 1], lg.float16)
        return *tables, lg.Spec([vocab_size], lg.int32), lg.Spec([], lg.int32)

    def choose(self, nodes: Array, logits: Array, blank: int) -> tuple[Array, Array]:
        """For `logits` [rows, tokens]: the best token that is no blank, and the node after it."""
        biased = logits + self.bonuses[nodes[:, None], self.columns].astype(logits.dtype)
        biased = lg.where(lg.arange(logits.shape[1]) == blank, -lg.inf, biased)
        tokens = biased.argmax(-1).astype(lg.int32)
        return tokens, self.targets[nodes, self.columns[tokens]].astype(nodes.dtype)


def _spelling(phrase: str, known: set[str], longest: int) -> str:
    """After a space, and in the case that the model writes in."""
    for text in (f" {x}" for x in (phrase, phrase.lower(), phrase.upper())):
        if any(end == len(text) for _, end in _token_spans(text, known, longest)):
            return text
    raise lg.ArgumentError(f"the model has no tokens to write the hotword {phrase!r:.80} with")


def _token_spans(text: str, known: set[str], longest: int) -> Iterator[tuple[int, int]]:
    """The start and end of each token that can follow others from the start of `text`."""
    reached = {0}
    for start in range(len(text)):
        for end in (
            range(start + 1, min(start + longest, len(text)) + 1) if start in reached else ()
        ):
            if text[start:end] in known:
                reached.add(end)
                yield start, end
