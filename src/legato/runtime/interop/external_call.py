"""Running a program on another library's memory, as one of that library's own kernels would.

Nothing changes hands, so an array costs a few microseconds where `from_dlpack` costs tens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from legato._util.errors import ArgumentError, DTypeError, SharingError
from legato._util.lru import Lru
from legato.backends.common.device import Device
from legato.ir.graph import TensorType
from legato.ops.core import dlpack
from legato.ops.core.array import Array
from legato.runtime.devices import get_device
from legato.runtime.program import Program
from legato.runtime.runner import Binding, solve_sizes
from legato.runtime.segments import DeferredBinding
from legato.runtime.signature import Spec

_CALLS_KEPT = 256


def borrow(capsule: Any, /, *, device: str | None = None) -> Array:
    """An array over the memory of a DLPack capsule, which it neither keeps alive nor waits for.

    It is for the weights that a `Foreign` program closes over. They must be row-major, aligned and
    still there at each call. `device` may be "reference" for memory of the CPU.
    """
    address, outline = dlpack.peek(capsule)
    target = get_device(device or dlpack.dense_type(outline)[0])
    type = _type_on(target, outline)
    _require_aligned(target, [address], [type])
    return Array(type, target.adopt(address, int(type.nbytes), None))


@dataclass(frozen=True)
class _Call:
    binding: Binding | DeferredBinding
    types: Sequence[TensorType]


class _Results:
    def __init__(self, types: Sequence[TensorType]) -> None:
        self.specs = tuple(Spec(type.shape, type.dtype) for type in types)
        #: Those of the last memory that was found to suit them.
        self.outlines: tuple[dlpack.Outline, ...] | None = None


class Foreign:
    """`program`, for calls whose arguments and results all lie in another library's memory."""

    def __init__(self, program: Program) -> None:
        if not isinstance(program, Program):
            raise DTypeError(f"Foreign takes an lg.Program, not {type(program).__name__}")
        if program._traced.donated:
            raise ArgumentError("Foreign: the program must not take donated arguments")
        self._traced, self._loaded = program._traced, program._loaded
        self._calls: Lru[_Call] = Lru(_CALLS_KEPT)
        self._results: Lru[_Results] = Lru(_CALLS_KEPT)

    def __call__(
        self,
        capsules: Sequence[Any],
        allocate: Callable[[Sequence[Spec]], Sequence[Any]],
        *,
        stream: int | None = None,
    ) -> None:
        """Run on a DLPack capsule for each array of the arguments. Capsules are left unused.

        `allocate` is given a `Spec` for each array of the results, and gives capsules of new memory
        for them. All must be row-major, and on a GPU aligned to 256 bytes. The call follows the
        work on `stream`, and later work there follows it, so memory may be freed in that stream's
        order. A bad index raises here: the host waits until the last index has been checked.
        """
        device = self._loaded.device
        addresses, outlines = _peek_all(capsules)
        call = self._calls.find(outlines) or self._calls.keep(outlines, self._prepare(outlines))
        _require_aligned(device, addresses, call.types)
        binding = call.binding
        if isinstance(binding, DeferredBinding):
            device.follow(stream)
            pairs = zip(addresses, call.types, strict=True)
            arrays = [Array(t, device.adopt(at, int(t.nbytes), None)) for at, t in pairs]
            binding, operands = binding.run_up_to_last(arrays)
            addresses = [operand._held().address for operand in operands]

        types = binding.output_types
        results = self._results.find(types) or self._results.keep(types, _Results(types))
        allocated = allocate(results.specs)
        targets, outlines = _peek_all(allocated)
        if outlines != results.outlines:
            if (given := tuple(_type_on(device, x) for x in outlines)) != types:
                raise ArgumentError(f"Foreign: the results are {types}, but allocate gave {given}")
            results.outlines = outlines
        _require_aligned(device, targets, types)
        binding.launcher.call_at(addresses + targets, stream)

    def _prepare(self, outlines: Sequence[dlpack.Outline]) -> _Call:
        wanted = [value.type for value in self._traced.graph.inputs]
        if len(outlines) != len(wanted):
            raise ArgumentError(f"the program takes {len(wanted)} arrays, not {len(outlines)}")
        types = [_type_on(self._loaded.device, outline) for outline in outlines]
        return _Call(self._loaded.bind(solve_sizes(self._traced.owners, wanted, types)), types)


def _peek_all(capsules: Sequence[Any]) -> tuple[list[int], tuple[dlpack.Outline, ...]]:
    addresses, outlines = [], []
    for address, outline in map(dlpack.peek, capsules):
        addresses.append(address)
        outlines.append(outline)
    return addresses, tuple(outlines)


def _type_on(device: Device, outline: dlpack.Outline) -> TensorType:
    place, type = dlpack.dense_type(outline)
    if dlpack.device_code(place) != dlpack.device_code(device.name):
        raise ArgumentError(f"an array on {place} was used with {device.name}")
    return type


def _require_aligned(device: Device, addresses: list[int], types: Sequence[TensorType]) -> None:
    for address, type in zip(addresses, types, strict=True):
        if not device.can_compute_at(address, type.dtype) and type.size:
            raise SharingError(f"the array {type} is not aligned, so it needs a copy")
