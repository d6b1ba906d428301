"""A traced function, compiled for one device or one GPU model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.nvrtc import Nvrtc, all_sources
from legato.compiler.cache import compile_all
from legato.compiler.costs import typical_sizes
from legato.compiler.device import Device
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import Plan
from legato.compiler.segments import split_into_segments
from legato.ir import dtypes
from legato.ir.builder import current_builder
from legato.ir.dtypes import HostArray
from legato.ir.errors import ArgumentError, DTypeError, TraceError
from legato.ir.graph import Graph, TensorType
from legato.ir.printer import format_graph
from legato.ops import precision, trees
from legato.ops.arguments import as_int
from legato.ops.array import Array
from legato.ops.conversion import to_host
from legato.runtime.devices import default_device_key, get_device
from legato.runtime.lru import Lru
from legato.runtime.profile import Profile
from legato.runtime.profiler import profile
from legato.runtime.report import Report, explain
from legato.runtime.runner import Binding, common_device, solve_sizes
from legato.runtime.segments import Relay, Segments
from legato.runtime.signature import Arguments, Signature, concrete_type

_SHORTCUTS_KEPT = 256


@dataclass(frozen=True)
class Traced:
    """A function's graph, with how its arguments and results are nested."""

    graph: Graph
    signature: Signature
    structures: tuple[tuple[str, trees.Structure], ...]
    #: The parameter that each input belongs to.
    owners: Sequence[str]
    donated: frozenset[int]
    results: trees.Structure


@dataclass(frozen=True)
class Call:
    """All that is left to do once the types of the arguments are known."""

    binding: Binding | Relay
    donated: frozenset[int]
    results: trees.Structure
    device: Device
    #: The type of each input.
    types: Sequence[TensorType]

    def run(self, arrays: Sequence[Array]) -> Any:
        return self.results.unflatten(self.binding.run(arrays, self.donated))

    def upload(self, arguments: Arguments) -> list[Array]:
        """The arguments as arrays. A Python number takes the dtype of its input."""
        return [
            x
            if isinstance(x, Array)
            else Array(wanted, self.device.upload(_as_wanted(x, wanted) if number else x))
            for x, wanted, number in zip(
                arguments.leaves, self.types, arguments.numbers, strict=True
            )
        ]


class Shortcuts(Lru[Call]):
    """The calls made lately, by what their arguments were like, so that they are checked once."""

    def __init__(self) -> None:
        super().__init__(_SHORTCUTS_KEPT)

    @staticmethod
    def key(args: Sequence[Any]) -> Hashable:
        """A key that needs no binding of names, if all `args` are arrays and nothing is traced."""
        try:
            key = tuple([(x._type, x._storage.device_name) for x in args])
        except AttributeError:
            return None
        return (key, precision.current.get()) if key and current_builder.get() is None else None

    def run(self, quick: Hashable, arguments: Arguments, prepare: Callable[[], Call]) -> Any:
        key = quick or (
            arguments.key(),
            arguments.kinds(),
            precision.current.get(),
            default_device_key(),
        )
        call = self.find(key)
        if call is None:
            prepared = prepare()
            call = self.get(key, lambda: prepared)
        return call.run(call.upload(arguments))


class Program:
    """A compiled function. Get one from `lg.jit(...).compile`.

    Call it as the function, but without the static arguments, which are part of the program.
    """

    def __init__(self, traced: Traced, device: str, arch: int | None = None) -> None:
        self._traced = traced
        self._device = device
        self._shortcuts = Shortcuts()
        self._target: CudaBackend | None = None
        self._segments = split_into_segments(traced.graph, traced.donated)
        self._target_plans: list[Plan] = []
        if arch is not None:
            self._target = CudaBackend(arch)
            self._target_plans = [
                build_plan(s.graph, self._target, s.donated) for s in self._segments
            ]
            compile_all(Nvrtc(arch), (s for plan in self._target_plans for s in all_sources(plan)))

    @functools.cached_property
    def _loaded(self) -> Segments:
        return Segments(self._segments, get_device(self._device))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = None if kwargs else Shortcuts.key(args)
        call = self._shortcuts.find(key)
        if call:
            return call.run(args)
        arguments = self._flatten(args, kwargs)
        return self._shortcuts.run(key, arguments, lambda: self._prepare(arguments))

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if current_builder.get() is not None:
            raise TraceError("a Program cannot be called while tracing; call the jit function")
        arguments = self._traced.signature.flatten(args, kwargs)
        if arguments.structures != self._traced.structures:
            wanted, given = (
                ", ".join(f"{name}={trees.describe(nest)}" for name, nest in structures)
                for structures in (self._traced.structures, arguments.structures)
            )
            raise DTypeError(f"the program takes the arguments ({wanted}), not ({given})")
        return arguments

    def _prepare(self, arguments: Arguments) -> Call:
        """Check the arguments, and bind their sizes."""
        traced, loaded = self._traced, self._loaded
        wanted = [value.type for value in traced.graph.inputs]
        leaves = [
            _as_wanted(leaf, type) if number else leaf
            for leaf, type, number in zip(arguments.leaves, wanted, arguments.numbers, strict=True)
        ]
        types = [concrete_type(leaf) for leaf in leaves]
        common_device([leaf for leaf in leaves if isinstance(leaf, Array)], loaded.device.name)
        binding = loaded.bind(solve_sizes(traced.owners, wanted, types))
        return Call(binding, traced.donated, traced.results, loaded.device, types)

    def warmup(self) -> None:
        """Compile every variant of every kernel now, so that no later call compiles anything."""
        for runner in () if self._target else self._loaded.runners:
            runner.executable.warmup()

    def explain(self, **sizes: int) -> Report:
        """The program's launches and memory. It prints as a table.

        A dynamic size that is not given, as in `explain(batch=8)`, is 1024 or its nearest bound.
        """
        given = (size for x in self._traced.graph.inputs for size in x.type.shape)
        measured = (s.measures for s in self._segments if s.measures is not None)
        typical = typical_sizes([*given, *measured])
        for name in sizes.keys() - typical.keys():
            raise ArgumentError(f"explain: the program has no dynamic size {name!r}")
        sizes = typical | {name: as_int("explain", name, size, 0) for name, size in sizes.items()}
        if self._target:
            return explain(self._target_plans, self._target.name, sizes)
        plans = [runner.executable.plan for runner in self._loaded.runners]
        return explain(plans, self._loaded.device.name, sizes)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Where the time of a call with these arguments goes. It prints as a table.

        The program runs once to warm up, and each time is the median of five more runs. Nothing is
        donated. Kernels are timed apart, without the overlap that they have in a real call, and
        the host decides loops and branches, so the times need not add up to a call's. Each launch
        is inside an NVTX range named for its kernel and source line.
        """
        if self._target:
            raise ArgumentError(
                f"a program compiled for {self._target.name} cannot be profiled; "
                "compile it without target= on the device that is to run it"
            )
        arguments = self._flatten(args, kwargs)
        call = self._prepare(arguments)
        wanted = [value.type for value in self._traced.graph.inputs]
        sizes = solve_sizes(self._traced.owners, wanted, call.types)
        return profile(self._loaded, call.upload(arguments), sizes)

    def __str__(self) -> str:
        return format_graph(self._traced.graph)


def _as_wanted(number: HostArray, type: TensorType) -> HostArray:
    """A Python number in the dtype of the input that it is given for, if that is of its kind."""
    fits = dtypes.promote_scalar(type.dtype, dtypes.kind(number.dtype)) == type.dtype
    return to_host(number.item(), type.dtype) if fits else number
