"""One of AOTAutograd's graphs, forward or backward, as a program that is called on tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.utils.dlpack import to_dlpack

import legato as lg
from legato import Array, extend
from legato.torch.dynamo.mutations import Donation, is_partial
from legato.torch.dynamo.output_views import Epilogue
from legato.torch.dynamo.packing import unpack
from legato.torch.dynamo.symbols import size_symbols
from legato.torch.lowering.input_specs import Ports
from legato.torch.lowering.interpreter import (
    Scope,
    all_nodes,
    cast,
    example_of,
    is_assertion,
    is_nonzero,
    is_random,
    named_arguments,
)
from legato.torch.lowering.sizes import Sizes, expression, hint, inverse, memory_order
from legato.torch.ops.numbers import KINDS, as_array
from legato.torch.ops.shapes import root_of
from legato.torch.tensors import (
    TORCH_DTYPES,
    Precision,
    TensorProgram,
    as_dtype,
    device_name,
    is_usable,
    main_device,
    precision,
    using,
)

_STRIDED = (torch.ops.aten.as_strided.default, torch.ops.aten.as_strided_scatter.default)


def _have_addresses(tensors: Sequence[Tensor], addresses: Sequence[Any], places: list[int]) -> bool:
    return all(tensors[n].data_ptr() == addresses[n] for n in places)


# PyTorch's CUDA builds have that loop in C++, which saves a ResNet 50 µs a call.
_lie_at = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", _have_addresses)


@dataclass(frozen=True, eq=False)
class _Input:
    """An argument that the program reads."""

    node: fx.Node
    place: int
    spec: lg.Spec
    #: The order in which its axes lie in memory, unless it is the usual one.
    order: tuple[int, ...] | None = None
    #: Whether it is a number, or a tensor of the CPU in a program for a GPU.
    elsewhere: bool = False
    #: The axes along which it only repeats. The program is given one element of each.
    repeated: tuple[int, ...] = ()
    #: If the argument is a buffer of saved tensors, where in that it lies.
    offset: int | None = None

    def tensor(self, arguments: Sequence[Any], device: torch.device) -> Tensor:
        x = arguments[self.place]
        if self.elsewhere:
            x = torch.as_tensor(x, dtype=TORCH_DTYPES[self.spec.dtype], device=device)
        for axis in self.repeated:
            x = x.narrow(axis, 0, 1)
        return x.permute(self.order) if self.order else x


@dataclass(frozen=True)
class _Variant:
    """A program in which some weights are constants, read where they lay when it was made."""

    run: TensorProgram
    #: What gives each of the tensors that `run` takes.
    passed: Sequence[_Input]
    held: list[int]
    #: For each argument, its address if it is held.
    addresses: list[int | None]


class Compiled:
    """`weights` are the places of the arguments that seldom move: parameters and buffers.

    Passing a tensor takes microseconds, and a model has hundreds. So the program is made at the
    first call, with the weights' addresses in it, and is made again without any that then moves.

    `mutated` are the places of the arguments whose new values are the first results. Such a result
    may be the argument itself, updated in place.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        weights: Collection[int] = (),
        is_training: bool = True,
        mutated: Sequence[int] = (),
    ) -> None:
        # AOTAutograd then passes one list. Its wrappers copy only the attributes of the instance.
        self._boxed_call = True
        self._module, self._is_training = module, is_training
        examples = map(example_of, all_nodes(module))
        self._device = main_device(x.device for x in examples if isinstance(x, Tensor))
        self._ports, self._arguments = Ports(), module.graph.find_nodes(op="placeholder")
        #: For the name of each dynamic size: the argument that gives it, and the axis if any.
        self._sources = dict(self._name_sizes())
        self._epilogue = Epilogue(module.graph, self._ports.sizes, self._device)
        self._nodes = self._needed()
        unpacked = [node for node in self._nodes if node.target is unpack]
        self._inputs = [*map(self._unpacked, unpacked)] + [
            self._input(node, place)
            for place, node in enumerate(self._arguments)
            if node in self._nodes and self._size_of(node) is None
        ]
        self._carried = self._sizes_without_an_axis()
        self._random = any(map(is_random, all_nodes(module)))
        self._mutated = mutated
        self._updates = self._updates_in_place()
        self._steady = {
            x.place
            for x in self._inputs
            if x.place in weights
            and x not in self._updates
            and not (x.elsewhere or x.repeated or free_symbols(example_of(x.node)))
        }
        self._offsets = list(self._assumed_offsets())
        self._variants: dict[Precision, _Variant] = {}

    def __call__(self, arguments: list[Any]) -> list[Any]:
        setting, device = precision(), self._device
        variant = self._variants.get(setting)
        if variant is None or not _lie_at(arguments, variant.addresses, variant.held):
            with using(device):
                variant = self._variants[setting] = self._compile(arguments, setting)
        for place, offset in self._offsets:
            if arguments[place].storage_offset() != offset:
                raise lg.ArgumentError(f"as_strided was traced on a tensor at offset {offset}")
        sizes = {}
        if self._carried or self._epilogue.needs_sizes:
            for name, (place, axis) in self._sources.items():
                x = arguments[place]
                sizes[name] = abs(x) if axis is None else x.shape[axis]
        tensors = [x.tensor(arguments, device) for x in variant.passed]
        if self._carried:
            shape = [0, *(sizes[str(n)] for n in self._carried)]
            tensors.append(torch.empty(shape, dtype=torch.float32, device=device))
        if self._random:
            tensors.append(torch.randint(2**62, (), device=device))
        results = self._epilogue.finish(arguments, variant.run(tensors), sizes)
        arguments.clear()  # The backward's saved tensors are freed this way.
        return results

    def _updates_in_place(self) -> dict[_Input, fx.Node]:
        """The mutated arguments that lie as their new values do, and of which no view is given."""
        outputs, computed = self._module.graph.output_node().args[0], self._epilogue.computed
        values = dict(zip(self._mutated, outputs, strict=False))
        viewed = {root_of(x) for x in outputs if isinstance(x, fx.Node)}
        return {
            x: value
            for x in self._inputs
            if (value := values.get(x.place)) in computed and outputs.count(value) == 1
            if not (x.order or x.elsewhere or x.repeated or memory_order(example_of(value)))
            if x.node not in viewed
        }

    def _name_sizes(self) -> Iterator[tuple[str, tuple[int, int | None]]]:
        wanted = size_symbols(self._module)
        for place, example in enumerate(map(example_of, self._arguments)):
            is_size = isinstance(example, torch.SymInt) and expression(example) in wanted
            axes: Any = enumerate(example.shape) if isinstance(example, Tensor) else ()
            for axis, size in [(None, example)] if is_size else axes:
                if self._ports.name_symbol(size, name := str(expression(size))):
                    yield name, (place, axis)

    def _size_of(self, node: fx.Node) -> Any:
        example = example_of(node)
        return self._ports.sizes.find(example) if isinstance(example, torch.SymInt | int) else None

    def _needed(self) -> dict[fx.Node, None]:
        """The nodes that the program computes, in order."""
        nodes = self._module.graph.nodes
        needed = {*self._epilogue.computed}
        needed.update(filter(is_assertion, nodes))
        for node in reversed(nodes):
            if node in needed and self._size_of(node) is None and node.target is not unpack:
                needed.update(node.all_input_nodes)
        return {node: None for node in nodes if node in needed}

    def _assumed_offsets(self) -> Iterator[tuple[int, int]]:
        """`as_strided` can name a place in an argument's storage, and PyTorch does not guard it."""
        for node in (node for node in self._nodes if node.target in _STRIDED):
            root = root_of(node.args[0])
            given = named_arguments(node.target, node.args, node.kwargs)
            if root.op == "placeholder" and given["storage_offset"] is not None:
                yield self._arguments.index(root), hint(example_of(root).storage_offset())

    def _input(self, node: fx.Node, place: int) -> _Input:
        example = example_of(node)
        if not isinstance(example, Tensor):
            return _Input(node, place, lg.Spec((), KINDS[type(example)]), elsewhere=True)
        order = memory_order(example)
        spec = self._ports.spec(example, node.name, order)
        # A dynamic size may have no other axis from which the program could learn it.
        steps = enumerate(zip(example.shape, example.stride(), strict=True))
        repeated = tuple(
            axis
            for axis, (n, step) in steps
            if isinstance(n, int) and isinstance(step, int) and n > 1 and not (step or order)
        )
        spec = lg.Spec([1 if n in repeated else x for n, x in enumerate(spec.shape)], spec.dtype)
        return _Input(node, place, spec, order, example.device != self._device, repeated)

    def _unpacked(self, node: fx.Node) -> _Input:
        buffer, offset, dtype, shape, _ = node.args
        spec, order = lg.Spec(shape, as_dtype(dtype)), memory_order(example_of(node))
        return _Input(node, self._arguments.index(buffer), spec, order, offset=offset)

    def _sizes_without_an_axis(self) -> list[Any]:
        """A size reaches a program only as an axis, so these are the axes of an empty tensor."""
        axes = {str(size) for x in self._inputs for size in x.spec.shape}
        used = {symbol for node in self._nodes for symbol in free_symbols(example_of(node))}
        names = {str(symbol) for symbol in used} & self._sources.keys() - axes
        return [self._ports.dims[name] for name in sorted(names)]

    def _compile(self, arguments: Sequence[Any], setting: Precision) -> _Variant:
        device, name, last = self._device, device_name(self._device), self._variants.get(setting)
        if last:
            self._steady -= {n for n in last.held if arguments[n].data_ptr() != last.addresses[n]}
        tensors = {x: x.tensor(arguments, device) for x in self._inputs if x.place in self._steady}
        held = {
            x: extend.borrow(to_dlpack(tensor), device=name)
            for x, tensor in tensors.items()
            if is_usable(tensor)
        }
        passed = [x for x in self._inputs if x not in held]
        specs = {x.node.name: x.spec for x in passed}
        if self._carried:
            specs["the sizes"] = lg.Spec([0, *self._carried])
        if self._random:
            specs["the seed"] = lg.Spec((), lg.int64)

        def function(*arrays: Array) -> list[Array]:
            given = held | dict(zip(passed, arrays, strict=False))
            return self._trace(given, arrays[-1] if self._random else None)

        inside = [(x.offset, x.spec) for x in passed if x.offset is not None]
        named = extend.Named(function, "the graph", list(specs), ())
        results = self._epilogue.computed
        donation = Donation(
            {passed.index(x): (results.index(value), value) for x, value in self._updates.items()}
        )
        run, borrowed = None, [(tensors[x].data_ptr(), tensors[x].nbytes) for x in held]
        while not (run and donation.accepts(run.foreign)):
            donated = [passed[n].node.name for n in donation.arguments]
            with setting.applied():
                jitted = lg.jit(named, device=name, donate_argnames=donated)
                program = jitted.compile(*specs.values())
            run = TensorProgram(program, device, inside, len(self._epilogue.packed), borrowed)
        places = {x.place for x in held}
        addresses = [x.data_ptr() if n in places else None for n, x in enumerate(arguments)]
        buffer = [replace(x, order=None) for x in passed[: bool(inside)]]
        return _Variant(run, buffer + passed[len(inside) :], sorted(places), addresses)

    def _trace(self, given: dict[_Input, Array], seed: Array | None) -> list[Array]:
        scope = Scope(Sizes(self._ports.sizes), seed, self._is_training)
        scope.values.update((node, self._size_of(node)) for node in self._arguments)
        for x, array in given.items():
            array = lg.permute_dims(array, inverse(x.order)) if x.order else array
            example = example_of(x.node)
            if x.repeated:
                sizes = enumerate(array.shape)
                shape = [example.shape[n] if n in x.repeated else size for n, size in sizes]
                array = lg.broadcast_to(array, shape)
            scope.values[x.node] = scope.conform(array, example)
        scope.evaluate(self._module, (x for x in self._nodes if x.target is not unpack))
        results = []
        for node in self._epilogue.computed:
            result, example = as_array(scope.values[node]), example_of(node)
            order = memory_order(example) if isinstance(example, Tensor) else None
            results.append(lg.permute_dims(result, order) if order else result)
        if not results or (scope.assertions and not any(is_nonzero(x.size) for x in results)):
            results.append(cast(0, lg.bool))  # For the assertions to guard.
        # The new values of mutated arguments are first, and a check would rewrite all of one.
        results = scope.checked(results[::-1])[::-1] if self._updates else scope.checked(results)
        for x, value in self._updates.items():
            if is_partial(value):
                n = self._epilogue.computed.index(value)
                results[n] = extend.unless_failed(results[n], given[x])
        return results
