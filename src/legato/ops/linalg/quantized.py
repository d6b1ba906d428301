"""Matmuls by weights of 4 or 8 bits, and the layout in which those are kept.

| Array | Shape | Holds |
|---|---|---|
| `qweight` | [..., N, K] | int8 or float8 values, in their order |
| `qweight` | [..., N, K / 8] | uint32 words of eight unsigned int4 |
| `scales` | [..., N, groups, 1 or 2] | each group's scale, and then its minimum if it has one |

A weight is `value * scale + minimum`. Four words hold 32 neighbouring int4, so that word t is what
thread t of a quad needs for `mma.m16n8k16`: its nibble `i + 4 * h` is number `8 * i + 2 * t + h`.
A shift and a mask then give a register of the fragment. Rows stay whole, so they can be gathered.
"""

from __future__ import annotations

from legato.ir import dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype
from legato.ops.reduce import reductions
from legato.ops.shape.creation import arange

#: K is a multiple of this.
BLOCK_K = 32
INT4_PER_WORD = 8


def row_length(qweight: Array | TensorType) -> Size:
    """K."""
    return qweight.shape[-1] * (INT4_PER_WORD if qweight.dtype == dtypes.uint32 else 1)


def _shifts() -> Array:
    """By i, t and h."""
    i, h = (arange(n, dtype=dtypes.uint32) for n in (4, 2))
    return 4 * i[:, None, None] + 16 * h


def pack_int4(values: Array) -> Array:
    *rows, k = values.shape
    nibbles = astype(values, dtypes.uint32).reshape(*rows, k // BLOCK_K, 4, 4, 2) & 15
    words = reductions.sum(nibbles << _shifts(), axis=(-3, -1), dtype=dtypes.uint32)
    return words.reshape(*rows, k // INT4_PER_WORD)


def unpack(qweight: Array) -> Array:
    """The values, as [..., N, K]."""
    if qweight.dtype != dtypes.uint32:
        return qweight
    *rows, words = qweight.shape
    nibbles = (qweight.reshape(*rows, words // 4, 1, 4, 1) >> _shifts()) & 15
    return nibbles.reshape(*rows, row_length(qweight))


def dequantize(qweight: Array, scales: Array, dtype: DType) -> Array:
    *rows, groups, parts = scales.shape
    k, wide = row_length(qweight), dtypes.promote(dtype, dtypes.float32)
    scales = astype(scales, wide)
    weights = astype(unpack(qweight), wide).reshape(*rows, groups, k // groups) * scales[..., :1]
    return astype(weights + scales[..., 1:] if parts == 2 else weights, dtype).reshape(*rows, k)
