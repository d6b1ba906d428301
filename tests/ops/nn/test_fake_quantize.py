"""`fake_quantize`, against PyTorch."""

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, at_once_and_jitted, normal

fake_quantize = lg.nn.fake_quantize
# Twentieths are ties for a scale of a tenth.
X = np.concatenate([normal(4, 3, 50), np.arange(-300, 300, dtype="f").reshape(4, 3, 50) / 20])
SCALES, ZEROS = np.array([0.1, 0.03, 0.7], "f"), np.array([0, 9, 15], np.int32)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_values_are_pytorchs(device, dtype):
    x = X.astype(dtype)
    tensors = map(torch.from_numpy, (x, SCALES, ZEROS))
    wanted = [
        torch.fake_quantize_per_tensor_affine(torch.from_numpy(x), 0.1, 3, -128, 127),
        torch.fake_quantize_per_channel_affine(*tensors, 1, 0, 15),
    ]

    def both(x, *grid):
        return fake_quantize(x, 0.1, 3, -128, 127), fake_quantize(x, *grid, 0, 15, axis=-2)

    for found in at_once_and_jitted(both, x, SCALES, ZEROS):
        for a, b in zip(found, wanted, strict=True):
            np.testing.assert_array_equal(a, b.numpy(), strict=True)


def test_gradients_are_those_of_pytorchs_learnable_op(device):
    arrays, cotangent = (X[:4], SCALES, np.array([0.3, 8.6, 20], "f")), normal(4, 3, 50, seed=1)
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = torch._fake_quantize_learnable_per_channel_affine(*tensors, 1, 0, 15)
    wanted = torch.autograd.grad(y, tensors, torch.from_numpy(cotangent))

    def loss(*operands):
        return (fake_quantize(*operands, 0, 15, axis=1) * cotangent).sum()

    assert_close(lg.jit(lg.grad(loss, (0, 1, 2)))(*arrays), tuple(x.numpy() for x in wanted))


def test_infinities_are_clipped_and_nan_stays(device):
    x = np.array([np.inf, -np.inf, np.nan], "f")
    np.testing.assert_array_equal(fake_quantize(x, 0.5, 1, 0, 7), [3, -0.5, np.nan])
    of_x, of_scale = lg.grad(lambda x, s: fake_quantize(x, s, 1, 0, 7).sum(), (0, 1))(x[:2], 0.5)
    assert (of_x.tolist(), of_scale.item()) == ([0, 0], 5)


@pytest.mark.parametrize(
    ("arguments", "axis", "error", "text"),
    [
        ((0.1, 0, 7, 0), None, lg.ArgumentError, "quant_min, 7, is above"),
        ((0.0, 0, 0, 7), None, lg.ArgumentError, "scale must be above 0"),
        ((0.1, 8, 0, 7), None, lg.OutOfRangeError, "zero_point must be from 0 to 7"),
        ((SCALES, ZEROS, 0, 15), None, lg.ShapeError, "scale"),
        ((SCALES, ZEROS, 0, 15), 2, lg.ShapeError, "scale"),
        ((SCALES, ZEROS, 0, 15), 3, lg.AxisError, "3"),
    ],
)
def test_a_grid_that_makes_no_sense_is_refused(cpu, arguments, axis, error, text):
    with pytest.raises(error, match=text):
        fake_quantize(X, *arguments, axis=axis).tolist()
