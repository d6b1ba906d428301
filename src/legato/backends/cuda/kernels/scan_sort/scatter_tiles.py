"""Scatters of single elements, and of integers, which need no sort."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.scan_sort.combine import declare_combine
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.loops.printer import c_type
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.shape import creation, views

#: Each team goes through all the keys of its lines: a warp up to this many, and a block the next.
MAX_WARP_KEYS = 1024
_MAX_BLOCK_KEYS = 8192
_HEADER = "scan_sort/scatter_tiles.cuh"
_THREADS = 256
_WARP_THREADS = 128
_TILE_BYTES = 32 << 10
_WIDTH = 8
# Keys that a thread has in flight.
_AHEAD = 8
# Tiles are made smaller until an SM has this many threads.
_THREADS_PER_SM = 512
_ATOMICS = {"sum": "atomicAdd", "min": "atomicMin", "max": "atomicMax"}

#: From updates and keys of [outer, count], what they combine to at each of [outer, places].
scatter_tiles_p = KernelOp(name="scatter_tiles")
#: Integers x [outer, places, inner], with updates [outer, count, inner] at keys [outer, count].
scatter_atomic_p = KernelOp(name="scatter_atomic")


def totals(kind: str, updates: Array, keys: Array, places: Size) -> Array:
    """For at most `MAX_WARP_KEYS` in a line. A place with no update has the identity."""
    result = TensorType((keys.shape[0], places), dtypes.widened(updates.dtype))
    return apply(scatter_tiles_p, updates, keys, kind=kind, ordered=True, results=(result,))


def atomically(kind: str, x: Array, updates: Array, keys: Array) -> Array:
    return apply(scatter_atomic_p, x, updates, keys, kind=kind, results=(x._type,))


def winners(keys: Array, places: Size) -> Array:
    """[outer, places]: the last position in `keys` that names each, counted from 1, or else 0."""
    outer, count = keys.shape
    numbers = views.broadcast_to(creation.arange(1, count + 1, dtype=dtypes.uint32), keys.shape)
    result = TensorType((outer, places), dtypes.uint32)
    if dim.at_least(_MAX_BLOCK_KEYS, count):
        return apply(scatter_tiles_p, numbers, keys, kind="max", ordered=False, results=(result,))
    none = creation.zeros((outer, places, 1), dtypes.uint32)
    return atomically("max", none, numbers[..., None], keys).reshape(result.shape)


def accept(node: Node, target: Target) -> Template:
    if node.op is scatter_atomic_p:
        return Template("scatter_atomic", (0, 1, 1), updates=True)
    return Template("scatter_tiles", (4, 4))


def tiles_spec(io: Io, target: Target) -> KernelSpec:
    params, result = dict(io.call.params), io.call.result
    threads, team = (_WARP_THREADS, 32) if params["ordered"] else (_THREADS, _THREADS)
    longest = _TILE_BYTES * team // threads // result.dtype.itemsize
    vectors = dim.ceildiv(result.size, target.sm_count * _THREADS_PER_SM // team * _WIDTH)
    tile = dim.minimum(dim.maximum(vectors, team // _WIDTH), longest // _WIDTH) * _WIDTH
    shape = io.call.operands[1].shape
    declare_combine(io, params["kind"], result.dtype)
    ahead = -(
        -int(min(dim.bounds(shape[1] * dim.ceildiv(tile, result.shape[1]))[1], team * _AHEAD))
        // team
    )
    io.constants(THREADS=threads, TEAM=team, WIDTH=_WIDTH, AHEAD=max(ahead, 1), MAX_TILE=longest)
    io.sizes(size=result.size, tile=tile, places=result.shape[1], count=shape[1])
    io.load("load_update", 0, shape)
    io.load("load_key", 1, shape)
    io.store((result.size,))
    io.store((result.size,), name="store_vector", width=_WIDTH)
    blocks = dim.ceildiv(result.size, tile * (threads // team))
    return io.spec("scatter_tiles", blocks, threads, header=_HEADER, shared_bytes=_TILE_BYTES)


def atomic_spec(io: Io, target: Target) -> KernelSpec:
    x, updates, keys = io.call.operands
    kind, type = dict(io.call.params)["kind"], c_type(x.dtype)
    # Sums wrap alike with or without a sign, and only the unsigned has 64 bits.
    word = f"u{8 * x.dtype.itemsize}" if kind == "sum" else type
    io.line(f"typedef {type} T;")
    io.line(f"LG_FN T* result() const {{ return {io.job.output_slots[0].name}; }}")
    io.line(f"static LG_FN void apply(T* to, T x) {{ {_ATOMICS[kind]}(({word}*)to, ({word})x); }}")
    io.constants(THREADS=_THREADS)
    io.sizes(size=updates.size, places=x.shape[1], count=keys.shape[1], inner=x.shape[2])
    io.load("load_update", 1, updates.shape)
    io.load("load_key", 2, keys.shape)
    return io.spec("scatter_atomic", dim.ceildiv(updates.size, _THREADS), _THREADS, header=_HEADER)
