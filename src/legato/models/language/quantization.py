"""Matrices of 8- or 4-bit integers, with a scale for each group of weights along a row."""

from __future__ import annotations

from typing import Any, TypeVar

import legato as lg
from legato import Array, nn

_Model = TypeVar("_Model", bound=nn.Module)

KINDS = ("int8", "int4")
#: The weights that share a scale. More would save a few bytes, and lose accuracy.
GROUP_SIZE = 32
_INT4_PER_WORD = 8


class QuantizedWeight(nn.Module):
    #: int8 [rows, K], or uint32 [rows, K / 8] with the first weight in the lowest bits.
    qweight: Array
    #: bfloat16 [rows, groups]. Only int4 has minima: it has no values to spare for symmetry.
    scales: Array
    minima: Array | None
    #: What it is dequantised to.
    dtype: Any

    def dequantize(self) -> Array:
        values = self.qweight
        if self.minima is not None:
            values = (values[..., None] >> _shifts()) & 15
        groups = values.reshape(*self.scales.shape, GROUP_SIZE).astype(lg.float32)
        groups = groups * self.scales[..., None]
        if self.minima is not None:
            groups = groups + self.minima[..., None]
        *rows, count = self.scales.shape
        return groups.astype(self.dtype).reshape(*rows, count * GROUP_SIZE)


class QuantizedLinear(nn.Module):
    weight: QuantizedWeight
    bias: Array | None

    def __call__(self, x: Array) -> Array:
        return nn.linear(x, self.weight.dequantize(), self.bias)


class QuantizedEmbedding(nn.Module):
    weight: QuantizedWeight

    def __call__(self, indices: Array) -> Array:
        rows: QuantizedWeight = lg.tree.map(lambda part: part[indices], self.weight)
        return rows.dequantize()


def quantize(matrix: Array, kind: str, dtype: Any) -> QuantizedWeight:
    # As a list of groups, matrices of every shape share one program.
    parts = (_int8 if kind == "int8" else _int4)(matrix.reshape(-1, GROUP_SIZE))
    qweight, scales, minima = lg.tree.map(lambda part: part.reshape(matrix.shape[0], -1), parts)
    return QuantizedWeight(qweight, scales, minima, dtype)


def with_quantized_layers(model: _Model) -> _Model:
    """`model`, in which each layer that was given a `QuantizedWeight` is one that can use it."""

    def swap(layer: Any) -> Any:
        if not isinstance(getattr(layer, "weight", None), QuantizedWeight):
            return layer
        if isinstance(layer, nn.Embedding):
            return QuantizedEmbedding(layer.weight)
        return QuantizedLinear(layer.weight, layer.bias)

    swapped: _Model = lg.tree.map(
        swap, model, is_leaf=lambda x: isinstance(x, nn.Linear | nn.Embedding)
    )
    return swapped


def _shifts() -> Array:
    return lg.arange(_INT4_PER_WORD, dtype=lg.uint32) * 4


def _nearest(values: Array, scales: Array, least: int, most: int) -> Array:
    return lg.clip(lg.round(values / lg.where(scales == 0, 1, scales)), least, most)


@lg.jit(dynamic={"groups": {0: "groups"}})
def _int8(groups: Array) -> tuple[Array, Array, None]:
    wide = groups.astype(lg.float32)
    scales = (lg.abs(wide).max(axis=1, keepdims=True) / 127).astype(lg.bfloat16)
    return _nearest(wide, scales, -127, 127).astype(lg.int8), scales, None


@lg.jit(dynamic={"groups": {0: "groups"}})
def _int4(groups: Array) -> tuple[Array, Array, Array]:
    wide = groups.astype(lg.float32)
    minima = wide.min(axis=1, keepdims=True).astype(lg.bfloat16)
    scales = ((wide.max(axis=1, keepdims=True) - minima) / 15).astype(lg.bfloat16)
    values = _nearest(wide - minima, scales, 0, 15).astype(lg.uint32)
    words = values.reshape(groups.shape[0], GROUP_SIZE // _INT4_PER_WORD, _INT4_PER_WORD)
    return lg.sum(words << _shifts(), axis=-1, dtype=lg.uint32), scales, minima
