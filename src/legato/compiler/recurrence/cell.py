"""A recurrent cell as an SPMD program: what one thread does for its row and its hidden unit.

The body's loop forms are run at indices in `row` and `unit`. An element of a carry that they read
becomes a variable of the thread, whose next value is found in the same way. So a thread needs the
others only where a matmul or a reduction runs over the units of its row.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from legato.compiler.fusion.elements import element, role
from legato.compiler.fusion.regions import reduced_shape
from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import DType
from legato.ir.graph import Graph, Node, Value
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Expr
from legato.loops.index import Index, Variable, stride, unflatten
from legato.ops.linalg.matmul import matmul_p

# These bound a thread's registers, the kernel's code, and our own recursion.
_MAX_VARIABLES = 96
_MAX_ELEMENTS = 4000
_MAX_DEPTH = 100
# So many terms, or values of a row, are each a thread's own. More must be spread over the units.
_MAX_SLICES = 16
# A row of a matmul's operand may be so many of the cell's parts side by side, as in `[h, c]`.
_MAX_PARTS = 4
_FALSE = ex.literal(False, dtypes.bool_)


class NotACellError(Exception):
    """Why a body has no such program. It completes a sentence about the kernel."""


@dataclass(frozen=True)
class Read:
    """An element of an input of the body: of a carry, as it starts, a sequence or an invariant."""

    value: Expr
    input: int
    index: Index


@dataclass(frozen=True)
class Carry:
    value: Expr
    first: Read
    following: Expr


@dataclass(frozen=True)
class Columns:
    """Those of an invariant [K, N] matrix, or its transpose, at `start + stride * unit`."""

    input: int
    transposed: bool
    start: int
    stride: int


@dataclass(frozen=True)
class Matmul:
    """A row is its `inputs` side by side, each over all units. It gives float32 `outputs`."""

    inputs: tuple[Expr, ...]
    outputs: tuple[Expr, ...]
    weights: tuple[Columns, ...]

    @property
    def dtype(self) -> DType:
        return self.inputs[0].dtype


@dataclass(frozen=True)
class Reduction:
    """Its one output combines its one input over the units of a row."""

    inputs: tuple[Expr]
    outputs: tuple[Expr]
    kind: str


@dataclass(frozen=True)
class Write:
    """An element of an output of the body. Where `index` lacks the row or the unit, 0 has it."""

    output: int
    index: Index
    value: Expr


@dataclass(frozen=True)
class Cell:
    row: Variable
    unit: Variable
    reads: tuple[Read, ...]
    carries: tuple[Carry, ...]
    #: Each needs only the outputs of those before it.
    collectives: tuple[Matmul | Reduction, ...]
    #: For a carry these are made once, after the last step.
    writes: tuple[Write, ...]

    @property
    def width(self) -> int:
        return int(self.unit.extent)

    @property
    def matmuls(self) -> list[Matmul]:
        return [x for x in self.collectives if isinstance(x, Matmul)]

    @property
    def reductions(self) -> list[Reduction]:
        return [x for x in self.collectives if isinstance(x, Reduction)]

    def expressions(self) -> list[Expr]:
        inputs = (x for collective in self.collectives for x in collective.inputs)
        following = (carry.following for carry in self.carries)
        return ex.walk([*inputs, *following, *(write.value for write in self.writes)])


class _Product(NamedTuple):
    """A matmul's node as rows [batch, K] times weights."""

    rows: Value
    weights: Value
    #: Whether the weights are on the left, so that all three matrices are transposed.
    transposed: bool

    @property
    def sizes(self) -> tuple[Size, Size, Size]:
        """The batch, K and N."""
        order = -1 if self.transposed else 1
        batch, k = self.rows.type.shape[::order]
        return batch, k, self.weights.type.shape[::order][1]


def analyze(body: Graph, carried: int, sliced: int) -> Cell:
    """The program of a `scan`'s body, in which all that is invariant is an input."""
    invariant, depths = set(body.inputs[carried + sliced :]), dict[Value, int]()
    for node in body.nodes:
        depth = 1 + max((depths.get(value, 0) for value in node.inputs), default=0)
        depths.update(dict.fromkeys(node.outputs, depth))
        if node.op is not matmul_p and role(node) not in ("view", "map", "reduce"):
            raise NotACellError(f"cannot hold {node.op.name} in its step")
        if depth > _MAX_DEPTH:
            raise NotACellError("takes no step of so many ops")
    products = {n: _product(n, invariant) for n in body.nodes if n.op is matmul_p}
    if not products:
        raise NotACellError("needs a matmul that each step feeds to the next")
    batches, ks, ns = zip(*(product.sizes for product in products.values()), strict=True)
    if not all(isinstance(size, int) and size for size in (*ks, *ns)):
        raise NotACellError("needs weights of fixed sizes")
    if not all(dim.same(batch, batches[0]) for batch in batches):
        raise NotACellError("needs the same rows in every matmul")

    wholes, parts = (math.gcd(*ks), math.gcd(*ks, *ns)), range(1, _MAX_PARTS + 1)
    reasons = []
    for width in sorted({x // n for x in wholes for n in parts if x % n == 0}, reverse=True):
        try:
            return _Analysis(body, carried, products, batches[0], width).run()
        except NotACellError as reason:
            reasons.append(reason)
    raise reasons[0]


def _product(node: Node, invariant: set[Value]) -> _Product:
    a, b = node.inputs
    if a.type.ndim != 2 or invariant.isdisjoint(node.inputs):
        raise NotACellError("needs one matrix in each matmul that all steps and rows share")
    if dtypes.widened(a.type.dtype) != dtypes.float32:
        raise NotACellError("multiplies only float32, fp16 and bf16")
    return _Product(a, b, False) if b in invariant else _Product(b, a, True)


class _Analysis:
    """All that it finds is in dicts of immutable values, so that a trial can be undone."""

    def __init__(
        self, body: Graph, carried: int, products: dict[Node, _Product], batch: Size, width: int
    ) -> None:
        self.body, self.carried, self.products, self.width = body, carried, products, width
        self.row, self.unit = Variable("row", batch), Variable("unit", width)
        self.own_row: Size = 0 if dim.same(batch, 1) else self.row.value
        self.numbers = {value: n for n, value in enumerate(body.inputs)}
        self.elements: dict[Hashable, Expr] = {}
        self.reads: dict[Expr, Read] = {}
        self.following: dict[Expr, Expr] = {}
        #: By a matmul's inputs and columns, or a reduction's input and kind.
        self.results: dict[tuple[tuple[Expr, ...], Columns | str], Expr] = {}
        self.folded: dict[Expr, Expr] = {}

    def run(self) -> Cell:
        writes = [x for number in range(len(self.body.outputs)) for x in self.writes(number)]
        grouped: dict[Hashable, Matmul | Reduction] = {}
        for (inputs, what), output in self.results.items():
            if isinstance(what, str):
                grouped[inputs, what] = Reduction((inputs[0],), (output,), what)
                continue
            found = grouped.get(inputs, Matmul(inputs, (), ()))
            assert isinstance(found, Matmul)
            grouped[inputs] = Matmul(inputs, (*found.outputs, output), (*found.weights, what))
        carries = tuple(
            Carry(value, self.reads[value], following)
            for value, following in self.following.items()
        )
        reads = tuple(x for x in self.reads.values() if x.input >= self.carried)
        collectives = tuple(map(_in_memory_order, grouped.values()))
        return Cell(self.row, self.unit, reads, carries, collectives, tuple(writes))

    def writes(self, number: int) -> list[Write]:
        """Those of an output, in the first way of covering it whose elements threads can have."""
        value = (self.body.inputs if number < self.carried else self.body.outputs)[number]
        reason = NotACellError(f"cannot divide {value.type} among rows and hidden units")
        for indices in self.coverings(value.type.shape):
            before = {name: copy.copy(x) for name, x in vars(self).items() if type(x) is dict}
            try:
                found = [Write(number, index, self.read(value, index)) for index in indices]
                self.close_carries()
                return found
            except NotACellError as failure:
                vars(self).update(before)
                reason = failure
        raise reason

    def coverings(self, shape: Shape) -> Iterator[list[Index]]:
        """Lists of indices that, over all rows and units, reach each element."""
        # Several neighbouring axes may be the rows, as under `vmap`.
        for first, end in itertools.combinations(range(len(shape) + 1), 2):
            is_batch = dim.same(dim.product(shape[first:end]), self.row.extent)
            if is_batch and not any(dim.same(shape[n], 1) for n in (first, end - 1)):
                row = unflatten(self.own_row, shape[first:end])
                for places in self.slices(shape[:first] + shape[end:]):
                    yield [(*at[:first], *row, *at[first:]) for at in places]
        yield from self.slices(shape)

    def slices(self, shape: Shape) -> Iterator[list[Index]]:
        """The same over the units of one row."""
        size = dim.product(shape)
        if not isinstance(size, int):
            return
        count, unit = size // self.width, self.unit.value
        if size % self.width == 0 and count <= _MAX_SLICES:
            yield [unflatten(n * self.width + unit, shape) for n in range(count)]
            if count > 1:
                yield [unflatten(n + unit * count, shape) for n in range(count)]
        if size <= _MAX_SLICES:
            yield [unflatten(n, shape) for n in range(size)]

    def close_carries(self) -> None:
        """Find the next value of each element of a carry that has been read, and so on."""
        while len(self.following) < len(held := self.carry_reads()):
            for read in held[len(self.following) :]:
                self.following[read.value] = self.read(self.body.outputs[read.input], read.index)

    def carry_reads(self) -> list[Read]:
        return [x for x in self.reads.values() if x.input < self.carried]

    def variable(self, dtype: DType) -> Expr:
        count = len(self.reads) + len(self.results)
        if count >= _MAX_VARIABLES:
            raise NotACellError("has no registers for all that a hidden unit reads")
        return ex.named(f"v{count}", dtype)

    def read(self, value: Value, index: Index, mask: Expr = TRUE) -> Expr:
        mask = self.fold(mask)
        if mask is _FALSE:
            return ex.literal(0, value.type.dtype)
        if mask is not TRUE or any(map(ex.computed_in, index)):
            raise NotACellError("cannot shift or index the elements of a row in its step")
        key = value, *map(dim.key, index)
        if key not in self.elements:
            if len(self.elements) >= _MAX_ELEMENTS:
                raise NotACellError("takes no step of so many ops")
            self.elements[key] = self.compute(value, index)
        return self.elements[key]

    def compute(self, value: Value, index: Index) -> Expr:
        if value in self.numbers:
            variable = self.variable(value.type.dtype)
            self.reads[variable] = Read(variable, self.numbers[value], index)
            return variable
        node = value.node
        assert node
        if node.op is matmul_p:
            return ex.cast(self.matmul(self.products[node], index), value.type.dtype)
        if role(node) == "reduce":
            return ex.cast(self.reduction(node, index), value.type.dtype)
        return self.fold(element(node, index, TRUE, (), self.read, _refuse_check))

    def result(self, inputs: tuple[Expr, ...], what: Columns | str, dtype: DType) -> Expr:
        if (inputs, what) not in self.results:
            self.results[inputs, what] = self.variable(dtype)
        return self.results[inputs, what]

    def matmul(self, product: _Product, index: Index) -> Expr:
        order = -1 if product.transposed else 1
        (row, column), k = index[::order], int(product.sizes[1])
        step = stride(column, self.unit)
        start = column - self.unit.value * (step or 0) if isinstance(step, int) else None
        if not (dim.same(row, self.own_row) and isinstance(step, int) and isinstance(start, int)):
            raise NotACellError("cannot mix rows, or permute a matmul's columns, in its step")
        if k // self.width > _MAX_SLICES:
            raise NotACellError("needs matmuls whose sizes are small multiples of one width")
        starts = range(0, k, self.width)
        inputs = (self.read(product.rows, (row, n + self.unit.value)[::order]) for n in starts)
        columns = Columns(self.numbers[product.weights], product.transposed, start, step)
        return self.result(tuple(inputs), columns, dtypes.float32)

    def reduction(self, node: Node, index: Index) -> Expr:
        (operand,), kind, axes = node.inputs, node.params["kind"], node.params["axes"]
        is_shared = not any(self.unit in dim.variables(position) for position in index)
        for places in self.slices(reduced_shape(node)):
            is_spread = any(map(dim.variables, itertools.chain(*places)))
            if places and (is_shared or not is_spread):
                indices = (_interleaved(index, at, axes) for at in places)
                terms = (ex.widen(self.read(operand, at)) for at in indices)
                total = functools.reduce(ex.COMBINE[kind], terms)
                return self.result((total,), kind, total.dtype) if is_spread else total
        raise NotACellError("can reduce only over the hidden units of a row")

    def fold(self, root: Expr) -> Expr:
        """`root` without the parts of a concatenation that this index never reaches."""
        for x in ex.walk([root], self.folded):
            args = [self.folded[arg] for arg in x.args]
            is_refuted = x.op == "not_negative" and dim.at_least(-1, x.position)
            if is_refuted or (x.op == "infix" and x.detail == "&" and _FALSE in args):
                folded = _FALSE
            elif x.op == "select" and args[0] is _FALSE:
                folded = args[2]
            else:
                folded = Expr(x.op, x.dtype, *args, position=x.position, detail=x.detail)
            self.folded[x] = folded
        return self.folded[root]


def _refuse_check(message: str) -> None:
    raise NotACellError("checks no index in its step")


def _interleaved(kept: Index, reduced: Index, axes: Sequence[int]) -> Index:
    outer, inner = iter(kept), iter(reduced)
    return tuple(next(inner if n in axes else outer) for n in range(len(kept) + len(reduced)))


def _in_memory_order(collective: Matmul | Reduction) -> Matmul | Reduction:
    """Whole weights are then only a view of their array."""
    if isinstance(collective, Reduction):
        return collective
    pairs = zip(collective.weights, collective.outputs, strict=True)
    weights, outputs = zip(*sorted(pairs, key=lambda x: (x[0].input, x[0].start)), strict=True)
    return Matmul(collective.inputs, outputs, weights)
