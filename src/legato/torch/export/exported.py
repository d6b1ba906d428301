"""A program of `torch.export` as an `lg.Program`, which needs PyTorch no more."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

import legato as lg
from legato import Array, extend
from legato.torch.export import guards, pt2
from legato.torch.lowering.input_specs import Ports
from legato.torch.lowering.interpreter import Scope, all_nodes, example_of, is_random
from legato.torch.lowering.sizes import Sizes, bounds
from legato.torch.ops.numbers import KINDS, as_array
from legato.torch.tensors import to_array

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


def load(
    exported_program: pt2.Source, device: str | None = None, *, target: str | None = None
) -> lg.Program:
    """The program for what `torch.export.export` gave, or for a `.pt2` file, with its own weights.

    It takes the module's arguments, without those that export made constants. A module that
    changes its buffers or arguments takes the former as `state`, a dict, and gives its results
    and a dict of what it changed. One that draws random numbers takes an integer `seed`. With a
    `target` such as "sm_90", it is compiled for that GPU, which need not be here.

    A named tuple, a dataclass or an output of transformers among the results becomes a dict. What
    export assumed of sizes and ints is checked at each call.
    """
    with lg.default_device(device or ("reference" if target else None)) as place:
        program = pt2.read(exported_program)
        model = _Model(program, place)
        named = extend.Named(model, "the model", list(model.specs), ())
        compiler = lg.jit(named, device=None if target else place)
        return compiler.compile(*model.specs.values(), target=target)


def stored_tensors(program: Any) -> dict[str, torch.Tensor]:
    """The weights and constants, by the names of their placeholders."""
    tensors = {**program.constants, **program.state_dict}
    specs = program.graph_signature.input_specs
    for spec in (x for x in specs if x.kind not in (*_STORED, InputKind.USER_INPUT)):
        raise lg.CompileError(f"an input of the kind {spec.kind.name} is not supported")
    for name in (name for name, x in tensors.items() if getattr(x, "is_meta", False)):
        raise lg.ArgumentError(f"the weight {name} is on the meta device, and so has no values")
    return {spec.arg.name: tensors[spec.target] for spec in specs if spec.kind in _STORED}


def _limits(size: Any) -> tuple[float, float]:
    # Export traces as if a size were at least 2, and lets it be 1 all the same.
    least, most = bounds(size)
    return (1 if least == 2 else least), most


class Interface:
    """The arguments of the program for an exported one, and the placeholder that each array is."""

    def __init__(self, program: Any) -> None:
        signature, call = program.graph_signature, program.module_call_graph[0].signature
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        own = (nodes[x.arg.name] for x in signature.input_specs if x.kind == InputKind.USER_INPUT)
        given = (x if _is_traced(x) else None for x in own)
        args, kwargs = _pytree_of(call.in_spec, given)
        names = [*(call.forward_arg_names or ()), *(f"input{n}" for n in range(len(args)))]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        #: For each parameter, a pytree of placeholders.
        self.nodes = {name: tree for name, tree in arguments.items() if lg.tree.leaves(tree)}

        changed = {x.target for x in signature.output_specs if x.kind.name in _MUTATIONS[:2]}
        state = {x.target: nodes[x.arg.name] for x in signature.input_specs if x.target in changed}
        if state:
            self.nodes[self.free_name("state")] = state

        ports, leaves = Ports(_limits), lg.tree.leaves(self.nodes)
        for node in sorted(leaves, key=list(nodes.values()).index):
            for axis, size in enumerate(getattr(example_of(node), "shape", ())):
                ports.name_symbol(size, f"{node.name}.{axis}")
        self.specs = {
            name: lg.tree.map(lambda node: _spec(ports, node), tree)
            for name, tree in self.nodes.items()
        }
        self.sizes = ports.sizes

    def free_name(self, name: str) -> str:
        return self.free_name(f"{name}_") if name in self.nodes else name


def _is_traced(node: torch.fx.Node) -> bool:
    return isinstance(example_of(node), (torch.Tensor, *KINDS))


def _spec(ports: Ports, node: torch.fx.Node) -> lg.Spec:
    example = example_of(node)
    if isinstance(example, torch.Tensor):
        return ports.spec(example, node.name)
    return lg.Spec((), KINDS[type(example)])


def _pytree_of(spec: Any, leaves: Iterator[Any]) -> Any:
    """One of PyTorch's pytrees in tuples, lists and dicts alone."""
    if spec.is_leaf():
        return next(leaves)
    items = [_pytree_of(spec.child(n), leaves) for n in range(spec.num_children)]
    if spec.type in (tuple, list):
        return spec.type(items)
    names = pt2.field_names(spec.context, len(items))
    return tuple(items) if names is None else dict(zip(names, items, strict=True))


class _Model:
    """The function to trace."""

    def __init__(self, program: Any, device: str) -> None:
        self._program, self._interface = program, Interface(program)
        self.specs = dict(self._interface.specs)
        self._random = any(map(is_random, all_nodes(program.graph_module)))
        if self._random:
            self.specs[self._interface.free_name("seed")] = lg.Spec((), lg.int64)
        # Tied weights stay one array.
        stored, copies = stored_tensors(program), dict[Any, Array]()
        self._weights = {}
        for node in program.graph.find_nodes(op="placeholder"):
            if node.name in stored and node.users:
                x = stored[node.name]
                key = x.data_ptr(), x.shape, x.stride(), x.dtype, x.is_conj()
                copies[key] = copies[key] if key in copies else to_array(x, device)
                self._weights[node] = copies[key]

    def __call__(self, *arguments: Any) -> Any:
        program = self._program
        scope = Scope(Sizes(self._interface.sizes), arguments[-1] if self._random else None)
        given: dict[Any, Any] = dict(self._weights)
        for nodes, tree in zip(self._interface.nodes.values(), arguments, strict=False):
            for node, array in zip(lg.tree.leaves(nodes), lg.tree.leaves(tree), strict=True):
                given[node] = scope.conform(array, example_of(node))
        self._enforce_guards(given, scope)
        placeholders = program.graph.find_nodes(op="placeholder")
        results = scope.run(
            program.graph_module, [given.get(x, example_of(x)) for x in placeholders]
        )
        leaves, structure = lg.tree.flatten(self._arranged(results))
        return lg.tree.unflatten(structure, scope.checked(list(map(as_array, leaves))))

    def _enforce_guards(self, given: Mapping[Any, Array], scope: Scope) -> None:
        arguments = lg.tree.map(given.__getitem__, self._interface.nodes)
        for guard in self._program._guards_code:
            guards.enforce(guard, arguments, scope)
        for node, number in given.items():
            if isinstance(example_of(node), torch.SymInt):
                least, most = _limits(example_of(node))
                message = f"the model was exported for {node.name} from {least} to {most}"
                scope.assertions.append(((number >= least) & (number <= most), message))

    def _arranged(self, results: Sequence[Any]) -> Any:
        pairs = list(zip(self._program.graph_signature.output_specs, results, strict=True))
        own = (x for spec, x in pairs if spec.kind == OutputKind.USER_OUTPUT)
        tree = _pytree_of(self._program.call_spec.out_spec, own)
        changes: Mapping[str, Any] = {
            spec.target: x for spec, x in pairs if spec.kind.name in _MUTATIONS
        }
        return (tree, changes) if changes else tree
