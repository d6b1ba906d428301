"""Deciding which ops share a kernel.

The graph is walked from its outputs. By the time a node is reached, every place where its result is
needed is known, as an index in some region. The node is then computed in those places, or computed
and stored by the first of them, or given a region of its own.
"""

import bisect
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Hashable, Iterable
from dataclasses import dataclass, replace

from legato._util.errors import CompileError
from legato.compiler.backend import VECTOR_BYTES, Backend, Implementation, Library, Template
from legato.compiler.fusion.cost_model import estimate, reason_to_store, summarize
from legato.compiler.fusion.elements import operand_reads, role
from legato.compiler.fusion.epilogues import ends_epilogue
from legato.compiler.fusion.followers import new_states
from legato.compiler.fusion.library_gemms import factors, library_for
from legato.compiler.fusion.regions import Access, ExternNode, Region, reduced_shape
from legato.compiler.fusion.strided import as_matrix, as_runs
from legato.ir import dim
from legato.ir.graph import Graph, Node, Value
from legato.loops.expr import TRUE
from legato.loops.index import iterate, points
from legato.ops.core.apply import constant_p
from legato.ops.core.conversion import cast_p
from legato.ops.core.markers import stored_p
from legato.ops.shape.views import reshape_p

# These bound one kernel's code, compile time and argument count, and our own recursion.
_MAX_DEPTH = 64
_MAX_READS = 300
_MAX_PLACES = 16
# Each reshape of a transpose can double an index expression. This is in characters.
_MAX_INDEX = 2000
# A reduction of this many elements gets a launch of its own, rather than wait for its reader behind
# more than so many GEMMs and templates.
_MIN_KEPT, _MAX_OVERTAKERS = 1 << 18, 1
_WOULD_WAIT = "its operand would have to be kept for it"


@dataclass(frozen=True)
class Fusion:
    """The regions and routed nodes of a graph, in running order."""

    units: list[Region | ExternNode]
    #: Reshapes that are only another name for their operand's buffer.
    aliases: dict[Value, Value]


def fuse(graph: Graph, backend: Backend, donated: Container[int]) -> Fusion:
    return _Fuser(graph, backend, donated).run()


class _Fuser:
    def __init__(self, graph: Graph, backend: Backend, donated: Container[int]) -> None:
        self.graph = graph
        self.new_states = new_states(graph, donated)
        self.backend, self.costs = backend, backend.costs
        opaque = (n for n in graph.nodes if role(n) == "opaque" and n.op is not constant_p)
        self.implementations = {n: None if n.subgraphs else backend.select(n) for n in opaque}
        templates = {
            node
            for node, implementation in self.implementations.items()
            if isinstance(implementation, Template) and not implementation.updates
        }
        self.chains = summarize(graph, templates)
        # For each value: where it is read, each with its depth below the region's root.
        self.accesses: defaultdict[Value, dict[Access, int]] = defaultdict(dict)
        # For each value that must be in memory: the first position that needs it there.
        self.pinned = dict.fromkeys(graph.outputs, len(graph.nodes))
        # For each value that an update or a loop would like to overwrite: the position of that.
        self.overwritten = {v: n for n, node in enumerate(graph.nodes) for v in _overwrites(node)}
        self.positions = {node: n for n, node in enumerate(graph.nodes)}
        self.extern_positions = [self.positions[node] for node in self.implementations]
        self.uses = graph.use_counts()
        self.units: dict[int, Region | ExternNode] = {}
        self.aliases: dict[Value, Value] = {}
        # The regions that were opened for a reduction, by its shape and axes.
        self.reductions: defaultdict[Hashable, list[tuple[Node, Region]]] = defaultdict(list)

    def run(self) -> Fusion:
        for position, node in reversed(list(enumerate(self.graph.nodes))):
            if node in self.implementations:
                self.route(node, position)
            elif role(node) != "opaque":
                self.place(node, position)
        return Fusion([self.units[position] for position in sorted(self.units)], self.aliases)

    def pin(self, value: Value, position: int) -> None:
        self.pinned[value] = min(position, self.pinned.get(value, position))

    def first_use(self, value: Value, accesses: Iterable[Access]) -> float:
        return min([self.pinned.get(value, math.inf), *(a.region.position for a in accesses)])

    def place(self, node: Node, position: int) -> None:
        value = node.output
        accesses = self.for_whole_rows(value, self.accesses.pop(value, {}))
        if node.op is reshape_p and value in self.pinned:
            self.aliases[value] = node.inputs[0]
            self.pin(node.inputs[0], self.pinned[value])
        elif reason := self.obstacle(node, accesses):
            host = self.storing_access(node, accesses) or self.sibling_access(node, accesses)
            if host is None:
                self.open_region(node, position, reason).needed = self.first_use(value, accesses)
                return
            others = [a for a in accesses if a.region is not host.region]
            host.region.needed = min(host.region.needed, self.first_use(value, others))
            host.region.also_stores.append((value, host.index))
            accesses = {host: 0} | {a: n for a, n in accesses.items() if a.region is host.region}
        for access, depth in accesses.items():
            self.compute(node, access, depth)

    def for_whole_rows(self, value: Value, accesses: dict[Access, int]) -> dict[Access, int]:
        """A row's reduction that parts of that row read, as in a concat, is one unmasked access."""
        length = self.chains[value].row_length
        unmasked = {replace(access, mask=TRUE) for access in accesses}
        if length is None or len(unmasked) != 1 or unmasked == accesses.keys():
            return accesses
        (access,) = unmasked
        if not access.row_split(value, length):
            return accesses
        access.region.unmasked.add(value)
        return {access: max(accesses.values())}

    def obstacle(self, node: Node, accesses: dict[Access, int]) -> str:
        """Why `node` cannot simply be computed wherever it is read, or ""."""
        value = node.output
        if value in self.pinned:
            result = self.pinned[value] == len(self.graph.nodes)
            return (
                "it is a result" if result else "a library call, update or loop needs it in memory"
            )
        if not accesses:
            return ""
        if node.op is stored_p:
            return "it is a table that many kernels read"
        if not _fits(node, accesses):
            return "the kernel that reads it is full"
        if role(node) == "update":
            return "it is written in place"
        if max(access.region.position for access in accesses) >= self.deadline(node):
            return "its operand is overwritten before it is used"
        if role(node) == "reduce":
            if self.would_wait(node, accesses):
                return _WOULD_WAIT
            return "" if _can_reduce(node, accesses) else "what reads it runs over other rows"
        rounded = self.rounded_templates(node)
        paired = rounded and all(x.pairs for x in rounded) and _partner(accesses, value)
        in_order = any(x.keeps_order for x in rounded)
        if rounded and not (paired or _is_one_map(accesses, value, in_order)):
            return "it rounds a template's wider result"
        repeats = all(x.region.kind == "load" and x.region.reuse > 1 for x in accesses)
        if (
            repeats
            and role(node) == "map"
            and ends_epilogue(value, self.uses, self.implementations)
        ):
            return "an epilogue computes it once, and a prologue would repeat that"
        for_templates = any(access.region.kind == "load" for access in accesses)
        if role(node) == "map" or (for_templates and self.chains[value].gathers):
            # What every one of these kernels reads anyway costs them nothing more.
            chain, regions = self.chains[value], {access.region for access in accesses}
            further = (
                v
                for v in chain.sources
                if not regions <= {a.region for a in self.accesses.get(v, ())}
            )
            return reason_to_store(
                value, replace(chain, sources=frozenset(further)), accesses, self.costs
            )
        return ""

    def would_wait(self, node: Node, accesses: Collection[Access]) -> bool:
        """Whether a large reduction's result alone is read, and only after other kernels.

        So it is with a bias's gradient, whose operand is in the cache now and dead soon after.
        """
        size, position = estimate(node.output.type.size), self.positions[node]
        following = bisect.bisect(self.extern_positions, position) + _MAX_OVERTAKERS
        if estimate(node.inputs[0].type.size) < _MIN_KEPT or following >= len(
            self.extern_positions
        ):
            return False
        return all(
            x.position > self.extern_positions[following] and estimate(points(x.rows)) <= size
            for x in (access.region for access in accesses)
        )

    def rounded_templates(self, node: Node) -> list[Template]:
        """Those of whose results `node` is the cast that makes an elementwise function narrower."""
        if node.op is not cast_p or self.chains[node.output].after_reduction:
            return []
        type = node.output.type
        return [
            template
            for source in self.chains[node.output].sources
            if source.node
            and isinstance(template := self.implementations.get(source.node), Template)
            if source.type.dtype.itemsize > type.dtype.itemsize
            and dim.same(source.type.size, type.size)
        ]

    def deadline(self, node: Node) -> int:
        """The position by which computing `node` saves copying a larger operand."""
        size = estimate(node.output.type.size)
        larger = (value for value in node.inputs if estimate(value.type.size) > size)
        never = len(self.graph.nodes)
        return min((self.overwritten.get(value, never) for value in larger), default=never)

    def storing_access(self, node: Node, accesses: dict[Access, int]) -> Access | None:
        """An access at which the first kernel to read `node` could store it for the others."""
        value = node.output
        if not accesses or role(node) == "update" or node.op is stored_p:
            return None
        if role(node) == "reduce" and self.would_wait(node, accesses):
            return None
        first = min(accesses, key=lambda access: access.region.position)
        # A map stores faster than a sum down the columns does.
        if first.region.unfused == _WOULD_WAIT and estimate(value.type.size) >= _MIN_KEPT:
            return None
        own = {a: depth for a, depth in accesses.items() if a.region is first.region}
        # A template's epilogue can store it, and can also be a map that does so in the same layout.
        if self.chains[value].after_template and not _is_one_map(own, value, in_order=True):
            return None
        later = self.first_use(value, (a for a in accesses if a not in own))
        if min(self.deadline(node), later) <= first.region.position:
            return None
        if not _fits(node, own) or (role(node) == "reduce" and not _can_reduce(node, own)):
            return None
        chain = self.chains[value]
        if chain.spread_length is not None and not first.runs_along(value, chain.spread_length):
            return None
        if all(access.can_store(value) for access in own):
            return first
        # A value of each row can be stored once the region is cut into those rows.
        split = (
            len(own) == 1
            and chain.row_length is not None
            and first.row_split(value, chain.row_length)
        )
        if not split:
            return None
        first.region.rows, first.region.columns = split
        return first

    def sibling_access(self, node: Node, accesses: dict[Access, int]) -> Access | None:
        """A place in a later kernel that reduces alike an array that this one reads."""
        if role(node) != "reduce":
            return None
        value, sources = node.output, self.chains[node.inputs[0]].sources
        needed = min(self.deadline(node), self.first_use(value, accesses))
        for other, region in reversed(self.reductions[_reduction_kind(node)]):
            access = Access(region, region.index, TRUE)
            shares = not sources.isdisjoint(self.chains[other.inputs[0]].sources)
            if region.position < needed and shares and _fits(node, {access: 0}):
                return access
        return None

    def open_region(self, node: Node, position: int, reason: str) -> Region:
        updating = role(node) == "update"
        if updating:
            self.pin(node.inputs[0], position)
        shape = (node.inputs[1] if updating else node.output).type.shape
        region = self.units[position] = Region.over("loops", position, node.output, shape)
        region.unfused = reason
        if role(node) == "reduce":
            self.reductions[_reduction_kind(node)].append((node, region))
        self.compute(node, Access(region, region.index, TRUE), 0)
        return region

    def compute(self, node: Node, access: Access, depth: int) -> None:
        """Make `node` part of the access's region, and note where that reads its operands."""
        region = access.region
        if role(node) == "reduce" and not region.columns:
            extents = reduced_shape(node)
            split = access.row_split(node.output, dim.product(extents))
            region.rows, columns = split or (region.rows, ())
            region.columns = columns or iterate(extents, "j")[0]
        region.computed.add(node.output)
        for value, index, mask in operand_reads(node, access.index, access.mask, region.columns):
            region.reads += 1
            region.operands.add(value)
            places, place = self.accesses[value], Access(region, index, mask)
            places[place] = max(depth + 1, places.get(place, 0))

    def route(self, node: Node, position: int) -> None:
        implementation = self.implementations[node]
        if isinstance(implementation, Template):
            self.route_template(node, position, implementation)
        else:
            self.route_unfused(node, position, implementation)

    def route_unfused(
        self, node: Node, position: int, implementation: Implementation | None
    ) -> None:
        operands = list(node.inputs)
        if isinstance(implementation, Library):
            least = implementation.min_overlapping_bytes
            operands[:2] = (as_matrix(x, least)[0] for x in factors(node))
        elif implementation is None and not node.subgraphs:
            raise CompileError(f"this device has no kernel for {node.op.name}", source=node.source)
        for value in operands:
            self.pin(value, position)
        self.units[position] = ExternNode(node, position, implementation)

    def route_template(self, node: Node, position: int, template: Template) -> None:
        if template.keeps_result:
            self.store_in_first_reader(node)
        places = self.accesses[node.outputs[0]]
        if partner := _partner(places, node.outputs[0]) if template.pairs else None:
            del places[partner]
        readers: dict[Value, Access] = {}
        if not template.updates:
            readers, position = self.sole_readers(node, position, partner, template.flips)
        if not readers and (library := library_for(node, self.backend)):
            self.route_unfused(node, position, library)
            return
        results = []
        for value in node.outputs:
            if value in readers:
                results.append(readers[value])
                del self.units[readers[value].region.position]
                for target in _overwritten_by(readers[value].region):
                    self.pin(target, position)
            else:
                store = Region.over("store", position, value, value.type.shape)
                results.append(Access(store, store.index, TRUE))
            results[-1].region.kind, results[-1].region.position = "store", position

        loads: list[Region | None] = []
        for number, (operand, reuse) in enumerate(zip(node.inputs, template.reuse, strict=True)):
            load = None
            if template.updates and not number:
                self.pin(operand, position)
            elif number in template.copied:
                self.pin(as_runs(operand)[0], position)
            else:
                load = Region.over("load", position, operand, operand.type.shape)
                load.reuse = reuse
                self.accesses[operand][Access(load, load.index, TRUE)] = 0
            loads.append(load)
        partner = partner if readers else None
        unit = ExternNode(node, position, template, tuple(loads), tuple(results), partner)
        self.units[position] = unit

    def store_in_first_reader(self, node: Node) -> None:
        """Leave a template's result one reader, if the first can store it for all the others."""
        value, places = node.output, self.accesses[node.output]
        if len(places) + (value in self.pinned) < 2:
            return
        first, *others = sorted(places, key=lambda access: access.region.position)
        region, later = first.region, self.first_use(value, others)
        fuses = _maps_each_element(first, value, None) and not _overwritten_by(region)
        if fuses and region.position < later and self.new_states.isdisjoint(region.computed):
            region.also_stores.append((value, first.index))
            region.needed = min(region.needed, later)
            self.accesses[value] = {first: 0}
            self.pinned.pop(value, None)

    def sole_readers(
        self, node: Node, position: int, partner: Access | None, flips: bool
    ) -> tuple[dict[Value, Access], int]:
        """The maps that can become the store functors of a template, and where it then runs.

        That is where the last of them would have, and nothing may need any result before. A map
        that comes too late for that is moved up, if it can be.
        """
        accesses = {value: list(self.accesses.pop(value, {})) for value in node.outputs}
        sources = {source for value in node.inputs for source in self.chains[value].sources}
        sharers = Counter(access.region for places in accesses.values() for access in places)
        readers = {
            value: places[0]
            for value, places in accesses.items()
            if value not in self.pinned and len(places) == 1 and sharers[places[0].region] == 1
            if _maps_each_element(places[0].forwards(value) if flips else places[0], value, partner)
            and not self.updates(places[0].region, sources)
            and self.new_states.isdisjoint(places[0].region.computed)
        }
        needed = min(
            readers[value].region.needed if value in readers else self.first_use(value, places)
            for value, places in accesses.items()
        )
        timely = {v: access for v, access in readers.items() if access.region.position < needed}
        moved = {v: x for v, x in readers.items() if self.can_move_up(x.region, v, position)}
        return timely | moved, max([position, *(x.region.position for x in timely.values())])

    def can_move_up(self, region: Region, result: Value, position: int) -> bool:
        """Whether all that it loads but `result` precedes `position`, and what it overwrites has
        no other reader.
        """
        targets = _overwritten_by(region)
        loaded = (value.node for value in {*region.operands, *targets} - region.computed - {result})
        is_ready = all(not x or x.op is constant_p or self.positions[x] < position for x in loaded)
        return is_ready and all(self.uses[target] == 1 for target in targets)

    def updates(self, region: Region, values: Collection[Value]) -> bool:
        """Whether `region` writes over one of `values`. A kernel that read it would need a copy."""
        return any(not self.chains[x].sources.isdisjoint(values) for x in _overwritten_by(region))


def _maps_each_element(access: Access, value: Value, partner: Access | None) -> bool:
    region = access.region
    plain = region.kind == "loops" and not region.columns
    return plain and (partner or access.covers(value, region.rows)) is not None


def _partner(places: Collection[Access], value: Value) -> Access | None:
    """If one map reads the two halves of each row side by side, its access to the second."""
    half = value.type.shape[-1] // 2
    if len(places) != 2 or not dim.same(half % (VECTOR_BYTES // 2) + value.type.shape[-1] % 2, 0):
        return None
    for first, second in itertools.permutations(places):
        beside = (*first.index[:-1], first.index[-1] + half)
        is_alike = first.region is second.region and first.mask is second.mask
        if (
            is_alike
            and dim.same_shape(second.index, beside)
            and first.covers_half(value) is not None
        ):
            return second
    return None


def _is_one_map(accesses: Collection[Access], value: Value, in_order: bool) -> bool:
    """Whether they could be in the epilogue of a template that gives `value`.

    With `in_order` they may not transpose it.
    """
    return len(accesses) == 1 and all(
        _maps_each_element(x, value, None)
        and not _overwritten_by(x.region)
        and (not in_order or x.covers(value, x.region.rows) == x.region.rows)
        for x in accesses
    )


def _reduction_kind(node: Node) -> Hashable:
    return tuple(map(dim.key, node.inputs[0].type.shape)), node.params["axes"]


def _overwrites(node: Node) -> tuple[Value, ...]:
    return node.inputs[: 1 if role(node) == "update" else node.params.get("carried", 0)]


def _overwritten_by(region: Region) -> tuple[Value, ...]:
    return _overwrites(region.root.node) if region.root.node else ()


def _fits(node: Node, accesses: dict[Access, int]) -> bool:
    places = Counter(access.region for access in accesses)
    return not node.inputs or (
        max(accesses.values()) < _MAX_DEPTH
        and all(sum(len(dim.key(i)) for i in access.index) <= _MAX_INDEX for access in accesses)
        and all(
            count <= _MAX_PLACES and region.reads + count * len(node.inputs) <= _MAX_READS
            for region, count in places.items()
        )
    )


def _can_reduce(node: Node, accesses: Collection[Access]) -> bool:
    length = dim.product(reduced_shape(node))
    return len(accesses) == 1 and all(a.row_split(node.output, length) for a in accesses)
