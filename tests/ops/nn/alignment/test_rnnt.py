"""The transducer's loss, against the paper's recurrence in PyTorch, and against torchaudio."""

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, normal


def ours(logits, targets, frames, labels, **options):
    def loss(x):
        return lg.nn.rnnt_loss(x, targets, frames, labels, reduction="none", **options)

    value, pullback = lg.vjp(loss, logits)
    return value, pullback(lg.ones_like(value))[0]


def recurrence(logits, targets, frames, labels, blank=-1, clamp=np.inf, fused_log_softmax=True):
    """Within a frame, a running log-sum over the node at which a path entered it."""
    x = torch.tensor(logits.astype(np.float64), requires_grad=True)
    losses = []
    for row, target, length, count in zip(x, targets, frames, labels, strict=True):
        row = row[:length, : count + 1]
        row = row.log_softmax(-1) if fused_log_softmax else row
        alpha = None
        for frame in row:
            spelt = torch.cat([frame.new_zeros(1), frame[range(count), target[:count]].cumsum(0)])
            entered = 0 if alpha is None else (alpha - spelt).logcumsumexp(0)
            alpha = entered + spelt + frame[:, blank]
        losses.append(-alpha[-1])
    torch.stack(losses).sum().backward()
    results = torch.stack(losses).detach(), x.grad.clamp(-clamp, clamp)
    return tuple(y.numpy().astype(logits.dtype) for y in results)


def problem(batch, frames, labels, classes, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return (
        3 * normal(batch, frames, labels + 1, classes, seed=seed, dtype=dtype),
        rng.integers(1, classes - 1, (batch, labels), np.int32),
        np.int32([frames, *rng.integers(1, frames + 1, batch - 1)]),
        np.int32([labels, *rng.integers(0, labels + 1, batch - 1)]),
    )


def test_one_program_takes_any_sizes_with_empty_targets_and_single_frames(device):
    specs = [
        lg.Spec(["batch", "frames", "nodes", "classes"]),
        lg.Spec(["batch", "labels"], lg.int32),
        *[lg.Spec(["batch"], lg.int32)] * 2,
    ]
    program = lg.jit(lambda *xs: ours(*xs)).compile(*specs)
    for seed, sizes in enumerate([(9, 6, 4, 5), (3, 1, 7, 3), (2, 5, 0, 4), (4, 30, 11, 40)]):
        inputs = problem(*sizes, seed)
        assert_close(program(*inputs), recurrence(*inputs))


OPTIONS = pytest.mark.parametrize(
    "options", [{}, {"blank": 0}, {"clamp": 0.1}, {"fused_log_softmax": False}]
)


@OPTIONS
def test_options_change_the_loss_and_gradient_as_they_should(options):
    inputs = problem(4, 7, 3, 6, dtype=np.float64)
    with lg.default_device("reference"):
        assert_close(ours(*inputs, **options), recurrence(*inputs, **options))


@OPTIONS
def test_the_mean_and_its_gradient_are_torchaudios(options, device):
    theirs = pytest.importorskip("torchaudio.functional").rnnt_loss
    logits, *integers = problem(4, 7, 3, 6)
    x = torch.tensor(logits, requires_grad=True)
    loss = theirs(x, *map(torch.tensor, integers), **options)
    loss.backward()
    found = lg.value_and_grad(lambda x: lg.nn.rnnt_loss(x, *integers, **options))(logits)
    assert_close(found, (loss.detach().numpy(), x.grad.numpy()), 1e-4)


def test_float32_keeps_its_digits_in_a_long_lattice_of_large_logits(compiled_device):
    logits, *integers = problem(1, 600, 150, 8)
    logits += 10_000
    assert_close(lg.jit(ours)(logits, *integers), recurrence(logits, *integers), 5e-5)


def test_padding_may_hold_anything(device):
    x, targets, frames, labels = problem(5, 6, 4, 5)
    wanted = recurrence(x, targets, frames, labels)
    for row in range(5):
        x[row, frames[row] :] = np.nan
        x[row, :, labels[row] + 1 :] = np.inf
        targets[row, labels[row] :] = -100
    assert_close(lg.jit(ours)(x, targets, frames, labels), wanted)


def test_an_impossible_target_is_infinite_and_spoils_no_other_row(device):
    x, targets = normal(4, 3, 2, 4), np.ones((4, 1), int)
    x[1, :, :, 1] = -np.inf
    losses, gradient = lg.jit(ours)(x, targets, np.array([3, 3, 0, 0]), np.array([1, 1, 1, 0]))
    assert losses.tolist()[1:] == [np.inf, np.inf, 0]
    assert_close((losses[:1], gradient[:1]), recurrence(x[:1], targets[:1], [3], [1]))


@pytest.mark.parametrize("dtype", [lg.float32, lg.bfloat16])
def test_nothing_but_the_gradient_is_as_large_as_the_logits(dtype):
    logits, lengths = lg.Spec([16, 400, 101, 1024], dtype), lg.Spec([16], lg.int32)
    step = lg.jit(lg.value_and_grad(lg.nn.rnnt_loss))
    report = step.compile(logits, lg.Spec([16, 100], lg.int32), lengths, lengths, target="sm_90")
    assert report.explain().arena_bytes < 16 * 400 * 101 * 100
    assert not report.explain().host_syncs


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logit_lengths": [4]}, IndexError, "logit_lengths is negative, or longer"),
        ({"target_lengths": [3]}, IndexError, "target_lengths is negative, or longer"),
        ({"targets": [[0, 3]]}, IndexError, "is the blank"),
        ({"targets": [[0, 1, 2]]}, ValueError, r"targets must have shape \[1, 2\]"),
        ({"blank": -5}, ValueError, "there are 4 classes"),
    ],
)
def test_bad_input_is_named(change, error, message, device):
    good = {"targets": [[0, 2]], "logit_lengths": [3], "target_lengths": [2]}
    with pytest.raises(error, match=message):
        lg.nn.rnnt_loss(normal(1, 3, 3, 4), **good | change).item()
