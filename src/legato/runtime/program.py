"""A traced function, compiled for one device or one GPU model."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.nvrtc import Nvrtc, all_sources
from legato.compiler.cache import compile_all
from legato.compiler.costs import typical_sizes
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import Plan
from legato.ir import dtypes
from legato.ir.builder import current_builder
from legato.ir.dtypes import HostArray
from legato.ir.errors import ArgumentError, DTypeError, TraceError
from legato.ir.graph import Graph, TensorType
from legato.ir.printer import format_graph
from legato.ops import trees
from legato.ops.arguments import as_int
from legato.ops.array import Array
from legato.ops.conversion import to_host
from legato.runtime.devices import get_device
from legato.runtime.lru import Lru
from legato.runtime.report import Report, explain
from legato.runtime.runner import Binding, Runner, common_device, solve_sizes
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

    binding: Binding
    donated: frozenset[int]
    results: trees.Structure

    def run(self, arrays: Sequence[Array]) -> Any:
        return self.results.unflatten(self.binding.run(arrays, self.donated))


class Shortcuts(Lru[Call]):
    """Calls whose arguments were all arrays, by position: they need no binding of names."""

    def __init__(self) -> None:
        super().__init__(_SHORTCUTS_KEPT)

    @staticmethod
    def key(args: Sequence[Any]) -> Hashable:
        """None unless `args` are arrays that hold storage, and nothing is being traced."""
        try:
            key = tuple([(x._type, x._storage.device_name) for x in args])
        except AttributeError:
            return None
        return key if key and current_builder.get() is None else None


class Program:
    """A compiled function. Get one from `lg.jit(...).compile`.

    Call it as the function, but without the static arguments, which are part of the program.
    """

    def __init__(self, traced: Traced, device: str, arch: int | None = None) -> None:
        self._traced = traced
        self._device = device
        self._shortcuts = Shortcuts()
        self._target: CudaBackend | None = None
        self._target_plan: Plan | None = None
        if arch is not None:
            self._target = CudaBackend(arch)
            self._target_plan = build_plan(traced.graph, self._target, traced.donated)
            compile_all(Nvrtc(arch), all_sources(self._target_plan))

    @functools.cached_property
    def _runner(self) -> Runner:
        return Runner(self._traced.graph, get_device(self._device), self._traced.donated)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key = None if kwargs else Shortcuts.key(args)
        call = self._shortcuts.find(key)
        if call:
            return call.run(args)
        if current_builder.get() is not None:
            raise TraceError("a Program cannot be called while tracing; call the jit function")
        arguments = self._traced.signature.flatten(args, kwargs)
        if arguments.structures != self._traced.structures:
            wanted, given = (
                ", ".join(f"{name}={trees.describe(nest)}" for name, nest in structures)
                for structures in (self._traced.structures, arguments.structures)
            )
            raise DTypeError(f"the program takes the arguments ({wanted}), not ({given})")
        call, arrays = self._prepare(arguments)
        if key is not None:
            self._shortcuts.get(key, lambda: call)
        return call.run(arrays)

    def _prepare(self, arguments: Arguments) -> tuple[Call, list[Array]]:
        """Check the arguments, bind their sizes, and upload those that are on the host."""
        traced, runner = self._traced, self._runner
        wanted = [value.type for value in traced.graph.inputs]
        leaves = [
            _as_wanted(leaf, type) if number else leaf
            for leaf, type, number in zip(arguments.leaves, wanted, arguments.numbers, strict=True)
        ]
        types = [concrete_type(leaf) for leaf in leaves]
        common_device([leaf for leaf in leaves if isinstance(leaf, Array)], runner.device.name)
        binding = runner.bind(solve_sizes(traced.owners, wanted, types))
        arrays = [
            leaf if isinstance(leaf, Array) else Array(type, runner.device.upload(leaf))
            for leaf, type in zip(leaves, types, strict=True)
        ]
        return Call(binding, traced.donated, traced.results), arrays

    def warmup(self) -> None:
        """Compile every variant of every kernel now, so that no later call compiles anything."""
        if self._target is None:
            self._runner.executable.warmup()

    def explain(self, **sizes: int) -> Report:
        """The program's launches and memory. It prints as a table.

        A dynamic size that is not given, as in `explain(batch=8)`, is 1024 or its nearest bound.
        """
        typical = typical_sizes(size for x in self._traced.graph.inputs for size in x.type.shape)
        for name in sizes.keys() - typical.keys():
            raise ArgumentError(f"explain: the program has no dynamic size {name!r}")
        sizes = typical | {name: as_int("explain", name, size, 0) for name, size in sizes.items()}
        if self._target:
            return explain(self._target_plan, self._target.name, sizes)
        return explain(self._runner.executable.plan, self._runner.device.name, sizes)

    def __str__(self) -> str:
        return format_graph(self._traced.graph)


def _as_wanted(number: HostArray, type: TensorType) -> HostArray:
    """A Python number in the dtype of the input that it is given for, if that is of its kind."""
    fits = dtypes.promote_scalar(type.dtype, dtypes.kind(number.dtype)) == type.dtype
    return to_host(number.item(), type.dtype) if fits else number
