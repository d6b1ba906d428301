"""Positions that follow from the inputs are checked by the first kernel."""

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, normal

LAYERS = 12


def step(xp, caches, positions, weight, x):
    for cache, position in zip(caches, positions, strict=True):
        x = x @ weight
        if xp is np:
            cache[position] = x
        yield cache if xp is np else cache.at[position].set(x)


def arguments(*positions):
    caches = [normal(6, 8, seed=n) for n in range(LAYERS)]
    places = [np.array([(n % 6) - 6, positions[n % len(positions)]]) for n in range(LAYERS)]
    return caches, places, normal(8, 8) / 3, normal(2, 8)


compiled = lg.jit(lambda *given: list(step(lg, *given)))


def test_the_first_kernel_has_the_positions_of_all_layers():
    first = compiled.compile(*arguments(0), target="sm_90").explain().kernels[0]
    assert (first.name, first.nbytes) == ("map", 2 * LAYERS * 2 * 8)


def test_results_and_errors_are_numpys(compiled_device):
    for found, wanted in zip(compiled(*arguments(5, 0)), step(np, *arguments(5, 0)), strict=True):
        assert_close(found, wanted)
    with pytest.raises(IndexError):
        list(map(np.asarray, compiled(*arguments(*[0] * (LAYERS - 1), 6))))
