"""GGUF's quantised types, unpacked on the device with no rounding.

Each function takes blocks as uint8 [blocks, bytes], and gives the values, scales and minima of
`QuantizedWeight.pack`. A block of the K types has 256 weights, and scales that are quantised too.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import legato as lg
from legato import Array, nn
from legato.models.pretrained.stored import Tensor

Parts: TypeAlias = tuple[Array, Array, Array | None]


def _fields(data: Array, bits: int, span: int) -> Array:
    """Of each `span` bytes, first the lowest `bits` of all, then the next `bits`, and so on."""
    blocks, count = data.shape
    shifts = lg.arange(0, 8, bits, dtype=lg.uint8)[:, None]
    fields: Array = (data.reshape(blocks, count // span, 1, span) >> shifts) & (2**bits - 1)
    return fields.reshape(blocks, count * 8 // bits).astype(lg.int8)


def _half(blocks: Array, at: int) -> Array:
    low, high = (blocks[:, n : n + 1].astype(lg.uint16) for n in (at, at + 1))
    return lg.bitcast(low | high << 8, lg.float16)


def _scaled(values: Array, blocks: Array, at: int) -> Array:
    return values.astype(lg.float32) * _half(blocks, at).astype(lg.float32)


def _q8_0(b: Array) -> Parts:
    return lg.bitcast(b[:, 2:], lg.int8), _half(b, 0), None


def _q4_0(b: Array) -> Parts:
    return _fields(b[:, 2:], 4, 16), _half(b, 0), _half(b, 0) * -8


def _q4_1(b: Array) -> Parts:
    return _fields(b[:, 4:], 4, 16), _half(b, 0), _half(b, 2)


def _five_bits(data: Array) -> Array:
    return _fields(data[:, :4], 1, 1) << 4 | _fields(data[:, 4:], 4, 16)


def _q5_0(b: Array) -> Parts:
    return _five_bits(b[:, 2:]) - 16, _half(b, 0), None


def _q5_1(b: Array) -> Parts:
    return _five_bits(b[:, 4:]), _half(b, 0), _half(b, 2)


def _q2_k(b: Array) -> Parts:
    scales, minima = b[:, :16] & 15, b[:, :16] >> 4
    return _fields(b[:, 16:80], 2, 32), _scaled(scales, b, 80), -_scaled(minima, b, 82)


def _q3_k(b: Array) -> Parts:
    values = _fields(b[:, :32], 1, 32) << 2 | _fields(b[:, 32:96], 2, 32)
    scales = _scaled((_fields(b[:, 96:104], 4, 8) | _fields(b[:, 104:108], 2, 4) << 4) - 32, b, 108)
    return values, scales, scales * -4


def _six_bit_scales(b: Array) -> tuple[Array, Array]:
    """The first four scales and minima each have a byte, whose top bits belong to the last four."""
    first, second, rest = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = lg.concat([first & 63, first >> 6 << 4 | rest & 15], axis=1)
    minima = lg.concat([second & 63, second >> 6 << 4 | rest >> 4], axis=1)
    return _scaled(scales, b, 0), -_scaled(minima, b, 2)


def _q4_k(b: Array) -> Parts:
    return _fields(b[:, 16:], 4, 32), *_six_bit_scales(b)


def _q5_k(b: Array) -> Parts:
    return _fields(b[:, 16:48], 1, 32) << 4 | _fields(b[:, 48:], 4, 32), *_six_bit_scales(b)


def _q6_k(b: Array) -> Parts:
    values = _fields(b[:, :128], 4, 64) | _fields(b[:, 128:192], 2, 32) << 4
    return values - 32, _scaled(lg.bitcast(b[:, 192:208], lg.int8), b, 208), None


#: The types that stay packed, with the bits in which they do.
PACKED: dict[str, tuple[Callable[[Array], Parts], int]] = {
    "Q8_0": (_q8_0, 8),
    "Q4_0": (_q4_0, 4),
    "Q4_1": (_q4_1, 4),
    "Q5_0": (_q5_0, 8),
    "Q5_1": (_q5_1, 8),
    "Q2_K": (_q2_k, 4),
    "Q3_K": (_q3_k, 4),
    "Q4_K": (_q4_k, 4),
    "Q5_K": (_q5_k, 8),
    "Q6_K": (_q6_k, 8),
}
#: The most weights that share a scale.
MAX_GROUP_SIZE = 32


@lg.jit(static_argnames=["kind"], dynamic={"blocks": {0: "blocks"}})
def _unpack(blocks: Array, kind: str) -> Parts:
    return PACKED[kind][0](blocks)


def repacked(
    rows: Tensor, kind: str, block_bytes: int, dtype: Any, columns: Tensor | None = None
) -> nn.QuantizedWeight:
    """`rows` are uint8 [..., bytes]. `columns` is an order to put them in that splits no group."""
    parts = _unpack(rows.reshape(-1, block_bytes), kind)
    parts = lg.tree.map(lambda part: part.reshape(*rows.shape[:-1], -1), parts)
    if columns is not None:

        def ordered(part: Array) -> Array:
            step = len(columns) // int(part.shape[-1])
            return part[..., columns[::step] // step]

        parts = lg.tree.map(ordered, parts)
    return nn.QuantizedWeight.pack(*parts, bits=PACKED[kind][1], dtype=dtype)
