"""`OrtValue`: a tensor that stays on its device, and that a run may overwrite."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

import legato as lg
from legato.onnx.importer.graphs import DType, Host, as_dtype
from legato.onnx.session.buffers import Buffer

_DLPACK_CPU = 1


def device_named(device_type: str, device_id: int | None) -> str:
    if device_type not in ("cpu", "cuda", "gpu"):
        raise lg.ArgumentError(f"the device types are 'cpu' and 'cuda', not {device_type!r}")
    return "cpu" if device_type == "cpu" else f"cuda:{device_id or 0}"


def type_name(dtype: DType | None) -> str:
    code = 0 if dtype is None else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(code).lower()})"


def _typed(element_type: Any, shape: Sequence[int]) -> tuple[DType, tuple[int, ...]]:
    """An element type is NumPy's or the number of ONNX's."""
    if element_type is None or shape is None or min(shape, default=0) < 0:
        raise lg.ArgumentError(f"a tensor needs a type and a shape, not {element_type} and {shape}")
    is_code = isinstance(element_type, int) and element_type in onnx.helper.get_all_tensor_dtypes()
    # NumPy's `float` has 64 bits, where ours has 32.
    dtype = np.float64 if element_type is float else element_type
    return lg.result_type(as_dtype(element_type) if is_code else dtype), (*map(int, shape),)


class OrtValue:
    """On the CPU it is a NumPy array, which may be the caller's.

    On a GPU it is an `lg.Array`, which a write replaces at no cost, until its address is known to
    the caller. From then on the address stays, and runs copy from it and to it.
    """

    def __init__(self, data: Host | lg.Array | Buffer) -> None:
        # A view, so that the caller's reshaping of its array in place does not reach it.
        self._data = data.view() if isinstance(data, np.ndarray) else data

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Host, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        if not isinstance(numpy_obj, np.ndarray):
            raise lg.DTypeError(f"it takes a NumPy array, not {type(numpy_obj).__name__}")
        return placed(numpy_obj, device_named(device_type, device_id))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Host, /, onnx_element_type: int) -> OrtValue:
        return placed(data.view(as_dtype(onnx_element_type)), "cpu")

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        (dtype, sizes), device = _typed(element_type, shape), device_named(device_type, device_id)
        return cls(
            np.zeros(sizes, dtype) if device == "cpu" else lg.zeros(sizes, dtype, device=device)
        )

    @classmethod
    def from_dlpack(cls, data: Any, /) -> OrtValue:
        """It shares the memory of `data`."""
        array = lg.from_dlpack(data, copy=False)
        buffer = Buffer.over(array)
        return cls(_host_view(buffer) if data.__dlpack_device__()[0] == _DLPACK_CPU else buffer)

    def shape(self) -> list[int]:
        return list(map(int, self._data.shape))

    def data_type(self) -> str:
        return type_name(self._data.dtype)

    def element_type(self) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(self._data.dtype)

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self.shape()) * self._data.dtype.itemsize

    def device_name(self) -> str:
        return str(self._data.device).partition(":")[0]

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def numpy(self) -> Host:
        return np.asarray(self.read()).view()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Host:
        return np.array(self.numpy(), dtype, copy=copy)

    def data_ptr(self) -> int:
        data = self._exposed()
        return data.address if isinstance(data, Buffer) else data.ctypes.data

    def __dlpack__(self, **options: Any) -> Any:
        return self._shared().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._shared().__dlpack_device__()

    def update_inplace(self, data: Host | OrtValue) -> None:
        given = data.read() if isinstance(data, OrtValue) else np.asarray(data)
        # As in ONNX Runtime, an array of another shape will do if it has as many elements.
        self.write(
            given.reshape(self._data.shape) if given.size == math.prod(self.shape()) else given
        )

    def read(self, stream: int | None = None) -> Host | lg.Array:
        return self._data.read(stream) if isinstance(self._data, Buffer) else self._data

    def check_fits(self, x: Host | lg.Array, what: str) -> None:
        if (x.dtype, x.shape) != (self._data.dtype, self._data.shape):
            error = lg.ShapeError if x.dtype == self._data.dtype else lg.DTypeError
            own = f"{self._data.dtype}{self.shape()}"
            raise error(f"{what} is {x.dtype}{list(x.shape)}, but its OrtValue is {own}")
        if isinstance(self._data, np.ndarray) and not self._data.flags.writeable:
            raise lg.SharingError(f"{what} cannot be written to a read-only array")

    def write(self, x: Host | lg.Array, stream: int | None = None) -> None:
        self.check_fits(x, "the data")
        if isinstance(self._data, np.ndarray):
            self._data[...] = np.asarray(x)
        elif isinstance(self._data, Buffer):
            self._data.write(lg.asarray(x, device=self._data.device), stream)
        else:
            self._data = lg.asarray(x, device=self._data.device)

    def _exposed(self) -> Host | Buffer:
        if isinstance(self._data, lg.Array):
            # Other arrays may share its memory, so it moves to some of its own.
            self._data = Buffer.over(Buffer.over(self._data).read())
        return self._data

    def _shared(self) -> Host | lg.Array:
        data = self._exposed()
        shared = data.owner if isinstance(data, Buffer) else data
        if shared is None:
            raise lg.SharingError("an OrtValue that was bound by a GPU pointer cannot be exported")
        return shared


def placed(x: Host | lg.Array, device: str) -> OrtValue:
    return OrtValue(np.asarray(x, order="C") if device == "cpu" else lg.asarray(x, device=device))


def at_pointer(device: str, element_type: Any, shape: Sequence[int], address: int) -> OrtValue:
    dtype, sizes = _typed(element_type, shape)
    if not math.prod(sizes):
        return placed(np.zeros(sizes, dtype), device)
    if not isinstance(address, int | np.integer) or address <= 0:
        raise lg.ArgumentError(f"buffer_ptr must be an address, not {address!r}")
    buffer = Buffer(device, dtype, sizes, int(address))
    return OrtValue(_host_view(buffer) if device == "cpu" else buffer)


def _host_view(buffer: Buffer) -> Host:
    length = math.prod(buffer.shape) * buffer.dtype.itemsize
    memory: Any = (ctypes.c_char * length).from_address(buffer.address)
    # The view keeps `memory` alive, and so what it holds.
    memory.owner = buffer.owner
    return np.frombuffer(memory, buffer.dtype).reshape(buffer.shape)
