"""The GEMM of a backend's own template, which consumers fuse into. The compiler finds these."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ir.dtypes import DType
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg.matmul import bmm
from legato.ops.shape.views import concat


def _gated(x: Array, bias: Array, gate: Array, up: Array) -> Array:
    both = fused_gemm_p(x, bias, gate, up, mn_major=(False, False), dtype=x.dtype)
    return both[:, :64] * both[:, 64:]


def _transposed(a: Array, b: Array) -> Array:
    return fused_gemm_p(a, None, b, mn_major=(True, True), dtype=dtypes.float32).mT


@composite(
    samples=[
        Sample(_gated, *(Given(s, dtypes.float16) for s in ((FREE, 9), (128,), (64, 9), (64, 9)))),
        Sample(_transposed, *(Given((2, FREE, n), dtypes.bfloat16) for n in (11, 16))),
    ],
    transparent=True,
)
def fused_gemm_p(
    a: Array, bias: Array | None, *weights: Array, mn_major: tuple[bool, bool], dtype: DType
) -> Array:
    """`a` [..., M, K] times each of `weights` [..., N, K], side by side, plus `bias`, rounded once.

    `mn_major` says whether `a`, and whether the weights, come with their last two axes swapped.
    """
    a, wide = a.mT if mn_major[0] else a, dtypes.widened(a.dtype)
    result = concat([bmm(a, w if mn_major[1] else w.mT, wide) for w in weights], axis=-1)
    return astype(result if bias is None else result + bias, dtype)
