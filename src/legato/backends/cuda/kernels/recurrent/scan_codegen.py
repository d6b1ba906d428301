"""Printing a recurrent cell's loop over its steps, from the parts in `persistent_scan.cuh`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.kernels.recurrent.scan_layout import Layout, Memory
from legato.compiler.backend import VECTOR_BYTES
from legato.compiler.fusion.tasks import RESULT, Job
from legato.compiler.recurrence.cell import Matmul, Read, Reduction, Write
from legato.compiler.recurrence.persistent_scan import Recurrence
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Expr, Substitution
from legato.loops.index import Index, Variable, values_at
from legato.loops.nest import Store
from legato.loops.printer import Writer, binary_function, c_type

_NAMESPACE = "lg::persistent_scan"
# A step's inputs are loaded during the step before, which hides the latency of L2 but not of DRAM.
# So they are brought to L2 this many steps ahead.
_PREFETCH_STEPS = 6


def rows_run(recurrence: Recurrence) -> Size:
    """An empty batch is run as one row if there is a result for no row, such as a count."""
    cell = recurrence.cell
    by_row = all(any(cell.row in dim.variables(at) for at in x.index) for x in cell.writes)
    return cell.row.extent if by_row else dim.maximum(cell.row.extent, 1)


class ScanIo(Io):
    """Its method `run_cells` has the loops."""

    def __init__(self, job: Job, layout: Layout, groups: Size) -> None:
        """Each recurrence gets `groups` groups of blocks."""
        super().__init__(job)
        self.layout, self.memory, self.writer = layout, layout.memory(), self._methods
        self.constants(
            WIDTH=layout.cell.width,
            BLOCKS=layout.blocks,
            UNITS=layout.units,
            ROWS=layout.rows,
            THREADS=layout.threads,
            CLUSTERED=layout.is_clustered,
            REPLICATED=layout.is_replicated,
            GATHERS=len(layout.matmuls) + 1,
            CLEARED_BYTES=self.memory.cleared_bytes,
            WORKSPACE_BYTES=self.memory.workspace_bytes,
        )
        self.struct("StopBuffer", self.memory.stop)
        loops, operands, results = [], 0, 0
        for number, recurrence in enumerate(dict(self.call.params)["recurrences"]):
            loops.append(_Loop(self, f"cell{number}", recurrence, operands, results))
            operands, results = operands + recurrence.operands, results + recurrence.results
        for loop in loops:
            loop.declare(self.memory)
            loop.write(groups)
        with self.writer.block("template <class Group> LG_FN void run_cells(Group& group) const"):
            count = self.index(groups)
            for number, loop in enumerate(loops):
                own = f"group.number - {number} * {count}"
                self.line(f"if ((uidx)({own}) < {count}) {loop.name}(group, {own});")

    def struct(self, name: str, constants: dict[str, int]) -> None:
        with self.writer.block(f"struct {name}", ";"):
            self.constants(**constants)


@dataclass(frozen=True)
class _Element:
    """One of a thread's elements: its name in the code, and the cell's expressions for it."""

    name: str
    row: Variable
    unit: Variable
    change: Substitution


class _Loads:
    """Those that each step makes. They run ahead bare, as arithmetic on them would wait."""

    def __init__(self, writer: Writer, roots: list[Expr], set_step: Callable[[str], None]) -> None:
        self._writer, self._invariants, self._set_step = writer, writer.known, set_step
        #: The variable that has each for the coming step.
        self.names = {
            x: writer.fresh("fetched")
            for x in ex.walk(roots, writer.known)
            if x.op == "load" and not self._needs([x], "named")
        }
        for x, name in self.names.items():
            writer.line(f"{c_type(x.dtype)} {name};")

    def _needs(self, roots: Iterable[Expr], *ops: str) -> bool:
        return any(x.op in ops for x in ex.walk(roots, self._invariants))

    @contextmanager
    def _at(self, count: str) -> Iterator[Writer]:
        """A scope that knows nothing of the step around it."""
        writer = self._writer
        with writer.block(""):
            self._set_step(count)
            outer, writer.known = writer.known, self._invariants.new_child()
            yield writer
            writer.known = outer

    def fetch(self, count: str) -> None:
        with self._at(count) as writer:
            for x, name in self.names.items():
                writer.line(f"{name} = {writer.value(x)};")

    def prefetch(self, count: str) -> None:
        with self._at(count) as writer:
            for x in (x for x in self.names if not self._needs(x.children, "load", "check")):
                prefetch = f"prefetch(&{writer.element(x.detail, x.position)});"
                writer.line(writer.guarded(x.args[0], prefetch))


class _Loop:
    """One recurrence, as a method of the `Io`."""

    def __init__(
        self, io: ScanIo, name: str, recurrence: Recurrence, first_operand: int, first_result: int
    ) -> None:
        self.io, self.writer, self.name = io, io.writer, name
        self.recurrence, self.cell = recurrence, recurrence.cell
        self.first_operand, self.first_result = first_operand, first_result
        self.step, batch = Variable("step", recurrence.length), self.cell.row.extent
        self.has_rows = (
            TRUE if dim.same(rows_run(recurrence), batch) else ex.not_negative(batch - 1)
        )
        self.elements = [self.element(n) for n in range(io.layout.elements)]
        self.names = {x: f"{name}_collective{n}" for n, x in enumerate(self.cell.collectives)}

    def element(self, number: int) -> _Element:
        cell = self.cell
        row, unit = (Variable(f"{x.name}{number}", x.extent) for x in (cell.row, cell.unit))
        values = {cell.row: row.value, cell.unit: unit.value}
        own = [*(x.value for x in cell.carries), *(y for x in cell.collectives for y in x.outputs)]
        # The position marks each as one that changes from step to step.
        renamed = {
            x: Expr("named", x.dtype, position=self.step.value, detail=f"{x.detail}_{number}")
            for x in own
        }
        reads = {x.value: Substitution(values).expr(self.loaded(x)) for x in cell.reads}
        return _Element(f"at{number}", row, unit, Substitution(values, renamed | reads))

    def loaded(self, read: Read) -> Expr:
        """The element, with all that is fused into its operand."""
        recurrence, call = self.recurrence, self.io.call
        operand = self.first_operand + recurrence.inputs.index(read.input)
        is_sliced = 0 <= read.input - recurrence.carried < recurrence.sliced
        index = (self.time, *read.index) if is_sliced else read.index
        values = values_at(call.operands[operand].shape, index)
        return self.if_has_rows(Substitution(values).expr(call.loads[operand]), self.cell.row)

    def if_has_rows(self, root: Expr, row: Variable) -> Expr:
        """`root`, but it neither loads nor checks anything of a row that only stands in."""
        done: dict[Expr, Expr] = {}
        for x in ex.walk([root] if self.has_rows is not TRUE else []):
            change = Substitution({}, done)
            args, position = [done[arg] for arg in x.args], change.index(x.position)
            if x.op in ("load", "check") and row in x.variables:
                args[-1] = args[-1] & self.has_rows
            done[x] = Expr(x.op, x.dtype, *args, position=position, detail=x.detail)
        return done.get(root, root)

    @property
    def time(self) -> Size:
        return 0 if dim.same(self.step.extent, 1) else self.step.value

    def stores(self, write: Write, at: _Element) -> list[Store]:
        number, is_last = self.first_result + write.output, write.output < self.recurrence.carried
        own: Index = tuple(map(at.change.index, write.index))
        value, mask = at.change.expr(write.value), ex.named(f"{at.name}.stores", dtypes.bool_)
        used = frozenset().union(*map(dim.variables, own))
        mask &= self.has_rows if at.row in used else ex.not_negative(-at.row.value)
        mask &= TRUE if at.unit in used else ex.not_negative(-at.unit.value)
        scalar = ex.named(RESULT, dtypes.widened(value.dtype))
        named = {scalar: ex.widen(value), ex.cast(scalar, value.dtype): value}
        shape = self.io.call.results[number].shape
        stores = self.io.stores_at(number, shape, own if is_last else (self.time, *own), named)
        guarded = functools.partial(self.if_has_rows, row=at.row)
        return [Store(x.slot, x.offset, guarded(x.value), mask & guarded(x.mask)) for x in stores]

    def declare(self, memory: Memory) -> None:
        io, layout = self.io, self.io.layout
        first = self.first_operand + len(self.recurrence.inputs)
        matmuls = zip(self.cell.matmuls, layout.matmuls, memory.matmuls, strict=True)
        for operand, (matmul, own, (offsets, buffer)) in enumerate(matmuls, first):
            name, vector = self.names[matmul], VECTOR_BYTES // matmul.dtype.itemsize
            with self.writer.block(f"struct {name}_shape", ";"):
                io.line(f"typedef {dtype_tag(matmul.dtype)} Dtype;")
                io.constants(INPUTS=own.shape.inputs, OUTPUTS=own.shape.outputs, SPLITS=own.splits)
                io.constants(TILES=own.tiles, CHUNKS=own.chunks, IN_REGISTERS=own.in_registers)
                io.constants(ROWS_AT_ONCE=layout.rows_at_once, **offsets)
                io.struct("Buffer", buffer)
                io.line("template <class Self, class... Arguments>")
                with self.writer.block(
                    "static LG_FN void load(const Self& io, Arguments&&... all)"
                ):
                    io.line(f"io.{name}_load(all...);")
            io.load(f"{name}_load", operand, io.call.operands[operand].shape, vector, widen=False)
        for reduction, offset in zip(self.cell.reductions, memory.reductions, strict=True):
            dtype, kind = reduction.outputs[0].dtype, reduction.kind
            identity = ex.literal(ex.identity(kind, dtype), dtype)
            with self.writer.block(f"struct {self.names[reduction]}_shape", ";"):
                io.line(f"typedef {c_type(dtype)} T;")
                io.constants(PARTIALS=offset)
                with self.writer.block("static LG_FN T identity()"):
                    io.line(f"return {self.writer.value(identity)};")
                io.line("static " + binary_function("combine", dtype, ex.COMBINE[kind]))

    def write(self, groups: Size) -> None:
        writer = self.writer
        rows, steps = writer.index(rows_run(self.recurrence)), writer.index(self.recurrence.length)
        head = f"template <class Io> LG_FN void {self.name}"
        with writer.block(f"{head}({_NAMESPACE}::BlockGroup<Io>& group, idx number) const"):
            writer.line(f"using namespace {_NAMESPACE};")
            for name in (self.names[x] for x in self.cell.matmuls):
                writer.line(f"ResidentMatmul<Io, {name}_shape> {name}(*this, group);")
            writer.line("Stop<Io> stop;")
            stride = f"first += {writer.index(groups)} * ROWS"
            with writer.block(f"for (idx first = number * ROWS; first < {rows}; {stride})"):
                self.start_rows(rows)
                with writer.block(f"if ({steps} > 0)"):
                    self.write_steps(steps)
                last = (x for x in self.cell.writes if x.output < self.recurrence.carried)
                writer.store_all(
                    [s for x in last for at in self.elements for s in self.stores(x, at)]
                )

    def start_rows(self, rows: str) -> None:
        writer = self.writer
        for n, at in enumerate(self.elements):
            writer.line(f"const Element<Io> {at.name}(group, first, {rows}, {n});")
            writer.line(
                f"const idx {at.row.name} = {at.name}.row, {at.unit.name} = {at.name}.unit;"
            )
            for name in (self.names[x] for x in self.cell.matmuls):
                place = f"{at.name}.block_row, {at.name}.block_unit, {at.name}.is_real"
                writer.line(f"const auto {name}_{at.name} = {name}.place({place});")
            for name in (self.names[x] for x in self.cell.reductions):
                reduction = f"RowReduction<Io, {name}_shape>"
                writer.line(f"const {reduction} {name}_{at.name}(group.smem, {at.name});")
            for carry in self.cell.carries:
                own, first = at.change.expr(carry.value), at.change.expr(self.loaded(carry.first))
                writer.line(f"{c_type(own.dtype)} {own.detail} = {writer.value(first)};")

    def for_all(self, expressions: Iterable[Expr]) -> list[Expr]:
        return [at.change.expr(x) for x in expressions for at in self.elements]

    def write_steps(self, steps: str) -> None:
        writer, cell = self.writer, self.cell
        ys = (x for x in cell.writes if x.output >= self.recurrence.carried)
        stores = [store for x in ys for at in self.elements for store in self.stores(x, at)]
        following = self.for_all(carry.following for carry in cell.carries)
        roots = [
            *self.for_all(x for collective in cell.collectives for x in collective.inputs),
            *following,
            *(root for store in stores for root in store.roots),
        ]
        writer.hoist(roots, [self.step])
        loads = _Loads(writer, roots, lambda count: self.set_step(count, steps))
        loads.fetch("0")
        writer.line("#pragma unroll 1")
        with writer.block(f"for (idx count = 0; count < {steps}; ++count)"):
            self.set_step("count", steps)
            for x, name in loads.names.items():
                self.copy(x, name)
            pending, fetching = list(cell.collectives), cell.matmuls[0]
            while pending:
                ready = self.next_ready(pending)
                self.start(ready)
                if fetching in ready:
                    loads.fetch(f"lg_min(count + 1, {steps} - 1)")
                    ahead = f"count + {_PREFETCH_STEPS}"
                    with writer.block(f"if ({ahead} < {steps})"):
                        loads.prefetch(ahead)
                self.compute_without(pending, roots)
                self.finish(ready)
                pending = [x for x in pending if x not in ready]
            writer.store_all(stores)
            # One carry's next value may be another's last.
            for x in following:
                self.copy(x, writer.value(x))
            for own, x in zip(self.for_all(x.value for x in cell.carries), following, strict=True):
                writer.line(f"{own.detail} = {writer.known[x]};")
            writer.line("if (stop.is_asked(group, stop_flag)) return;")

    def set_step(self, count: str, steps: str) -> None:
        time = f"{steps} - 1 - ({count})" if self.recurrence.reverse else count
        self.writer.line(f"const idx {self.step.name} = {time};")

    def copy(self, x: Expr, variable: str) -> None:
        """Let `x` be what `variable` is now."""
        name = self.writer.known[x] = self.writer.fresh("t")
        self.writer.line(f"const {c_type(x.dtype)} {name} = {variable};")

    def compute_without(self, pending: Sequence[Matmul | Reduction], roots: list[Expr]) -> None:
        """All of `roots` that need not wait for `pending`, while the threads exchange."""
        writer, missing = self.writer, set(self.for_all(y for x in pending for y in x.outputs))
        for x in ex.walk(roots, writer.known):
            if not missing.isdisjoint(x.children):
                missing.add(x)
        for x in ex.walk(roots, writer.known, rare=False):
            if x not in missing:
                writer.value(x)

    def next_ready(self, pending: Sequence[Matmul | Reduction]) -> list[Matmul | Reduction]:
        """Those that need no other of `pending`, and so can share a wait."""
        missing = {y for x in pending for y in x.outputs}
        ready = [x for x in pending if missing.isdisjoint(ex.walk(x.inputs))]
        return [x for x in ready if type(x) is type(ready[0])]

    def start(self, ready: Sequence[Matmul | Reduction]) -> None:
        writer = self.writer
        for collective, at in itertools.product(ready, self.elements):
            name = self.names[collective]
            for n, x in enumerate(map(at.change.expr, collective.inputs)):
                if isinstance(collective, Matmul):
                    writer.line(f"{name}.put({name}_{at.name}, {n}, {writer.value(x)});")
                else:
                    writer.line(f"{name}_{at.name}.put({writer.value(x)});")
        for matmul in (x for x in ready if isinstance(x, Matmul)):
            writer.line(f"{self.names[matmul]}.start();")

    def finish(self, ready: Sequence[Matmul | Reduction]) -> None:
        writer = self.writer
        if isinstance(ready[0], Reduction):
            writer.line("__syncthreads();")
        for collective in ready:
            name, is_matmul = self.names[collective], isinstance(collective, Matmul)
            if is_matmul:
                writer.line(f"{name}.finish();")
            for at in self.elements:
                for n, output in enumerate(map(at.change.expr, collective.outputs)):
                    own = f"{name}_{at.name}"
                    value = f"{name}.get({own}, {n})" if is_matmul else f"{own}.get()"
                    writer.line(f"const {c_type(output.dtype)} {output.detail} = {value};")
