"""Forced alignment, against trying every path, and against torchaudio."""

import itertools

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, normal


def spelt(path, blank=0):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def best_path(x, target, blank):
    paths = itertools.product(range(x.shape[1]), repeat=len(x))
    fitting = (path for path in paths if spelt(path, blank) == target)
    return list(max(fitting, key=lambda path: x[range(len(x)), path].sum()))


@pytest.mark.parametrize("blank", [0, 2])
def test_each_row_gets_the_best_of_all_paths(blank, device):
    x = normal(6, 6, 3)
    targets = np.int32([[1, 2, 1], [1, 1, 2], [2, 2, 2], [1, 9, 9], [9, 9, 9], [9, 9, 9]])
    targets -= bool(blank)
    frames, labels = np.array([6, 4, 5, 3, 2, 0]), np.array([3, 3, 3, 1, 0, 0])
    wanted, scores = np.full((6, 6), blank, np.int32), np.zeros((6, 6), np.float32)
    for n, (length, count) in enumerate(zip(frames, labels, strict=True)):
        wanted[n, :length] = best_path(x[n, :length], targets[n, :count].tolist(), blank)
        scores[n, :length] = x[n, range(length), wanted[n, :length]]
    align = lg.jit(lg.nn.forced_align, "blank", dynamic={"log_probs": {1: "frames"}})
    assert_close(align(x, targets, frames, labels, blank), (wanted, scores), 0)


def test_a_long_path_is_torchaudios(compiled_device):
    theirs = pytest.importorskip("torchaudio.functional").forced_align
    x, targets = normal(1, 300, 9), np.random.default_rng(0).integers(1, 9, (1, 80))
    wanted = tuple(y.numpy() for y in theirs(torch.tensor(x), torch.tensor(targets)))
    assert_close(lg.nn.forced_align(x, targets), wanted, 0)


@pytest.mark.parametrize("value", [0, -np.inf, np.inf, np.nan])
def test_a_path_spells_its_target_whatever_the_scores(value, device):
    path, scores = lg.nn.forced_align(np.full((1, 9, 3), value, np.float32), [[1, 1, 2]])
    assert spelt(path.tolist()[0]) == [1, 1, 2]
    assert_close(scores, np.full((1, 9), value, np.float32))


def test_too_few_frames_are_an_error(device):
    with pytest.raises(IndexError, match="too few frames"):
        lg.nn.forced_align(normal(1, 3, 3), [[1, 1, 2]])[0].tolist()


@pytest.mark.parametrize("value", [-np.inf, np.nan, np.finfo(np.float32).min])
def test_a_frame_that_no_path_can_pass_does_not_spoil_the_others(value, device):
    wanted = [1, 1, 1, 0, 0, 2, 2, 0, 0, 3]
    x = np.log(np.eye(4, dtype=np.float32)[wanted] * 0.6 + 0.1)
    x[1] = value
    assert lg.nn.forced_align(x[None], [[1, 2, 3]])[0].tolist() == [wanted]
