"""Loops and branches under differentiation and batching."""

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, at_once_and_jitted, normal


def cell(xp, w, h, x):
    return xp.tanh(h @ w["h"] + x @ w["x"])


def scanned(w, xs, wrap=lambda f: f, **options):
    def step(h, x):
        return (cell(lg, w, h, x),) * 2

    last, hs = lg.scan(wrap(step), lg.zeros((xs.shape[1], 5), xs.dtype), xs, **options)
    return last.sum() + (hs * hs).sum()


def looped(w, xs):
    h, total = torch.zeros(xs.shape[1], 5, dtype=xs.dtype), 0
    for x in xs:
        h = cell(torch, w, h, x)
        total = total + (h * h).sum()
    return h.sum() + total + 0 * w["h"].sum()


WEIGHTS = {"h": normal(5, 5, dtype=np.float64) / 3, "x": normal(3, 5, dtype=np.float64)}


def with_torch(function, *args):
    return lg.tree.map(np.asarray, function(*lg.tree.map(torch.tensor, args)))


@pytest.mark.parametrize(
    "options", [{}, {"unroll": 4}, {"wrap": lg.checkpoint}], ids=["plain", "unrolled", "checkpoint"]
)
def test_a_recurrent_network_of_any_length_has_pytorchs_gradients(device, options):
    gradient = lg.grad(lambda w, xs: scanned(w, xs, **options), (0, 1))
    program = lg.jit(gradient, dynamic={"xs": {0: "time", 1: "batch"}})
    for shape in ((6, 2, 3), (1, 1, 3), (0, 2, 3), (9, 0, 3)):
        xs = normal(*shape, dtype=np.float64)
        wanted = with_torch(torch.func.grad(looped, (0, 1)), WEIGHTS, xs)
        assert_close(program(WEIGHTS, xs), wanted)
        if len(xs) < 2:
            assert_close(gradient(WEIGHTS, xs), wanted)


def test_second_derivatives_and_vmap_go_through_scan(device):
    xs = normal(2, 4, 2, 3, dtype=np.float64)
    wanted = with_torch(torch.func.vmap(torch.func.hessian(looped), (None, 0)), WEIGHTS, xs)
    for second in (lg.hessian(scanned), lg.jacrev(lg.grad(scanned))):
        assert_close(lg.jit(lg.vmap(second, (None, 0)))(WEIGHTS, xs), wanted, 1e-10)


def test_scan_takes_pytrees_a_length_and_a_direction(device):
    carry, ys = lg.scan(
        lambda c, x: (c + x["a"], {"c": c, "n": None}), 0, {"a": np.int8([1, 2, 3])}, reverse=True
    )
    assert (carry.item(), carry.dtype, ys["c"].tolist(), ys["n"]) == (6, lg.int8, [5, 3, 0], None)
    assert lg.scan(lambda c, _: (c * 2, c), 1.0, length=4, unroll=True)[1].tolist() == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lg.scan(lambda c, x: (c, x), 0.0), "length must be given"),
        (lambda: lg.scan(lambda c, x: c, 0.0, lg.ones(2)), "must return a pair"),
        (lambda: lg.scan(lambda c, x: (c, x), 0.0, (lg.ones(2), lg.ones(3))), "must be equal"),
        (lambda: lg.scan(lambda c, x: (c + x, x), lg.ones(()), lg.ones((2, 2))), r"shape \[\]"),
        (
            lambda: lg.scan(lambda c, x: (c, x[x > 0].sum()), 0.0, lg.ones((2, 2))),
            "inside scan.*size=",
        ),
        (
            lambda: lg.grad(lambda x: lg.fori_loop(0, lg.asarray(2), lambda i, y: y * x, x))(1.0),
            "fixed bounds",
        ),
    ],
)
def test_a_misuse_is_a_clear_error(cpu, call, message):
    with pytest.raises(lg.Error, match=message):
        call()


def doubling(x):
    return lg.while_loop(lambda y: y < 100, lambda y: y * x, x)


def test_while_has_a_forward_mode_and_does_not_hinder_other_gradients(device):
    assert [y.item() for y in lg.jvp(doubling, (3.0,), (1.0,))] == [243, 405]
    assert lg.grad(lambda x: x * lg.stop_gradient(doubling(x)))(3.0).item() == 243
    assert lg.grad(lambda x: lg.fori_loop(0, 4, lambda i, y: y * x, x))(3.0).item() == 405


def test_each_example_leaves_a_loop_in_its_own_time(device):
    def walk(steps, start):
        # One more trip would read beyond the end.
        return lg.while_loop(lambda i: i < 4, lambda i: i + steps[i], start)

    steps = np.int64([[1, 1, 1, 1], [9, 9, 9, 9], [2, 0, 3, 0]])
    for found in at_once_and_jitted(lg.vmap(walk), steps, np.int64([0, 7, 0])):
        assert found.tolist() == [4, 7, 5]


def test_an_example_is_not_harmed_by_a_branch_that_it_does_not_take(device):
    def f(x):
        return lg.cond(x > 0, lg.sqrt, lambda x: x * 3, x)

    for x, wanted in (([4, -1, 0], [0.25, 3, 3]), ([-1, -2, 0], [3, 3, 3])):
        for gradient in (lg.vmap(lg.grad(f)), lg.grad(lambda x: lg.vmap(f)(x).sum())):
            assert lg.jit(gradient)(np.float32(x)).tolist() == wanted


def test_a_16_bit_weight_sums_its_gradient_over_steps_in_float32(device):
    def total(w):
        return lg.scan(lambda c, x: (c, x * w), 0, lg.ones(1000, lg.bfloat16))[1].sum(
            dtype=lg.float32
        )

    assert lg.grad(total)(lg.ones((), lg.bfloat16)).item() == 1000


def test_a_carry_that_the_result_does_not_use_adds_no_nan(device):
    def first(xs):
        return lg.scan(lambda c, x: ((c[0] + x, c[1] + lg.sqrt(x)), None), (0.0, 0.0), xs)[0][0]

    assert lg.grad(first)(np.float32([1, 0])).tolist() == [1, 1]
