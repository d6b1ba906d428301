"""GPTQ's act-order: a matrix whose groups are columns from all over, and the layers that use one.

Its columns are sorted by group at load, so the input's must be gathered in that order at each call.
"""

from __future__ import annotations

from typing import Any, TypeVar

import legato as lg
from legato import Array, nn
from legato.models.layers.experts import Experts

_Model = TypeVar("_Model", bound=nn.Module)


class ReorderedWeight(nn.Module):
    packed: nn.QuantizedWeight
    #: [..., in]: which of the matrix's columns each of `packed`'s is.
    columns: Array

    @property
    def dtype(self) -> Any:
        return self.packed.dtype

    def dequantize(self) -> Array:
        return self.packed.dequantize()[:, lg.argsort(self.columns)]


class ReorderedLinear(nn.Module):
    weight: ReorderedWeight
    bias: Array | None

    def __call__(self, x: Array) -> Array:
        return nn.quantized_matmul(x[..., self.weight.columns], self.weight.packed, self.bias)


class ReorderedExperts(nn.Module):
    """`Experts`, of which each has its own order."""

    gate_proj: Any
    up_proj: Any
    down_proj: Any

    def __call__(self, x: Array, chosen: Array) -> Array:
        def project(rows: Array, weight: Any) -> Array:
            if isinstance(weight, ReorderedWeight):
                rows = lg.take_along_axis(rows, weight.columns[chosen], axis=-1)
                weight = weight.packed
            return nn.grouped_matmul(rows, weight, chosen)

        gate, up = (project(x[..., None, :], weight) for weight in (self.gate_proj, self.up_proj))
        return project(nn.silu(gate) * up, self.down_proj)


def alike(weights: list[Any]) -> list[Any]:
    """All reordered if any is. An expert that calibration never chose keeps its columns' order."""
    if not any(isinstance(x, ReorderedWeight) for x in weights):
        return weights
    return [
        x
        if isinstance(x, ReorderedWeight)
        else ReorderedWeight(x, lg.arange(x.shape[-1], dtype=lg.int32))
        for x in weights
    ]


def with_reordered_layers(model: _Model) -> _Model:
    """`model`, in which each layer that was given a `ReorderedWeight` is one that can use it."""

    def swap(layer: Any) -> Any:
        if isinstance(layer, nn.Linear) and isinstance(weight := layer.weight, ReorderedWeight):
            return ReorderedLinear(weight, layer.bias)
        if isinstance(layer, Experts):
            weights = layer.gate_proj, layer.up_proj, layer.down_proj
            if any(isinstance(x, ReorderedWeight) for x in weights):
                return ReorderedExperts(*weights)
        return layer

    swapped: _Model = lg.tree.map(swap, model, is_leaf=lambda x: isinstance(x, nn.Linear | Experts))
    return swapped
