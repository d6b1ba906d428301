"""The kernel that writes every row of a scatter's result, and how its blocks share those rows."""

from collections.abc import Iterator
from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, multiple_of, next_power_of_two
from legato.backends.cuda.kernels.scan_sort import sort
from legato.backends.cuda.kernels.scan_sort.combine import declare_combine
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES, Template
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype, widen
from legato.ops.core.definition import KernelOp
from legato.ops.reduce import cumulative, reductions, sort_keys
from legato.ops.shape import creation, padding, views

_HEADER = "scan_sort/scatter.cuh"
# The threads of a block and the keys of each, for as many updates as a block can sort itself.
_SORTERS = ((512, 8), (1024, 8), (1024, 16))
_THREADS = 512
_TOTALS_THREADS = 128
# An SM's threads, at the registers that the kernel needs.
_THREADS_PER_SM = 1024
# Sorted updates that are added up ahead if they share a key. A row has up to twice this many left.
_CHUNK = 64
# A slab of a row. Wider ones suit DRAM, and narrower ones spread a frequent key over more SMs.
_SLAB_BYTES = 256
_MAX_WIDTH = 8
# For a dynamic width of rows, slabs of this many vectors serve those of up to twice as many.
_FEW_COLUMNS = 4
# A block's rows lie together in stretches of at least this size, or the next if SMs would be idle.
_GRANULE_BYTES, _SECTOR_BYTES = 128, 32
# The table of a block's rows in shared memory takes at most this, and a quarter for wide rows.
_TABLE_BYTES = 32 << 10
# Each block looks at all its keys, so there are more than one wave only for this much each, and
# no more than this many.
_BLOCK_BYTES = 256 << 10
_MAX_WAVES = 8
# Updates to few places need no sort if they are taken in pieces, each with a result of its own.
# That pays if a piece has this many for each place, or at least one where all stay in the cache.
_PIECE = 4096
_CROWDED = 8
_CACHED_BYTES = 32 << 20
# But up to so many updates, a block's own sort is quicker than so many bytes of those results.
_PARTIAL_BYTES = ((8192, 2 << 20), (16384, 6 << 20))
# Shorter pieces end sooner, while their results take few bytes, or a small share of the updates'.
_MIN_PIECE = 1024
_FEW_BYTES, _SMALL_SHARE = 3 << 20, 6
# Loads of updates that a thread has in flight.
_AHEAD = 4
# Spare threads share a vector's updates while each has this many on average, up to the next.
_SPLIT_UPDATES = 2
_MAX_SPLIT = 8
# A block sorts about this many of its own keys quickly.
_RANKED = 48
# Every block computes the keys of its lines, but side by side: it costs the time of only a few.
_KEY_REUSE = 4

#: From x, updates and keys. If those may be too many for a block to sort, then also from the sorted
#: keys, their order and their chunks' totals, which are empty if they are not.
scatter_rows_p = KernelOp(name="scatter")
#: From updates, sorted keys and their order: the total of each chunk that has one key throughout.
scatter_totals_p = KernelOp(name="scatter_totals")


def _sorters(target: Target) -> list[tuple[int, int]]:
    return [x for x in _SORTERS if 4 * x[0] * x[1] + 2 * _TABLE_BYTES <= target.smem_per_block] or [
        _SORTERS[0]
    ]


def _capacity(target: Target) -> int:
    return max(threads * items for threads, items in _sorters(target))


def _piece(updates: TensorType, places: Size, target: Target) -> int | None:
    """How many updates to take at a time, if not all."""
    outer, count, inner = updates.shape

    def partial_bytes(piece: int) -> Size:
        total: Size = 4 * outer * dim.ceildiv(count, piece) * places * inner
        return total

    if not (dim.at_least(count, _PIECE + 1) and dim.at_least(_PIECE, places)):
        return None
    if not dim.at_least(_PIECE // _CROWDED, places):
        sorts = any(
            dim.at_least(min(most, _capacity(target)), count)
            and dim.at_least(partial_bytes(_PIECE), least)
            for most, least in _PARTIAL_BYTES
        )
        if sorts or not dim.at_least(_CACHED_BYTES, updates.size * 4):
            return None
    piece = _PIECE
    while piece > _MIN_PIECE and (
        dim.at_least(_FEW_BYTES, partial_bytes(piece // 2))
        or dim.at_least(piece // 2 * updates.dtype.itemsize, 4 * _SMALL_SHARE * places)
    ):
        piece //= 2
    return piece


def combine(kind: str, x: Array, updates: Array, keys: Array, target: Target) -> Array:
    """`x` [outer, places, inner] with `updates` [outer, count, inner] combined into the places that
    `keys` [outer, count] name. A key out of range names none.
    """
    (outer, count, inner), places, operands = updates.shape, x.shape[1], [x, updates, keys]
    if piece := _piece(updates._type, places, target):
        return _in_pieces(kind, x, updates, keys, piece, target)
    if not dim.at_least(_capacity(target), count):
        long = sort.rows_longer_than(_capacity(target), outer, count)
        bits = sort_keys.bits_for(places)
        ordered, order = sort.sort_rows(
            views.narrow(keys, 0, 0, long), target, descending=False, count=count, bits=bits
        )
        operands += [ordered, astype(order, dtypes.uint32)]
        totals = TensorType((long, count // _CHUNK, inner), dtypes.widened(x.dtype))
        params = {"kind": kind, "places": places, "results": (totals,)}
        operands.append(apply(scatter_totals_p, updates, *operands[3:], **params))
    return apply(scatter_rows_p, *operands, kind=kind, results=(x._type,))


def _in_pieces(
    kind: str, x: Array, updates: Array, keys: Array, piece: int, target: Target
) -> Array:
    """Each piece of the updates has a result of its own, and those are then reduced."""
    (outer, count, inner), places, wide = updates.shape, x.shape[1], dtypes.widened(x.dtype)
    pieces = dim.ceildiv(count, piece)

    def cut(y: Array, fill: int) -> Array:
        padded = padding.pad_axis(y, 1, 0, pieces * piece - count, fill=fill)
        return padded.reshape(outer * pieces, piece, *y.shape[2:])

    start = creation.full(
        (outer * pieces, places, inner), cumulative.neutral_value(kind, wide), dtype=wide
    )
    parts = combine(kind, start, cut(updates, 0), cut(keys, sort_keys.LIMIT - 1), target)
    total = apply(
        reductions.reduce_p, parts.reshape(outer, pieces, places, inner), kind=kind, axes=(1,)
    )
    return astype(cumulative.combine(kind, widen(x), total.reshape(x.shape)), x.dtype)


def accept(node: Node, target: Target) -> Template:
    reuse = (1,) * len(node.inputs)
    if node.op is scatter_totals_p:
        return Template("scatter_totals", reuse)
    return Template("scatter", (1, 1, _KEY_REUSE, *reuse[3:]), in_place=((0, 0),))


def _widths(updates: TensorType) -> Iterator[int]:
    """The elements in a vector, of which the last fits any rows."""
    inner, width = updates.shape[2], min(VECTOR_BYTES // updates.dtype.itemsize, _MAX_WIDTH)
    while width > 1 and (
        dim.at_least(-1, multiple_of(inner, width)) or dim.at_least(width - 1, inner)
    ):
        width //= 2
    yield from dict.fromkeys([width, 1])


def _vector_functor(io: Io, name: str, operand: int | None, width: int) -> None:
    """For an operand, or else the result. A flat index proves the alignment of a dynamic row."""
    shape = (io.call.result if operand is None else io.call.operands[operand]).shape
    flat = width > 1 and not isinstance(shape[2], int)
    own, view = (f"{name}_flat", (dim.product(shape),)) if flat else (name, shape)
    if operand is None:
        io.store(view, name=own, width=width)
    else:
        io.load(own, operand, view, width)
    if flat:
        io.sizes(output=None, **{f"{name}_rows": shape[1]})
        head = f"LG_FN void {name}(idx outer, idx row, idx column, Items& items) const"
        index = f"(outer * {name}_rows() + row) * vectors() + column"
        io.line(f"template <class Items> {head} {{ {own}({index}, items); }}")


def _declare(io: Io, updates: int, width: int, keys: int, is_sorted: bool) -> Size:
    """What both kernels have, from the numbers of two operands. Gives the vectors in a row."""
    operands = io.call.operands
    vectors = dim.floordiv(operands[updates].shape[2], width)
    declare_combine(io, dict(io.call.params)["kind"], dtypes.widened(operands[updates].dtype))
    io.constants(WIDTH=width, CHUNK=_CHUNK, SORTED=is_sorted)
    io.sizes(vectors=vectors, outer=io.call.result.shape[0])
    _vector_functor(io, "load_update", updates, width)
    _vector_functor(io, "store", None, width)
    io.load("load_key", keys, operands[keys].shape)
    if is_sorted:
        io.load("load_order", keys + 1, operands[keys].shape)
    return vectors


def totals_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    for width in _widths(Io(job).call.operands[0]):
        io = Io(job)
        outer, chunks, inner = io.call.result.shape
        vectors = _declare(io, 0, width, 1, is_sorted=True)
        io.constants(THREADS=_TOTALS_THREADS)
        io.sizes(chunks=chunks, places=dict(io.call.params)["places"])
        blocks = dim.ceildiv(outer * chunks * vectors, _TOTALS_THREADS)
        spec = io.spec("scatter_totals", blocks, _TOTALS_THREADS, header=_HEADER)
        spec.conditions.append(multiple_of(inner, width))
        yield spec


@dataclass(frozen=True)
class _Layout:
    threads: int
    #: The keys that a thread sorts, or 0 if they come sorted.
    items: int
    width: int
    columns: int
    #: The threads that share a vector's updates.
    split: int
    conditions: tuple[Size, ...]


def _has_threads(x: TensorType, width: int, each: int, target: Target) -> bool:
    """Whether the GPU has `each` threads at once for every vector of the result."""
    return dim.at_least(target.sm_count * _THREADS_PER_SM * width, x.size * each)


def _split(x: TensorType, count: Size, width: int, target: Target) -> int:
    split = 1
    while (
        split < _MAX_SPLIT
        and _has_threads(x, width, 2 * split, target)
        and dim.at_least(count, _SPLIT_UPDATES * split * x.shape[1])
    ):
        split *= 2
    return split


def _layouts(call: TemplateCall, target: Target) -> Iterator[_Layout]:
    x, updates = call.operands[:2]
    _, count, inner = updates.shape
    sorters = _sorters(target)
    # A dynamic count has the smallest and the largest, to keep the variants few.
    sorters = sorters if isinstance(count, int) else list(dict.fromkeys([sorters[0], sorters[-1]]))
    for threads, items in (*sorters, (_THREADS, 0)):
        few = (threads * items - count,) * bool(items)
        for width in _widths(updates):
            split = _split(x, count, width, target)
            slab = min(_SLAB_BYTES // (width * updates.dtype.itemsize), 32 // split)
            widest = next_power_of_two(int(min(dim.bounds(inner)[1] / width, slab)))
            aligned = multiple_of(inner, width)
            if not isinstance(inner, int) and widest > _FEW_COLUMNS:
                narrow = 2 * _FEW_COLUMNS * width - inner
                yield _Layout(threads, items, width, _FEW_COLUMNS, split, (*few, aligned, narrow))
            yield _Layout(threads, items, width, widest, split, (*few, aligned))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    for layout in _layouts(Io(job).call, target):
        if not any(dim.at_least(-1, condition) for condition in layout.conditions):
            spec = _spec(Io(job), layout, target)
            spec.conditions += layout.conditions
            yield spec


def _clamp(size: Size, low: Size, high: Size) -> Size:
    return dim.maximum(dim.minimum(size, high), low)


def _depth(places: Size, count: Size) -> int:
    """How many of a thread's loads in flight are of one row."""
    if dim.at_least(places, 2 * count):
        return 1
    return _AHEAD if dim.at_least(count, 2 * places) else 2


def _spec(io: Io, layout: _Layout, target: Target) -> KernelSpec:
    x, updates = io.call.operands[:2]
    (outer, places, _), count, is_sorted = x.shape, updates.shape[1], not layout.items
    vectors = _declare(io, 1, layout.width, 3 if is_sorted else 2, is_sorted)
    _vector_functor(io, "load", 0, layout.width)
    if is_sorted:
        _vector_functor(io, "load_total", 5, layout.width)

    slab_bytes, slot_bytes = layout.columns * layout.width * x.dtype.itemsize, 4 if is_sorted else 2
    is_scarce = dim.at_least(target.sm_count * _GRANULE_BYTES, x.nbytes)
    granule = max((_SECTOR_BYTES if is_scarce else _GRANULE_BYTES) // slab_bytes, 1)
    table_bytes = _TABLE_BYTES // (4 if granule == 1 else 1)
    max_rows = table_bytes // (2 * slot_bytes)
    slabs, granules = dim.ceildiv(vectors, layout.columns), dim.ceildiv(places, granule)
    resident = target.sm_count * _THREADS_PER_SM // layout.threads
    small = _has_threads(x, layout.width, 1, target)
    if small:
        # Each row has threads of its own, and a second block on an SM would look at the keys again.
        busy = outer * slabs * places * layout.columns * layout.split
        is_enough = dim.at_least(target.sm_count * layout.threads, busy)
        is_ranked = dim.at_least(target.sm_count * _RANKED, outer * slabs * count)
        resident = target.sm_count if is_enough and is_ranked else resident
    waves = _clamp(dim.floordiv(x.nbytes + updates.nbytes, resident * _BLOCK_BYTES), 1, _MAX_WAVES)
    spare = dim.floordiv(waves * resident, dim.maximum(outer * slabs, 1))
    groups = dim.maximum(_clamp(spare, dim.ceildiv(granules, max_rows // granule), granules), 1)
    rows_per_line = dim.maximum(dim.ceildiv(granules, groups), 1) * granule
    room = dim.floordiv(max_rows, rows_per_line)
    if not is_sorted:
        room = dim.minimum(room, dim.floordiv(layout.threads * layout.items, dim.maximum(count, 1)))
    lines = _clamp(dim.ceildiv(outer * slabs, waves * resident), 1, room)

    depth = _AHEAD if small else _depth(places, count)
    io.line(f"typedef u{8 * slot_bytes} Slot;")
    io.constants(THREADS=layout.threads, ITEMS=layout.items, COLUMNS=layout.columns)
    io.constants(GRANULE=granule, MAX_ROWS=max_rows, DEPTH=depth, SPLIT=layout.split)
    picks = int(min(dim.bounds(lines * count)[1], layout.threads * layout.items))
    io.constants(PICKS=max(-(-picks // layout.threads), 1))
    io.constants(ROWS_AT_ONCE=max(_AHEAD // depth // max(layout.width // 4, 1), 1))
    io.sizes(places=places, count=count, slabs=slabs, groups=groups, lines=lines)
    io.sizes(rows_per_line=rows_per_line)
    partial_bytes = (
        layout.threads // 32 * layout.columns * layout.width * dtypes.widened(x.dtype).itemsize
    )
    return io.spec(
        "scatter",
        dim.ceildiv(outer, lines) * groups * slabs * dim.minimum(places, 1),
        layout.threads,
        header=_HEADER,
        shared_bytes=partial_bytes + 4 * layout.threads * layout.items + table_bytes + 512,
        min_blocks_per_sm=_THREADS_PER_SM // layout.threads,
    )
