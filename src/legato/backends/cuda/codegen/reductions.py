"""The row and column schedules for a nest with reductions.

Both give each row to a group of threads, which makes one pass over it for each level of reductions
and one for the stores. In the row schedule the group is neighbouring threads, and in the column
schedule neighbouring threads have neighbouring rows. Either way, they read neighbouring memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.codegen.vectorize import VectorLoop, preferred_width
from legato.backends.cuda.target import MAX_THREADS, Target
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import points
from legato.loops.nest import MIN_CONTIGUOUS, Nest, is_dense_along
from legato.loops.printer import Writer, c_type, from_memory

_BLOCK = 256
# Accesses for each thread in a pass. More keep more loads in flight; fewer spread a row wider.
_ACCESSES = 4
# With fewer threads than this the device is not full, so a row is spread as wide as it can be.
_ENOUGH_THREADS = 65536
# A row is kept in registers between passes if that takes no more bytes than this for each thread.
_REGISTER_BYTES = 192
# For a dynamic length: the longest row for each size of group. Longer ones get the largest block.
_DYNAMIC_GROUPS = ((64, 4), (1024, 32), (16384, 256))
# One thread takes a column of up to this many elements, in a loop that is unrolled.
_SHORT_WINDOW = 64
# So few rows that are so long, as a decoder's logits are, get a cluster of blocks each.
_CLUSTERED_ROWS = 16
_CLUSTERED_LENGTH = 16384


@dataclass(frozen=True)
class RowLayout:
    """How threads are laid over rows. A group that is larger than a block is a cluster."""

    group: int
    threads: int
    strided: bool = False

    @property
    def rows(self) -> int:
        return max(self.threads // self.group, 1)

    @property
    def blocks(self) -> int:
        return max(self.group // self.threads, 1)

    @property
    def row(self) -> str:
        if self.blocks > 1:
            return f"blockIdx.x / {self.blocks}"
        within = f"threadIdx.x % {self.rows}" if self.strided else f"threadIdx.x / {self.group}"
        return f"(idx)blockIdx.x * {self.rows} + {within}"

    @property
    def member(self) -> str:
        if self.group == 1:
            return "0"
        if self.blocks > 1:
            return f"blockIdx.x % {self.blocks} * {self.threads} + threadIdx.x"
        return f"threadIdx.x / {self.rows}" if self.strided else f"threadIdx.x % {self.group}"

    @property
    def reducer(self) -> str:
        if self.blocks > 1:
            return f"lg_reduce_cluster<{self.blocks}, {self.threads}>"
        if self.strided:
            return f"lg_reduce_strided<{self.rows}, {self.threads}>"
        return f"lg_reduce_group<{self.group}, {self.threads}>"


def reduction_specs(nest: Nest, target: Target) -> Iterator[KernelSpec]:
    (column,) = nest.columns
    length, rows = column.extent, estimate(points(nest.rows))
    if _prefers_columns(nest):
        group = 32 if rows * 8 < _ENOUGH_THREADS else 8
        if isinstance(length, int):
            alone = length <= _SHORT_WINDOW and rows >= _ENOUGH_THREADS
            group = 1 if alone else min(group, next_power_of_two(-(-length // 16)))
        yield _spec(
            nest, RowLayout(group, max(32 * group, _BLOCK), strided=True), VectorLoop(column, 1)
        )
        return

    few = dim.at_least(_CLUSTERED_ROWS, points(nest.rows))
    for width in dict.fromkeys([preferred_width(nest, column), 1]):
        if isinstance(length, int) and length >= _CLUSTERED_LENGTH and few:
            layout = RowLayout(target.max_cluster * MAX_THREADS, MAX_THREADS)
            yield _spec(nest, layout, VectorLoop(column, width))
            continue
        if isinstance(length, int):
            accesses = _ACCESSES if rows * length >= _ENOUGH_THREADS * width else 1
            group = min(next_power_of_two(-(-length // (width * accesses))), MAX_THREADS)
            threads = max(group, 32, min(_BLOCK, next_power_of_two(rows * group)))
            yield _spec(nest, RowLayout(group, threads), VectorLoop(column, width))
            continue
        for longest, group in _DYNAMIC_GROUPS:
            spec = _spec(nest, RowLayout(group, _BLOCK), VectorLoop(column, width))
            spec.conditions.append(longest - length)
            yield spec
        yield _spec(nest, RowLayout(MAX_THREADS, MAX_THREADS), VectorLoop(column, width))


def _prefers_columns(nest: Nest) -> bool:
    if not nest.rows or dim.at_least(7, nest.rows[-1].extent):
        return False
    (column,), row = nest.columns, nest.rows[-1]
    loads = [x for x in nest.loads() if {column, row} <= x.variables]
    lead = sum(
        is_dense_along(x.position, row) - is_dense_along(x.position, column, MIN_CONTIGUOUS)
        for x in loads
    )
    # Short windows overlap or interleave, so neighbouring rows read the same lines.
    return lead > 0 or (lead == 0 and bool(loads) and dim.at_least(_SHORT_WINDOW, column.extent))


def _spec(nest: Nest, layout: RowLayout, vector: VectorLoop) -> KernelSpec:
    nest = vector.split(nest)
    writer = Writer()
    total = points(nest.rows)
    writer.line(f"const idx row = {layout.row};")
    writer.line(f"const idx member = {layout.member};")
    # Threads past the last row repeat it, since their neighbours need them to reduce.
    writer.line(f"const idx source_row = lg_min(row, {writer.index(total - 1)});")
    writer.locate("source_row", nest.rows)
    writer.line("lg_grid_dep_wait();")

    row = RowWriter(writer, nest, layout, vector)
    row.reduce()
    with writer.block(f"if (row < {writer.index(total)})"):
        per_row = [store for store in nest.stores if nest.is_per_row(store)]
        if per_row:
            with writer.block("if (member == 0)"):
                writer.store_all(per_row)
        if row.element_stores:
            with row.sweep(root for store in row.element_stores for root in store.roots):
                vector.store_all(writer, row.element_stores)
    name = "column_reduce" if layout.strided else "row_reduce"
    blocks = dim.ceildiv(total, layout.rows) * layout.blocks
    include = '#include "reductions.cuh"'
    return KernelSpec(
        name, writer, blocks, layout.threads, vector.conditions, include, layout.blocks
    )


class RowWriter:
    """Writes the passes over one row, for a thread that is number `member` in its group."""

    def __init__(self, writer: Writer, nest: Nest, layout: RowLayout, vector: VectorLoop) -> None:
        self.writer, self.nest, self.layout, self.vector = writer, nest, layout, vector
        self.element_stores = [store for store in nest.stores if not nest.is_per_row(store)]
        #: For loads that are kept in registers, the text for the current step and element.
        self.kept: dict[Expr, str] = {}

    @contextmanager
    def sweep(self, roots: Iterable[Expr]) -> Iterator[None]:
        """A loop over this thread's part of the row, after what `roots` need of the row alone."""
        writer, column, group = self.writer, self.vector.outer, self.layout.group
        writer.hoist(roots, [column, self.vector.elem])
        name, end = column.name, writer.index(column.extent)
        steps = dim.ceildiv(column.extent, group)
        if self.kept or dim.at_least(_SHORT_WINDOW if group == 1 else _ACCESSES, steps):
            writer.line("#pragma unroll")
            with writer.block(f"for (int step = 0; step < {writer.index(steps)}; ++step)"):
                writer.line(f"const idx {name} = step * {group} + member;")
                with writer.block(f"if ({name} < {end})"):
                    writer.known.update(self.kept)
                    yield
        else:
            writer.line(f"#pragma unroll {2 * _ACCESSES if self.vector.width == 1 else _ACCESSES}")
            with writer.block(f"for (idx {name} = member; {name} < {end}; {name} += {group})"):
                yield

    def reduce(self) -> None:
        """Compute every reduction, leaving the results known to all threads of the group."""
        writer = self.writer
        self._keep_reused_loads()
        for reductions in self.nest.passes():
            names = {x: writer.fresh("acc") for x in reductions}
            for x, name in names.items():
                start = writer.value(ex.literal(ex.identity(x.detail.kind, x.dtype), x.dtype))
                writer.line(f"{c_type(x.dtype)} {name} = {start};")
            bodies = [x.args[0] for x in reductions]
            with self.sweep(bodies), self.vector.each(writer, bodies):
                for x, name in names.items():
                    writer.combine(x.detail.kind, name, x.args[0])
            for x, name in names.items():
                type, combine = c_type(x.dtype), writer.fresh("combine")
                with writer.block(f"const auto {combine} = []({type} a, {type} b)", ";"):
                    writer.combine(x.detail.kind, "a", ex.named("b", x.dtype))
                    writer.line("return a;")
                writer.line(f"{name} = {self.layout.reducer}({name}, {combine});")
                writer.known[x] = name

    def _keep_reused_loads(self) -> None:
        """Read into registers, all at once, the parts of the row that any pass needs."""
        writer, vector = self.writer, self.vector
        steps = dim.ceildiv(vector.outer.extent, self.layout.group)
        reductions = {x for group in self.nest.passes() for x in group}
        passes = [[x.args[0] for x in group] for group in self.nest.passes()]
        passes.append([root for store in self.element_stores for root in store.roots])
        counts = Counter(
            x for roots in passes for x in ex.walk(roots, reductions) if x.op == "load"
        )
        loads = [
            x
            for x, count in counts.items()
            if count > 1 and vector.outer in x.variables and reductions.isdisjoint(ex.walk([x]))
        ]
        nbytes = steps * vector.width * sum(x.detail.dtype.itemsize for x in loads)
        budget = _REGISTER_BYTES * (1 if self.layout.threads < MAX_THREADS else 2 / 3)
        if not loads or not isinstance(nbytes, int) or not 0 < nbytes <= budget:
            return

        names = {x: writer.fresh("kept") for x in loads}
        for x, name in names.items():
            writer.line(f"{vector.pack_type(x.detail)} {name}[{steps}];")
        writer.hoist(loads, [vector.outer, vector.elem])
        writer.line("#pragma unroll")
        with writer.block(f"for (int step = 0; step < {steps}; ++step)"):
            # Past the end a thread repeats the last access, so that no branch separates the loads.
            last = writer.index(vector.outer.extent - 1)
            position = f"lg_min(step * {self.layout.group} + member, {last})"
            writer.line(f"const idx {vector.outer.name} = {position};")
            for x, name in names.items():
                if pack := vector.load_pack(writer, x):
                    writer.line(f"{name}[step] = {pack};")
                    continue
                with vector.each(writer, [x]):
                    writer.line(f"{name}[step].at[elem] = {writer.value(x)};")
        for x, name in names.items():
            elem = "elem" if vector.elem in x.variables else "0"
            self.kept[x] = from_memory(f"{name}[step].at[{elem}]", x.detail.dtype)
