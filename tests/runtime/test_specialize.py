"""Narrowing a program's dynamic sizes."""

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, normal

WEIGHT = normal(256, 64, dtype=np.float16)


def program(calls, **options):
    def function(x):
        calls.append(None)
        rows = lg.fori_loop(0, 2, lambda _, y: y[::-1] + lg.arange(x.shape[0])[:, None], x)
        return lg.nn.linear(rows, WEIGHT), x[1:].reshape(-1, 2)

    return lg.jit(function).compile(lg.Spec([lg.Dim("rows", 1, 500), 64], lg.float16), **options)


@pytest.mark.parametrize(
    ("size", "rows"), [(1, 1), (7, 7), (lg.Dim("rows", 2, 16, multiple_of=2), 6)]
)
def test_a_narrower_program_gives_the_same_with_no_new_trace(size, rows, device):
    calls, x = [], normal(rows, 64, dtype=np.float16)
    general = program(calls)
    narrow = general.specialize(rows=size)
    assert_close(narrow(x), general(x))
    assert len(calls) == 1
    with pytest.raises(lg.ShapeError):
        narrow(normal(17, 64, dtype=np.float16))


def test_kernels_follow_the_new_bounds():
    general = program([], target="sm_90")
    names = [[x.name for x in y.explain().kernels] for y in (general, general.specialize(rows=1))]
    assert "gemv" in names[1] and "gemv" not in names[0]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"other": 1}, "no dynamic size 'other'"),
        ({"rows": 0}, "at least 1"),
        ({"rows": lg.Dim("rows", 1)}, "allows sizes that the program does not"),
        ({"rows": lg.Dim("n", 1, 2)}, "must have that name"),
    ],
)
def test_sizes_outside_the_traced_ones_are_refused(sizes, message):
    with pytest.raises(lg.Error, match=message):
        program([]).specialize(**sizes)
