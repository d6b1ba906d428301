"""Giving each thread several neighbouring elements, so that it moves them with one instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from legato.backends.cuda.codegen.kernel import multiple_of
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.loops import expr as ex
from legato.loops.expr import TRUE, Expr, Slot
from legato.loops.index import Variable, stride
from legato.loops.nest import Nest, Store, is_dense_along
from legato.loops.printer import Writer, from_memory, memory_type

_MAX_ACCESS_BYTES = 16
# Of any one buffer, a thread takes at most this many bytes at a time.
_MAX_BYTES = 32
# A row of fewer vectors than this has too many of its elements in its ends.
_MIN_PEELED = 16


def _accesses(nest: Nest, variable: Variable) -> list[tuple[Slot, Size, Expr]]:
    """The buffer, offset and mask of each load and store that moves with `variable`."""
    loads = [(x.detail, x.position, x.args[0]) for x in nest.loads()]
    stores = [(x.slot, x.offset, x.mask) for x in nest.stores]
    return [access for access in loads + stores if variable in dim.variables(access[1])]


def _full_width(nest: Nest, variable: Variable) -> int:
    accesses = _accesses(nest, variable)
    sizes = [slot.dtype.itemsize for slot, at, _ in accesses if is_dense_along(at, variable)]
    return min(_MAX_ACCESS_BYTES // min(sizes), _MAX_BYTES // max(sizes)) if sizes else 1


def peeled(nest: Nest, variable: Variable) -> VectorLoop | None:
    """Vectors that start where each row first is aligned, if that is alike in all the buffers."""
    width, accesses = _full_width(nest, variable), _accesses(nest, variable)
    if width == 1 or dim.at_least(_MIN_PEELED * width - 1, variable.extent):
        return None
    base = accesses[0][1] - variable.value
    if variable in dim.variables(base) or ex.computed_in(base):
        return None
    start = dim.ceildiv(base, width) * width - base
    vector = VectorLoop(variable, width, conditional=False, start=start)
    change = ex.Substitution({variable: vector.position})
    wide = (vector.packed(change.index(at), change.expr(mask)) for _, at, mask in accesses)
    return vector if all(wide) else None


def preferred_width(nest: Nest, variable: Variable) -> int:
    """How many consecutive values of `variable` a thread should take."""
    width = _full_width(nest, variable)
    longest = dim.bounds(variable.extent)[1]
    while width > 1 and (
        width > longest or (isinstance(variable.extent, int) and variable.extent % width)
    ):
        width //= 2
    return width


@dataclass
class VectorLoop:
    """A loop variable split as `start + outer * width + elem`."""

    original: Variable
    width: int
    #: Whether to use wide accesses that are aligned only for some sizes.
    conditional: bool = True
    #: What the code written so far requires of the sizes.
    conditions: list[Size] = field(default_factory=list)
    #: If the loop is peeled, the elements before the first vector. Its ends are then taken singly.
    start: Size | None = None

    def __post_init__(self) -> None:
        extent = self.original.extent
        self.outer = Variable(self.original.name, dim.floordiv(extent, self.width))
        self.elem = Variable("elem", self.width)
        if self.start is None:
            self.conditions.append(multiple_of(extent, self.width))

    @property
    def position(self) -> Size:
        first = self._head + self.outer.value * self.width
        return first + (self.elem.value if self.width > 1 else 0)

    @property
    def _head(self) -> Size:
        return 0 if self.start is None else self.start

    def count(self, length: Size) -> Size:
        """The vectors in a row of `length` elements."""
        return dim.floordiv(dim.maximum(length - self._head, 0), self.width)

    @property
    def most_ends(self) -> int:
        return 2 * (self.width - 1)

    def ends(self, writer: Writer, length: Size) -> tuple[Size, Callable[[str], str]]:
        """How many elements of a row are in no vector, and from the number of one its position."""
        middle = self.count(length) * self.width
        head, skipped = writer.index(self._head), writer.index(middle)
        return length - middle, lambda n: f"{n} < {head} ? {n} : {n} + {skipped}"

    def split(self, nest: Nest) -> Nest:
        """`nest` with `outer` in place of the original variable. `each` defines `elem`."""
        rows, columns = (
            tuple(self.outer if v == self.original else v for v in group)
            for group in (nest.rows, nest.columns)
        )
        return nest.substitute({self.original: self.position}, rows, columns)

    def named(self, text: str, dtype: DType) -> Expr:
        """A value of the surrounding code for each element. `text` may end in `[elem]`."""
        if self.width == 1:
            return ex.named(text.replace("[elem]", "[0]"), dtype)
        return Expr("named", dtype, position=self.elem.value, detail=text)

    def apply(self, x: Expr) -> Expr:
        return ex.Substitution({self.original: self.position}).expr(x)

    def packed(self, offset: Size, mask: Expr) -> tuple[Size, Expr] | None:
        """The first element's offset and a mask for all, if the elements are one aligned access."""
        step = stride(offset, self.elem)
        uniform = self._uniform(mask)
        if step is None or not dim.same(step, 1) or uniform is None:
            return None
        base = offset - self.elem.value
        unproven = self.multiples(base)
        if unproven and (not self.conditional or any(dim.at_least(-1, c) for c in unproven)):
            return None
        self.conditions += unproven
        return base, uniform

    def multiples(self, position: Size) -> list[Size]:
        """What the sizes must meet for `position` to be a multiple of the width everywhere."""
        factors: dict[tuple[dim.Atom, ...], Size] = {}
        for term, factor in dim.terms(position).items():
            varying = tuple(atom for atom in term if not ex.is_size(atom))
            fixed = dim.product(dim.from_atom(atom) for atom in term if ex.is_size(atom))
            factors[varying] = factors.get(varying, 0) + fixed * factor
        conditions = [multiple_of(factor, self.width) for factor in factors.values()]
        return [c for c in conditions if not dim.at_least(c, 0)]

    def _uniform(self, mask: Expr) -> Expr | None:
        """`mask` without the element, if it is the same for all elements."""
        if self.elem not in mask.variables:
            return mask
        if mask.op == "not_negative":
            coarse = dim.floordiv(mask.position, self.width)
            return None if self.elem in dim.variables(coarse) else ex.not_negative(coarse)
        if mask.op == "infix" and mask.detail == "&":
            a, b = map(self._uniform, mask.args)
            return None if a is None or b is None else a & b
        return None

    def pack_type(self, slot: Slot) -> str:
        return f"Pack<{memory_type(slot.dtype)}, {self.width}>"

    def load_pack(self, writer: Writer, load: Expr) -> str | None:
        """An expression for all the elements of `load`, if one access gets them."""
        packed = self.packed(load.position, load.args[0])
        if packed is None:
            return None
        base, mask = packed
        live = "" if mask is TRUE else f", {writer.value(mask)}"
        address = writer.element(load.detail, base)
        return f"lg_load<{memory_type(load.detail.dtype)}, {self.width}>(&{address}{live})"

    @contextmanager
    def each(self, writer: Writer, roots: Iterable[Expr]) -> Iterator[None]:
        """A loop over the elements, in which the wide loads that `roots` need are at hand."""
        roots = list(roots)
        writer.hoist(roots, [self.elem])
        packs = {}
        for x in ex.walk(roots, writer.known):
            if x.op == "load" and (pack := self.load_pack(writer, x)):
                packs[x] = writer.fresh("pack")
                writer.line(f"const auto {packs[x]} = {pack};")
        writer.line("#pragma unroll")
        with writer.block(f"for (idx elem = 0; elem < {self.width}; ++elem)"):
            for x, name in packs.items():
                writer.known[x] = from_memory(f"{name}.at[elem]", x.detail.dtype)
            yield

    def store_all(self, writer: Writer, stores: Sequence[Store]) -> None:
        """Make `stores` for every element, after everything that any of them reads."""
        if self.width == 1:
            writer.store_all(stores)
            return
        names = [writer.fresh("result") for _ in stores]
        wide = [self.packed(store.offset, store.mask) for store in stores]
        pairs = [bool(at) and _rounds_to_bf16(x.value) for x, at in zip(stores, wide, strict=True)]
        for store, name, in_pairs in zip(stores, names, pairs, strict=True):
            type = f"Pack<f32, {self.width}>" if in_pairs else self.pack_type(store.slot)
            writer.line(f"{type} {name};")
        with self.each(writer, (root for store in stores for root in store.roots)):
            for store, name, in_pairs in zip(stores, names, pairs, strict=True):
                value = store.value.args[0] if in_pairs else store.value
                writer.line(f"{name}.at[elem] = {writer.value(value)};")
            for store, name, packed in zip(stores, names, wide, strict=True):
                if packed is None:
                    target = writer.element(store.slot, store.offset)
                    writer.line(writer.guarded(store.mask, f"{target} = {name}.at[elem];"))
        for store, name, packed, in_pairs in zip(stores, names, wide, pairs, strict=True):
            if packed is not None:
                target = writer.element(store.slot, packed[0])
                vector = f"lg_to_bf16_pairs({name})" if in_pairs else name
                writer.line(writer.guarded(packed[1], f"lg_store(&{target}, {vector});"))


def _rounds_to_bf16(x: Expr) -> bool:
    return x.op == "cast" and (x.dtype, x.args[0].dtype) == (dtypes.bfloat16, dtypes.float32)
