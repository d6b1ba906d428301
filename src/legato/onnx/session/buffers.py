"""Memory at an address that the caller knows. Arrays never change, so it is copied in and out."""

import ctypes
import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace

import legato as lg
from legato import extend
from legato.onnx.importer.graphs import DType

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address_of(x: lg.Array) -> int:
    capsule = x.__dlpack__(copy=False)
    # The address is a DLTensor's first field, and ours have no offset.
    return ctypes.c_size_t.from_address(_capsule_pointer(capsule, b"dltensor")).value


@functools.cache
def _copier(device: str, dtype: DType) -> extend.Foreign:
    def copy(x: lg.Array) -> lg.Array:
        return x

    return extend.Foreign(lg.jit(copy, device=device).compile(lg.Spec([lg.Dim("n", min=1)], dtype)))


@dataclass(frozen=True, eq=False)
class Buffer:
    """A row-major tensor. Its copies are queued on `stream`, in order with all of legato's work."""

    device: str
    dtype: DType
    shape: tuple[int, ...]
    address: int
    #: The array whose memory it is, unless that is the caller's to keep alive.
    owner: lg.Array | None = None

    @staticmethod
    def over(x: lg.Array) -> "Buffer":
        return Buffer(str(x.device), x.dtype, tuple(map(int, x.shape)), _address_of(x), x)

    def read(self, stream: int | None = None) -> lg.Array:
        result = lg.empty(self.shape, self.dtype, device=self.device)
        self._copy(self.address, _address_of(result), stream)
        # `result` counts as ready already. Taken as foreign memory, it waits for the copy.
        foreign = SimpleNamespace(
            __dlpack__=result.__dlpack__, __dlpack_device__=result.__dlpack_device__
        )
        return lg.from_dlpack(foreign, device=self.device)

    def write(self, x: lg.Array, stream: int | None = None) -> None:
        self._copy(_address_of(x), self.address, stream)

    def _copy(self, source: int, target: int, stream: int | None) -> None:
        if (count := math.prod(self.shape)) and source != target:
            call = _copier(self.device, self.dtype).bind([lg.Spec([count], self.dtype)])
            call([source], lambda specs: [target], stream=stream)
