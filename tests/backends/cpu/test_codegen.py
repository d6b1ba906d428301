"""Generated C that a compiler has been seen to get wrong."""

import itertools

import numpy as np
import pytest

import legato as lg


def padded(xp, x):
    return xp.pad(x, ((2, 1), (0, 0)))


def pairs_of_padded(xp, x):
    y = padded(xp, x)
    return y[:, 0] - 2 * y[:, -1]


def chosen_rows(xp, x):
    return xp.where(xp.arange(x.shape[0])[:, None] % 3 == 1, x, 0)


def joined(xp, x):
    return xp.concat([x, xp.flip(x, axis=1)])


@pytest.mark.parametrize("function", [padded, pairs_of_padded, chosen_rows, joined])
def test_conditional_reads_of_short_rows_are_numpys(cpu, function):
    """GCC 12 vectorises across such rows, with masked loads of the wrong elements."""
    shapes = [(3, 2), (67, 2), (40, 4), (40, 1)]
    arrays = [
        np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)
        for shape, dtype in itertools.product(shapes, ["f4", "f8", "c8"])
    ]
    results = lg.jit(lambda xs: [function(lg, x) for x in xs])(arrays)
    for array, found in zip(arrays, results, strict=True):
        np.testing.assert_array_equal(found, function(np, array))
