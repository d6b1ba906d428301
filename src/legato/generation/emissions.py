"""What the search of a CTC or transducer model gives."""

from __future__ import annotations

from typing import NamedTuple

import legato as lg
from legato import Array


class Emissions(NamedTuple):
    """Each row's tokens in order. All but `counts` are [rows, capacity], and any values follow."""

    counts: Array
    tokens: Array
    #: In the encoder's frames.
    starts: Array
    ends: Array
    log_probabilities: Array


def log_probability(logits: Array, chosen: Array) -> Array:
    """Of the token whose logit is `chosen`."""
    peak = logits.max(-1)
    return chosen - peak - lg.log(lg.exp(logits - peak[..., None]).sum(-1))
