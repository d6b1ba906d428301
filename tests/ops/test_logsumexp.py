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
