"""A grouped matmul with its neighbours in a mixture of experts. The compiler finds these."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg.grouped_matmul import grouped_gemm_p
from legato.ops.nn.norm_linear import normalized
from legato.ops.reduce import reductions
from legato.ops.shape.views import concat


def _sample(x: Array, groups: Array, gain: Array, shares: Array, gate: Array, up: Array) -> Array:
    both = fused_grouped_gemm_p(x, groups, gain, None, None, gate, up, count=2, norm="rms", eps=0.1)
    hidden, each = (both[..., :16] * both[..., 16:]).reshape(-1, 16), groups.reshape(-1, 1)
    return fused_grouped_gemm_p(
        hidden / 64, each, None, None, shares, up, count=1, norm=None, eps=0
    )


@composite(
    samples=[
        Sample(
            _sample,
            Given((tokens, 16)),
            Given((tokens, 2), dtypes.int32, -1, 2),
            *map(Given, ((16,), (tokens, 2), (3, 16, 16), (3, 16, 16))),
        )
        for tokens in (2, FREE)
    ],
    transparent=True,
)
def fused_grouped_gemm_p(
    x: Array,
    groups: Array,
    gain: Array | None,
    shift: Array | None,
    shares: Array | None,
    *stored: Array,
    count: int,
    norm: str | None,
    eps: float,
) -> Array:
    """`grouped_gemm` of `x`, after a "layer" or "rms" norm if any, by `count` weights in a row.

    With `shares` [G, S], each S neighbouring rows of that give their weighted sum, as [G, N].
    """
    x = normalized(x, gain, shift, norm, eps)
    each = len(stored) // count
    weights = (stored[n : n + each] for n in range(0, len(stored), each))
    result = concat([grouped_gemm_p(x, groups, *w, transposed=False) for w in weights], axis=-1)
    if shares is None:
        return result
    rows = astype(result, shares.dtype).reshape(*shares.shape, result.shape[2])
    return reductions.sum(rows * shares[..., None], 1)
