"""The sweeps of CTC, the transducer and forced alignment, against float64 PyTorch and NumPy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.ops.nn.alignment import test_ctc as ctc
from tests.ops.nn.alignment import test_rnnt as rnnt
from tests.support import assert_close, kernel_names, normal

LIMITS = {lg.bfloat16: 1e-2, lg.float16: 1e-3, lg.float32: 5e-6, lg.float64: 1e-10}
LENGTHS = [lg.Spec(["batch", "labels"], lg.int64), *[lg.Spec(["batch"], lg.int64)] * 2]


def ctc_problem(frames, batch, classes, labels, dtype=lg.float32):
    """The first row fills its arrays."""
    x, targets, frame_counts, label_counts = ctc.problem(frames, batch, classes, labels)
    frame_counts[0], label_counts[0] = frames, labels
    log_probs = torch.tensor(x).log_softmax(-1).numpy()
    return log_probs.astype(dtype), targets, frame_counts, label_counts


def our_ctc(x, *integers):
    """The losses of both launches, and the gradient."""

    def losses(x):
        return lg.nn.ctc_loss(x, *integers, reduction="none", zero_infinity=True)

    values, pullback = lg.vjp(losses, x)
    return losses(x), values, pullback(lg.ones_like(values))[0]


def assert_ctc(found, log_probs, *integers):
    x = torch.tensor(log_probs.astype(np.float64), requires_grad=True)
    losses = F.ctc_loss(x, *map(torch.tensor, integers), reduction="none", zero_infinity=True)
    losses.sum().backward()
    # PyTorch adds the probabilities to the gradient, and has NaN for those of 0.
    is_live = (np.arange(len(x))[:, None] < integers[1]) & (losses != 0).numpy()
    gradient = np.nan_to_num((x.grad - x.exp()).detach().numpy()) * is_live[..., None]
    wanted = losses.detach().numpy().astype(np.result_type(found[0].dtype))
    assert_close(found[:2], (wanted, wanted), LIMITS[wanted.dtype] / 10)
    assert_close(found[2], gradient.astype(log_probs.dtype), LIMITS[log_probs.dtype])


def our_rnnt(*inputs):
    return lg.nn.rnnt_loss(*inputs, reduction="none"), *rnnt.ours(*inputs)


def assert_rnnt(found, logits, *integers):
    losses, gradient = rnnt.recurrence(logits.astype(np.float64), *integers)
    wanted = losses.astype(found[0].dtype)
    assert_close(found[:2], (wanted, wanted), LIMITS[wanted.dtype] / 5)
    assert_close(found[2], gradient.astype(logits.dtype), LIMITS[logits.dtype])


def viterbi(log_probs, target):
    """Of equal paths it takes torchaudio's."""
    classes = np.zeros(2 * len(target) + 1, int)
    classes[1::2] = target
    can_skip = classes != np.pad(classes, (2, 0))[:-2]
    alpha, choices = np.where(np.arange(len(classes)) == 0, 0, -np.inf), []
    for frame in log_probs.astype(np.float64):
        padded = np.pad(alpha, (2, 0), constant_values=-np.inf)
        ways = np.stack([alpha, padded[1:-1], np.where(can_skip, padded[:-2], -np.inf)])
        alpha = ways.max(0) + frame[classes]
        choices.append(ways.argmax(0).astype(np.int8))
    state, path = len(classes) - 1 - int(len(target) > 0 and alpha[-2] >= alpha[-1]), []
    for choice in reversed(choices):
        path.append(classes[state])
        state -= int(choice[state])
    return path[::-1]


def assert_aligned(align, frames, batch, classes, labels, dtype=lg.float32):
    """Whole numbers make many ties. Where labels fill half the frames, paths are steep."""
    x, targets, frame_counts, label_counts = ctc_problem(frames, batch, classes, labels)
    x, label_counts = x.round().swapaxes(0, 1), np.minimum(label_counts, frame_counts // 2)
    wanted = np.zeros((batch, frames), np.int64)
    for n, (length, count) in enumerate(zip(frame_counts, label_counts, strict=True)):
        wanted[n, :length] = viterbi(x[n, :length], targets[n, :count])
    assert_close(align(x.astype(dtype), targets, frame_counts, label_counts)[0], wanted)


@pytest.mark.parametrize(("target", "dtype"), [("sm_75", lg.float64), ("sm_90", lg.bfloat16)])
def test_each_lattice_is_one_sweep_and_no_loop(target, dtype):
    x, logits = lg.Spec(["batch", "frames", 9], dtype), lg.Spec(["batch", "frames", 601, 9], dtype)
    fixed = lg.Spec(["batch", 600], lg.int64)
    for sweep, function, specs in (
        ("ctc_sweep", lg.grad(lg.nn.ctc_loss), [lg.Spec(["frames", "batch", 9], dtype), *LENGTHS]),
        ("rnnt_sweep", lg.grad(lg.nn.rnnt_loss), [logits, fixed, *LENGTHS[1:]]),
        ("viterbi_sweep", lg.nn.forced_align, [x, *LENGTHS]),
    ):
        names = kernel_names(function, *specs, target=target)
        assert names.count(sweep) == 1
        assert not any("while" in name for name in names)


def test_the_transducers_memory_is_linear_where_labels_far_outnumber_frames():
    specs = lg.Spec([1, 10, 3001, 4]), lg.Spec([1, 3000], lg.int32), *[lg.Spec([1], lg.int32)] * 2
    report = lg.jit(lg.grad(lg.nn.rnnt_loss)).compile(*specs, target="sm_90").explain()
    assert report.arena_bytes < 100 * 10 * 3001


@pytest.mark.parametrize(
    "case",
    [
        (800, 3, 1024, 200),
        (40, 300, 5, 1),
        (90, 4, 8000, 31, lg.bfloat16),
        (700, 2, 30, 300, lg.float16),
        (700, 2, 4, 300, lg.float64),
        (4000, 1, 30, 3000),
        (2400, 1, 30, 2100, lg.float64),
    ],
    ids=str,
)
def test_ctc_of_fixed_sizes(case, gpu):
    inputs = ctc_problem(*case)
    assert_ctc(lg.jit(our_ctc)(*inputs), *inputs)


def test_one_ctc_program_takes_any_warps_strips_and_clusters(any_gpu):
    program = lg.jit(our_ctc).compile(lg.Spec(["frames", "batch", "classes"]), *LENGTHS)
    small = [(frames, 9, 4, labels) for frames in (1, 7, 8, 9, 70) for labels in (0, 1, 31, 32)]
    for sizes in [*small, (400, 5, 30, 256), (700, 40, 9, 520), (2600, 2, 30, 2100)]:
        inputs = ctc_problem(*sizes)
        assert_ctc(program(*inputs), *inputs)


@pytest.mark.parametrize("low", [-1e4, -1e7, -np.inf])
def test_ctc_keeps_its_digits_among_very_unlikely_classes(low, gpu):
    x, *integers = ctc_problem(300, 6, 7, 40)
    x[normal(*x.shape, seed=1) > 1] = low
    x[:, 0] = x[:, 0].clip(-30) - 1e4
    x[:, 1, integers[0][1, 0]] = low
    assert_ctc(lg.jit(our_ctc)(x, *integers), x, *integers)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_row_that_is_not_finite_shows_it_and_spoils_no_other(value, gpu):
    for function, inputs, place in (
        (our_ctc, ctc_problem(90, 3, 5, 40), np.s_[20, 0, 0]),
        (our_rnnt, rnnt.problem(3, 30, 40, 5), np.s_[0, 20, 33, 2]),
    ):
        program = lg.jit(function)
        wanted = [np.asarray(x) for x in program(*inputs)]
        inputs[0][place] = value
        found = [np.asarray(x) for x in program(*inputs)]
        for a, b in zip(found, wanted, strict=True):
            a, b = (x.swapaxes(0, 1) if x.ndim == 3 else x for x in (a, b))
            assert not np.isfinite(a[0]).all()
            np.testing.assert_array_equal(a[1:], b[1:])


@pytest.mark.parametrize(
    "case",
    [
        (2, 60, 100, 128),
        (200, 5, 3, 7),
        (3, 20, 33, 1025, lg.bfloat16),
        (2, 30, 300, 6, lg.float64),
        (1, 12, 5000, 4),
    ],
    ids=str,
)
def test_transducers_of_fixed_sizes(case, gpu):
    inputs = rnnt.problem(*case[:4], 0, *case[4:])
    assert_rnnt(lg.jit(our_rnnt)(*inputs), *inputs)


def test_one_transducer_program_takes_any_warps_strips_and_clusters(any_gpu):
    specs = lg.Spec(["batch", "frames", "nodes", "classes"]), *LENGTHS
    program = lg.jit(our_rnnt).compile(*specs)
    small = [(5, frames, labels, 4) for frames in (1, 8, 19) for labels in (0, 1, 31, 32)]
    for sizes in [*small, (3, 40, 256, 5), (40, 3, 520, 3), (2, 21, 2100, 3)]:
        logits, *integers = rnnt.problem(*sizes)
        assert_rnnt(program(logits, *(x.astype(np.int64) for x in integers)), logits, *integers)


def test_a_transducers_row_has_the_same_bits_in_a_cluster_as_in_strips(gpu):
    inputs = rnnt.problem(140, 3, 771, 3)
    program = lg.jit(lambda *inputs: rnnt.ours(*inputs, fused_log_softmax=False))
    among_many = tuple(np.asarray(x)[:1] for x in program(*inputs))
    assert_close(program(*(x[:1] for x in inputs)), among_many, 0)


@pytest.mark.parametrize(
    "case",
    [(300, 4, 9, 100, lg.bfloat16), (70, 3, 3, 33, lg.float64), (3000, 1, 30, 1500)],
    ids=str,
)
def test_alignments_of_fixed_sizes(case, gpu):
    assert_aligned(lg.jit(lg.nn.forced_align), *case)


def test_one_alignment_program_takes_any_warps_strips_and_clusters(any_gpu):
    program = lg.jit(lg.nn.forced_align).compile(lg.Spec(["batch", "frames", "classes"]), *LENGTHS)
    small = [(frames, 9, 4, labels) for frames in (1, 31, 32, 33, 70) for labels in (0, 1, 32)]
    for sizes in [*small, (600, 3, 30, 256), (1100, 40, 9, 520), (4200, 2, 30, 2100)]:
        assert_aligned(program, *sizes)


def test_a_path_may_cross_a_column_in_every_frame(gpu):
    targets = np.arange(200)[None] % 2 + 1
    assert_close(lg.nn.forced_align(normal(1, 200, 3), targets)[0], targets)
