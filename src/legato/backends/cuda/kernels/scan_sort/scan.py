"""How a prefix scan is cut into pieces, and how its threads lie over its lines."""

from collections.abc import Iterator
from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, multiple_of, next_power_of_two
from legato.backends.cuda.kernels.scan_sort.combine import declare_combine, declare_function
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import Node, TensorType
from legato.loops import expr as ex
from legato.loops.index import iterate
from legato.loops.nest import is_dense_along
from legato.loops.printer import binary_function, c_type
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.indexing import gather
from legato.ops.pointwise import logic
from legato.ops.reduce.cumulative import linear_scan_p, shifted
from legato.ops.shape import views

# A thread's elements in a tile, which are also the loads that it has in flight.
_ITEMS = 8
_MIN_THREADS = 128
_MAX_THREADS = 512
# Lines side by side. More make wider accesses, and fewer leave more threads to each line.
_COLUMNS = 32
_FEW_COLUMNS = 4
# Teams are only as large as it takes to give an SM this many threads, or to fill a warp.
_THREADS_PER_SM = 2048
# Pieces cost a launch and a second read. So lines are cut only if they leave SMs idle, and are
# longer than this many tiles, or than one if they multiply. A piece is then at least a tile of the
# next many threads, and an SM gets up to the last many.
_UNCUT_TILES = 2
_PIECE_THREADS = 128
_BLOCKS_PER_SM = 8
# Totals of earlier pieces that a thread has in flight.
_CARRIED = 4
# The teams that a dynamic length chooses from, as the threads that they span.
_DYNAMIC_SPANS = (4, 32, 128)
# A thread's vector of this size is a sector, which one store cannot fill.
_PAIRED_BYTES = 32
_MULTIPLYING = ("Product", "Linear")

#: With `totals`, the state after each piece but the last, [pieces - 1, lines, words]. Otherwise the
#: scan, which with several pieces takes those as its last operand.
scan_p = KernelOp(name="prefix")


@dataclass(frozen=True)
class _Layout:
    columns: int
    team: int
    vector: bool
    conditions: tuple[Size, ...]


def _items(dtype: DType) -> int:
    """Wide elements take more registers and shared memory, and spread a warp's accesses."""
    return _ITEMS if dtype.itemsize <= 4 else _ITEMS // 2


def _max_threads(dtype: DType) -> int:
    return _MAX_THREADS // max(dtype.itemsize // 8, 1)


def _columns(inner: Size) -> int:
    return next_power_of_two(int(min(dim.bounds(inner)[1], _COLUMNS)))


def _pieces(x: Array, monoid: str, target: Target) -> Size:
    (outer, length, inner), most = x.shape, _max_threads(x.dtype)
    columns = dim.power_of_two(dim.maximum(dim.minimum(inner, _COLUMNS), 1))
    blocks = dim.maximum(dim.ceildiv(outer * inner, columns), 1)
    shares = dim.ceildiv(length * columns, _items(x.dtype))
    idle = dim.minimum(dim.floordiv(target.enough_blocks, blocks), 1)
    uncut = most * (1 if monoid in _MULTIPLYING else _UNCUT_TILES)
    long = dim.minimum(dim.floordiv(shares, uncut + 1), 1)
    threads = dim.minimum(_PIECE_THREADS * columns, most)
    tiles = dim.ceildiv(shares, threads)
    wanted = dim.minimum(dim.floordiv(_BLOCKS_PER_SM * target.sm_count, blocks), tiles)
    # A block takes the totals before it in one step.
    wanted = dim.minimum(wanted, dim.floordiv(threads * _CARRIED, columns))
    if isinstance(wanted, int) and isinstance(tiles, int) and wanted:
        wanted = dim.ceildiv(tiles, dim.ceildiv(tiles, wanted))
    return dim.maximum(idle * long * wanted, 1)


def _wide(dtype: DType) -> DType:
    return dtypes.EXACT[dtypes.kind(dtype)]


def _state_words(monoid: str, dtype: DType) -> int:
    """Of 32 bits, rounded up to a power of two. Each member takes as much as the widest."""
    members = {"Plain": 1, "Segmented": 2, "Product": 2, "Linear": 4}[monoid]
    return members * max((_wide(dtype) if monoid in _MULTIPLYING else dtype).itemsize // 4, 1)


def decompose(node: Node, target: Target) -> Decomposition:
    """For `prefix_p` and `linear_scan_p`."""
    kind = node.params.get("kind", "sum")

    def launches(x: Array, *second: Array) -> Array:
        outer, length, inner = x.shape
        if node.op is linear_scan_p:
            # The first factor meets only the scan's starting 0, which it must not make a NaN.
            monoid, second = "Linear", (logic.where(gather.along(1, length, 3) == 0, 0, second[0]),)
        elif second:
            monoid, (keys,) = "Segmented", second
            second = (views.broadcast_to((keys != shifted(keys, 0))[..., None], x.shape),)
        else:
            monoid = "Product" if kind == "prod" and dtypes.is_inexact(x.dtype) else "Plain"
        operands, pieces = [x, *second], _pieces(x, monoid, target)
        params = {"kind": kind, "monoid": monoid, "pieces": pieces}
        if not dim.same(pieces, 1):
            shape = pieces - 1, outer * inner, _state_words(monoid, dtypes.widened(x.dtype))
            totals = (TensorType(shape, dtypes.uint32),)
            operands.append(apply(scan_p, *operands, **params, totals=True, results=totals))
        return apply(scan_p, *operands, **params, totals=False, results=(x._type,))

    return Decomposition(launches)


def accept(node: Node, target: Target) -> Template:
    return Template("prefix", reuse=(1,) * len(node.inputs), flips=True)


def _is_contiguous(call: TemplateCall) -> bool:
    """Whether all that varies along a line lies in memory in that order."""
    variables = iterate(call.operands[0].shape, "i")[0]
    offsets = [x.position for x in ex.walk(call.loads[:1]) if x.op == "load"]
    if not dict(call.params)["totals"]:
        offsets += [store.offset for store in call.stores[0]]
    return all(
        is_dense_along(x, v) for v in variables[-1:] for x in offsets if v in dim.variables(x)
    )


def _layouts(call: TemplateCall, target: Target) -> Iterator[_Layout]:
    x = call.operands[0]
    outer, length, inner = x.shape
    widest, items, pieces = _columns(inner), _items(x.dtype), dict(call.params)["pieces"]
    share = dim.ceildiv(length, pieces)
    narrower = [_FEW_COLUMNS] * (not isinstance(inner, int) and widest > _FEW_COLUMNS)
    for columns in (*narrower, widest):
        fits = (2 * columns - inner,) * (columns < widest)
        blocks = max(int(dim.bounds(outer * inner * pieces)[0]), 1)
        enough = max(
            next_power_of_two(_THREADS_PER_SM * target.sm_count // blocks),
            _MIN_THREADS // columns if columns < 32 else 1,
        )
        needed = next_power_of_two(-(-int(min(dim.bounds(share)[1], 1 << 30)) // items))
        largest = min(_max_threads(x.dtype) // columns, enough, needed)
        smaller = [] if isinstance(length, int) else [n // columns for n in _DYNAMIC_SPANS]
        for team in (*(n for n in smaller if 0 < n < largest), largest):
            short = (2 * team * items - share,) * (team < largest)
            if columns == 1 and _is_contiguous(call) and (team >= 32 or not smaller):
                yield _Layout(1, team, True, (*short, multiple_of(length, items)))
            yield _Layout(columns, team, False, (*fits, *short))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    for layout in _layouts(Io(job).call, target):
        if not any(dim.at_least(-1, condition) for condition in layout.conditions):
            spec = _spec(Io(job), layout)
            spec.conditions += layout.conditions
            yield spec


def _vector_functors(io: Io, binary: bool, stored: int) -> None:
    """They take the position of a vector's first element, whose alignment a flat index proves.

    A store takes `stored` elements, and with 0 there is none.
    """
    outer, length, _ = io.call.operands[0].shape
    flat, items = not isinstance(length, int), _items(io.call.operands[0].dtype)
    shape = (outer * length,) if flat else (outer, length)
    index = "(outer * length() + at)" if flat else "outer, at"
    for number, name in enumerate(["load", "load_second"][: 1 + binary]):
        io.load(name, number, shape, items)
    if stored:
        io.store(shape, width=stored)
    for name in ["load"] + ["load_second"] * binary + ["store"] * bool(stored):
        width = stored if name == "store" else items
        head = f"LG_FN void {name}_vector(idx outer, idx at, Items& items) const"
        io.line(f"template <class Items> {head} {{ {name}({index} / {width}, items); }}")


def _declare_wide(io: Io, dtype: DType) -> None:
    wide = _wide(dtype)
    io.line(f"typedef {c_type(wide)} Wide;")
    declare_function(io, "Wide one()", ex.literal(1, wide))
    declare_function(io, "Wide widen(T x)", ex.cast(ex.named("x", dtype), wide))
    declare_function(io, "T narrow(Wide x)", ex.cast(ex.named("x", wide), dtype))
    for name, kind in (("plus", "sum"), ("times", "prod")):
        io.line("static " + binary_function(name, wide, ex.COMBINE[kind]))


def _spec(io: Io, layout: _Layout) -> KernelSpec:
    params, x = dict(io.call.params), io.call.operands[0]
    (outer, length, inner), dtype = x.shape, dtypes.widened(x.dtype)
    monoid, totals, pieces = params["monoid"], params["totals"], params["pieces"]
    binary, earlier = monoid in ("Segmented", "Linear"), 0 if totals else dim.bounds(pieces - 1)[1]
    carried = -(-int(min(earlier, _CARRIED * layout.team)) // layout.team)
    items = _items(x.dtype)
    threads, tile = max(layout.columns * layout.team, _MIN_THREADS), layout.team * items
    groups, words = dim.ceildiv(outer * inner, threads // layout.team), _state_words(monoid, dtype)

    declare_combine(io, params["kind"], dtype)
    if monoid in _MULTIPLYING:
        _declare_wide(io, dtype)
    io.line(f"typedef {c_type(dtype) if monoid == 'Linear' else 'bool'} Second;")
    single = "Single" * (monoid in _MULTIPLYING and dtype != _wide(dtype))
    io.line(f"template <class Self> using Monoid = lg::prefix::{single}{monoid}<Self>;")
    io.constants(THREADS=threads, ITEMS=items, COLUMNS=layout.columns, TEAM=layout.team)
    io.constants(VECTOR=layout.vector, BINARY=binary, TOTALS=totals, CARRIED=carried, WORDS=words)
    io.constants(INVARIANT=all(map(io.is_invariant, range(1 + binary))))
    io.sizes(length=length, inner=inner, lines=outer * inner, groups=groups, pieces=pieces - totals)
    io.sizes(piece_length=dim.ceildiv(dim.ceildiv(length, tile), pieces) * tile)
    paired = layout.vector and layout.team > 1 and items * x.dtype.itemsize == _PAIRED_BYTES
    io.constants(PAIRED=paired)
    if layout.vector:
        _vector_functors(io, binary, 0 if totals else items >> paired)
    else:
        for number, name in enumerate(["load", "load_second"][: 1 + binary]):
            io.load(name, number, x.shape)
    if totals or not layout.vector:
        io.store(io.call.result.shape)
    if carried:
        io.load("load_total", 1 + binary, io.call.operands[-1].shape, words)

    staged = layout.columns == 1 and not layout.vector
    each_warp = 2 * layout.columns * 4 * words + staged * 33 * items * dtype.itemsize
    return io.spec(
        "prefix",
        groups * (pieces - totals) * dim.minimum(length, 1),
        threads,
        header="scan_sort/scan.cuh",
        shared_bytes=threads // 32 * each_warp + 2 * dtype.itemsize,
    )
