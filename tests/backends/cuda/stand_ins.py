"""Devices that run, on the GPU at hand, what another GPU would be given."""

import functools
from dataclasses import dataclass, replace
from unittest import mock

import pytest

from legato.backends.cuda import device
from legato.backends.cuda.driver import context
from legato.backends.cuda.driver.api import cu
from legato.backends.cuda.nvrtc import Nvrtc
from legato.backends.cuda.target import Target
from legato.runtime import devices


@dataclass(frozen=True)
class CrossNvrtc(Nvrtc):
    """Compiles for `arch` the branches that the preprocessor takes for `source_arch`."""

    source_arch: int

    @property
    def identity(self):
        return f"{super().identity}\0{self.source_arch}"

    def compile(self, source):
        header = f"#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ {self.source_arch}0\n"
        return super().compile(header + source)


class CrossContext(context.Context):
    @functools.cached_property
    def cublas(self):
        """The library has the bugs of the GPU at hand. Those of sm_100 include them."""
        made = super().cublas
        made.arch = 100 if self.gpu.arch == 100 else devices.device_info().gpus[0].arch
        return made

    def load(self, sources, saved):
        self.enter()
        nvrtc = CrossNvrtc(devices.device_info().gpus[0].arch, self.gpu.arch)
        return self.modules.get(sources, lambda new: nvrtc.cubins(new, {}))


def register(made):
    """Gives the name of a device that no real GPU has."""
    made.name = made.context.name = f"cuda:{100 + len(devices._opened)}"
    devices._opened[made.name] = made
    return made.name


@functools.cache
def stand_in(arch, max_cluster=None, sm_count=None):
    """It has that model's plans, kernel sources and launches.

    `max_cluster` stands for the driver's answer, as on a MIG slice.
    """
    gpu = devices.device_info().gpus[0]
    if gpu.arch < min(arch, 90):
        pytest.skip(f"sm_{gpu.arch} lacks instructions of sm_{arch}")
    with mock.patch.object(
        device, "Context", CrossContext if arch != gpu.arch else context.Context
    ):
        made = device.CudaDevice(
            replace(gpu, arch=arch, sm_count=Target.of(arch, sm_count).sm_count)
        )
    if max_cluster:
        with mock.patch.object(
            cu, "cuOccupancyMaxPotentialClusterSize", return_value=(0, max_cluster)
        ):
            made._max_cluster({})
    return register(made)


@functools.cache
def refusing(function):
    """A GPU whose driver does not support `function`, as on a vGPU."""
    refusal = (cu.CUresult.CUDA_ERROR_NOT_SUPPORTED, None)
    with mock.patch.object(cu, function, return_value=refusal):
        return register(device.CudaDevice(devices.device_info().gpus[0]))


@functools.cache
def without_cooperative_launch():
    """As under MPS. Its loops are those of a CUDA graph."""
    with mock.patch.object(context, "_has_cooperative_launch", return_value=False):
        return register(device.CudaDevice(devices.device_info().gpus[0]))
