"""Quantising matrices on their device, with no calibration data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import legato as lg
from legato import Array, nn

_Model = TypeVar("_Model", bound=nn.Module)

KINDS = ("int8", "int4", "fp8")
#: How many weights may share a scale. More save bytes, and lose accuracy.
GROUP_SIZES = (128, 64, 32)

_E4M3_MAX = 448
# The ranges that the int4 search starts from, as shares of a group's own, and how often it then
# fits each. Half as many starts and two fits leave a tenth more error in a small model's logits.
_RANGES, _FITS = (1.05, 1.0, 0.95, 0.9, 0.85, 0.8), 3
# A column with an outlier among its weights mostly meets outliers among the activations too. So its
# squared errors count by the cube of its largest weight, up to this factor from the usual one's.
_MAX_SALIENCE = 10
_DYNAMIC = {"groups": {0: "matrices", 1: "rows", 2: "groups"}}


def require_kind(kind: object) -> None:
    if kind not in (None, *KINDS):
        raise lg.ArgumentError(f'quantize must be "int8", "int4", "fp8" or None, not {kind!r}')


def can_quantize(shape: Sequence[int]) -> bool:
    return len(shape) >= 2 and shape[-1] % GROUP_SIZES[-1] == 0


def quantize(
    matrix: Array, kind: str, dtype: Any, group_size: int | None = None
) -> nn.QuantizedWeight:
    """`matrix` [..., out, in] as one of `KINDS`, to be used in `dtype`.

    The groups are the largest of `GROUP_SIZES` that divide a row, up to `group_size`. That is by
    default 32 for int4, and 128 for int8. fp8 has a float32 scale for each row.
    """
    *leading, rows, k = map(int, matrix.shape)
    if kind == "fp8":
        parts = _fp8(matrix.reshape(-1, k))
    else:
        most = group_size or GROUP_SIZES[-1 if kind == "int4" else 0]
        size = next(x for x in GROUP_SIZES if x <= most and k % x == 0)
        # The values are chosen for the scales as they will be stored.
        stored = lg.float16 if dtype == lg.float16 else lg.bfloat16
        groups = matrix.reshape(-1, rows, k // size, size)
        parts = (_int4 if kind == "int4" else _int8)(groups, stored)
    parts = lg.tree.map(lambda part: part.reshape(*leading, rows, -1), parts)
    return nn.QuantizedWeight.pack(*parts, bits=4 if kind == "int4" else 8, dtype=dtype)


def with_quantized_layers(model: _Model) -> _Model:
    """`model`, in which each layer that was given a `QuantizedWeight` is one that can use it."""

    def swap(layer: Any) -> Any:
        if not isinstance(getattr(layer, "weight", None), nn.QuantizedWeight):
            return layer
        if isinstance(layer, nn.Embedding):
            return nn.QuantizedEmbedding(layer.weight)
        return nn.QuantizedLinear(layer.weight, layer.bias)

    swapped: _Model = lg.tree.map(
        swap, model, is_leaf=lambda x: isinstance(x, nn.Linear | nn.Embedding)
    )
    return swapped


def _inverse(x: Array) -> Array:
    """0 for 0, and for what is so small that its inverse would overflow."""
    return lg.where(x > 1e-37, 1 / x, 0)


def _sum(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True)


@lg.jit(dynamic={"rows": {0: "rows", 1: "k"}})
def _fp8(rows: Array) -> tuple[Array, Array]:
    x = rows.astype(lg.float32)
    scales = lg.abs(x).max(axis=-1, keepdims=True) / _E4M3_MAX
    return lg.clip(x * _inverse(scales), -_E4M3_MAX, _E4M3_MAX).astype(lg.float8_e4m3fn), scales


@lg.jit(static_argnames=["stored"], dynamic=_DYNAMIC)
def _int8(groups: Array, stored: Any) -> tuple[Array, Array]:
    x = groups.astype(lg.float32)
    scales = (lg.abs(x).max(axis=-1, keepdims=True) / 127).astype(stored)
    values = lg.round(x * _inverse(scales.astype(lg.float32)))
    return lg.clip(values, -127, 127).astype(lg.int8), scales


def _nearest_int4(groups: Array, scales: Array, minima: Array) -> Array:
    return lg.clip(lg.round((groups.astype(lg.float32) - minima) * _inverse(scales)), 0, 15)


@lg.jit(static_argnames=["stored"], dynamic=_DYNAMIC)
def _int4(groups: Array, stored: Any) -> tuple[Array, Array, Array]:
    """Weighted least squares: round to the grid, fit the grid to that, and keep the best start."""
    peaks = lg.abs(groups).max(axis=1, keepdims=True).astype(lg.float32)
    salience = peaks * _inverse(peaks.mean(axis=(2, 3), keepdims=True))
    importance = lg.clip(salience, 1 / _MAX_SALIENCE, _MAX_SALIENCE) ** 3
    importance = importance / _sum(importance)
    low, high = (f(groups, axis=-1, keepdims=True).astype(lg.float32) for f in (lg.min, lg.max))

    def search(best: tuple[Array, ...], share: Array) -> tuple[tuple[Array, ...], None]:
        x = groups.astype(lg.float32)
        mean = _sum(importance * x)
        scales = (high - low) * (share / 15)
        minima = (high + low) / 2 - 7.5 * scales
        for _ in range(_FITS):
            # From the mean's place on the grid, the sums are one pass and do not cancel.
            center = (mean - minima) * _inverse(scales)
            spread = _nearest_int4(groups, scales, minima) - center
            bias, square, product = (_sum(importance * spread * y) for y in (1, spread, x - mean))
            scales = product * _inverse(square - bias * bias)
            scales = scales.astype(stored).astype(lg.float32)
            minima = (mean - scales * (center + bias)).astype(stored).astype(lg.float32)
        errors = _nearest_int4(groups, scales, minima) * scales + minima - x
        new = _sum(importance * errors * errors), scales, minima
        return tuple(lg.where(new[0] < best[0], a, b) for a, b in zip(new, best, strict=True)), None

    start: tuple[Array, ...] = lg.full_like(low, lg.inf), (high - low) / 15, low
    (_, scales, minima), _ = lg.scan(search, start, lg.asarray(_RANGES, lg.float32))
    values = _nearest_int4(groups, scales, minima).astype(lg.uint8)
    return values, scales.astype(stored), minima.astype(stored)
