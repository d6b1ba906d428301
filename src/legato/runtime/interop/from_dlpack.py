"""Taking arrays from other libraries through DLPack."""

import math
from typing import Any

from legato._util.errors import DTypeError, Error, SharingError
from legato.backends.common.device import Device
from legato.ir.builder import current_builder
from legato.ir.graph import TensorType
from legato.ops.core import dlpack
from legato.ops.core.apply import evaluator, unchanged
from legato.ops.core.array import Array
from legato.ops.indexing import gather
from legato.ops.shape import creation
from legato.runtime.devices import get_device


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Array:
    """An array over the memory of `x`, another library's array, ordered after its queued work.

    Do not change `x` while the result is in use. It is copied if `copy` says so, if it must move to
    `device`, or if it is not dense and aligned; with `copy=False` the last two are errors. If `x`
    is read-only, so is what other libraries take from the result, unless that was moved or `copy`.
    A consumer from before DLPack 1.0, which cannot be told so, gets a copy.

    A GPU tensor is released at the next allocation or `synchronize` after its last use. Taking back
    memory that legato exported waits for all the context's streams, which CUDA refuses while
    another library is capturing a graph.
    """
    if not (hasattr(x, "__dlpack__") and hasattr(x, "__dlpack_device__")):
        raise DTypeError(f"from_dlpack takes an array with __dlpack__, not {type(x).__name__}")
    if isinstance(x, Array) and x._value is not None:
        return x
    # Inside `jit` the memory is taken at once too, and becomes a constant.
    token = current_builder.set(None)
    try:
        array, copied = (unchanged(x), False) if isinstance(x, Array) else _borrow(x, copy)
        target = get_device(device or array.device).name
        if target != array.device and copy is False:
            raise SharingError(f"from_dlpack: moving from {array.device} to {target} needs a copy")
        needed = target != array.device or (copy and not copied)
        result = evaluator().copy(array, target) if needed else array
        if (needed or copied) and not isinstance(x, Array):
            # The caller may change `x` as soon as it has been copied.
            get_device(array.device).synchronize()
        return result
    finally:
        current_builder.reset(token)


def _capsule(x: Any, stream: int | None) -> Any:
    if getattr(x, "is_neg", bool)():
        # PyTorch would give the memory, which has the other sign.
        raise SharingError("from_dlpack: the tensor has its negative bit set; use .resolve_neg()")
    try:
        try:
            return x.__dlpack__(stream=stream, max_version=dlpack.VERSION)
        except TypeError:
            return x.__dlpack__(stream=stream)  # A producer from before DLPack 1.0.
    except (BufferError, RuntimeError, TypeError) as error:
        if isinstance(error, Error):
            raise
        raise SharingError(f"from_dlpack: {error}") from error


def _borrow(x: Any, copy: bool | None) -> tuple[Array, bool]:
    """`x` on its own device, and whether that took a copy."""
    device = get_device(dlpack.device_name(x.__dlpack_device__()))
    foreign = dlpack.Foreign(_capsule(x, device.stream))
    array, copied = _adopt(foreign, device, copy)
    if foreign.read_only and not copy:
        array._held().forbid_writing()
    return array, copied


def _adopt(foreign: dlpack.Foreign, device: Device, copy: bool | None) -> tuple[Array, bool]:
    shape, dtype = foreign.shape, foreign.dtype
    if not math.prod(shape):
        return creation.zeros(shape, dtype, device=device.name), True
    usual = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    strides = foreign.strides or usual
    dense = dlpack.is_dense(shape, strides)
    reaches = [(n - 1) * stride for n, stride in zip(shape, strides, strict=True)]
    below = sum(min(reach, 0) for reach in reaches)
    span = TensorType(shape if dense else [sum(map(abs, reaches)) + 1], dtype)
    address = foreign.address + below * dtype.itemsize
    aligned = device.can_compute_at(address, dtype)
    if copy is False and not (dense and aligned):
        raise SharingError(
            f"from_dlpack: the array is not {'aligned' if dense else 'dense'}, so it needs a copy"
        )

    storage = device.adopt(address, int(span.nbytes), foreign)
    array = Array(span, storage if aligned else device.copy(storage, span))
    if dense:
        return array, not aligned
    steps = (
        gather.along(axis, n, len(shape), device.name) * strides[axis]
        for axis, n in enumerate(shape)
    )
    return gather.gather(array, [sum(steps, -below)], raw=True), True  # type: ignore[list-item]
