"""`QuantizedWeight` and `quantized_matmul` mean `values * scales + minima`, on every device."""

import numpy as np
import pytest

import legato as lg
from legato import nn
from tests.quantized_weights import FORMATS, assert_near, random_weight
from tests.support import assert_close, normal


@pytest.mark.parametrize("format", FORMATS)
def test_packing_loses_nothing_whatever_the_length_of_a_row(format):
    with lg.default_device("reference"):
        for k in (256, 100):
            weight, expected = random_weight(format, 5, k, lg.float32)
            assert weight.shape == (5, k)
            assert_close(weight.dequantize(), expected.astype(np.float32), 1e-6)


def test_int4_takes_half_a_byte_a_weight():
    weight, _ = random_weight("int4/128", 8, 256, lg.bfloat16)
    assert sum(x.size * x.dtype.itemsize for x in lg.tree.leaves(weight)) == 8 * (128 + 2 * 4)


@pytest.mark.parametrize("format", ["int4/32", "int8/row", "fp8/128"])
def test_a_matmul_takes_any_leading_axes_and_a_bias(device, format):
    (weight, values), bias = random_weight(format, 9, 100, lg.float32), normal(9)
    for x in (normal(100), normal(2, 3, 100), normal(0, 100)):
        expected = (x @ values.T + bias).astype(np.float32)
        assert_close(nn.quantized_matmul(x, weight, bias), expected)


def test_an_embedding_unpacks_the_rows_that_it_is_asked_for(device):
    (weight, values), rows = random_weight("int4/32", 9, 64, lg.float32), np.array([[8, 0], [3, 3]])
    assert_close(lg.jit(nn.QuantizedEmbedding(weight))(rows), values[rows].astype(np.float32))


def test_it_has_a_gradient_and_a_batch_rule(compiled_device):
    (weight, values), x = random_weight("int4/32", 9, 64, lg.float32), normal(4, 3, 64)
    gradient = lg.grad(lambda x: (nn.quantized_matmul(x, weight) ** 2).sum())
    assert_close(lg.jit(lg.vmap(gradient))(x), (2 * x @ values.T @ values).astype(np.float32))


def test_under_autocast_the_result_stays_float32(device):
    (weight, values), x = random_weight("int4/32", 9, 64, lg.float32), normal(3, 64)
    result = lg.autocast(nn.quantized_matmul, lg.float16)(x, weight)
    assert_close(result, (x @ values.T).astype(np.float32), 4e-3)


def test_a_float8_nan_spoils_its_own_column_alone(device):
    values = np.ones((3, 64), lg.float8_e4m3fn)
    values[1, 40] = np.nan
    weight = nn.QuantizedWeight.pack(values, np.ones((3, 2), np.float32), bits=8, dtype=lg.float16)
    result = nn.quantized_matmul(np.ones((2, 64), np.float16), weight)
    assert_close(result, np.array([[64, np.nan, 64]] * 2, np.float16))


def test_a_saved_program_keeps_its_weights_packed(compiled_device, tmp_path):
    (weight, values), x = (
        random_weight("int4/128", 512, 512, lg.float16),
        normal(2, 512, dtype=lg.float16),
    )
    lg.jit(nn.QuantizedLinear(weight)).compile(x).save(tmp_path / "program")
    assert (tmp_path / "program").stat().st_size < 512 * 512
    assert_near(lg.load(tmp_path / "program")(x), x @ values.T)


@pytest.mark.parametrize(
    ("values", "scales", "options", "message"),
    [
        (np.int8, (2, 2), {"bits": 5}, "bits must be 4 or 8"),
        (np.uint8, (2, 2), {"bits": 8}, "must be int8 or float8, not uint8"),
        (np.float32, (2, 2), {"bits": 4}, "must be integers"),
        (np.int8, (3, 2), {"bits": 4}, r"need scales and minima of \[..., out, groups\]"),
        (np.int8, (2, 2), {"bits": 4, "group_size": 16}, "rows of 64 are not 2 groups of 16"),
        (np.int8, (2, 2), {"bits": 4, "group_size": 64 / 2}, "group_size must be an integer"),
        (np.int8, (2, 2), {"bits": 4, "dtype": lg.int32}, "dtype must be a float"),
    ],
)
def test_pack_says_what_is_wrong(values, scales, options, message):
    with pytest.raises(lg.Error, match=message):
        options = {"dtype": lg.float32, **options}
        nn.QuantizedWeight.pack(np.zeros((2, 64), values), np.ones(scales, np.float32), **options)


@pytest.mark.parametrize("value", [-1, 16])
def test_an_int4_out_of_range_is_refused(value):
    with pytest.raises(lg.ArgumentError, match="from 0 to 15"):
        nn.QuantizedWeight.pack(np.full((1, 32), value), [[1.0]], bits=4, dtype=lg.float32)


def test_a_matmul_says_what_is_wrong():
    weight, _ = random_weight("int4/32", 9, 60, lg.float32)
    with pytest.raises(lg.ShapeError, match="x has 64 features but the weight expects 60"):
        nn.quantized_matmul(normal(64), weight)
    with pytest.raises(lg.DTypeError, match="takes a QuantizedWeight"):
        nn.quantized_matmul(normal(60), normal(9, 60))
