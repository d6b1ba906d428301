"""Loop nests: the form that fusion gives to a kernel, and that each backend schedules."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from legato.ir import dim
from legato.ir.dim import Size
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Expr, Slot, Substitution
from legato.loops.index import Variable, digits, points, stride

#: Fewer neighbours than this, as in a row of a patch, fill too little of a line of the cache.
MIN_CONTIGUOUS = 8


@dataclass(frozen=True)
class Store:
    slot: Slot
    offset: Size
    value: Expr
    mask: Expr = TRUE

    @property
    def roots(self) -> tuple[Expr, ...]:
        return (self.value, self.mask, *ex.computed_in(self.offset))

    def changed(self, change: Substitution) -> Store:
        offset = change.index(self.offset)
        return Store(
            change.slot(self.slot), offset, change.expr(self.value), change.expr(self.mask)
        )


@dataclass(frozen=True)
class Nest:
    """Stores to make at every point of `rows` and `columns`.

    Every reduction inside runs over `columns` and is a function of `rows` alone. A store whose
    offset has no column variable is made once for each row. A plain map has no columns.
    """

    rows: tuple[Variable, ...]
    columns: tuple[Variable, ...]
    stores: tuple[Store, ...]
    #: If rows may end before their only column variable does, where: a function of the rows.
    stop: Size | None = None
    #: If the rows are dealt out to pieces, in any fixed way, the piece's number. A store whose
    #: offset has it gets the sum of its values over that piece's rows.
    piece: Variable | None = None

    @property
    def length(self) -> Size:
        """The number of a row's elements."""
        whole = points(self.columns)
        return whole if self.stop is None else dim.minimum(whole, self.stop)

    def column_sums(self) -> list[Store]:
        return [store for store in self.stores if self.piece in dim.variables(store.offset)]

    def expressions(self) -> list[Expr]:
        return ex.walk(root for store in self.stores for root in store.roots)

    def loads(self) -> list[Expr]:
        return [x for x in self.expressions() if x.op == "load"]

    def positions(self) -> list[Size]:
        offsets = [store.offset for store in self.stores] + [x.position for x in self.expressions()]
        return offsets if self.stop is None else [*offsets, self.stop]

    def is_per_row(self, store: Store) -> bool:
        return dim.variables(store.offset).isdisjoint(self.columns)

    def passes(self) -> list[list[Expr]]:
        """The reductions, in groups that need only the results of earlier groups."""
        depth: dict[Expr, int] = {}
        groups: dict[int, list[Expr]] = {}
        for x in self.expressions():
            depth[x] = max((depth[child] for child in x.children), default=0) + (x.op == "reduce")
            if x.op == "reduce":
                groups.setdefault(depth[x], []).append(x)
        return [groups[level] for level in sorted(groups)]

    def substitute(
        self,
        values: Mapping[Variable, Size],
        rows: tuple[Variable, ...],
        columns: tuple[Variable, ...],
    ) -> Nest:
        """The same stores over new variables, which `values` expresses the old ones in."""
        change = Substitution(values)
        stores = tuple(store.changed(change) for store in self.stores)
        stop = None if self.stop is None else change.index(self.stop)
        return Nest(rows, columns, stores, stop, self.piece)


def normalize(nest: Nest) -> Nest:
    """The nest with as few row variables as its accesses allow, and at most one column variable."""
    return with_one_column(merge_adjacent(nest))


def merge_adjacent(nest: Nest) -> Nest:
    positions = nest.positions()
    values: dict[Variable, Size] = {}

    def merge(variables: tuple[Variable, ...], prefix: str) -> tuple[Variable, ...]:
        runs: list[list[Variable]] = []
        for variable in variables:
            if runs and all(_adjacent(p, runs[-1][-1], variable) for p in positions):
                runs[-1].append(variable)
            else:
                runs.append([variable])
        merged = tuple(Variable(f"{prefix}{n}", points(run)) for n, run in enumerate(runs))
        for run, variable in zip(runs, merged, strict=True):
            values.update(dict.fromkeys(run, 0) | {run[-1]: variable.value})
        return merged

    rows, columns = merge(nest.rows, "i"), merge(nest.columns, "j")
    return nest.substitute(values, rows, columns)


def with_one_column(nest: Nest) -> Nest:
    if len(nest.columns) <= 1:
        return nest
    column = Variable("j", points(nest.columns))
    return nest.substitute(digits(column.value, nest.columns), nest.rows, (column,))


def _adjacent(position: Size, outer: Variable, inner: Variable) -> bool:
    """Whether `position` depends on the two variables only through their row-major offset."""
    linear = {}
    for term, factor in dim.terms(position).items():
        if not all(_adjacent(x, outer, inner) for atom in term for x in atom.operands):
            return False
        if outer in term or inner in term:
            linear[term] = factor
    a, b = (stride(dim.from_terms(linear), variable) for variable in (outer, inner))
    return a is not None and b is not None and dim.same(a, b * inner.extent)


def is_dense_along(offset: Size, variable: Variable, run: int = 2) -> bool:
    """Whether steps in `variable` tend to meet `run` neighbours. For choosing a schedule."""
    step = stride(offset, variable)
    if step is None:
        origin = {v: 0 for v in dim.variables(offset) if isinstance(v, Variable)}
        places = (Substitution(origin | {variable: n}).index(offset) for n in range(run))
        return all(_is_unit(b - a) for a, b in itertools.pairwise(places))
    return _is_unit(step)


def _is_unit(step: Size) -> bool:
    return dim.same(step, 1) or dim.same(step, -1)
