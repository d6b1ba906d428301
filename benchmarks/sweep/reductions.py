"""Reductions of rows, of columns, and of everything."""

import torch

import legato as lg
from benchmarks.sweep import sizes
from benchmarks.sweep.problem import BF16, FP16, Problem, by, eager_and_compiled, normal

#: legato's function and PyTorch's, of an array and its axes.
OPS = {
    "sum": (lg.sum, torch.sum),
    "mean": (lg.mean, torch.mean),
    "var": (lg.var, lambda x, axis: x.var(axis, correction=0)),
    "mean square": (lambda x, axis: lg.mean(x * x, axis), lambda x, axis: (x * x).mean(axis)),
    "max": (lg.max, torch.amax),
    "argmax": (lg.argmax, torch.argmax),
}
#: The gradient of a mean over more is subnormal in fp16, so that PyTorch too fails the check.
MAX_FP16_MEAN = 1 << 15


def _drawn(pick, names, shape, axis):
    name = pick.choice(names)
    ours, theirs = OPS[name]
    backward = name in ("var", "mean square") and isinstance(axis, int) and pick.chance(0.5)
    dtype = pick.dtype(0.35)
    return Problem(
        f"{name} of {by(*shape)} over {axis}",
        BF16 if backward and dtype == FP16 and shape[axis] > MAX_FP16_MEAN else dtype,
        [normal(*shape)],
        lambda x: ours(x, axis),
        eager_and_compiled(lambda x: theirs(x, axis)),
        backward,
    )


def draw_rows(pick):
    width = pick.width() if pick.chance(0.7) else pick.size(8, 512)
    return _drawn(pick, ["sum", "mean", "var", "mean square", "max"], (pick.rows(), width), 1)


def draw_logits(pick):
    return _drawn(pick, ["argmax", "max"], (pick.size(1, 8192), pick.choice(sizes.VOCABULARIES)), 1)


def draw_columns(pick):
    """The gradient of a bias, or the statistics of features."""
    width = pick.choice([*pick.choice(sizes.WIDTHS), pick.choice([29, 80, 257, 1025])])
    return _drawn(pick, ["sum", "sum", "mean", "var", "max"], (pick.size(64, 32768), width), 0)


def draw_pooling(pick):
    shape = pick.batch(), pick.frames(), pick.choice([80, 192, 384, 768, 1500])
    return _drawn(pick, ["mean", "var", "max"], shape, 1)


def draw_channels(pick):
    """The gradient of a convolution's bias, or a norm across channels that come first."""
    shape = pick.batch(32), pick.choice([32, 96, 192, 512, 1024]), pick.size(100, 32000)
    return _drawn(pick, ["sum", "mean square"], shape, pick.choice([(0, 2), 1]))


def draw_waveforms(pick):
    """The level of each clip, or a loss."""
    shape = pick.batch(), pick.size(16000, 480000)
    return _drawn(pick, ["mean square", "var", "max"], shape, pick.choice([1, (0, 1)]))


KINDS = [draw_rows, draw_columns, draw_logits, draw_channels, draw_pooling, draw_waveforms]
