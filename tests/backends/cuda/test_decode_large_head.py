"""Attention of a few queries with heads of over 256 channels, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.support import assert_close, kernel_names, normal


def expected(q, k, v, **options):
    tensors = (torch.tensor(x.astype("f8")) for x in (q, k, v))
    result = F.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)
    return result.numpy().astype(q.dtype)


def over_itself(q, x):
    return lg.nn.attention(q, x, x)


@pytest.mark.parametrize("same", [True, False])
@pytest.mark.parametrize(
    ("heads", "key_heads", "queries", "keys", "depth", "dtype", "scale"),
    [
        (1, 1, 12, 1500, 768, lg.float16, 0.125),
        (1, 1, 20, 1500, 1280, lg.bfloat16, None),
        (16, 1, 1, 333, 1024, lg.float16, -0.1),
        (4, 2, 3, 49, 384, lg.bfloat16, 1.0),
        (3, 3, 1, 1, 512, lg.float16, None),
        (2, 1, 12, 64, 640, lg.float16, 0.0),
    ],
)
def test_the_kernel_is_pytorchs(gpu, heads, key_heads, queries, keys, depth, dtype, scale, same):
    q = normal(3, heads, queries, depth, dtype=dtype)
    k, v = (normal(3, key_heads, keys, depth, dtype=dtype, seed=seed) for seed in (1, 2))

    def f(q, k, v):
        return lg.nn.attention(q, k, k if same else v, scale=scale)

    assert kernel_names(f, q, k, v) == ["wide_attention"]
    assert_close(lg.jit(f)(q, k, v), expected(q, k, k if same else v, scale=scale))


def test_any_batch_and_length_with_views_before_and_a_map_after(gpu):
    def f(q, packed, bias):
        k, v = packed[:, None, :, :512], packed[:, None, :, 512:]
        return lg.nn.attention(q.transpose(1, 0, 2)[:, None] * 2, k, v).mT + bias

    compiled = lg.jit(f, dynamic={"q": {1: "batch"}, "packed": {0: "batch", 1: "keys"}})
    for batch, keys in [(2, 17), (150, 70), (1, 0), (0, 5)]:
        shapes = (5, batch, 512), (batch, keys, 1024), (512, 5)
        arrays = [normal(*shape, dtype=lg.float16) for shape in shapes]
        assert_close(compiled(*arrays), lg.jit(f, device="reference")(*arrays))


def test_huge_scores_choose_one_value_and_a_nan_stays_in_its_row(compiled_device):
    x = normal(2, 1, 200, 384, dtype=lg.bfloat16)
    wanted = x[:, :, 3::21].copy()
    q = wanted * lg.bfloat16.type(1e12)
    q[1, 0, 7, 3] = wanted[1, 0, 7] = np.nan
    assert_close(lg.jit(over_itself)(q, x), wanted)


@pytest.mark.parametrize(
    ("target", "queries", "depth", "served"),
    [
        ("sm_90", 12, 768, True),
        ("sm_90", 25, 768, False),
        ("sm_90", 12, 776, False),
        ("sm_90", 20, 2048, False),
        ("sm_80", 12, 768, False),
    ],
)
def test_what_the_kernel_has_no_room_for_is_left_to_products(target, queries, depth, served):
    specs = (lg.Spec((2, 1, rows, depth), lg.float16) for rows in (queries, 100))
    names = kernel_names(over_itself, *specs, target=target)
    assert names == ["wide_attention"] if served else "row_reduce" in names
