"""Giving several launches to a reduction that one cannot do at full speed.

Long rows are cut into pieces, whose partial results a second launch combines. What lies in memory
across the way that the reduction reads is left to a map, which can transpose it on the chip.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from legato.compiler.backend import Backend, Splitting
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.nest_tasks import Slots, reduction_of
from legato.compiler.fusion.online import Form, has_reduction, online_form
from legato.compiler.fusion.orientation import Oriented, bytes_loaded, orient
from legato.compiler.fusion.tasks import Task
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Expr, Substitution
from legato.loops.index import Variable, covering_order, digits, flat_position, points
from legato.loops.nest import Nest, Store, with_one_column


def split_reductions(tasks: Iterable[Task], backend: Backend) -> list[Task]:
    result, whole = [], set[Nest]()
    for task in tasks:
        nest = reduction_of(task)
        if nest is None or nest in whole or not _Splitter(backend).must_split(nest):
            whole.update([nest] if nest else [])
            result.append(task)
            continue
        splitter = _Splitter(backend)
        parts = list(splitter.split(splitter.slots.nest(task)))
        result += (splitter.slots.task(part, [task]) for part in parts)
    return result


class _Splitter:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.slots = Slots()

    def must_split(self, nest: Nest) -> bool:
        oriented = orient(nest)
        return self.is_crossed(oriented) or self.piece_length(oriented) is not None

    def is_crossed(self, oriented: Oriented) -> bool:
        nest = oriented.nest
        is_large = estimate(points(nest.rows + nest.columns)) >= self.backend.costs.min_transposed
        if not is_large or nest.piece:
            return False
        return bool(oriented.crossed_loads() or oriented.crossed_stores())

    def piece_length(self, oriented: Oriented) -> Size | None:
        if oriented.nest.piece or not oriented.nest.passes():
            return None
        nest = with_one_column(oriented.nest)
        online = bool(_online(nest))
        after = bool(_element_stores(nest, reducing=True))
        run = oriented.nest.columns[-1].extent
        splitting = Splitting(
            nest, oriented.across, len(nest.passes()) - online, after, online, run
        )
        return self.backend.piece_length(splitting)

    def split(self, nest: Nest) -> Iterator[Nest]:
        if not nest.passes():
            yield from self.maps(nest)
            return
        oriented = orient(nest)
        nest = oriented.nest
        if self.is_crossed(oriented) and (parts := self.uncrossed(oriented)):
            for part in parts:
                yield from self.split(part)
        elif (length := self.piece_length(oriented)) is not None:
            first, combining, *rest = self.in_pieces(oriented, length)
            yield first
            # A dynamic number of pieces would be cut without end.
            is_fixed = isinstance(points(combining.columns), int)
            yield from self.split(combining) if is_fixed else [combining]
            for part in rest:
                yield from self.split(part)
        else:
            yield nest

    def maps(self, nest: Nest) -> Iterator[Nest]:
        """The launches for a nest that has no reduction left."""
        if per_row := tuple(filter(nest.is_per_row, nest.stores)):
            yield Nest(nest.rows, (), per_row)
        if stores := tuple(store for store in nest.stores if not nest.is_per_row(store)):
            variables = nest.rows + nest.columns
            order = covering_order(stores[-1].offset, variables, points(variables))
            yield Nest(order or variables, (), stores)

    def uncrossed(self, oriented: Oriented) -> list[Nest]:
        """A map and the rest, in the order in which they run."""
        nest, loads = oriented.nest, oriented.crossed_loads()
        early = [x for x in _element_stores(nest, reducing=False) if self.can_precede(nest, x)]
        if early and (loads or not set(early).isdisjoint(oriented.crossed_stores())):
            return [replace(nest, stores=tuple(early)), _after(nest, early)]
        bodies = ex.walk(x.args[0] for group in nest.passes() for x in group)
        if copied := [x for x in loads if x in bodies and not has_reduction(x)]:
            order = nest.columns + nest.rows if oriented.across else nest.rows + nest.columns
            stores = [self.temporary(x, order) for x in copied]
            return [replace(nest, stores=tuple(stores)), _after(nest, stores)]
        late = _element_stores(nest, reducing=True)
        if not late:
            return []
        known = self.row_values(nest, late, {x for group in nest.passes() for x in group})
        first = replace(nest, stores=(*(x for x in nest.stores if x not in late), *known))
        return [first, _after(replace(nest, stores=tuple(late)), known)]

    def can_precede(self, nest: Nest, store: Store) -> bool:
        """Whether it may be made before the others. An update would spoil what they read."""
        node = self.slots.values[store.slot].node
        return node is None or getattr(node.op, "role", None) != "update"

    def temporary(self, value: Expr, variables: Sequence[Variable]) -> Store:
        return Store(
            self.slots.temporary(points(variables), value.dtype), flat_position(variables), value
        )

    def row_values(self, nest: Nest, stores: Sequence[Store], done: set[Expr]) -> list[Store]:
        """Stores of the values of each row that come from `done`, and that `stores` need."""
        roots = [root for store in stores for root in store.roots]
        ready, derived, wanted = set[Expr](), set(done), dict[Expr, None]()
        for x in ex.walk(roots):
            if x in done or (x.op != "reduce" and _is_ready(x, nest, ready)):
                ready.add(x)
                derived.update([x] * (not derived.isdisjoint(x.children)))
        for x in ex.walk(roots, ready):
            wanted.update(dict.fromkeys(x.children))
        wanted.update(dict.fromkeys(roots))
        return [self.temporary(x, nest.rows) for x in wanted if x in ready and x in derived]

    def in_pieces(self, oriented: Oriented, length: Size) -> list[Nest]:
        """The first pass over pieces, the launch that combines them, and any that is left."""
        nest = oriented.nest
        single = Substitution(_one_column(nest))
        pieces = _Pieces(self, oriented, length)
        forms = _online(with_one_column(nest))
        bodies = {x: pieces.partial(single.expr(x)) for x in nest.passes()[0]}
        combined = {x: ex.reduce(x.detail.kind, body, [pieces.piece]) for x, body in bodies.items()}
        change = Substitution({}, {single.expr(x): y for x, y in combined.items()})
        for x in nest.passes()[1] if forms else ():
            if form := forms.get(single.expr(x)):
                combined[x] = ex.reduce(x.detail.kind, change.expr(form(pieces)), [pieces.piece])

        early = [x for x in _element_stores(nest, reducing=False) if self.can_precede(nest, x)]
        left = [store for store in nest.stores if store not in early]
        is_last = len(combined) == sum(map(len, nest.passes()))
        finished = [x for x in left if is_last and nest.is_per_row(x) and self.can_precede(nest, x)]
        if is_last and all(map(nest.is_per_row, left)):
            finished = left
        left = [store for store in left if store not in finished]
        known = self.row_values(nest, left, set(combined))
        change = Substitution({}, combined)
        stores = tuple(store.changed(change) for store in (*finished, *known))
        parts = [
            pieces.nest([store.changed(single) for store in early]),
            Nest(nest.rows, (pieces.piece,), stores),
        ]
        rest = _after(replace(nest, stores=tuple(left)), [*known, *early])
        return [*parts, rest] if left else parts


class _Pieces:
    """The launch that reduces each piece of each row."""

    def __init__(self, splitter: _Splitter, oriented: Oriented, length: Size) -> None:
        self.splitter, self.length = splitter, length
        (self.column,) = with_one_column(oriented.nest).columns
        self.piece = Variable("piece", dim.ceildiv(self.column.extent, length))
        rows = oriented.nest.rows
        self.rows = (self.piece, *rows) if oriented.across else (*rows, self.piece)
        self.stop = self.column.extent - self.piece.value * length
        self.partials: dict[Expr, Store] = {}

    def count(self, dtype: DType) -> Expr:
        return ex.cast(ex.index_value(dim.minimum(self.stop, self.length)), dtype)

    def partial(self, value: Expr) -> Expr:
        if value not in self.partials:
            self.partials[value] = self.splitter.temporary(value, self.rows)
        return ex.load(self.partials[value].slot, self.partials[value].offset)

    def nest(self, others: Sequence[Store]) -> Nest:
        within = Variable("within", self.length)
        change = Substitution({self.column: self.piece.value * self.length + within.value})
        stores = tuple(store.changed(change) for store in (*others, *self.partials.values()))
        is_even = dim.same(self.piece.extent * self.length, self.column.extent)
        return Nest(self.rows, (within,), stores, None if is_even else self.stop)


def _online(nest: Nest) -> dict[Expr, Form]:
    """The reductions of the second pass that can join the first, if that saves a pass."""
    first, second, *_ = passes = [*nest.passes(), []]
    forms = {x: form for x in second if (form := online_form(x, nest.columns[0]))}
    done = {x: ex.named(str(n), x.dtype) for n, x in enumerate([*first, *forms])}
    change = Substitution({}, done)
    rest = replace(nest, stores=tuple(store.changed(change) for store in nest.stores))
    return forms if len(rest.passes()) < len(passes) - 2 else {}


def _one_column(nest: Nest) -> dict[Variable, Size]:
    (column,) = with_one_column(nest).columns
    return digits(column.value, nest.columns)


def _is_ready(x: Expr, nest: Nest, ready: set[Expr]) -> bool:
    return x.variables.isdisjoint(nest.columns) and ready.issuperset(x.children)


def _element_stores(nest: Nest, *, reducing: bool) -> list[Store]:
    stores = (store for store in nest.stores if not nest.is_per_row(store))
    return [store for store in stores if any(map(has_reduction, store.roots)) == reducing]


def _after(nest: Nest, made: Sequence[Store]) -> Nest:
    """What is left of `nest` once `made` are. It loads their values, unless that reads more."""
    loads = {}
    for store in (store for store in made if store.mask is TRUE):
        load = ex.load(store.slot, store.offset)
        sources = (x for x in ex.walk([store.value]) if x.op == "load")
        if has_reduction(store.value) or 2 * bytes_loaded(sources) >= bytes_loaded([load]):
            loads[store.value] = load
    change = Substitution({}, loads)
    return replace(nest, stores=tuple(x.changed(change) for x in nest.stores if x not in made))
