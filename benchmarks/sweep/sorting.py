"""Sorting and top-k. The reference is a stable sort, though PyTorch is timed without asking so."""

import torch

import legato as lg
from benchmarks.sweep import sizes
from benchmarks.sweep.problem import Peer, Problem, by, eager, integers, normal

#: Inductor has a kernel of its own for rows up to this long.
MAX_COMPILED = 512


def _peers(function, width):
    return eager(function) + [Peer("compiled", function, is_compiled=True)] * (
        width <= MAX_COMPILED
    )


def top_k(dtype, rows, width, k):
    return Problem(
        f"top {k} of {by(rows, width)}",
        dtype,
        [normal(rows, width)],
        lambda x: lg.top_k(x, k),
        _peers(lambda x: tuple(x.topk(k)), width),
        reference=lambda x: tuple(y[:, :k] for y in x.sort(descending=True, stable=True)),
    )


def sort(dtype, operand, positions=False, descending=False):
    function = lg.argsort if positions else lg.sort
    return Problem(
        f"{function.__name__} of {by(*operand.shape)}" + ", descending" * descending,
        dtype,
        [operand],
        lambda x: function(x, descending=descending),
        _peers(lambda x: x.sort(descending=descending)[int(positions)], operand.shape[-1]),
        reference=lambda x: x.sort(descending=descending, stable=True)[int(positions)],
    )


def draw_sampling(pick):
    k, width = pick.choice([5, 10, 20, 40, 50, 250]), pick.choice(sizes.VOCABULARIES[3:])
    return top_k(pick.dtype(0.5), pick.batch(256), width, k)


def draw_beams(pick):
    beams = pick.choice([2, 4, 5, 8])
    width = beams * pick.choice(sizes.VOCABULARIES)
    return top_k(pick.dtype(0.5), pick.batch(32), width, 2 * beams)


def draw_routing(pick):
    experts, k = pick.choice([(8, 2), (32, 4), (60, 4), (64, 6), (128, 8), (256, 8), (512, 10)])
    return top_k(pick.dtype(0.5), pick.rows(), experts, k)


def draw_logits(pick):
    operand = normal(pick.batch(128), pick.choice(sizes.VOCABULARIES))
    return sort(pick.dtype(0.5), operand, pick.chance(0.5), descending=True)


def draw_experts(pick):
    """Tokens in the order of their experts."""
    return sort(torch.int64, integers(pick.rows() * 8, below=128), positions=True)


def draw_scores(pick):
    """Frames to mask at random, or a quantile of many values."""
    shape = (pick.batch(256), pick.frames()) if pick.chance(0.5) else (pick.size(4096, 1 << 24),)
    return sort(pick.dtype(0.5), normal(*shape), pick.chance(0.5))


KINDS = [draw_sampling, draw_logits, draw_routing, draw_scores, draw_beams, draw_experts]
