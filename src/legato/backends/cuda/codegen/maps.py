"""The two schedules for a nest without reductions: the plain map, and the tiled transpose."""

from collections.abc import Iterator
from contextlib import contextmanager

from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.codegen.vectorize import VectorLoop, preferred_width
from legato.backends.cuda.target import MAX_STATIC_SMEM
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops.expr import Expr
from legato.loops.index import Variable, points, stride, unflatten
from legato.loops.nest import MIN_CONTIGUOUS, Nest, is_dense_along
from legato.loops.printer import Writer, c_type, memory_type

_THREADS = 256
# Elements for each thread where it cannot use wide accesses, to keep enough loads in flight.
_SCALAR_ITEMS = 4
# Below this many elements a kernel is bound by latency, and more threads beat busier ones.
_SMALL = 65536

_TILE = 64
# An axis shorter than this wastes most of a tile, and is served well enough by the cache.
_MIN_TILED = 16


def map_specs(nest: Nest) -> Iterator[KernelSpec]:
    if nest.rows:
        yield from _tiled(_without_short_end(nest))
        width = preferred_width(nest, nest.rows[-1])
        if width > 1:
            yield _wide(nest, VectorLoop(nest.rows[-1], width))
    yield _scalar(nest)


def _wide(nest: Nest, vector: VectorLoop) -> KernelSpec:
    nest = vector.split(nest)
    writer = Writer()
    total = points(nest.rows)
    writer.line(f"const idx item = (idx)blockIdx.x * {_THREADS} + threadIdx.x;")
    writer.line("lg_grid_dep_wait();")
    writer.line(f"if (item >= {writer.index(total)}) return;")
    writer.locate("item", nest.rows)
    vector.store_all(writer, nest.stores)
    return KernelSpec("map", writer, dim.ceildiv(total, _THREADS), _THREADS, vector.conditions)


def _scalar(nest: Nest) -> KernelSpec:
    writer = Writer()
    total = points(nest.rows)
    items = 1 if dim.at_least(_SMALL, total) else _SCALAR_ITEMS
    end = writer.index(total)
    each = f"for (int k = 0; k < {items}; ++k)"
    writer.line(f"const idx first = (idx)blockIdx.x * {_THREADS * items} + threadIdx.x;")
    writer.line("lg_grid_dep_wait();")
    writer.line(f"if (first >= {end}) return;")
    for store in nest.stores:
        writer.line(f"{memory_type(store.slot.dtype)} {store.slot.name}_value[{items}];")
        writer.line(f"idx {store.slot.name}_at[{items}];")
        writer.line(f"bool {store.slot.name}_live[{items}];")
    writer.line("#pragma unroll")
    with writer.block(each):
        # Past the end a thread repeats its first item, so that no branch separates the loads.
        writer.line(
            f"const idx item = first + k * {_THREADS} < {end} ? first + k * {_THREADS} : first;"
        )
        writer.locate("item", nest.rows)
        for store in nest.stores:
            writer.line(f"{store.slot.name}_value[k] = {writer.value(store.value)};")
            writer.line(f"{store.slot.name}_at[k] = {writer.index(store.offset)};")
            writer.line(f"{store.slot.name}_live[k] = {writer.value(store.mask)};")
    writer.line("#pragma unroll")
    with writer.block(f"{each} if (first + k * {_THREADS} < {end})"):
        for name in (store.slot.name for store in nest.stores):
            writer.line(f"if ({name}_live[k]) {name}[{name}_at[k]] = {name}_value[k];")
    return KernelSpec("map", writer, dim.ceildiv(total, _THREADS * items), _THREADS)


def _without_short_end(nest: Nest) -> Nest:
    """If the last axes are too short to tile, as im2col's are, the nest over a matrix whose rows
    end with the axis along which it loads.
    """
    if not dim.at_least(MIN_CONTIGUOUS - 1, nest.rows[-1].extent):
        return nest
    for cut in reversed(range(1, len(nest.rows) - 1)):
        down = nest.rows[cut - 1]
        long = not dim.at_least(_MIN_TILED - 1, down.extent)
        if long and any(is_dense_along(x.position, down, MIN_CONTIGUOUS) for x in nest.loads()):
            parts, values = (nest.rows[:cut], nest.rows[cut:]), dict[Variable, Size]()
            matrix = tuple(Variable(f"i{n}", points(part)) for n, part in enumerate(parts))
            for whole, part in zip(matrix, parts, strict=True):
                values.update(
                    zip(part, unflatten(whole.value, tuple(v.extent for v in part)), strict=True)
                )
            return nest.substitute(values, matrix, ())
    return nest


def _tiled(nest: Nest) -> Iterator[KernelSpec]:
    """If some loads run across the stores, a spec that turns them on the chip."""
    *others, across = nest.rows
    crossed = [
        x
        for x in nest.loads()
        if across in x.variables and not is_dense_along(x.position, across, MIN_CONTIGUOUS)
    ]
    for down in reversed(others):
        staged = [x for x in crossed if is_dense_along(x.position, down)]
        nbytes = sum(x.dtype.itemsize for x in staged)
        tile = _TILE if nbytes * _TILE * (_TILE + 4) <= MAX_STATIC_SMEM else _TILE // 2
        if staged and nbytes * tile * (tile + 4) <= MAX_STATIC_SMEM:
            # Single elements of under four bytes make too narrow an access to fill the bus.
            narrow = max(x.dtype.itemsize for x in staged) < 4
            # Where locating an element takes divisions, neighbours share them.
            wide = narrow or any(stride(x.position, across) is None for x in staged)
            width = min(preferred_width(nest, v) for v in (down, across)) if wide else 1
            for each in dict.fromkeys([min(width, tile * tile // _THREADS), 1]):
                yield _transpose(
                    nest, VectorLoop(down, each), VectorLoop(across, each), staged, tile
                )
            return


def _transpose(
    nest: Nest, reading: VectorLoop, writing: VectorLoop, staged: list[Expr], tile: int
) -> KernelSpec:
    """A block reads a tile along one axis, and after a barrier writes it along the other."""
    writer = Writer()
    down, across, width = reading.original, writing.original, reading.width
    tiles = [Variable(f"{v.name}_tile", dim.ceildiv(v.extent, tile)) for v in (down, across)]
    grid = [*(v for v in nest.rows if v not in (down, across)), *tiles]
    names = {x: writer.fresh("tile") for x in staged}
    for x, name in names.items():
        # An extra word in each row spreads a column of the tile over the banks.
        pitch = tile + max(4 // x.dtype.itemsize, 1)
        writer.line(f"__shared__ {c_type(x.dtype)} {name}[{tile}][{pitch}];")
    writer.locate("(idx)blockIdx.x", grid)
    abreast = tile // width
    writer.line(f"const int near = threadIdx.x % {abreast};")
    writer.line("lg_grid_dep_wait();")

    @contextmanager
    def each_access(vector: VectorLoop, other: Variable) -> Iterator[dict[Variable, str]]:
        """A loop over a thread's part of the tile. Gives where the two variables are."""
        writer.line("#pragma unroll")
        with writer.block(f"for (int k = 0; k < {tile * abreast // _THREADS}; ++k)"):
            writer.line(f"const int far = k * {_THREADS // abreast} + threadIdx.x / {abreast};")
            yield {
                vector.outer: f"{vector.outer.name}_tile * {abreast} + near",
                other: f"{other.name}_tile * {tile} + far",
            }

    with each_access(reading, across) as positions:
        # Beyond an edge a thread repeats the last access, so that no branch separates the loads.
        for v, position in positions.items():
            writer.line(f"const idx {v.name} = lg_min({position}, {writer.index(v.extent - 1)});")
        loads = {reading.apply(x): name for x, name in names.items()}
        with reading.each(writer, loads):
            for x, name in loads.items():
                writer.line(f"{name}[far][near * {width} + elem] = {writer.value(x)};")
    writer.line("__syncthreads();")
    with each_access(writing, down) as positions:
        for v, position in positions.items():
            writer.line(f"const idx {v.name} = {position};")
        inside = " && ".join(f"{v.name} < {writer.index(v.extent)}" for v in positions)
        with writer.block(f"if ({inside})"):
            for x, name in ((writing.apply(x), name) for x, name in names.items()):
                elem = " + elem" * (writing.elem in x.variables)
                writer.known[x] = f"{name}[near * {width}{elem}][far]"
            writing.store_all(writer, writing.split(nest).stores)
    large = [v.extent - _MIN_TILED for v in (down, across)]
    conditions = large + reading.conditions + writing.conditions
    return KernelSpec("transpose", writer, points(grid), _THREADS, conditions)
