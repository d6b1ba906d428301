"""Maps and reductions as parts of a persistent kernel, laid out for latency.

The code has `block`, and `number`, which counts the blocks that share the work from 0.
"""

import math
from typing import NamedTuple

from legato.backends.cuda.codegen.kernel import floor_power_of_two, next_power_of_two
from legato.backends.cuda.codegen.maps import one_block_spec
from legato.backends.cuda.codegen.reductions import RowWriter
from legato.backends.cuda.codegen.row_layouts import RowLayout
from legato.backends.cuda.codegen.vectorize import VectorLoop, preferred_width
from legato.backends.cuda.persistent.layout import THREADS, WARPS, rounded_up
from legato.backends.cuda.persistent.rewrites import over_columns
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.orientation import orient
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import Variable, points
from legato.loops.nest import Nest, normalize, with_one_column
from legato.loops.printer import Writer, c_type

# From this length, spreading a row over several blocks is worth an exchange for each pass.
_MIN_SPREAD_ROW = 8192
# A warp takes a row of up to this length sooner than a block does, which needs a barrier.
_MAX_WARP_ROW = 256
_LARGEST_ITEM = 16


class NestCode(NamedTuple):
    writer: Writer
    scratch_bytes: int = 0
    #: Of the mailboxes through which blocks combine their parts of a row, from `words` on.
    mailbox_bytes: int = 0


def most(size: Size) -> int:
    """Its bound, or what it is taken to be if it has none."""
    bound = dim.bounds(size)[1]
    return int(bound) if math.isfinite(bound) else estimate(size)


def nest_code(job: Job, blocks: int, first_warp: int = 0) -> NestCode:
    """Small maps that start at different warps run side by side."""
    nest = job.work
    assert isinstance(nest, Nest)
    if nest.columns:
        nest = with_one_column(orient(nest).nest)
        return _RowsWriter(nest, blocks).code()
    nest = normalize(nest)
    if not job.loads_first:
        return NestCode(_map(nest, blocks, first_warp))
    writer = Writer()
    writer.line("if (number) return;")
    return NestCode(one_block_spec(nest, THREADS, writer).writer)


def follower_code(job: Job, blocks: int, columns: int, shift: int) -> NestCode:
    """For the columns that the block has of a GEMV's result."""
    assert isinstance(job.work, Nest)
    writer, nest = Writer(), over_columns(job.work, columns)
    widest = -(-columns // blocks)
    total = writer.index(nest.rows[0].extent * widest)
    writer.line(f"const lg::persistent::Share share(number, {blocks}, {columns}, {shift});")
    with writer.block(f"for (idx item = threadIdx.x; item < {total}; item += {THREADS})"):
        writer.line(f"const idx row = item / {widest}, own = item % {widest};")
        writer.line("const idx column = share.first + own;")
        writer.line("if (own >= share.count) continue;")
        writer.store_all(nest.stores)
    return NestCode(writer)


def _vector(nest: Nest, variable: Variable, elements: int, threads: int) -> VectorLoop:
    """The narrowest with which each thread has one at most."""
    is_fixed = isinstance(variable.extent, int) and nest.stop is None
    width = preferred_width(nest, variable) if is_fixed else 1
    return VectorLoop(
        variable, min(width, next_power_of_two(-(-elements // threads))), conditional=False
    )


def _map(nest: Nest, blocks: int, first_warp: int) -> Writer:
    writer, threads = Writer(), THREADS * blocks
    # Half of a block leaves room for a neighbour, and is no slower.
    elements = most(points(nest.rows))
    vector = _vector(nest, nest.rows[-1], elements, threads // 2) if nest.rows else None
    nest = vector.split(nest) if vector else nest
    first = f"number * {THREADS} + (threadIdx.x - {32 * first_warp}) % {THREADS}"
    total, is_once = writer.index(points(nest.rows)), dim.at_least(threads, points(nest.rows))
    loop = f"idx item = {first}; item < {total}"
    with writer.block(f"if ({loop})" if is_once else f"for ({loop}; item += {threads})"):
        writer.locate("item", nest.rows)
        if vector:
            vector.store_all(writer, nest.stores)
        else:
            writer.store_all(nest.stores)
    return writer


def _row_layout(nest: Nest, blocks: int) -> RowLayout:
    (column,), (_, most_rows) = nest.columns, dim.bounds(points(nest.rows))
    rows, length = max(most(points(nest.rows)), 1), max(most(column.extent), 1)
    if 2 * most_rows <= blocks and length >= _MIN_SPREAD_ROW:
        members, spread = THREADS, min(blocks // rows, -(-length // THREADS), THREADS)
    else:
        members, spread = floor_power_of_two(THREADS * blocks // next_power_of_two(rows)), 1
        members = max(members, min(next_power_of_two(-(-length // 8)), 32))
        members = min(members, next_power_of_two(length), THREADS)
        members = min(members, 32) if length <= _MAX_WARP_ROW else members
    longest = length if math.isfinite(dim.bounds(column.extent)[1]) else None
    vector = _vector(nest, column, length, members * spread)
    return RowLayout(vector, members, THREADS, blocks=spread, longest=longest, is_brief=True)


class _RowsWriter(RowWriter):
    def __init__(self, nest: Nest, blocks: int) -> None:
        super().__init__(nest, _row_layout(nest, blocks))
        self.blocks, self.scratch_bytes, self.mailbox_bytes = blocks, 0, 0

    def code(self) -> NestCode:
        writer, layout, blocks = self.writer, self.layout, self.blocks
        rank = f"number % {layout.blocks} * {layout.members}"
        writer.line(f"const idx member = {rank} + threadIdx.x % {layout.members};")
        first, total = f"number / {layout.blocks} * {layout.rows}", writer.index(points(self.rows))
        apart = blocks // layout.blocks * layout.rows
        with writer.block(f"for (idx first = {first}; first < {total}; first += {apart})"):
            self.locate(f"first + threadIdx.x / {layout.members}")
            self.one_row({})
            if self.exchanges and not dim.at_least(apart, points(self.rows)):
                writer.line("lg_sync_block();")
        return NestCode(writer, self.scratch_bytes, self.mailbox_bytes)

    def exchange(self, names: dict[Expr, str], combiners: dict[Expr, str]) -> None:
        writer = self.writer
        self._within_block(names, combiners)
        self.exchanges += 1
        if self.layout.blocks == 1:
            return
        # The widest come first, so that the struct has no gaps.
        order = sorted(names, key=lambda x: -x.dtype.itemsize)
        struct, parts = writer.fresh("Parts"), writer.fresh("parts")
        fields = " ".join(f"{c_type(x.dtype)} {names[x]};" for x in order)
        writer.line(f"struct alignas({_LARGEST_ITEM}) {struct} {{ {fields} }};")
        own = ", ".join(f"*{names[x]}" for x in order)
        identities = (ex.literal(ex.identity(x.detail.kind, x.dtype), x.dtype) for x in order)
        values = f"{{{own}}}, {{{', '.join(map(writer.value, identities))}}}"
        place = f"words + {self.mailbox_bytes // 4}, number, block.tag()"
        gather = f"lg::persistent::all_gather<{self.layout.blocks}, {struct}>"
        writer.line(f"const auto {parts} = {gather}({values}, {place});")
        for name in names.values():
            writer.line(f"*{name} = {parts}.{name};")
        nbytes = rounded_up(sum(x.dtype.itemsize for x in names), _LARGEST_ITEM)
        self.mailbox_bytes += 2 * nbytes * self.blocks
        self._within_block(names, combiners)

    def _within_block(self, names: dict[Expr, str], combiners: dict[Expr, str]) -> None:
        writer, layout = self.writer, self.layout
        exchanges = [writer.fresh("exchange") for _ in names]
        for (x, name), exchange in zip(names.items(), exchanges, strict=True):
            make = f"row_exchange<{layout.members}, {c_type(x.dtype)}>"
            arguments = f"block.scratch() + {self.scratch_bytes}, {combiners[x]}"
            writer.line(f"const auto {exchange} = lg::persistent::{make}({arguments});")
            writer.line(f"{exchange}.share(*{name});")
            self.scratch_bytes += WARPS * _LARGEST_ITEM
        writer.line("lg_sync_block();")
        for name, exchange in zip(names.values(), exchanges, strict=True):
            writer.line(f"*{name} = {exchange}.gather();")
