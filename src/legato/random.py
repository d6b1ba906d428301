"""Random numbers with JAX's shape: each draw is a pure function of a key."""

from legato.ops.core.replay import replay_ops as _replay_ops
from legato.ops.random import (
    bernoulli,
    categorical,
    fold_in,
    key,
    normal,
    permutation,
    randint,
    split,
    uniform,
)

__all__ = [
    "bernoulli",
    "categorical",
    "fold_in",
    "key",
    "normal",
    "permutation",
    "randint",
    "split",
    "uniform",
]

_replay_ops(globals())
