"""Products that share an operand, and the norm before them."""

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, kernel_names, normal


def layer(rows, depth, dtype, norm, widths=(40, 9, 130)):
    """A function with three projections that end differently, and its arguments."""
    weights = [normal(n, depth, seed=n) / depth**0.5 for n in widths]
    arrays = [normal(depth) + 2, normal(depth, seed=1), normal(widths[0]), *weights]
    arrays = [x.astype(dtype) for x in arrays]

    def f(x, cache, position):
        gain, shift, bias, first, second, third = map(lg.asarray, arrays)
        if norm == "layer":
            x = lg.nn.layer_norm(x, depth, gain, shift)
        elif norm == "rms":
            x = lg.nn.rms_norm(x, depth, gain)
        q = lg.nn.gelu(lg.nn.linear(x, first, bias))
        k = lg.nn.linear(x, second)
        return q, lg.dynamic_update_slice(cache, k, (0, position, 0)), lg.nn.linear(x, third)

    x = (normal(rows, 1, depth) + 3).astype(dtype)
    return f, (x, normal(rows, 5, widths[1], dtype=dtype), np.int32(3))


def check(f, arguments, **options):
    assert_close(lg.jit(f, **options)(*arguments), lg.jit(f, device="reference")(*arguments))


@pytest.mark.parametrize(("rows", "norm"), [(1, "layer"), (4, None), (16, "rms"), (64, "layer")])
def test_a_norm_its_projections_and_a_cache_update_are_one_kernel(rows, norm):
    f, arguments = layer(rows, 384, lg.float16, norm)
    assert kernel_names(f, *arguments, donate_argnames="cache") == ["gemv"]


@pytest.mark.parametrize(
    ("rows", "depth", "dtype", "names"),
    [
        (64, 256, lg.float16, ["row_reduce", "gemv"]),
        (65, 256, lg.float16, ["row_reduce", "gemm"]),
        (17, 768, lg.float16, ["row_reduce", "gemm"]),
        (16, 2048, lg.float16, ["row_reduce", "gemm"]),
        (lg.Dim("rows", min=1, max=16), 2048, lg.float16, ["row_reduce", "gemv"]),
        (4096, 768, lg.float16, ["row_reduce", "cublaslt"]),
        (17, 768, lg.float32, ["row_reduce", "cublaslt"]),
    ],
    ids=str,
)
def test_the_rows_and_the_weights_decide_between_gemv_gemm_and_cublaslt(rows, depth, dtype, names):
    def f(x, weight):
        return lg.nn.linear(lg.nn.layer_norm(x, depth), weight)

    assert kernel_names(f, lg.Spec((rows, depth), dtype), lg.Spec((3072, depth), dtype)) == names


@pytest.mark.gpu
@pytest.mark.parametrize("norm", ["layer", "rms", None])
@pytest.mark.parametrize(
    ("rows", "depth", "dtype"),
    [
        (1, 384, lg.float16),
        (1, 4096, lg.bfloat16),
        (2, 33, lg.float16),
        (3, 40, lg.float16),
        (8, 2056, lg.bfloat16),
        (16, 1024, lg.float16),
        (17, 264, lg.float16),
        (64, 768, lg.bfloat16),
        (13, 100, lg.float32),
        (5, 3, lg.float32),
        (1, 1500, lg.float32),
    ],
)
def test_merged_projections_agree_with_the_reference(gpu, rows, depth, dtype, norm):
    check(*layer(rows, depth, dtype, norm), donate_argnames="cache")


@pytest.mark.parametrize(("rows", "most"), [(0, 16), (1, 16), (11, 16), (0, 64), (5, 64), (35, 64)])
def test_a_bounded_dynamic_number_of_rows(gpu, rows, most):
    f, arguments = layer(rows, 264, lg.float16, "rms", widths=(7000, 9, 130))
    axis = {0: lg.Dim("rows", max=most)}
    check(f, arguments, dynamic={"x": axis, "cache": axis})


def test_a_projection_that_another_ones_reader_needs_first(compiled_device):
    def f(x, a, b, c):
        first = lg.tanh(x @ a.T)
        total = lg.cumulative_sum(first, axis=1)
        return (x @ b.T) * total, (x @ c.T) * (x @ b.T), x @ (c * total[0, 0]).T, first

    check(f, [normal(2, 16), *(normal(16, 16, seed=seed) for seed in range(3))])


def attend(weights, x):
    q, k, v = (lg.nn.linear(x, *w).reshape(1, -1, 2, 32).transpose(0, 2, 1, 3) for w in weights)
    return lg.nn.attention(q, k, v)


def projections(dtype):
    w = [(normal(64, 64, seed=seed) / 8).astype(dtype) for seed in range(3)]
    return [(w[0], normal(64, dtype=dtype)), (w[1],), (w[2], normal(64, dtype=dtype, seed=1))]


def test_library_products_with_fixed_weights_are_joined():
    weights, x = projections(lg.float16), lg.Spec((300_000, 64), lg.float16)
    assert kernel_names(lambda x: attend(weights, x), x) == ["cublaslt", "attention"]
    assert kernel_names(attend, weights, x).count("cublaslt") == 3


@pytest.mark.parametrize("dtype", [lg.float16, lg.float32])
def test_joined_products_agree_with_the_reference_inside_a_loop(compiled_device, dtype):
    weights = projections(dtype)

    def f(x):
        return lg.fori_loop(0, 2, lambda _, x: attend(weights, x).reshape(x.shape), x)

    check(f, [normal(100, 64, dtype=dtype)])


def test_many_projections_are_merged_in_fours(compiled_device):
    def f(x, weights):
        return [lg.nn.linear(lg.nn.rms_norm(x, 16), w) for w in weights]

    arguments = normal(1, 16), [normal(n, 16) for n in range(2, 7)]
    assert kernel_names(f, *arguments) == ["gemv"] * 2
    check(f, arguments)


def test_a_projection_to_one_column_joins_the_others(compiled_device):
    def f(x, gate, weight):
        return lg.nn.sigmoid(lg.nn.linear(x, gate)), lg.nn.linear(x, weight)

    arguments = [normal(n, 512, dtype=lg.float16, seed=s) for s, n in enumerate((1, 1, 64))]
    assert kernel_names(f, *arguments) == ["gemv"]
    check(f, arguments)


def test_a_ragged_width_is_not_joined():
    weights = [normal(n, 64) for n in (64, 3, 64)]
    names = kernel_names(lambda x: [-lg.nn.linear(x, w) for w in weights], lg.Spec((99, 64)))
    assert names.count("cublaslt") == 2


def packed_product(x, words, scales, offsets):
    codes = (words[..., None] >> lg.arange(8, dtype=lg.uint32) * 4) & 15
    groups = codes.reshape(*scales.shape, -1).astype(lg.float32)
    weight = (groups * scales[..., None] + offsets[..., None]).astype(x.dtype)
    return lg.nn.linear(x, weight.reshape(words.shape[0], -1))


def packed_arguments(rows, columns, depth, dtype):
    words = np.random.default_rng(0).integers(0, 2**32, (columns, depth // 8), np.uint32)
    return normal(rows, depth, dtype=dtype), words, *normal(2, columns, depth // 32, dtype=dtype)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 7000, 1056, lg.bfloat16),
        (16, 20, 8224, lg.float16),
        (40, 1600, 576, lg.bfloat16),
        (2, 9, 32, lg.float32),
    ],
)
def test_packed_weights_are_unpacked_in_the_load(gpu, sizes):
    check(packed_product, packed_arguments(*sizes))


def test_a_large_product_of_one_row(gpu):
    check(lg.nn.linear, [normal(1, 3592, dtype=lg.float16), normal(1000, 3592, dtype=lg.float16)])


@pytest.mark.parametrize("reads_old_cache", [False, True])
def test_a_cache_update_joins_its_projection_wherever_it_is_written(
    compiled_device, reads_old_cache
):
    def f(x, first, second, cache, position):
        q, v = lg.nn.linear(x, first), lg.nn.linear(x, second)
        y = lg.nn.softmax(q + cache[2] if reads_old_cache else q)
        return y, lg.dynamic_update_slice(cache, v, (position, 0))

    arguments = normal(1, 64), normal(32, 64), normal(32, 64, seed=1), normal(5, 32), np.int32(2)
    names = kernel_names(f, *arguments, donate_argnames="cache")
    assert names == ["gemv", "row_reduce", *["map"] * reads_old_cache]
    check(f, arguments, donate_argnames="cache")
