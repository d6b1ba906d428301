"""Cumulative sums and products."""

import math

import torch

import legato as lg
from benchmarks.sweep import sizes
from benchmarks.sweep.problem import FP32, Problem, by, eager_and_compiled, integers, normal


def _scan(name, dtype, operand, axis, backward=False):
    return Problem(
        f"cumulative {name} of {by(*operand.shape)} along {axis}",
        dtype,
        [operand],
        lambda x: getattr(lg, f"cumulative_{name}")(x, axis=axis),
        eager_and_compiled(lambda x: getattr(torch, f"cum{name}")(x, axis)),
        backward,
    )


def cumulative_prod(dtype, shape, axis):
    """Factors are near 1, so that the product stays in range."""
    return _scan("prod", dtype, normal(*shape, mean=1, scale=0.5 / math.sqrt(shape[axis])), axis)


def draw_probabilities(pick):
    """As for top-p sampling."""
    width = pick.choice(sizes.VOCABULARIES)
    operand = normal(pick.batch(256), width, mean=1 / width, scale=0.3 / width)
    return _scan("sum", pick.dtype(0.6), operand, 1)


def draw_time(pick):
    """The decay of gates, a running mean, or the phases of an oscillator's harmonics."""
    shape = pick.choice(
        [
            (pick.batch(16), pick.size(64, 8192), pick.choice([16, 32, 80, 512])),
            (pick.batch(16), pick.size(8000, 240000), pick.choice([1, 9])),
        ]
    )
    return _scan("sum", pick.dtype(0.6), normal(*shape), 1, pick.backward())


def draw_counts(pick):
    """Positions from a mask, or offsets from durations."""
    return _scan("sum", torch.int64, integers(pick.batch(), pick.size(32, 32768), below=8), 1)


def draw_product(pick):
    """Monotonic attention, or one long decay."""
    if pick.chance(0.3):
        return cumulative_prod(FP32, (pick.size(1000, 1 << 20),), 0)
    return cumulative_prod(pick.dtype(0.6), (pick.size(8, 4096), pick.frames()), 1)


def draw_weights(pick):
    """The frames' weights, as continuous integrate-and-fire adds them."""
    return _scan("sum", pick.dtype(0.6), normal(pick.batch(256), pick.frames()), 1, pick.backward())


KINDS = [draw_probabilities, draw_time, draw_product, draw_counts, draw_weights]
