"""Matrices of 8- or 4-bit integers, with a scale for each group of weights along a row."""

from typing import Any, NamedTuple

import legato as lg
from legato import Array

KINDS = ("int8", "int4")
#: The weights that share a scale. More would save a few bytes, and lose accuracy.
GROUP = 32
_NIBBLES = 8


class QuantizedWeight(NamedTuple):
    #: int8 [rows, depth], or uint32 [rows, depth / 8] with the first weight in the lowest bits.
    codes: Array
    #: bfloat16 [rows, groups]. Only int4 has offsets: it has no values to spare for symmetry.
    scales: Array
    offsets: Array | None

    def rows(self, indices: Array) -> "QuantizedWeight":
        offsets = None if self.offsets is None else self.offsets[indices]
        return QuantizedWeight(self.codes[indices], self.scales[indices], offsets)

    def unpack(self, dtype: Any) -> Array:
        """Plain ops, which fuse into the loads of a product of a few rows."""
        codes = self.codes if self.offsets is None else (self.codes[..., None] >> _shifts()) & 15
        groups = codes.reshape(*self.scales.shape, GROUP).astype(lg.float32)
        groups = groups * self.scales[..., None]
        if self.offsets is not None:
            groups = groups + self.offsets[..., None]
        *rows, count = self.scales.shape
        return groups.astype(dtype).reshape(*rows, count * GROUP)


def pack(matrix: Array, kind: str) -> QuantizedWeight:
    # As a list of groups, matrices of every shape share one program.
    parts = (_int8 if kind == "int8" else _int4)(matrix.reshape(-1, GROUP))
    packed: QuantizedWeight = lg.tree.map(lambda part: part.reshape(matrix.shape[0], -1), parts)
    return packed


def _shifts() -> Array:
    return lg.arange(_NIBBLES, dtype=lg.uint32) * 4


def _nearest(values: Array, scales: Array, least: int, most: int) -> Array:
    return lg.clip(lg.round(values / lg.where(scales == 0, 1, scales)), least, most)


@lg.jit(dynamic={"groups": {0: "groups"}})
def _int8(groups: Array) -> QuantizedWeight:
    wide = groups.astype(lg.float32)
    scales = (lg.abs(wide).max(axis=1, keepdims=True) / 127).astype(lg.bfloat16)
    return QuantizedWeight(_nearest(wide, scales, -127, 127).astype(lg.int8), scales, None)


@lg.jit(dynamic={"groups": {0: "groups"}})
def _int4(groups: Array) -> QuantizedWeight:
    wide = groups.astype(lg.float32)
    offsets = wide.min(axis=1, keepdims=True).astype(lg.bfloat16)
    scales = ((wide.max(axis=1, keepdims=True) - offsets) / 15).astype(lg.bfloat16)
    codes = _nearest(wide - offsets, scales, 0, 15).astype(lg.uint32)
    nibbles = codes.reshape(groups.shape[0], GROUP // _NIBBLES, _NIBBLES) << _shifts()
    return QuantizedWeight(lg.sum(nibbles, axis=-1, dtype=lg.uint32), scales, offsets)
