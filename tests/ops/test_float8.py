"""The float8 dtypes, against ml_dtypes and PyTorch."""

import numpy as np
import pytest
import safetensors.torch
import torch

import legato as lg
from tests.support import normal

DTYPES = pytest.mark.parametrize("dtype", [lg.float8_e4m3fn, lg.float8_e5m2], ids=str)
FLOATS = (lg.float8_e4m3fn, lg.float8_e5m2, lg.float16, lg.bfloat16, lg.float32, lg.float64)
MASK = normal(16, 16) > 0


def codes(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def assert_same(actual, expected):
    """Equal bits, except that any NaN stands for any other."""
    actual = np.asarray(actual)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    numbers = ~np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(~np.isnan(actual.astype(np.float32)), numbers)
    assert actual[numbers].tobytes() == expected[numbers].tobytes()


def hard_floats():
    """Every bf16, which includes each tie, and the float32 on either side of it."""
    bits = np.arange(2**16, dtype=np.uint32) << 16
    return np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)


def check_conversions(dtype):
    widen = lg.jit(lambda x: [x.astype(to) for to in FLOATS])
    wide, halves = hard_floats(), np.arange(2**16, dtype=np.uint16).view(np.float16)
    rounded = lg.jit(lambda *xs: [x.astype(dtype) for x in xs])(wide, halves)
    with np.errstate(all="ignore"):
        for result, to in zip(widen(codes(dtype)), FLOATS, strict=True):
            assert_same(result, codes(dtype).astype(np.float32).astype(to))
        assert np.asarray(rounded[0]).tobytes() == wide.astype(dtype).tobytes()
        assert_same(rounded[1], halves.astype(np.float32).astype(dtype))


@DTYPES
def test_conversions_give_the_bits_of_ml_dtypes(dtype, device):
    check_conversions(dtype)


@DTYPES
def test_so_do_those_of_a_gpu_with_no_float8(dtype, any_gpu):
    check_conversions(dtype)


@DTYPES
def test_rounding_is_pytorchs_within_the_range(dtype, cpu):
    x = hard_floats()
    x = x[np.abs(x) <= lg.finfo(dtype).max]
    theirs = torch.from_numpy(x).to(getattr(torch, dtype.name)).view(torch.uint8)
    assert np.asarray(lg.asarray(x).astype(dtype)).tobytes() == theirs.numpy().tobytes()


@DTYPES
def test_moving_elements_keeps_their_bits(dtype, device):
    x, rows = codes(dtype).reshape(16, 16), np.array([3, 15, 7, 3])

    def moves(x, rows):
        written = x.at[rows[1:]].set(x[:3])
        return x.T, x[rows], lg.concat([x, x[::-1]], axis=1), lg.where(MASK, x, x.T), written

    written = x.copy()
    written[rows[1:]] = x[:3]
    wanted = x.T, x[rows], np.concatenate([x, x[::-1]], 1), np.where(MASK, x, x.T), written
    for a, b in zip(lg.jit(moves)(x, rows), wanted, strict=True):
        assert (a.dtype, np.asarray(a).tobytes()) == (dtype, b.tobytes())


@DTYPES
def test_elementwise_ops_and_sums_round_a_float32_result(dtype, device):
    x = normal(5, 40, dtype=dtype)
    wide = x.astype(np.float32)
    squares, total = lg.jit(lambda x: (x * x, x.sum(axis=1)))(x)
    assert_same(squares, (wide * wide).astype(dtype))
    assert_same(total, wide.sum(axis=1).astype(dtype))


@DTYPES
def test_python_numbers_are_not_rounded_to_float8(dtype, device):
    def ops(x, xp=lg):
        return x / 1000, 0.0001 * x, x < 1000, x > -np.inf, x >= 104.5, xp.clip(x, -1000, 1000)

    x = np.array([-448, 0.5, 96, 104, 448], dtype)
    wanted = [y if y.dtype == bool else y.astype(dtype) for y in ops(x.astype(np.float32), np)]
    for results in (ops(lg.asarray(x)), lg.jit(ops)(x)):
        for a, b in zip(results, wanted, strict=True):
            assert_same(a, b)


@DTYPES
def test_padding_is_never_the_maximum(dtype, device):
    x = np.array([[[-448, -448, -3, -5]]], dtype)
    wanted = torch.max_pool1d(torch.from_numpy(x.astype(np.float32)), 3, 1, 1)
    assert_same(lg.nn.max_pool1d(x, 3, 1, 1), wanted.numpy().astype(dtype))


@DTYPES
def test_sorts_and_scatters_take_them(dtype, compiled_device):
    x, rows = normal(5, 300, dtype=dtype), np.array([3, 0, 3])
    x[1, :2] = np.nan, -np.nan
    ordered, added = lg.jit(lambda x, rows: (lg.sort(x), x.at[rows].add(x[:3])))(x, rows)
    wide = x.astype(np.float32)
    np.testing.assert_array_equal(np.asarray(ordered).astype(np.float32), np.sort(wide))
    np.add.at(wide, rows, wide[:3].copy())
    assert_same(added, wide.astype(dtype))


def test_promotion_leads_to_the_narrowest_float_that_holds_both():
    assert lg.result_type(lg.float8_e4m3fn, lg.bfloat16) == lg.bfloat16
    assert lg.result_type(lg.float16, lg.float8_e5m2) == lg.float16
    assert lg.result_type(lg.float8_e4m3fn, lg.float8_e5m2) == lg.float32
    assert lg.result_type(lg.float8_e5m2, lg.int16, 2.0) == lg.float8_e5m2


@pytest.mark.parametrize(
    "function",
    [lambda x: x @ x, lambda x: lg.nextafter(x, x), lambda x: lg.autocast(lg.exp, x.dtype)],
)
def test_ops_that_have_no_float8_form_say_so(function, cpu):
    with pytest.raises(lg.DTypeError, match="float8_e4m3fn"):
        function(lg.asarray(np.ones((4, 4), lg.float8_e4m3fn)))


@DTYPES
def test_finfo_is_pytorchs(dtype):
    ours, theirs = lg.finfo(dtype), torch.finfo(getattr(torch, dtype.name))
    for name in ("bits", "eps", "max", "min", "smallest_normal"):
        assert getattr(ours, name) == getattr(theirs, name)


@DTYPES
def test_pytorch_shares_them_and_reads_our_files(dtype, cpu, tmp_path):
    tensor = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype.name))
    ours = lg.from_dlpack(tensor)
    assert (ours.dtype, np.asarray(ours).tobytes()) == (dtype, codes(dtype).tobytes())
    lg.save_arrays(tmp_path / "x", {"x": ours})
    for back in (torch.from_dlpack(ours), safetensors.torch.load_file(tmp_path / "x")["x"]):
        assert back.dtype == tensor.dtype
        assert torch.equal(back.view(torch.uint8), tensor.view(torch.uint8))


def test_a_saved_program_keeps_float8_weights(cpu, tmp_path):
    table = normal(6, 8, dtype=lg.float8_e4m3fn)
    lg.jit(lambda i: lg.asarray(table)[i]).compile(lg.Spec([2], lg.int64)).save(tmp_path / "p")
    assert_same(lg.load(tmp_path / "p")(np.array([5, 0])), table[[5, 0]])
