import math

import numpy as np
import pytest

import legato as lg
from legato.ops.random import _philox
from tests.support import assert_close, kernel_names

COUNT = 200_000


def test_the_generator_is_philox(device):
    # The first known-answer vector of Random123: a counter and a key of zeros.
    words = _philox(*(lg.asarray(x, lg.uint64) for x in (0, 0, [0, 1, 2, 3])))
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert lg.random.uniform(lg.random.key(0), 4).tolist() == [
        (x >> 8) / 2**24 for x in words.tolist()
    ]


def exact_draws(seed):
    first, second = lg.random.split(lg.random.fold_in(lg.random.key(seed), 7))
    floats = [
        lg.random.uniform(first, (33, 5), t, -2, 7)
        for t in (lg.float16, lg.bfloat16, lg.float32, lg.float64)
    ]
    return (
        second,
        floats,
        lg.random.randint(second, 99, -3, 10**12),
        lg.random.permutation(second, 50),
    )


def test_integers_and_uniforms_have_the_same_bits_everywhere(compiled_device):
    with lg.default_device("reference"):
        wanted = exact_draws(-(2**40))
    assert_close(exact_draws(-(2**40)), wanted, 0)
    assert_close(lg.jit(exact_draws)(-(2**40)), wanted, 0)


def distance(samples, cdf):
    """Kolmogorov and Smirnov's statistic, scaled so that above 2 has a chance of 0.1%."""
    ordered = np.sort(np.asarray(samples, np.float64))
    return (
        np.abs(cdf(ordered) - (np.arange(len(ordered)) + 0.5) / len(ordered)).max()
        * len(ordered) ** 0.5
    )


def test_draws_have_their_distributions(compiled_device):
    keys = lg.random.split(lg.random.key(1), 6)
    assert (
        distance(lg.random.uniform(keys[0], COUNT, minval=2, maxval=5), lambda x: (x - 2) / 3) < 2
    )
    for dtype in (lg.float32, lg.float64):
        assert (
            distance(
                lg.random.normal(keys[1], COUNT, dtype),
                np.vectorize(lambda x: math.erfc(-x / 2**0.5) / 2),
            )
            < 2
        )
    chances = np.float32([0.5, 0, 0.125, 0.375])
    draws = lg.random.categorical(keys[2], lg.log(chances) + 9, shape=COUNT)
    np.testing.assert_allclose(np.bincount(draws) / COUNT, chances, rtol=0.02)
    np.testing.assert_allclose(
        lg.random.bernoulli(keys[3], chances, (COUNT, 4)).mean(0), chances, rtol=0.02
    )
    np.testing.assert_allclose(
        np.bincount(lg.random.randint(keys[4], COUNT, 0, 5)) / COUNT, 0.2, rtol=0.02
    )
    a, b = (np.asarray(lg.random.normal(k, COUNT)) for k in keys[4:])
    assert abs(np.corrcoef([a[1:], b[1:], a[:-1]]) - np.eye(3)).max() < 0.01


def test_bounds_are_kept(device):
    key = lg.random.key(2)
    for dtype in (lg.float16, lg.bfloat16):
        values = lg.random.uniform(key, 20_000, dtype, 100, 101).astype(lg.float32)
        assert 100 == values.min().item() < values.max().item() < 101
    assert set(lg.random.randint(key, 5000, 0, 256, lg.uint8).tolist()) == set(range(256))
    assert lg.random.randint(key, 3, [5, 5, 5], [6, 5, 0]).tolist() == [5, 5, 5]
    assert lg.random.randint(key, 2, 5, 5).tolist() == [5, 5]
    assert len(set(lg.random.randint(key, 9, -(2**63), 2**63).tolist())) == 9
    assert sorted(lg.random.permutation(key, 9).tolist()) == list(range(9))


def test_a_narrow_range_is_even_and_a_vast_one_is_finite(compiled_device):
    key = lg.random.key(4)
    _, counts = np.unique(
        lg.random.uniform(key, COUNT, minval=1e6, maxval=1e6 + 1), return_counts=True
    )
    np.testing.assert_allclose(counts, [COUNT / 16] * 16, rtol=0.05)
    assert (
        distance(lg.random.uniform(key, COUNT, minval=-3e38, maxval=3e38), lambda x: x / 6e38 + 0.5)
        < 2
    )


def test_bounds_from_data_must_fit_the_dtype(device):
    draw = lg.jit(lambda low, high: lg.random.randint(lg.random.key(0), 5000, low, high, lg.int8))
    assert set(draw(-128, 128).tolist()) == set(range(-128, 128))
    assert set(draw(-128, -128).tolist()) == {-128}
    for low, high in ((0, 200), (-129, 0), (0, np.uint64(2**63 + 5))):
        with pytest.raises(lg.Error, match="does not fit in int8"):
            draw(low, high).tolist()


def test_dropout_scales_and_its_gradient_has_the_same_mask(compiled_device):
    key, x = lg.random.key(3), lg.ones(COUNT)
    dropped = lg.nn.dropout(x, 0.2, key=key)
    assert lg.unique_values(dropped).tolist() == [0, 1.25]
    assert dropped.mean().item() == pytest.approx(1, abs=0.01)
    assert_close(
        lg.jit(lg.grad(lambda x, p: lg.nn.dropout(x, p, key=key).sum()))(x, 0.2), dropped, 0
    )
    assert [lg.nn.dropout(x[:2], p, key=key).tolist() for p in (0, 1)] == [[1, 1], [0, 0]]
    specs = lg.Spec((4096, 384)), lg.Spec([2], lg.uint32)
    assert kernel_names(lambda x, k: x + lg.nn.dropout(x, 0.1, key=k), *specs) == ["map"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: lg.random.normal(0, 3), "takes one key"),
        (lambda k: lg.random.normal(lg.random.split(k), 3), "use lg.vmap"),
        (lambda k: lg.random.key(1.5), "one integer"),
        (lambda k: lg.random.uniform(k, 3, lg.int32), "gives floats"),
        (lambda k: lg.random.uniform(k, 3, minval=lg.zeros((2, 3))), "must have shape"),
        (lambda k: lg.random.randint(k, 3, 0, 300, lg.uint8), "does not fit"),
        (lambda k: lg.random.uniform(k, 3, lg.float16, 0, 1e5), "does not fit"),
        (lambda k: lg.jit(lg.random.permutation)(k, 3), "static_argnames"),
        (lambda k: lg.random.randint(k, 3, 0, 2.5), "must be integers"),
        (lambda k: lg.nn.dropout(lg.ones(2), 1.5, key=k), "from 0 to 1"),
    ],
)
def test_a_misuse_is_a_clear_error(cpu, call, message):
    with pytest.raises(lg.Error, match=message):
        call(lg.random.key(0))
