"""The schedules for a nest without reductions: plain maps, and the tiled transpose."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.codegen.vectorize import VectorLoop, peeled, preferred_width
from legato.backends.cuda.target import MAX_STATIC_SMEM, MAX_THREADS
from legato.compiler.backend import VECTOR_BYTES
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops.expr import TRUE, Expr, Substitution
from legato.loops.index import Variable, digits, points, stride
from legato.loops.nest import MIN_CONTIGUOUS, Nest, Store, is_dense_along
from legato.loops.printer import Writer, c_type, from_memory, memory_type

_THREADS = 256
# Elements for each thread where it cannot use wide accesses, to keep enough loads in flight. Of
# those under four bytes it takes twice as many.
_SCALAR_ITEMS = 4
# Below this many elements a kernel is bound by latency, and more threads beat busier ones.
_SMALL = 65536
# Where rows allow only short vectors, a thread takes a whole one's worth, if so many threads are
# left. It holds at most so many in registers.
_MIN_THREADS = 1 << 16
_MAX_LOADS = 16

_TILE = 64
# An axis shorter than this wastes most of a tile, and is served well enough by the cache.
_MIN_TILED = 16
# From so many taps on, the threads of a wide gather each load from a line of their own. That counts
# from so many elements on.
_MIN_TAPS = 3
_MIN_GATHERED = 1 << 20


def map_specs(nest: Nest) -> Iterator[KernelSpec]:
    if nest.rows:
        yield from _tiled(_without_short_end(nest))
        width, shifted = preferred_width(nest, nest.rows[-1]), peeled(nest, nest.rows[-1])
        if _gathers_taps(nest):
            width, shifted = 1, None
        # The peeled form of a single row is as fast, and serves any length.
        is_single = len(nest.rows) == 1 and isinstance(nest.rows[0].extent, dim.Dim)
        if width > 1 and not (shifted and (is_single or shifted.width > 2 * width)):
            yield _wide(nest, VectorLoop(nest.rows[-1], width))
        if shifted and not dim.at_least(_SMALL, points(nest.rows)):
            yield _peeled(nest, shifted)
    yield _scalar(nest)


def _gathers_taps(nest: Nest) -> bool:
    """Whether it moves an axis too short to tile out of the last place, as for filters."""
    steps = [stride(x.position, nest.rows[-1]) for x in nest.loads()]
    if len(steps) != 1 or not isinstance(step := steps[0], int):
        return False
    is_short = _MIN_TAPS <= step < _MIN_TILED and any(dim.same(v.extent, step) for v in nest.rows)
    return is_short and dim.at_least(points(nest.rows), _MIN_GATHERED)


def _wide(nest: Nest, vector: VectorLoop) -> KernelSpec:
    nest = vector.split(nest)
    writer = Writer()
    total = points(nest.rows)
    loads = [x for x in nest.loads() if vector.packed(x.position, x.args[0])]
    dtypes = [x.dtype for x in loads] + [store.slot.dtype for store in nest.stores]
    items = VECTOR_BYTES // (vector.width * max(dtype.itemsize for dtype in dtypes))
    items = min(items, _MAX_LOADS // max(len(loads), 1))
    if items > 1 and dim.at_least(total, items * _MIN_THREADS):
        return _several_vectors(nest, vector, loads, items)
    writer.line(f"const idx item = (idx)blockIdx.x * {_THREADS} + threadIdx.x;")
    writer.line("lg_grid_dep_wait();")
    writer.line(f"if (item >= {writer.index(total)}) return;")
    writer.locate("item", nest.rows)
    vector.store_all(writer, nest.stores)
    return KernelSpec("map", writer, dim.ceildiv(total, _THREADS), _THREADS, vector.conditions)


def _several_vectors(nest: Nest, vector: VectorLoop, loads: list[Expr], items: int) -> KernelSpec:
    """A thread takes `items` short vectors, and makes the wide `loads` of all before it stores."""
    writer, total = Writer(), points(nest.rows)

    @contextmanager
    def each_item() -> Iterator[None]:
        writer.line("#pragma unroll")
        with writer.block(f"for (int k = 0; k < {items}; ++k)"):
            writer.line(f"const idx item = first + k * {_THREADS};")
            with writer.block(f"if (item < {writer.index(total)})"):
                writer.locate("item", nest.rows)
                yield

    names = {x: writer.fresh("loaded") for x in loads}
    writer.line(f"const idx first = (idx)blockIdx.x * {_THREADS * items} + threadIdx.x;")
    for x, name in names.items():
        writer.line(f"Words<{memory_type(x.dtype)}, {vector.width}> {name}[{items}] = {{}};")
    writer.line("lg_grid_dep_wait();")
    with each_item():
        for x, name in names.items():
            writer.line(f"{name}[k] = {vector.load_pack(writer, x)};")
    with each_item():
        for x, name in names.items():
            writer.known[x] = from_memory(f"{name}[k].at(elem)", x.dtype)
        vector.store_all(writer, nest.stores)
    blocks = dim.ceildiv(total, _THREADS * items)
    return KernelSpec("map", writer, blocks, _THREADS, vector.conditions)


def _peeled(nest: Nest, vector: VectorLoop) -> KernelSpec:
    """A thread takes a vector of a row, and the first of each row also take its ends."""
    writer, (*outer, inner) = Writer(), nest.rows
    most = dim.maximum(vector.outer.extent, dim.minimum(inner.extent, vector.most_ends))
    grid = [*outer, Variable("access", most)]
    writer.line(f"const idx item = (idx)blockIdx.x * {_THREADS} + threadIdx.x;")
    writer.line("lg_grid_dep_wait();")
    writer.line(f"if (item >= {writer.index(points(grid))}) return;")
    writer.locate("item", grid)
    with writer.block(f"if (access < {writer.index(vector.count(inner.extent))})"):
        writer.line(f"const idx {inner.name} = access;")
        vector.store_all(writer, vector.split(nest).stores)
    count, position = vector.ends(writer, inner.extent)
    with writer.block(f"if (access < {writer.index(count)})"):
        writer.line(f"const idx {inner.name} = {position('access')};")
        writer.store_all(nest.stores)
    conditions = [inner.extent - vector.most_ends * vector.width] if outer else []
    return KernelSpec("map", writer, dim.ceildiv(points(grid), _THREADS), _THREADS, conditions)


def _scalar(nest: Nest) -> KernelSpec:
    writer, total = Writer(), points(nest.rows)
    narrow = all(store.slot.dtype.itemsize < 4 for store in nest.stores)
    items = 1 if dim.at_least(_SMALL, total) else _SCALAR_ITEMS * (1 + narrow)
    writer.line(f"const idx first = (idx)blockIdx.x * {_THREADS * items} + threadIdx.x;")
    writer.line("lg_grid_dep_wait();")
    writer.line(f"if (first >= {writer.index(total)}) return;")
    _compute_items(writer, nest, _THREADS, items, "first")
    _store_items(writer, nest, _THREADS, items)
    return KernelSpec("map", writer, dim.ceildiv(total, _THREADS * items), _THREADS)


def one_block_spec(nest: Nest, threads: int = 0, writer: Writer | None = None) -> KernelSpec:
    """A barrier lies between its loads and its stores, so it may overwrite whatever it reads."""
    writer, most = writer or Writer(), int(dim.bounds(points(nest.rows))[1])
    items = -(-most // (threads or MAX_THREADS))
    threads = threads or -(-most // (32 * items)) * 32
    writer.line("const idx first = threadIdx.x;")
    writer.line("lg_grid_dep_wait();")
    _compute_items(writer, nest, threads, items, "0")
    writer.line("lg_sync_block();")
    _store_items(writer, nest, threads, items)
    return KernelSpec("map", writer, 1, threads)


def _compute_items(writer: Writer, nest: Nest, threads: int, items: int, spare: str) -> None:
    """Past the end a thread repeats the item `spare`, so that no branch separates the loads."""
    for store in nest.stores:
        writer.line(f"{memory_type(store.slot.dtype)} {store.slot.name}_value[{items}];")
        writer.line(f"idx {store.slot.name}_at[{items}];")
        writer.line(f"bool {store.slot.name}_live[{items}];")
    item, end = f"first + k * {threads}", writer.index(points(nest.rows))
    writer.line("#pragma unroll")
    with writer.block(f"for (int k = 0; k < {items}; ++k)"):
        writer.line(f"const idx item = {item} < {end} ? {item} : {spare};")
        writer.locate("item", nest.rows)
        for store in nest.stores:
            writer.line(f"{store.slot.name}_value[k] = {writer.value(store.value)};")
            writer.line(f"{store.slot.name}_at[k] = {writer.index(store.offset)};")
            writer.line(f"{store.slot.name}_live[k] = {writer.value(store.mask)};")


def _store_items(writer: Writer, nest: Nest, threads: int, items: int) -> None:
    is_inside = f"first + k * {threads} < {writer.index(points(nest.rows))}"
    writer.line("#pragma unroll")
    with writer.block(f"for (int k = 0; k < {items}; ++k) if ({is_inside})"):
        for name in (store.slot.name for store in nest.stores):
            writer.line(f"if ({name}_live[k]) {name}[{name}_at[k]] = {name}_value[k];")


def _without_short_end(nest: Nest) -> Nest:
    """If the last axes are too short to tile, as im2col's are, the nest over a matrix whose rows
    end with the axis along which it loads.
    """
    if not dim.at_least(_MIN_TILED - 1, nest.rows[-1].extent):
        return nest
    for cut in reversed(range(1, len(nest.rows) - 1)):
        down = nest.rows[cut - 1]
        long = not dim.at_least(_MIN_TILED - 1, down.extent)
        if long and any(is_dense_along(x.position, down, MIN_CONTIGUOUS) for x in nest.loads()):
            parts, values = (nest.rows[:cut], nest.rows[cut:]), dict[Variable, Size]()
            matrix = tuple(Variable(f"i{n}", points(part)) for n, part in enumerate(parts))
            for whole, part in zip(matrix, parts, strict=True):
                values.update(digits(whole.value, part))
            return nest.substitute(values, matrix, ())
    return nest


def _tiled(nest: Nest) -> Iterator[KernelSpec]:
    """If some loads or stores run across the others, a spec that turns them on the chip."""
    *others, across = nest.rows

    def is_crossed(offset: Size, down: Variable) -> bool:
        moves = across in dim.variables(offset)
        is_along = is_dense_along(offset, across, MIN_CONTIGUOUS)
        return moves and not is_along and is_dense_along(offset, down)

    for down in reversed(others):
        loads = [x for x in nest.loads() if is_crossed(x.position, down)]
        stores = [x for x in nest.stores if x.mask is TRUE and is_crossed(x.offset, down)]
        sizes = [x.dtype.itemsize for x in (*loads, *(store.value for store in stores))]
        tile = _TILE if sum(sizes) * _TILE * (_TILE + 4) <= MAX_STATIC_SMEM else _TILE // 2
        if sizes and sum(sizes) * tile * (tile + 4) <= MAX_STATIC_SMEM:
            # Single elements of under four bytes make too narrow an access to fill the bus.
            narrow = min(sizes + [store.slot.dtype.itemsize for store in nest.stores]) < 4
            # Where locating an element takes divisions, neighbours share them.
            wide = narrow or any(stride(x.position, across) is None for x in loads)
            most = tile * tile // _THREADS if wide else 1
            widths = tuple(min(preferred_width(nest, v), most) for v in (down, across))
            for pair in dict.fromkeys([widths, (1, 1)]):
                tiles = _Tiles(VectorLoop(down, pair[0]), VectorLoop(across, pair[1]), tile)
                yield tiles.spec(nest, loads, stores)
            return


class _Tiles:
    """A block reads the crossed loads of a tile down one axis, computes it across the other, and
    makes its crossed stores down the first again.
    """

    def __init__(self, down: VectorLoop, across: VectorLoop, tile: int) -> None:
        self.writer, self.down, self.across, self.tile = Writer(), down, across, tile

    def spec(self, nest: Nest, loads: list[Expr], stores: list[Store]) -> KernelSpec:
        writer, axes = self.writer, (self.down.original, self.across.original)
        tiles = [Variable(f"{v.name}_tile", dim.ceildiv(v.extent, self.tile)) for v in axes]
        grid = [*(v for v in nest.rows if v not in axes), *tiles]
        loaded = {x: self._declare(x) for x in loads}
        computed = {store: self._declare(store.value) for store in stores}
        writer.locate("(idx)blockIdx.x", grid)
        writer.line("lg_grid_dep_wait();")
        if loaded:
            self._read(loaded)
            writer.line("__syncthreads();")
        self._compute(nest, loaded, computed)
        if computed:
            writer.line("__syncthreads();")
            self._write(computed)
        large = [v.extent - _MIN_TILED for v in axes]
        conditions = large + self.down.conditions + self.across.conditions
        return KernelSpec("transpose", writer, points(grid), _THREADS, conditions)

    def _declare(self, x: Expr) -> str:
        # An extra word in each row spreads a column of the tile over the banks.
        name, pitch = self.writer.fresh("tile"), self.tile + max(4 // x.dtype.itemsize, 1)
        self.writer.line(f"__shared__ {c_type(x.dtype)} {name}[{self.tile}][{pitch}];")
        return name

    @contextmanager
    def _accesses(self, vector: VectorLoop, *, clamped: bool = False) -> Iterator[str]:
        """A loop over a thread's part of the tile. Gives an element's place in shared memory.

        If `clamped`, a thread beyond an edge repeats the last access, so that no branch separates
        the loads.
        """
        writer, abreast = self.writer, self.tile // vector.width
        other = (self.across if vector is self.down else self.down).original
        positions = {
            vector.outer: f"{vector.outer.name}_tile * {abreast} + near",
            other: f"{other.name}_tile * {self.tile} + far",
        }
        writer.line("#pragma unroll")
        with writer.block(f"for (int k = 0; k < {self.tile * abreast // _THREADS}; ++k)"):
            writer.line(f"const int near = threadIdx.x % {abreast};")
            writer.line(f"const int far = k * {_THREADS // abreast} + threadIdx.x / {abreast};")
            for v, at in positions.items():
                last = writer.index(v.extent - 1)
                writer.line(f"const idx {v.name} = {f'lg_min({at}, {last})' if clamped else at};")
            inside = " && ".join(f"{v.name} < {writer.index(v.extent)}" for v in positions)
            near = f"[near * {vector.width} + elem]" if vector.width > 1 else "[near]"
            with writer.block("" if clamped else f"if ({inside})"):
                yield f"[far]{near}" if vector is self.down else f"{near}[far]"

    def _read(self, loaded: dict[Expr, str]) -> None:
        with self._accesses(self.down, clamped=True) as place:
            loads = {self.down.apply(x): name for x, name in loaded.items()}
            with self.down.each(self.writer, loads):
                for x, name in loads.items():
                    self.writer.line(f"{name}{place} = {self.writer.value(x)};")

    def _compute(self, nest: Nest, loaded: dict[Expr, str], computed: dict[Store, str]) -> None:
        writer, vector = self.writer, self.across
        direct = replace(nest, stores=tuple(x for x in nest.stores if x not in computed))
        with self._accesses(vector) as place:
            for x, name in ((vector.apply(x), name) for x, name in loaded.items()):
                # What all of a vector's elements share is read before the loop over them.
                is_shared = vector.elem not in x.variables
                writer.known[x] = name + (place.replace(" + elem", "") if is_shared else place)
            if values := {name: vector.apply(store.value) for store, name in computed.items()}:
                with vector.each(writer, values.values()):
                    for name, x in values.items():
                        writer.line(f"{name}{place} = {writer.value(x)};")
            vector.store_all(writer, vector.split(direct).stores)

    def _write(self, computed: dict[Store, str]) -> None:
        vector = self.down
        change = Substitution({vector.original: vector.position})
        with self._accesses(vector) as place:
            stores = [
                Store(x.slot, change.index(x.offset), vector.named(name + place, x.slot.dtype))
                for x, name in computed.items()
            ]
            vector.store_all(self.writer, stores)
