"""Running a graph as programs with PyTorch's own ops between them."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

import legato as lg
from legato.torch.dynamo import eager_ops, fallback
from legato.torch.dynamo.mutations import write_back
from legato.torch.dynamo.packing import pack, unpack
from legato.torch.dynamo.schedule import Schedule
from legato.torch.dynamo.symbols import has_open_sign
from legato.torch.lowering.interpreter import declined_by, example_of
from legato.torch.lowering.sizes import Expr, expression
from legato.torch.ops.numbers import KINDS
from legato.torch.ops.shapes import root_of, viewed_by

aten = torch.ops.aten
#: It takes its arguments in a list, which it empties so that each is freed after its last use.
Boxed: TypeAlias = Callable[[list[Any]], Sequence[Any]]
#: Makes one program of a graph, given the places of its weights and of the arguments it mutates.
Compiler: TypeAlias = Callable[[fx.GraphModule, Collection[int], Sequence[int]], Boxed]


class WithFallback:
    """A graph in which PyTorch runs what legato cannot.

    A lowering can decline a node only as its program is traced, at the first call. Nothing of that
    program has run by then, so it is split in its turn, unless `is_strict`.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        compiler: Compiler,
        weights: Collection[int] = (),
        mutated: Sequence[int] = (),
        is_strict: bool = False,
    ) -> None:
        self._boxed_call = True
        self._module, self._compiler, self._is_strict = module, compiler, is_strict
        self._weights, self._mutated = weights, mutated
        nodes = [x for x in fallback.unsupported(module) if x.target not in (pack, unpack)]
        self._run = self._split(nodes) if nodes else compiler(module, weights, mutated)

    def __call__(self, arguments: list[Any]) -> Sequence[Any]:
        try:
            return self._run(arguments)
        except lg.Error as error:
            nodes = [x for x in declined_by(error) if x.graph is self._module.graph]
            if self._is_strict or not (nodes and all(map(eager_ops.can_run, nodes))):
                raise
        fallback.report(nodes)
        self._run = self._split(nodes)
        return self._run(arguments)

    def unboxed(self, *arguments: Any) -> Sequence[Any]:
        """The whole call, for a graph that needs nothing else of AOTAutograd's wrapper."""
        results = self(list(arguments))
        if self._mutated:
            write_back(map(arguments.__getitem__, self._mutated), results)
        return results[len(self._mutated) :]

    def _split(self, nodes: Sequence[fx.Node]) -> Boxed:
        fallback.refuse(x for x in nodes if not eager_ops.can_run(x))
        splitter = _Splitter(self._module, nodes, self._compiler, self._is_strict)
        forward = splitter.build(self._weights, self._mutated)

        def run(arguments: list[Any]) -> Any:
            # The graph has its casts and its backward already.
            with torch.no_grad(), torch._C._DisableAutocast():
                return forward(arguments)

        return run


@dataclass
class _Program:
    """One stage's graph. Its results are added as later stages ask for them."""

    graph: fx.Graph = field(default_factory=fx.Graph)
    copies: dict[fx.Node, Any] = field(default_factory=dict)
    placeholders: list[fx.Node] = field(default_factory=list)
    #: Nodes of the host's graph, as is `call`.
    arguments: list[fx.Node] = field(default_factory=list)
    call: fx.Node = None
    weights: set[int] = field(default_factory=set)
    mutated: list[int] = field(default_factory=list)
    results: list[fx.Node] = field(default_factory=list)

    def placeholder(self, name: str, example: Any, argument: fx.Node) -> fx.Node:
        graph, others = self.graph, self.placeholders
        with graph.inserting_after(others[-1]) if others else graph.inserting_before():
            node = graph.placeholder(name)
        node.target, node.meta["val"] = node.name, example
        others.append(node)
        self.arguments.append(argument)
        return node


class _Splitter:
    """Writes the host's graph, which runs PyTorch's stages and calls the programs."""

    def __init__(
        self,
        module: fx.GraphModule,
        fallbacks: Sequence[fx.Node],
        compiler: Compiler,
        is_strict: bool,
    ) -> None:
        self._is_strict = is_strict
        self._module, self._fallbacks, self._compiler = module, set(fallbacks), compiler
        self._schedule, self._host = Schedule(module.graph, fallbacks), fx.Graph()
        self._placeholders = module.graph.find_nodes(op="placeholder")
        self._weights: set[fx.Node] = set()
        #: For the new value of a mutated argument, that argument if its stage may overwrite it.
        self._overwritten: dict[fx.Node, fx.Node] = {}
        self._programs: dict[int, _Program] = {}
        self._attributes: dict[str, Any] = {}
        # The host's node for a value as it was made, and for it with the strides of the trace.
        self._values: dict[fx.Node, fx.Node] = {}
        self._exact_values: dict[fx.Node, fx.Node] = {}
        self._numbers: dict[Expr, Any] = {}

    def build(self, weights: Collection[int], mutated: Sequence[int]) -> Boxed:
        self._weights.update(x for n, x in enumerate(self._placeholders) if n in weights)
        self._overwritten.update(self._last_reads(mutated))
        host, stages = self._host, self._schedule.stages
        arguments = host.placeholder("arguments")
        for place, node in enumerate(self._placeholders):
            self._values[node] = host.call_function(operator.getitem, (arguments, place))
        host.call_method("clear", (arguments,))
        groups: dict[int, list[fx.Node]] = {}
        for node in self._module.graph.nodes:
            if node in stages and node.op != "placeholder":
                groups.setdefault(stages[node], []).append(node)
        for stage, nodes in sorted(groups.items()):
            if stage % 2:
                self._add_program(stage, nodes)
            else:
                for node in nodes:
                    self._values[node] = self._call(node)
        results = self._module.graph.output_node().args[0]
        host.output(list(fx.node.map_arg(results, self._result)))
        for program in self._programs.values():
            program.graph.output(program.results)
            module = fx.GraphModule(self._module, program.graph)
            run = WithFallback(
                module, self._compiler, program.weights, program.mutated, self._is_strict
            )
            program.call.target = run.__call__
        forward: Boxed = fx.GraphModule(self._attributes, host).forward
        return forward

    def _last_reads(self, mutated: Sequence[int]) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Each new value that nothing else returned shares, and its argument, not read after it."""
        stages, results = self._schedule.stages, self._module.graph.output_node().args[0]
        returned = Counter(root_of(x) for x in results if isinstance(x, fx.Node))
        # A program could not tell that such a view, as one of its arguments, is the same memory.
        aliased = set(map(root_of, self._fallbacks))
        last: dict[fx.Node, tuple[int, fx.Node]] = {}
        for node, stage in stages.items():
            for root in map(root_of, node.all_input_nodes):
                last[root] = max(last.get(root, (stage, node)), (stage, node))
        # What comes before an update must have had its chance to fail.
        is_in_turn, reached = {}, 0
        for node in self._module.graph.nodes:
            reached = max(reached, stages.get(node, 0))
            is_in_turn[node] = stages.get(node) == reached
        for place, value in zip(mutated, results, strict=False):
            argument = self._placeholders[place]
            is_private = returned[value] == 1 and not (returned[argument] or argument in aliased)
            if is_private and value in stages and argument in last and is_in_turn[value]:
                stage, reader = last[argument]
                if stage == stages[value] and (stage % 2 or reader in value.all_input_nodes):
                    yield value, argument

    def _is_computed(self, node: fx.Node) -> bool:
        return bool(self._schedule.stages.get(node, 0) % 2)

    def _result(self, node: fx.Node) -> fx.Node:
        is_as_traced = node.op == "placeholder" or self._is_computed(node)
        return self._value(node) if is_as_traced else self._exact(node)

    def _value(self, node: fx.Node) -> fx.Node:
        if node in self._values:
            return self._values[node]
        if self._is_computed(node):
            program = self._programs[self._schedule.stages[node]]
            with self._host.inserting_after(program.call):
                place = len(program.results)
                value = self._host.call_function(operator.getitem, (program.call, place))
            program.results.append(program.copies[node])
        elif node.op == "get_attr":
            self._attributes[node.name] = self._attribute(node)
            value = self._host.get_attr(node.name)
        else:
            value = self._call(node)
        self._values[node] = value
        return value

    def _attribute(self, node: fx.Node) -> Any:
        body = fallback.subgraph_of(node)
        is_region = any(x.target is torch.ops.higher_order.invoke_subgraph for x in node.users)
        if body is None or not (is_region or fallback.holds_ops_of_ours(body)):
            return operator.attrgetter(node.target)(self._module)
        # A region may be most of a model, and PyTorch cannot run every op of `preserved_ops`.
        graph = fx.Graph()
        results, structure = pytree.tree_flatten(graph.graph_copy(body.graph, {}))
        graph.output(results)
        run = WithFallback(fx.GraphModule(body, graph), self._compiler, is_strict=self._is_strict)
        return lambda *arguments: pytree.tree_unflatten(run(list(arguments)), structure)

    def _call(self, node: fx.Node) -> fx.Node:
        target = node.target
        if node in self._fallbacks:
            target = eager_ops.function_of(node)
        elif target is aten.view.default:
            # What is saved for the backward may have been given other strides since the trace.
            target = aten.reshape.default
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._exact)
        if node.target is auto_functionalized_v2:
            kwargs = {**kwargs, "_only_clone_these_bases": tuple(self._shared_bases(node))}
            kwargs |= self._moved_offsets(node)
        return self._host.call_function(target, args, kwargs)

    def _moved_offsets(self, node: fx.Node) -> dict[str, fx.Node]:
        """A view to mutate is given by its offset in a storage, where its base may have moved."""
        call, offsets = self._host.call_function, {}
        for name, offset in node.kwargs.items():
            place = node.kwargs.get(name.removesuffix("storage_offset") + "base_index")
            if name.endswith("_storage_offset") and place is not None:
                base = node.kwargs["_all_bases"][place]
                now = self._host.call_method("storage_offset", (self._exact(base),))
                moved = call(operator.sub, (now, self._number(example_of(base).storage_offset())))
                offsets[name] = call(operator.add, (fx.node.map_arg(offset, self._value), moved))
        return offsets

    def _shared_bases(self, node: fx.Node) -> Iterator[int]:
        """The places of the tensors that a mutating op must be given copies of."""
        bases = node.kwargs.get("_all_bases", ())
        owners = {x.args[1]: self._overwritten.get(x) for x in node.users}
        for n, base in enumerate(bases):
            is_scratch = self._is_computed(base) and len(base.users) == 1
            if not (is_scratch or owners.get(len(example_of(node)) - len(bases) + n) is base):
                yield n

    def _exact(self, node: fx.Node) -> fx.Node:
        """A program's results are dense, and PyTorch's kernels can disagree with its fake ones."""
        example, value = example_of(node), self._value(node)
        is_tensor = isinstance(example, Tensor) and fallback.is_strided(example)
        is_made = node.op != "get_attr" and node.target is not unpack and not viewed_by(node)
        is_pending = any(x.name.startswith("wait_tensor") for x in node.users)
        if not (is_tensor and is_made) or is_pending:
            return value
        if node not in self._exact_values:
            # PyTorch does not guard on an argument's offset.
            offset = None if node.op == "placeholder" else self._number(example.storage_offset())
            strides = [self._number(n) for n in example.stride()]
            if None not in strides:
                value = self._host.call_function(eager_ops.restrided, (value, strides, offset))
            self._exact_values[node] = value
        return self._exact_values[node]

    def _number(self, size: Any) -> fx.Node | int | None:
        expr = expression(size)
        if isinstance(expr, int):
            return expr
        if expr not in self._numbers:
            if not expr.free_symbols <= self._schedule.sources.keys():
                return None
            tracer = fx.proxy.GraphAppendingTracer(self._host)
            known = {x: fx.Proxy(self._symbol(x), tracer) for x in expr.free_symbols}
            self._numbers[expr] = sympy_interp(PythonReferenceAnalysis, known, expr).node
        return self._numbers[expr]

    def _symbol(self, symbol: Expr) -> fx.Node:
        if symbol not in self._numbers:
            node, method, arguments = self._schedule.sources[symbol]
            value = self._value(node)
            self._numbers[symbol] = (
                self._host.call_method(method, (value, *arguments)) if method else value
            )
        return self._numbers[symbol]

    def _add_program(self, stage: int, nodes: Sequence[fx.Node]) -> None:
        schedule, program = self._schedule, _Program()

        def copy(node: fx.Node) -> Any:
            if node not in program.copies:
                if schedule.stages.get(node, stage) == stage:
                    program.copies[node] = program.graph.node_copy(node, copy)
                else:
                    program.copies[node] = self._pass(node, program)
            return program.copies[node]

        for node in nodes:
            # A view can be what gives a symbol its value.
            for source in sorted(schedule.sources[x].node for x in schedule.symbols[node]):
                if source not in schedule.stages and not self._precedes(source, stage):
                    copy(source)
            copy(node)
        self._pass_symbols(program, stage)
        program.call = self._host.call_function(list, (program.arguments,))
        self._programs[stage] = program
        for value in filter(self._overwritten.__contains__, nodes):
            argument = program.copies[self._overwritten[value]]
            program.mutated.append(program.placeholders.index(argument))
            self._value(value)  # These are its first results.

    def _precedes(self, node: fx.Node, stage: int) -> bool:
        return all(self._schedule.stages[x] < stage for x in self._schedule.anchors[node])

    def _pass(self, node: fx.Node, program: _Program) -> Any:
        """What stands in `program` for a value of an earlier stage."""
        example = example_of(node)
        if not isinstance(example, (Tensor, *KINDS)):
            return example
        if has_open_sign(example):
            # As an argument it would be taken for a size. Read from a tensor, it is a value.
            held = self._host.call_function(torch.tensor, (self._value(node),), {"device": "cpu"})
            with FakeTensorMode():
                scalar = torch.empty((), dtype=torch.int64, device="cpu")
            given = program.placeholder(node.name, scalar, held)
            number = program.graph.call_function(aten._local_scalar_dense.default, (given,))
            number.meta["val"] = example
            return number
        if node in self._weights:
            program.weights.add(len(program.arguments))
        return program.placeholder(node.name, example, self._result(node))

    def _pass_symbols(self, program: _Program, stage: int) -> None:
        """Those that the program's sizes are made of, and that no argument has for a size."""
        schedule = self._schedule
        examples = list(map(example_of, program.placeholders))
        sizes = [n for x in examples for n in (x.shape if isinstance(x, Tensor) else [x])]
        given = {expression(n) for n in sizes if isinstance(n, torch.SymInt)}
        used = {symbol for node in program.copies for symbol in schedule.symbols[node]}
        for symbol in sorted(used - given, key=str):
            node, method, arguments = schedule.sources[symbol]
            example = getattr(example_of(node), method)(*arguments) if method else example_of(node)
            if self._precedes(node, stage) and not has_open_sign(example):
                program.placeholder(str(symbol), example, self._symbol(symbol))
