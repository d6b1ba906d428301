"""Reaching a Ray cluster and laying workers out on it, for `serve` and for `transcribe`."""

import logging
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import legato as lg

# A worker on the CPU gets about this many cores, beyond which one model gains little.
_CORES_FOR_A_WORKER = 4


@dataclass(frozen=True)
class Layout:
    count: int
    #: What each worker asks of Ray, and the device as it sees it.
    needs: dict[str, Any]
    device: str


def configure(address: str) -> None:
    """Ray reads these variables when it is imported."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":
        # On Linux too, only this keeps its ports on loopback. Whoever reaches them can run code.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # That leaves this machine's other users.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


def connect(address: str) -> Any:
    """The module `ray`, once it has joined the cluster at `address`, "auto" or "local"."""
    configure(address)
    try:
        import ray
    except ImportError as error:
        raise lg.DependencyError('--ray needs legato\'s extra "ray"') from error
    local = {"include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **local)
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise lg.DeviceError(f"cannot reach Ray at {address}: {error}") from error
    return ray


def lay_out(
    resources: Mapping[str, float], device: str | None, workers: int | None, jobs: int | None = None
) -> Layout:
    """A worker on each GPU, or else on the CPU. There are never more than `jobs`."""
    on_gpus = (device or "cuda").startswith("cuda") and resources.get("GPU", 0) >= 1
    if not on_gpus and (device or "").startswith("cuda"):
        raise lg.DeviceError("the Ray cluster has no GPU")
    cores = int(resources.get("CPU", 0))
    most = int(resources["GPU"]) if on_gpus else cores
    if (workers or 1) > most:
        unit = "GPUs" if on_gpus else "cores"
        raise lg.ArgumentError(
            f"the Ray cluster has {most} {unit}, too few for {workers or 1} workers"
        )
    if on_gpus:
        # Ray shows each worker only its own GPU.
        return Layout(min(workers or most, jobs or most), {"num_gpus": 1}, "cuda")
    count = min(workers or max(cores // _CORES_FOR_A_WORKER, 1), jobs or most)
    # A worker must fit on one node, whose size is not the cluster's.
    return Layout(count, {"num_cpus": min(cores // count, _CORES_FOR_A_WORKER)}, device or "cpu")


def for_workers(model: str) -> str:
    """A worker has a working directory of its own."""
    return os.path.abspath(model) if os.path.isdir(model) else model


def gave_up(error: Exception | str) -> lg.Error:
    """Ray's messages hold whole tracebacks."""
    last = str(error).strip().rpartition("\n")[2]
    return lg.DeviceError(f"Ray gave up: {last}")
