"""fp16 and bf16, which the array API standard does not have, in its functions."""

import numpy as np
import pytest

import legato as lg

FP16_AND_BF16 = pytest.mark.parametrize("half", [lg.float16, lg.bfloat16], ids=str)


@FP16_AND_BF16
def test_the_neighbours_of_every_16_bit_value_are_one_bit_pattern_away(device, half):
    infinity, sign = int(np.array(np.inf, half).view(np.uint16)), 0x8000
    bits = np.arange(infinity + 1, dtype=np.uint16)
    up, down = np.minimum(bits + 1, infinity), np.where(bits, bits - 1, sign + 1)
    x = np.stack([bits, bits ^ sign]).view(half)
    towards = np.array([[[np.inf], [-np.inf]], [[-np.inf], [np.inf]]], half)
    actual = np.asarray(lg.nextafter(x, towards)).view(np.uint16)
    np.testing.assert_array_equal(actual, [[up, up ^ sign], [down, down ^ sign]])


@FP16_AND_BF16
def test_nextafter_gives_the_second_of_equal_values_and_passes_nan_on(device, half):
    a, b = np.array([[0.0, -0.0, 1, np.nan, 1], [-0.0, 0.0, 1, 1, np.nan]], half)
    result = lg.nextafter(a, b)
    np.testing.assert_array_equal(result.astype(float), [0, 0, 1, np.nan, np.nan])
    assert lg.signbit(result).tolist()[:3] == [True, False, False]


@pytest.mark.parametrize(
    ("half", "eps", "largest", "smallest"),
    [(lg.float16, 2**-10, 65504, 2**-14), (lg.bfloat16, 2**-7, 255 * 2.0**120, 2**-126)],
    ids=str,
)
def test_a_16_bit_type_is_a_real_float_with_its_own_limits(half, eps, largest, smallest):
    info = lg.finfo(half)
    assert (info.bits, info.dtype, info.eps, info.smallest_normal) == (16, half, eps, smallest)
    assert (info.min, info.max) == (-largest, largest)
    assert lg.isdtype(half, "real floating")
    assert not lg.isdtype(half, ("integral", "complex floating"))
    targets = (lg.int64, lg.float16, lg.bfloat16, lg.float32, lg.complex64)
    assert [to for to in targets if lg.can_cast(half, to)] == [half, lg.float32, lg.complex64]
