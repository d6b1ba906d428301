"""The cost model of fusion: when computing a value again beats storing it."""

from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass

from legato.compiler.backend import Costs
from legato.compiler.elements import is_literal, role
from legato.compiler.regions import Access, reduced_shape
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Graph, Node, Value
from legato.loops.index import flatten, points
from legato.ops.definition import Primitive

# What a dynamic size is taken to be, within its bounds, where only rough sizes matter.
_TYPICAL_SIZE = 1024
# A kernel that waits for memory has time for this many more instructions at each point.
_FREE_INSTRUCTIONS = 6


def typical_sizes(sizes: Iterable[Size]) -> dict[str, int]:
    """A typical value for each name in `sizes`."""
    symbols = (atom for size in sizes for atom in dim.atoms(size) if isinstance(atom, dim.Symbol))
    return {
        s.name: int(min(max(-(-_TYPICAL_SIZE // s.multiple_of), s.low), s.high)) * s.multiple_of
        for s in symbols
    }


def estimate(size: Size) -> int:
    return max(dim.evaluate(size, typical_sizes([size])), 0)


@dataclass(frozen=True)
class Chain:
    """What computing one element of a value takes, back to the values that have other uses."""

    instructions: int = 0
    #: How many arrays it reads, scalars aside.
    arrays: int = 0
    #: Whether it follows a reduction or a template, whose kernel could store it at no extra launch.
    after_reduction: bool = False
    after_template: bool = False
    #: If it is a function of one reduction's result alone, that reduction's length.
    row_length: Size | None = None


def summarize(graph: Graph, templates: Container[Node]) -> dict[Value, Chain]:
    uses = graph.use_counts()
    chains = {value: _leaf(value) for value in graph.inputs}
    for node in graph.nodes:
        if role(node) in ("view", "map"):
            chains[node.output] = _extend(node, chains, uses)
        elif role(node) == "reduce":
            length = dim.product(reduced_shape(node))
            chains[node.output] = _leaf(node.output, after_reduction=True, row_length=length)
        else:
            chains.update({v: _leaf(v, after_template=node in templates) for v in node.outputs})
    return chains


def _leaf(
    value: Value,
    *,
    after_reduction: bool = False,
    after_template: bool = False,
    row_length: Size | None = None,
) -> Chain:
    return Chain(
        1, int(not dim.same(value.type.size, 1)), after_reduction, after_template, row_length
    )


def _extend(node: Node, chains: Mapping[Value, Chain], uses: Mapping[Value, int]) -> Chain:
    assert isinstance(node.op, Primitive)
    operands = [value for value in dict.fromkeys(node.inputs) if not is_literal(value.node)]
    own = [chains[value] if uses[value] == 1 else _leaf(value) for value in operands]
    alike = [chains[v] for v in operands if dim.same(v.type.size, node.output.type.size)]
    return Chain(
        node.op.cost + sum(chain.instructions for chain in own),
        sum(chain.arrays for chain in own),
        any(chains[value].after_reduction for value in operands),
        any(chain.after_template for chain in alike),
        next((chain.row_length for chain in alike if chain.row_length is not None), None),
    )


def reason_to_store(value: Value, chain: Chain, accesses: Collection[Access], costs: Costs) -> str:
    """Why an elementwise value should be stored rather than computed where it is used, or ""."""
    regions = {access.region for access in accesses}
    if len(regions) > 1 and chain.arrays > 1:
        return f"{len(regions)} kernels would each read its {chain.arrays} operands"
    length = chain.row_length if len(regions) == 1 else None
    if length is not None and all(access.row_split(value, length) for access in accesses):
        return ""
    size = estimate(value.type.size)
    evaluations = sum(_evaluations(value, access) for access in accesses)
    instructions, storing = chain.instructions, 2 * size * value.type.dtype.itemsize * costs.byte
    if not (chain.after_reduction or chain.after_template):
        instructions -= _FREE_INSTRUCTIONS
        storing += costs.launch
    if max(evaluations - size, 0) * instructions <= storing:
        return ""
    return f"each element would be computed {evaluations / max(size, 1):.3g} times"


def _evaluations(value: Value, access: Access) -> float:
    region = access.region
    per_row = dim.variables(flatten(access.index, value.type.shape)).isdisjoint(region.columns)
    return region.reuse * estimate(points(region.rows if per_row else region.rows + region.columns))
