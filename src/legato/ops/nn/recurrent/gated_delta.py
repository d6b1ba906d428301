"""The gated delta rule."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from legato._util.errors import DTypeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least, require_equal
from legato.ir.graph import TensorType
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_float, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, astype, promote, together, widen
from legato.ops.core.definition import Given, Sample
from legato.ops.nn.recurrent import varlen
from legato.ops.nn.recurrent.gated_delta_chunked import (
    CHUNK,
    SINCE,
    as_tokens,
    chunk_factors,
    delta_gradients_p,
    delta_prepare_p,
    delta_sweep_p,
    in_chunks,
)
from legato.ops.pointwise.transcendental import rsqrt
from legato.ops.reduce.cumulative import cumulative_sum
from legato.ops.reduce.reductions import add_terms
from legato.ops.shape import views
from legato.ops.shape.creation import zeros

_NAME = "gated_delta_rule"
#: Up to this many tokens in a sequence are better taken one by one than as a chunk.
FEW_TOKENS = 8
NORM_EPS = 1e-6


def gated_delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    g: ArrayLike,
    beta: ArrayLike,
    scale: float | None = None,
    initial_state: ArrayLike | None = None,
    l2norm: bool = False,
    cu_seqlens: ArrayLike | None = None,
) -> tuple[Array, Array]:
    """The outputs [B, T, HV, V] and the last state [B, HV, K, V] of this step for each token:

        S = exp(g) * S;  S += beta * outer(k, v - k @ S);  o = scale * q @ S

    `q` and `k` are [B, T, H, K], `v` is [B, T, HV, V], and `g`, which is at most 0, and `beta` are
    [B, T, HV]. HV is a multiple of H. The state is float32, or float64 for such input, and starts
    as zeros unless given. `scale` defaults to `K ** -0.5`. `l2norm` first scales `q` and `k` to
    length 1. With `cu_seqlens`, B is 1, sequence n has the tokens from `cu_seqlens[n]` to
    `cu_seqlens[n + 1]`, and there is a state for each.

    These are the conventions of flash-linear-attention and of Qwen3.5: `g` is the log of the decay.
    `cu_seqlens` must rise from 0 to T, or the call fails as at a bad index. B, T and the number of
    sequences may be dynamic. Any split of a sequence, with the state carried, gives the result of
    the whole. All five operands and the state have gradients, for which only the states between
    chunks of 64 are kept. A value that is not finite spoils the outputs from its token on.

    From sm_80, fp16 and bf16 with a T that is over 8 or dynamic, K up to 128, and K and V multiples
    of 8, run as chunks on tensor cores, forward and backward. The state is then rounded to that
    dtype wherever it is multiplied. Other sizes, and float32, run on a GPU as one kernel, token by
    token with the state in registers, if K is at most 1024. Other gradients, and float64, run the
    chunks as library GEMMs in a loop.
    """
    arrays = together(q, k, v, g, beta, initial_state, cu_seqlens)
    qkv = [as_real(_NAME, x) for x in promote(*arrays[:3], inexact=True)]
    rest = (x if x is None else as_real(_NAME, x) for x in arrays[3:6])
    if g is None or beta is None:
        raise DTypeError(f"{_NAME}: g and beta must be arrays")
    factor = None if scale is None else as_float(_NAME, "scale", scale)
    o, state = gated_delta_rule_p.many(*qkv, *rest, arrays[6], scale=factor, l2norm=bool(l2norm))
    return o, state


def _check(
    q: Array, k: Array, v: Array, g: Array, beta: Array, state: Array | None, cu: Array | None
) -> dim.Shape:
    """The shape of the state."""
    require_rank(_NAME, "q", q.shape, 4)
    require_rank(_NAME, "v", v.shape, 4)
    require_shape(_NAME, "k", k.shape, q.shape)
    require_shape(_NAME, "v", v.shape, (*q.shape[:2], *v.shape[2:]))
    require_shape(_NAME, "g", g.shape, v.shape[:3])
    require_shape(_NAME, "beta", beta.shape, v.shape[:3])
    message = f"{_NAME}: {v.shape[2]} value heads do not split among {q.shape[2]} key heads"
    require_at_least(dim.minimum(q.shape[2], v.shape[2]), 1, message)
    require_equal(v.shape[2] % q.shape[2], 0, message)
    count = q.shape[0]
    if cu is not None:
        if dtypes.kind(cu.dtype) != "int":
            raise DTypeError(f"{_NAME}: cu_seqlens must be integers, not {cu.dtype}")
        require_rank(_NAME, "cu_seqlens", cu.shape, 1)
        require_at_least(cu.shape[0], 1, f"{_NAME}: cu_seqlens is empty")
        require_equal(count, 1, f"{_NAME}: packed sequences have a batch of 1, not {count}")
        count = cu.shape[0] - 1
    shape = (count, v.shape[2], q.shape[3], v.shape[3])
    if state is not None:
        require_shape(_NAME, "initial_state", state.shape, shape)
    return shape


def _inverse_length(x: Array) -> Array:
    return rsqrt((widen(x) * widen(x)).sum(-1, keepdims=True) + NORM_EPS)


def chunk_length(length: dim.Size) -> int:
    return max(length, 1) if isinstance(length, int) and length <= FEW_TOKENS else CHUNK


class Aligned(NamedTuple):
    """q, k, v, g and beta, after any `l2norm`, and with each sequence at the start of a chunk."""

    tokens: list[Array]
    chunk: int
    alignment: varlen.Alignment | None

    @property
    def bounds(self) -> Array | None:
        return self.alignment.bounds if self.alignment else None

    def spread(self, x: Array) -> Array:
        return self.alignment.spread(x) if self.alignment else x

    def packed(self, x: Array) -> Array:
        return self.alignment.packed(x) if self.alignment else x


def _aligned(tokens: list[Array], cu: Array | None, l2norm: bool) -> Aligned:
    length = tokens[0].shape[1]
    chunk = chunk_length(length)
    if l2norm:
        tokens = [*(astype(x * _inverse_length(x), x.dtype) for x in tokens[:2]), *tokens[2:]]
    alignment = None if cu is None else varlen.align(cu, length, chunk)
    return Aligned(list(map(alignment.spread, tokens)) if alignment else tokens, chunk, alignment)


def _prepared(own: Aligned, scale: float) -> tuple[Array, Callable[[Array, Array, str], Any]]:
    """The factors, and a sweep as a function of its values, its state and what it gives."""
    q, k, _, g, beta = own.tokens
    factors = chunk_factors(g, beta, own.chunk)
    inverse, scores = delta_prepare_p.many(q, k, factors, scale=scale)
    return factors, lambda v, state, gives: delta_sweep_p.many(
        q, k, v, factors, inverse, scores, state, own.bounds, scale=scale, gives=gives
    )


def _gradients(
    own: Aligned, state: Array, cotangent: Array, of_final: Array, *, scale: float
) -> list[Array]:
    (q, k, v, _, beta), (factors, sweep) = own.tokens, _prepared(own, scale)
    u, states = sweep(v, state, "states")
    y, later, of_state = sweep(cotangent, of_final, "cotangents")
    *of_qk, sums = delta_gradients_p.many(
        q, k, cotangent, u, y, states, later, factors, scale=scale
    )
    (batch, length, value_heads, parts, _), key_dim = sums.shape, q.shape[3]
    of_qk = [x.reshape(batch, length, value_heads * parts, key_dim) for x in of_qk]

    sums = add_terms(sums, 3)
    by_chunk = in_chunks(sums, value_heads, own.chunk)
    kept = factors[..., SINCE, -1] * (widen(states) * widen(later)).sum((-2, -1))
    of_last = (by_chunk[..., 2].sum(-1) + kept)[..., None]
    of_g = (
        views.flip(cumulative_sum(views.flip(by_chunk[..., 0], axis=-1), axis=-1), axis=-1)
        + of_last
    )
    of_beta = sums[..., 1] + (widen(y) * widen(v)).sum(-1)
    return [*of_qk, beta[..., None] * y, as_tokens(of_g, length), of_beta, of_state]


def pull_back(
    gradients: Callable[[Aligned, Array, Array, Array], list[Array]],
    of_o: Array | None,
    of_final: Array | None,
    *operands: Any,
    l2norm: bool,
) -> list[Array]:
    """The rule's backward, around a function of the tokens, the state and the two cotangents.

    That gives the gradients of the aligned tokens and of the state. Those of q and k may have
    several neighbouring terms for each head.
    """
    *tokens, state, cu = operands
    own = _aligned(tokens, cu, l2norm)
    q, _, v, *_ = own.tokens
    cotangent = zeros(v.shape, v.dtype) if of_o is None else own.spread(of_o)
    of_final = zeros(state.shape, state.dtype) if of_final is None else of_final
    *found, of_state = gradients(own, state, cotangent, of_final)
    by_head = *q.shape[:3], found[0].shape[2] // q.shape[2], q.shape[3]
    found[:2] = [add_terms(x.reshape(*by_head), 3) for x in found[:2]]
    for n, x in enumerate(tokens):
        if l2norm and n < 2:
            of_unit, factor = own.packed(found[n]), _inverse_length(x)
            along = factor * factor * (x * of_unit).sum(-1, keepdims=True)
            found[n] = astype(factor * (of_unit - x * along), x.dtype)
        else:
            found[n] = own.packed(astype(found[n], x.dtype))
    return [*found, of_state, *([] if cu is None else [zeros(cu.shape, cu.dtype)])]


def _fixed_sizes(*operands: TensorType, **params: object) -> dim.Shape:
    """Heads and channels, and the length if it is short."""
    shapes = [x.shape for x in operands]
    few = (shape[1] for shape in shapes if shape[1:] and dim.at_least(FEW_TOKENS, shape[1]))
    return (*few, *(size for shape in shapes for size in shape[2:]))


def _batch(at: rules.Batch, *operands: Array, **params: Any) -> Any:
    packed = dtypes.kind(operands[-1].dtype) == "int"
    return NotImplemented if packed else rules.folded()(at, *operands, **params)


_TOKENS = [
    Given((2, 3, 1, 8), low=-0.5, high=0.5),
    Given((2, 3, 2, 4)),
    Given((2, 3, 2), low=-0.9, high=-0.1),
]


def _sample(q: Array, v: Array, g: Array) -> Any:
    return gated_delta_rule(q, q[:, ::-1], v, g=g, beta=-g, l2norm=True)


def _backward_sample(q: Array, v: Array, g: Array) -> Any:
    state = zeros((q.shape[0], 2, 8, 4), q.dtype)
    return delta_backward_p.many(v, None, q, q, v, g, -g, state, None, scale=0.5, l2norm=False)


@composite(samples=[Sample(_backward_sample, *_TOKENS)], batch=_batch, fixed_sizes=_fixed_sizes)
def delta_backward_p(
    of_o: Array | None, of_final: Array | None, *operands: Any, scale: float, l2norm: bool
) -> list[Array]:
    """It computes the states again, and keeps only those between chunks."""
    return pull_back(partial(_gradients, scale=scale), of_o, of_final, *operands, l2norm=l2norm)


@composite(
    samples=[Sample(_sample, *_TOKENS)],
    backward=delta_backward_p,
    batch=_batch,
    fixed_sizes=_fixed_sizes,
)
def delta_rule_p(*operands: Any, scale: float, l2norm: bool) -> list[Array]:
    """The rule on checked operands: q, k, v, g, beta, the state, and the bounds or None."""
    *tokens, state, cu = operands
    own = _aligned(tokens, cu, l2norm)
    _, sweep = _prepared(own, scale)
    o, final = sweep(own.tokens[2], state, "outputs")
    return [own.packed(o), final]


@composite(samples=[Sample(_sample, *_TOKENS)], fixed_sizes=_fixed_sizes)
def gated_delta_rule_p(
    q: Array,
    k: Array,
    v: Array,
    g: Array,
    beta: Array,
    state: Array | None,
    cu_seqlens: Array | None,
    *,
    scale: float | None,
    l2norm: bool,
) -> list[Array]:
    shape, wide = _check(q, k, v, g, beta, state, cu_seqlens), dtypes.widened(q.dtype)
    state = zeros(shape, wide) if state is None else state
    if cu_seqlens is not None:
        cu_seqlens = varlen.checked_bounds(_NAME, cu_seqlens, q.shape[1])
    scale = max(int(q.shape[3]), 1) ** -0.5 if scale is None else scale
    rest = (astype(x, wide) for x in (g, beta, state))
    return list(delta_rule_p.many(q, k, v, *rest, cu_seqlens, scale=scale, l2norm=l2norm))
