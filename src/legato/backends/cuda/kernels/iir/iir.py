"""How a filter's rows are cut into chunks and pieces, and its one or two launches."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, floor_power_of_two
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.loops.expr import Expr, literal_value
from legato.ops.core.apply import apply_many, with_absent
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.shape import views
from legato.ops.shape.padding import pad_axis
from legato.ops.signal.lfilter import sosfilt_by

#: Of b and a [groups, sections, order + 1], x [groups, rows, time] and the state [groups, rows,
#: sections, order]: what each chunk adds to the state, [blocks, 2 * states, threads], and each
#: piece, [blocks, states * words].
ends_p = KernelOp(name="iir_ends")
#: Of the same, and those two if a row may have several pieces: the outputs and the final state.
outputs_p = KernelOp(name="iir_outputs")

# A thread has the filter and the state in its registers, and a block its matrices in shared memory.
_MAX_STATES = 16
# A row has up to the square of a block's threads in chunks. The first that fits is taken.
_THREADS = (256, 128, 64, 32)
# Up to this many states, an SM has registers for this many threads. Above, both it and a block have
# half as many. Chunks are as long as just fills the SMs, since longer ones leave less to scan.
_FEW_STATES, _THREADS_PER_SM = 8, 512
# From this many rows for each SM, small blocks fill it, and more of their scans overlap.
_SMALL_BLOCK_ROWS, _SMALL_BLOCK = 4, 64
# A chunk is whole tiles. Up to the second length, a row's being in one block saves more than idle
# SMs lose.
_TILE, _UNCUT_CHUNK = 32, 128
_TILE_BYTES = _TILE * (_TILE + 1) * 8
# A block's tables and scan take as long as one thread does for this many samples.
_SCAN_SAMPLES = 256
# With this many rows for each SM, a thread for each is as quick as running the filter twice.
_SEQUENTIAL_ROWS = 40
# Elsewhere an SM has two float64 lanes, which one warp keeps busy.
_FAST_FLOAT64 = (80, 90, 100)
# States times samples in an unrolled loop. More hide latency, and take longer to compile.
_UNROLLED_STATES = 64


class _Filter(NamedTuple):
    sections: int
    order: int

    @property
    def states(self) -> int:
        return self.sections * self.order

    @property
    def words(self) -> int:
        """The most that the scan may need. A direct form's gain grows with its order."""
        return 2 if self.order <= 2 else 3

    def shared_bytes(self, threads: int) -> int:
        vector = self.states * self.words * 8
        powers = 2 * (threads.bit_length() - 1) * self.states * vector
        tables = 16 * (self.states + self.sections + self.states * self.order) + 8 * self.words
        return powers + tables + max(threads * vector, threads // 32 * _TILE_BYTES)

    def threads(self, target: Target) -> int:
        """Of a block, or 0 if none fits."""
        wanted = _THREADS[self.states > _FEW_STATES :]
        return next((n for n in wanted if self.shared_bytes(n) <= target.smem_per_block), 0)

    def blocks_per_sm(self, threads: int, target: Target) -> int:
        by_registers = (_THREADS_PER_SM >> (self.states > _FEW_STATES)) // threads
        return min(by_registers, target.smem_per_block // self.shared_bytes(threads))


class _Cut(NamedTuple):
    threads: int
    #: 1 if rows are cut into chunks, and 0 if a thread takes a whole one.
    is_parallel: Size
    chunk: Size
    pieces: Size


def _is_positive(size: Size) -> Size:
    return dim.minimum(dim.maximum(size, 0), 1)


def _chunk(least: Size) -> Size:
    return dim.power_of_two(dim.maximum(least, _TILE))


def _cut(filter: _Filter, rows: Size, time: Size, target: Target) -> _Cut:
    threads, many = filter.threads(target), _SEQUENTIAL_ROWS * target.sm_count
    # Both methods' times, in one thread's samples, times `many`. Blocks scan in waves.
    scans = _SCAN_SAMPLES * (many + rows * (_SEQUENTIAL_ROWS // _SMALL_BLOCK_ROWS))
    is_parallel = _is_positive(time * (many - rows) - scans)
    resident = threads * filter.blocks_per_sm(threads, target) * target.sm_count
    share = dim.ceildiv(rows * time, resident)
    uncut = _UNCUT_CHUNK * _is_positive(_UNCUT_CHUNK * threads + 1 - time)
    wanted = functools.reduce(dim.maximum, (share, uncut, dim.ceildiv(time, threads**2)))
    chunk = _chunk(dim.minimum(wanted, dim.ceildiv(time, threads)))
    return _Cut(threads, is_parallel, chunk, dim.maximum(dim.ceildiv(time, chunk * threads), 1))


def _launch(
    b: Array, a: Array, x: Array, zi: Array, single: bool, target: Target, extended: bool = False
) -> Sequence[Array]:
    """The outputs and the final state. With `extended`, they come from a run in double-doubles."""
    filter = _Filter(*map(int, zi.shape[2:]))
    rows = x.shape[0] * x.shape[1]
    cut = _cut(filter, rows, x.shape[2], target)
    blocks = _is_positive(cut.pieces - 1) * rows * cut.pieces
    params = {"single": single, "extended": extended}
    ends: Sequence[Array] = ()
    if not dim.same(blocks, 0):
        shapes = (blocks, 2 * filter.states, cut.threads), (blocks, filter.states * filter.words)
        results = tuple(TensorType(shape, dtypes.float64) for shape in shapes)
        ends = apply_many(ends_p, (b, a, x, zi), {**params, "results": results})
    return apply_many(outputs_p, (b, a, x, zi, *ends), {**params, "results": (x._type, zi._type)})


def _declines(filter: _Filter, dtype: dtypes.DType, target: Target) -> str:
    if dtypes.kind(dtype) == "complex":
        return "takes real filters and signals"
    if filter.order > _MAX_STATES:
        return f"takes an order of up to {_MAX_STATES}"
    return "" if filter.threads(target) else "needs more shared memory"


def accept_iir(node: Node, target: Target) -> Decomposition | str:
    zi = node.inputs[3].type
    single, lead = node.params.get("single", False), node.params.get("lead", 0)

    def launches(b: Array, a: Array, x: Array, zi: Array) -> Array:
        b, a, state = b[:, None], pad_axis(a, 1, 1, 0, fill=1)[:, None], zi[:, :, None]
        early: list[Array] = []
        if lead:
            head = views.narrow(x, 2, 0, lead)
            *early, state = _launch(b, a, head, state, single, target, extended=True)
            x = views.narrow(x, 2, lead, x.shape[2] - lead)
        y, state = _launch(b, a, x, state, single, target)
        return views.concat([*early, y, state[:, :, 0]], axis=2)

    return _declines(_Filter(1, int(zi.shape[2])), zi.dtype, target) or Decomposition(launches)


def accept_sosfilt(node: Node, target: Target) -> Decomposition | str:
    params: dict[str, Any] = dict(node.params)
    absent, count = params.pop("absent", ()), node.inputs[0].type.shape[-2]
    if not (isinstance(count, int) and count):
        return "needs a fixed number of sections"

    def cascade(sos: Array, x: Array, zi: Array, single: bool) -> tuple[Array, Array]:
        sos, finals, passes = sos / sos[..., 3:4], [], -(-2 * count // _MAX_STATES)
        for n in range(passes):
            part = slice(n * count // passes, (n + 1) * count // passes)
            x, final = _launch(
                sos[:, part, :3], sos[:, part, 3:], x, zi[:, :, part], single, target
            )
            finals.append(final)
        return x, views.concat(finals, axis=2)

    return _declines(_Filter(1, 2), params["dtype"], target) or Decomposition(
        lambda *operands: sosfilt_by(cascade, *with_absent(operands, absent), **params)
    )


def accept_launch(node: Node, target: Target) -> Template:
    return Template(node.op.name, reuse=(1,) * len(node.inputs), flips=True)


def _is_float32(x: Expr) -> bool:
    """Whether float32 holds it exactly. It then waits for its turn in half the registers."""
    if x.op == "select":
        return all(map(_is_float32, x.args[1:]))
    if x.op == "cast":
        return x.args[0].dtype == dtypes.float32 or x.args[0].dtype.itemsize <= 2
    return x.op == "literal" and not literal_value(x)


def _io(job: Job) -> tuple[Io, _Filter, Size, Size]:
    """What all launches share, with the filter, the rows and their length."""
    io = Io(job)
    b, _, x = io.call.operands[:3]
    filter = _Filter(int(b.shape[1]), int(b.shape[2]) - 1)
    rows, time = x.shape[0] * x.shape[1], x.shape[2]
    io.constants(SECTIONS=filter.sections, ORDER=filter.order)
    io.constants(EXTENDED=dict(io.call.params)["extended"])
    io.constants(UNROLL=min(floor_power_of_two(_UNROLLED_STATES // filter.states), 16))
    io.constants(INVARIANT=io.is_invariant(0) and io.is_invariant(1))
    io.sizes(rows=rows, group_rows=x.shape[1], time=time)
    io.load("load_b", 0, b.shape)
    io.load("load_a", 1, b.shape)
    io.load("load", 2, (rows, time))
    io.line(f"typedef {'f32' if _is_float32(io.call.loads[2]) else 'f64'} Sample;")
    io.load("load_state", 3, (rows, filter.states))
    if io.call.template.name == outputs_p.name:
        io.store((rows, time))
        io.store((rows, filter.states), name="store_state", number=1)
    return io, filter, rows, time


def _piece_spec(io: Io, filter: _Filter, cut: _Cut, blocks: Size, target: Target) -> KernelSpec:
    threads, single = cut.threads, dict(io.call.params)["single"]
    io.constants(SEQUENTIAL=False, THREADS=threads, LEVELS=threads.bit_length() - 1)
    io.constants(SINGLE=single, MIN_WORDS=2 - single, WORDS=filter.words)
    io.sizes(chunk=cut.chunk, pieces=cut.pieces)
    would_spill = filter.states > _FEW_STATES // 2 and not _is_float32(io.call.loads[2])
    return io.spec(
        io.call.template.name,
        blocks,
        threads,
        header="iir/iir.cuh",
        shared_bytes=filter.shared_bytes(threads),
        min_blocks_per_sm=0 if would_spill else filter.blocks_per_sm(threads, target),
    )


def ends_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io, filter, rows, time = _io(job)
    ends, totals = io.call.results
    io.store(ends.shape, name="store_end")
    io.store(totals.shape, name="store_total", number=1)
    yield _piece_spec(io, filter, _cut(filter, rows, time, target), ends.shape[0], target)


def outputs_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io, filter, rows, time = _io(job)
    cut, ends = _cut(filter, rows, time, target), io.call.operands[4:]
    warps = target.sm_count * (4 if target.arch in _FAST_FLOAT64 else 1)
    warp_rows = dim.maximum(dim.minimum(dim.ceildiv(rows, warps), 32), 1)
    io.constants(SEQUENTIAL=True)
    io.sizes(warp_rows=warp_rows)
    blocks = dim.ceildiv(rows, warp_rows)
    spec = io.spec(outputs_p.name, blocks, 32, header="iir/iir.cuh", shared_bytes=_TILE_BYTES)
    yield replace(spec, conditions=[-cut.is_parallel])

    if cut.threads > _SMALL_BLOCK:
        io, small = _io(job)[0], _Cut(_SMALL_BLOCK, 1, _chunk(dim.ceildiv(time, _SMALL_BLOCK)), 1)
        io.constants(CUT=False)
        spec = _piece_spec(io, filter, small, rows, target)
        yield replace(spec, conditions=[rows - _SMALL_BLOCK_ROWS * target.sm_count])

    # Only the last variant has 64-bit indices, so it serves rows of any kind.
    io = _io(job)[0]
    io.constants(CUT=bool(ends))
    for number, (name, x) in enumerate(zip(("load_end", "load_total"), ends, strict=False)):
        io.load(name, 4 + number, x.shape)
    yield _piece_spec(io, filter, cut, rows * cut.pieces, target)
