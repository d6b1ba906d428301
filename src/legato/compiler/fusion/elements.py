"""Running an op's loop form for one element of its result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from legato.ir.dim import Shape
from legato.ir.graph import Node, TensorType, Value
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Expr, Slot
from legato.loops.index import Index, Variable, flatten, reshape_index
from legato.ops.core import rules
from legato.ops.core.apply import constant_p
from legato.ops.core.definition import Primitive, Role

#: Gives the element of a value at an index, under a mask.
Reader: TypeAlias = Callable[[Value, Index, Expr], Expr]


def role(node: Node) -> Role:
    if is_literal(node):
        return "view"
    return node.op.role if isinstance(node.op, Primitive) else "opaque"


def op_names(node: Node) -> tuple[str, ...]:
    """What a report lists it as. An op that stands for several has them as the parameter `ops`."""
    return tuple(node.params.get("ops") or [node.params.get("kind", node.op.name)])


def is_pointwise(node: Node) -> bool:
    """Whether it is a map whose operands broadcast against each other."""
    return role(node) == "map" and getattr(node.op, "batch", None) is rules.pointwise


def is_literal(node: Node | None) -> bool:
    """Whether `node` is a constant that is written into the code, and needs no buffer."""
    if node is None or node.op is not constant_p:
        return False
    return bool(node.params["data"].on_host) and not node.output.type.shape


@dataclass
class _Site:
    index: Index
    type: TensorType
    mask: Expr
    columns: tuple[Variable, ...]
    on_check: Callable[[str], None]

    def check(self, valid: Expr, message: str) -> Expr:
        self.on_check(message)
        return ex.checked(valid, self.mask)

    def reduce(self, kind: str, extents: Shape, body: Callable[[Index], Expr]) -> Expr:
        index, shape = tuple(v.value for v in self.columns), tuple(v.extent for v in self.columns)
        return ex.reduce(kind, body(reshape_index(index, shape, extents)), self.columns)


@dataclass
class _Operand:
    value: Value
    mask: Expr
    read: Reader

    @property
    def shape(self) -> Shape:
        return self.value.type.shape

    def __call__(self, index: Index, mask: Expr = TRUE) -> Expr:
        if self.value.node and is_literal(self.value.node):
            return element(self.value.node, (), TRUE, (), self.read)  # type: ignore[no-any-return]
        return self.read(self.value, index, self.mask & mask)


def element(
    node: Node,
    index: Index,
    mask: Expr,
    columns: tuple[Variable, ...],
    read: Reader,
    on_check: Callable[[str], None] = lambda message: None,
) -> Any:
    """What the loop form of `node` gives at `index`. A reduction runs over `columns`."""
    assert isinstance(node.op, Primitive) and node.op.loop is not None
    site = _Site(index, node.output.type, mask, columns, on_check)
    return node.op.loop(
        site, *(_Operand(value, mask, read) for value in node.inputs), **node.params
    )


def operand_reads(
    node: Node, index: Index, mask: Expr = TRUE, columns: tuple[Variable, ...] = ()
) -> list[tuple[Value, Index, Expr]]:
    """Where `node` reads its operands to compute the element at `index`."""
    reads = []

    def record(value: Value, at: Index, live: Expr) -> Expr:
        reads.append((value, at, live))
        return ex.load(
            Slot(f"value{id(value)}", value.type.dtype), flatten(at, value.type.shape), live
        )

    element(node, index, mask, columns, record)
    return reads
