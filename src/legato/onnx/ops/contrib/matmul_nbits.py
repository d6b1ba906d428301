"""ONNX Runtime's matmul by weights of 2, 4 or 8 bits, in blocks along K."""

from __future__ import annotations

import numpy as np

import legato as lg
from legato import Array, nn
from legato.onnx.importer.graphs import DType, Host
from legato.onnx.importer.packed import keeps_scales, project
from legato.onnx.importer.registry import op
from legato.onnx.importer.values import is_float


def _unpacked(data: Host, rows: int, bits: int) -> Host:
    """A byte's first value is in its lowest bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return (data.reshape(rows, -1, 1) >> shifts & (1 << bits) - 1).reshape(rows, -1)


def _channel_order(blocks: Host, channels: int, block_size: int) -> Host:
    order = np.argsort(blocks, kind="stable")
    if not np.array_equal(blocks[order], np.arange(channels) // block_size):
        raise ValueError(f"g_idx must give each block {block_size} channels")
    return order


@op("com.microsoft.MatMulNBits", precision="weighted")
def matmul_nbits(
    a: Array,
    b: Host,
    scales: Host,
    zero_points: Host | None = None,
    g_idx: Host | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Array:
    """`accuracy_level` only permits a runtime to be less accurate."""
    if bits not in (2, 4, 8) or min(K, N) < 1 or block_size < 16 or block_size & block_size - 1:
        raise ValueError("it needs 2, 4 or 8 bits, and a block_size that is a power of two from 16")
    if weight_prepacked:
        raise ValueError("weights that are prepacked for ONNX Runtime's kernels are not supported")
    blocks = -(-K // block_size)
    if b.dtype != np.uint8 or (8 * b.size, scales.size) != (
        N * blocks * block_size * bits,
        N * blocks,
    ):
        raise ValueError(f"its weights and scales are not those of a matrix of {K} by {N}")
    if zero_points is not None:
        each = blocks if is_float(zero_points.dtype) else -(-blocks * bits // 8)
        if zero_points.size != N * each:
            raise ValueError(f"zero_points has {zero_points.size} elements, not {N * each}")
    # With act-order a block's channels lie anywhere, so they are brought together, in `a` too.
    order = None if g_idx is None else _channel_order(g_idx.reshape(-1)[:K], K, block_size)

    def pack(dtype: DType) -> nn.QuantizedWeight:
        factors, zero = scales.astype(np.float32).reshape(N, blocks), np.float32(1 << bits - 1)
        if zero_points is not None:
            given = zero_points if is_float(zero_points.dtype) else _unpacked(zero_points, N, bits)
            zero = given.reshape(N, -1)[:, :blocks].astype(np.float32)  # type: ignore[assignment]
        values = _unpacked(b, N, bits)[:, :K]
        values = values if order is None else values[:, order]
        if bits == 8:
            values, zero = (values ^ 128).view(np.int8), zero - 128
        minima = -zero * factors if zero.any() else None
        return nn.QuantizedWeight.pack(
            values, factors, minima, bits=max(bits, 4), dtype=dtype, group_size=block_size
        )

    tables = (x if x is None else x.tobytes() for x in (scales, zero_points, order))
    key, x = (K, N, block_size, bits, *tables), a if order is None else a[..., lg.asarray(order)]
    return project(x, bias, b, key, pack, keeps_scales(scales, a.dtype))
