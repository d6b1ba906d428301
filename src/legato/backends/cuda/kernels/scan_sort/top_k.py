"""The first few of each sorted row: radix select in pieces, again among those, and a small sort."""

from collections.abc import Iterator

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.scan_sort import keys, sort
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Node
from legato.ops.core.apply import apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.indexing import gather
from legato.ops.shape import creation

_THREADS = 512
_ITEMS = 8
# For short pieces of a dynamic length.
_FEW_THREADS = 64
# A piece is this many times what is kept of it, unless it fits a block's registers anyway.
_SHRINKAGE = 8
# Selecting from a dynamic length takes two steps, of which the second is one block for each row.
# So the first leaves about this many, or else has this many pieces.
_MAX_LEFT = 32768
_MIN_PIECES = 16
# Sorting all of a row costs less than another launch up to this length, or up to the next for rows
# so few that each has an SM.
_SORTED_LENGTH = 128
_SORTED_LENGTH_ALONE = 1024

#: [rows, pieces * count]: the first `count` of each piece if it were sorted, and their positions.
radix_select_p = KernelOp(name="radix_select")


def decompose(node: Node, target: Target) -> Decomposition:
    """For `sort_rows_p`."""
    descending, wanted, bits = (node.params[x] for x in ("descending", "count", "bits"))

    def launches(x: Array) -> list[Array]:
        rows, length = x.shape
        count = length if wanted is None else wanted
        if dim.same(rows * count, 0):
            return [
                creation.zeros(t.shape, t.dtype) for t in keys.result_types((rows, count), x.dtype)
            ]
        steps: list[Array] = []
        while wanted is not None and _is_worth_selecting(rows, x.shape[1], wanted, target):
            pieces = _pieces(x.shape[1], wanted, first=not steps)
            results = keys.result_types((rows, pieces * wanted), x.dtype)
            params = {
                "descending": descending,
                "count": wanted,
                "pieces": pieces,
                "results": results,
            }
            x, positions = apply_many(radix_select_p, [x], params)
            steps.append(positions)
        values, order = sort.sort_rows(x, target, descending=descending, count=count, bits=bits)
        for positions in reversed(steps):
            order = gather.gather(positions, [gather.along(0, rows, 2), order], raw=True)
        return [values, order]

    return Decomposition(launches)


def _is_worth_selecting(rows: Size, length: Size, count: int, target: Target) -> bool:
    short = _SORTED_LENGTH_ALONE if dim.at_least(target.sm_count, rows) else _SORTED_LENGTH
    return not dim.at_least(max(short, 2 * count), length)


def _pieces(length: Size, count: int, first: bool) -> Size:
    pieces = dim.ceildiv(length, max(_THREADS * _ITEMS, _SHRINKAGE * count))
    if isinstance(pieces, int):
        # One block takes a second tile in less time than another launch would.
        return 1 if length <= 2 * _THREADS * _ITEMS else pieces
    return dim.minimum(pieces, max(_MAX_LEFT // count, _MIN_PIECES)) if first else 1


def accept(node: Node, target: Target) -> Template:
    return Template("radix_select", reuse=(1,))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Io(job).call
    longest = dim.ceildiv(call.operands[0].shape[1], dim.maximum(dict(call.params)["pieces"], 1))
    if not isinstance(longest, int):
        spec = _spec(Io(job), _FEW_THREADS, _ITEMS)
        spec.conditions.append(2 * _FEW_THREADS * _ITEMS - longest)
        yield spec
    needed = next_power_of_two(int(min(dim.bounds(longest)[1], _THREADS * _ITEMS))) // _ITEMS
    # Each warp has work of its own between passes, so a full GPU is better off with fewer.
    busy = dim.at_least(call.results[0].shape[0] * dict(call.params)["pieces"], 2 * target.sm_count)
    halved = busy and needed > 32
    yield _spec(Io(job), max(needed >> halved, 32), _ITEMS << halved)


def _spec(io: Io, threads: int, items: int) -> KernelSpec:
    params, (x,) = dict(io.call.params), io.call.operands
    (rows, length), pieces = x.shape, params["pieces"]
    keys.declare(io, x.dtype, params["descending"])
    io.constants(THREADS=threads, ITEMS=items)
    io.sizes(length=length, pieces=pieces, count=params["count"])
    io.load("load", 0, x.shape, widen=False)
    keys.store_results(io, (rows, pieces, params["count"]))
    return io.spec(
        "radix_select",
        rows * pieces,
        threads,
        header="scan_sort/radix_select.cuh",
        shared_bytes=4 * (x.dtype.itemsize * keys.DIGITS + 2 * threads // 32),
    )
