"""Attention's dropout, packed sequences, page tables, biases, and float32 on tensor cores."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.backends.cuda.test_attention import with_gradients
from tests.support import assert_close, kernel_names, normal


def arrays(*shapes, dtype):
    return [normal(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def pytorchs(function, *given):
    """The result and the gradients in float64. The last array is the cotangent."""
    *inputs, cotangent = (torch.tensor(x.astype("f8"), requires_grad=True) for x in given)
    result = function(*inputs)
    return [x.detach().numpy() for x in (result, *torch.autograd.grad(result, inputs, cotangent))]


def like(found, dtype):
    return [x.astype(dtype) for x in found]


def causal_sdpa(q, k, v):
    """With the last query at the last key."""
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)


def kept_on_the_cpu(batch, heads, queries, keys, dropout):
    """With equal scores and the identity as the values, a result shows the weights."""
    q, k = np.zeros((batch, heads, queries, 1), "f4"), np.zeros((batch, heads, keys, 1), "f4")
    v = np.broadcast_to(np.eye(keys, dtype="f4"), (batch, heads, keys, keys))
    f = lg.jit(
        lambda *x: lg.nn.attention(*x, dropout=dropout, key=lg.random.key(5)), device="reference"
    )
    return np.asarray(f(q, k, v)) * keys


def test_dropout_keeps_its_share_of_the_weights_independently():
    weights = kept_on_the_cpu(2, 2, 96, 96, 0.3)
    kept = weights > 0
    np.testing.assert_allclose(weights[kept], 1 / 0.7, 1e-6)
    assert abs(kept.mean() - 0.7) < 0.01
    for axis, shift in [(0, 1), (1, 1), *itertools.product((2, 3), (1, 2, 8, 16))]:
        assert abs((kept & np.roll(kept, shift, axis)).mean() - 0.49) < 0.015
    assert not kept_on_the_cpu(1, 1, 5, 5, 1.0).any()


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [(37, 50, np.float32), pytest.param(150, 333, np.float16, marks=pytest.mark.gpu)],
)
def test_dropout_drops_the_same_weights_everywhere(compiled_device, queries, keys, dtype):
    of_q, of_k = (2, 4, queries, 32), (2, 2, keys, 32)
    given = arrays(of_q, of_k, of_k, of_q, dtype=dtype)
    behind = keys - queries + np.arange(queries)[:, None] - np.arange(keys)
    kept = torch.tensor(kept_on_the_cpu(2, 4, queries, keys, 0.2))

    def spelled_out(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores = (q @ k.mT / math.sqrt(32)).masked_fill(torch.tensor(abs(behind) >= 30), -math.inf)
        return scores.softmax(-1) * kept @ v

    f = lg.jit(lambda key, *x: with_gradients(*x, window=30, dropout=0.2, key=key))
    assert_close(f(lg.random.key(5), *given), like(pytorchs(spelled_out, *given), dtype))


@pytest.mark.parametrize(
    ("queries", "keys", "dtype"),
    [
        ([3, 0, 9], [5, 2, 9], np.float32),
        pytest.param(
            [70, 1, 0, 130, 64] * 8, [70, 200, 3, 131, 64] * 8, np.float16, marks=pytest.mark.gpu
        ),
    ],
)
def test_packed_sequences_attend_each_to_itself(compiled_device, queries, keys, dtype):
    of_q, of_k = (1, 4, sum(queries), 64), (1, 2, sum(keys), 64)
    given = arrays(of_q, of_k, of_k, of_q, dtype=dtype)

    def one_by_one(q, k, v):
        parts = zip(q.split(queries, 2), k.split(keys, 2), v.split(keys, 2), strict=True)
        return torch.cat([causal_sdpa(*x) for x in parts], 2)

    bounds = tuple(np.cumsum([0, *lengths], dtype="i4") for lengths in (queries, keys))
    f = lg.jit(lambda bounds, *x: with_gradients(*x, causal=True, cu_seqlens=bounds))
    assert_close(f(bounds, *given), like(pytorchs(one_by_one, *given), dtype))


def test_packed_sequences_have_the_dropout_of_a_batch(compiled_device):
    q, k, v = arrays(*[(3, 2, 21, 16)] * 3, dtype=np.float16)

    def f(key, bounds, *qkv):
        packed = (x.transpose(1, 0, 2, 3).reshape(1, 2, 63, 16) for x in qkv)
        found = lg.nn.attention(*packed, dropout=0.5, key=key, cu_seqlens=bounds)
        wanted = lg.nn.attention(*qkv, dropout=0.5, key=key)
        return found.reshape(2, 3, 21, 16).transpose(1, 0, 2, 3), wanted

    assert_close(*lg.jit(f)(lg.random.key(1), np.arange(4) * 21, q, k, v))


@pytest.mark.parametrize(
    ("queries", "lengths", "page_size", "dtype"),
    [
        (2, [7, 2, 11], 4, np.float32),
        ([1, 0, 5], [7, 2, 11], 4, np.float16),
        pytest.param(1, [700, 1, 333], 16, np.float16, marks=pytest.mark.gpu),
        pytest.param(2, [20_000], 24, lg.bfloat16, marks=pytest.mark.gpu),
        pytest.param(50, [700, 50, 333], 32, np.float16, marks=pytest.mark.gpu),
        pytest.param([1, 200, 1, 37], [900, 200, 1, 333], 16, lg.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_a_page_table_says_where_the_keys_are(compiled_device, queries, lengths, page_size, dtype):
    is_packed, width = isinstance(queries, list), max(lengths) // page_size + 2
    of_q = (1, 4, sum(queries), 64) if is_packed else (len(lengths), 4, queries, 64)
    of_k = (len(lengths) * width, 1, page_size, 64)
    given = arrays(of_q, of_k, of_k, of_q, dtype=dtype)
    table = np.random.default_rng(0).permutation(of_k[0]).reshape(-1, width)

    def one_by_one(q, *caches):
        found = []
        for n, rows in enumerate(q.split(queries, 2) if is_packed else q.split(1)):
            kv = (x[table[n]].reshape(1, 1, -1, 64)[:, :, : lengths[n]] for x in caches)
            found.append(causal_sdpa(rows, *kv))
        return torch.cat(found, 2 if is_packed else 0)

    wanted = like(pytorchs(one_by_one, *given), dtype)
    # Neither what is beyond a row's length nor where the table says that is must matter.
    for n, length in enumerate(lengths):
        for cache in given[1:3]:
            cache[table[n, length // page_size], :, length % page_size :] = np.nan
        table[n, -(-length // page_size) :] = -7
    options = {"page_table": table, "kv_length": np.array(lengths)}
    options |= {"cu_seqlens": np.cumsum([0, *queries])} if is_packed else {}

    f = lg.jit(lambda options, *x: lg.nn.attention(*x, causal=True, **options))
    assert_close(f(options, *given[:3]), wanted[0])
    if page_size == 4:
        f = lg.jit(lambda options, *x: with_gradients(*x, causal=True, **options))
        assert_close(f(options, *given), wanted)


@pytest.mark.parametrize(
    ("queries", "window", "page_size", "dtype"),
    [
        (1, 9, 4, np.float32),
        (3, 6, 4, np.float32),
        pytest.param(1, 100, 32, np.float16, marks=pytest.mark.gpu),
        pytest.param(2, 1500, 32, lg.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_a_window_over_pages_reads_only_its_keys(
    compiled_device, queries, window, page_size, dtype
):
    width = 3 * window // page_size
    lengths = [queries, window, window + 1, 2 * window + 3, width * page_size]
    of_k = (len(lengths) * width, 1, page_size, 64)
    q, *caches = arrays((len(lengths), 4, queries, 64), of_k, of_k, dtype=dtype)
    table = np.random.default_rng(0).permutation(of_k[0]).reshape(-1, width)

    wanted = []
    for n, length in enumerate(lengths):
        kv = (x[table[n]].reshape(1, 1, -1, 64)[:, :, :length] for x in caches)
        behind = torch.arange(length - queries, length)[:, None] - torch.arange(length)
        exact = (torch.tensor(x.astype("f8")) for x in (q[n : n + 1], *kv))
        seen = (behind >= 0) & (behind < window)
        wanted.append(F.scaled_dot_product_attention(*exact, seen, enable_gqa=True).numpy())
        before = np.arange(length - queries + 1 - window)
        for cache in caches:
            cache[table[n, before // page_size], :, before % page_size] = np.nan

    options = {"page_table": table, "kv_length": np.array(lengths)}
    f = lg.jit(lambda options, *x: lg.nn.attention(*x, causal=True, window=window, **options))
    assert_close(f(options, q, *caches), np.concatenate(wanted).astype(dtype))


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"cu_seqlens": [0, 2, 6]}, [[0, 7, 6], [1, 2, 6], [0, 2, 9]], "cu_seqlens must rise"),
        ({"page_table": [[0, 0]]}, [[[0, 1]], [[-1, 0]], [[2**32, 0]]], "names a page"),
    ],
)
def test_a_bad_index_fails_the_call(compiled_device, good, bad, message):
    x, ((name, indices),) = normal(1, 2, 6, 8, dtype=np.float16), good.items()
    f = lg.jit(lambda x, indices: lg.nn.attention(x, x, x, kv_length=7, **{name: indices}))
    for wrong in bad:
        with pytest.raises(IndexError, match=message):
            np.asarray(f(x, np.array(wrong)))
    assert np.isfinite(f(x, np.array(indices))).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": 0.1}, "dropout needs a key"),
        ({"dropout": 1.5}, "dropout must be from 0 to 1"),
        ({"page_table": [[0]]}, "needs kv_length"),
        ({"page_table": [[0.5]], "kv_length": 1}, "page_table must be an integer"),
        ({"page_table": [[0], [0]], "kv_length": 1}, "page_table"),
        ({"cu_seqlens": [0]}, "at least two bounds"),
        ({"cu_seqlens": ([0, 3], [0, 1, 3])}, "the keys' cu_seqlens"),
        ({"cu_seqlens": (None, [0, 9])}, "queries and keys"),
        ({"cu_seqlens": ([0, 3], None)}, "queries and keys"),
        ({"cu_seqlens": [0, 1, 3], "kv_length": [1]}, "kv_length"),
        (
            {"cu_seqlens": [0, 3], "page_table": [[0]], "kv_length": 1, "mask": True},
            "a mask cannot",
        ),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(lg.Error, match=message):
        lg.nn.attention(*[normal(1, 1, 3, 4)] * 3, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 3, 70, 136), (1, 3, 70, 75), (2, 1, 1, 200)])
def test_a_bias_has_its_gradient_where_keys_are_masked_too(any_gpu, shape):
    of_q, of_k = (2, 3, 70, 64), (2, 3, shape[3], 64)
    *given, cotangent = arrays(of_q, of_k, of_k, shape, of_q, dtype=np.float16)
    hidden = torch.ones(70, shape[3], dtype=torch.bool).triu(shape[3] - 69)

    def f(*x):
        result, pull_back = lg.vjp(lambda *x: lg.nn.attention(*x[:3], mask=x[3], causal=True), *x)
        return [result, *pull_back(lg.asarray(cotangent))]

    def theirs(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, torch.where(hidden, -math.inf, bias))

    assert_close(lg.jit(f)(*given), like(pytorchs(theirs, *given, cotangent), np.float16))


def test_a_bias_from_a_table_checks_no_index_beyond_the_last_key(compiled_device):
    q, k, table = arrays((1, 2, 70, 64), (1, 2, 70, 64), (32,), dtype=np.float16)
    buckets = np.random.default_rng(0).integers(0, 32, (1, 2, 70, 70), np.int32)
    attend = lg.jit(lambda q, k, table, at: lg.nn.attention(q, k, k, mask=table[at - 1000]))
    wide = (torch.tensor(x.astype("f8")) for x in (q, k, k, table[buckets]))
    wanted = F.scaled_dot_product_attention(*wide).numpy().astype(np.float16)
    assert_close(attend(q, k, table, buckets + 1000), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(3, 200), (3, 9000), (100, 1500)])
def test_a_value_that_is_not_finite_reaches_only_the_rows_that_attend_to_it(gpu, queries, keys):
    of_k = (1, 1, keys, 128)
    q, k, v = arrays((1, 4, queries, 128), of_k, of_k, dtype=np.float16)
    mask = normal(1, 4, queries, keys) > 0
    wanted = pytorchs(
        lambda *x: F.scaled_dot_product_attention(*x, torch.tensor(mask), enable_gqa=True),
        q,
        k,
        v,
        q,
    )[0]
    for key, channel, value in ((5, 3, np.nan), (keys - 2, 77, np.inf)):
        v[0, 0, key, channel] = value
        wanted[..., channel][mask[..., key]] = value
    found = lg.jit(lambda *x: lg.nn.attention(*x[:3], mask=x[3]))(q, k, v, mask)
    assert_close(found, wanted.astype(np.float16))


def by_fma(q, k, v, cotangent):
    """Attention spelled out in float32, whose matmuls use no tensor cores."""
    result, pull_back = lg.vjp(
        lambda q, k, v: lg.nn.softmax(q @ k.mT * q.shape[3] ** -0.5) @ v, q, k, v
    )
    return [result, *pull_back(cotangent)]


def errors(found, exact):
    pairs = zip(found, exact, strict=True)
    return np.array([np.linalg.norm(np.asarray(x) - y) / np.linalg.norm(y) for x, y in pairs])


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, pytest.param(128, marks=pytest.mark.slow)])
def test_float32_is_as_exact_as_fma_over_its_whole_range(gpu, head_dim):
    given = arrays(*[(2, 4, 500, head_dim)] * 4, dtype=np.float32)
    ours, theirs = lg.jit(with_gradients), lg.jit(by_fma)
    # Powers of two for q, k, v and the cotangent. They reach subnormals, and what is recomputed.
    for powers in [
        (0, 0, 0, 0),
        (2, 1, 0, 0),
        (0, 0, -135, 30),
        (0, 0, 30, -135),
        (0, 0, 110, -20),
        (-120, 120, 0, 0),
        (30, -30, 35, 35),
    ]:
        scaled = [np.ldexp(x, n) for x, n in zip(given, powers, strict=True)]
        exact = pytorchs(F.scaled_dot_product_attention, *scaled)
        found, usual = errors(ours(*scaled), exact), errors(theirs(*scaled), exact)
        # The mean of dP comes from the stored result, so a subnormal one passes on its rounding.
        if powers[2] < -126:
            usual[1:3] = found[0]
        assert (found <= 1.1 * usual).all(), (powers, found, usual)


@pytest.mark.gpu
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_float32_has_the_infinities_and_nans_of_fma(gpu, value):
    ours, theirs = lg.jit(with_gradients), lg.jit(by_fma)
    for operand in range(4):
        given = arrays(*[(1, 2, 70, 64)] * 4, dtype=np.float32)
        given[operand][0, 1, 9, 5] = value
        (found, *gradients), (wanted, *usual) = ours(*given), theirs(*given)
        assert_close(found, wanted)
        # The mean of dP is a sum in another order, in which infinities may meet or not.
        for x, y in zip(map(np.asarray, gradients), map(np.asarray, usual), strict=True):
            assert_close(np.where(np.isfinite(x), x, np.nan), np.where(np.isfinite(y), y, np.nan))


@pytest.mark.parametrize(("dtype", "head_dim"), [(lg.float32, 64), (lg.float16, 37)])
def test_dropout_stores_no_scores_at_any_head_size(dtype, head_dim):
    spec, key = lg.Spec((2, 4, 2048, head_dim), dtype), lg.Spec((2,), lg.uint32)
    names = kernel_names(
        lambda key, *x: with_gradients(*x, dropout=0.1, key=key), key, *[spec] * 4, target="sm_90"
    )
    # Maps pad odd heads to whole vectors.
    assert [x for x in names if x != "map"] == ["attention", *["attention_gradient"] * 2]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [811, 1450, 1621], ids=["2 chunks", "3 chunks", "4 chunks"])
def test_causal_heads_too_large_for_a_kernel_are_pytorchs(gpu, tokens):
    given = arrays(*[(1, heads, tokens, 132) for heads in (8, 2, 2)], dtype=np.float32)
    found = lg.jit(lambda *x: lg.nn.attention(*x, causal=True))(*given)
    assert_close(found, causal_sdpa(*map(torch.from_numpy, given)))


@pytest.mark.gpu
def test_long_heads_that_are_no_whole_vectors_are_pytorchs(gpu):
    of_q, of_k, of_v = (2, 8, 1300, 36), (2, 2, 1250, 36), (2, 2, 1250, 20)
    given = arrays(of_q, of_k, of_v, (*of_q[:3], 20), dtype=np.float16)
    wanted = pytorchs(lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True), *given)
    assert_close(lg.jit(with_gradients)(*given), like(wanted, np.float16))


def test_the_gradient_of_stored_scores_with_dropout_compiles_for_long_keys():
    """One of its kernels is laid out by rows, over a cluster, and yet reduces nothing."""

    def gradients(q, k):
        return with_gradients(q, k, k, q, dropout=0.1, key=lg.random.key(0))

    assert "row_reduce" in kernel_names(
        gradients, lg.Spec([1, 3, "queries", 136]), lg.Spec([1, 1, 40000, 136])
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(120, 120), (205, 205), (40, 750)])
def test_a_few_float32_heads_that_are_split_finely_are_pytorchs(gpu, queries, keys):
    of_q, of_k = (1, 4, queries, 64), (1, 2, keys, 64)
    given = arrays(of_q, of_k, of_k, of_q, dtype=np.float32)
    found = lg.jit(lambda *x: with_gradients(*x, causal=True))(*given)
    assert_close(found, like(pytorchs(causal_sdpa, *given), np.float32))
