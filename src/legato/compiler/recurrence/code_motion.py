"""Loop-invariant code motion and loop fission for a `scan`, which leave it only its recurrence.

A matmul, a reduction or a gather that needs no carry is done for all steps at once before the loop,
and one that no carry needs after it. A sum over the steps of matmuls, as a weight's gradient is,
becomes one matmul.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from legato.compiler.fusion.elements import element, is_literal, role
from legato.compiler.fusion.followers import users_of
from legato.compiler.passes.rewrite import build, rewrite
from legato.ir import dim, dtypes
from legato.ir.builder import Builder
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import Graph, Node, Params, TensorType, Value
from legato.loops import expr as ex
from legato.loops.index import Index, iterate
from legato.ops.core.apply import apply_many, constant_p
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, cast_p
from legato.ops.core.definition import Definition
from legato.ops.core.tracing import split
from legato.ops.linalg.matmul import bmm, matmul_p
from legato.ops.shape import views
from legato.transforms.batching import Batched, batch

_REARRANGING = (views.reshape_p, views.transpose_p, views.broadcast_p)
_LINEAR = (*_REARRANGING, views.slice_p, views.spread_p, views.concat_p, cast_p)


def split_matmuls(body: Graph, carried: int) -> Graph:
    """`concat([x, h]) @ w` as two matmuls, of which that of `x` can leave the loop.

    Likewise its transpose, a matmul whose result is only cut into unequal parts.
    """
    of_carry, users = body.downstream(body.inputs[:carried]), users_of(body)

    def is_matmul(node: Node | None) -> bool:
        return node is not None and node.op is matmul_p and node.output.type.ndim == 2

    def is_joined(value: Value) -> bool:
        node = value.node
        if not (node and node.op is views.concat_p and node.params["axis"] == 1):
            return False
        return len({x in of_carry for x in node.inputs}) > 1

    def is_cut(value: Value) -> bool:
        parts = [node.outputs[0].type.shape for node in users[value] if node.op is views.slice_p]
        is_only_cut = len(parts) == len(users[value]) and value not in body.outputs
        return is_only_cut and len({dim.key(shape[1]) for shape in parts}) > 1

    def rule(node: Node, original: Node, builder: Builder) -> Sequence[Value] | None:
        source = node.inputs[0].node if node.inputs else None
        if source and is_matmul(node) and is_joined(original.inputs[0]):
            function = functools.partial(_sum_of_matmuls, **node.params)
            return build(builder, function, node.inputs[1], *source.inputs)
        if source and is_matmul(source) and node.op is views.slice_p and is_cut(original.inputs[0]):
            function = functools.partial(_slice_of_matmul, node.params, **source.params)
            return build(builder, function, *source.inputs)
        return None

    return rewrite(body, rule, lambda subgraph: subgraph)


def _sum_of_matmuls(weights: Array, *parts: Array, dtype: DType, tf32: bool) -> Array:
    starts = itertools.accumulate((part.shape[1] for part in parts), initial=0)
    terms = (
        bmm(x, views.narrow(weights, 0, start, x.shape[1]), dtypes.widened(x.dtype), tf32=tf32)
        for x, start in zip(parts, starts, strict=False)
    )
    return astype(functools.reduce(Array.__add__, terms), dtype)


def _slice_of_matmul(cut: Params, a: Array, b: Array, *, dtype: DType, tf32: bool) -> Array:
    rows, columns = (
        views.narrow(x, axis, cut["starts"][axis], cut["shape"][axis], cut["steps"][axis])
        for axis, x in enumerate((a, b))
    )
    return bmm(rows, columns, dtype, tf32=tf32)


class Fission:
    """The parts of a body. `step` is what stays in the loop, in the form of a `scan`'s body."""

    def __init__(self, body: Graph, carried: int, sliced: int) -> None:
        self.body, self._carried, self._sliced = body, carried, sliced
        carries, xs, _ = split(body.inputs, carried, sliced)
        self._varying, uses = body.downstream([*carries, *xs]), body.use_counts()
        #: For each carry that is only a sum, by its number, what a step adds.
        self.sums = {n: x for n in range(carried) if (x := self._added_to(n, uses))}
        #: The numbers of the others.
        self.kept = [n for n in range(carried) if n not in self.sums]
        of_carry = body.downstream(carries[n] for n in self.kept)
        following = [body.outputs[n] for n in self.kept]
        recurrent = set(body.nodes_for(following))

        movable = [node for node in body.nodes if _is_costly(node) and _can_move(node)]
        early = [v for n in movable for v in n.outputs if v in self._varying and v not in of_carry]
        late = body.downstream(
            v for n in movable if n not in recurrent for v in n.outputs if v in of_carry
        )
        summed = (x for term in self.sums.values() for x in self._summed(term))
        wanted = [*body.outputs[carried:], *summed]
        outside = body.nodes_for(wanted, of_carry - late)
        crossing = (x for x in (*wanted, *(v for n in outside for v in n.inputs)) if x not in late)
        ys = dict.fromkeys(_unarranged(x) for x in crossing if x in of_carry)

        # An index is checked only if there is a step, so one that is invariant stays in the loop.
        fixed = body.downstream(
            v for n in body.nodes if _indexes(n) or not _can_move(n) for v in n.outputs
        )
        invariant = [
            value
            for value in (*body.inputs, *(v for n in body.nodes for v in n.outputs))
            if value not in self._varying and value not in fixed and not is_literal(value.node)
        ]
        outputs = (*following, *ys)
        nodes = body.nodes_for(outputs, {*early, *invariant})
        used = {*outputs, *(value for node in nodes for value in node.inputs)}
        sequences, rest = ([x for x in part if x in used] for part in ([*xs, *early], invariant))
        inputs = (*(carries[n] for n in self.kept), *sequences, *rest)
        self.step, self.sliced = Graph(inputs, tuple(nodes), outputs), len(sequences)
        moved = [*body.nodes_for(set(sequences) - set(xs)), *outside]
        self._moved = [v for node in moved for v in node.outputs if v in self._varying]
        #: Whether all that runs for every step at once can.
        self.is_possible = all(_can_move(value.node) for value in self._moved if value.node)

    def stacked_types(self) -> list[TensorType]:
        """Of each value that may now be held for all steps."""
        return [value.type for value in (*self._moved, *self.step.outputs[len(self.kept) :])]

    def _added_to(self, number: int, uses: Counter[Value]) -> Value | None:
        total, result = self.body.inputs[number], self.body.outputs[number]
        node = result.node
        if not (node and node.op.name == "add" and total in node.inputs):
            return None
        term = node.inputs[node.inputs[0] is total]
        is_private = uses[total] == uses[result] == 1 and term.type is total.type
        is_sum = is_private and total.type.dtype == dtypes.float32 and term in self._varying
        return term if is_sum and any(map(self._contraction, self._terms(term))) else None

    def _is_linear(self, node: Node) -> bool:
        """Whether the sum of its results over the steps is its result on the sums."""
        floats = all(
            dtypes.widened(x.type.dtype) == dtypes.float32 and x in self._varying
            for x in node.inputs
        )
        return floats and (node.op in _LINEAR or node.op.name in ("add", "subtract", "negative"))

    def _terms(self, value: Value) -> list[Value]:
        found = {value: None}
        for node in reversed(self.body.nodes):
            if node.outputs[0] in found and self._is_linear(node):
                del found[node.output]
                found.update(dict.fromkeys(node.inputs))
        return list(found)

    def _summed(self, value: Value) -> Iterator[Value]:
        """What `_total` needs of every step."""
        for term in self._terms(value):
            yield from node.inputs if (node := self._contraction(term)) else [term]

    def _contraction(self, term: Value) -> Node | None:
        """Its node, if that is a sum which the steps can join as one more axis."""
        node = term.node
        if not (node and self._varying.issuperset(node.inputs)):
            return None
        is_matmul = node.op is matmul_p and term.type.ndim == 2
        is_sum = role(node) == "reduce" and node.params["kind"] == "sum"
        return node if is_matmul or is_sum else None

    def start(self, operands: Sequence[Array], length: Size) -> Stacks:
        """From the operands of the `scan`."""
        flags = [n < self._carried + self._sliced for n in range(len(operands))]
        known = list(zip(self.body.inputs, map(Batched, operands, flags), strict=True))
        return Stacks(self.body, dict(known[self._carried :]), length)

    def finish(self, stacks: Stacks, first: Sequence[Array], given: Sequence[Array]) -> list[Array]:
        """The results of the `scan`, from its `first` carries and the results of the new loop."""
        last, ys = split(given, len(self.kept))
        stacks.add(self.step.outputs[len(last) :], ys)
        carries = dict(zip(self.kept, last, strict=True))
        carries |= {n: first[n] + self._total(term, stacks) for n, term in self.sums.items()}
        results = (stacks.of(y) for y in self.body.outputs[self._carried :])
        return [*(carries[n] for n in range(self._carried)), *results]

    def _total(self, value: Value, stacks: Stacks) -> Array:
        """The sum of `value` over the steps, in float32."""
        totals = {x: _sum_of(x, self._contraction(x), stacks) for x in self._terms(value)}
        for node in self.body.nodes_for([value], set(totals)):
            operands = [totals[x] for x in node.inputs]
            assert isinstance(node.op, Definition)
            (totals[node.output],) = (
                operands if node.op is cast_p else apply_many(node.op, operands, node.params)
            )
        return totals[value]


class Stacks:
    """The values of a body outside its loop, with the steps along a first axis if they vary."""

    def __init__(self, body: Graph, known: dict[Value, Batched], length: Size) -> None:
        self._body, self._known, self.length = body, known, length

    def add(self, values: Iterable[Value], arrays: Iterable[Array]) -> None:
        self._known.update(zip(values, (Batched(x, True) for x in arrays), strict=True))

    def get(self, value: Value) -> Batched:
        nodes = self._body.nodes_for([value], self._known)
        outputs = tuple(x for node in nodes for x in node.outputs)
        part = Graph(tuple(self._known), tuple(nodes), outputs)
        found = batch(part, list(self._known.values()), self.length)
        self._known.update(zip(outputs, found, strict=True))
        return self._known[value]

    def of(self, value: Value) -> Array:
        return self.get(value).spread(self.length)


def _sum_of(term: Value, node: Node | None, stacks: Stacks) -> Array:
    if node is None:
        return stacks.of(term).sum(0, dtype=dtypes.float32)
    if node.op is not matmul_p:
        axes = (0, *(axis + 1 for axis in node.params["axes"]))
        return astype(stacks.of(node.inputs[0]), dtypes.float32).sum(axes)
    a, b = map(stacks.of, node.inputs)
    rows = dim.product(b.shape[:2])
    left, right = a.mT.reshape(rows, a.shape[1]), b.reshape(rows, b.shape[2])
    return bmm(left.T, right, dtypes.float32, tf32=node.params["tf32"])


def _is_costly(node: Node) -> bool:
    return role(node) not in ("view", "map") or _indexes(node)


def _indexes(node: Node) -> bool:
    """Whether it is a view or a map that takes data as an index."""
    found: list[object] = []

    def read(value: Value, index: Index, mask: ex.Expr) -> ex.Expr:
        found.extend(x for position in index for x in ex.computed_in(position))
        return ex.named("operand", value.type.dtype)

    if role(node) in ("view", "map"):
        element(node, iterate(node.output.type.shape, "i")[1], ex.TRUE, (), read, found.append)
    return bool(found)


def _can_move(node: Node) -> bool:
    return node.op in (matmul_p, constant_p) or role(node) in ("view", "map", "reduce")


def _unarranged(value: Value) -> Value:
    while value.node and value.node.op in _REARRANGING:
        value = value.node.inputs[0]
    return value
