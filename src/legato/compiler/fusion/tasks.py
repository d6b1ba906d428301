"""What fusion produces: an ordered list of tasks over the graph's values."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeAlias

from legato._util.source import Source
from legato.compiler.backend import Template
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import Op, TensorType, Value
from legato.loops.expr import Expr, Slot
from legato.loops.nest import Nest, Store
from legato.ops.core.storage import Data

#: In a template's stores, the name of the element that it has computed.
RESULT = "result"
#: And of the one half a row further on, if the call is `paired`.
PARTNER = "partner"


@dataclass(frozen=True)
class TemplateCall:
    """A template with what is fused into it.

    `loads` has an expression for each operand, and `stores` a group, which uses `RESULT`, for each
    result. Each is over the variables that `iterate(shape, "i")` gives for that one's shape.
    """

    template: Template
    params: tuple[tuple[str, Any], ...]
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]
    loads: tuple[Expr, ...]
    stores: tuple[tuple[Store, ...], ...]
    #: Whether the stores take both halves of each row together. The result then counts one half.
    paired: bool = False

    @property
    def result(self) -> TensorType:
        (only,) = self.results
        return only


@dataclass(frozen=True)
class UnfusedCall:
    """An op for an `UnfusedKernel`. The job has a buffer for each operand and each result."""

    op: Op
    params: tuple[tuple[str, Any], ...]


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices inside a buffer. Distances are in elements."""

    offset: Size
    batch_stride: Size
    #: From one row to the next or, if `transposed`, from one column to the next.
    leading: Size
    transposed: bool


@dataclass(frozen=True)
class GemmCall:
    """`a @ b + bias + residual`, [batch, m, k] by [batch, k, n]. Inputs are in that order."""

    batch: Size
    m: Size
    n: Size
    k: Size
    a: Matrix
    b: Matrix
    bias: bool
    residual: bool
    tf32: bool

    @property
    def extents(self) -> tuple[Size, ...]:
        return self.batch, self.m, self.n, self.k

    @property
    def sizes(self) -> tuple[Size, ...]:
        matrices = ((x.offset, x.batch_stride, x.leading) for x in (self.a, self.b))
        return (*self.extents, *itertools.chain(*matrices))

    def bound(self, sizes: Mapping[str, int]) -> Any:
        """The same call with an int for each size."""

        def evaluated(item: Any) -> Any:
            if not isinstance(item, GemmCall | Matrix):
                return dim.evaluate(item, sizes)
            return replace(item, **{f.name: evaluated(getattr(item, f.name)) for f in fields(item)})

        return evaluated(self)


@dataclass(frozen=True)
class LibraryGemm:
    """A GEMM as a plan holds it."""

    name: str
    call: GemmCall
    operand_dtype: DType
    result_dtype: DType

    def name_at(self, sizes: Mapping[str, int]) -> str:
        return self.name


@dataclass(frozen=True)
class Persistent:
    """The work of a kernel that a backend has made of many jobs."""


@dataclass(frozen=True)
class Job:
    """One launch, with no tie to particular values: identical layers give equal jobs."""

    work: Nest | TemplateCall | GemmCall | UnfusedCall | Persistent
    inputs: tuple[TensorType, ...]
    outputs: tuple[TensorType, ...]
    #: The sizes of everything fused in. Index arithmetic stays within a small multiple of them.
    spans: tuple[Size, ...] = ()
    #: Whether it checks indices, and so takes the error flag and its check id.
    checks: bool = False
    #: The inputs that no launch near this one writes, which it may read before they finish.
    invariant: frozenset[Slot] = frozenset()
    #: Whether it is several maps, so that a point whose store is masked may still read there.
    bundled: bool = False
    #: Whether it is a small map that must make every load before any store, as buffers are shared.
    loads_first: bool = False
    #: In a persistent kernel, the outputs that it sends to the other blocks.
    posted: frozenset[Slot] = frozenset()

    @property
    def is_persistent(self) -> bool:
        if isinstance(self.work, TemplateCall):
            return self.work.template.persistent
        return isinstance(self.work, Persistent)

    @property
    def input_slots(self) -> list[Slot]:
        return [input_slot(n, type) for n, type in enumerate(self.inputs)]

    @property
    def output_slots(self) -> list[Slot]:
        return [output_slot(n, type) for n, type in enumerate(self.outputs)]


def input_slot(number: int, type: TensorType) -> Slot:
    return Slot(f"in{number}", type.dtype)


def output_slot(number: int, type: TensorType) -> Slot:
    return Slot(f"out{number}", type.dtype)


@dataclass(frozen=True)
class Origin:
    """Where a launch came from, for reports and errors."""

    ops: tuple[str, ...]
    source: Source | None
    #: The message and line of each check that it makes.
    checks: tuple[tuple[str, Source | None], ...] = ()
    #: Why its result was not fused into what uses it.
    unfused: str = ""


@dataclass(frozen=True)
class Repeat:
    """Runs `body` while the first carry is true. It takes the task's writes, then its reads."""

    body: Block


@dataclass(frozen=True)
class Choose:
    """Runs one block, as the first read says. Their inputs are the other reads."""

    then: Block
    otherwise: Block


Work: TypeAlias = Job | Repeat | Choose


@dataclass(frozen=True, eq=False)
class Task:
    work: Work
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    origin: Origin
    #: For a result that is changed rather than written whole, the value that it must start as.
    starts_as: Mapping[Value, Value] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Block:
    """A fused graph. Each value in it stands for a buffer, which reshapes of it share."""

    inputs: tuple[Value, ...]
    constants: Mapping[Value, Data]
    tasks: tuple[Task, ...]
    outputs: tuple[Value, ...]
