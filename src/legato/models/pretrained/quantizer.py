"""Quantising matrices, with no calibration data."""

from __future__ import annotations

from typing import Any, TypeVar

import legato as lg
from legato import Array, nn

_Model = TypeVar("_Model", bound=nn.Module)

KINDS = ("int8", "int4")
GROUP_SIZE = 32


def quantize(matrix: Array, kind: str, dtype: Any) -> nn.QuantizedWeight:
    # As a list of groups, matrices of every shape share one program.
    parts = (_int8 if kind == "int8" else _int4)(matrix.reshape(-1, GROUP_SIZE))
    values, scales, minima = lg.tree.map(lambda part: part.reshape(*matrix.shape[:-1], -1), parts)
    return nn.QuantizedWeight.pack(values, scales, minima, bits=int(kind[3:]), dtype=dtype)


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
    return _nearest(wide - minima, scales, 0, 15).astype(lg.uint8), scales, minima
