"""Weights of 4 or 8 bits, and the layers that use them."""

from __future__ import annotations

import math
from typing import Any

from legato._util.errors import ArgumentError, DTypeError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_equal
from legato.ir.dim import Shape
from legato.nn.module import Module
from legato.ops.core import autocast
from legato.ops.core.arguments import as_int, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, astype, beside, device_of
from legato.ops.linalg import quantized
from legato.ops.pointwise.logic import isnan, where
from legato.ops.reduce import reductions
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
        if dtypes.kind(dtype) != "float" or dtype in dtypes.FLOAT8:
            raise DTypeError(
                f"QuantizedWeight.pack: dtype must be a float of 16 bits or more, not {dtype}"
            )
        k, groups = int(values.shape[-1]), int(scales.shape[-1])
        unit = quantized.BLOCK_K if groups == 1 else math.lcm(quantized.BLOCK_K, group_size)
        padded = -(-k // unit) * unit
        if dtypes.is_half(dtype) and dtypes.kind(values.dtype) == "int":
            parts = [astype(x, dtype) for x in parts]
        table = stack(
            [_padded(x, 1 if groups == 1 else padded // group_size) for x in parts], axis=-1
        )
        values = _padded(values, padded)
        if values.dtype in dtypes.FLOAT8:
            # Kernels unpack a float8 by moving its bits, which would make a number of a NaN.
            spoiled = _has_nan(values.reshape(-1, padded // int(table.shape[-2])))
            table = where(spoiled.reshape(*table.shape[:-1], 1), math.nan, table)
        if bits == 4:
            words, overflows = _pack_int4(values.reshape(-1, quantized.BLOCK_K))
            if overflows.device and overflows:  # A traced array has no value to check.
                raise ArgumentError("QuantizedWeight.pack: values of 4 bits must be from 0 to 15")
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


def quantized_matmul(
    x: ArrayLike, weight: QuantizedWeight, bias: ArrayLike | None = None, *, fp8_input: bool = False
) -> Array:
    """`linear(x, weight.dequantize(), bias)`, with the weights unpacked only as they are read.

    In fp16 and bf16 a GPU rounds the scales to that dtype too. With `fp8_input` and float8 weights,
    a GPU with FP8 tensor cores may also round each row of a large `x` to float8, as in a prefill.
    """
    if not isinstance(weight, QuantizedWeight):
        raise DTypeError(f"quantized_matmul takes a QuantizedWeight, not a {type(weight).__name__}")
    require_rank("quantized_matmul", "the weight", weight.shape, 2)
    rows = beside(x, device_of([weight.qweight]))
    dtype, (outputs, inputs) = dtypes.promote(rows.dtype, weight.dtype), weight.shape
    features = rows.shape[-1] if rows.ndim else 0
    message = f"quantized_matmul: x has {features} features but the weight expects {inputs}"
    require_equal(features, inputs, message)
    leading, narrow = rows.shape[:-1], autocast.compute_type(dtype, "matmul")[0]
    rows = astype(rows, narrow).reshape(dim.product(leading), inputs)
    rows = _padded(rows, int(quantized.row_length(weight.qweight)))
    fp8_input = bool(fp8_input) and weight.qweight.dtype in dtypes.FLOAT8
    result = quantized.quantized_matmul_p(rows, weight.qweight, weight.scales, fp8_input=fp8_input)
    result = astype(result, dtype).reshape(*leading, outputs)
    if bias is None:
        return result
    terms = beside(bias, device_of([weight.qweight]))
    require_shape("quantized_matmul", "the bias", terms.shape, (outputs,))
    return result + terms


class QuantizedLinear(Module):
    """`quantized_matmul`, by default with `fp8_input`, for which FP8 models are made."""

    weight: QuantizedWeight
    bias: Array | None = None
    fp8_input: bool = True

    def __call__(self, x: Array) -> Array:
        return quantized_matmul(x, self.weight, self.bias, fp8_input=self.fp8_input)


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
    size = k // groups if group_size is None else as_int(owner, "group_size", group_size)
    if size < 1 or -(-k // size) != groups:
        raise ShapeError(f"{owner}: rows of {k} are not {groups} groups of {size}")
    return size


def _padded(x: Array, length: int) -> Array:
    extra = length - x.shape[-1]
    return pad(x, [*[(0, 0)] * (x.ndim - 1), (0, extra)]) if extra else x


@jit(dynamic={"groups": {0: "groups", 1: "size"}})
def _has_nan(groups: Array) -> Array:
    return reductions.any(isnan(astype(groups, dtypes.float32)), axis=1)


# As a list of blocks, matrices of every shape share one program.
@jit(dynamic={"blocks": {0: "blocks"}})
def _pack_int4(blocks: Array) -> tuple[Array, Array]:
    return quantized.pack_int4(blocks), reductions.any((blocks < 0) | (blocks > 15))
