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


def test_float32_products_never_use_tf32(device):
    a, ones = np.full((256, 256), 1 + 2**-12, np.float32), np.ones((256, 256), np.float32)
    assert np.all(np.asarray(lg.matmul(a, ones)) == 256.0625)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("shapes", [[(70_000, 3, 4), (70_000, 4, 2)], [(9_000_000, 2), (2, 3)]])
def test_a_product_with_more_matrices_or_rows_than_a_grid_axis_allows(
    compiled_device, shapes, dtype
):
    a, b = (normal(*shape, dtype=dtype) for shape in shapes)
    assert_close(lg.matmul(a, b), (a.astype("f4") @ b.astype("f4")).astype(dtype))


@pytest.mark.parametrize(("queries", "keys"), [(1, 2000), (3, 40), (40, 40)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 9])
def test_attention_is_pytorchs_with_the_mask_spelled_out(device, queries, keys, causal, window):
    q, k, v = normal(2, 4, queries, 32), normal(2, 2, keys, 32), normal(2, 2, keys, 32, seed=1)
    lengths, bias = np.array([keys, keys - 7]), normal(queries, keys)
    live = lengths[:, None, None, None]
    behind = live - queries + np.arange(queries)[:, None] - np.arange(keys)
    seen = (
        (np.arange(keys) < live)
        & ((behind >= 0) | (not causal))
        & (abs(behind) < (window or np.inf))
    )
    tensors = map(torch.from_numpy, (q, k, v, np.where(seen, bias, -np.inf).astype("f4")))
    wanted = F.scaled_dot_product_attention(*tensors, enable_gqa=True).nan_to_num()

    # What lies beyond the live keys must not matter.
    k[1, :, -7:] = v[1, :, -7:] = np.nan
    f = lg.jit(
        lambda *x: lg.nn.attention(*x[:3], mask=x[3], kv_length=x[4], causal=causal, window=window)
    )
    assert_close(f(q, k, v, bias, lengths), wanted)


def test_attention_over_no_keys_gives_zeros(device):
    q, none = normal(1, 2, 9, 4), normal(1, 2, 0, 4)
    assert_close(lg.jit(lg.nn.attention)(q, none, none), q * 0)


@pytest.mark.parametrize(("depth", "dtype"), [(1, np.float32), (64, np.float16)])
def test_a_query_that_sees_no_key_gives_zeros(device, depth, dtype):
    zeros = np.zeros((1, 1, 2, depth), dtype)
    v = zeros.copy()
    v[0, 0, :, 0] = 2, 4
    result = lg.nn.attention(zeros, zeros, v, mask=[[True, True], [False, False]])
    assert result[0, 0, :, 0].tolist() == [3, 0]
