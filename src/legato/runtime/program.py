"""A traced function, compiled for one device or one GPU model."""

from __future__ import annotations

import copy
import inspect
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from legato._util.errors import ArgumentError, DTypeError, Error, TraceError
from legato._util.files import as_path
from legato._util.locks import cached_property
from legato._util.lru import Lru
from legato.backends.common.device import NO_KERNELS
from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.nvrtc import Nvrtc, all_sources
from legato.backends.cuda.target import Target
from legato.compiler.fusion.cost_model import typical_sizes
from legato.compiler.passes.split_at_host_sync import Segment, split_into_segments
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import Plan
from legato.ir.builder import current_builder
from legato.ir.dim import Dim
from legato.ir.printer import format_graph
from legato.ops.core import pytrees
from legato.ops.core.arguments import as_int
from legato.ops.core.array import Array
from legato.runtime.calls import Call, Shortcuts, as_wanted
from legato.runtime.devices import get_device
from legato.runtime.pipelined_map import overlapped
from legato.runtime.profiling.explain import Report, explain
from legato.runtime.profiling.profile import Profile
from legato.runtime.profiling.profiler import profile
from legato.runtime.random_state import Stochastic
from legato.runtime.runner import common_device, require_allowed, solve_sizes, symbol_of
from legato.runtime.saved import programs, pytree_json
from legato.runtime.segments import Segments
from legato.runtime.signature import Arguments, Spec, Structures, concrete_type
from legato.runtime.specialization import specialized
from legato.runtime.traced import Traced

_STRUCTURES_KEPT = 16


class Program:
    """A compiled function. Get one from `lg.jit(...).compile` or `lg.load`.

    Call it as the function, but without the static arguments, which are part of the program.
    """

    def __init__(
        self,
        traced: Traced,
        device: str,
        arch: int | None = None,
        saved: Mapping[str, bytes] = NO_KERNELS,
    ) -> None:
        self._traced, self._device, self._saved = traced, device, saved
        self._shortcuts = Shortcuts()
        #: Numbers the calls of a program that draws random numbers.
        self._calls = itertools.count() if isinstance(traced, Stochastic) else None
        self._accepted: Lru[bool] = Lru(_STRUCTURES_KEPT)
        self._segments = split_into_segments(traced.graph, traced.donated)
        self._target = None if arch is None else Target.of(arch)
        self._target_plans = _build(self._segments, self._target, saved)[0] if self._target else []

    @cached_property
    def _loaded(self) -> Segments:
        return Segments(self._segments, get_device(self._device), self._saved)

    @property
    def __signature__(self) -> inspect.Signature:
        signature = self._traced.signature.parameters
        listed = list(signature.parameters.values())
        return signature.replace(parameters=listed[:-1]) if self._calls else signature

    @property
    def _structures(self) -> Structures:
        """Those of the arguments that a caller gives."""
        return self._traced.structures[:-1] if self._calls else self._traced.structures

    @property
    def inputs(self) -> dict[str, Any]:
        """For each parameter that a call must give, a pytree with an `lg.Spec` for each array."""
        specs = (Spec(x.type.shape, x.type.dtype) for x in self._traced.graph.inputs)
        return {
            name: structure.unflatten([next(specs) for _ in range(structure.num_leaves)])
            for name, structure in self._structures
        }

    @property
    def output_names(self) -> tuple[str, ...]:
        """What an imported model calls its results, in order. Other programs have no such names."""
        return self._traced.output_names

    def with_random_state(self, seed: int | None, calls: itertools.count[int]) -> Program:
        """For importers: this program, giving itself its last argument at each call.

        That is two uint64: `seed`, or a new one each time if it is None, and the next of `calls`.
        Once saved and loaded, the program counts its calls from 0.
        """
        program = copy.copy(self)
        program._traced = Stochastic(**vars(self._traced), seed=seed)
        program._shortcuts, program._calls = Shortcuts(), calls
        return program

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = None if kwargs or self._calls else Shortcuts.key(args)
        call = self._shortcuts.find(key)
        if call:
            return call.run(args)
        arguments = self._flatten(args, kwargs)
        call = self._shortcuts.resolve(key, arguments, lambda: self._prepare(arguments))
        return call.run(call.upload(self._numbered(arguments)))

    def map(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Call the program on each batch, and yield the results in order, as NumPy arrays.

        A batch is the only argument, or a tuple of the arguments, or a dict of them. One batch is
        uploaded while the one before is computed and the one before that is downloaded. An iterator
        may refill a batch's arrays as soon as it is asked for the next.

        It reads two batches ahead, and a list three. Results are the caller's to keep; large ones
        are in pinned memory, until 1 GiB of those is held. An error, in a batch or in the iterator,
        comes after the results of all earlier batches.
        """
        if not isinstance(batches, Iterable):
            raise DTypeError(f"map takes an iterable of batches, not {type(batches).__name__}")

        def prepare(batch: Any) -> tuple[Call, Arguments]:
            given = self._flatten_batch(batch)
            call = self._shortcuts.resolve(None, given, lambda: self._prepare(given))
            return call, self._numbered(given)

        return overlapped(map(prepare, batches), refills=type(batches) not in (list, tuple))

    def _flatten_batch(self, batch: Any) -> Arguments:
        if isinstance(batch, tuple | dict):
            args, kwargs = (batch, {}) if isinstance(batch, tuple) else ((), batch)
            if len(self._structures) != 1:
                return self._flatten(args, kwargs)
            with suppress(Error):
                return self._flatten(args, kwargs)
        return self._flatten((batch,), {})

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if current_builder.get() is not None:
            raise TraceError("a Program cannot be called while tracing; call the jit function")
        if isinstance(self._traced, Stochastic):
            kwargs = {**kwargs, self._traced.state_name: self._traced.state(0)}
        arguments = self._traced.signature.flatten(args, kwargs)
        given = arguments.structures
        if given != self._traced.structures:
            self._accepted.get(given, lambda: _require_alike(self._traced.structures, given))
        return arguments

    def _numbered(self, arguments: Arguments) -> Arguments:
        """With the random state of the next call. A call that is refused takes no number."""
        if not (self._calls and isinstance(self._traced, Stochastic)):
            return arguments
        state = self._traced.state(next(self._calls))
        return replace(arguments, leaves=[*arguments.leaves[:-1], state])

    def _prepare(self, arguments: Arguments) -> Call:
        """Check the arguments, and bind their sizes."""
        traced, loaded = self._traced, self._loaded
        wanted = [value.type for value in traced.graph.inputs]
        leaves = [
            as_wanted(leaf, type) if number else leaf
            for leaf, type, number in zip(arguments.leaves, wanted, arguments.numbers, strict=True)
        ]
        types = [concrete_type(leaf) for leaf in leaves]
        common_device([leaf for leaf in leaves if isinstance(leaf, Array)], loaded.device.name)
        binding = loaded.bind(solve_sizes(traced.owners, wanted, types))
        results = traced.results
        if arguments.structures != traced.structures:
            results = pytree_json.with_classes_of(
                results, (tree for _, tree in arguments.structures)
            )
        return Call(binding, traced.donated, results, loaded.device, types)

    def specialize(self, /, **sizes: int | Dim) -> Program:
        """This program with dynamic sizes fixed, or given narrower bounds, and no new trace.

        Kernels are chosen by a size's bounds, so `specialize(batch=lg.Dim("batch", 1, 16))` or
        `specialize(batch=1)` may be faster for such calls.
        """
        traced = replace(self._traced, graph=specialized(self._traced.graph, sizes))
        arch = self._target.arch if self._target else None
        program = Program(traced, self._device, arch, self._saved)
        program._calls = self._calls
        return program

    def warmup(self) -> None:
        """Compile every variant of every kernel now, so that no later call compiles anything.

        cuBLASLt loads its kernels for a range of sizes too.
        """
        for runner in () if self._target else self._loaded.runners:
            runner.executable.warmup()

    def _warm_up_if_static(self) -> None:
        """With fixed sizes there is but one variant of each kernel, and any call needs it."""
        sizes = (size for x in self._traced.graph.inputs for size in x.type.shape)
        if len(self._segments) == 1 and not any(isinstance(size, Dim) for size in sizes):
            self.warmup()

    def save(self, path: str | os.PathLike[str], *, kernels: bool = True) -> None:
        """Write the program and its weights to a file, for `lg.load`.

        With `kernels`, a program for a GPU takes every variant of its kernels along. An existing
        file is replaced only once the new one is whole. Arguments and results may be in tuples,
        lists, dicts with string or integer keys, and named tuples, which go by their fields.
        """
        card = self._target or get_device(self._device)
        targets = {Target.of(card.arch, n) for n in (card.sm_count, None)} if card.arch else set()

        def cubins(traced: Traced) -> dict[str, bytes]:
            if not (kernels and targets):
                return dict(self._saved) if kernels else {}
            segments = split_into_segments(traced.graph, traced.donated)
            each = (_build(segments, target, self._saved)[1] for target in targets)
            return dict(sorted(item for found in each for item in found.items()))

        programs.write(as_path("save", path), self._traced, cubins)

    def explain(self, /, **sizes: int) -> Report:
        """The program's launches and memory. It prints as a table.

        A dynamic size that is not given, as in `explain(batch=8)`, is 1024 or its nearest bound.
        """
        given = [size for x in self._traced.graph.inputs for size in x.type.shape]
        measured = (s.measures for s in self._segments if s.measures is not None)
        typical = typical_sizes([*given, *measured])
        for name in sizes.keys() - typical.keys():
            raise ArgumentError(f"explain: the program has no dynamic size {name!r}")
        sizes = typical | {name: as_int("explain", name, size, 0) for name, size in sizes.items()}
        for symbol in (symbol_of(size) for size in given if not isinstance(size, int)):
            length = sizes[symbol.name]
            require_allowed(symbol, length, f"explain: {length} does not suit the program")
        if self._target:
            return explain(self._target_plans, self._target.name, sizes)
        plans = [runner.executable.plan for runner in self._loaded.runners]
        return explain(plans, self._loaded.device.name, sizes)

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Where the time of a call with these arguments goes. It prints as a table.

        The program runs once to warm up, and each time is the median of five more runs. Nothing is
        donated. Kernels are timed apart, without the overlap that they have in a real call, and
        the host decides loops and branches, so the times need not add up to a call's. Each launch
        is inside an NVTX range of the domain "legato", named for its kernel and source line. The
        warm-up uses no CUDA graph, so look there in Nsight.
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


def load(
    path: str | os.PathLike[str], kernels: bool = True, *, device: str | None = None
) -> Program:
    """The program that `Program.save` wrote, on `device` or on the default one.

    The kernels in a file are machine code, which runs as it is: trust the file as you would any
    program. With `kernels=False` they are ignored, as is the CUDA source of custom ops, and legato
    compiles its own. No name or text in a graph reaches generated code. A file that is cut short,
    altered, beyond a limit or of a later version is a `FileError`.
    """
    if not isinstance(kernels, bool):
        raise DTypeError(f"load: kernels must be True or False, not {kernels!r}")
    source, target = as_path("load", path), get_device(device)
    traced, saved = programs.read(source, target, kernels)
    with programs.blaming(source, Error, MemoryError, OSError):
        program = Program(traced, target.name, saved=saved)
        program._loaded  # noqa: B018
    program._warm_up_if_static()
    return program


def _build(
    segments: Iterable[Segment], target: Target, saved: Mapping[str, bytes]
) -> tuple[list[Plan], dict[str, bytes]]:
    """The plans for a model of GPU, and every cubin that loading or running them can need."""
    backend, nvrtc = CudaBackend(target), Nvrtc(target.arch)
    plans = [build_plan(segment.graph, backend, segment.donated) for segment in segments]
    every = list(plans)
    for plan in every:
        every += [build_plan(plan.prepacking, backend)] if plan.prepacking else []
    cubins = nvrtc.cubins([source for plan in every for source in all_sources(plan)], saved)
    return plans, {nvrtc.fingerprint(source): cubin for source, cubin in cubins.items()}


def _require_alike(wanted: Structures, given: Structures) -> bool:
    """Named tuples go by their fields, since a saved program does not know their classes."""
    old, new = ([(n, pytree_json.outline(s)) for n, s in side] for side in (wanted, given))
    if old == new:
        return True
    first, second = (
        ", ".join(f"{name}={pytrees.describe(tree)}" for name, tree in structures)
        for structures in (wanted, given)
    )
    raise DTypeError(f"the program takes the arguments ({first}), not ({second})")
