"""Naming, opening and choosing devices."""

import functools
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from legato._util.errors import ArgumentError, DeviceError
from legato._util.locks import Lock
from legato.backends.common.device import Device
from legato.backends.cpu.device import CpuDevice
from legato.backends.cpu.toolchain import find_compiler
from legato.backends.cuda.probe import device_info
from legato.backends.cuda.target import Target
from legato.backends.reference.device import ReferenceDevice
from legato.ir.dtypes import DType, HostArray, as_dtype, float32
from legato.ir.graph import TensorType
from legato.ops.core.arguments import as_int, as_sizes
from legato.ops.core.array import Array, ShapeLike
from legato.ops.core.conversion import to_host

NO_COMPILER = (
    "no C compiler was found, so the CPU runs NumPy code, which is slower; install gcc or clang"
)

_FIGURES = (
    *("array_bytes", "cached_bytes", "arena_bytes", "kernel_bytes", "graphs"),
    *("pinned_staging_bytes", "pinned_array_bytes", "pinned_result_bytes", "pinned_cached_bytes"),
    *("pageable_staging_bytes", "pageable_array_bytes", "pageable_result_bytes"),
)

_chosen: ContextVar[Device | None] = ContextVar("legato_device", default=None)
_opened: dict[str, Device] = {}
_opening = Lock()


def get_device(name: str | None) -> Device:
    """The device with this name, or the default one."""
    if name is None:
        return _chosen.get() or get_device(os.environ.get("LEGATO_DEVICE") or _best_device())
    if name == "cuda":
        name = "cuda:0"
    if not isinstance(name, str) or name not in _opened:
        with _opening:
            if not isinstance(name, str) or name not in _opened:
                _opened[name] = _open(name)
    return _opened[name]


def default_device_key() -> object:
    """What decides the default device, without opening it."""
    return _chosen.get() or os.environ.get("LEGATO_DEVICE")


def _open(name: str) -> Device:
    if name == "reference":
        return ReferenceDevice(name)
    if name == "cpu":
        compiler = find_compiler()
        if compiler is None:
            warnings.warn(NO_COMPILER, RuntimeWarning, stacklevel=2)
        return CpuDevice(compiler) if compiler else ReferenceDevice(name)
    match = re.fullmatch(r"cuda:(0|[1-9][0-9]*)", name) if isinstance(name, str) else None
    if not match:
        raise ArgumentError(f'unknown device {name!r}; use "cuda", "cuda:N", "cpu" or "reference"')
    if unsupported_reason := device_info().unsupported_reason(int(match[1])):
        raise DeviceError(f"cannot use {name}: {unsupported_reason}")
    from legato.backends.cuda.device import CudaDevice

    return CudaDevice(device_info().gpus[int(match[1])])


@functools.cache
def _best_device() -> str:
    best, found = devices()[0], device_info()
    if best == "cpu" and (found.gpus or found.problem):
        warnings.warn(
            f"running on the CPU: {found.unsupported_reason(0)}", RuntimeWarning, stacklevel=2
        )
    return best


def devices() -> list[str]:
    """The names of the devices that can be used, the fastest first."""
    found = device_info()
    usable = (gpu.ordinal for gpu in found.gpus if not found.unsupported_reason(gpu.ordinal))
    return [*(f"cuda:{ordinal}" for ordinal in usable), "cpu", "reference"]


@contextmanager
def default_device(device: str | None) -> Iterator[str]:
    """Make `device` the place of new arrays in this thread. None keeps the default.

    The `with` statement's value is the device's full name.
    """
    chosen = get_device(device)
    token = _chosen.set(chosen)
    try:
        yield chosen.name
    finally:
        _chosen.reset(token)


def fast_dtypes(device: str | None = None) -> tuple[DType, ...]:
    """The 16-bit floats that `device`, or the default one, multiplies on tensor cores.

    bfloat16 comes first if it is among them. Any other dtype works too, but more slowly.
    """
    arch = get_device(device).arch
    return () if arch is None else Target.of(arch).tensor_core_dtypes


def free_memory(device: str | None = None) -> int:
    """The bytes that a program could take on `device` or the default one, the arena included."""
    return get_device(device).free_memory()


def synchronize(device: str | None = None) -> None:
    """Wait for all queued work on `device`, or on every device in use."""
    for opened in list(_opened.values()) if device is None else [get_device(device)]:
        opened.synchronize()


def memory_stats(device: str | None = None) -> dict[str, int]:
    """The bytes that legato holds for `device` or the default one, by purpose, and its graphs.

    Every device has the same keys:

        array_bytes, cached_bytes   arrays and weights; freed blocks that are kept for reuse
        arena_bytes                 the intermediates of the largest call so far
        kernel_bytes, graphs        loaded machine code; the number of CUDA graphs
        pinned_staging_bytes        the buffers through which ordinary host arrays cross
        pinned_array_bytes          arrays from `pinned_empty`
        pinned_result_bytes         results of `Program.map`
        pinned_cached_bytes         freed pinned blocks that are kept for reuse, up to 1 GiB

    `pageable_staging_bytes`, `pageable_array_bytes` and `pageable_result_bytes` are the same where
    memory could not be pinned.
    """
    return dict.fromkeys(_FIGURES, 0) | get_device(device).memory_stats()


def pinned_empty(shape: ShapeLike, dtype: Any = float32, *, device: str | None = None) -> HostArray:
    """A NumPy array that crosses to and from a GPU without staging. Its values are not set.

    It is an ordinary array if the device is not a GPU, or if no more memory may be pinned, which
    `memory_stats` then shows.
    """
    sizes = (as_int("pinned_empty", "a size", n, 0) for n in as_sizes("pinned_empty", shape))
    return get_device(device).pinned_empty(TensorType(sizes, as_dtype(dtype)))


def send(host: HostArray, *, device: str | None = None) -> Array:
    """`asarray` without waiting for a pinned array to cross, which must then never be changed."""
    dense = to_host(host)
    return Array(TensorType(dense.shape, dense.dtype), get_device(device).send(dense)[0])
