"""The CTC loss under `torch.compile`, as one graph, against eager PyTorch."""

import pytest
import torch
from torch.nn.functional import ctc_loss

from tests.torch.support import assert_agree, compiled


def with_gradient(function, log_probs, *rest):
    loss = function(log_probs, *rest)
    return loss, torch.autograd.grad(loss.square().sum(), log_probs)


def log_probs_of(*shape, place):
    return torch.randn(shape, device=place).log_softmax(-1).requires_grad_()


def test_one_program_serves_any_lengths_with_eagers_gradient_of_the_log_probs(place, programs):
    def loss(*given):
        return ctc_loss(*given, blank=4, zero_infinity=True)

    ours = compiled(loss, dynamic=True)
    # The last row of each has too few frames for its labels.
    for frames, labels in (([12, 9, 2], [4, 0, 3]), ([5, 15, 11, 1], [2, 6, 1, 2])):
        log_probs = log_probs_of(max(frames), len(frames), 5, place=place)
        targets = torch.randint(4, (len(frames), max(labels)), device=place)
        given = log_probs, targets, torch.tensor(frames), torch.tensor(labels)
        assert_agree(with_gradient(ours, *given), with_gradient(loss, *given))
    assert len(programs) == 2


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.sampled(1)
def test_joined_targets_lists_of_lengths_and_a_single_row_agree(reduction, place):
    def loss(log_probs, targets):
        # On a GPU, eager gives the first to cuDNN.
        rows = ctc_loss(log_probs, targets, [9, 9], [3, 2], reduction=reduction)
        return rows + ctc_loss(log_probs[:, 0], targets[:2], (7,), (2,), reduction=reduction)

    given = log_probs_of(9, 2, 4, place=place), torch.tensor([1, 1, 3, 2, 1], dtype=torch.int32)
    assert_agree(with_gradient(compiled(loss), *given), with_gradient(loss, *given))


def test_a_label_that_is_the_blank_and_a_target_with_no_path_are_as_in_eager(place):
    def loss(log_probs, targets):
        return ctc_loss(log_probs, targets, [8, 2], [4, 2], reduction="none")

    targets = torch.tensor([[1, 0, 0, 2], [1, 1, 0, 0]], device=place)
    given = log_probs_of(8, 2, 3, place=place), targets
    found, wanted = (with_gradient(f, *given) for f in (compiled(loss), loss))
    torch.testing.assert_close(found[0], wanted[0])
    torch.testing.assert_close(found[1][0][:, 0], wanted[1][0][:, 0], rtol=1e-4, atol=1e-4)
    assert found[1][0][:2, 1].isnan().all()


def test_a_length_beyond_the_frames_is_refused(place):
    given = torch.ones(1, 2, dtype=torch.int64, device=place), torch.tensor([7]), torch.tensor([2])
    with pytest.raises(RuntimeError, match="input_lengths"):
        compiled(ctc_loss)(log_probs_of(6, 1, 3, place=place), *given)


def test_another_backend_is_not_given_our_op():
    def noting(module, examples):
        graphs.append(module.code)
        return module

    graphs = []
    given = log_probs_of(6, 1, 3, place="cpu"), torch.ones(1, 2, dtype=torch.int64), [6], [2]
    compiled(torch.sin)(torch.ones(2))
    found = torch.compile(lambda *given: ctc_loss(*given) * 2, backend=noting)(*given)
    assert_agree(found, ctc_loss(*given) * 2)
    assert graphs
    assert not any("ctc_loss" in code for code in graphs)
