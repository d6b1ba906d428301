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

from legato._util.errors import DTypeError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg.matmul import bmm
from legato.ops.reduce import reductions
from legato.ops.shape.creation import arange
from legato.ops.shape.views import concat

#: K is a multiple of this.
BLOCK_K = 32
INT4_PER_WORD = 8


def row_length(qweight: Array | TensorType) -> Size:
    """K."""
    return qweight.shape[-1] * (INT4_PER_WORD if qweight.dtype == dtypes.uint32 else 1)


def _shifts(words: Array) -> Array:
    """By i, t and h."""
    i, h = (arange(n, dtype=dtypes.uint32, device=words.device) for n in (4, 2))
    return 4 * i[:, None, None] + 16 * h


def pack_int4(values: Array) -> Array:
    *rows, k = values.shape
    nibbles = astype(values, dtypes.uint32).reshape(*rows, k // BLOCK_K, 4, 4, 2) & 15
    words = reductions.sum(nibbles << _shifts(values), axis=(-3, -1), dtype=dtypes.uint32)
    return words.reshape(*rows, k // INT4_PER_WORD)


def unpack(qweight: Array) -> Array:
    """The values, as [..., N, K]."""
    if qweight.dtype != dtypes.uint32:
        return qweight
    *rows, words = qweight.shape
    nibbles = (qweight.reshape(*rows, words // 4, 1, 4, 1) >> _shifts(qweight)) & 15
    return nibbles.reshape(*rows, row_length(qweight))


def dequantize(qweight: Array, scales: Array, dtype: DType) -> Array:
    *rows, groups, parts = scales.shape
    k, wide = row_length(qweight), dtypes.promote(dtype, dtypes.float32)
    scales = astype(scales, wide)
    weights = astype(unpack(qweight), wide).reshape(*rows, groups, k // groups) * scales[..., :1]
    return astype(weights + scales[..., 1:] if parts == 2 else weights, dtype).reshape(*rows, k)


def _check(x: Array, qweight: Array, scales: Array) -> None:
    """What a kernel relies on. A saved program may hold anything."""
    is_packed = qweight.dtype in (dtypes.uint32, dtypes.int8, *dtypes.FLOAT8)
    if not is_packed or any(dtypes.kind(a.dtype) != "float" for a in (x, scales)):
        given = ", ".join(str(a.dtype) for a in (x, qweight, scales))
        raise DTypeError(f"quantized_matmul takes floats, packed weights and scales, not {given}")
    ranks = x.ndim, qweight.ndim, scales.ndim
    if ranks != (2, 2, 3) or not any(dim.same(scales.shape[2], n) for n in (1, 2)):
        raise ShapeError("quantized_matmul takes a matrix of weights, as `pack` lays it out")
    k, problem = row_length(qweight), "quantized_matmul: the sizes of its operands do not agree"
    for size, wanted in ((x.shape[1], k), (scales.shape[0], qweight.shape[0]), (k % BLOCK_K, 0)):
        require_equal(size, wanted, problem)


def _sample(x: Array, values: Array, scales: Array, bytes: Array) -> list[Array]:
    pairs = (pack_int4(values), scales), (bytes, scales[:, :1, :1])
    return [quantized_matmul_p(x, *pair, fp8_input=False) for pair in pairs]


def sample_operands(rows: int, dtype: DType) -> tuple[Given, ...]:
    """x, int4 values to be packed, scales and int8 values."""
    values = Given((5, 64), dtypes.int8, 0, 15), Given((5, 2, 2), dtype, -0.1, 0.1)
    return Given((rows, 64), dtype), *values, Given((5, 64), dtypes.int8, -20, 20)


@composite(
    samples=[
        Sample(_sample, *sample_operands(rows, dtype))
        for rows, dtype in ((FREE, dtypes.float32), (1, dtypes.bfloat16), (FREE, dtypes.float16))
    ],
    fixed_sizes=lambda x, *weights, **params: [n for weight in weights for n in weight.shape],
    batch=rules.folded(shared=1),
    keeps_kernel=True,
)
def quantized_matmul_p(x: Array, *weights: Array, fp8_input: bool) -> Array:
    """`x` [M, K] times the transposes of `weights`, side by side. Each is a qweight and its scales.

    With `fp8_input`, a backend may round `x` to the float8 of the weights too.
    """
    pairs = list(zip(weights[::2], weights[1::2], strict=True))
    for pair in pairs:
        _check(x, *pair)
    return concat([bmm(x, dequantize(*pair, x.dtype).T) for pair in pairs], axis=1)
