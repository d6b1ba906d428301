"""Operands for grouped matmuls, and what NumPy makes of them in double precision."""

import numpy as np

import legato as lg
from legato import nn
from tests.support import normal

#: Bits, the dtype of the values, the group size, and whether there are minima.
FORMATS = {
    "int4": (4, np.uint8, 32, True),
    "int4-16": (4, np.uint8, 16, False),
    "int4-24": (4, np.uint8, 24, True),
    "int8": (8, np.int8, 64, False),
    "e4m3": (8, lg.float8_e4m3fn, None, False),
    "e5m2": (8, lg.float8_e5m2, 32, True),
}


def wide(x):
    return np.asarray(x).astype(np.float64)


def choices(*shape, experts):
    """Skewed, so that the last experts have few rows or none."""
    return (np.random.default_rng(shape).random(shape) ** 3 * experts * 0.9).astype(np.int64)


def stacked(shape, dtype, format=None, seed=0):
    """Weights, and their values."""
    if format is None:
        weights = (normal(*shape, seed=seed) * shape[2] ** -0.5).astype(dtype)
        return weights, wide(weights)
    bits, stored, size, has_minima = FORMATS[format]
    size, rng = size or shape[2], np.random.default_rng(seed)
    low, high = (0, 16) if bits == 4 else (-128, 128)
    values, table = (
        rng.integers(low, high, shape).astype(stored),
        (*shape[:2], -(-shape[2] // size)),
    )
    scales = (rng.uniform(0.5, 1, table) / high * shape[2] ** -0.5).astype(dtype)
    minima = (rng.uniform(-0.5, 0, table) * shape[2] ** -0.5 * has_minima).astype(dtype)
    weights = nn.QuantizedWeight.pack(
        values, scales, minima if has_minima else None, bits=bits, dtype=dtype, group_size=size
    )
    scale, minimum = (wide(x).repeat(size, -1)[..., : shape[2]] for x in (scales, minima))
    return weights, wide(values) * scale + minimum


def products(x, weights, groups):
    rows = np.broadcast_shapes(x.shape[:-1], groups.shape)
    x, groups = np.broadcast_to(wide(x), (*rows, x.shape[-1])), np.broadcast_to(groups, rows)
    result = np.zeros((*rows, weights.shape[1]))
    for expert, matrix in enumerate(wide(weights)):
        result[groups % len(weights) == expert] = x[groups % len(weights) == expert] @ matrix.T
    return result


def gradients(x, weights, groups, cotangent):
    """To `x` [tokens, 1, K] and to the weights."""
    of_x = products(cotangent, wide(weights).mT, groups).sum(1, keepdims=True)
    masked = (wide(cotangent) * (groups == n)[..., None] for n in range(len(weights)))
    return of_x, np.stack([y.sum(1).T @ wide(x)[:, 0] for y in masked])


def with_gradients(x, weights, groups, cotangent):
    result, pull_back = lg.vjp(lambda x, w: nn.grouped_matmul(x, w, groups), x, weights)
    return [result, *pull_back(cotangent)]


def block(x, gain, gate, up, down, groups, shares):
    """A decoder layer's second half, after its router."""
    rows = nn.rms_norm(x, x.shape[-1], gain, 1e-6)[:, None]
    hidden = nn.silu(nn.grouped_matmul(rows, gate, groups)) * nn.grouped_matmul(rows, up, groups)
    return x + (nn.grouped_matmul(hidden, down, groups) * shares[..., None]).sum(1).astype(x.dtype)


def block_case(tokens, top_k, experts, size, inner, dtype, format=None):
    """The operands of `block`, and its result."""
    x, gain = (normal(tokens, size) / 16).astype(dtype), normal(size).astype(dtype)
    shapes = [(experts, inner, size)] * 2 + [(experts, size, inner)]
    weights, exact = zip(*(stacked(s, dtype, format, n) for n, s in enumerate(shapes)), strict=True)
    groups, shares = choices(tokens, top_k, experts=experts), normal(tokens, top_k)
    rows = wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + 1e-6) * wide(gain)
    gate, up = (products(rows[:, None], w, groups) for w in exact[:2])
    each = products(gate / (1 + np.exp(-gate)) * up, exact[2], groups)
    expected = wide(x) + (each * shares[..., None]).sum(1)
    return (x, gain, *weights, groups, shares), expected.astype(dtype)
