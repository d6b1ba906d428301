"""float8, views of bits and fake quantisation under `torch.compile`, against eager PyTorch."""

import pytest
import torch

from tests.torch.support import compiled

SCALES, ZEROS = torch.tensor([0.1, 0.03, 0.7]), torch.tensor([0, 9, 15], dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_rounds_and_overflows_as_in_this_pytorch(dtype):
    def function(x):
        narrow = x.to(dtype)
        return narrow.view(torch.uint8), narrow.to(torch.bfloat16), x.view(torch.int16)

    x = torch.tensor([0.0, 0.3, -1.0625, 448, 470, -1e6, torch.inf, 1e-3])
    torch.testing.assert_close(compiled(function)(x), function(x), rtol=0, atol=0, equal_nan=True)


def test_fake_quantisation_has_eagers_values_and_gradients():
    def function(x, scales, zeros):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15)
            + 2 * torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, 0, 15)
            + 4 * torch.fake_quantize_per_tensor_affine(x, scales[1], zeros[1], 0, 15)
        )

    x = torch.randn(40, 3, requires_grad=True)
    ours, theirs = (f(x, SCALES, ZEROS) for f in (compiled(function), function))
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
