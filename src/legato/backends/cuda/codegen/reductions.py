"""The row and column schedules for a nest with reductions.

Both give each row to a group of threads, which makes one pass over it for each level of reductions
and one for the stores. In the row schedule the group is neighbouring threads, and each takes a
vector of the row. In the column schedule neighbouring threads have neighbouring vectors of rows.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.codegen.row_layouts import (
    BYTES_IN_FLIGHT,
    MAX_ACCESSES,
    REGISTER_BYTES,
    RowLayout,
    layouts,
    register_bytes,
    reused_loads,
)
from legato.backends.cuda.codegen.vectorize import VectorLoop
from legato.backends.cuda.target import MAX_THREADS, Target
from legato.compiler.fusion.online import has_reduction
from legato.compiler.fusion.orientation import SHORT_WINDOW, orient
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.loops import expr as ex
from legato.loops.expr import Expr, Substitution
from legato.loops.index import Variable, points
from legato.loops.nest import Nest, Store, with_one_column
from legato.loops.printer import Writer, c_type, from_memory, memory_type

# A thread that keeps more of a row than this cannot also keep what it has computed from that.
_ROOMY_BYTES = 64
# Of one exchange in the column schedule. Each size takes static shared memory of its own.
_EXCHANGED_BYTES = 12 << 10


def reduction_specs(nest: Nest, target: Target) -> Iterator[KernelSpec]:
    oriented = orient(nest)
    nest = with_one_column(oriented.nest)
    for layout, conditions in layouts(nest, oriented.across and not nest.piece, target):
        spec = RowWriter(nest, layout).spec()
        spec.conditions += conditions
        yield spec


@dataclass
class _Part:
    """Elements of a row that are accessed alike: its vectors, or the odd ones at its ends."""

    vector: VectorLoop
    column: Variable
    #: The number of accesses, and from the number of one the value of `column`.
    count: Size
    position: Callable[[str], str]
    #: The most accesses that a thread makes.
    steps: int | None
    #: For loads that stay in registers, the array with a value for each step.
    kept: dict[Expr, str] = field(default_factory=dict)


class RowWriter:
    """Writes the passes over one row, for a thread that is number `member` in its group."""

    def __init__(self, nest: Nest, layout: RowLayout) -> None:
        self.writer, self.nest, self.layout, self.vector = Writer(), nest, layout, layout.vector
        self.rows = (*nest.rows[:-1], self.vector.outer) if layout.across else nest.rows
        self.parts = list(self._parts())
        #: The accumulator that stands for each reduction that has been made.
        self.results: dict[Expr, Expr] = {}
        self.exchanges = 0
        self.is_crowded = False

    def _parts(self) -> Iterator[_Part]:
        vector, layout, (column,) = self.vector, self.layout, self.nest.columns
        if layout.across:
            yield _Part(vector, column, self.nest.length, str, layout.steps)
            return
        yield _Part(vector, vector.outer, vector.count(self.nest.length), str, layout.steps)
        if vector.start is not None:
            count, position = vector.ends(self.writer, self.nest.length)
            steps = -(-vector.most_ends // layout.group)
            yield _Part(VectorLoop(column, 1), column, count, position, steps)

    def spec(self) -> KernelSpec:
        writer, layout = self.writer, self.layout
        rank = f"blockIdx.x % {layout.blocks} * {layout.members}"
        own = f"threadIdx.x / {layout.rows}" if layout.across else f"threadIdx.x % {layout.members}"
        writer.line(f"const idx member = {f'{rank} + {own}' if layout.group > 1 else 0};")
        row = f"threadIdx.x % {layout.rows}" if layout.across else f"threadIdx.x / {layout.members}"
        first = f"(idx)(blockIdx.x / {layout.blocks}) * {layout.rows}"
        blocks = dim.ceildiv(points(self.rows), layout.rows) * layout.blocks
        if self.nest.piece:
            blocks = self.nest.piece.extent
            self._with_column_sums(self.nest.piece, first, row)
        else:
            self.locate(f"{first} + {row}")
            if layout.blocks > 1 and not layout.across and self.nest.passes():
                self._start_cluster()
            writer.line("lg_grid_dep_wait();")
            self.one_row({})
        return KernelSpec(
            "column_reduce" if layout.across else "row_reduce",
            writer,
            blocks,
            layout.threads,
            self.vector.conditions,
            '#include "reductions.cuh"',
            layout.blocks,
            MAX_THREADS // layout.threads if self.is_crowded else 0,
        )

    def locate(self, row: str) -> None:
        writer = self.writer
        writer.line(f"const idx row = {row};")
        # Threads past the last row repeat it, since their neighbours need them to reduce.
        writer.line(f"const idx source_row = lg_min(row, {writer.index(points(self.rows) - 1)});")
        writer.locate("source_row", self.rows)

    def _with_column_sums(self, piece: Variable, first: str, row: str) -> None:
        """A block takes rows in turn, and adds up the columns of those in registers."""
        writer, layout, (part,) = self.writer, self.layout, self.parts
        sums = {store: writer.fresh("sums") for store in self.nest.column_sums()}
        for name in sums.values():
            writer.line(f"f32 {name}[{part.steps}][{self.vector.width}] = {{}};")
        writer.line("lg_grid_dep_wait();")
        total, apart = writer.index(points(self.rows)), piece.extent * layout.rows
        with writer.block(f"for (idx first = {first}; first < {total}; first += {apart})"):
            self.locate(f"first + {row}")
            self.one_row(sums, ahead=f"first + {apart} + {row}")
            # With two exchanges, each one's barrier keeps warps from overwriting the other's parts.
            if self.exchanges == 1:
                self._sync_group()
        writer.line(f"const idx {piece.name} = blockIdx.x;")
        sizes = f"{layout.members}, {layout.threads}, {self.nest.length}"
        for store, name in sums.items():
            parameters = f"idx {self.vector.original.name}, f32 total"
            with writer.block(f"lg_sum_groups<{sizes}>({name}, [&]({parameters})", ");"):
                writer.line(f"{writer.element(store.slot, store.offset)} = total;")

    def one_row(self, sums: dict[Store, str], ahead: str | None = None) -> None:
        writer, nest = self.writer, self.nest
        self._keep_loads()
        if ahead:
            self._prefetch(ahead)
        for reductions in nest.passes():
            self._reduce(reductions)
        change = Substitution({}, self.results)
        stores = [store.changed(change) for store in nest.stores if store not in sums]
        terms = {name: change.expr(store.value) for store, name in sums.items()}
        with writer.block(f"if (row < {writer.index(points(self.rows))})"):
            if per_row := [store for store in stores if nest.is_per_row(store)]:
                with writer.block("if (member == 0)"):
                    if self.layout.across:
                        self._store(self.parts[0], per_row)
                    else:
                        writer.store_all(per_row)
            stores = [store for store in stores if not nest.is_per_row(store)]
            roots = [*terms.values(), *(root for store in stores for root in store.roots)]
            for part in self.parts if roots else ():
                with self._sweep(part, roots):
                    self._fold(part, [("sum", f"{n}[step][elem]", x) for n, x in terms.items()])
                    self._store(part, stores)

    def _store(self, part: _Part, stores: Sequence[Store]) -> None:
        change = Substitution({part.vector.original: part.vector.position})
        part.vector.store_all(self.writer, [store.changed(change) for store in stores])

    def _reduce(self, reductions: Sequence[Expr]) -> None:
        """Compute one pass, leaving the results known to all threads of the group."""
        writer, layout = self.writer, self.layout
        names = {x: writer.fresh("acc") for x in reductions}
        width, each = (self.vector.width, "[elem]") if layout.across else (1, "[0]")
        for x, name in names.items():
            start = writer.value(ex.literal(ex.identity(x.detail.kind, x.dtype), x.dtype))
            writer.line(f"{c_type(x.dtype)} {name}[{width}] = {{{', '.join([start] * width)}}};")
        change = Substitution({}, self.results)
        terms = [(x.detail.kind, name + each, change.expr(x.args[0])) for x, name in names.items()]
        for part in self.parts:
            with self._sweep(part, [body for _, _, body in terms]):
                self._fold(part, terms)
        combiners = {x: self._combiner(x.detail.kind, x.dtype) for x in reductions}
        if layout.across:
            self._exchange_across(names, combiners)
        elif layout.members > 32:
            self.exchange(names, combiners)
        else:
            for x, name in names.items():
                writer.line(f"*{name} = lg_reduce_warp<{layout.members}>(*{name}, {combiners[x]});")
        named = self.vector.named if layout.across else ex.named
        self.results |= {x: named(name + each, x.dtype) for x, name in names.items()}

    def _exchange_across(self, names: dict[Expr, str], combiners: dict[Expr, str]) -> None:
        """Reductions of one kind share their barriers, as far as shared memory allows."""
        layout, kinds = self.layout, defaultdict[object, list[Expr]](list)
        sizes = f"{layout.rows}, {layout.threads}, {layout.blocks}"
        for x in names:
            kinds[x.detail.kind, x.dtype].append(x)
        for alike in kinds.values():
            values = layout.threads // max(layout.rows, 32) * layout.rows * self.vector.width
            most = max(_EXCHANGED_BYTES // (values * alike[0].dtype.itemsize), 1)
            for first in range(0, len(alike), most):
                arrays = ", ".join(names[x] for x in alike[first : first + most])
                self.writer.line(f"lg_reduce_strided<{sizes}>({combiners[alike[0]]}, {arrays});")

    def exchange(self, names: dict[Expr, str], combiners: dict[Expr, str]) -> None:
        """Combine the accumulators of a row's warps."""
        writer, layout = self.writer, self.layout
        sizes = f"{layout.members}, {layout.threads}, {layout.blocks}"
        barrier = f"barriers[{self.exchanges}]"
        if layout.blocks > 1 and not self.exchanges:
            writer.line("lg_cluster_wait();")
        for x, name in names.items():
            writer.line(f"__shared__ Parts<{c_type(x.dtype)}, {sizes}> {name}_parts;")
            arguments = [f"*{name}", combiners[x], *[barrier] * (layout.blocks > 1)]
            writer.line(f"{name}_parts.share({', '.join(arguments)});")
        if layout.blocks > 1:
            nbytes = " + ".join(f"{name}_parts.BYTES" for name in names.values())
            writer.line(f"if (threadIdx.x == 0) {barrier}.arrive_expect({nbytes});")
            writer.line(f"{barrier}.wait(0);")
        else:
            self._sync_group()
        for x, name in names.items():
            writer.line(f"*{name} = {name}_parts.gather({combiners[x]});")
        self.exchanges += 1

    def _sync_group(self) -> None:
        """Named barriers let groups drift apart, but limit the blocks of an SM."""
        members = self.layout.members
        named = f"lg_named_barrier<{members}>(1 + threadIdx.x / {members});"
        self.writer.line(named if self.nest.piece else "__syncthreads();")

    def _start_cluster(self) -> None:
        """An mbarrier for each pass."""
        writer, count = self.writer, len(self.nest.passes())
        writer.line(f"__shared__ u64 barrier_words[{count}];")
        writer.line("const Mbarrier barriers = {(u32)__cvta_generic_to_shared(barrier_words)};")
        # The assembler counts mbarriers by these instructions, and synccheck relies on that count.
        for n in range(count):
            writer.line(f"if (threadIdx.x == 0) barriers[{n}].init(1);")
        writer.line("lg_mbarrier_init_fence();")
        writer.line("lg_cluster_arrive();")

    def _fold(self, part: _Part, terms: Sequence[tuple[str, str, Expr]]) -> None:
        """For each kind of reduction, variable and body: fold the body into the variable."""
        bodies = [part.vector.apply(body) for _, _, body in terms]
        if bodies:
            with part.vector.each(self.writer, bodies):
                for (kind, target, _), body in zip(terms, bodies, strict=True):
                    self._combine(kind, target, body)

    def _combine(self, kind: str, target: str, value: Expr) -> None:
        if kind in ("max", "min") and value.dtype == dtypes.float32:
            self.writer.line(f"{target} = lg_{kind}_or_nan({target}, {self.writer.value(value)});")
        else:
            self.writer.combine(kind, target, value)

    def _combiner(self, kind: str, dtype: dtypes.DType) -> str:
        type, name = c_type(dtype), self.writer.fresh("combine")
        with self.writer.block(f"const auto {name} = []({type} a, {type} b)", ";"):
            self._combine(kind, "a", ex.named("b", dtype))
            self.writer.line("return a;")
        return name

    @contextmanager
    def _steps(self, part: _Part, count: int | None, first: str = "member") -> Iterator[None]:
        """An unrolled loop over `count` of this thread's accesses."""
        writer = self.writer
        writer.line("#pragma unroll")
        with writer.block(f"for (int step = 0; step < {count}; ++step)"):
            writer.line(f"const idx access = {first} + step * {self.layout.group};")
            with writer.block(f"if (access < {writer.index(part.count)})"):
                writer.line(f"const idx {part.column.name} = {part.position('access')};")
                yield

    @contextmanager
    def _sweep(self, part: _Part, roots: Iterable[Expr]) -> Iterator[None]:
        """A loop over this thread's accesses, in runs whose loads all come before their use."""
        writer, group = self.writer, self.layout.group
        roots = list(map(part.vector.apply, roots))
        for x, name in part.kept.items():
            if self.is_crowded and part.vector.elem in x.variables:
                writer.line(f"lg_forget({name});")
        self._hoist(part, roots)
        loads = [x for x in ex.walk(roots, {*writer.known, *part.kept}) if self._is_direct(part, x)]
        nbytes = sum(self._bytes(part, x) for x in loads)
        run = max(min(BYTES_IN_FLIGHT // max(nbytes, 1), MAX_ACCESSES), 2)
        most = max(2 * run if nbytes else 0, 4, SHORT_WINDOW * (group == 1))
        if part.steps is not None and (part.kept or self.nest.piece or part.steps <= most):
            known = self._load(part, self._affordable(part, loads, part.steps), part.steps)
            with self._steps(part, part.steps):
                self._use(part, part.kept | known)
                yield
            return
        end = writer.index(part.count)
        writer.line("#pragma unroll 1")
        with writer.block(f"for (idx run = member; run < {end}; run += {run * group})"):
            known = self._load(part, self._affordable(part, loads, run), run, "run")
            with self._steps(part, run, "run"):
                self._use(part, known)
                yield

    def _hoist(self, part: _Part, roots: Sequence[Expr]) -> None:
        """Compute what `roots` need of the row alone."""
        writer, vector = self.writer, part.vector
        writer.hoist(roots, [part.column, vector.elem])
        if not self.layout.across:
            return
        inner = (x for x in ex.walk(roots, writer.known) if part.column in x.variables)
        needed = dict.fromkeys(child for x in inner for child in x.children)
        names = {
            x: writer.fresh("of_row")
            for x in needed
            if vector.elem in x.variables and part.column not in x.variables
            if x.op != "named" and x not in writer.known
        }
        for x, name in names.items():
            writer.line(f"{c_type(x.dtype)} {name}[{vector.width}];")
        if names:
            with vector.each(writer, names):
                for x, name in names.items():
                    writer.line(f"{name}[elem] = {writer.value(x)};")
        writer.known.update({x: f"{name}[elem]" for x, name in names.items()})

    def _is_direct(self, part: _Part, x: Expr) -> bool:
        """Whether it is a load of the column that one instruction makes."""
        if x.op != "load" or part.column not in x.variables or ex.computed_in(x.position):
            return False
        return part.vector.elem not in x.variables or bool(
            part.vector.packed(x.position, x.args[0])
        )

    def _bytes(self, part: _Part, load: Expr) -> int:
        return register_bytes(load, part.vector.width if part.vector.elem in load.variables else 1)

    def _affordable(self, part: _Part, loads: Sequence[Expr], steps: int) -> list[Expr]:
        """As many of `loads` as there are registers for. Those that all rows share come last."""
        room = REGISTER_BYTES - steps * sum(self._bytes(part, x) for x in part.kept)
        room -= REGISTER_BYTES // 2 * bool(self.nest.piece)
        chosen = []
        for x in sorted(loads, key=lambda x: x.variables.isdisjoint(self.rows)):
            room -= steps * self._bytes(part, x)
            chosen += [x] * (room >= 0)
        return chosen

    def _load(
        self, part: _Part, loads: Sequence[Expr], steps: int, first: str = "member"
    ) -> dict[Expr, str]:
        """Read `loads` for several steps at once. Gives the names of their arrays."""
        writer, vector = self.writer, part.vector
        names = {x: writer.fresh("loaded") for x in loads}
        for x, name in names.items():
            words = f"Words<{memory_type(x.dtype)}, {vector.width}>"
            type = words if vector.elem in x.variables else c_type(x.dtype)
            writer.line(f"{type} {name}[{steps}] = {{}};")
        if loads:
            with self._steps(part, steps, first):
                for x, name in names.items():
                    writer.line(f"{name}[step] = {self._loaded(vector, x)};")
        return names

    def _loaded(self, vector: VectorLoop, load: Expr) -> str:
        writer = self.writer
        if vector.elem not in load.variables:
            return writer.value(load)
        if pack := vector.load_pack(writer, load):
            return pack
        name = writer.fresh("gathered")
        writer.line(f"{vector.pack_type(load.detail)} {name};")
        with vector.each(writer, [load]):
            writer.line(f"{name}.at[elem] = {writer.value(load)};")
        return name

    def _use(self, part: _Part, arrays: dict[Expr, str]) -> None:
        for x, name in arrays.items():
            elem = from_memory(f"{name}[step].at(elem)", x.dtype)
            self.writer.known[x] = elem if part.vector.elem in x.variables else f"{name}[step]"

    def _keep_loads(self) -> None:
        """Read into registers, all at once, the parts of the row that several passes need.

        If it has little to read, a thread also takes the rest, and so waits for memory only once.
        """
        main, kept = self.parts[0], reused_loads(self.nest)

        def nbytes(loads: Iterable[Expr]) -> int:
            return (main.steps or 0) * sum(self._bytes(main, main.vector.apply(x)) for x in loads)

        if not 0 < nbytes(kept) <= REGISTER_BYTES:
            return
        self.is_crowded = not self.nest.piece and nbytes(kept) > _ROOMY_BYTES
        direct = (x for x in self.nest.loads() if self._is_direct(main, main.vector.apply(x)))
        every = list(dict.fromkeys([*kept, *(x for x in direct if not has_reduction(x))]))
        kept = every if self.layout.is_brief and nbytes(every) <= REGISTER_BYTES else kept
        for part in self.parts:
            loads = list(map(part.vector.apply, kept))
            self._hoist(part, loads)
            part.kept = self._load(part, loads, part.steps or 1)

    def _prefetch(self, row: str) -> None:
        """Have the cache fetch what will be kept of another row."""
        writer, (part,) = self.writer, self.parts
        first = Substitution({self.vector.elem: 0})
        with writer.block(f"if ({row} < {writer.index(points(self.rows))})"):
            self.locate(row)
            with self._steps(part, part.steps):
                for x in part.kept:
                    if x.args[0] is ex.TRUE and not ex.computed_in(x.position):
                        address = writer.element(x.detail, first.index(x.position))
                        writer.line(f"lg_prefetch(&{address});")
