"""A value that is not finite reaches just the results that depend on it."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.backends.cuda.test_gated_delta import rule, token_by_token
from tests.support import assert_close, normal


def assert_same_where_finite(found, wanted, tolerance):
    for x, y in zip(found, wanted, strict=True):
        x, y = np.asarray(x).astype("f8"), np.asarray(y)
        np.testing.assert_array_equal(np.isfinite(x), np.isfinite(y))
        assert_close(*(np.where(np.isfinite(y), z, 0) for z in (x, y)), tolerance)


def delta_operands(length, head_dim, dtype):
    q, k = normal(2, 2, length, 1, head_dim) / head_dim**0.5
    g, beta = normal(2, 2, length, 2)
    tokens = [x.astype(dtype) for x in (q, k, normal(2, length, 2, 72))]
    arrays = [*tokens, -abs(g) / 10, 1 / (1 + np.exp(beta)), normal(2, 2, head_dim, 72)]
    return dict(zip(("q", "k", "v", "g", "beta", "state"), arrays, strict=True))


def check_delta_rule(length, head_dim, dtype, tolerance):
    program = lg.jit(rule)
    cases = [("v", np.nan), ("v", np.inf), ("k", np.nan), ("k", -np.inf), ("q", np.nan)]
    for name, value in [*cases, ("g", np.nan), ("beta", np.nan)]:
        for token in (n for n in (0, 3, 31, 37, 50, 63, 64, 99) if n < length):
            arrays = delta_operands(length, head_dim, dtype)
            arrays[name][(0, token, 0, 5)[: arrays[name].ndim]] = value
            arrays["v"][1, length - 1, 1, 70] = value
            wanted = token_by_token(*(torch.tensor(x.astype("f8")) for x in arrays.values()))
            assert_same_where_finite(program(**arrays), wanted, tolerance)


@pytest.mark.parametrize("length", [5, 100])
def test_the_delta_rule_is_spoilt_from_the_bad_token_on(device, length):
    check_delta_rule(length, 8, lg.float32, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_dim", "tolerance"), [(lg.float16, 64, 4e-3), (lg.bfloat16, 128, 3e-2)]
)
def test_the_delta_rules_chunks_are_spoilt_from_the_bad_token_on(
    any_gpu, dtype, head_dim, tolerance
):
    check_delta_rule(100, head_dim, dtype, tolerance)


def test_padding_that_overflows_leaves_the_delta_rules_earlier_tokens(compiled_device):
    arrays = delta_operands(100, 64, lg.float16)
    wanted = token_by_token(*(torch.tensor(x.astype("f8")) for x in arrays.values()))[0]
    arrays["k"][:, 50:] = arrays["v"][:, 50:] = 60_000
    found = np.asarray(lg.jit(rule)(**arrays)[0])
    assert_same_where_finite([found[:, :50]], [wanted[:, :50]], 4e-3)


def attention_over_seen_keys(q, k, v, seen):
    """In NumPy, one query at a time, with the keys that it does not see taken away."""
    q, k, v = (x.astype("f8").repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    result = np.zeros((*q.shape[:3], v.shape[3]))
    for at in np.ndindex(q.shape[:3]):
        kept = np.broadcast_to(seen, (*q.shape[:3], k.shape[2]))[at]
        scores = k[at[:2]][kept] @ q[at] / q.shape[3] ** 0.5
        weights = np.exp(scores - scores.max(initial=-np.inf))
        result[at] = (weights / weights.sum()) @ v[at[:2]][kept]
    return result


def check_attention(how, queries, keys, head_dim, dtype, tolerance):
    q, k, v = (
        normal(2, heads, length, head_dim, dtype=dtype, seed=seed)
        for seed, (heads, length) in enumerate([(4, queries), (2, keys), (2, keys)])
    )
    behind = keys - queries + np.arange(queries)[:, None] - np.arange(keys)
    drawn = (normal(2, 1, queries, keys) > 0) & (np.arange(queries)[:, None] != 1)
    seen, options = {
        "causal": (behind >= 0, {"causal": True}),
        "window": (abs(behind) < 9, {"window": 9}),
        "mask": (drawn, {"mask": drawn}),
        "bias": (drawn, {"mask": np.where(drawn, 0, -np.inf).astype("f4")}),
    }[how]
    v[0, 0, keys - 2, 3], v[0, 1, keys // 2, head_dim - 1] = np.nan, np.inf
    if how == "causal":
        v[0, 0, keys - 1, 6] = np.nan
    if how != "bias":
        k[1, 0, keys - 2, 1] = np.nan
    found = lg.jit(lambda *qkv: lg.nn.attention(*qkv, **options))(q, k, v)
    with np.errstate(invalid="ignore"):
        assert_same_where_finite([found], [attention_over_seen_keys(q, k, v, seen)], tolerance)


MASKINGS = pytest.mark.parametrize("how", ["causal", "window", "mask", "bias"])


@MASKINGS
@pytest.mark.parametrize("queries", [3, 30])
def test_a_masked_key_or_value_does_not_reach_a_query(device, how, queries):
    check_attention(how, queries, 30, 8, lg.float32, 1e-5)


@pytest.mark.gpu
@MASKINGS
@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "dtype"),
    [(4, 3000, 64, lg.float16), (150, 150, 64, lg.float16), (70, 333, 136, lg.bfloat16)],
)
def test_a_masked_key_or_value_does_not_reach_a_query_in_the_kernels(
    any_gpu, how, queries, keys, head_dim, dtype
):
    check_attention(how, queries, keys, head_dim, dtype, 4e-3 if dtype == lg.float16 else 3e-2)


LOCAL_OPS = {
    "conv1d": lambda nn, x, w: nn.conv1d(x, w, stride=2, dilation=2, padding=3),
    "conv1d of odd channels": lambda nn, x, w: nn.conv1d(x[:, :11], w[:9, :11]),
    "grouped conv1d": lambda nn, x, w: nn.conv1d(x, w[:, :8], groups=2),
    "conv_transpose1d": lambda nn, x, w: nn.conv_transpose1d(x, w, stride=2),
    "sparse conv_transpose1d": lambda nn, x, w: nn.conv_transpose1d(x, w, stride=4, dilation=2),
    "conv_transpose2d": lambda nn, x, w: nn.conv_transpose2d(
        x.reshape(1, 16, 5, 8), w[..., None], stride=2
    ),
    "avg_pool1d": lambda nn, x, w: nn.avg_pool1d(x, 3, 2, 1),
    "adaptive_avg_pool1d": lambda nn, x, w: nn.adaptive_avg_pool1d(x, 7),
    "adaptive_max_pool1d": lambda nn, x, w: nn.adaptive_max_pool1d(x, 7),
    "linear interpolate": lambda nn, x, w: nn.interpolate(x, 57, mode="linear"),
    "area interpolate": lambda nn, x, w: nn.interpolate(x, 13, mode="area"),
}


@pytest.mark.parametrize("op", LOCAL_OPS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(lg.float32, 1e-5), (lg.float16, 4e-3)], ids=str)
@pytest.mark.sampled(3)
def test_a_nan_reaches_what_it_does_in_pytorch(compiled_device, op, dtype, tolerance):
    x, w = normal(1, 16, 40, dtype=dtype), normal(16, 16, 3, dtype=dtype)
    x[0, 9, 21] = np.nan
    wanted = LOCAL_OPS[op](F, *(torch.tensor(y.astype("f8")) for y in (x, w)))
    found = lg.jit(lambda x, w: LOCAL_OPS[op](lg.nn, x, w))(x, w)
    assert_same_where_finite([found], [wanted], tolerance)


def test_an_infinite_value_does_not_hide_a_nan_key(device):
    q, k, v = normal(3, 1, 1, 4, 8)
    k[0, 0, 1, 0], v[0, 0, 2, 3] = np.nan, np.inf
    wanted = attention_over_seen_keys(q, k, v, np.tri(4, dtype=bool))
    found = np.asarray(lg.nn.attention(q, k, v, causal=True))
    np.testing.assert_allclose(found, wanted, atol=1e-5)
