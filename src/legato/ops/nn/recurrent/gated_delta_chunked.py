"""The gated delta rule a chunk of tokens at a time, in the steps that have kernels.

With G the cumulative sum of g in a chunk, and D[i, j] = exp(G[i] - G[j]) for i >= j:

    inverse = (I + strict_lower(beta * k k' * D))^-1        scores = scale * q k' * D
    U = inverse (beta * (v - exp(G) * k S))                 o = scale * exp(G) * q S + scores U
    S <- exp(G[-1]) * S + (exp(G[-1] - G) * k)' U

Tokens are [B, T, heads, channels], and what belongs to a chunk is [B, HV, chunks, ...]. With
`bounds`, B is 1, and sequence n has the chunks from `bounds[n]` to `bounds[n + 1]`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ops.control.scan import scan
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg.matmul import bmm
from legato.ops.linalg.triangular import solve_triangular
from legato.ops.nn.recurrent import varlen
from legato.ops.pointwise import arithmetic
from legato.ops.pointwise.logic import isfinite, where
from legato.ops.pointwise.transcendental import exp
from legato.ops.reduce import reductions
from legato.ops.reduce.cumulative import cumulative_sum
from legato.ops.shape import views
from legato.ops.shape.creation import arange, eye, tril
from legato.ops.shape.padding import pad_axis

#: The tokens in a chunk, and the value channels in one part of a gradient.
CHUNK = 64
PART = 64
#: The rows of a chunk's factors: exp(G), exp(G[-1] - G), beta, and G as the sum of two floats.
SINCE, UNTIL, BETA, HIGH, LOW = range(5)
# Below these exp is 0, and a larger sum would only lose the differences within it.
_MIN_LOG = {dtypes.float32: -104.0, dtypes.float64: -746.0}


def in_chunks(x: Array, heads: Size, chunk: int) -> Array:
    """[B, T, H, D] as [B, `heads`, chunks, chunk, D], with zeros at the end."""
    batch, length, own, head_dim = x.shape
    count = dim.ceildiv(length, chunk)
    x = pad_axis(x, 1, 0, count * chunk - length).reshape(batch, count, chunk, own, 1, head_dim)
    x = views.broadcast_to(x, (batch, count, chunk, own, heads // own, head_dim))
    return views.moveaxis(x.reshape(batch, count, chunk, heads, head_dim), 3, 1)


def as_tokens(x: Array, length: Size) -> Array:
    """[B, HV, chunks, chunk, ...] as [B, T, HV, ...]."""
    batch, heads, count, chunk, *rest = x.shape
    x = views.moveaxis(x.reshape(batch, heads, count * chunk, *rest), 1, 2)
    return views.narrow(x, 1, 0, length)


def chunk_factors(g: Array, beta: Array, chunk: int) -> Array:
    """[B, HV, chunks, 5, chunk]"""
    g, beta = (in_chunks(x[..., None], x.shape[2], chunk)[..., 0] for x in (g, beta))
    exact = astype(arithmetic.maximum(g, _MIN_LOG[g.dtype]), dtypes.float64)
    exact = cumulative_sum(exact, axis=-1) if chunk > 1 else exact
    high, rest = astype(exact, g.dtype), astype(exact[..., -1:] - exact, g.dtype)
    return views.stack([exp(high), exp(rest), beta, high, astype(exact - high, g.dtype)], axis=-2)


def _wide_chunks(factors: Array, *tokens: Array) -> list[Array]:
    return [in_chunks(widen(x), factors.shape[1], int(factors.shape[-1])) for x in tokens]


def _column(factors: Array, row: int) -> Array:
    return factors[..., row, :, None]


def _decays(factors: Array) -> Array:
    high, low = (_column(factors, row) - factors[..., row, None, :] for row in (HIGH, LOW))
    places = arange(factors.shape[-1])
    return exp(where(places[:, None] >= places, high + low, -math.inf))


def _lower_matmul(lower: Array, x: Array) -> Array:
    """`lower @ x`, with NaN in each column from the first row of `x` that is not finite.

    The zeros above the diagonal would carry it to the earlier rows too.
    """
    if dim.same(x.shape[-2], 1):
        return bmm(lower, x)
    rows, finite = arange(x.shape[-2], dtype=dtypes.int32)[:, None], isfinite(x)
    first = reductions.reduce("min", where(finite, x.shape[-2], rows), -2, keepdims=True)
    return where(rows < first, bmm(lower, where(finite, x, 0)), math.nan)


def _over_chunks(
    step: Callable[..., tuple[Array, list[Array]]],
    start: Array,
    chunks: Sequence[Array],
    bounds: Array | None,
    reverse: bool,
) -> tuple[Array, list[Array]]:
    """Each sequence's last state, and what `step(state, *chunk)` gives beside the next, stacked."""
    count, xs = chunks[0].shape[2], [views.moveaxis(x, 2, 0) for x in chunks]
    if bounds is None and dim.same(count, 1):
        final, found = step(start, *(x[0] for x in xs))
        return final, [y[:, :, None] for y in found]
    if bounds is None:
        final, found = scan(lambda state, x: step(state, *x), start, xs, reverse=reverse)
        return final, [views.moveaxis(y, 0, 2) for y in found]

    def restarting(state: Array, x: list[Array]) -> tuple[Array, list[Array]]:
        first, fresh, *chunk = x
        state, found = step(where(first, fresh, state), *chunk)
        return state, [state[0], *found]

    numbers, owner = arange(start.shape[0]), varlen.owners(bounds, count)
    edges = varlen.at(bounds, numbers), varlen.at(bounds, numbers + 1) - 1
    first = varlen.at(edges[reverse], owner) == arange(count)
    xs = [first, varlen.at(start, owner), *xs]
    unused = varlen.at(start, arange(1))
    _, (states, *found) = scan(restarting, unused, xs, reverse=reverse)
    return varlen.at(states, edges[not reverse]), [views.moveaxis(y, 0, 2) for y in found]


def _sample(q: Array, v: Array, g: Array, state: Array) -> list[Array]:
    """Each step once, on arrays that are only of the right shapes."""
    factors = chunk_factors(g, -g, CHUNK)
    inverse, scores = delta_prepare_p.many(q, q, factors, scale=0.5)
    known = (q, q, v, factors, inverse, scores, state, None)
    u, states = delta_sweep_p.many(*known, scale=0.5, gives="states")
    y, later, _ = delta_sweep_p.many(*known, scale=0.5, gives="cotangents")
    gradients = delta_gradients_p.many(q, q, v, u, y, states, later, factors, scale=0.5)
    # They come from 16-bit values, and are no more exact than those.
    return [astype(x, q.dtype) for x in gradients]


_SAMPLES = [
    Sample(
        _sample,
        Given((1, FREE, 1, 8), dtypes.float16, -0.3, 0.3),
        Given((1, FREE, 1, 8), dtypes.float16),
        Given((1, FREE, 1), low=-0.5, high=-0.1),
        Given((1, 1, 8, 8)),
    )
]


@composite(samples=_SAMPLES)
def delta_prepare_p(q: Array, k: Array, factors: Array, *, scale: float) -> list[Array]:
    """Each chunk's inverse and scores, which do not depend on the state."""
    (queries, keys), decays = _wide_chunks(factors, q, k), _decays(factors)
    inverse = views.broadcast_to(eye(factors.shape[-1], dtype=factors.dtype), decays.shape)
    if not dim.same(factors.shape[-1], 1):
        system = _column(factors, BETA) * bmm(keys, keys.mT) * decays
        inverse = solve_triangular(system, inverse, lower=True, unit_diagonal=True)
    scores = tril(bmm(queries, keys.mT) * decays * scale)
    return [astype(x, q.dtype) for x in (inverse, scores)]


@composite(samples=_SAMPLES)
def delta_sweep_p(
    q: Array,
    k: Array,
    v: Array,
    factors: Array,
    inverse: Array,
    scores: Array,
    state: Array,
    bounds: Array | None,
    *,
    scale: float,
    gives: str,
) -> list[Array]:
    """Carry the state through the chunks. What it `gives` is one of:

    - "outputs": o, and the last state.
    - "states": U, and the state before each chunk, transposed.
    - "cotangents": going backward, with those of o and of the last state as `v` and `state`. That
      of the right-hand side of U, that of the state after each chunk, transposed, and that of the
      first state.
    """

    def forward(
        state: Array, q: Array, k: Array, v: Array, factors: Array, inverse: Array, scores: Array
    ) -> Any:
        since, until, beta = (_column(factors, row) for row in (SINCE, UNTIL, BETA))
        u = _lower_matmul(inverse, beta * (v - since * bmm(k, state)))
        after = since[..., -1:, :] * state + bmm(k.mT, until * u)
        if gives == "states":
            return after, [u, state.mT]
        return after, [scale * since * bmm(q, state) + _lower_matmul(scores, u)]

    def backward(
        state: Array, q: Array, k: Array, v: Array, factors: Array, inverse: Array, scores: Array
    ) -> Any:
        since, until, beta = (_column(factors, row) for row in (SINCE, UNTIL, BETA))
        y = bmm(inverse.mT, bmm(scores.mT, v) + until * bmm(k, state))
        change = bmm(q.mT, scale * since * v) - bmm(k.mT, since * beta * y)
        return since[..., -1:, :] * state + change, [y, state.mT]

    reverse = gives == "cotangents"
    chunks = [*_wide_chunks(factors, q, k, v), factors, widen(inverse), widen(scores)]
    final, (tokens, *states) = _over_chunks(
        backward if reverse else forward, state, chunks, bounds, reverse
    )
    found = [astype(x, q.dtype) for x in (as_tokens(tokens, q.shape[1]), *states)]
    return found if gives == "states" else [*found, final]


@composite(samples=_SAMPLES)
def delta_gradients_p(
    q: Array,
    k: Array,
    cotangent: Array,
    u: Array,
    y: Array,
    states: Array,
    later: Array,
    factors: Array,
    *,
    scale: float,
) -> list[Array]:
    """What each part of the value channels adds to the gradients, as [B, T, HV, parts, ...].

    `y` and `later` are the cotangents from the backward sweep. The results are for q, for k, and
    three for each token: for G, for beta, and for the last G of the chunk.
    """
    values = u.shape[3]
    width = min(values, PART) if isinstance(values, int) else values
    parts = dim.ceildiv(values, max(width, 1)) if isinstance(values, int) else 1

    def cut(x: Array) -> Array:
        """[..., values, n] as [..., parts, width, n]."""
        return pad_axis(x, 3, 0, parts * width - values).reshape(
            *x.shape[:3], parts, width, x.shape[4]
        )

    length, (q, k) = q.shape[1], (x[:, :, :, None] for x in _wide_chunks(factors, q, k))
    cotangent, u, y = (cut(x.mT).mT for x in _wide_chunks(factors, cotangent, u, y))
    states, later, factors = cut(widen(states)), cut(widen(later)), factors[:, :, :, None]
    since, until, beta = (_column(factors, row) for row in (SINCE, UNTIL, BETA))
    of_scores = bmm(cotangent, u.mT) * _decays(factors) * scale
    of_system = -tril(bmm(y, u.mT) * _decays(factors), k=-1)

    of_q = scale * since * bmm(cotangent, states) + bmm(of_scores, k)
    # A key reads the state and the keys before it, and is written for those after it.
    reading = bmm(of_system, k) - since * bmm(y, states)
    carried = until * bmm(u, later)
    written = carried + bmm(of_scores.mT, q) + bmm((beta * of_system).mT, k)
    of_k = beta * reading + written
    sums = [(q * of_q + k * (beta * reading - written)), k * reading, k * carried]
    found = (of_q, of_k, views.stack([x.sum(-1) for x in sums], axis=-1))
    return [as_tokens(views.moveaxis(x, 3, 4), length) for x in found]
