"""Sorts, prefix scans and triangular solves at sizes that take every path of their kernels."""

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, normal

LENGTHS = (0, 1, 2, 31, 33, 257, 2048, 2049, 4096, 4097, 12289, 70001)


def tied(*shape, dtype=np.float32):
    x = (normal(*shape) * 50).round().astype(dtype)
    if x.dtype.kind != "i" and x.size > 8:
        x.flat[:7] = [np.nan, -0.0, np.inf, 0.0, -np.nan, -np.inf, -0.0]
    return x


@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, np.int64, np.float16], ids=lambda t: t.__name__
)
def test_a_sort_of_any_length_is_stable(compiled_device, dtype):
    program = lg.jit(lambda x: (lg.argsort(x), lg.sort(x))).compile(lg.Spec(["rows", "n"], dtype))
    for length in LENGTHS:
        x = tied(3 if length > 300 else 301, length, dtype=dtype)
        order, values = program(x)
        assert_close(order, np.argsort(x, stable=True))
        assert np.asarray(values).tobytes() == np.sort(x, stable=True).tobytes()


@pytest.mark.parametrize("length", [5, 300, 4096, 151_936])
def test_top_k_takes_the_earliest_of_equals(compiled_device, length):
    x = tied(2, length)
    wanted = torch.tensor(x).sort(descending=True, stable=True)
    for k in (0, 1, min(50, length), min(2000, length)):
        for dynamic in ({}, {"x": {1: "n"}}):
            found = lg.jit(lambda x, k=k: lg.top_k(x, k), dynamic=dynamic)(x)
            assert_close(found, tuple(y[:, :k].numpy() for y in wanted), 0)
    with pytest.raises(ValueError, match=f"the axis has {length} elements"):
        lg.top_k(x, length + 1)


def test_running_sums_of_any_shape(compiled_device):
    along = lg.jit(
        lambda x: [lg.cumulative_sum(x, axis=a) for a in (0, 1)], dynamic={"x": {0: "m", 1: "n"}}
    )
    for shape in [(2, n) for n in LENGTHS] + [(n, 3) for n in LENGTHS] + [(700, 300)]:
        x = (normal(*shape) * 99).astype(np.int64)
        assert_close(along(x), [x.cumsum(0), x.cumsum(1)])
    x = normal(1_000_003) + 1
    assert_close(lg.jit(lg.cumulative_sum)(x), x.astype(np.float64).cumsum().astype(np.float32))


@pytest.mark.parametrize(
    ("batch", "n", "m"), [((), 200, 1), ((3,), 64, 33), ((300,), 40, 40), ((2,), 0, 3)]
)
@pytest.mark.parametrize("lower", [False, True])
def test_solve_triangular_reads_only_its_triangle(device, batch, n, m, lower):
    a, b = (
        normal(*batch, n, n, dtype=np.float64) / 9 + np.eye(n) * 2,
        normal(*batch, n, m, dtype=np.float64),
    )
    triangle = np.tril(a) if lower else np.triu(a)
    junk = np.where(triangle == 0, np.nan, a)
    assert_close(lg.linalg.solve_triangular(junk, b, lower=lower), np.linalg.solve(triangle, b))
    assert_close(lg.linalg.solve_triangular(junk, b, "T", lower), np.linalg.solve(triangle.mT, b))


def test_a_cumulative_product_overflows_only_where_a_prefix_does(device):
    for line in ([0.0] + [10.0] * 9999, [1e30, 1e-30, 1e-30, 1e30] * 200):
        for x in (np.float32(line), np.tile(np.float32(line)[:, None], 8)):
            assert_close(lg.cumulative_prod(x, axis=0), x.cumprod(0), 1e-4)
    assert np.signbit(lg.cumulative_sum(np.float32([-0.0, -0.0]))).all()


@pytest.mark.parametrize(
    ("axis", "keepdims"), [(None, False), (0, True), (-1, False), ((2, 0), True)]
)
def test_median_is_numpys(device, axis, keepdims):
    x = np.random.default_rng(0).standard_normal((3, 4, 6)).astype("f4")
    x[0, 0, 0], x[2, 3, :4] = -np.inf, np.inf
    x[1, 1, 1] = 0 if axis is None else np.nan
    assert_close(lg.median(x, axis, keepdims=keepdims), np.median(x, axis, keepdims=keepdims), 0)


def test_one_program_finds_the_median_and_its_gradient_at_every_length(device):
    program = lg.jit(lg.value_and_grad(lg.median)).compile(lg.Spec(["n"]))
    for x, median, gradient in (
        ([], np.nan, []),
        ([1e-45], 1e-45, [1]),
        ([3e38, 3e38], 3e38, [0.5, 0.5]),
        ([7, 1, 2], 2, [0, 0, 1]),
        ([7, 1, 9, 2], 4.5, [0.5, 0, 0, 0.5]),
    ):
        assert_close(program(np.float32(x)), (np.float32(median), np.float32(gradient)), 0)


def test_the_median_of_integers_is_float32(device):
    assert_close(lg.median(np.int8([127, 126])), np.float32(126.5))
