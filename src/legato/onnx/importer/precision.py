"""The dtype in which each op computes, in a model that was narrowed to half precision."""

from collections.abc import Sequence

import numpy as np

import legato as lg
from legato.onnx.importer.graphs import DType
from legato.onnx.importer.packed import Packed
from legato.onnx.importer.registry import Precision
from legato.onnx.importer.values import Wire, is_float


def conversions(
    kind: Precision, half: DType | None, operands: Sequence[Wire | None]
) -> dict[DType, DType]:
    """How an op's float operands are converted. Only weights narrow what has been computed."""
    wires = [wire for wire in operands if wire and hasattr(wire.value, "dtype")]
    if half is None or kind == "own":
        return {}
    narrow = any(wire.value.dtype == half for wire in wires)
    if kind == "weighted":
        narrow |= any(map(_is_weight, wires)) and not any(map(_is_whole, wires))
    else:
        singles = (wire.value for wire in wires if wire.value.dtype == lg.float32)
        narrow &= kind == "follow" and all(_fits(x, half) for x in singles)
    return {lg.float32: half} if narrow else {half: lg.float32}


def _is_weight(wire: Wire) -> bool:
    return (
        isinstance(wire.value, np.ndarray | Packed)
        and sum(size > 1 for size in wire.value.shape) > 1
    )


def _is_whole(wire: Wire) -> bool:
    """Whether it is integers as floats, such as positions, which a half type would round."""
    source = wire.operands[0] if wire.node and wire.node.op in ("Cast", "CastLike") else None
    return source is not None and is_float(wire.value.dtype) and source.value.dtype.kind == "i"


def _fits(value: object, half: DType) -> bool:
    """Whether it is a constant, and not an epsilon or a mask's fill that `half` cannot hold."""
    if not isinstance(value, np.ndarray):
        return False
    size, limits = abs(value.item()) if value.size == 1 else 0, lg.finfo(half)
    return size in (0, np.inf) or limits.smallest_normal <= size <= limits.max
