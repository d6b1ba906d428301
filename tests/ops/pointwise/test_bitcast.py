"""`bitcast`, against NumPy's `view`."""

import itertools

import numpy as np
import pytest

import legato as lg

DTYPES = (lg.int8, lg.float8_e4m3fn, lg.bfloat16, lg.int16, lg.float32, lg.int32, lg.float64)


def test_every_pair_of_widths_keeps_every_bit(device):
    data = np.random.default_rng(0).integers(256, size=(512, 8), dtype=np.uint8)
    pairs = list(itertools.product(DTYPES[1::2] + DTYPES[-1:], DTYPES[::2]))
    inputs = [data.view(a) for a, _ in pairs]
    inputs = [
        x.reshape(-1, b.itemsize // a.itemsize) if a.itemsize < b.itemsize else x.reshape(-1)
        for x, (a, b) in zip(inputs, pairs, strict=True)
    ]
    results = lg.jit(lambda xs: [lg.bitcast(x, b) for x, (_, b) in zip(xs, pairs, strict=True)])
    for result, x, (a, b) in zip(results(inputs), inputs, pairs, strict=True):
        pieces = (a.itemsize // b.itemsize,) * (a.itemsize > b.itemsize)
        assert (result.shape, result.dtype) == ((len(x), *pieces), b)
        assert np.asarray(result).tobytes() == data.tobytes()


def test_repeated_eager_calls_give_the_pieces_in_order(cpu):
    for n in range(4):
        assert lg.bitcast(lg.asarray([0x300 + n], lg.int16), lg.uint8).tolist() == [[n, 3]]


def test_no_gradient_passes(cpu):
    gradient = lg.grad(lambda x: (x + lg.bitcast(x, lg.bfloat16)).sum())(np.ones(2, np.float16))
    assert gradient.tolist() == [1, 1]


def test_what_has_no_bits_to_match_is_refused(cpu):
    with pytest.raises(lg.ShapeError, match="needs a last axis of 4, not 3"):
        lg.bitcast(np.zeros(3, np.uint8), lg.float32)
    with pytest.raises(lg.ShapeError, match="not a scalar"):
        lg.bitcast(np.int16(1), lg.float32)
    with pytest.raises(lg.DTypeError, match="integers and real floats"):
        lg.bitcast(np.zeros(3, np.uint8), lg.bool)
