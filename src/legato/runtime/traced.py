"""A function as tracing leaves it, which is also what a saved program holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from legato._util.errors import ArgumentError
from legato.ir.dim import names_in
from legato.ir.graph import Graph
from legato.ops.core import pytrees
from legato.ops.core.definition import Definition
from legato.runtime.signature import Signature, Structures, owners_of


@dataclass(frozen=True)
class Traced:
    """A function's graph, with how its arguments and results are nested."""

    graph: Graph
    signature: Signature
    structures: Structures
    #: The parameters whose arrays are donated.
    donors: frozenset[str]
    results: pytrees.Structure
    #: What an imported model calls each result, or nothing.
    output_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if len(self.output_names) not in (0, len(self.graph.outputs)):
            raise ArgumentError(f"{len(self.graph.outputs)} results cannot be {self.output_names}")
        known = names_in(size for value in self.graph.inputs for size in value.type.shape)
        for node in self.graph.all_nodes():
            assert isinstance(node.op, Definition)
            known |= names_in([] if node.defines is None else [node.defines])
            for name in names_in(node.op.sizes_in(node.params)) - known:
                raise ArgumentError(
                    f"the size {name} is not an axis of any argument", source=node.source
                )

    @property
    def owners(self) -> Sequence[str]:
        """The parameter that each input belongs to."""
        return owners_of(self.structures)

    @property
    def donated(self) -> frozenset[int]:
        return frozenset(n for n, owner in enumerate(self.owners) if owner in self.donors)
