"""Sorting rows: a bitonic network for those that fit a block, and radix passes for longer ones."""

from collections.abc import Iterator, Sequence
from typing import Any

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.scan_sort import keys
from legato.backends.cuda.kernels.scan_sort.keys import DIGIT_BITS, DIGITS
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.loops.printer import c_type
from legato.ops.core.apply import apply, apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.reduce import cumulative
from legato.ops.shape import views

#: The longest row that one block sorts.
BLOCK_LENGTH = 4096
_POSITION_BITS = 12
_BITONIC_ITEMS = 8
# Few rows wait for one warp's instructions. They get fewer items to a thread, down to the first,
# while a row and an SM have no more threads than the next two.
_MIN_BITONIC_ITEMS = 2
_SPREAD_THREADS = 256
_SPREAD_THREADS_PER_SM = 256
_MIN_BITONIC_THREADS = 64
# A tile's threads, and the keys of each. Larger tiles give longer stretches to store, and smaller
# ones more blocks, which matters until each SM has one.
_LARGE_TILE = (512, 12)
_SMALL_TILE = (512, 4)
_WIDE_KEY_ITEMS = 6
_THREADS_PER_SM = 1024
# A block adds up the counts of all its row's tiles, unless all blocks would read more than this
# many, and each more than the next.
_MAX_SUMMED_TILES = 16384
_FEW_TILES = 32

#: [rows, tiles, DIGITS]: how often each digit comes in each tile, of values or of keys.
radix_count_p = KernelOp(name="radix_count")
#: From values alone, their sorted values and positions. With counts, a pass of a radix sort, which
#: after the first also takes the keys and positions so far.
sort_pass_p = KernelOp(name="sort")


def _tile(x: Array, target: Target) -> tuple[int, int]:
    threads, items = _LARGE_TILE
    items = min(items, _WIDE_KEY_ITEMS) if x.dtype.itemsize == 8 else items
    few = dim.at_least(target.sm_count * threads * items // 2, x.size)
    return _SMALL_TILE if few else (threads, items)


def rows_longer_than(limit: int, rows: Size, length: Size) -> Size:
    """`rows` if they are longer than `limit`, and otherwise 0, for which nothing is launched."""
    return rows * dim.minimum(dim.floordiv(length, limit + 1), 1)


def sort_rows(x: Array, target: Target, *, descending: bool, count: Size, bits: int) -> list[Array]:
    """The first `count` values and positions of each row, whose keys have `bits` bits."""
    rows, length = x.shape
    params = {"descending": descending, "bits": bits, "dtype": x.dtype}
    results = keys.result_types((rows, count), x.dtype)
    if dim.at_least(BLOCK_LENGTH, length):
        return list(apply_many(sort_pass_p, [x], {**params, "results": results}))

    long = views.narrow(x, 0, 0, rows_longer_than(BLOCK_LENGTH, rows, length))
    threads, items = _tile(x, target)
    tiles = dim.ceildiv(length, threads * items)
    summed = not dim.at_least(_MAX_SUMMED_TILES, rows * tiles * tiles) and not dim.at_least(
        _FEW_TILES, tiles
    )
    counted = TensorType((long.shape[0], tiles, DIGITS), dtypes.uint32)
    between = tuple(
        TensorType(long.shape, t) for t in (keys.unsigned(x.dtype.itemsize), dtypes.uint32)
    )
    state: Sequence[Array] = ()
    for shift in range(0, bits, DIGIT_BITS):
        last = shift + DIGIT_BITS >= bits
        own = {**params, "shift": shift, "threads": threads, "items": items}
        counts = apply(radix_count_p, state[0] if state else long, **own, results=(counted,))
        counts = cumulative.prefix_scan("sum", counts) if summed else counts
        values = [x] if last else [] if state else [long]
        own |= {"last": last, "summed": summed, "results": results if last else between}
        state = apply_many(sort_pass_p, [*values, *state, counts], own)
    return list(state)


def accept(node: Node, target: Target) -> Template:
    # A block's sort reads a value again to store it.
    return Template(
        node.op.name,
        reuse=(2,) if node.op is sort_pass_p and len(node.inputs) == 1 else (1,) * len(node.inputs),
    )


def _radix_io(job: Job, key_operand: int) -> tuple[Io, dict[str, Any], Size]:
    """What counting and moving share, with the parameters and the count of blocks."""
    io = Io(job)
    params, (rows, length) = dict(io.call.params), io.call.operands[0].shape
    tiles, stored = (
        dim.ceildiv(length, params["threads"] * params["items"]),
        io.call.operands[key_operand],
    )
    keys.declare(io, params["dtype"], params["descending"])
    io.line(f"typedef {c_type(stored.dtype)} Stored;")
    io.constants(THREADS=params["threads"], ITEMS=params["items"], SHIFT=params["shift"])
    io.constants(FIRST=not params["shift"])
    io.sizes(length=length, tiles=tiles, blocks=rows * tiles)
    io.load("load_key", key_operand, stored.shape, widen=False)
    return io, params, rows * tiles


def count_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io, params, blocks = _radix_io(job, 0)
    io.store(io.call.result.shape)
    header = "scan_sort/radix_sort.cuh"
    yield io.spec("radix_count", blocks, params["threads"], header=header, shared_bytes=4 * DIGITS)


def sort_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io = Io(job)
    length = io.call.operands[0].shape[1]
    if dict(io.call.params).get("last", True) and not dim.at_least(length, BLOCK_LENGTH + 1):
        spec = _bitonic_spec(io, target)
        spec.conditions.append(BLOCK_LENGTH - length)
        yield spec
    yield _radix_spec(job)


def _bitonic_items(rows: Size, longest: int, target: Target) -> int:
    items = _BITONIC_ITEMS
    while items > _MIN_BITONIC_ITEMS and 2 * longest <= _SPREAD_THREADS * items:
        if not dim.at_least(target.sm_count * _SPREAD_THREADS_PER_SM * items, 2 * longest * rows):
            break
        items //= 2
    return items


def _bitonic_spec(io: Io, target: Target) -> KernelSpec:
    params, (rows, length) = dict(io.call.params), io.call.operands[0].shape
    longest = next_power_of_two(int(min(dim.bounds(length)[1], BLOCK_LENGTH)))
    items = _bitonic_items(rows, longest, target)
    threads = max(longest // items, _MIN_BITONIC_THREADS)
    padded, slots = dim.power_of_two(dim.maximum(length, items)), threads * items
    word_bits = params["bits"] + _POSITION_BITS
    word, size = (
        ("u32", 4)
        if word_bits <= 32
        else ("u64", 8)
        if word_bits <= 64
        else ("lg::bitonic_sort::Triple", 12)
    )
    keys.declare(io, params["dtype"], params["descending"])
    io.line(f"typedef {word} Packed;")
    io.constants(THREADS=threads, ITEMS=items)
    io.sizes(rows=rows, length=length, padded_length=padded, count=io.call.results[0].shape[1])
    io.load("load", 0, (rows, length), widen=False)
    keys.store_results(io, io.call.results[0].shape)
    blocks = dim.ceildiv(rows * padded, slots) * dim.minimum(length, 1)
    header = "scan_sort/bitonic_sort.cuh"
    return io.spec("bitonic_sort", blocks, threads, header=header, shared_bytes=size * slots)


def _radix_spec(job: Job) -> KernelSpec:
    call = Io(job).call
    first, last = not dict(call.params)["shift"], dict(call.params)["last"]
    key_operand = int(last and not first)
    io, params, blocks = _radix_io(job, key_operand)
    if last:
        io.load("load", 0, call.operands[0].shape, widen=False)
    if not first:
        io.load("load_position", key_operand + 1, call.operands[key_operand].shape)
    io.load(
        "load_counts", len(call.operands) - 1, call.operands[-1].shape, 1 if params["summed"] else 4
    )
    io.constants(LAST=last, SUMMED=params["summed"])
    io.sizes(count=call.results[0].shape[1])
    keys.store_results(io, call.results[0].shape)
    threads = params["threads"]
    entries = threads * params["items"] * 2 * max(params["dtype"].itemsize, 4)
    return io.spec(
        "radix_sort",
        blocks,
        threads,
        header="scan_sort/radix_sort.cuh",
        shared_bytes=entries + DIGITS * (2 * threads // 32 + 8) + DIGITS // 4,
        min_blocks_per_sm=_THREADS_PER_SM // threads,
    )
