import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, normal

FINE = np.full((256, 256), 1 + 2**-12, np.float32)
ONES = np.ones((256, 256), np.float32)


def matmuls(a, b):
    return [
        a @ b,
        lg.nn.linear(a, b, b[0] * 0),
        lg.einsum("ij,jk", a, b),
        lg.nn.conv1d(a[None], b[:, :, None])[0],
    ]


def corners(function):
    return [y[0, 0].item() for y in function(lg.asarray(FINE), lg.asarray(ONES))]


def test_tf32_is_used_only_when_asked_for(gpu):
    for function in (matmuls, lg.jit(matmuls)):
        assert corners(function) == [256.0625] * 4
        with lg.matmul_precision("tf32"):
            assert corners(function) == [256] * 4
            assert corners(lambda a, b: [lg.grad(lambda b: (a @ b).sum())(b)]) == [256]
        assert corners(function) == [256.0625] * 4


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16], ids=str)
def test_autocast_narrows_matmuls_and_changes_no_dtype(device, dtype):
    compiled = lg.jit(matmuls)
    for function in (matmuls, compiled):
        assert corners(lg.autocast(function, dtype)) == [256] * 4
        assert corners(lg.autocast(lg.autocast(function, lg.float32), dtype)) == [256.0625] * 4
    assert {y.dtype for y in lg.autocast(matmuls, dtype)(lg.asarray(FINE), lg.asarray(ONES))} == {
        lg.float32
    }


def test_autocast_leaves_reductions_norms_signal_ops_and_doubles_alone(device):
    def f(x):
        double = x.astype(lg.float64)
        return (
            x.sum(),
            lg.nn.layer_norm(x, x.shape[1]),
            lg.signal.whisper_log_mel(x),
            double @ double.T,
        )

    x = normal(2, 800)
    for function in (f, lg.grad(lambda x: f(x)[2].sum())):
        assert_close(lg.jit(lg.autocast(function, lg.bfloat16))(x), lg.jit(function)(x), 0)


def test_unknown_settings_are_refused():
    with pytest.raises(TypeError, match="float16, bfloat16 or float32"):
        lg.autocast(matmuls, lg.int8)
    with pytest.raises(ValueError, match="tf32"), lg.matmul_precision("fast"):
        pass
