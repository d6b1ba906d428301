"""Products: plain, batched and with epilogues."""

import torch
import torch.nn.functional as F

import legato as lg
from benchmarks.sweep import sizes
from benchmarks.sweep.problem import Problem, by, eager, eager_and_compiled, normal, weight


def _layer(k, n, bias):
    return [weight(n, k, scale=k**-0.5), *[weight(n, scale=0.1)] * bias]


def _problem(work, dtype, rows, k, n, others, ours, peers, backward):
    return Problem(
        f"{work} {by(rows, k, n)}",
        dtype,
        [normal(rows, k), *others],
        ours,
        peers,
        backward,
        flops=2 * rows * k * n,
        elements=rows * n,
    )


def linear(dtype, rows, k, n, bias=False, backward=False):
    work, layer = "linear" + " with bias" * bias, _layer(k, n, bias)
    return _problem(work, dtype, rows, k, n, layer, lg.nn.linear, eager(F.linear), backward)


def activated(dtype, rows, k, n, activation, backward=False):
    def ours(*operands):
        return getattr(lg.nn, activation)(lg.nn.linear(*operands))

    peers = eager_and_compiled(lambda *operands: getattr(F, activation)(F.linear(*operands)))
    work = f"linear and {activation}"
    return _problem(work, dtype, rows, k, n, _layer(k, n, True), ours, peers, backward)


def gated(dtype, rows, k, n, backward=False):
    """SwiGLU, with the gate and the value in one matrix, which is PyTorch's faster form."""

    def swiglu(nn, x, w):
        both = nn.linear(x, w)
        return nn.silu(both[:, :n]) * both[:, n:]

    ours, peers = lambda x, w: swiglu(lg.nn, x, w), eager_and_compiled(lambda x, w: swiglu(F, x, w))
    layer = _layer(k, 2 * n, False)
    return _problem("linear and SwiGLU", dtype, rows, k, 2 * n, layer, ours, peers, backward)


def residual(dtype, rows, k, n, scale, backward=False):
    def ours(x, skipped, *layer):
        return skipped + scale * lg.nn.linear(x, *layer)

    def theirs(x, skipped, *layer):
        return torch.add(skipped, F.linear(x, *layer), alpha=scale)

    work, others = f"residual and {scale:g} of linear", [normal(rows, n), *_layer(k, n, True)]
    return _problem(work, dtype, rows, k, n, others, ours, eager_and_compiled(theirs), backward)


def batched(dtype, batch, m, k, n, transposed, backward=False):
    def product(a, b):
        return a @ (b.mT if transposed else b)

    return Problem(
        f"batched {by(batch, m, k, n)}" + ", transposed" * transposed,
        dtype,
        [normal(batch, m, k), normal(batch, *((n, k) if transposed else (k, n)), scale=k**-0.5)],
        product,
        eager(product),
        backward,
        flops=2 * batch * m * k * n,
        elements=batch * m * n,
    )


def draw_projection(pick):
    (hidden, inner), backward = pick.choice(sizes.WIDTHS), pick.backward()
    k, n = pick.choice([(hidden, hidden), (hidden, 3 * hidden), (hidden, inner), (inner, hidden)])
    return linear(pick.dtype(), pick.rows(backward), k, n, pick.chance(0.5), backward)


def draw_odd_width(pick):
    """A vocabulary's logits, or features of a spectrum on their way in or out."""
    hidden, backward = pick.width(), pick.backward()
    bins, vocabulary = pick.choice([80, 201, 257, 513, 1026]), pick.choice(sizes.VOCABULARIES)
    k, n = pick.choice([(hidden, vocabulary)] * 2 + [(bins, hidden), (hidden, bins)])
    return linear(pick.dtype(), pick.rows(backward), k, n, pick.chance(0.5), backward)


def draw_activated(pick):
    backward = pick.backward()
    # Rounding decides ReLU's gradient near 0, so no reference could check it.
    activation = pick.choice(["gelu", "silu"] + ["relu"] * (not backward))
    widths = pick.choice(sizes.SPEECH_WIDTHS)
    return activated(pick.dtype(), pick.rows(backward), *widths, activation, backward)


def draw_gated(pick):
    backward = pick.backward()
    return gated(pick.dtype(), pick.rows(backward), *pick.choice(sizes.LANGUAGE_WIDTHS), backward)


def draw_residual(pick):
    (hidden, inner), backward = pick.choice(sizes.WIDTHS), pick.backward()
    k, scale = pick.choice([hidden, inner]), pick.choice([0.5, 1.0])
    return residual(pick.dtype(), pick.rows(backward), k, hidden, scale, backward)


def draw_batched(pick):
    """Scores, relative positions' scores, their product with values, or experts."""
    heads, t, d = (
        pick.batch(32) * pick.choice([4, 8, 12]),
        pick.frames(),
        pick.choice([44, 64, 128]),
    )
    experts = pick.choice([8, 32, 64]), pick.size(1, 1024), *pick.choice([(2048, 768), (1024, 512)])
    shape = pick.choice(
        [
            (heads, t, d, t, True),
            (heads, t, d, 2 * t - 1, True),
            (heads, t, t, d, False),
            (*experts, pick.chance(0.5)),
        ]
    )
    return batched(pick.dtype(), *shape, pick.backward())


KINDS = [draw_projection, draw_activated, draw_batched, draw_gated, draw_odd_width, draw_residual]
