"""PyTorch's tensors as legato sees them, and calling a program on them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

import legato as lg
from legato import extend

DType: TypeAlias = np.dtype[Any]

_NAMES = (
    *("bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
DTYPES: dict[torch.dtype, DType] = {getattr(torch, name): getattr(lg, name) for name in _NAMES}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
_GPU_ALIGNMENT = 256
# That of the widest dtype.
_CPU_ALIGNMENT = 16
# DLPack's number for the stream that PyTorch calls 0.
_DEFAULT_STREAM = 1
_CALLS_KEPT = 256


class InputError(lg.OutOfRangeError, RuntimeError):
    """A value that an op refuses. Eager PyTorch raises either of these, depending on the op."""


def as_dtype(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise lg.DTypeError(f"legato has no dtype for {dtype}")
    return DTYPES[dtype]


def spec_of(tensor: Tensor, shape: Sequence[Any]) -> lg.Spec:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise lg.DTypeError("legato takes dense tensors, not sparse or nested ones")
    return lg.Spec(shape, as_dtype(tensor.dtype))


def device_name(device: torch.device) -> str:
    """Tensors of the CPU go to the reference interpreter where that is the default device."""
    if device.type == "cuda":
        return str(device)
    if device.type != "cpu":
        raise lg.DeviceError(f"legato runs on cuda and cpu, not on {device}")
    return "reference" if lg.__array_namespace_info__().default_device() == "reference" else "cpu"


def main_device(devices: Iterable[torch.device]) -> torch.device:
    """The one device besides the CPU, if there is one."""
    others = sorted({device for device in devices if device.type != "cpu"}, key=str)
    if len(others) > 1:
        raise lg.DeviceError(f"a program runs on one device, not on {others[0]} and {others[1]}")
    return others[0] if others else torch.device("cpu")


def to_array(tensor: Tensor, device: str) -> lg.Array:
    """A copy."""
    plain = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return lg.from_dlpack(plain, device=device, copy=True)


def is_usable(tensor: Tensor) -> bool:
    """Whether a kernel can read it where it lies."""
    aligned = not tensor.data_ptr() % (_GPU_ALIGNMENT if tensor.is_cuda else tensor.itemsize)
    return bool(aligned and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()))


class Precision(NamedTuple):
    """The arguments of `lg.matmul_precision`."""

    precision: str = "float32"
    conv: str = "float32"
    rnn: str = "float32"

    def applied(self) -> AbstractContextManager[None]:
        return lg.matmul_precision(self.precision, conv=self.conv, rnn=self.rnn)


def precision() -> Precision:
    """TF32 only if PyTorch's setting for matmuls asks for it, since cuDNN's are on by default.

    It is read at each call: Dynamo guards on none of cuDNN's, and a backward has no guards.
    """
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        return Precision()
    settings = torch.backends.cudnn.conv, torch.backends.cudnn.rnn
    return Precision(
        "tf32", *("tf32" if x.fp32_precision == "tf32" else "float32" for x in settings)
    )


def using(device: torch.device) -> AbstractContextManager[Any]:
    """legato leaves its GPU's context current, which PyTorch would take for its current device."""
    guard: AbstractContextManager[Any] = nullcontext()
    return torch.cuda.device(device) if device.type == "cuda" else guard


def packed_offsets(nbytes: Iterable[int]) -> list[int]:
    """Where tensors lie in a buffer that they share, and last its size."""
    aligned = (-(-n // _GPU_ALIGNMENT) * _GPU_ALIGNMENT for n in nbytes)
    return list(itertools.accumulate(aligned, initial=0))


class TensorProgram:
    """A program that takes and gives flat lists of tensors, as work on PyTorch's current stream.

    Its first arguments may lie in one tensor of bytes, each at the offset that `inside` gives with
    its spec. Its first `packed` results are given as one such tensor. A result that is
    in place is the argument itself, or the copy that had to be made of that. `borrowed` has the
    address and the bytes of each tensor that the program reads as a constant.
    """

    def __init__(
        self,
        program: lg.Program,
        device: torch.device,
        inside: Sequence[tuple[int, lg.Spec]] = (),
        packed: int = 0,
        borrowed: Sequence[tuple[int, int]] = (),
    ) -> None:
        self.program, self._device, self._borrowed = program, device, borrowed
        self.foreign = extend.Foreign(program)
        self._in_place = [
            (result - max(packed - 1, 0), argument - max(len(inside) - 1, 0))
            for result, argument in self.foreign.in_place.items()
        ]
        bind = functools.partial(_Bound, self.foreign, device, inside, packed)
        self._bind = functools.lru_cache(_CALLS_KEPT)(bind)
        self._shared = functools.lru_cache(_CALLS_KEPT)(self._find_shared)
        #: The last call's, with a check in C++ for dense tensors like its own once it has recurred.
        self._last: tuple[_Bound | None, Callable[..., bool] | None] = None, None

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        device, stream = self._device, None
        if device.type == "cuda":
            if torch._C._cuda_getDevice() != device.index:
                with using(device):
                    return self(tensors)
            if torch._C._cuda_isCurrentStreamCapturing():
                raise lg.DeviceError("a legato program is a CUDA graph, and cannot be captured")
            stream = torch._C._cuda_getCurrentRawStream(device.index) or _DEFAULT_STREAM
        call, are_alike = self._last
        addresses = list(map(Tensor.data_ptr, tensors)) if are_alike and are_alike(*tensors) else []
        if not (call and addresses and _are_aligned(addresses, device)):
            tensors = [x if is_usable(x) else _dense_copy(x) for x in tensors]
            last, call = call, self._bind(tuple([(x.shape, x.dtype, x.device) for x in tensors]))
            self._last = call, _likeness(tensors) if call is last else None
            addresses = list(map(Tensor.data_ptr, tensors))
        if self._in_place and (shared := self._shared(call, *addresses)):
            tensors = [_dense_copy(x) if n in shared else x for n, x in enumerate(tensors)]
            addresses = list(map(Tensor.data_ptr, tensors))
        try:
            results = call(addresses, stream)
        except lg.OutOfRangeError as error:
            raise InputError(error.message, detail=error.detail, source=error.source) from None
        for place, argument in self._in_place:
            results.insert(place, tensors[argument])
        return results

    def _find_shared(self, call: _Bound, *addresses: int) -> set[int]:
        """The arguments to overwrite that overlap another tensor, which Dynamo does not guard."""
        spans = [*zip(addresses, call.nbytes, strict=True), *self._borrowed]
        return {argument for _, argument in self._in_place}.intersection(_overlapping(spans))


def _overlapping(spans: Sequence[tuple[int, int]]) -> Iterator[int]:
    """The places of those that share a byte with another. Each is an address and a length."""
    end = furthest = 0
    for (start, length), place in sorted((x, n) for n, x in enumerate(spans) if x[1]):
        if start < end:
            yield from (furthest, place)
        if start + length > end:
            end, furthest = start + length, place


def _likeness(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Dynamo's check of dtypes, devices, sizes, strides, and lazy conjugation or negation."""
    sizes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check  # type: ignore[no-any-return]


def _are_aligned(addresses: Iterable[int], device: torch.device) -> bool:
    alignment = _GPU_ALIGNMENT if device.type == "cuda" else _CPU_ALIGNMENT
    return not math.gcd(*addresses) % alignment


class _Bound:
    """The call for tensors of known shapes, dtypes and devices. `device` must be current."""

    def __init__(
        self,
        foreign: extend.Foreign,
        device: torch.device,
        inside: Sequence[tuple[int, lg.Spec]],
        packed: int,
        kinds: Sequence[tuple[Any, Any, torch.device]],
    ) -> None:
        for _, _, place in kinds:
            if place.type != device.type or (place.type == "cuda" and place != device):
                raise lg.ArgumentError(f"an array on {place} was used with {device}")
        specs = [lg.Spec(tuple(shape), as_dtype(x)) for shape, x, _ in kinds]
        self.nbytes = list(map(_nbytes, specs))
        if inside:
            needed, buffer = max(at + _nbytes(spec) for at, spec in inside), specs.pop(0)
            if buffer.dtype != lg.uint8 or _nbytes(buffer) < needed:
                raise lg.ArgumentError(f"{needed} bytes were saved, but came back as {buffer}")
        self._call = foreign.bind([*(spec for _, spec in inside), *specs])
        self._offsets, self._packed = [offset for offset, _ in inside], packed
        # Inductor's way round the dispatcher. A training step has hundreds of results.
        self._empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")
        self._layouts: tuple[Sequence[lg.Spec], list[tuple[Any, ...]], list[int]] = (), [], []

    def __call__(self, addresses: list[int], stream: int | None) -> list[Tensor]:
        results: list[Tensor] = []

        def allocate(specs: Sequence[lg.Spec]) -> list[int]:
            known, layouts, offsets = self._layouts
            if known is not specs:
                *offsets, nbytes = packed_offsets(map(_nbytes, specs[: self._packed]))
                own = [lg.Spec([nbytes], lg.uint8)] * bool(offsets) + [*specs[self._packed :]]
                layouts = list(map(_dense_layout, own))
                self._layouts = specs, layouts, offsets
            results.extend(itertools.starmap(self._empty, layouts))
            return _spread(list(map(Tensor.data_ptr, results)), offsets)

        self._call(_spread(addresses, self._offsets), allocate, stream=stream)
        return results


def _spread(addresses: list[int], offsets: Sequence[int]) -> list[int]:
    """With any `offsets`, the first address stands for those."""
    return [addresses[0] + offset for offset in offsets] + addresses[1:] if offsets else addresses


def _nbytes(spec: lg.Spec) -> int:
    return math.prod(map(int, spec.shape)) * spec.dtype.itemsize


def _dense_layout(spec: lg.Spec) -> tuple[Any, ...]:
    strides, stride = [], 1
    for size in map(int, reversed(spec.shape)):
        strides.append(stride)
        stride *= max(size, 1)
    return spec.shape, tuple(reversed(strides)), TORCH_DTYPES[spec.dtype]


def _dense_copy(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(
        tensor.detach()
    )
