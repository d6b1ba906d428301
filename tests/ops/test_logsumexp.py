"""Logarithms of sums of exponentials, against SciPy and PyTorch."""

import numpy as np
import pytest
import torch
from scipy import special

import legato as lg
from tests.support import assert_close, kernel_names, normal

INF = np.inf


@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (-1, True), ((2, 0), False)])
def test_logsumexp_is_scipys(device, axis, keepdims):
    x = normal(3, 4, 5) * 1000
    wanted = special.logsumexp(x.astype("f8"), axis, keepdims=keepdims).astype("f4")
    assert_close(lg.logsumexp(x, axis, keepdims=keepdims), wanted, 2e-7)


def test_logsumexp_of_what_is_not_finite_and_of_nothing(device):
    x = np.float32([[-INF, -INF], [-INF, 3], [INF, 1], [INF, -INF], [np.nan, INF], [3e38, 3e38]])
    assert_close(lg.logsumexp(x, 1), np.float32([-INF, 3, INF, INF, np.nan, 3e38]), 0)
    assert_close(lg.logsumexp(np.zeros((2, 0), "f4"), 1), np.float32([-INF, -INF]))


def test_the_gradient_of_logsumexp_is_a_softmax_however_large_the_values(device):
    x = np.float32([[1e6, 1e6 + 1, -INF], [-INF, -INF, -INF]])
    found = lg.jit(lg.grad(lambda x: lg.logsumexp(x, 1).sum()))(x)
    assert_close(found, np.stack([torch.tensor(x[0]).softmax(0), np.zeros(3, "f4")]), 1e-6)


def test_logsumexp_reads_a_long_row_once():
    assert len(kernel_names(lambda x: lg.logsumexp(x), lg.Spec([4_000_000]))) == 2


def cumulative(x, **options):
    return lg.cumulative_logsumexp(x, axis=-1, **options)


def test_cumulative_logsumexp_keeps_early_values_that_are_thousands_below_later_ones(device):
    x = np.sort(normal(3, 50) * 3000) + normal(3, 50, seed=1) * 300
    x[0, :5] = x[1, 20:25] = -INF
    wanted = np.logaddexp.accumulate(x.astype("f8"), axis=1)
    np.testing.assert_allclose(cumulative(x), wanted, rtol=2e-7)


def test_cumulative_logsumexp_does_not_drift_along_a_slow_ramp(compiled_device):
    x = np.linspace(0, 3, 300_000, dtype="f4")
    np.testing.assert_allclose(cumulative(x), np.logaddexp.accumulate(x.astype("f8")), rtol=1e-6)


def test_cumulative_logsumexp_of_what_is_not_finite_and_of_nothing(device):
    x = np.float32([[-INF, -1e-20, -INF], [0.3, INF, INF], [1, np.nan, 2], [-3e38, 3e38, 0]])
    wanted = [[-INF, -1e-20, -1e-20], [0.3, INF, INF], [1, np.nan, np.nan], [-3e38, 3e38, 3e38]]
    np.testing.assert_array_equal(cumulative(x), np.float32(wanted))
    assert cumulative(np.zeros((2, 0)), include_initial=True).tolist() == [[-INF], [-INF]]


def test_the_derivatives_of_cumulative_logsumexp_are_those_of_each_prefix(device):
    x = np.concatenate([[-INF, -INF], normal(6, dtype="f8") - 2000, [-INF], normal(4, dtype="f8")])
    weights, live = normal(13, dtype="f8"), np.isfinite(x)

    def loss(x):
        return lg.where(lg.arange(13) > 1, cumulative(x) * weights, 0).sum()

    gradient, hessian = np.zeros(13), np.zeros((13, 13))
    for n in range(2, 13):
        shares = special.softmax(np.where(live & (np.arange(13) <= n), x, -INF))
        gradient += weights[n] * shares
        hessian += weights[n] * (np.diag(shares) - np.outer(shares, shares))
    assert_close(lg.jit(lambda x: [lg.grad(loss)(x), lg.hessian(loss)(x)])(x), [gradient, hessian])
