"""Matmuls of e4m3 by e4m3 (W8A8), with activations that are quantised as they come."""

from __future__ import annotations

import functools
import operator

from legato._util.errors import DTypeError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dtypes import DType
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import require_rank, require_shape
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.core.markers import prepack
from legato.ops.linalg.matmul import bmm
from legato.ops.pointwise import arithmetic
from legato.ops.pointwise.bitcast import bitcast
from legato.ops.reduce import reductions
from legato.ops.shape.views import concat

_E4M3_MAX = 448.0
# A row's largest magnitude counts as at least this, so that 448 over it is finite.
_MIN_AMAX = 2.0**-116


def fp8_matmul(x: Array, qweight: Array, scales: Array, bias: Array | None = None) -> Array:
    """`x @ (qweight * scales).T + bias`, with each row of `x` scaled and rounded to e4m3 first.

    `x` is [..., K], `qweight` [N, K] of float8_e4m3fn, and `scales` [N, groups, 1]. The result has
    the dtype of `x`. A row that is not finite gives a row of NaN. The gradient passes straight
    through the rounding.
    """
    return fp8_matmul_p(x, qweight, scales, bias)


def quantize_rows(x: Array) -> tuple[Array, Array]:
    """`x` [M, K] as e4m3 values, times a float32 scale [M] for each row."""
    wide = widen(x)
    amax = arithmetic.maximum(reductions.reduce("max", abs(wide), -1), _MIN_AMAX)
    return astype(wide * (_E4M3_MAX / amax)[:, None], dtypes.float8_e4m3fn), amax / _E4M3_MAX


def _dequantized(qweight: Array, scales: Array) -> Array:
    (n, k), groups = qweight.shape, scales.shape[1]
    return (widen(qweight).reshape(n, groups, k // groups) * scales).reshape(n, k)


def _as_rows(x: Array) -> Array:
    return x.reshape(dim.product(x.shape[:-1]), x.shape[-1])


def _jvp(
    at: rules.Tangents, x: Array, qweight: Array, scales: Array, *_: Array, **__: object
) -> Array:
    of_x, of_qweight, of_scales, *of_bias = at.of
    values, row_scales = quantize_rows(_as_rows(x))
    rounded = widen(values) * row_scales[:, None]
    terms = [widen(tangent) for tangent in of_bias if tangent is not None]
    if of_x is not None:
        weight = astype(_dequantized(qweight, scales), x.dtype)
        terms.append(bmm(_as_rows(of_x), weight.T, dtypes.float32).reshape(at.result.shape))
    for factors in ((of_qweight, scales), (qweight, of_scales)):
        if factors[0] is not None and factors[1] is not None:
            moved = astype(_dequantized(factors[0], factors[1]), dtypes.float32)
            terms.append(bmm(rounded, moved.T).reshape(at.result.shape))
    return functools.reduce(operator.add, terms)


def _sample(dtype: DType, rows: tuple[int, ...], n: int, k: int, groups: int, bias: bool) -> Sample:
    def call(x: Array, codes: Array, scales: Array, *bias: Array) -> Array:
        # No even code is a NaN.
        qweight = bitcast(codes * 2, dtypes.float8_e4m3fn)
        return fp8_matmul(astype(x, dtype), qweight, scales, *(astype(b, dtype) for b in bias))

    codes, scales = Given((n, k), dtypes.uint8, 0, 127), Given((n, groups, 1), high=0.02, low=0.01)
    return Sample(call, Given((*rows, k), dtype), codes, scales, *[Given((n,), dtype)] * bias)


_SAMPLES = [
    _sample(dtypes.bfloat16, (2, FREE), 24, 48, 1, bias=True),
    _sample(dtypes.float16, (FREE,), 10, 256, 2, bias=False),
]


@composite(
    samples=_SAMPLES,
    fixed_sizes=lambda x, qweight, scales, *bias, **params: (*qweight.shape, *scales.shape),
    jvp=_jvp,
    batch=rules.leading(shared=1),
)
def fp8_matmul_p(x: Array, qweight: Array, scales: Array, bias: Array | None) -> Array:
    _check(x, qweight, scales, bias)
    if bias is not None and bias.dtype != x.dtype:
        bias = astype(bias, dtypes.float32)
    by_group = prepack(astype(scales[..., 0].T, dtypes.float32))
    result = scaled_gemm_p(*quantize_rows(_as_rows(x)), by_group, bias, qweight, dtype=x.dtype)
    return result.reshape(*x.shape[:-1], qweight.shape[0])


def _check(x: Array, qweight: Array, scales: Array, bias: Array | None) -> None:
    if x.dtype not in (dtypes.float16, dtypes.bfloat16, dtypes.float32):
        raise DTypeError(f"fp8_matmul: x must be float16, bfloat16 or float32, not {x.dtype}")
    if qweight.dtype != dtypes.float8_e4m3fn:
        raise DTypeError(f"fp8_matmul: the weight must be float8_e4m3fn, not {qweight.dtype}")
    require_rank("fp8_matmul", "the weight", qweight.shape, 2)
    require_rank("fp8_matmul", "the scales", scales.shape, 3)
    (n, k), groups, features = qweight.shape, scales.shape[1], x.shape[-1] if x.ndim else 0
    require_equal(features, k, f"fp8_matmul: x has {features} features but the weight expects {k}")
    require_shape("fp8_matmul", "the scales", scales.shape, (n, groups, 1))
    if not (isinstance(groups, int) and groups):
        raise ShapeError(f"fp8_matmul: the groups must be a fixed number above 0, not {groups}")
    require_equal(k % groups, 0, f"fp8_matmul: rows of {k} are not {groups} equal groups")
    if bias is not None:
        require_shape("fp8_matmul", "the bias", bias.shape, (n,))


@composite(samples=_SAMPLES, transparent=True)
def scaled_gemm_p(
    a: Array, row_scales: Array, scales: Array, bias: Array | None, *weights: Array, dtype: DType
) -> Array:
    """`a` [M, K] times each of `weights` [N, K], side by side, scaled, plus `bias`, rounded once.

    Those are e4m3. `row_scales` is [M], and `scales` [groups of K, all the columns].
    """
    weight = _dequantized(concat(weights), scales.T[..., None])
    result = bmm(widen(a), weight.T) * row_scales[:, None]
    return astype(result if bias is None else result + bias, dtype)
