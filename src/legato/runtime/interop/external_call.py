"""Running a program on another library's memory, as one of that library's own kernels would.

Nothing changes hands, so an array costs a few microseconds where `from_dlpack` costs tens.
"""

import math
from collections.abc import Callable, Container, Sequence
from typing import Any

from legato._util.errors import ArgumentError, DTypeError, SharingError
from legato._util.lru import Lru
from legato.backends.common.device import Device
from legato.ir.dtypes import complex128
from legato.ir.graph import TensorType
from legato.ops.core import dlpack
from legato.ops.core.arguments import as_int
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


class _Call:
    """A program for arguments of known types."""

    def __init__(
        self,
        device: Device,
        binding: Binding | DeferredBinding,
        types: Sequence[TensorType],
        in_place: Container[int],
    ) -> None:
        self._in_place = in_place
        self._device, self._binding, self._types = device, binding, types
        #: The types of all the results that it last had, and the types and specs of the new ones.
        self._results: tuple[Any, Sequence[TensorType], Sequence[Spec]] = None, (), ()

    def __call__(
        self,
        addresses: list[int],
        allocate: Callable[[Sequence[Spec]], list[int]],
        *,
        stream: int | None = None,
    ) -> None:
        device, binding = self._device, self._binding
        _require_aligned(device, addresses, self._types)
        if isinstance(binding, DeferredBinding):
            device.follow(stream)
            pairs = zip(addresses, self._types, strict=True)
            arrays = [Array(t, device.adopt(at, int(t.nbytes), None)) for at, t in pairs]
            binding, operands = binding.run_up_to_last(arrays)
            addresses = [operand._held().address for operand in operands]
        types, results = binding.output_types, self._results
        if results[0] is not types:
            new = [x for n, x in enumerate(types) if n not in self._in_place]
            self._results = results = types, new, tuple(Spec(x.shape, x.dtype) for x in new)
        targets = allocate(results[2])
        _require_aligned(device, targets, results[1])
        binding.launcher.call_at(addresses + targets, stream)


class Foreign:
    """`program`, for calls whose arguments and results all lie in another library's memory.

    A donated argument may be overwritten, and must share no memory with another.
    """

    def __init__(self, program: Program) -> None:
        if not isinstance(program, Program):
            raise DTypeError(f"Foreign takes an lg.Program, not {type(program).__name__}")
        self._traced, self._loaded = program._traced, program._loaded
        plan = self._loaded.runners[-1].executable.plan
        #: For each result that is left in the memory of a donated argument, the latter's number.
        self.in_place = {
            n: plan.inputs.index(x)
            for n, x in enumerate(plan.outputs if plan else ())
            if plan and x.home == "input"
        }
        #: Whether a call can raise at a bad index after it has begun to overwrite those.
        self.checks = bool(plan and plan.checks)
        self._calls: Lru[_Call] = Lru(_CALLS_KEPT)
        self._types: Lru[tuple[TensorType, ...]] = Lru(_CALLS_KEPT)

    def __call__(
        self,
        capsules: Sequence[Any],
        allocate: Callable[[Sequence[Spec]], Sequence[Any]],
        *,
        stream: int | None = None,
    ) -> None:
        """Run on a DLPack capsule for each array of the arguments. Capsules are left unused.

        `allocate` is given a `Spec` for each array of the results that is not `in_place`, and gives
        capsules of new memory for them.

        All must be row-major, and on a GPU aligned to 256 bytes. The call follows the
        work on `stream`, and later work there follows it, so memory may be freed in that stream's
        order. A bad index raises here: the host waits until the last index has been checked.
        """
        allocated: list[Any] = []  # A capsule may be all that keeps its memory alive.

        def addresses_for(specs: Sequence[Spec]) -> list[int]:
            allocated.extend(allocate(specs))
            addresses, given = self._peek(allocated)
            if [(x.shape, x.dtype) for x in given] != [(x.shape, x.dtype) for x in specs]:
                types = tuple(map(_type_of, specs))
                raise ArgumentError(f"Foreign: the results are {types}, but allocate gave {given}")
            return addresses

        addresses, types = self._peek(capsules)
        self._call_for(types)(addresses, addresses_for, stream=stream)

    def bind(self, specs: Sequence[Spec]) -> Callable[..., None]:
        """The call for arguments like `specs`, with an address in place of each capsule.

        It is quicker, as it takes on trust that the memory is on the device and of those shapes.
        """
        return self._call_for(tuple(map(_type_of, specs)))

    def _call_for(self, types: tuple[TensorType, ...]) -> _Call:
        return self._calls.find(types) or self._calls.keep(types, self._prepare(types))

    def _prepare(self, types: Sequence[TensorType]) -> _Call:
        wanted = [value.type for value in self._traced.graph.inputs]
        if len(types) != len(wanted):
            raise ArgumentError(f"the program takes {len(wanted)} arrays, not {len(types)}")
        binding = self._loaded.bind(solve_sizes(self._traced.owners, wanted, types))
        return _Call(self._loaded.device, binding, types, self.in_place)

    def _peek(self, capsules: Sequence[Any]) -> tuple[list[int], tuple[TensorType, ...]]:
        seen, device = list(map(dlpack.peek, capsules)), self._loaded.device
        outlines = tuple([outline for _, outline in seen])
        types = self._types.get(outlines, lambda: tuple(_type_on(device, x) for x in outlines))
        return [address for address, _ in seen], types


def _type_of(spec: Spec) -> TensorType:
    return TensorType((as_int("Foreign", "a size", n) for n in spec.shape), spec.dtype)


def _type_on(device: Device, outline: dlpack.Outline) -> TensorType:
    place, type = dlpack.dense_type(outline)
    if dlpack.device_code(place) != dlpack.device_code(device.name):
        raise ArgumentError(f"an array on {place} was used with {device.name}")
    return type


def _require_aligned(device: Device, addresses: list[int], types: Sequence[TensorType]) -> None:
    if len(addresses) == len(types) and device.can_compute_at(math.gcd(*addresses), complex128):
        return
    for address, type in zip(addresses, types, strict=True):
        if not device.can_compute_at(address, type.dtype) and type.size:
            raise SharingError(f"the array {type} is not aligned, so it needs a copy")
