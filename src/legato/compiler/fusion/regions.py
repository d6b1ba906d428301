"""Regions: the iteration spaces that fusion fills with ops."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Literal

from legato.compiler.backend import Implementation
from legato.ir import dim
from legato.ir.dim import Shape, Size
from legato.ir.graph import Node, TensorType, Value
from legato.loops.expr import TRUE, Expr, Substitution
from legato.loops.index import Index, Variable, covering_order, flatten, iterate, points, stride


@dataclass(eq=False)
class Region:
    """A kernel of loops, or one of a template's functors."""

    kind: Literal["loops", "load", "store"]
    #: Where it runs among the graph's nodes.
    position: int
    #: The value that it was opened for, and the index at which it computes that value.
    root: Value
    index: Index
    rows: tuple[Variable, ...]
    columns: tuple[Variable, ...] = ()
    #: How many times each point is evaluated.
    reuse: float = 1
    #: The values computed here. It loads any other that it needs.
    computed: set[Value] = field(default_factory=set)
    #: The operands of those.
    operands: set[Value] = field(default_factory=set)
    #: Values that it gets for every row, whatever the mask of their readers.
    unmasked: set[Value] = field(default_factory=set)
    #: Values that it stores besides the root.
    also_stores: list[tuple[Value, Index]] = field(default_factory=list)
    #: How many operand reads have been traced, which bounds its code and its arguments.
    reads: int = 0
    unfused: str = ""
    #: The first position at which anything that it stores is needed.
    needed: float = math.inf

    @classmethod
    def over(
        cls, kind: Literal["loops", "load", "store"], position: int, root: Value, shape: Shape
    ) -> Region:
        rows, index = iterate(shape, "i")
        return cls(kind, position, root, index, rows)


@dataclass(frozen=True)
class Access:
    """One place at which a region needs a value."""

    region: Region
    index: Index
    mask: Expr

    def covers_half(self, value: Value) -> tuple[Variable, ...] | None:
        """As `covers`, over the region's rows, for the first half of each row of `value`."""
        half = first_half(value.type)
        if self.mask is not TRUE or not dim.at_least(half.shape[-1] - 1, self.index[-1]):
            return None
        return covering_order(flatten(self.index, half.shape), self.region.rows, half.size)

    def covers(self, value: Value, variables: tuple[Variable, ...]) -> tuple[Variable, ...] | None:
        """The variables in row-major order, if over them it meets each element exactly once."""
        if self.mask is not TRUE:
            return None
        return covering_order(flatten(self.index, value.type.shape), variables, value.type.size)

    def reversals(self, value: Value) -> dict[Variable, Size]:
        """For each row variable that runs backwards through `value`, its mirror image."""
        offset = flatten(self.index, value.type.shape)
        steps = {v: stride(offset, v) for v in self.region.rows}
        return {
            v: v.extent - 1 - v.value
            for v, step in steps.items()
            if step is not None and dim.at_least(0, step) and not dim.same(step, 0)
        }

    def forwards(self, value: Value) -> Access:
        """The access once its `reversals` have been made."""
        return replace(
            self, index=tuple(map(Substitution(self.reversals(value)).index, self.index))
        )

    def can_store(self, value: Value) -> bool:
        region = self.region
        spaces = (region.rows, region.rows + region.columns)
        return region.kind != "load" and any(self.covers(value, v) is not None for v in spaces)

    def runs_along(self, value: Value, length: Size) -> bool:
        """Whether the region can be one whose rows are runs of `length` elements of `value`."""
        columns = self.region.columns
        if not columns:
            return True
        step = stride(flatten(self.index, value.type.shape), columns[-1])
        return step is not None and dim.same(step, 1) and dim.same(points(columns), length)

    def row_split(
        self, value: Value, length: Size
    ) -> tuple[tuple[Variable, ...], tuple[Variable, ...]] | None:
        """The region's rows and columns if it reduced `length` elements to get `value`.

        It can if each element of `value` is needed by one row, and the region has no columns or
        exactly `length` of them.
        """
        region = self.region
        used = dim.variables(flatten(self.index, value.type.shape))
        rows = tuple(v for v in region.rows if v in used)
        rest = tuple(v for v in region.rows if v not in used)
        if region.kind != "loops" or self.covers(value, rows) is None or (rest and region.columns):
            return None
        columns = region.columns or rest
        return (rows, columns) if not columns or dim.same(points(columns), length) else None


@dataclass(frozen=True, eq=False)
class ExternNode:
    """A node that runs as a backend's kernel or as control flow, with a template's functors."""

    node: Node
    position: int
    implementation: Implementation | None = None
    #: For each operand its load functor, or None if it is copied from memory.
    loads: tuple[Region | None, ...] = ()
    #: For each result, where its store functor reads it.
    results: tuple[Access, ...] = ()
    #: Where that of the only result reads the second half of a row, if it takes both together.
    partner: Access | None = None


def first_half(type: TensorType) -> TensorType:
    return TensorType((*type.shape[:-1], type.shape[-1] // 2), type.dtype)


def reduced_shape(node: Node) -> Shape:
    return tuple(node.inputs[0].type.shape[axis] for axis in node.params["axes"])
