"""The CTC loss, against PyTorch's in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.support import assert_close, normal

DYNAMIC = {
    "logits": {0: "frames", 1: "batch", 2: "classes"},
    "targets": {0: "batch", 1: "labels"},
    "frames": {0: "batch"},
    "labels": {0: "batch"},
}


def ours(logits, targets, frames, labels, **options):
    def loss(x):
        return lg.nn.ctc_loss(lg.nn.log_softmax(x), targets, frames, labels, **options)

    value, pullback = lg.vjp(loss, logits)
    return value, pullback(lg.ones_like(value))[0]


def theirs(logits, targets, frames, labels, **options):
    x = torch.tensor(logits.astype(np.float64), requires_grad=True)
    loss = F.ctc_loss(x.log_softmax(-1), *map(torch.tensor, (targets, frames, labels)), **options)
    loss.sum().backward()
    return loss.detach().numpy().astype(logits.dtype), x.grad.numpy().astype(logits.dtype)


def problem(frames, batch, classes, labels, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return (
        3 * normal(frames, batch, classes, seed=seed, dtype=dtype),
        rng.integers(1, classes, (batch, labels)),
        rng.integers(frames // 2, frames + 1, batch),
        rng.integers(0, labels + 1, batch),
    )


def test_one_program_takes_any_sizes_with_repeats_and_impossible_targets(device):
    options = {"reduction": "none", "zero_infinity": True}

    @lg.jit(dynamic=DYNAMIC)
    def program(logits, targets, frames, labels):
        return ours(logits, targets, frames, labels, **options)

    for seed, sizes in enumerate([(20, 9, 3, 12), (1, 4, 2, 1), (50, 3, 30, 8), (6, 8, 2, 5)]):
        inputs = problem(*sizes, seed)
        assert_close(program(*inputs), theirs(*inputs, **options))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("blank", [0, 5])
def test_reductions_and_blanks_are_pytorchs(reduction, blank):
    x, targets, frames, labels = problem(24, 5, 6, 4, dtype=np.float64)
    inputs, options = (x, targets - bool(blank), frames, labels), {"reduction": reduction}
    with lg.default_device("reference"):
        assert_close(ours(*inputs, blank=blank, **options), theirs(*inputs, blank=blank, **options))


def test_float32_keeps_its_digits_over_thousands_of_frames(compiled_device):
    inputs = problem(3000, 2, 40, 300)
    found, wanted = lg.jit(ours)(*inputs), theirs(*inputs)
    assert_close(found, wanted, 5e-5)


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16])
def test_a_loss_of_16_bit_floats_is_float32_and_does_not_overflow(dtype, device):
    x = np.full((400, 2, 3), -200, dtype)
    inputs = np.ones((2, 1), int), np.array([400, 400]), np.array([1, 0])
    wanted = F.ctc_loss(*map(torch.tensor, (x.astype(np.float64), *inputs)), reduction="sum")
    assert_close(lg.nn.ctc_loss(x, *inputs, reduction="sum"), np.float32(wanted.item()))


def test_an_impossible_target_is_infinite_and_spoils_no_other_row(device):
    inputs = normal(3, 3, 4), np.array([[1, 1], [2, 2], [1, 2]]), [2, 3, 0], [2, 2, 1]
    losses, gradient = lg.jit(lambda x: ours(x, *inputs[1:], reduction="none"))(inputs[0])
    wanted = theirs(*inputs, reduction="none")
    assert np.isposinf(np.asarray(losses)).tolist() == [True, False, True]
    assert_close((losses, gradient), wanted)


def test_empty_targets_and_no_frames(device):
    x = normal(4, 2, 3)
    losses = lg.nn.ctc_loss(x, np.zeros((2, 0), int), [4, 0], [0, 0], reduction="none")
    assert_close(losses, np.float32([-x[:, 0, 0].sum(), 0]))
    assert lg.nn.ctc_loss(x[:0], [[1], [1]], [0, 0], [0, 1], 0, "none").tolist() == [0, np.inf]
    assert lg.nn.ctc_loss(x[:, 0], [], 4, 0).item() == pytest.approx(-x[:, 0, 0].sum())
    assert lg.nn.ctc_loss(x[:, :0], np.zeros((0, 2), int), [], [], reduction="sum").item() == 0


def test_padding_may_hold_anything(device):
    x, targets, frames, labels = problem(12, 4, 5, 3)
    function = lg.jit(lg.value_and_grad(lg.nn.ctc_loss))
    wanted = function(x, targets, frames, labels)
    x = np.where((np.arange(12)[:, None] < frames)[..., None], x, np.float32("nan"))
    targets = np.where(np.arange(3) < labels[:, None], targets, -100)
    assert_close(function(x, targets, frames, labels), wanted, 0)


def test_joined_targets_and_a_single_row_are_pytorchs(device):
    x, targets = normal(5, 4, 6), np.array([1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 5, 5])
    inputs = targets, np.array([5, 4, 5, 5]), np.array([2, 0, 8, 2])
    found = lg.jit(lambda *xs: ours(*xs, zero_infinity=True))(x, *inputs)
    assert_close(found, theirs(x, *inputs, zero_infinity=True))
    single = x[:, 0], targets[:3], np.array(4), np.array(3)
    assert_close(ours(*single, reduction="none"), theirs(*single, reduction="none"))


def test_masked_classes_have_a_gradient_of_zero(device):
    x = np.log(np.float32([[0.5, 0.5, 1], [1, 0.25, 1]]))
    x[:, 2] = x[1, 0] = -np.inf
    value, gradient = lg.value_and_grad(lg.nn.ctc_loss)(x, [1], 2, 1)
    assert value.item() == pytest.approx(-np.log(0.25))
    assert_close(gradient, np.float32([[-0.5, -0.5, 0], [0, -1, 0]]))


def test_the_hessian_is_the_slope_of_the_gradient():
    x, *integers = problem(9, 3, 4, 3, dtype=np.float64)
    direction = normal(*x.shape, dtype=np.float64, seed=1)
    ahead, behind = (theirs(x + step * direction, *integers)[1] for step in (1e-6, -1e-6))
    with lg.default_device("reference"):
        found = lg.hvp(
            lambda x: lg.nn.ctc_loss(lg.nn.log_softmax(x), *integers), (x,), (direction,)
        )
    assert_close(lg.tree.leaves(found), [(ahead - behind) / 2e-6], 1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input_lengths": [5, 4]}, IndexError, "input_lengths is negative, or longer"),
        ({"input_lengths": [4, -1]}, IndexError, "input_lengths is negative, or longer"),
        ({"target_lengths": [3, 1]}, IndexError, "target_lengths is negative, or longer"),
        ({"targets": [[1, 3], [1, 1]]}, IndexError, "is not a class"),
        ({"targets": [[1, -100], [1, 1]]}, IndexError, "is not a class"),
        ({"targets": [[1, 0], [1, 1]]}, IndexError, "is the blank"),
        ({"targets": [1, 2]}, IndexError, "must add up"),
        ({"targets": [[1.0, 2.0]] * 2}, TypeError, "targets must be integers"),
        ({"targets": [[1, 2]]}, ValueError, r"targets must have shape \[2, 2\]"),
        ({"input_lengths": [4]}, ValueError, r"input_lengths must have shape \[2\]"),
        ({"blank": 3}, ValueError, "there are 3 classes"),
        ({"reduction": "all"}, ValueError, "reduction is one of"),
    ],
)
def test_bad_input_is_named(change, error, message, device):
    good = {"targets": [[1, 2], [1, 9]], "input_lengths": [4, 4], "target_lengths": [2, 1]}
    with pytest.raises(error, match=message):
        lg.nn.ctc_loss(normal(4, 2, 3), **good | change).item()
