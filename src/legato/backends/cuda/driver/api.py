"""The driver's bindings, and its status codes as errors."""

from typing import Any

from cuda.bindings import driver as cu

from legato._util.errors import DeviceError, OutOfMemoryError

__all__ = ["cu", "new_event", "new_stream", "ok"]


def ok(result: tuple[Any, ...]) -> Any:
    """What a driver call returned after its status, which must be success."""
    status = result[0]
    if status:
        if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError("the GPU is out of memory")
        raise DeviceError(f"the CUDA driver reported {status.name}")
    return result[1] if len(result) == 2 else result[1:]


def new_stream() -> Any:
    return ok(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))


def new_event() -> Any:
    return ok(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
