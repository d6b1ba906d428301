"""`fp8_matmul`, against the same steps in NumPy."""

import numpy as np
import pytest

import legato as lg
from legato.ops.linalg.fp8_matmul import fp8_matmul
from tests.support import assert_close, normal

E4M3 = lg.float8_e4m3fn


def weight(n, k, groups, seed=0):
    scales = np.exp(normal(n, groups, 1, seed=seed + 1)) / np.float32(100 * k**0.5)
    return (normal(n, k, seed=seed) * 60).astype(E4M3), scales


def dequantized(qweight, scales):
    return qweight.astype(np.float64) * scales[..., 0].repeat(
        qweight.shape[1] // scales.shape[1], 1
    )


def rounded(x):
    wide = x.astype(np.float32)
    amax = np.abs(wide).max(-1, keepdims=True)
    return (wide * (np.float32(448) / amax)).astype(E4M3).astype(np.float64) * amax / 448


@pytest.mark.parametrize(("dtype", "groups"), [(lg.bfloat16, 1), (lg.float16, 3), (lg.float32, 4)])
def test_it_multiplies_the_rounded_rows_by_the_scaled_weights(device, dtype, groups):
    x, bias, w = normal(2, 9, 384, dtype=dtype), normal(21, dtype=dtype), weight(21, 384, groups)
    wanted = rounded(x) @ dequantized(*w).T + bias.astype(np.float64)
    assert_close(lg.jit(fp8_matmul)(x, *w, bias), wanted.astype(dtype))


def test_rows_that_are_zero_extreme_or_not_finite_leave_the_others_alone(device):
    x, w = normal(8, 128, dtype=lg.bfloat16), weight(16, 128, 1)
    x[0], x[1, 5], x[2, 7], x[3], x[4] = 0, np.inf, np.nan, x[3] * 2.0**120, x[4] * 2.0**-100
    x[5] = 2.0**-130
    found = np.asarray(lg.jit(fp8_matmul)(x, *w))
    assert not found[0].any()
    assert np.isnan(found[1:3].astype(np.float32)).all()
    assert np.abs(found[5].astype(np.float32)).max() < 2.0**-120
    for row in (3, 4, 6, 7):
        assert_close(found[row], (rounded(x[row]) @ dequantized(*w).T).astype(x.dtype))


def test_the_gradient_passes_straight_through_the_rounding(device):
    x, bias, (qweight, scales) = normal(5, 256), normal(12), weight(12, 256, 2)
    cotangent = normal(5, 12, seed=3)

    def loss(x, scales, bias):
        return (fp8_matmul(x, lg.asarray(qweight), scales, bias) * cotangent).sum()

    of_weight = cotangent.T @ rounded(x) * qweight.astype(np.float64)
    of_scales = of_weight.reshape(12, 2, 128).sum(-1, keepdims=True)
    wanted = cotangent @ dequantized(qweight, scales), of_scales, cotangent.sum(0)
    found = lg.jit(lg.grad(loss, (0, 1, 2)))(x, scales, bias)
    assert_close(found, tuple(y.astype(np.float32) for y in wanted))


def test_operands_that_do_not_fit_are_refused(cpu):
    x, (qweight, scales) = lg.asarray(normal(3, 32)), map(lg.asarray, weight(8, 32, 1))
    with pytest.raises(lg.DTypeError, match="must be float8_e4m3fn, not float8_e5m2"):
        fp8_matmul(x, qweight.astype(lg.float8_e5m2), scales)
    with pytest.raises(lg.ShapeError, match="16 features but the weight expects 32"):
        fp8_matmul(x[:, :16], qweight, scales)
    with pytest.raises(lg.ShapeError, match="rows of 32 are not 3 equal groups"):
        fp8_matmul(x, qweight, lg.ones((8, 3, 1)))
