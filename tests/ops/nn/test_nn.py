"""The network functions, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.support import assert_close, at_once_and_jitted, normal


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda nn, x: [nn.gelu(x * 3), nn.gelu(x * 3, approximate="tanh"), nn.relu(x)], [(50,)]),
        (lambda nn, x: [nn.softmax(x * 50, 0), nn.log_softmax(x * 50, dim=-1)], [(9, 70)]),
        (
            lambda nn, x, w, b: nn.layer_norm(x + 10, (3, 8), w, b, 1e-3),
            [(2, 3, 8), (3, 8), (3, 8)],
        ),
        (lambda nn, x, w, b: nn.linear(x, w, b), [(2, 3, 8), (5, 8), (5,)]),
    ],
)
def test_functions_are_pytorchs(device, function, shapes):
    inputs = [normal(*shape, seed=n) for n, shape in enumerate(shapes)]
    for result in at_once_and_jitted(lambda *xs: function(lg.nn, *xs), *inputs):
        assert_close(result, function(F, *map(torch.from_numpy, inputs)))


def test_float32_matmuls_never_use_tf32(device):
    a, ones = np.full((256, 256), 1 + 2**-12, np.float32), np.ones((256, 256), np.float32)
    assert np.all(np.asarray(lg.matmul(a, ones)) == 256.0625)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shapes", [[(70_000, 3, 4), (70_000, 4, 2)], [(9_000_000, 2), (2, 3)]])
def test_a_matmul_with_more_matrices_or_rows_than_a_grid_axis_allows(
    compiled_device, shapes, dtype
):
    a, b = (normal(*shape, dtype=dtype) for shape in shapes)
    assert_close(lg.matmul(a, b), (a.astype("f4") @ b.astype("f4")).astype(dtype))
