"""Finding the NVIDIA GPUs of this machine, with no package installed but legato."""

import ctypes
import functools
import importlib.util
from dataclasses import dataclass

from legato._util.errors import DependencyError
from legato.backends.cuda.nvrtc import INSTALL_HINT, version
from legato.backends.cuda.target import OLDEST_ARCH

_OLDEST_DRIVER = 13000
_USE_CPU = 'use the device "cpu"'
_NO_DEVICE = (100, 34)  # CUDA_ERROR_NO_DEVICE, and the toolkit's stub in place of a driver
# CUdevice_attribute: the compute capability's major and minor numbers, and the SM count.
_ATTRIBUTES = 75, 76, 16


@dataclass(frozen=True)
class Gpu:
    ordinal: int
    name: str
    arch: int
    sm_count: int


@dataclass(frozen=True)
class DeviceInfo:
    gpus: tuple[Gpu, ...] = ()
    #: The newest CUDA that the driver supports, as 13000 for 13.0.
    driver: int = 0
    #: If there is NVIDIA hardware that cannot be used: why, with the cure.
    problem: str = ""

    def unsupported_reason(self, ordinal: int) -> str:
        """Why the GPU numbered `ordinal` cannot be used, or ""."""
        if self.problem:
            return self.problem
        if not self.gpus:
            return f"no NVIDIA GPU was found; {_USE_CPU}"
        if ordinal >= len(self.gpus):
            return f"the GPUs here are numbered 0 to {len(self.gpus) - 1}"
        gpu = self.gpus[ordinal]
        if gpu.arch < OLDEST_ARCH:
            return f"{gpu.name} is sm_{gpu.arch}, and sm_{OLDEST_ARCH} is the least; {_USE_CPU}"
        return ""


@functools.cache
def device_info() -> DeviceInfo:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return DeviceInfo()
    status = driver.cuInit(0)
    if status in _NO_DEVICE:
        return DeviceInfo()
    if status:
        return DeviceInfo(
            problem=f"the NVIDIA driver did not start (error {status}); check nvidia-smi"
        )

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    gpus = []
    for ordinal in range(ask("cuDeviceGetCount")):
        handle, name = ask("cuDeviceGet", ordinal), ctypes.create_string_buffer(256)
        driver.cuDeviceGetName(name, len(name), handle)
        major, minor, sm_count = (ask("cuDeviceGetAttribute", a, handle) for a in _ATTRIBUTES)
        gpus.append(Gpu(ordinal, name.value.decode(), major * 10 + minor, sm_count))
    supported = ask("cuDriverGetVersion")
    return DeviceInfo(tuple(gpus), supported, _software_problem(supported) if gpus else "")


def _software_problem(driver: int) -> str:
    if driver < _OLDEST_DRIVER:
        return (
            f"the NVIDIA driver supports CUDA {driver // 1000}, not 13; install driver 580 or later"
        )
    try:
        version()
    except DependencyError as error:
        return error.message
    return "" if importlib.util.find_spec("nvmath") else f"nvmath-python is missing; {INSTALL_HINT}"
