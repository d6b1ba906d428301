"""Matmuls in which each row chooses its matrix, as in a mixture of experts.

| Operand | Shape | Holds |
|---|---|---|
| `x` | [T, K] | rows, each of which is multiplied J times |
| `groups` | [T, J] | the expert of each product, as int32. One that is negative gives zeros. |
| `weights` | [E, N, K] | or the `qweight` of `quantized.py`, and then `scales` follows |
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.ops.core import rules
from legato.ops.core.apply import apply, composite
from legato.ops.core.arguments import broadcast_shapes
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype
from legato.ops.core.definition import FREE, Given, Primitive, Sample
from legato.ops.indexing import gather
from legato.ops.linalg import grouped_tiles, quantized
from legato.ops.pointwise import logic
from legato.ops.reduce import reductions
from legato.ops.shape import padding, views


def grouped_gemm(
    x: Array, groups: Array, weights: Array, scales: Array | None = None, transposed: bool = False
) -> Array:
    """[T, J, N]. If `transposed`, `x` is [T, N] and the result [T, J, K], as in a dgrad."""
    stored = [weights] if scales is None else [weights, scales]
    return apply(grouped_gemm_p, x, groups, *stored, transposed=transposed)


def _jvp(
    at: rules.Tangents, x: Array, groups: Array, weights: Array, *scales: Array, transposed: bool
) -> Array:
    of_x, _, of_weights, *of_scales = at.of
    tangents = [] if of_weights is None else [of_weights]
    if scales:
        # Dequantisation is linear in the scales, and in float8 values.
        tangents = [quantized.dequantize(t, scales[0][..., :1], x.dtype) for t in tangents]
        tangents += [quantized.dequantize(weights, t, x.dtype) for t in of_scales if t is not None]
    terms = [grouped_gemm(x, groups, t, transposed=transposed) for t in tangents]
    if of_x is not None:
        terms.append(at.again(of_x, groups, weights, *scales))
    return functools.reduce(lambda a, b: a + b, terms)


def _each_once(products: Array, groups: Array) -> tuple[Array, Array]:
    """[T, J, N] and its groups as operands in which J is 1."""
    rows = dim.product(groups.shape)
    return products.reshape(rows, products.shape[2]), groups.reshape(rows, 1)


def _dgrad(products: Array, groups: Array, *stored: Array, transposed: bool) -> Array:
    each = apply(grouped_gemm_p, *_each_once(products, groups), *stored, transposed=not transposed)
    return reductions.sum(each.reshape(*groups.shape, each.shape[2]), 1, dtype=each.dtype)


def _transpose(
    cotangent: Array, x: Any, groups: Array, weights: Any, *scales: Any, transposed: bool
) -> list[Array | None]:
    if isinstance(x, TensorType):
        stored = [rules.known(part) for part in (weights, *scales)]
        return [
            _dgrad(cotangent, groups, *stored, transposed=transposed),
            *[None] * (2 + len(scales)),
        ]
    if scales:
        raise rules.not_linear()
    gradient = apply(grouped_wgrad_p, cotangent, x, groups, experts=weights.shape[0])
    return [None, None, gradient.mT if transposed else gradient]


def _merged(x: Array) -> Array:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


def _numbered_through(groups: Array, experts: Size) -> Array:
    """Groups [B, T, J], where each of the batch has `experts` of its own."""
    first = astype(gather.along(0, groups.shape[0], 3) * experts, groups.dtype)
    return logic.where(groups < 0, groups, groups + first)


def _batch(at: rules.Batch, *operands: Array, transposed: bool) -> Array:
    x, groups, *stored = at.spread
    if any(at.mapped[2:]):
        groups, stored = _numbered_through(groups, stored[0].shape[1]), list(map(_merged, stored))
    else:
        stored = list(operands[2:])
    result: Array = at.again(_merged(x), _merged(groups), *stored)
    return result.reshape(*groups.shape, result.shape[2])


def _both_ways(x: Array, groups: Array, weights: Array) -> list[Array]:
    products = grouped_gemm(x, groups, weights)
    return [products, _dgrad(products, groups, weights, transposed=False)]


def _int4(x: Array, groups: Array, values: Array, scales: Array) -> Array:
    return grouped_gemm(x, groups, quantized.pack_int4(values), scales)


def _groups(*shape: int) -> Given:
    return Given(shape, dtypes.int32, -1, 2)


@composite(
    samples=[
        *(
            Sample(
                _both_ways, Given((FREE, 24), dtype), _groups(FREE, 2), Given((3, 16, 24), dtype)
            )
            for dtype in (dtypes.float32, dtypes.bfloat16)
        ),
        Sample(
            _int4,
            Given((FREE, 64), dtypes.float16),
            _groups(FREE, 1),
            Given((3, 5, 64), dtypes.uint8, 0, 15),
            Given((3, 5, 2, 2), dtypes.float16, -0.1, 0.1),
        ),
    ],
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
)
def grouped_gemm_p(x: Array, groups: Array, *stored: Array, transposed: bool) -> Array:
    """See `grouped_gemm`. Its sums are in float32 or wider."""
    return grouped_tiles.gemm_by_tiles(x, groups, *stored, transposed=transposed)


def _wgrad_reference(
    products: HostArray, x: HostArray, groups: HostArray, *, experts: int
) -> HostArray:
    wide = dtypes.widened(x.dtype)
    result = np.zeros((experts, products.shape[2], x.shape[1]), wide)
    for expert in np.unique(groups[groups >= 0]):
        rows, slots = np.nonzero(groups == expert)
        result[expert] = products[rows, slots].astype(wide).T @ x[rows].astype(wide)
    return result


def _wgrad_jvp(
    at: rules.Tangents, products: Array, x: Array, groups: Array, *, experts: Size
) -> Array:
    pairs = ((at.of[0], x), (products, at.of[1]))
    terms = [at.again(a, b, groups) for a, b in pairs if a is not None and b is not None]
    return functools.reduce(lambda a, b: a + b, terms)


def _wgrad_transpose(
    cotangent: Array, products: Any, x: Any, groups: Array, *, experts: Size
) -> list[Array | None]:
    if isinstance(products, TensorType):
        return [grouped_gemm(rules.known(x), groups, cotangent), None, None]
    return [None, _dgrad(products, groups, cotangent, transposed=False), None]


def _wgrad_batch(at: rules.Batch, *operands: Array, experts: Size) -> Array:
    products, x, groups = at.spread
    merged = map(_merged, (products, x, _numbered_through(groups, experts)))
    result: Array = at.again(*merged, experts=at.size * experts)
    return result.reshape(at.size, experts, *result.shape[1:])


#: [E, N, K]: for each expert, the sum of the outer products of its rows of [T, J, N] and [T, K].
grouped_wgrad_p: Primitive = Primitive(
    name="grouped_wgrad",
    infer=lambda products, x, groups, *, experts: TensorType(
        (experts, products.shape[2], x.shape[1]), x.dtype
    ),
    reference=_wgrad_reference,
    expansion=grouped_tiles.wgrad_by_tiles,
    size_params=("experts",),
    jvp=_wgrad_jvp,
    transpose=_wgrad_transpose,
    batch=_wgrad_batch,
    samples=[
        Sample(
            lambda *operands: apply(grouped_wgrad_p, *operands, experts=4),
            Given((FREE, 2, 16), dtype),
            Given((FREE, 24), dtype),
            _groups(FREE, 2),
        )
        for dtype in (dtypes.float32, dtypes.float16)
    ],
)


def _sample(x: Array, groups: Array, weights: Array) -> Array:
    return grouped_matmul_p(x, groups, weights, None)


@composite(
    samples=[
        Sample(_sample, Given(x), Given(groups, dtypes.int64, -3, 2), Given((3, 5, 6)))
        for x, groups in (((FREE, 1, 6), (FREE, 2)), ((2, FREE, 6), (FREE,)), ((6,), ()))
    ],
    fixed_sizes=lambda x, groups, *stored, **params: [
        size for part in (x.shape[-1:], *(y.shape for y in stored)) for size in part
    ],
)
def grouped_matmul_p(x: Array, groups: Array, weights: Array, scales: Array | None) -> Array:
    """Rows [..., K] and `groups` [...] broadcast together, and `groups` are indices as a user's."""
    shape = broadcast_shapes("grouped_matmul", x.shape[:-1], groups.shape)
    x = x.reshape(*[1] * (len(shape) + 1 - x.ndim), *x.shape)
    if scales is not None and not dim.same(extra := quantized.row_length(weights) - x.shape[-1], 0):
        x = padding.pad(x, [*[(0, 0)] * len(shape), (0, extra)])
    own = max((axis + 1 for axis, n in enumerate(x.shape[:-1]) if not dim.same(n, 1)), default=0)
    rows, slots, k = dim.product(shape[:own]), dim.product(shape[own:]), x.shape[-1]
    x = views.broadcast_to(x.reshape(*x.shape[:own], k), (*shape[:own], k)).reshape(rows, k)
    experts = astype(gather.positions(groups, weights.shape[0]), dtypes.int32)
    result = grouped_gemm(
        x, views.broadcast_to(experts, shape).reshape(rows, slots), weights, scales
    )
    return result.reshape(*shape, result.shape[2])
