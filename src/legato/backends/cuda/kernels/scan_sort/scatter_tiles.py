"""Scatters of single elements, and of integers, which need no sort."""

import math
from collections.abc import Iterator

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.scan_sort import sort
from legato.backends.cuda.kernels.scan_sort.combine import declare_combine
from legato.backends.cuda.target import MAX_THREADS, Target
from legato.compiler.backend import VECTOR_BYTES, Template
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import Node, TensorType
from legato.loops.printer import c_type
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.shape import creation, views

#: Each team goes through all the keys of its lines: a warp up to this many, and a block the next.
MAX_WARP_KEYS = 1024
MAX_BLOCK_KEYS = 8192
_HEADER = "scan_sort/scatter_tiles.cuh"
# A block has the fewest, unless it takes more for each to have so few keys of a line.
_THREADS, _FEW_KEYS = 256, 2
_WARP_THREADS = 128
_TILE_BYTES = 32 << 10
_WIDTH = 8
# Keys that a thread has in flight, in a block and in a warp.
_AHEAD = 8
_WARP_AHEAD = 16
# Elements that a thread unpacks.
_UNPACKED = 4
# Tiles run side by side, so a key that more than this many compute costs no more time.
_MAX_REUSE = 4
# With an update for every so many places, keys cost more than stores, and a tile has whole lines.
_CROWDED = 4
# Tiles are made smaller until an SM has this many threads, or half if each has keys to go through.
_THREADS_PER_SM = 1024
_ATOMICS = {"sum": "atomicAdd", "min": "atomicMin", "max": "atomicMax", "set": "atomicMax"}

#: From updates and keys of [outer, count], what they combine to at each of [outer, places].
scatter_tiles_p = KernelOp(name="scatter_tiles")
#: x [outer, places], in which the last update with each key has replaced its element. It takes
#: updates and keys if a line may have few, then words of `scatter_atomic_p` if it may have many.
scatter_set_p = KernelOp(name="scatter_set")
#: Integers x [outer, places, inner], with updates [outer, count, inner] at keys [outer, count].
#: To "set", x has 64 bits and gets the greatest of the updates' numbers, with that update below it.
scatter_atomic_p = KernelOp(name="scatter_atomic")


def totals(kind: str, updates: Array, keys: Array, places: Size) -> Array:
    """For at most `MAX_WARP_KEYS` in a line. A place with no update has the identity."""
    result = TensorType((keys.shape[0], places), dtypes.widened(updates.dtype))
    return apply(scatter_tiles_p, updates, keys, kind=kind, results=(result,))


def atomically(kind: str, x: Array, updates: Array, keys: Array) -> Array:
    return apply(scatter_atomic_p, x, updates, keys, kind=kind, results=(x._type,))


def winners(keys: Array, places: Size) -> Array:
    """[outer, places]: the last position in `keys` that names each, counted from 1, or else 0."""
    outer, count = keys.shape
    numbers = views.broadcast_to(creation.arange(1, count + 1, dtype=dtypes.uint32), keys.shape)
    if dim.at_least(MAX_BLOCK_KEYS, count):
        return replace(creation.zeros((outer, places), dtypes.uint32), numbers, keys)
    none = creation.zeros((outer, places, 1), dtypes.uint32)
    return atomically("max", none, numbers[..., None], keys).reshape(outer, places)


def can_replace(dtype: DType, count: Size) -> bool:
    return dim.at_least(MAX_BLOCK_KEYS, count) or dtype.itemsize <= 4


def replace(x: Array, updates: Array, keys: Array) -> Array:
    """`x` [outer, places] with the last update of each key in its place, if `can_replace`."""
    outer, count = keys.shape
    operands = [x] if dim.at_least(count, MAX_BLOCK_KEYS + 1) else [x, updates, keys]
    if not dim.at_least(MAX_BLOCK_KEYS, count):
        # An update travels below its number, which spares a second access at random.
        long = sort.rows_longer_than(MAX_BLOCK_KEYS, outer, count)
        updates, keys = (views.narrow(y, 0, 0, long) for y in (updates, keys))
        none = creation.zeros((long, x.shape[1], 1), dtypes.uint64)
        operands.append(atomically("set", none, updates[..., None], keys))
    return apply(scatter_set_p, *operands, results=(x._type,))


def accept(node: Node, target: Target) -> Template:
    if node.op is scatter_atomic_p:
        return Template("scatter_atomic", (0, 1, 1), updates=True)
    # Each tile of a long line reads all its keys.
    tiles = min(max(estimate(node.output.type.shape[1]) * 4 // _TILE_BYTES, 1), _MAX_REUSE)
    if node.op is scatter_set_p:
        reuse = (1, 1, tiles, 1)[: len(node.inputs)]
        return Template("scatter_set", reuse, in_place=((0, 0),))
    return Template("scatter_tiles", (tiles, tiles))


def _tile(size: Size, team: int, width: int, longest: int, threads: int) -> Size:
    vectors = dim.ceildiv(size, max(threads // team, 1) * width)
    return dim.minimum(dim.maximum(vectors, team // _WIDTH), longest // width) * width


def _declare_tiles(io: Io, operand: int, team: int, width: int, tile: Size) -> int:
    """What `Tile` needs of the keys, which are `operand`. Gives a bound on a tile's size."""
    result, keys, step = io.call.result, io.call.operands[operand], team * width
    most = -(-int(dim.bounds(tile)[1]) // step) * step
    seen = dim.bounds(keys.shape[1] * dim.ceildiv(tile, result.shape[1]))[1]
    ahead = -(-int(min(seen, team * (_WARP_AHEAD if team == 32 else _AHEAD))) // team)
    io.constants(WIDTH=width, MAX_TILE=most, AHEAD=max(ahead, 1))
    io.sizes(size=result.size, tile=tile, places=result.shape[1], count=keys.shape[1])
    io.load("load_key", operand, keys.shape)
    io.store((result.size,), widen=False)
    io.store((result.size,), name="store_vector", width=width, widen=False)
    return most


def tiles_spec(io: Io, target: Target) -> KernelSpec:
    result, updates, warps = io.call.result, io.call.operands[0], _WARP_THREADS // 32
    places, longest = result.shape[1], _TILE_BYTES // warps // result.dtype.itemsize
    tile, width = _tile(result.size, 32, _WIDTH, longest, target.sm_count * _THREADS_PER_SM), _WIDTH
    crowded = isinstance(places, int) and 0 < places <= longest
    crowded = crowded and dim.at_least(_CROWDED * updates.shape[1], places)
    if crowded:
        tile, width = dim.maximum(tile // places, 1) * places, math.gcd(int(places), _WIDTH)
    declare_combine(io, dict(io.call.params)["kind"], result.dtype)
    most = _declare_tiles(io, 1, 32, width, tile)
    io.constants(THREADS=_WARP_THREADS, SLOT_BITS=(most - 1).bit_length() * crowded, PARTS=0)
    io.load("load_update", 0, updates.shape)
    blocks, nbytes = dim.ceildiv(result.size, tile * warps), warps * most * result.dtype.itemsize
    return io.spec("scatter_tiles", blocks, _WARP_THREADS, header=_HEADER, shared_bytes=nbytes)


def set_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    operands = Io(job).call.operands
    if len(operands) > 2:
        spec = _set_spec(Io(job), target)
        spec.conditions.append(MAX_BLOCK_KEYS - operands[1].shape[1])
        yield spec
    yield _unpack_spec(Io(job))


def _set_spec(io: Io, target: Target) -> KernelSpec:
    x, updates = io.call.operands[:2]
    needed = next_power_of_two(estimate(updates.shape[1])) // _FEW_KEYS
    threads, itemsize = min(max(needed, _THREADS), MAX_THREADS), x.dtype.itemsize
    width = min(VECTOR_BYTES // itemsize, _WIDTH)
    io.line(f"typedef {c_type(x.dtype)} T;")
    longest, (outer, places), parts = _TILE_BYTES // max(itemsize, 4), x.shape, 0
    is_busy = estimate(updates.shape[1]) >= _THREADS
    each = max(_THREADS_PER_SM >> is_busy, threads)
    tile = _tile(x.size, threads, width, longest, target.sm_count * each)
    is_cut = isinstance(places, int) and isinstance(tile, int) and tile < places
    # Odd lines are then taken by single elements, which only a small array can afford.
    if is_cut and (places % width == 0 or dim.at_least(2 * threads, tile)):
        width = math.gcd(int(places), width)
        wanted = max(int(places // tile), -(-int(places) // longest))
        tile = dim.ceildiv(places, wanted * width) * width
        parts = int(dim.ceildiv(places, tile))
    most = _declare_tiles(io, 2, threads, width, tile)
    io.constants(THREADS=threads, PARTS=parts)
    io.load("load", 0, (x.size,), widen=False)
    io.load("load_vector", 0, (x.size,), width, widen=False)
    io.load("load_update", 1, updates.shape, widen=False)
    blocks = outer * parts if parts else dim.ceildiv(x.size, tile)
    return io.spec("scatter_set", blocks, threads, header=_HEADER, shared_bytes=4 * most)


def atomic_spec(io: Io, target: Target) -> KernelSpec:
    x, updates, keys = io.call.operands
    kind, type = dict(io.call.params)["kind"], c_type(x.dtype)
    # Sums wrap alike with or without a sign, and only the unsigned has 64 bits.
    word = f"u{8 * x.dtype.itemsize}" if kind == "sum" else type
    io.line(f"typedef {type} T;")
    io.line(f"typedef {c_type(updates.dtype)} Update;")
    io.line(f"LG_FN T* result() const {{ return {io.job.output_slots[0].name}; }}")
    io.line(f"static LG_FN void apply(T* to, T x) {{ {_ATOMICS[kind]}(({word}*)to, ({word})x); }}")
    io.constants(THREADS=_THREADS, NUMBERED=kind == "set")
    io.sizes(size=updates.size, places=x.shape[1], count=keys.shape[1], inner=x.shape[2])
    io.load("load_update", 1, updates.shape, widen=False)
    io.load("load_key", 2, keys.shape)
    return io.spec("scatter_atomic", dim.ceildiv(updates.size, _THREADS), _THREADS, header=_HEADER)


def _unpack_spec(io: Io) -> KernelSpec:
    x = io.call.result
    io.line(f"typedef {c_type(x.dtype)} T;")
    io.constants(THREADS=_THREADS, ITEMS=_UNPACKED)
    io.sizes(size=x.size)
    io.load("load", 0, (x.size,), widen=False)
    io.load("load_word", len(io.call.operands) - 1, (io.call.operands[-1].size,))
    io.store((x.size,), widen=False)
    blocks = dim.ceildiv(x.size, _THREADS * _UNPACKED)
    return io.spec("scatter_unpack", blocks, _THREADS, header=_HEADER)
