"""The cost model of fusion: when computing a value again beats storing it."""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, replace

from legato.compiler.backend import Costs
from legato.compiler.fusion.elements import is_literal, role
from legato.compiler.fusion.regions import Access, Region, reduced_shape
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, Value
from legato.loops.index import flatten, points
from legato.ops.core.definition import Primitive
from legato.ops.indexing.gather import take_p

# What a dynamic size is taken to be, within its bounds, where only rough sizes matter.
_TYPICAL_SIZE = 1024
# A kernel that waits for memory has time for this many more instructions at each point.
_FREE_INSTRUCTIONS = 6
# A value with several uses is expected to be computed at each if it takes no more than this.
_CHEAP_INSTRUCTIONS = 48
# What a gather costs a template, beyond its arithmetic.
_GATHER_INSTRUCTIONS = 16
# An operand this many times smaller than the result costs nothing to read again.
_SMALL = 16
# A chain that reads more arrays than this is taken to be stored somewhere. Without a bound, compile
# time would grow with the square of a backward pass's length.
_MAX_SOURCES = 32


def typical_sizes(sizes: Iterable[Size], typical: int = _TYPICAL_SIZE) -> dict[str, int]:
    """For each name in `sizes`, the nearest value to `typical` that it may have."""
    symbols = (atom for size in sizes for atom in dim.atoms(size) if isinstance(atom, dim.Symbol))
    return {
        s.name: int(min(max(-(-typical // s.multiple_of), s.low), s.high)) * s.multiple_of
        for s in symbols
    }


def estimate(size: Size) -> int:
    if isinstance(size, int):
        return max(size, 0)
    return max(dim.evaluate(size, typical_sizes([size])), 0)


@dataclass(frozen=True)
class Chain:
    """What computing one element of a value takes, back to the values that are likely in memory."""

    instructions: int = 0
    #: Those values, scalars aside.
    sources: frozenset[Value] = frozenset()
    #: A reduction that it follows, or whether it follows a template. The kernel of either could
    #: store it at no extra launch.
    after_reduction: Node | None = None
    after_template: bool = False
    #: Whether it follows a map that is likely to be stored, in whose place it could be.
    after_stored: bool = False
    #: If it is a function of one reduction's result alone, that reduction's length.
    row_length: Size | None = None
    #: If it spreads a reduction's result back over the rows that were reduced, their length.
    spread_length: Size | None = None
    #: Whether it gathers, which a template cannot do with wide loads or ahead of time.
    gathers: bool = False

    def reads_more_than(self, value: Value) -> bool:
        """Whether it reads several arrays, and clearly more bytes than `value` has."""
        own = estimate(value.type.nbytes)
        large = [n for n in (estimate(v.type.nbytes) for v in self.sources) if n * _SMALL > own]
        return len(large) > 1 and sum(large) > own


def summarize(graph: Graph, templates: Container[Node]) -> dict[Value, Chain]:
    uses = graph.use_counts()
    chains = {value: _leaf(value) for value in graph.inputs}
    for node in graph.nodes:
        if role(node) in ("view", "map"):
            chains[node.output] = _extend(node, chains, uses)
        elif role(node) == "reduce":
            length = dim.product(reduced_shape(node))
            chains[node.output] = replace(
                _leaf(node.output), after_reduction=node, row_length=length
            )
        else:
            chains.update(
                {v: replace(_leaf(v), after_template=node in templates) for v in node.outputs}
            )
    return chains


def _leaf(value: Value) -> Chain:
    return Chain(1, frozenset(() if dim.same(value.type.size, 1) else [value]))


def _extend(node: Node, chains: Mapping[Value, Chain], uses: Mapping[Value, int]) -> Chain:
    assert isinstance(node.op, Primitive)
    size = node.output.type.size
    operands = [value for value in dict.fromkeys(node.inputs) if not is_literal(value.node)]

    def as_operand(value: Value) -> Chain:
        chain = chains[value]
        if chain.gathers and estimate(value.type.size) * 2 <= estimate(size):
            # If it matters, this is stored before it is broadcast.
            return replace(chain, instructions=1, gathers=False)
        if uses[value] == 1:
            return chain
        cheap = chain.instructions <= _CHEAP_INSTRUCTIONS and not chain.reads_more_than(value)
        return (
            replace(chain, instructions=1)
            if cheap
            else replace(_leaf(value), after_stored=bool(value.node and role(value.node) == "map"))
        )

    own = [as_operand(value) for value in operands]
    alike = [chains[v] for v in operands if dim.same(v.type.size, size)]
    spread = [chain.spread_length for chain in alike]
    for value in operands:
        length = chains[value].row_length
        spread.append(
            length if length is not None and dim.same(length * value.type.size, size) else None
        )
    sources = frozenset().union(*(chain.sources for chain in own))
    return Chain(
        node.op.cost + sum(chain.instructions for chain in own),
        sources if len(sources) <= _MAX_SOURCES else _leaf(node.output).sources,
        next(filter(None, (chains[value].after_reduction for value in operands)), None),
        any(chain.after_template for chain in alike),
        any(chain.after_stored for chain in own),
        next((chain.row_length for chain in alike if chain.row_length is not None), None),
        next((length for length in spread if length is not None), None),
        node.op is take_p or any(chain.gathers for chain in own),
    )


def reason_to_store(value: Value, chain: Chain, accesses: Collection[Access], costs: Costs) -> str:
    """Why an elementwise value should be stored rather than computed where it is used, or ""."""
    regions = {access.region for access in accesses}
    if len(regions) > 1 and chain.reads_more_than(value):
        return f"{len(regions)} kernels would each read its {len(chain.sources)} operands"
    length = chain.row_length if len(regions) == 1 else None
    if length is not None and all(access.row_split(value, length) for access in accesses):
        return ""
    size = estimate(value.type.size)
    evaluations = sum(_evaluations(value, access) for access in accesses)
    instructions, storing = chain.instructions, 2 * size * value.type.dtype.itemsize * costs.byte
    if any(region.kind == "load" for region in regions):
        instructions += _GATHER_INSTRUCTIONS * chain.gathers
        if sum(estimate(x.type.nbytes) for x in chain.sources) * 2 <= estimate(value.type.nbytes):
            # Each template would read all of it, in place of its smaller sources.
            storing *= (1 + len(regions)) / 2
    instead = chain.after_stored and all(region.kind == "load" for region in regions)
    splits_a_row = chain.after_reduction and _could_reduce(regions, chain.after_reduction)
    if splits_a_row or not (chain.after_reduction or chain.after_template or instead):
        instructions -= _FREE_INSTRUCTIONS
        storing += costs.launch
    if max(evaluations - size, 0) * instructions <= storing:
        return ""
    return f"each element would be computed {evaluations / max(size, 1):.3g} times"


def _could_reduce(regions: Collection[Region], node: Node) -> bool:
    """Whether they are one map over the rows that `node` reduces, which then needs no kernel."""
    return len(regions) == 1 and all(
        region.kind == "loops"
        and region.rows
        and not region.columns
        and dim.same(region.rows[-1].extent, dim.product(reduced_shape(node)))
        and dim.same(points(region.rows), node.inputs[0].type.size)
        for region in regions
    )


def _evaluations(value: Value, access: Access) -> float:
    region = access.region
    per_row = dim.variables(flatten(access.index, value.type.shape)).isdisjoint(region.columns)
    return region.reuse * estimate(points(region.rows if per_row else region.rows + region.columns))
