"""Creating and rearranging arrays, where legato goes beyond the array API standard."""

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, normal


def everything(xp, x, shift):
    n = x.shape[0]
    return [
        xp.roll(x, -2, axis=0),
        xp.roll(x, shift),
        xp.tile(x, (2, n)),
        xp.diff(x, n=2, axis=0),
        xp.diff(x > 0, axis=0, prepend=True),
        xp.tril(x, k=-1) + xp.triu(x, k=n - 3),
        xp.eye(n, k=1, dtype=x.dtype),
        xp.linspace(-1, 2, n, dtype=x.dtype),
        xp.linspace(-7, n, 5, dtype=xp.int32, endpoint=False),
        *xp.meshgrid(x[:, 0], x[:, 1]),
        *xp.unstack(x, axis=1),
        xp.einsum("ii->i", xp.tensordot(x, x, axes=(1, 1))),
    ]


def test_one_program_serves_every_length_and_shift(device):
    program = lg.jit(lambda x, shift: everything(lg, x, shift)).compile(lg.Spec(["n", 3]), 0)
    for length, shift in ((0, 1), (1, -1), (2, 0), (5, 19)):
        x = normal(length, 3)
        assert_close(program(x, shift), everything(np, x, shift))


def test_results_are_on_the_device_of_the_operand_and_not_the_default(cpu):
    x = lg.asarray(normal(4, 3), device="reference")
    results = [
        *(lg.tril(x), lg.roll(x, lg.asarray(1, device="reference")), lg.diff(x, append=0)),
        *(lg.einsum("ii", x[1:]), lg.empty_like(x), lg.linspace(0, x[0, 0], 3)),
        *lg.meshgrid([1, 2], x[0]),
        *lg.broadcast_arrays(1, x),
        *(lg.eye(2, device="reference"), lg.linspace(0, 1, 3, device="reference")),
    ]
    assert {result.device for result in results} == {"reference"}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lg.eye(-1), ValueError, "negative size"),
        (lambda x: lg.linspace(0, 1, 2.5), TypeError, "must be an integer"),
        (lambda x: lg.linspace(x, 1, 2), ValueError, "each end must have 0 axes"),
        (lambda x: lg.meshgrid(x), ValueError, "must have 1 axes"),
        (lambda x: lg.meshgrid(x[0], indexing="yx"), ValueError, "indexing is one of"),
        (lambda x: lg.tril(x[0]), ValueError, "two axes or more"),
        (lambda x: lg.broadcast_arrays(x, x.T), ValueError, "do not broadcast"),
        (lambda x: lg.roll(x, (1, 2), axis=0), ValueError, "2 shifts need as many axes"),
        (lambda x: lg.roll(x, x), TypeError, "must be an integer"),
        (lambda x: lg.tile(x, (-1,)), ValueError, "negative"),
        (lambda x: lg.unstack(x, axis=2), IndexError, "out of range"),
        (lambda x: lg.diff(x, n=-1), ValueError, "at least 0"),
        (lambda x: lg.diff(x, append=x.T), ValueError, "diff: what is joined"),
        (lambda x: lg.iinfo(x), TypeError, "integer dtype, not float32"),
        (lambda x: lg.finfo(lg.int8), TypeError, "not int8"),
        (lambda x: lg.isdtype(x.dtype, "float"), ValueError, "real floating"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call(lg.ones((2, 3), device="reference"))
    assert isinstance(caught.value, lg.Error)


@pytest.mark.parametrize("cuts", [1, 3, [], [2, 5], [-4, 1, 99], np.array([3, 3])], ids=str)
def test_split_is_numpys(device, cuts):
    x = np.arange(12).reshape(2, 6)
    assert_close(lg.split(x, cuts, axis=-1), np.split(x, cuts, axis=-1))
    program = lg.jit(lambda x: lg.split(x, cuts, 1)).compile(lg.Spec([2, "n"], x.dtype))
    for length in (0, 3, 6):
        assert_close(program(x[:, :length]), np.split(x[:, :length], cuts, 1))


def test_split_refuses_parts_that_are_not_equal(cpu):
    halves = lg.jit(lambda x: lg.split(x, 2), dynamic={"x": {0: "n"}})
    for split in (halves, lambda x: lg.split(x, 2)):
        with pytest.raises(lg.ShapeError, match="do not make 2 equal parts"):
            split(np.ones(5))
    with pytest.raises(lg.ArgumentError, match="at least 1"):
        lg.split(np.ones(5), 0)
