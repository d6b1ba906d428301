"""Weights of 4 or 8 bits, and the layers that use them."""

from __future__ import annotations

import math
from typing import Any

from legato._util.errors import ArgumentError, DTypeError, ShapeError
from legato.ir import dtypes
from legato.ir.dim import Shape
from legato.nn.module import Module
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype
from legato.ops.linalg import quantized
from legato.ops.linalg.matmul import linear
from legato.ops.shape.padding import pad
from legato.ops.shape.views import stack
from legato.runtime.jit import jit


class QuantizedWeight(Module):
    """Matrices [..., out, in] of 4 or 8 bits a weight. Get one from `pack`."""

    #: In the layout of `ops/linalg/quantized.py`.
    qweight: Array
    scales: Array
    in_features: int
    #: What it is dequantised to.
    dtype: Any

    @classmethod
    def pack(
        cls,
        values: Any,
        scales: Any,
        minima: Any = None,
        *,
        bits: int,
        dtype: Any,
        group_size: int | None = None,
    ) -> QuantizedWeight:
        """The weights `values * scales + minima`, to be used in `dtype`.

        `values` [..., out, in] are integers from 0 to 15 for 4 `bits`, and int8 or float8 for 8.
        `scales` and `minima` are [..., out, groups]. A group is `group_size` neighbours in a row,
        by default `in / groups`, and the last may be shorter. With zero points z, `minima` is
        `-z * scales`.
        """
        values, scales, dtype = asarray(values), asarray(scales), dtypes.as_dtype(dtype)
        parts = [scales] if minima is None else [scales, asarray(minima)]
        group_size = _checked(values, parts, bits, group_size)
        k, groups = int(values.shape[-1]), int(scales.shape[-1])
        unit = quantized.BLOCK_K if groups == 1 else math.lcm(quantized.BLOCK_K, group_size)
        padded = -(-k // unit) * unit
        if dtypes.is_half(dtype) and dtypes.kind(values.dtype) == "int":
            parts = [astype(x, dtype) for x in parts]
        table = stack(
            [_padded(x, 1 if groups == 1 else padded // group_size) for x in parts], axis=-1
        )
        values = _padded(values, padded)
        if bits == 4:
            words = _pack_int4(values.reshape(-1, quantized.BLOCK_K))
            values = words.reshape(*values.shape[:-1], padded // quantized.INT4_PER_WORD)
        return cls(values, table, k, dtype)

    @property
    def shape(self) -> Shape:
        return (*self.qweight.shape[:-1], self.in_features)

    @property
    def ndim(self) -> int:
        return len(self.qweight.shape)

    @property
    def bits(self) -> int:
        return 4 if self.qweight.dtype == dtypes.uint32 else 8

    def __getitem__(self, index: Any) -> QuantizedWeight:
        """Some matrices or rows, still packed. `index` must leave the last axis alone."""
        entries = index if isinstance(index, tuple) else (index,)
        if len(entries) >= self.ndim or any(x is Ellipsis for x in entries):
            raise ArgumentError("a QuantizedWeight is indexed along its leading axes only")
        return self.replace(qweight=self.qweight[index], scales=self.scales[index])

    def dequantize(self) -> Array:
        weights = quantized.dequantize(self.qweight, self.scales, self.dtype)
        return weights[..., : self.in_features]


def quantized_matmul(x: Array, weight: QuantizedWeight, bias: Array | None = None) -> Array:
    return linear(x, weight.dequantize(), bias)


class QuantizedLinear(Module):
    weight: QuantizedWeight
    bias: Array | None = None

    def __call__(self, x: Array) -> Array:
        return quantized_matmul(x, self.weight, self.bias)


class QuantizedEmbedding(Module):
    weight: QuantizedWeight

    def __call__(self, indices: Array) -> Array:
        return self.weight[indices].dequantize()


def _checked(values: Array, parts: list[Array], bits: int, group_size: int | None) -> int:
    """The group size."""
    owner, shape = "QuantizedWeight.pack", parts[0].shape
    if bits not in (4, 8):
        raise ArgumentError(f"{owner}: bits must be 4 or 8, not {bits!r}")
    is_byte = values.dtype.itemsize == 1 and values.dtype not in (dtypes.uint8, dtypes.bool_)
    if not (is_byte if bits == 8 else dtypes.kind(values.dtype) == "int"):
        wanted = "int8 or float8" if bits == 8 else "integers"
        raise DTypeError(f"{owner}: values of {bits} bits must be {wanted}, not {values.dtype}")
    if any(dtypes.kind(x.dtype) != "float" for x in parts):
        raise DTypeError(f"{owner}: scales and minima must be floats")
    rows = values.shape[:-1]
    if not rows or any(x.shape != shape for x in parts) or shape[:-1] != rows or not shape[-1]:
        given = " and ".join(str(list(x.shape)) for x in parts)
        raise ShapeError(
            f"{owner}: values {list(values.shape)} need scales and minima of [..., out, groups], "
            f"not {given}"
        )
    k, groups = int(values.shape[-1]), int(shape[-1])
    size = k // groups if group_size is None else group_size
    if size < 1 or -(-k // size) != groups:
        raise ShapeError(f"{owner}: rows of {k} are not {groups} groups of {size}")
    return size


def _padded(x: Array, length: int) -> Array:
    extra = length - x.shape[-1]
    return pad(x, [*[(0, 0)] * (x.ndim - 1), (0, extra)]) if extra else x


# As a list of blocks, matrices of every shape share one program.
@jit(dynamic={"blocks": {0: "blocks"}})
def _pack_int4(blocks: Array) -> Array:
    return quantized.pack_int4(blocks)
