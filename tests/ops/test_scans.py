"""`associative_scan` against a loop, and running extremes against NumPy and PyTorch."""

import itertools

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, normal


def affine(a, b):
    """`h -> gain * h + shift`, first by `a` and then by `b`. It does not commute."""
    return {"gain": a["gain"] * b["gain"], "shift": b["gain"] * a["shift"] + b["shift"]}


def steps(length):
    gain = 1 + 0.05 * normal(2, length, 1, dtype="f8")
    return {"gain": gain, "shift": normal(2, length, 3, dtype="f8")}


def looped(elems, reverse=False, stack=np.stack):
    order = slice(None, None, -1 if reverse else 1)
    rows = [{k: x[:, n] for k, x in elems.items()} for n in range(elems["gain"].shape[1])]
    totals = list(itertools.accumulate(rows[order], affine))[order]
    return {k: stack([x[k] for x in totals], 1) if totals else elems[k] for k in elems}


DYNAMIC = {"gain": lg.Spec([2, "n", 1], "float64"), "shift": lg.Spec([2, "n", 3], "float64")}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 2, 13])
@pytest.mark.sampled(4)
def test_a_scan_of_a_pytree_is_a_loops(device, length, reverse):
    scan = lg.jit(lambda elems: lg.associative_scan(affine, elems, reverse, axis=-2))
    assert_close(scan(steps(length)), looped(steps(length), reverse))


@pytest.mark.parametrize("reverse", [False, True])
def test_one_program_scans_every_length(device, reverse):
    program = lg.jit(lambda x: lg.associative_scan(affine, x, reverse, axis=1)).compile(DYNAMIC)
    for length in [*range(35), 47, 48, 49, 64, 65, 80, 271, 272, 1025]:
        assert_close(program(steps(length)), looped(steps(length), reverse))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(4)
def test_the_gradient_is_a_loops(device, dynamic):
    gradient = lg.jit(
        lg.grad(lambda x: (lg.associative_scan(affine, x, axis=1)["shift"] ** 2).sum())
    )
    program = gradient.compile(DYNAMIC) if dynamic else gradient
    for length in (1, 6, 33, 150) if dynamic else (11,):
        tensors = {k: torch.tensor(x, requires_grad=True) for k, x in steps(length).items()}
        loss = (looped(tensors, stack=torch.stack)["shift"] ** 2).sum()
        wanted = torch.autograd.grad(loss, list(tensors.values()), materialize_grads=True)
        assert_close(program(steps(length)), dict(zip(tensors, wanted, strict=True)))


def test_the_function_meets_only_adjacent_runs(cpu):
    def join(a, b):
        """An index other than 0 is an error."""
        return a[0] + lg.take(lg.zeros(1, lg.int64), abs(b[0] - a[1])), b[1]

    scan = lg.jit(lambda x: lg.associative_scan(join, (x, x + 1)), device="reference")
    program = scan.compile(lg.Spec(["n"], lg.int64))
    for length in (5, 77, 300):
        places = np.arange(length)
        assert_close(program(places), (0 * places, places + 1))


def test_matrix_products_at_once_and_under_vmap(cpu):
    x = normal(2, 6, 3, 3, dtype="f8")
    wanted = np.array([list(itertools.accumulate(row, np.matmul)) for row in x])
    assert_close(lg.associative_scan(lg.matmul, x[0]), wanted[0])
    mapped = lg.jit(lg.vmap(lambda x: lg.associative_scan(lg.matmul, x)), dynamic={"x": {1: "n"}})
    assert_close(mapped(x), wanted)


def test_the_number_of_steps_grows_as_the_logarithm_of_the_length():
    counts = []

    def add(a, b):
        counts.append(a.shape[0])
        return a + b

    lg.jit(lambda x: lg.associative_scan(add, x), device="reference").compile(lg.Spec([1 << 20]))
    assert len(counts) <= 40
    assert sum(counts) <= 2 << 20


@pytest.mark.parametrize(
    ("fn", "elems", "error", "message"),
    [
        (None, np.ones(3), lg.DTypeError, "takes a function"),
        (lg.add, [], lg.ArgumentError, "no arrays"),
        (lg.add, 1.0, lg.AxisError, "axis 0"),
        (lg.add, (np.ones(3), np.ones(4)), lg.ShapeError, r"lengths \[3, 4\]"),
        (lambda a, b: (a, b), np.ones(3), lg.DTypeError, "structure"),
        (lg.less, np.ones(3), lg.DTypeError, "must have dtype float64"),
        (lambda a, b: (a + b).sum(), np.ones(3), lg.ShapeError, "must have shape"),
    ],
)
def test_a_mistake_is_named(cpu, fn, elems, error, message):
    with pytest.raises(error, match=message):
        lg.associative_scan(fn, elems)


@pytest.mark.parametrize("dtype", ["f2", "f4", "i1", "u8", "?"])
@pytest.mark.sampled(4)
def test_running_extremes_are_numpys(device, dtype):
    x = np.abs(normal(3, 40) * 9).round().astype(dtype)
    if x.dtype.kind == "f":
        x[1, 20] = np.nan
    found = lg.jit(lambda x: [lg.cumulative_max(x, axis=1), lg.cumulative_min(x, axis=0)])(x)
    assert_close(found, [np.maximum.accumulate(x, 1), np.minimum.accumulate(x, 0)], 0)


def test_a_running_extreme_starts_from_the_far_end_and_has_pytorchs_gradient(device):
    x = np.float32([1, 3, 3, 2, 5])
    assert lg.cumulative_min(x, include_initial=True).tolist() == [np.inf, 1, 1, 1, 1, 1]
    tensor = torch.tensor(x, requires_grad=True)
    tensor.cummax(0).values.sum().backward()
    assert_close(lg.jit(lg.grad(lambda x: lg.cumulative_max(x).sum()))(x), tensor.grad)
    with pytest.raises(lg.DTypeError, match="cumulative_max: complex numbers have no order"):
        lg.cumulative_max(x + 1j)
