"""Launches with every size resolved. Only the addresses of a call's own arrays are left open."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from legato._util.errors import CompileError
from legato.backends.cuda.codegen.kernel import floor_power_of_two
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.launch.tensor_maps import Geometry, descriptor
from legato.backends.cuda.target import LARGE_CLUSTER, MAX_THREADS
from legato.compiler.schedule.dependencies import Footprint

_MAX_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_LARGE_CLUSTERS = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
_PDL = cu.CUlaunchAttribute()
_PDL.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_PDL.value.programmaticStreamSerializationAllowed = 1
_COOPERATIVE = cu.CUlaunchAttribute()
_COOPERATIVE.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
_COOPERATIVE.value.cooperative = 1


@dataclass(frozen=True)
class RuntimeArgument:
    """An address that each call supplies: entry `number` of its list."""

    number: int


Argument: TypeAlias = int | RuntimeArgument


def resolve(argument: Argument, addresses: Sequence[int]) -> int:
    return addresses[argument.number] if isinstance(argument, RuntimeArgument) else argument


def no_footprint() -> Footprint:
    return Footprint((), ())


class KernelConfig:
    """A kernel with its grid, which identical layers share. Use it under the device's lock."""

    __slots__ = (
        *("_configs", "_stream", "blocks", "cooperative", "function", "has_pdl", "shared_bytes"),
        *("cluster", "threads"),
    )

    def __init__(
        self,
        function: Any,
        blocks: int,
        threads: int,
        shared_bytes: int,
        has_pdl: bool,
        cooperative: bool = False,
        cluster: int = 1,
    ) -> None:
        self.function, self.blocks, self.threads = function, blocks, threads
        self.shared_bytes, self.cooperative, self.cluster = shared_bytes, cooperative, cluster
        #: Whether it waits for the kernel before it, on a GPU where it can start before that ends.
        self.has_pdl = has_pdl
        self._configs: dict[bool, Any] = {}
        self._stream: Any = None

    def on(self, stream: Any, pdl: bool) -> Any:
        """The driver's description of a launch."""
        if stream is not self._stream:
            self._configs, self._stream = {}, stream
        config = self._configs.get(pdl)
        if config is None:
            config = self.with_dimensions(cu.CUlaunchConfig())
            config.hStream = stream
            if self.cooperative:
                config.attrs, config.numAttrs = [_COOPERATIVE], 1
            elif pdl and self.has_pdl:
                config.attrs, config.numAttrs = [_PDL], 1
            self._configs[pdl] = config
        return config

    def with_dimensions(self, struct: Any) -> Any:
        struct.gridDimX, struct.gridDimY, struct.gridDimZ = self.blocks, 1, 1
        struct.blockDimX, struct.blockDimY, struct.blockDimZ = self.threads, 1, 1
        struct.sharedMemBytes = self.shared_bytes
        return struct


class KernelLaunch:
    """`tensor_maps` are the last arguments, each with that one which is its buffer."""

    __slots__ = (
        *("_config", "_descriptors", "_moving_maps", "_node_params", "_pointers", "_table"),
        *("_values", "footprint", "runtime_arguments"),
    )

    def __init__(
        self,
        config: KernelConfig,
        arguments: Sequence[Argument],
        footprint: Callable[[], Footprint] = no_footprint,
        tensor_maps: Sequence[tuple[Geometry, Argument]] = (),
    ) -> None:
        self._config, self.footprint = config, footprint
        #: (argument position, address number)
        self.runtime_arguments: tuple[tuple[int, int], ...] = ()
        # Each argument has 8 bytes. A narrower one is the low end of them.
        self._values = array("q")
        for position, x in enumerate(arguments):
            if isinstance(x, RuntimeArgument):
                self.runtime_arguments += ((position, x.number),)
                x = 0
            self._values.append(x)
        first = self._values.buffer_info()[0]
        self._pointers = array(
            "Q", range(first, first + 8 * (len(arguments) + len(tensor_maps)), 8)
        )
        self._table = self._pointers.buffer_info()[0]
        self._node_params: Any = None
        self._descriptors: dict[int, object] = {}
        self._moving_maps: tuple[tuple[int, Geometry, int], ...] = ()
        for position, (geometry, buffer) in enumerate(tensor_maps, len(arguments)):
            if isinstance(buffer, RuntimeArgument):
                self._moving_maps += ((position, geometry, buffer.number),)
            else:
                self._describe(position, geometry, buffer)

    @property
    def attributes(self) -> tuple[int, bool, bool]:
        config = self._config
        return config.cluster, config.cooperative, config.has_pdl

    def _describe(self, position: int, geometry: Geometry, address: int) -> None:
        self._descriptors[position] = encoded = descriptor(geometry, address)
        self._pointers[position] = encoded.pointer

    def _fill(self, addresses: Sequence[int]) -> None:
        for position, number in self.runtime_arguments:
            self._values[position] = addresses[number]
        for position, geometry, number in self._moving_maps:
            self._describe(position, geometry, addresses[number])

    def issue(self, stream: Any, addresses: Sequence[int], pdl: bool = False) -> None:
        """With `pdl`, programmatic dependent launch, it may start before the last kernel ends."""
        self._fill(addresses)
        config = self._config
        result = cu.cuLaunchKernelEx(config.on(stream, pdl), config.function, self._table, 0)
        if result[0]:
            ok(result)

    def patch(self, graph: Any, node: Any, addresses: Sequence[int]) -> None:
        """Give the node that this launch became in an instantiated graph new addresses."""
        self._fill(addresses)
        if self._node_params is None:
            params = self._config.with_dimensions(cu.CUDA_KERNEL_NODE_PARAMS())
            params.func, params.kernelParams = self._config.function, self._table
            self._node_params = params
        ok(cu.cuGraphExecKernelNodeSetParams(graph, node, self._node_params))


def allow_shared_memory(function: Any, nbytes: int) -> None:
    ok(cu.cuFuncSetAttribute(function, _MAX_SHARED, nbytes))


def allow_large_clusters(function: Any) -> None:
    ok(cu.cuFuncSetAttribute(function, _LARGE_CLUSTERS, 1))


def max_cluster_size(function: Any, shared_bytes: int) -> int:
    """The largest cluster, a power of two, that can run if each block takes a whole SM.

    `function` is any kernel with no shared memory or cluster size of its own.
    """
    allow_shared_memory(function, shared_bytes)
    allow_large_clusters(function)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = LARGE_CLUSTER, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = MAX_THREADS, 1, 1
    config.sharedMemBytes = shared_bytes
    size = int(ok(cu.cuOccupancyMaxPotentialClusterSize(function, config)))
    allow_shared_memory(function, 0)
    return min(floor_power_of_two(size), LARGE_CLUSTER)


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
    arguments: tuple[Argument, ...] = ()
    footprint: Callable[[], Footprint] = no_footprint

    def issue(self, stream: Any, addresses: Sequence[int], pdl: bool = False) -> None:
        """Whether its kernels have PDL is up to the library."""
        self.function(stream, *[resolve(argument, addresses) for argument in self.arguments])


@dataclass(frozen=True)
class Conditional:
    """A loop, which has one body, or a branch, which has two."""

    predicate: Argument
    bodies: tuple[tuple[Launch, ...], ...]
    #: An error flag that ends the loop, or 0.
    error_flag: Argument
    #: The kernel of `set_condition.cuh`.
    decider: KernelConfig


PlainLaunch: TypeAlias = KernelLaunch | LibraryLaunch
Launch: TypeAlias = PlainLaunch | Conditional
