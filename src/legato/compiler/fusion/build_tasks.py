"""Turning fusion's regions into tasks, by substituting producers into their consumers."""

from collections.abc import Container, Hashable, Iterable
from dataclasses import replace
from typing import Any

from legato._util.source import Source
from legato.compiler.backend import Backend, Library, Template
from legato.compiler.fusion.elements import element, is_literal, op_names, role
from legato.compiler.fusion.fuse import fuse
from legato.compiler.fusion.library_gemms import factors
from legato.compiler.fusion.merge_reductions import merge_reductions
from legato.compiler.fusion.merge_small_kernels import bundles, side_by_side
from legato.compiler.fusion.nest_tasks import store_repeated
from legato.compiler.fusion.regions import Access, ExternNode, Region, first_half
from legato.compiler.fusion.split_reductions import split_reductions
from legato.compiler.fusion.strided import as_matrix, as_runs
from legato.compiler.fusion.tasks import (
    PARTNER,
    RESULT,
    Block,
    Choose,
    GemmCall,
    Job,
    Origin,
    Repeat,
    Task,
    TemplateCall,
    UnfusedCall,
    input_slot,
    output_slot,
)
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, Value
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Expr
from legato.loops.index import Index, flatten, iterate, reshape_index
from legato.loops.nest import Nest, Store
from legato.ops.control.while_cond import while_p
from legato.ops.core.apply import constant_p, operands_by_name
from legato.ops.core.tracing import types_of
from legato.ops.linalg.matmul import gemm_p


def fuse_into_tasks(
    graph: Graph, backend: Backend, repeated: bool = False, donated: Container[int] = ()
) -> Block:
    fusion = fuse(graph, backend, donated)
    owners: dict[Value, Value] = {}
    for node in graph.nodes:
        for value in node.outputs:
            if value in fusion.aliases:
                owners[value] = owners.get(fusion.aliases[value], fusion.aliases[value])

    tasks = [_TaskWriter(owners, backend).write(unit) for unit in fusion.units]
    if repeated:
        tasks = [
            _TaskWriter(owners, backend).bundle([fusion.units[n] for n in run])
            if len(run) > 1
            else tasks[run[0]]
            for run in bundles(tasks, backend.costs)
        ]
    outputs = tuple(owners.get(value, value) for value in graph.outputs)
    if not repeated:
        tasks, outputs = store_repeated(tasks, outputs)
    tasks = split_reductions(merge_reductions(tasks, outputs, backend), backend)
    buffered = (n for n in graph.nodes if n.op is constant_p and not is_literal(n))
    constants = {node.output: node.params["data"] for node in buffered}
    return Block(graph.inputs, constants, tuple(tasks), outputs)


class _TaskWriter:
    """Builds one task, numbering the buffers as it meets them."""

    def __init__(self, owners: dict[Value, Value], backend: Backend) -> None:
        self.owners = owners
        self.backend = backend
        self.reads: dict[Value, int] = {}
        self.writes: list[Value] = []
        self.starts_as: dict[Value, Value] = {}
        self.nodes: dict[Node, None] = {}
        self.checks: dict[tuple[str, Source | None], None] = {}
        self.known: dict[Hashable, Expr] = {}

    def buffers(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(self.owners.get(value, value) for value in values)

    def write(self, unit: Region | ExternNode) -> Task:
        if isinstance(unit, Region):
            return self.finish(Nest(unit.rows, unit.columns, self.stores(unit)), unit.unfused)
        if isinstance(unit.implementation, Template):
            return self.template(unit, unit.implementation)
        if isinstance(unit.implementation, Library):
            return self.gemm(unit.node, unit.implementation)
        return self.dense(unit.node) if unit.implementation else self.control(unit.node)

    def bundle(self, units: Iterable[Region | ExternNode]) -> Task:
        regions = [unit for unit in units if isinstance(unit, Region)]
        nests = [Nest(region.rows, region.columns, self.stores(region)) for region in regions]
        task = self.finish(side_by_side(nests), regions[-1].unfused)
        assert isinstance(task.work, Job)
        return replace(task, work=replace(task.work, bundled=True))

    def read(self, region: Region, value: Value, index: Index, mask: Expr) -> Expr:
        mask = TRUE if value in region.unmasked else mask
        key = (region, value, index, mask)
        if key not in self.known:
            if value.node and value in region.computed and role(value.node) != "update":
                self.known[key] = self.compute(region, value.node, index, mask)
            else:
                self.known[key] = self.load(value, flatten(index, value.type.shape), mask)
        return self.known[key]

    def load(self, value: Value, offset: Size, mask: Expr = TRUE) -> Expr:
        (owner,) = self.buffers([value])
        slot = input_slot(self.reads.setdefault(owner, len(self.reads)), owner.type)
        return ex.load(slot, offset, mask)

    def compute(self, region: Region, node: Node, index: Index, mask: Expr) -> Any:
        result = element(
            node,
            index,
            mask,
            region.columns,
            lambda *place: self.read(region, *place),
            lambda message: self.checks.setdefault((message, node.source)),
        )
        self.nodes.setdefault(node)
        return result

    def stores(self, region: Region) -> tuple[Store, ...]:
        stores = []
        for value, index in [*reversed(region.also_stores), (region.root, region.index)]:
            slot, mask = output_slot(len(self.writes), value.type), TRUE
            self.writes.append(value)
            if value.node and role(value.node) == "update":
                index, mask, content = self.compute(region, value.node, index, TRUE)
                (self.starts_as[value],) = self.buffers(value.node.inputs[:1])
            else:
                content = self.read(region, value, index, TRUE)
            stores.append(Store(slot, flatten(index, value.type.shape), content, mask))
        return tuple(stores)

    def template(self, unit: ExternNode, template: Template) -> Task:
        node = unit.node
        if template.updates:
            (self.starts_as[node.output],) = self.buffers(node.inputs[:1])
        loads = (TRUE,) * template.updates + tuple(
            self.read(load, value, load.index, TRUE) if load else self.load(*as_runs(value))
            for value, load in list(zip(node.inputs, unit.loads, strict=True))[template.updates :]
        )
        self.nodes.setdefault(node)
        stores = tuple(
            self.result_stores(value, access, unit.partner)
            for value, access in zip(node.outputs, unit.results, strict=True)
        )
        operands, results = tuple(types_of(node.inputs)), tuple(types_of(node.outputs))
        results = tuple(map(first_half, results)) if unit.partner else results
        params = tuple(node.params.items())
        call = TemplateCall(template, params, operands, results, loads, stores, bool(unit.partner))
        return self.finish(call, unit.results[0].region.unfused, node)

    def result_stores(
        self, value: Value, access: Access, partner: Access | None
    ) -> tuple[Store, ...]:
        region, type = access.region, first_half(value.type) if partner else value.type
        for name, place in ((RESULT, access), (PARTNER, partner)):
            if place:
                result = ex.cast(ex.named(name, dtypes.widened(type.dtype)), type.dtype)
                self.known[region, value, place.index, TRUE] = result
        # The stores are over the consumer's variables. Express those in the template's.
        nest = Nest(region.rows, (), self.stores(region))
        if reversals := access.reversals(value):
            nest, access = nest.substitute(reversals, region.rows, ()), access.forwards(value)
        order = (access.covers_half(value) if partner else access.covers(value, region.rows)) or ()
        rows, index = iterate(type.shape, "i")
        parts = reshape_index(index, type.shape, tuple(v.extent for v in order))
        return nest.substitute(dict(zip(order, parts, strict=True)), rows, ()).stores

    def finish(self, work: Nest | TemplateCall, unfused: str, main: Node | None = None) -> Task:
        nodes = list(self.nodes)
        values = [
            *self.reads,
            *(value for node in nodes for value in (*node.inputs, *node.outputs)),
        ]
        job = Job(
            work,
            tuple(value.type for value in self.reads),
            tuple(value.type for value in self.writes),
            tuple(dict.fromkeys(value.type.size for value in values)),
            bool(self.checks),
        )
        working = [node for node in nodes if role(node) != "view"] or nodes
        origin = Origin(
            tuple(dict.fromkeys(name for node in working for name in op_names(node))),
            (main or working[-1]).source,
            tuple(self.checks),
            unfused,
        )
        return Task(job, tuple(self.reads), tuple(self.writes), origin, self.starts_as)

    def gemm(self, node: Node, library: Library) -> Task:
        matrices = factors(node)
        (left, a), (right, b) = (as_matrix(x, library.min_overlapping_bytes) for x in matrices)
        given = operands_by_name(gemm_p, node.inputs, node.params) if node.op is gemm_p else {}
        extras = {name: given.get(name) is not None for name in ("bias", "residual")}
        *batch, m, n = node.output.type.shape
        call = GemmCall(
            dim.product(batch),
            m,
            n,
            matrices[0].type.shape[-1],
            a,
            b,
            tf32=node.params.get("tf32", False),
            **extras,
        )
        reads = self.buffers([left, right, *node.inputs[2:]])
        job = Job(call, tuple(value.type for value in reads), (node.output.type,))
        ops = ("matmul", *(name for name, present in extras.items() if present))
        return Task(job, reads, node.outputs, Origin(ops, node.source))

    def dense(self, node: Node) -> Task:
        inputs, outputs = tuple(types_of(node.inputs)), tuple(types_of(node.outputs))
        call = UnfusedCall(node.op, tuple(node.params.items()))
        job = Job(call, inputs, outputs, tuple(type.size for type in inputs + outputs))
        return Task(
            job, self.buffers(node.inputs), node.outputs, Origin((node.op.name,), node.source)
        )

    def control(self, node: Node) -> Task:
        blocks = {
            name: fuse_into_tasks(sub, self.backend, node.op is while_p)
            for name, sub in node.subgraphs.items()
        }
        operands = self.buffers(node.inputs)
        origin = Origin((node.op.name,), node.source)
        if node.op is not while_p:
            return Task(Choose(**blocks), operands, node.outputs, origin)
        carries = dict(zip(node.outputs, operands, strict=False))
        return Task(Repeat(**blocks), operands[len(carries) :], node.outputs, origin, carries)
