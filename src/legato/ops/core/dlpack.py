"""DLPack's capsules: making one for our array, and taking over another library's."""

from __future__ import annotations

import ctypes
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from legato._util.errors import ArgumentError, SharingError
from legato.ir import dtypes
from legato.ir.dtypes import DType, HostArray
from legato.ir.graph import TensorType
from legato.ops.core import apply

if TYPE_CHECKING:
    from legato.ops.core.array import Array

VERSION = (1, 0)
CPU, _CUDA, _PINNED = 1, 2, 3
_READ_ONLY, _IS_COPIED = 1, 2
_KIND_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_OWN_CODES = {dtypes.bfloat16: 4, dtypes.float8_e4m3fn: 10, dtypes.float8_e5m2: 12}
_CODES = {
    dtype: (_OWN_CODES.get(dtype) or _KIND_CODES[dtype.kind], 8 * dtype.itemsize, 1)
    for dtype in dtypes.ALL
}
_DTYPES: dict[tuple[int, ...], DType] = {code: dtype for dtype, code in _CODES.items()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


# A capsule keeps a pointer to its name, so these must live as long as the process.
_LAYOUTS: dict[bytes, tuple[type[_Managed | _Versioned], bytes]] = {
    b"dltensor": (_Managed, b"used_dltensor"),
    b"dltensor_versioned": (_Versioned, b"used_dltensor_versioned"),
}


def _capsule_function(name: str, result: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, ctypes.c_char_p)(
        (f"PyCapsule_{name}", ctypes.pythonapi)
    )


_is_named = _capsule_function("IsValid", ctypes.c_int)
_pointer = _capsule_function("GetPointer", ctypes.c_void_p)
_rename = _capsule_function("SetName", ctypes.c_int)
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


def _open(capsule: Any) -> tuple[_Managed | _Versioned, bytes]:
    """What the capsule holds, and its name once it has been used."""
    for name, (layout, used) in _LAYOUTS.items():
        if _is_named(capsule, name):
            return layout.from_address(_pointer(capsule, name)), used
    raise SharingError(f"__dlpack__ gave {capsule!r:.60}, which is not an unused DLPack capsule")


def device_code(name: str) -> tuple[int, int]:
    kind, _, ordinal = name.partition(":")
    return (_CUDA, int(ordinal)) if kind == "cuda" else (CPU, 0)


def device_name(code: tuple[int, int]) -> str:
    kind, ordinal = map(int, code)
    if kind not in (CPU, _CUDA, _PINNED):
        raise SharingError(f"DLPack's device type {kind} is neither the CPU nor CUDA")
    return f"cuda:{ordinal}" if kind == _CUDA else "cpu"


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: object) -> None:
        self.__array_interface__, self._owner = interface, owner


def view_at(address: int, shape: tuple[int, ...], code: str, owner: object) -> HostArray:
    """A NumPy array at `address` that keeps `owner` alive. Making it reads nothing."""
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": shape,
        "typestr": np.dtype(code).str,
    }
    return np.asarray(_Memory(interface, owner))


def export(
    x: Array,
    stream: int | None,
    max_version: tuple[int, int] | None,
    wanted: tuple[int, int] | None,
    copy: bool | None,
) -> Any:
    storage, own = x._held(), x.__dlpack_device__()
    target = storage.device_name if wanted in (None, own) else device_name(wanted or own)
    if target != storage.device_name and copy is False:
        raise SharingError(f"the array is on {x.device}, and cannot be on {target} without a copy")
    code = device_code(target)
    if not (
        stream is None
        or (code[0] == _CUDA and isinstance(stream, int) and (stream > 0 or stream == -1))
    ):
        raise ArgumentError(f"__dlpack__: {stream!r} is not a stream of {target}")
    # A capsule from before DLPack 1.0 has no flags, so its taker may write.
    exposed = storage.read_only and (max_version is None or max_version[0] < VERSION[0])
    if exposed and copy is False:
        raise SharingError("the array is read-only, which only DLPack 1.0 can say; allow a copy")
    copied = copy or exposed or target != storage.device_name
    if copied:
        storage = apply.evaluator().copy(x, target)._held()

    # NumPy makes the capsule, since its deleter is C code that is safe in any thread and at exit.
    size = x.dtype.itemsize
    view = view_at(storage.export(stream), x.shape, "c16" if size == 16 else f"u{size}", storage)
    capsule = view.__dlpack__(max_version=max_version)
    managed, _ = _open(capsule)
    managed.tensor.device_type, managed.tensor.device_id = code
    managed.tensor.code = _CODES[x.dtype][0]
    if isinstance(managed, _Versioned):
        managed.flags |= _IS_COPIED * copied | _READ_ONLY * storage.read_only
    return capsule


class Foreign:
    """The tensor of a capsule. Its producer is told when this object is gone."""

    def __init__(self, capsule: Any) -> None:
        managed, used = _open(capsule)
        if isinstance(managed, _Versioned) and managed.major != VERSION[0]:
            raise SharingError(f"DLPack version {managed.major} is not supported")
        self.read_only = isinstance(managed, _Versioned) and bool(managed.flags & _READ_ONLY)
        tensor = managed.tensor
        self.dtype = _dtype_of((tensor.code, tensor.bits, tensor.lanes))
        self.shape: tuple[int, ...] = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
        #: In elements. None means row-major.
        self.strides = (
            tuple(tensor.strides[axis] for axis in range(tensor.ndim)) if tensor.strides else None
        )
        self.address: int = (tensor.data or 0) + tensor.byte_offset
        _rename(capsule, used)
        if managed.deleter:
            weakref.finalize(
                self, _Deleter(managed.deleter), ctypes.addressof(managed)
            ).atexit = False


#: What a capsule says of its tensor but the address: the device, the dtype, the rank, the shape and
#: the strides if it has any.
Outline: TypeAlias = tuple[int, ...]


def peek(capsule: Any) -> tuple[int, Outline]:
    """The address and the outline of a capsule's tensor. The capsule stays unused."""
    try:
        x = _Tensor.from_address(_pointer(capsule, b"dltensor"))
    except ValueError:
        x = _open(capsule)[0].tensor
    rank, strides = x.ndim, x.strides
    layout = x.shape[:rank] + (strides[:rank] if strides else [])
    outline = (x.device_type, x.device_id, x.code, x.bits, x.lanes, rank, *layout)
    return (x.data or 0) + x.byte_offset, outline


def dense_type(outline: Outline) -> tuple[str, TensorType]:
    """The device and the type of a tensor, which must be row-major."""
    kind, ordinal, code, bits, lanes, rank, *layout = outline
    shape, strides = layout[:rank], layout[rank:]
    type = TensorType(shape, _dtype_of((code, bits, lanes)))
    if strides and type.size and not is_dense(shape, strides):
        raise SharingError(f"the array {type} is not row-major: its strides are {strides}")
    return device_name((kind, ordinal)), type


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all(
        n == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, n in enumerate(shape)
    )


def _dtype_of(code: tuple[int, ...]) -> DType:
    if code not in _DTYPES:
        raise SharingError(f"legato has no dtype for DLPack's (code, bits, lanes) = {code}")
    return _DTYPES[code]
