"""The causal depthwise convolution, against PyTorch's padded one."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.support import assert_close, kernel_names, normal


def in_pytorch(x, weight, bias=None):
    return F.conv1d(F.pad(x, (weight.shape[1] - 1, 0)), weight[:, None], bias, groups=len(weight))


@pytest.mark.parametrize("taps", [1, 4, 20])
def test_any_split_of_a_stream_gives_the_result_of_the_whole(device, taps):
    x, weight, bias = normal(2, 3, 40), normal(3, taps), normal(3)
    step = lg.jit(
        lambda x, state: lg.nn.causal_conv1d(x, weight, bias, state=state),
        dynamic={"x": {0: "batch", 2: "time"}, "state": {0: "batch"}},
    )
    state, pieces = np.zeros((2, 3, taps - 1), np.float32), []
    for piece in np.split(x, [1, 1, 3, 30], axis=2):
        y, state = step(piece, state)
        pieces.append(np.asarray(y))
    wanted = in_pytorch(*map(torch.tensor, (x, weight, bias)))
    assert_close((np.concatenate(pieces, 2), state), (wanted, x[..., 41 - taps :]))


def test_gradients_are_pytorchs(device):
    operands = normal(2, 3, 6), normal(3, 4), normal(3)
    tensors = [torch.tensor(a, requires_grad=True) for a in operands]
    in_pytorch(*tensors).sin().sum().backward()
    gradient = lg.grad(lambda operands: lg.sin(lg.nn.causal_conv1d(*operands)[0]).sum())
    assert_close(lg.jit(gradient)(operands), tuple(a.grad for a in tensors))


def test_16_bit_floats_are_summed_in_float32(device):
    x, weight = np.float16([[[2048, 1, -2048]]]), np.ones((1, 3), np.float16)
    assert_close(lg.nn.causal_conv1d(x, weight), (np.float16([[[2048, 2048, 1]]]), x[..., 1:]), 0)


def test_a_single_step_is_one_kernel_for_the_result_and_the_state(device):
    x, weight = normal(2, 64, 4), normal(64, 4)

    def step(x, state):
        y, state = lg.nn.causal_conv1d(x, weight, state=state)
        return lg.nn.silu(y), state

    operands = x[..., 3:], x[..., :3]
    wanted = F.silu(in_pytorch(torch.tensor(x), torch.tensor(weight))[..., 3:]), x[..., 1:]
    assert_close(lg.jit(step)(*operands), wanted)
    assert len(kernel_names(step, *operands)) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": normal(3, 6)}, "x must have 3 axes"),
        ({"weight": normal(3, 1, 4)}, "the weight must have 2 axes"),
        ({"weight": normal(1, 4)}, r"the weight must have shape \[3, 4\]"),
        ({"weight": normal(3, 0)}, "the weight has no taps"),
        ({"bias": normal(1)}, "the bias must have shape"),
        ({"state": normal(2, 3, 4)}, r"the state must have shape \[2, 3, 3\]"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(lg.Error, match=f"causal_conv1d: {message}"):
        lg.nn.causal_conv1d(**{"x": normal(2, 3, 6), "weight": normal(3, 4)} | change)
