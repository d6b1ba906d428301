"""Launches with every size resolved. Only the addresses of a call's own arrays are left open."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from legato._util.errors import CompileError
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.launch.tensor_maps import EncodedTensorMap
from legato.backends.cuda.target import MAX_THREADS, PORTABLE_CLUSTER
from legato.compiler.schedule.dependencies import Footprint

_MAX_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


@dataclass(frozen=True)
class RuntimeArgument:
    """An address that each call supplies: entry `number` of its list."""

    number: int


Argument: TypeAlias = int | RuntimeArgument


def resolve(argument: Argument, addresses: Sequence[int]) -> int:
    return addresses[argument.number] if isinstance(argument, RuntimeArgument) else argument


class KernelLaunch:
    def __init__(
        self,
        function: Any,
        blocks: int,
        threads: int,
        arguments: Sequence[Argument],
        footprint: Footprint,
        waits: bool = True,
        shared_bytes: int = 0,
        tensor_maps: Sequence[tuple[EncodedTensorMap, Argument]] = (),
    ) -> None:
        """`tensor_maps` are the last arguments, each with that one which is its buffer."""
        self._tensor_maps = tensor_maps
        self._shared_bytes = shared_bytes
        if shared_bytes:
            ok(cu.cuFuncSetAttribute(function, _MAX_SHARED, shared_bytes))
        self.footprint = footprint
        #: Whether it waits for the kernel before it, and so may have PDL.
        self.waits = waits
        self._function, self._blocks, self._threads = function, blocks, threads
        #: (argument position, address number)
        self.runtime_arguments = [
            (n, x.number) for n, x in enumerate(arguments) if isinstance(x, RuntimeArgument)
        ]
        # Each argument has 8 bytes. A narrower one is the low end of them.
        fixed = [0 if isinstance(x, RuntimeArgument) else x for x in arguments]
        self._values = (ctypes.c_int64 * len(fixed))(*fixed)
        first = ctypes.addressof(self._values)
        pointers = [*range(first, first + 8 * len(fixed), 8), *(x.pointer for x, _ in tensor_maps)]
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self._table = ctypes.addressof(self._pointers)
        self._node_params: Any = None

    def _fill(self, addresses: Sequence[int]) -> None:
        for position, number in self.runtime_arguments:
            self._values[position] = addresses[number]
        for tensor_map, buffer in self._tensor_maps:
            tensor_map.place(resolve(buffer, addresses))

    def issue(self, stream: Any, addresses: Sequence[int]) -> None:
        self._fill(addresses)
        blocks, threads = self._blocks, self._threads
        ok(
            cu.cuLaunchKernel(
                self._function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                self._shared_bytes,
                stream,
                self._table,
                0,
            )
        )

    def issue_with_pdl(self, stream: Any, addresses: Sequence[int]) -> None:
        """Programmatic dependent launch: it may start before the kernel before it has finished."""
        self._fill(addresses)
        overlap = cu.CUlaunchAttribute()
        overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = self._with_dimensions(cu.CUlaunchConfig())
        config.hStream, config.attrs, config.numAttrs = stream, [overlap], 1
        ok(cu.cuLaunchKernelEx(config, self._function, self._table, 0))

    def patch(self, graph: Any, node: Any, addresses: Sequence[int]) -> None:
        """Give the node that this launch became in an instantiated graph new addresses."""
        self._fill(addresses)
        if self._node_params is None:
            self._node_params = self._with_dimensions(cu.CUDA_KERNEL_NODE_PARAMS())
            self._node_params.func, self._node_params.kernelParams = self._function, self._table
        ok(cu.cuGraphExecKernelNodeSetParams(graph, node, self._node_params))

    def _with_dimensions(self, struct: Any) -> Any:
        struct.gridDimX, struct.gridDimY, struct.gridDimZ = self._blocks, 1, 1
        struct.blockDimX, struct.blockDimY, struct.blockDimZ = self._threads, 1, 1
        struct.sharedMemBytes = self._shared_bytes
        return struct


def max_cluster_size(function: Any, shared_bytes: int) -> int:
    """The largest cluster, a power of two, that can run if each block takes a whole SM.

    `function` is any kernel with no shared memory or cluster size of its own.
    """
    ok(cu.cuFuncSetAttribute(function, _MAX_SHARED, shared_bytes))
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = PORTABLE_CLUSTER, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = MAX_THREADS, 1, 1
    config.sharedMemBytes = shared_bytes
    size = int(ok(cu.cuOccupancyMaxPotentialClusterSize(function, config)))
    ok(cu.cuFuncSetAttribute(function, _MAX_SHARED, 0))
    return min(1 << max(size.bit_length() - 1, 0), PORTABLE_CLUSTER)


def check_parameters(function: Any, name: str, wanted: int) -> None:
    """Refuse a user's kernel that would read other arguments than it is given."""
    count = next(n for n in itertools.count() if cu.cuFuncGetParamInfo(function, n)[0])
    if count != wanted:
        raise CompileError(
            f"the kernel {name} has {count} parameters, but is given {wanted}: "
            "a pointer for each operand and each result, and then its sizes"
        )


@dataclass(frozen=True, eq=False)
class LibraryLaunch:
    """A call whose graph nodes are not ours, and so cannot be given new addresses."""

    #: Takes the stream, then the address of each of `arguments`.
    function: Callable[..., None]
    arguments: tuple[Argument, ...]
    footprint: Footprint

    def issue(self, stream: Any, addresses: Sequence[int]) -> None:
        self.function(stream, *(resolve(argument, addresses) for argument in self.arguments))


@dataclass(frozen=True)
class Conditional:
    """A loop, which has one body, or a branch, which has two."""

    predicate: Argument
    bodies: tuple[tuple[Launch, ...], ...]
    #: An error flag that ends the loop, or 0.
    error_flag: Argument
    #: The kernel of `set_condition.cuh`.
    decider: Any


PlainLaunch: TypeAlias = KernelLaunch | LibraryLaunch
Launch: TypeAlias = PlainLaunch | Conditional
