"""A quantised matrix on the host, on its way from `DequantizeLinear` to a matmul."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import legato as lg
from legato import Array, nn
from legato.onnx.importer.graphs import DType, Host
from legato.onnx.importer.values import placement

#: For each type that can stay packed: its bits then, and what brings it into their range.
FORMATS: dict[DType, tuple[int, int]] = {
    np.dtype(np.int8): (8, 0),
    np.dtype(np.uint8): (8, -128),
    np.dtype(ml_dtypes.int4): (4, 8),
    np.dtype(ml_dtypes.uint4): (4, 0),
    lg.float8_e4m3fn: (8, 0),
    lg.float8_e5m2: (8, 0),
}
# With fewer weights of a row to a scale, as when scales go by input channel, packing saves little.
_MIN_GROUP = 16


def keeps_scales(scales: Host, dtype: DType) -> bool:
    """A scale is a hundredth of its weights, so fp16 may lose its digits and keep theirs."""
    return not abs(scales).max() < lg.finfo(dtype).smallest_normal


def project(
    x: Array,
    bias: Array | None,
    values: Host,
    key: Hashable,
    pack: Callable[[DType], nn.QuantizedWeight],
    stays_packed: bool,
) -> Array:
    """`x` times the transpose of what `pack` makes of `values`, once for each `key` and dtype."""
    derive = functools.partial(placement.get().weights.derive, values, (key, x.dtype))
    if stays_packed:
        return nn.quantized_matmul(x, derive(lambda: pack(x.dtype)), bias)
    return nn.linear(x, derive(lambda: pack(lg.float32).dequantize().astype(x.dtype)), bias)


@dataclass(frozen=True, eq=False)
class Packed:
    """`(values - zero) * scales`, with a scale and a zero point for each block of shape `group`."""

    values: Host
    scales: Host
    zero: Host
    group: tuple[int, int]
    dtype: DType

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def T(self) -> Packed:
        turned = {name: getattr(self, name).T for name in ("values", "scales", "zero")}
        return replace(self, group=self.group[::-1], **turned)

    def linear(self, x: Array, bias: Array | None = None) -> Array:
        """`x` times its transpose."""
        key = self.group, self.scales.tobytes(), self.zero.tobytes()
        stays_packed = self.group[1] >= _MIN_GROUP and keeps_scales(self.scales, x.dtype)
        return project(x, bias, self.values, key, self._on_device, stays_packed)

    def _on_device(self, dtype: DType) -> nn.QuantizedWeight:
        bits, shift = FORMATS[self.values.dtype]
        is_float = self.values.dtype in (lg.float8_e4m3fn, lg.float8_e5m2)
        values = self.values if is_float else (self.values.astype(np.int16) + shift).astype(np.int8)
        scales, zero = (
            np.repeat(x.astype(np.float32), self.group[0], axis=0)[: len(values)]
            for x in (self.scales, self.zero)
        )
        minima = -(zero + shift) * scales if (zero + shift).any() else None
        return nn.QuantizedWeight.pack(
            values, scales, minima, bits=bits, dtype=dtype, group_size=self.group[1]
        )
