"""Embeddings that are quantised in blocks, and matmuls by the 4-bit floats of bitsandbytes."""

from __future__ import annotations

import numpy as np

import legato as lg
from legato import Array, nn
from legato.onnx.importer.graphs import Host
from legato.onnx.importer.registry import op, refuse
from legato.onnx.importer.values import placement, to_array, widened
from legato.onnx.ops.shapes import narrow
from legato.onnx.shapes.sizes import as_axis

_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
)
#: What each of the 16 codes stands for, by `quant_type`.
_CODES = np.array([[*_FP4, *-_FP4], _NF4], np.float32)


def _bytes(table: Host) -> Array:
    """Integers of 4 bits get a byte each."""
    if table.dtype == np.uint8:
        return to_array(table)
    return placement.get().weights.derive(table, "bytes", lambda: lg.asarray(table.astype(np.int8)))


def _unpacked(x: Array, bits: int) -> Array:
    """A byte's first value is in its lowest bits."""
    shifts = lg.arange(0, 8, bits, dtype=lg.uint8)
    values = (x[..., None] >> shifts) & (1 << bits) - 1
    return values.reshape(*x.shape[:-1], x.shape[-1] * (8 // bits))


@op("com.microsoft.GatherBlockQuantized", precision="weighted", limits="integers only")
def gather_block_quantized(
    data: Host,
    indices: Array,
    scales: Array,
    zero_points: Host | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Array:
    """The table stays quantised. An index beyond it gives zeros."""
    refuse(**{f"data of {data.dtype}": data.dtype.name not in ("int4", "uint4", "uint8")})
    axis, blocked = as_axis(gather_axis, data.ndim), as_axis(quantize_axis, data.ndim)
    is_packed = data.dtype == np.uint8 and bits != 8
    if bits not in (2, 4, 8) or block_size < 1 or (is_packed and (axis or blocked < data.ndim - 1)):
        raise ValueError("it needs 2, 4 or 8 bits, packed and in blocks along the last axis")
    count = data.shape[axis]
    is_within = (-count <= indices) & (indices < count)
    rows = lg.where(is_within, indices % count, 0)
    values = lg.take(_bytes(data), rows, axis=axis)
    values = _unpacked(values, bits) if is_packed else values

    def by_element(table: Array, has_bits: bool) -> Array:
        if blocked == axis:
            return lg.take(table, rows // block_size, axis=axis)
        own = blocked if blocked < axis else blocked + indices.ndim - 1
        picked = lg.take(table, rows, axis=axis)
        picked = _unpacked(picked, bits) if has_bits else picked
        return narrow(lg.repeat(picked, block_size, axis=own), own, 0, values.shape[own])  # type: ignore[no-any-return]

    zero: Array | int = 1 << bits - 1 if data.dtype == np.uint8 else 0
    if zero_points is not None:
        zero = by_element(_bytes(zero_points), is_packed).astype(lg.float32)
    y = (values.astype(lg.float32) - zero) * widened(by_element(scales, False))
    is_within = is_within.reshape((*indices.shape, *[1] * (data.ndim - 1 - axis)))
    return lg.where(is_within, y, 0).astype(scales.dtype)


@op("com.microsoft.MatMulBnb4", precision="weighted", limits="its weights are converted at load")
def matmul_bnb4(
    a: Array,
    b: Host,
    absmax: Host,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Array:
    """`training_mode` only keeps ONNX Runtime from some of its kernels."""
    if quant_type not in (0, 1) or min(K, N, block_size) < 1:
        raise ValueError("it needs a quant_type of 0 or 1, and positive sizes")
    if b.dtype != np.uint8 or (b.size, absmax.size) != (-(-N * K // 2), -(-N * K // block_size)):
        raise ValueError(f"its weights and scales are not those of a matrix of {K} by {N}")

    def dequantize() -> Array:
        # A byte's first value is in its highest bits, and blocks run on from row to row.
        codes = np.stack([b >> 4, b & 15], axis=-1).reshape(-1)[: N * K]
        scales = absmax.astype(np.float32).reshape(-1)[np.arange(N * K) // block_size]
        return lg.asarray((_CODES[quant_type][codes] * scales).reshape(N, K).astype(a.dtype))

    key = K, N, block_size, quant_type, absmax.tobytes(), a.dtype
    weight = placement.get().weights.derive(b, key, dequantize)
    return nn.linear(a, weight) if transB else a @ weight
