import itertools
import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import legato as lg
from legato.ir import dim
from legato.loops.expr import Substitution
from legato.loops.index import covering_order, flatten, iterate, reshape_index


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_a_reshaped_index_names_the_element_that_numpy_does(shape, rng):
    other = rng.sample([*shape[:-2], math.prod(shape[-2:]), 1], max(len(shape), 2))
    variables, index = iterate(shape, "i")
    source = reshape_index(index, tuple(shape), tuple(other))
    numbers = np.arange(math.prod(shape))
    for values in itertools.product(*(range(v.extent) for v in variables)):
        at = Substitution(dict(zip(variables, values, strict=True))).index
        assert numbers.reshape(other)[*map(at, source)] == numbers.reshape(shape)[*map(at, index)]


def test_splitting_and_joining_dynamic_axes_leaves_no_division():
    n, m = lg.Dim("n"), lg.Dim("m")
    _, index = iterate((n + 1, m, 8), "i")
    flat = reshape_index(index, (n + 1, m, 8), ((n + 1) * m * 8,))
    assert dim.same_shape(reshape_index(flat, ((n + 1) * m * 8,), (n + 1, m, 8)), index)


def test_only_an_offset_that_meets_each_element_once_is_covering():
    (row, column), (i, j) = iterate((3, 5), "i")
    assert covering_order(flatten((j, i), (5, 3)), (row, column), 15) == (column, row)
    assert covering_order(flatten((i, j), (3, 6)), (row, column), 18) is None
    assert covering_order(j, (row, column), 5) is None
