"""Norms over rows and over channels, and softmax."""

import torch.nn.functional as F

import legato as lg
from benchmarks.sweep import sizes
from benchmarks.sweep.problem import Problem, by, eager_and_compiled, normal, weight


def _problem(name, function, dtype, shape, others, backward):
    """`function` takes either side's namespace of layers first."""
    peers = eager_and_compiled(lambda *tensors: function(F, *tensors))
    operands = [normal(*shape, mean=0.5), *others]
    return Problem(
        f"{name} {by(*shape)}", dtype, operands, lambda *xs: function(lg.nn, *xs), peers, backward
    )


def _affine(width):
    return [weight(width, scale=0.1, mean=1), weight(width, scale=0.1)]


def _draw_over_rows(pick, name, function, others):
    backward = pick.backward()
    shape = pick.rows(backward), pick.width()
    return _problem(name, function, pick.dtype(), shape, others(*shape), backward)


def draw_layer_norm(pick):
    def norm(nn, x, w, b):
        return nn.layer_norm(x, x.shape[-1:], w, b)

    return _draw_over_rows(pick, "layer norm", norm, lambda _, width: _affine(width))


def draw_residual_norm(pick):
    def norm(nn, x, branch, w, b):
        return nn.layer_norm(x + branch, x.shape[-1:], w, b)

    def others(rows, width):
        return [normal(rows, width), *_affine(width)]

    return _draw_over_rows(pick, "sum and layer norm", norm, others)


def draw_rms_norm(pick):
    """Of hidden states, or of each head's queries."""
    backward = pick.backward()
    rows = pick.rows(backward)
    shape = (rows * 16, 128) if pick.chance(0.25) else (rows, pick.width())

    def norm(nn, x, w):
        return nn.rms_norm(x, x.shape[-1:], w, 1e-6)

    return _problem("RMS norm", norm, pick.dtype(), shape, _affine(shape[1])[:1], backward)


def draw_group_norm(pick):
    channels = pick.choice([64, 256, 512])
    groups, shape = pick.choice([1, 8, 32, channels]), (pick.batch(32), channels)

    def norm(nn, x, w, b):
        return nn.group_norm(x, groups, w, b)

    name, shape = f"norm of {groups} groups", (*shape, pick.size(100, 48000))
    return _problem(name, norm, pick.dtype(), shape, _affine(channels), pick.backward())


def draw_batch_norm(pick):
    """With the batch's own statistics, as in training a Conformer."""

    def norm(nn, x, w, b):
        if nn is F:
            return F.batch_norm(x, None, None, w, b, training=True)
        wide = x.astype(lg.float32)
        return nn.batch_norm(x, lg.mean(wide, (0, 2)), lg.var(wide, (0, 2)), w, b)

    shape = pick.size(4, 64), pick.choice([144, 176, 256, 512, 1024]), pick.size(50, 1500)
    return _problem("batch norm", norm, pick.dtype(), shape, _affine(shape[1]), pick.chance(0.7))


def draw_softmax(pick):
    name, backward = pick.choice(["softmax", "log_softmax"]), pick.backward()
    width = pick.choice(sizes.VOCABULARIES) if pick.chance(0.6) else pick.frames()
    shape = pick.rows(backward), width
    return _problem(name, lambda nn, x: getattr(nn, name)(x, -1), pick.dtype(), shape, [], backward)


KINDS = [
    draw_layer_norm,
    draw_rms_norm,
    draw_softmax,
    draw_group_norm,
    draw_residual_norm,
    draw_batch_norm,
]
