"""Which way a reduction's operands lie in memory: along its rows, or across them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops.expr import Expr
from legato.loops.index import Variable, points
from legato.loops.nest import MIN_CONTIGUOUS, Nest, Store, is_dense_along, merge_adjacent

#: A column of up to this many elements is a window, which one thread can take.
SHORT_WINDOW = 64


@dataclass(frozen=True)
class Oriented:
    """A nest whose last row variable or last column variable is the one along which it loads."""

    nest: Nest
    #: Whether it is the row variable, so that neighbouring threads should take neighbouring rows.
    across: bool

    def is_crossed(self, offset: Size) -> bool:
        """Whether an access of every point runs the other way."""
        rows, columns = self.nest.rows, self.nest.columns
        own, others = (rows, columns) if self.across else (columns, rows)
        if not {*rows, *columns} <= dim.variables(offset) or _is_run(offset, own[-1]):
            return False
        return any(_is_run(offset, v) for v in others) and _is_long(own[-1])

    def crossed_loads(self) -> list[Expr]:
        return [x for x in self.nest.loads() if self.is_crossed(x.position)]

    def crossed_stores(self) -> list[Store]:
        return [store for store in self.nest.stores if self.is_crossed(store.offset)]


def orient(nest: Nest) -> Oriented:
    nest = merge_adjacent(nest)
    loads = [x for x in nest.loads() if not x.variables.isdisjoint(nest.columns)]

    def dense_bytes(variable: Variable) -> int:
        if variable in nest.columns and len(nest.columns) > 1 and not _is_long(variable):
            return 0
        dense = (x for x in loads if is_dense_along(x.position, variable, _run(nest, variable)))
        return sum(map(_footprint, dense))

    def densest_last(variables: tuple[Variable, ...]) -> tuple[Variable, ...]:
        best = max(reversed(variables), key=dense_bytes)
        return (*(v for v in variables if v != best), best)

    nest = replace(nest, columns=densest_last(nest.columns))
    if not nest.rows:
        return Oriented(nest, across=False)
    rows = densest_last(nest.rows)
    lead = dense_bytes(rows[-1]) - dense_bytes(nest.columns[-1])
    # Short windows overlap or interleave, so neighbouring rows read the same lines.
    is_window = dim.at_least(SHORT_WINDOW, points(nest.columns)) and _is_long(rows[-1])
    if lead > 0 or (lead == 0 and is_window and any(rows[-1] in x.variables for x in loads)):
        return Oriented(replace(nest, rows=rows), across=True)
    return Oriented(nest, across=False)


def bytes_loaded(loads: Iterable[Expr]) -> int:
    return sum(map(_footprint, loads))


def _footprint(load: Expr) -> int:
    variables = (v for v in load.variables if isinstance(v, Variable))
    return estimate(points(variables)) * load.dtype.itemsize


def _run(nest: Nest, variable: Variable) -> int:
    return MIN_CONTIGUOUS if variable in nest.columns else 2


def _is_long(variable: Variable) -> bool:
    return not dim.at_least(MIN_CONTIGUOUS - 1, variable.extent)


def _is_run(offset: Size, variable: Variable) -> bool:
    return _is_long(variable) and is_dense_along(offset, variable, MIN_CONTIGUOUS)
