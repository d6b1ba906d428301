"""Encoding TMA descriptors, which kernels take by value."""

import ctypes
import functools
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


@functools.cache
def _encode() -> Any:
    # The bindings take ten times as long, and a new length encodes every descriptor again.
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


class EncodedTensorMap:
    """A descriptor for fixed sizes. It is valid once `place` has given it its buffer."""

    def __init__(self, map: TensorMap, evaluate: Callable[[Size], int]) -> None:
        self._memory = ctypes.create_string_buffer(_BYTES + _ALIGNMENT)
        #: Where its bytes are on the host.
        self.pointer = -(-ctypes.addressof(self._memory) // _ALIGNMENT) * _ALIGNMENT
        rank = len(map.box)
        self._offset, self._address = evaluate(map.offset) * map.itemsize, -1
        self._head = ctypes.c_void_p(self.pointer), _DATA_TYPES[map.itemsize], rank
        self._tail = (
            (ctypes.c_uint64 * rank)(*(max(evaluate(n), 1) for n in map.extents)),
            (ctypes.c_uint64 * rank)(*(evaluate(n) * map.itemsize for n in map.strides)),
            (ctypes.c_uint32 * rank)(*map.box),
            (ctypes.c_uint32 * rank)(*map.steps),
            *_OPTIONS,
        )

    def place(self, address: int) -> None:
        if address != self._address:
            first = ctypes.c_void_p(address + self._offset or _NOWHERE)
            if status := _encode()(*self._head, first, *self._tail):
                ok((cu.CUresult(status),))
            self._address = address
