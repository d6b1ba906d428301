"""Encoding TMA descriptors, which kernels take by value.

A model's layers share a few geometries, and its weights keep their descriptors from one length to
the next, so both are cached.
"""

import ctypes
import functools
from array import array
from collections.abc import Callable
from typing import Any

from legato.backends.cuda.codegen.kernel import TensorMap
from legato.backends.cuda.driver.api import cu, ok
from legato.ir.dim import Size

_BYTES = 128
_ALIGNMENT = 64
# CUtensorMapDataType, by an element's bytes. A copy needs no more than that.
_DATA_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
# No interleave, a swizzle of 128 bytes, L2 lines of 256 bytes, and zeros outside the array.
_OPTIONS = (0, 3, 3, 0)
# Stands for an empty buffer, from which nothing is read. The driver refuses a null address.
_NOWHERE = 256
_GEOMETRIES_KEPT = 512
_DESCRIPTORS_KEPT = 4096


@functools.cache
def _encode() -> Any:
    # The bindings take ten times as long.
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


class Geometry:
    """All of a descriptor but its buffer's address. `offset` and `strides` count bytes."""

    def __init__(
        self,
        itemsize: int,
        offset: int,
        extents: tuple[int, ...],
        strides: tuple[int, ...],
        box: tuple[int, ...],
        steps: tuple[int, ...],
    ) -> None:
        rank, self._offset = len(box), offset
        self._head = _DATA_TYPES[itemsize], rank
        wide, narrow = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
        self._tail = wide(*extents), wide(*strides), narrow(*box), narrow(*steps), *_OPTIONS

    def encode(self, pointer: int, address: int) -> None:
        first = ctypes.c_void_p(address + self._offset or _NOWHERE)
        if status := _encode()(ctypes.c_void_p(pointer), *self._head, first, *self._tail):
            ok((cu.CUresult(status),))


class Descriptor:
    """It never changes. Hold it for as long as `pointer`, to its bytes on the host, is in use."""

    __slots__ = ("_memory", "pointer")

    def __init__(self, geometry: Geometry, address: int) -> None:
        self._memory = array("B", bytes(_BYTES + _ALIGNMENT))
        self.pointer = -(-self._memory.buffer_info()[0] // _ALIGNMENT) * _ALIGNMENT
        geometry.encode(self.pointer, address)


_geometry = functools.lru_cache(_GEOMETRIES_KEPT)(Geometry)
descriptor = functools.lru_cache(_DESCRIPTORS_KEPT)(Descriptor)


def geometry_of(map: TensorMap, evaluate: Callable[[Size], int]) -> Geometry:
    extents = tuple([max(evaluate(n), 1) for n in map.extents])
    strides = tuple([evaluate(n) * map.itemsize for n in map.strides])
    offset, box = evaluate(map.offset) * map.itemsize, tuple([evaluate(n) for n in map.box])
    return _geometry(map.itemsize, offset, extents, strides, box, map.steps)
