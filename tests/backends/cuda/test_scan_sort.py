"""Sorts, top-k and scans at the sizes where the GPU's kernels and their layouts change."""

import numpy as np
import pytest

import legato as lg
from legato.ops.core.apply import apply
from legato.ops.reduce.cumulative import prefix_p
from tests.ops.test_sorting import tied
from tests.support import assert_close, kernel_names, normal


def descending_order(x):
    """Stable, with NaN first: the ascending order of the reversed row, reversed."""
    wide = x.astype(np.float32) if x.dtype == lg.bfloat16 else x
    return x.shape[-1] - 1 - np.argsort(wide[..., ::-1], stable=True)[..., ::-1]


def assert_sorted(values, order, x, wanted):
    assert_close(order, wanted)
    assert np.asarray(values).tobytes() == np.take_along_axis(x, wanted, -1).tobytes()


@pytest.mark.parametrize("dtype", [lg.bool, lg.int8, lg.bfloat16, lg.float32, lg.float64], ids=str)
def test_sorts_keep_the_order_of_equals_and_every_bit(any_gpu, dtype):
    shapes = [(700, 5), (9, 200), (600, 129), (3, 1000), (2, 4096), (3, 4097), (1, 900_001)]
    arrays = [
        tied(*shape).astype(dtype)
        if lg.isdtype(dtype, "real floating")
        else (normal(*shape) * 9).astype(np.int8).astype(dtype)
        for shape in shapes
    ]
    both = lg.jit(
        lambda xs: [(lg.sort(x, descending=True), lg.argsort(x, descending=True)) for x in xs]
    )
    for x, found in zip(arrays, both(arrays), strict=True):
        assert_sorted(*found, x, descending_order(x))


@pytest.mark.parametrize("dtype", [lg.float16, lg.float32, lg.int64], ids=str)
def test_top_k_is_the_start_of_the_sorted_row(any_gpu, dtype):
    cases = [(900, 129, 8), (3, 8192, 50), (80, 20_001, 5), (1, 700_000, 3000), (2, 30_000, 9000)]
    arrays = [tied(rows, length, dtype=dtype) for rows, length, _ in cases]
    arrays[2][1] = 0
    tops = lg.jit(lambda xs: [lg.top_k(x, k) for x, (*_, k) in zip(xs, cases, strict=True)])
    for x, (*_, k), found in zip(arrays, cases, tops(arrays), strict=True):
        assert_sorted(*found, x, descending_order(x)[:, :k])


def test_a_loop_can_sort_and_take_the_top_of_a_vocabulary(gpu):
    def step(state):
        n, x, _ = state
        best = lg.top_k(x, 4)[1]
        return n + 1, x.at[lg.arange(2)[:, None], best].set(-lg.inf), lg.argsort(x)[:, -1]

    x = normal(2, 50_257)
    start = lg.asarray(0), x, np.zeros(2, np.int64)
    *_, last = lg.jit(lambda state: lg.while_loop(lambda s: s[0] < 3, step, state))(start)
    assert_close(last, descending_order(x)[:, 8])


SCANS = [(900, 3, 1), (70, 24, 1), (5, 1001, 1), (300, 5000, 1), (2, 70_001, 1), (1, 1 << 21, 1)]
SCANS += [(9, 40, 1), (2, 9000, 1)]
SCANS += [(2, 9000, 3), (3, 3001, 9), (1, 700, 300), (40, 5, 9000)]


@pytest.mark.parametrize("dtype", [lg.bfloat16, lg.int64], ids=str)
def test_sums_of_few_long_lines_many_short_ones_and_columns(any_gpu, dtype):
    arrays = [(normal(*shape) * 2).round().astype(dtype) for shape in SCANS]
    sums = lg.jit(lambda xs: [lg.cumulative_sum(x, axis=1) for x in xs])(arrays)
    assert_close(
        sums, [x.astype(np.int64).cumsum(1).astype(np.float32).astype(dtype) for x in arrays], 0
    )


@pytest.mark.parametrize("dtype", [lg.float32, lg.float64, lg.complex64], ids=str)
@pytest.mark.parametrize("shape", [(1, 1 << 20, 1), (33, 1001, 1), (1, 5000, 20)], ids=str)
def test_products_and_their_gradients_stay_accurate(gpu, dtype, shape):
    x, g = (1 + normal(*shape) / 2 / shape[1] ** 0.5).astype(dtype), normal(*shape).astype(dtype)
    wide = x.astype(np.result_type(dtype, np.float64))
    wanted = wide.cumprod(1)
    gradient = (wanted * g)[:, ::-1].cumsum(1)[:, ::-1] / wide

    def with_gradient(x, g):
        result, pull_back = lg.vjp(lambda x: lg.cumulative_prod(x, axis=1), x)
        return result, *pull_back(g)

    tolerance = 1e-9 if dtype == lg.float64 else 1e-6
    assert_close(
        lg.jit(with_gradient)(x, g), (wanted.astype(dtype), gradient.astype(dtype)), tolerance
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64], ids=lambda t: t.__name__)
def test_zeros_infinities_and_nan_reach_the_end_of_a_long_product(gpu, dtype):
    x = np.ones((5, 60_000), dtype)
    x[:, 100] = [0, np.inf, np.nan, -0.0, 0]
    x[0, 101:], x[1, 101:], x[4, 50_000] = 1e30, 1e-30, np.inf
    with np.errstate(invalid="ignore"):
        wanted = x.cumprod(1)
    found = lg.jit(lambda x: lg.cumulative_prod(x, axis=1))(x)
    assert_close(found, wanted, 0)
    assert np.signbit(np.asarray(found)[3, -1])


@pytest.mark.parametrize("shape", [(5, 1000), (2, 70_001), (3, 3001, 9)], ids=str)
def test_a_scan_stores_its_result_backwards(gpu, shape):
    def function(x):
        return lg.cumulative_sum(x[:, ::-1], axis=1)[::-1, ::-1] + x

    x = (normal(*shape) * 9).astype(np.int64)
    wanted = x[:, ::-1].cumsum(1)[::-1, ::-1] + x
    assert_close(lg.jit(function, donate_argnames="x")(lg.asarray(x)), wanted)
    assert_close(lg.jit(function).compile(lg.Spec(list("abc"[: x.ndim]), lg.int64))(x), wanted)


@pytest.mark.parametrize("inner", [1, 20])
def test_a_segmented_scan_starts_again_at_each_key_across_pieces(gpu, inner):
    x, keys = (normal(1, 40_000, inner) * 9).astype(np.int32), np.arange(40_000)[None] ** 2 // 10**8
    parts = np.split(x, np.flatnonzero(np.diff(keys[0])) + 1, 1)
    wanted = np.concatenate([part.cumsum(1, np.int32) for part in parts], 1)
    assert_close(lg.jit(lambda x, keys: apply(prefix_p, x, keys, kind="sum"))(x, keys), wanted)


@pytest.mark.parametrize(
    ("function", "shape", "names"),
    [
        (lambda x: (lg.sort(x), lg.argsort(x)), [9, 4096], ["bitonic_sort"]),
        (lambda x: (lg.sort(x), lg.argsort(x)), [9, 4097], ["radix_count", "radix_sort"] * 2),
        (lambda x: lg.top_k(x / 2, 5), [4, 151_936], ["radix_select", "bitonic_sort"]),
        (lambda x: lg.cumulative_prod(x * 2, axis=1) + 1, [999, 9999], ["prefix"]),
        (lg.grad(lambda x: (lg.cumulative_sum(x, axis=1) ** 2).sum()), [9, 99], ["prefix"] * 2),
        (lg.cumulative_sum, [1 << 20], ["prefix", "prefix"]),
    ],
)
def test_values_and_positions_and_what_is_around_them_share_the_launches(function, shape, names):
    assert kernel_names(function, lg.Spec(shape, lg.float16)) == names
