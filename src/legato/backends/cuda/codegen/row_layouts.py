"""How the threads of a reduction are laid over its rows, and when those are cut into pieces."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from legato.backends.cuda.codegen import small_columns
from legato.backends.cuda.codegen.kernel import floor_power_of_two, next_power_of_two
from legato.backends.cuda.codegen.vectorize import VectorLoop, peeled, preferred_width
from legato.backends.cuda.target import MAX_THREADS, Target
from legato.compiler.backend import Splitting
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.orientation import SHORT_WINDOW
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import points
from legato.loops.nest import Nest, is_dense_along

_BLOCK = 256
# For groups of several warps, which wait for all the others of their block.
_SMALL_BLOCK = 128
# Larger blocks leave an SM too few, so that it loads nothing while they all wait at a barrier.
_LARGE_BLOCK = 512
# The bytes that a thread loads in one go. More keep more in flight; fewer spread a row wider.
BYTES_IN_FLIGHT = 64
MAX_ACCESSES = 16
# A row is kept in registers between passes if that takes no more bytes than this for each thread.
REGISTER_BYTES = 128
# With fewer threads than this on each SM, a kernel cannot keep the memory busy.
_BUSY_THREADS = 480
# However many threads it has, an SM reads at most so many times its share of the full speed.
_MAX_SM_SHARE = 1.25
# How much slower rows are that a cluster keeps in registers: usually, with the largest blocks,
# where no other block loads while one waits, and across.
_CLUSTER_COST = (1.25, 1.8, 3.0)
# Likewise rows whose elements are found singly, by division: of under four bytes, and of more.
_SCALAR_COST = (3.0, 1.5)
# A shorter run of a row is too small a piece.
_MIN_RUN = 128
# The shared memory of a cluster's reductions grows with their number.
_MAX_CLUSTERED_REDUCTIONS = 8
# A cluster's barriers cost as much as this many accesses by each thread of one block, or as
# fewer where SMs are idle that its other blocks can have.
_CLUSTER_ACCESSES = 4
# For a dynamic length, the longest row of each variant but the last.
_ROW_BOUNDS = (64, 1024, 8192)
_COLUMN_BOUNDS = (SHORT_WINDOW,)
# A dynamic size is taken to be such that the whole has this many elements.
_TYPICAL_POINTS = 1 << 22
# Neighbouring threads of a column reduction read this many bytes together, or half if blocks lack.
_LINE_BYTES = 128
# The bytes of a thread's accumulators for one reduction, and of those for all in a pass.
_ACCUMULATOR_BYTES = 32
_MAX_ACCUMULATORS = 32
# A dependent launch takes as long as each SM needs to read this many bytes.
_LAUNCH_BYTES = 64 << 10
# In a cluster, each further pass of a column reduction takes as long as so many launches.
_ACROSS_PASS = 1.5
# A piece is a multiple of this, which keeps its loads wide and aligned.
_GRAIN = 16
# The columns in a piece of a column reduction. A block can keep that many in registers.
_COLUMN_PIECE = 256
# Pieces grow, up to `_MAX_GROWTH` times, until each SM has about this many blocks.
_PIECES_PER_SM = 16
_MAX_GROWTH = 16
# With column sums a thread takes so many elements, and has an accumulator for each in each sum.
_SUMMED_ELEMENTS = (16, 24)
_MAX_COLUMN_SUMS = 3
_MAX_COLUMN_ACCUMULATORS = 48
# A row's reductions take a thread as long as so many elements, and twice that with several warps.
_ROW_ELEMENTS = 4
# A block must take this many rows for its partial column sums to cost less than reading them again.
_MIN_SUMMED_ROWS = 4
# With fewer elements than this for each SM, reading them again from L2 is quicker.
_MIN_SUMMED_POINTS = 20_000
# Such a block leaves an SM the registers to start the launch after it.
_SUMMING_BLOCK = 384


@dataclass(frozen=True)
class RowLayout:
    """Each row has a group of threads, which may reach over the blocks of a cluster."""

    vector: VectorLoop
    #: The threads of a row in one block.
    members: int
    threads: int
    #: Whether neighbouring threads have neighbouring rows, and `vector` is over those.
    across: bool = False
    blocks: int = 1
    #: The most elements that a row may have, if that is known.
    longest: int | None = None
    #: Whether all its threads run at once, so that its time is one thread's.
    is_brief: bool = False

    @property
    def group(self) -> int:
        return self.members * self.blocks

    @property
    def rows(self) -> int:
        return self.threads // self.members

    @property
    def steps(self) -> int | None:
        """The most accesses that a thread makes in one pass."""
        width = 1 if self.across else self.vector.width
        return None if self.longest is None else -(-(self.longest // width) // self.group)


def layouts(nest: Nest, across: bool, target: Target) -> Iterator[tuple[RowLayout, list[Size]]]:
    """The layout of each variant, and what it requires of the sizes."""
    length = nest.columns[0].extent
    longest = dim.bounds(length)[1]
    bounds = () if isinstance(length, int) else _COLUMN_BOUNDS if across else _ROW_BOUNDS
    for make in _vectors(nest, across):
        for bound in (bound for bound in bounds if bound < longest):
            yield _layout(nest, make(), across, bound, target), [bound - length]
        last = int(longest) if longest <= _TYPICAL_POINTS or isinstance(length, int) else None
        yield _layout(nest, make(), across, last, target), []


def _vectors(nest: Nest, across: bool) -> Iterator[Callable[[], VectorLoop]]:
    """Each variant needs its own, as they gather conditions."""
    variable = nest.rows[-1] if across else nest.columns[0]
    width = preferred_width(nest, variable)
    if across:
        for group in nest.passes():
            largest = max(x.dtype.itemsize for x in group)
            most = min(_ACCUMULATOR_BYTES // largest, _MAX_ACCUMULATORS // len(group))
            width = min(width, floor_power_of_two(most))
    if nest.piece:
        width = min(width, _ACCUMULATOR_BYTES // 4)

    def aligned(width: int) -> VectorLoop:
        vector = VectorLoop(variable, width)
        if nest.stop is not None and not across:
            vector.conditions += vector.multiples(nest.stop)
        return vector

    while width > 1 and not _is_worth(nest, aligned(width), across):
        width //= 2
    shifted = None if across or nest.piece else peeled(nest, variable)
    if width > 1 and not (shifted and shifted.width > 2 * width):
        yield functools.partial(aligned, width)
    yield (lambda: replace(shifted, conditions=[])) if shifted else functools.partial(aligned, 1)


def _is_worth(nest: Nest, vector: VectorLoop, across: bool) -> bool:
    """Whether enough loads are wide ones. Those of the others are further apart than before."""
    loads = [x for x in nest.loads() if {nest.columns[0], vector.original} <= x.variables]
    dense = [
        vector.apply(x) for x in loads if across or is_dense_along(x.position, vector.original)
    ]
    wide = sum(vector.packed(x.position, x.args[0]) is not None for x in dense)
    possible = not any(dim.at_least(-1, condition) for condition in vector.conditions)
    return possible and (wide == len(dense) if across else 2 * wide >= len(dense))


def reused_loads(nest: Nest) -> list[Expr]:
    """The loads of a row's own elements that several passes need."""
    reductions = {x for group in nest.passes() for x in group}
    passes = [[x.args[0] for x in group] for group in nest.passes()]
    passes.append([root for x in nest.stores if not nest.is_per_row(x) for root in x.roots])
    counts = Counter(x for roots in passes for x in ex.walk(roots, reductions) if x.op == "load")
    return [
        x
        for x, count in counts.items()
        if count > 1 and _is_streamed(x, nest) and reductions.isdisjoint(ex.walk([x]))
    ]


def register_bytes(load: Expr, width: int) -> int:
    return max(load.dtype.itemsize * width, 4)


def _is_streamed(load: Expr, nest: Nest) -> bool:
    """Whether it is not the same for all rows, as a weight is."""
    is_shared = bool(nest.rows) and load.variables.isdisjoint(nest.rows)
    return nest.columns[0] in load.variables and not is_shared


def _spread(work: int, each: int) -> int:
    return next_power_of_two(max(-(-work // max(each, 1)), 1))


@dataclass(frozen=True)
class _Work:
    """A reduction's sizes, in accesses."""

    rows: int
    length: int
    access_bytes: int
    #: The threads over which a row must be spread to be kept in registers.
    keeping: int
    #: Those over which it may be, before each has too few accesses.
    widest: int
    max_cluster: int

    @property
    def is_wide(self) -> bool:
        return self.access_bytes > 4

    @property
    def busy_threads(self) -> int:
        return _busy_threads(self.access_bytes)


def _busy_threads(access_bytes: int) -> int:
    """For each SM. Narrow accesses take more."""
    return _BUSY_THREADS * (1 if access_bytes > 4 else 2 if access_bytes == 4 else 4)


def _layout(
    nest: Nest, vector: VectorLoop, across: bool, longest: int | None, target: Target
) -> RowLayout:
    width = vector.width
    rows, length = _typical_sizes(nest, longest)
    rows, length = (-(-rows // width), length) if across else (rows, max(length // width, 1))
    if nest.piece:
        members, groups = _summing(nest, rows, length, width)
        return RowLayout(vector, members, members * groups, longest=longest)
    sizes = [x.dtype.itemsize for x in nest.loads() if _is_streamed(x, nest)]
    if across and (block := _small_columns(nest, width, target)):
        vector, members = VectorLoop(vector.original, block.width), block.threads // block.lanes
        return RowLayout(vector, members, block.threads, True, longest=longest, is_brief=True)
    access_bytes = min(sizes, default=4) * width
    most = max(min(BYTES_IN_FLIGHT // max(max(sizes, default=4) * width, 4), MAX_ACCESSES), 1)
    accesses = min(most, floor_power_of_two(rows * length // (target.sm_count * _BUSY_THREADS)))
    kept = sum(register_bytes(x, width) for x in reused_loads(nest))
    keeping = _spread(length, REGISTER_BYTES // kept) if kept and longest else 1
    cluster = target.max_cluster if sum(map(len, nest.passes())) <= _MAX_CLUSTERED_REDUCTIONS else 1
    widest = _spread(length, accesses)
    if across and length <= SHORT_WINDOW and rows >= target.sm_count * _BUSY_THREADS:
        widest = 1
    work = _Work(rows, length, access_bytes, keeping, widest, cluster)
    members, threads, blocks = (_across if across else _along)(work, target)
    is_brief = rows * members * blocks <= target.sm_count * 2 * _BUSY_THREADS
    return RowLayout(vector, members, threads, across, blocks, longest, is_brief)


def _small_columns(nest: Nest, width: int, target: Target) -> small_columns.Block | None:
    itemsize = max((x.dtype.itemsize for x in nest.loads() if _is_streamed(x, nest)), default=4)
    return small_columns.choose(nest, width, itemsize, len(reused_loads(nest)), target)


def _summing(nest: Nest, rows: int, length: int, width: int) -> tuple[int, int]:
    """With column sums: the threads of a row, and the rows that a block takes at once."""
    assert nest.piece
    share = -(-rows // int(nest.piece.extent))
    options = []
    for elements in _SUMMED_ELEMENTS:
        members = -(-length // (elements // width))
        members = next_power_of_two(members) if members < 32 else -(-members // 32) * 32
        groups = min(max(_SUMMING_BLOCK // members, 1), share)
        warp = max(32 // members, 1)
        groups = -(-groups // warp) * warp
        if (
            members <= _LARGE_BLOCK
            and elements * len(nest.column_sums()) <= _MAX_COLUMN_ACCUMULATORS
        ):
            each = -(-length // members) * width + _ROW_ELEMENTS * (1 + (members > 32))
            options.append((-(-share // groups) * each, members, groups))
    return min(options)[1:]


def _typical_sizes(nest: Nest, longest: int | None) -> tuple[int, int]:
    rows = points(nest.rows)
    if longest is None:
        longest = max(_TYPICAL_POINTS // max(estimate(rows), 1), 4 * _ROW_BOUNDS[-1])
    if not isinstance(rows, int):
        low, high = dim.bounds(rows)
        rows = int(min(max(_TYPICAL_POINTS // max(longest, 1), low), high))
    return max(rows, 1), max(longest, 1)


def _along(work: _Work, target: Target) -> tuple[int, int, int]:
    """The threads of a row in a block, those of a block, and the blocks of a cluster."""
    filling = _spread(target.sm_count * work.busy_threads, work.rows)
    group = min(work.widest, max(filling, _BLOCK))
    # Neighbouring threads should fill whole sectors.
    group = max(group, min(floor_power_of_two(work.length // 2), 4 if work.is_wide else 8))
    waves = -(-work.rows * work.max_cluster // int(_MAX_SM_SHARE * target.sm_count))
    is_short = work.length <= MAX_THREADS * min(waves, _CLUSTER_ACCESSES)
    is_short = is_short and work.keeping <= MAX_THREADS
    blocks = 1 if is_short and work.rows < 2 * target.sm_count else work.max_cluster
    group = min(max(group, work.keeping), MAX_THREADS * blocks)
    members = min(group, max(_LARGE_BLOCK, group // blocks))
    least = _SMALL_BLOCK if members > 32 else _BLOCK
    threads = max(members, 32, min(least, next_power_of_two(work.rows * group)))
    return members, threads, group // members


def _across(work: _Work, target: Target) -> tuple[int, int, int]:
    filling = _spread(target.sm_count * work.busy_threads, work.rows)
    group = max(min(work.widest, filling), work.keeping)
    lanes = max(min(_LINE_BYTES // work.access_bytes, 32, next_power_of_two(work.rows)), 1)
    is_short = work.length <= _LARGE_BLOCK // lanes * 2 * _CLUSTER_ACCESSES
    blocks = 1 if is_short and work.keeping * lanes <= _LARGE_BLOCK else work.max_cluster
    lacks = -(-work.rows // lanes) * blocks < target.sm_count
    is_full = work.keeping * lanes > _LARGE_BLOCK * blocks
    if (lacks or is_full) and lanes * work.access_bytes >= _LINE_BYTES:
        lanes = max(lanes // 2, 1)
    group = min(group, _LARGE_BLOCK // lanes * blocks)
    members = group if group * lanes <= _LARGE_BLOCK else max(_BLOCK // lanes, group // blocks)
    return members, max(members * lanes, _BLOCK), group // members


def piece_length(splitting: Splitting, target: Target) -> Size | None:
    """The elements in a piece, if cutting the rows saves more time than its launches take."""
    nest, across = splitting.nest, splitting.across
    rows, length = points(nest.rows), nest.columns[0].extent
    is_open = isinstance(rows, dim.Dim) and isinstance(length, dim.Dim)
    if is_open and (splitting.online or splitting.rounds > 1 or splitting.stores_elements):
        return None
    layout = next(x for x, conditions in layouts(nest, across, target) if not conditions)
    if across and _small_columns(nest, layout.vector.width, target):
        return None
    count, longest = _typical_sizes(nest, layout.longest)
    sizes = [x.dtype.itemsize for x in nest.loads() if _is_streamed(x, nest)] or [4]
    least = _BLOCK * BYTES_IN_FLIGHT // max(sizes)
    if across:
        vectors = next_power_of_two(max(estimate(nest.rows[-1].extent) // layout.vector.width, 1))
        least = _COLUMN_PIECE * max(_BLOCK // 32 // vectors, 1)
    # Runs whose length is odd can be read in vectors only one at a time.
    by_runs = not across and layout.vector.width == 1 and _is_peelable(splitting.run, length)
    if longest < 2 * least and not by_runs:
        return None
    if is_open:
        wanted = target.sm_count * 4 * _BUSY_THREADS // (8 if across else _BLOCK)
        pieces = dim.maximum(dim.minimum(length // least, dim.floordiv(wanted, rows)), 1)
        return dim.maximum(dim.ceildiv(length, pieces * _GRAIN), 1) * _GRAIN

    nbytes = count * longest * sum(sizes)
    whole = nbytes * _passes_cost(splitting, layout, count, target)
    whole *= _SCALAR_COST[min(sizes) >= 4] if by_runs else 1
    if across and layout.blocks > 1:
        whole += (len(nest.passes()) - 1) * _ACROSS_PASS * target.sm_count * _LAUNCH_BYTES
    launches = 2 * splitting.rounds - 1 + splitting.stores_elements
    split = nbytes * (splitting.rounds + 2 * splitting.stores_elements)
    if whole <= split + launches * target.sm_count * _LAUNCH_BYTES:
        return None
    if by_runs:
        return splitting.run
    blocks = nbytes // (_BLOCK * BYTES_IN_FLIGHT * target.sm_count * _PIECES_PER_SM)
    return least * (1 if splitting.online else min(floor_power_of_two(blocks), _MAX_GROWTH))


def _is_peelable(run: Size, length: Size) -> bool:
    return isinstance(run, int) and run >= _MIN_RUN and not dim.same(run, length)


def _passes_cost(splitting: Splitting, layout: RowLayout, rows: int, target: Target) -> float:
    """The time of one launch for whole rows, in readings of them at full speed."""
    nest, width = splitting.nest, layout.vector.width
    kept = sum(register_bytes(x, width) for x in reused_loads(nest))
    fits = not kept or (layout.steps is not None and layout.steps * kept <= REGISTER_BYTES)
    readings = 1 if fits else len(nest.passes()) + splitting.stores_elements
    threads = max(rows // (width if layout.across else 1), 1) * layout.group
    access_bytes = width * min((x.dtype.itemsize for x in nest.loads()), default=4)
    blocks = max(threads // layout.threads, layout.blocks)
    share = min(threads / _busy_threads(access_bytes), blocks * _MAX_SM_SHARE) / target.sm_count
    slowness = max(1 / share, 1)
    if kept and layout.blocks > 1:
        kind = 2 if layout.across else layout.threads == MAX_THREADS
        slowness = max(slowness, _CLUSTER_COST[kind])
    return (readings + splitting.stores_elements) * slowness


def column_sum_blocks(nest: Nest, sums: int, target: Target) -> int | None:
    """The blocks of a reduction along rows that also has `sums` down the columns, if it can."""
    length = points(nest.columns)
    most = _LARGE_BLOCK * _MAX_COLUMN_ACCUMULATORS // _MAX_COLUMN_SUMS
    if not (isinstance(length, int) and length <= most and sums <= _MAX_COLUMN_SUMS):
        return None
    rows = estimate(points(nest.rows)) / target.sm_count
    is_large = rows >= _MIN_SUMMED_ROWS and rows * length >= _MIN_SUMMED_POINTS
    return target.sm_count if is_large else None
