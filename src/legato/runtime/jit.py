"""`jit`: tracing a function once for each kind of argument, and running the result."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, overload

from legato._util.errors import ArgumentError, DTypeError
from legato._util.lru import Lru
from legato.backends.cuda.nvrtc import parse_target
from legato.ir import dim
from legato.ir.builder import Builder, current_builder, require_at_least
from legato.ir.dim import Dim, Size
from legato.ir.graph import Graph, TensorType
from legato.ops.core import autocast, conversion, pytrees
from legato.ops.core.apply import trace
from legato.ops.core.array import Array
from legato.ops.core.definition import Definition
from legato.ops.importer_api import Named
from legato.runtime.calls import Shortcuts
from legato.runtime.devices import get_device
from legato.runtime.program import Program
from legato.runtime.runner import common_device
from legato.runtime.signature import Arguments, DynamicAxes, Signature, traced_types
from legato.runtime.traced import Traced

_PROGRAMS_KEPT = 256


class Jitted:
    """What `jit` returns. Call it as the function, or `compile` it ahead of time."""

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnames: Collection[str],
        donate_argnames: Collection[str],
        dynamic: DynamicAxes,
        device: str | None,
    ) -> None:
        if not callable(function):
            raise DTypeError(f"jit takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._signature = Signature(
            getattr(function, "__name__", type(function).__name__),
            inspect.signature(function),
            static_argnames,
        )
        self._donated = self._signature.names("donate_argnames", donate_argnames)
        self._dynamic = _checked_axes(dynamic)
        for name in self._signature.static & (
            self._donated | self._signature.names("dynamic", dynamic)
        ):
            raise ArgumentError(f"the static argument {name} cannot be dynamic or donated")
        self._device = device
        self._programs: Lru[Program] = Lru(_PROGRAMS_KEPT)
        #: The same ones by id, since a cache cannot be listed.
        self._listed = weakref.WeakValueDictionary[int, Program]()
        self._shortcuts = Shortcuts()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        key = None if kwargs else Shortcuts.key(args)
        call = self._shortcuts.find(key)
        if call:
            return call.run(args)
        arguments = self._signature.flatten(args, kwargs)
        if current_builder.get() is not None:
            return self._inline(arguments)
        call = self._shortcuts.resolve(
            key, arguments, lambda: self._program(arguments, None)._prepare(arguments)
        )
        return call.run(call.upload(arguments))

    def _inline(self, arguments: Arguments) -> Any:
        """Inside another trace, the function is simply part of it."""
        pairs = zip(arguments.leaves, arguments.numbers, strict=True)
        arrays = (
            x if isinstance(x, Array) else _as_input(conversion.asarray(x), n) for x, n in pairs
        )
        return self._signature.call(self._function, arguments.rebuild(arrays))

    def compile(self, /, *args: Any, target: str | None = None, **kwargs: Any) -> Program:
        """The program for arguments like these, for which `lg.Spec`s or arrays may stand.

        With a `target` such as "sm_90", it is compiled for that GPU, which need not be here.
        """
        program = self._program(self._signature.flatten(args, kwargs), target)
        program._warm_up_if_static()
        return program

    def warmup(self) -> None:
        """`Program.warmup` for each program that a call or `compile` has traced so far."""
        for reference in self._listed.valuerefs():
            if program := reference():
                program.warmup()

    def _program(self, arguments: Arguments, target: str | None) -> Program:
        if target is None:
            required = self._device and get_device(self._device).name
            arrays = [leaf for leaf in arguments.leaves if isinstance(leaf, Array)]
            device, arch = get_device(common_device(arrays, required)).name, None
        else:
            device, arch = self._device or "cuda", parse_target(target)
        input_types = traced_types(arguments, self._dynamic)

        def make() -> Program:
            program = Program(self._trace(arguments, input_types), device, arch)
            self._listed[id(program)] = program
            return program

        key = arguments.key(), input_types, device, arch, autocast.current.get()
        return self._programs.get(key, make)

    def _trace(self, arguments: Arguments, input_types: tuple[TensorType, ...]) -> Traced:
        structures = []

        def flat(*inputs: Array) -> list[Array]:
            values = arguments.rebuild(map(_as_input, inputs, arguments.numbers))
            results, structure = pytrees.flatten(self._signature.call(self._function, values))
            structures.append(structure)
            return [conversion.asarray(result) for result in results]

        graph = _guard_divisors(trace(flat, input_types, Builder()))
        signature = self._signature.without_static()
        names = self._function.outputs if isinstance(self._function, Named) else ()
        return Traced(graph, signature, arguments.structures, self._donated, structures[0], names)


def _guard_divisors(graph: Graph) -> Graph:
    """`graph` with guards for the divisions of sizes that were written before it was traced."""
    sizes: dict[Size, None] = dict.fromkeys(guard.slack for guard in graph.guards)
    for node in graph.all_nodes():
        assert isinstance(node.op, Definition)
        sizes.update(dict.fromkeys(node.op.sizes_in(node.params) if node.op.size_params else ()))
    with Builder().active() as builder:
        for atom in (atom for size in sizes for atom in dim.atoms(size)):
            if isinstance(atom, dim.Quotient) and atom.strict:
                require_at_least(atom.operands[1], 1, dim.zero_divisor(*atom.operands))
    return dataclasses.replace(graph, guards=(*builder.guards, *graph.guards))


def _as_input(array: Array, number: bool) -> Array:
    return conversion.as_number(array) if number else array


def _checked_axes(dynamic: DynamicAxes) -> DynamicAxes:
    valid = isinstance(dynamic, Mapping) and all(
        isinstance(axes, Mapping) and all(isinstance(size, str | Dim) for size in axes.values())
        for axes in dynamic.values()
    )
    if not valid:
        raise DTypeError(f'dynamic must look like {{"x": {{0: "batch"}}}}, not {dynamic!r}')
    return {name: dict(axes) for name, axes in dynamic.items()}


@overload
def jit(
    fn: Callable[..., Any],
    static_argnames: Collection[str] = (),
    donate_argnames: Collection[str] = (),
    dynamic: DynamicAxes | None = None,
    device: str | None = None,
) -> Jitted: ...


@overload
def jit(
    *,
    static_argnames: Collection[str] = (),
    donate_argnames: Collection[str] = (),
    dynamic: DynamicAxes | None = None,
    device: str | None = None,
) -> Callable[[Callable[..., Any]], Jitted]: ...


def jit(
    fn: Callable[..., Any] | None = None,
    static_argnames: Collection[str] = (),
    donate_argnames: Collection[str] = (),
    dynamic: DynamicAxes | None = None,
    device: str | None = None,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Compile `fn` as one program. Also a decorator, with or without arguments.

    Arguments and results are pytrees: arrays or Python numbers, in any tuples, lists and dicts.
    `static_argnames` are Python values that the program is specialised on. The arrays in
    `donate_argnames` may be overwritten by results, and cannot be used again. `dynamic` maps an
    argument to its axes that may change without a new trace, as `{"audio": {0: "samples"}}`. The
    program runs on `device`, or else where its arguments are, or else on the default device.

    Python numbers are traced in 64 bits. An int that does not fit the dtype that it meets, or is a
    negative power of another, fails as a bad index does. A parameter left at its default is not
    traced. Arrays that `fn` closes over are copied only if they are on another device or a kernel
    wants them in another form.

    `dynamic` applies to every array in the argument. What shapes require of dynamic sizes is
    checked at the call, in a branch that is not taken too; dividing by a size of 0 is a
    `ShapeError` there. A donated array that shares memory, with a reshape of it, a program that
    closed over it or another library, is copied first. A NumPy argument is never changed.
    """

    def wrap(function: Callable[..., Any]) -> Jitted:
        return Jitted(function, static_argnames, donate_argnames, dynamic or {}, device)

    return wrap if fn is None else wrap(fn)
