"""The public functions of scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from legato._util.errors import ArgumentError
from legato.ir import dtypes
from legato.ops import random
from legato.ops.core import autocast
from legato.ops.core.arguments import as_float, as_int
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_real, astype, promote, together
from legato.ops.nn.attention import indices
from legato.ops.nn.attention.definition import Operands
from legato.ops.nn.attention.flash import attention_backward_p, attention_forward_p, attention_p


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    kv_length: ArrayLike | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    key: ArrayLike | None = None,
    cu_seqlens: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    page_table: ArrayLike | None = None,
) -> Array:
    """`softmax(q @ k.mT * scale) @ v`, for arrays [B, H, T, D]. `k` and `v` may have fewer heads.

    A boolean `mask` is true for unmasked keys, and a float one is added to the scores; it
    broadcasts to [B, H, queries, keys]. `kv_length`, a scalar or [B] on the device, says how many
    keys are live. `causal` aligns the last query with the last live key, where PyTorch aligns the
    first with the first. With `window`, a query attends only to keys fewer than that many positions
    from its own. `scale` defaults to `D ** -0.5`.

    `dropout` zeroes each weight with that probability, to the nearest 2**-16, and divides the rest
    by `1 - dropout`. Which ones depends only on `key`, from `lg.random`, and on their positions.

    With `cu_seqlens`, B is 1 and sequence n has the tokens from `cu_seqlens[n]` to
    `cu_seqlens[n + 1]`. Each attends to itself alone, as a row of a batch would, and has its own
    `kv_length`. A tuple of two arrays gives the bounds of the queries and those of the keys.

    With a `page_table` of [sequences, pages for each], `k` and `v` are a paged KV cache of
    [pages, heads, page size, D]. Key j of sequence n is at `j % page size` in the page
    `page_table[n, j // page size]`. It needs `kv_length`, and entries beyond that may be anything.
    `cu_seqlens` then packs only the queries, as chunked prefill does, and there can be no `mask`.
    A page that does not exist fails the call as a bad index does. So do bounds that do not rise
    from 0 to the number of tokens.

    A query with every key masked gives zeros. A NaN in a key or a value spoils only the queries
    that attend to it. A float mask's minus infinity masks the value alone, as it is added to the
    key's score. FlashAttention is about a hundred times slower where it has to leave such a value
    out, so clear padding or give `kv_length`. Gradients are PyTorch's, in which a masked NaN
    spreads, but for those beyond `kv_length`.

    From sm_80, a fixed D of up to 256 gets FlashAttention, forward and backward, and heads may be
    strided views of one matmul. In float32 that holds up to 128, with float32's accuracy and
    range. The scores are stored for larger heads with more than 4 queries, in forward mode, on the
    CPU, and where no tile fits the GPU's shared memory. `explain().declined` says when.
    """
    operands, params, dtype = _call(
        q, k, v, mask, causal, scale, kv_length, window, dropout, key, cu_seqlens, page_table
    )
    return _as(attention_p(*operands, **params), dtype)


def attention_forward(q: Array, k: Array, v: Array, **options: Any) -> list[Array]:
    """`lg.nn.attention`, and two statistics of its softmax, [B, H, T], for `attention_backward`.

    These two serve an importer whose forward and backward are separate programs.
    """
    operands, params, dtype = _call(q, k, v, **options)
    result, *statistics = attention_forward_p.many(*operands, **params)
    return [_as(result, dtype), *statistics]


def attention_backward(
    cotangent: Array, kept: Sequence[Array], q: Array, k: Array, v: Array, **options: Any
) -> list[Array]:
    """The cotangents of `q`, `k`, `v` and any `mask`. `kept` is what `attention_forward` gave."""
    operands, params, _ = _call(q, k, v, **options)
    result, *statistics = kept
    narrowed = (astype(x, operands[0].dtype) for x in (cotangent, result))
    found = attention_backward_p.many(*narrowed, *statistics, *operands, **params)
    given = [x for x in (q, k, v, options.get("mask")) if x is not None]
    return [_as(x, like.dtype) for x, like in zip(found, given, strict=False)]


def _as(x: Array, dtype: dtypes.DType) -> Array:
    return x if x.dtype == dtype else astype(x, dtype)


def _call(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    kv_length: ArrayLike | None = None,
    window: int | None = None,
    dropout: float = 0.0,
    key: ArrayLike | None = None,
    cu_seqlens: Any = None,
    page_table: ArrayLike | None = None,
) -> tuple[list[Any], dict[str, Any], dtypes.DType]:
    """The op's operands and parameters, and the dtype of the result."""
    chance = as_float("attention", "dropout", dropout)
    if not 0 <= chance <= 1:
        raise ArgumentError(f"attention: dropout must be from 0 to 1, not {dropout}")
    if chance and key is None:
        raise ArgumentError("attention: dropout needs a key, from lg.random.key or split")
    is_pair = isinstance(cu_seqlens, tuple) and len(cu_seqlens) == 2
    if is_pair and any(x is None for x in cu_seqlens):
        raise ArgumentError("attention: a pair of cu_seqlens needs the bounds of queries and keys")
    if is_pair and not any(isinstance(x, Integral) for x in cu_seqlens):
        bounds = cu_seqlens
    else:
        bounds = cu_seqlens, cu_seqlens if page_table is None else None
    seed = random.as_key("attention", key, q, k, v) if chance and key is not None else None
    arrays = together(*promote(q, k, v, inexact=True), mask, kv_length, seed, *bounds, page_table)
    dtype = as_real("attention", arrays[0]).dtype
    narrow, tf32 = autocast.compute_type(dtype, "matmul")
    params = {
        "causal": bool(causal),
        "scale": None if scale is None else as_float("attention", "scale", scale),
        "window": None if window is None else as_int("attention", "window", window, 1),
        "tf32": tf32,
        **({"dropout": chance} if chance else {}),
    }
    operands = indices.checked(Operands(*(_as(x, narrow) for x in arrays[:3]), *arrays[3:]))
    return operands.listed(), params, dtype
