"""Execution providers, which here only choose a device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import legato as lg
from legato.onnx.session.options import warn_ignored

Providers: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]
CPU, CUDA, _TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
_HALVES = {"trt_fp16_enable": lg.float16, "trt_bf16_enable": lg.bfloat16}
# The options that would quantise a model or write files.
_IGNORED = {"trt_int8_enable", "trt_engine_cache_enable", "trt_timing_cache_enable"}
_IGNORED |= {"trt_dump_ep_context_model", "trt_dump_subgraphs"}


@dataclass(frozen=True)
class Choice:
    #: None is the default device.
    device: str | None = None
    dtype: Any = None
    #: The CUDA stream that the caller's own work is on, if not the default one.
    stream: int | None = None


def get_all_providers() -> list[str]:
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if get_device() == "GPU" else [CPU]


def get_device() -> str:
    return "GPU" if lg.devices()[0].startswith("cuda") else "CPU"


def _is_on(value: object) -> bool:
    return str(value).lower() in ("1", "true")


def choose(providers: Providers | None, options: Sequence[Mapping[str, Any]] | None) -> Choice:
    """What the first provider that can be used asks for. If none can, the first will say why."""
    listed = [providers] if isinstance(providers, str) else list(providers or ())
    if options and len(options) != len(listed):
        raise lg.ArgumentError("provider_options must have a dict for each of the providers")
    pairs = [
        (x, options[n] if options else {}) if isinstance(x, str) else x
        for n, x in enumerate(listed)
    ]
    if not all(
        isinstance(x, Sequence) and len(x) == 2 and isinstance(x[1], Mapping) for x in pairs
    ):
        raise lg.DTypeError("a provider is a name, or a name and a dict of its options")
    wanted = [
        ("cpu" if name == CPU else f"cuda:{own.get('device_id', 0)}", own)
        for name, own in pairs
        if name in (CPU, CUDA, _TENSORRT)
    ]
    if not pairs:
        return Choice()
    if not wanted:
        raise lg.ArgumentError(f"the providers are {CUDA} and {CPU}, not {pairs[0][0]}")
    device, own = next((x for x in wanted if x[0] == "cpu" or x[0] in lg.devices()), wanted[0])
    for name in (x for x, value in own.items() if x in _IGNORED and _is_on(value)):
        warn_ignored(f"the provider option {name}")
    dtype = next((half for name, half in _HALVES.items() if _is_on(own.get(name))), None)
    return Choice(device, dtype, int(own.get("user_compute_stream", 0)) or None)
