"""What the compiler asks of a backend."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from legato.ir.dim import Size
from legato.ir.graph import Node
from legato.loops.nest import Nest

if TYPE_CHECKING:
    from legato.compiler.fusion.tasks import Job
    from legato.compiler.plan import Step


#: The size of a vector that a template copies.
VECTOR_BYTES = 16
Yields: TypeAlias = Literal["never", "to an epilogue", "always"]


@dataclass(frozen=True)
class Costs:
    """What fusion weighs recomputation against, in arithmetic instructions."""

    launch: float
    byte: float
    #: From this many elements, a map that transposes a reduction's operand is worth its launch.
    min_transposed: float = math.inf
    #: A map of up to this many points may be asked for `Job.loads_first`, which saves a copy.
    max_loads_first: int = 0


@dataclass(frozen=True)
class Splitting:
    """A nest with one column variable, and what cutting its rows into pieces would take."""

    nest: Nest
    #: Whether neighbouring rows, not columns, are neighbours in memory.
    across: bool
    #: How many times the pieces are read for the reductions, each with a launch to combine them.
    rounds: int
    #: Whether a last launch reads them for the stores.
    stores_elements: bool
    #: Whether the first round makes two passes over each piece.
    online: bool
    #: The length of the innermost of the axes that the column variable stands for.
    run: Size


@dataclass(frozen=True)
class Template:
    """A hand-written kernel that reads and writes through generated functors.

    It must call a result's store functor exactly once for each element.
    """

    name: str
    #: For each operand, how many times the kernel loads each element.
    reuse: tuple[float, ...]
    #: The operands that it copies straight from memory, in aligned vectors along their last axis.
    #: Only strided views fuse into those.
    copied: tuple[int, ...] = ()
    #: Pairs of an operand and a result of its shape, each element of which it stores only when it
    #: has finished with that of the operand.
    in_place: tuple[tuple[int, int], ...] = ()
    #: Whether a store functor may take an element of each half of a row together, as a GLU does.
    pairs: bool = False
    #: Whether a store functor is worth having where it must also store the result for others.
    keeps_result: bool = False
    #: Whether a kernel that transposes its rounded result is quicker than a functor that does.
    keeps_order: bool = False
    #: Whether its only result starts as its first operand, and it changes that buffer directly.
    #: Nothing fuses into either.
    updates: bool = False
    #: Whether a store functor may reverse axes.
    flips: bool = False
    #: Whether it runs a whole loop. It then gets a workspace, and the flag that stops loops.
    persistent: bool = False


@dataclass(frozen=True)
class Library:
    """A GEMM by the backend's BLAS, which takes strided matrices in memory."""

    #: Whether one wide GEMM, in place of several, is worth a joined copy of their weights.
    joins: bool = False
    #: The matrices of a batch may overlap, as broadcast ones do, only if each has this many bytes.
    min_overlapping_bytes: int = 0
    #: When the backend's own GEMM is to take its place.
    yields: Yields = "never"
    #: Whether a pointwise convolution is to take its place.
    yields_to_conv: bool = False


@dataclass(frozen=True)
class UnfusedKernel:
    """A hand-written kernel into which nothing fuses. It takes whole arrays in memory."""


@dataclass(frozen=True)
class Decomposition:
    """Other ops in the node's place, as when an algorithm takes several launches."""

    #: From the node's operands, as arrays, to its result or a list of them.
    function: Callable[..., Any]


Implementation: TypeAlias = Template | Library | UnfusedKernel | Decomposition


class Call(Protocol):
    """A backend's plain-data description of one launch."""

    def name_at(self, sizes: Mapping[str, int]) -> str:
        """The schedule, template or library that runs it for these sizes."""


class PersistentCall(Call, Protocol):
    """That of a persistent job. Its last buffer is its workspace."""

    @property
    def workspace_bytes(self) -> Size:
        """What must be zeros at the launch: whole words of 4 bytes."""


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def costs(self) -> Costs: ...

    def select(self, node: Node) -> Implementation | None:
        """The implementation of a composite or an opaque primitive, or None to have it expanded.

        Whether there is one may depend only on the node's types and parameters.
        """

    def why_expanded(self, node: Node) -> str:
        """If `select` gave None for an op that has kernels, why they declined. Otherwise ""."""

    def piece_length(self, splitting: Splitting) -> Size | None:
        """The elements in each piece of a row, or None to leave rows whole."""

    def column_sum_blocks(self, nest: Nest, sums: int) -> int | None:
        """The pieces in which a reduction along rows could also make `sums` down its columns."""

    def lower(self, job: Job) -> Call: ...

    def merge_loops(self, steps: Sequence[Step], declined: list[str]) -> Sequence[Step]:
        """`steps` with loops as persistent kernels. `declined` gains why any other is not."""
