"""Index algebra: `Dim` polynomials over loop variables."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

from legato.ir import dim
from legato.ir.dim import Atom, Shape, Size

Index: TypeAlias = tuple[Size, ...]


class Variable(Atom):
    """A loop variable, which runs from 0 to `extent - 1`."""

    def __init__(self, name: str, extent: Size) -> None:
        super().__init__(f"${name}<{dim.key(extent)}>", 0, max(dim.bounds(extent)[1] - 1, 0))
        self.name = name
        self.extent = extent
        self.variables = frozenset([self])

    @property
    def value(self) -> Size:
        return dim.from_atom(self)

    def ceiling(self) -> Size:
        return self.extent - 1

    def __repr__(self) -> str:
        return self.name


def iterate(shape: Shape, prefix: str) -> tuple[tuple[Variable, ...], Index]:
    """Variables that cover `shape`, and the index they make. An axis of 1 needs no variable."""
    variables = [Variable(f"{prefix}{axis}", size) for axis, size in enumerate(shape)]
    index = tuple(0 if dim.same(v.extent, 1) else v.value for v in variables)
    return tuple(v for v in variables if not dim.same(v.extent, 1)), index


def values_at(shape: Shape, index: Index) -> dict[Variable, Size]:
    """The values that put the variables of `iterate(shape, "i")` at `index`."""
    used = (i for i, size in zip(index, shape, strict=True) if not dim.same(size, 1))
    return dict(zip(iterate(shape, "i")[0], used, strict=True))


def points(variables: Iterable[Variable]) -> Size:
    return dim.product(variable.extent for variable in variables)


def flatten(index: Index, shape: Shape) -> Size:
    """The row-major offset of `index`."""
    offset: Size = 0
    for position, size in zip(index, shape, strict=True):
        offset = offset * size + position
    return offset


def unflatten(offset: Size, shape: Shape) -> Index:
    """The index whose row-major offset is `offset`."""
    index: list[Size] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if not dim.same(size, 1)]
    for axis in reversed(axes):
        rest = 0 if axis == axes[0] else dim.floordiv(offset, shape[axis])
        index[axis] = offset - rest * shape[axis]
        offset = rest
    return tuple(index)


def flat_position(variables: Sequence[Variable]) -> Size:
    """The row-major number of the point that `variables` are at."""
    return flatten(tuple(v.value for v in variables), tuple(v.extent for v in variables))


def digits(position: Size, variables: Sequence[Variable]) -> dict[Variable, Size]:
    """Where `variables` are at the point whose row-major number is `position`."""
    return dict(
        zip(variables, unflatten(position, tuple(v.extent for v in variables)), strict=True)
    )


def reshape_index(index: Index, shape: Shape, source: Shape) -> Index:
    """The index into `source` of the element at `index` of its reshape to `shape`."""
    lead = 0
    while lead < min(len(shape), len(source)) and dim.same(shape[lead], source[lead]):
        lead += 1
    return index[:lead] + unflatten(flatten(index[lead:], shape[lead:]), source[lead:])


def broadcast_index(index: Index, source: Shape) -> Index:
    """The index into `source` of the element at `index` of its broadcast."""
    aligned = index[len(index) - len(source) :]
    return tuple(0 if dim.same(size, 1) else i for i, size in zip(aligned, source, strict=True))


def stride(offset: Size, variable: Variable) -> Size | None:
    """How far `offset` moves when `variable` grows by 1, if that is the same everywhere."""
    parts = {}
    for term, factor in dim.terms(offset).items():
        if any(variable in atom.variables for atom in term):
            rest = tuple(atom for atom in term if atom != variable)
            if len(rest) != len(term) - 1 or any(atom.variables for atom in rest):
                return None
            parts[rest] = factor
    return dim.from_terms(parts)


def covering_order(
    offset: Size, variables: Sequence[Variable], size: Size
) -> tuple[Variable, ...] | None:
    """The variables, outermost first, if `offset` visits each of `size` elements exactly once."""
    strides = {variable: stride(offset, variable) for variable in variables}
    order: list[Variable] = []
    while strides:
        step = points(order)
        inner = next((v for v, s in strides.items() if s is not None and dim.same(s, step)), None)
        if inner is None:
            return None
        order.insert(0, inner)
        del strides[inner]
    covered = flat_position(order)
    return tuple(order) if dim.same(covered, offset) and dim.same(points(order), size) else None
