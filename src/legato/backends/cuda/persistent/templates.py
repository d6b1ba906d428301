"""The templates that can be a phase of a persistent kernel, and how each is laid out there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.attention import flash_decode
from legato.backends.cuda.kernels.attention.operands import Call
from legato.backends.cuda.kernels.gemm import gemv
from legato.backends.cuda.kernels.recurrent import gated_delta
from legato.backends.cuda.persistent.layout import THREADS, TILE_N, WARPS, rounded_up
from legato.backends.cuda.persistent.nests import most
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.ir import dim, dtypes
from legato.loops import expr as ex
from legato.loops.expr import Slot, Substitution
from legato.loops.index import iterate, stride
from legato.loops.printer import c_type

# Every block needs all of a GEMV's input: so many bytes at most for one row, and for several.
_MAX_INPUT_BYTES = 64 << 10, 32 << 10
# The vectors of weights that wait in a thread's registers for the input. More would be spilled.
_HELD_VECTORS = 25
# The warps take so much of K in a step, and a stage of the ring has room for so much.
# Smaller chunks would come too slowly, and larger ones be too coarse to pace.
_STEP_K, _MIN_CHUNK_K, _MAX_CHUNK_K = 32 * WARPS, 768, 1280
_MAX_SCRATCH_BYTES = 48 << 10
# With one block on each SM, a template gets slower than its own launch beyond so many tiles each.
_MAX_TILES_PER_SM = 2
# One block reads so many bytes of keys and values sooner than several can and then merge.
# Once they merge anyway, each may as well read little.
_UNSPLIT_BYTES, _SPLIT_BYTES = 64 << 10, 32 << 10
_MAX_GRID_SPLITS = 32
# The channels of results that a block merges, over all its rows, if there are SMs for the others.
_MAX_MERGED = 512
_PARTIAL_BYTES = 16


class Matrix(NamedTuple):
    """Weights that can be streamed. Distances are in elements."""

    slot: Slot
    columns: int
    k: int
    offset: int
    pitch: int
    #: The most of K that a stage of the ring has room for.
    longest_chunk: int

    @property
    def chunk_k(self) -> int:
        """All of K, or its most even cut into whole steps."""
        chunks = -(-self.k // self.longest_chunk)
        return self.k if chunks == 1 else rounded_up(-(-self.k // chunks), _STEP_K)


@dataclass(frozen=True)
class TemplateCode:
    spec: KernelSpec
    #: A statement over `io`, `block`, `tile` and `words`. Where `reports_work`, an expression that
    #: says whether the block had any.
    call: str
    #: Whether a block has one tile at most, so that `io.wait` can run the rest of the phase.
    waits: bool
    reports_work: bool = False
    mailbox_bytes: int = 0


def streamed_matrices(call: TemplateCall, longest_chunk: int = _MAX_CHUNK_K) -> list[Matrix]:
    """One for each result of a GEMV, or none if they cannot all be streamed."""
    x = call.operands[0]
    if call.template.name != "gemv" or not dtypes.is_half(x.dtype):
        return []
    rows, k = most(x.shape[-2]), int(x.shape[-1])
    if k % 8 or rows > gemv.ROW_LIMITS[0] or 2 * rows * k > _MAX_INPUT_BYTES[rows > 1]:
        return []
    found = []
    for operand, result in zip(gemv.weight_operands(call), call.results, strict=True):
        load, columns = call.loads[operand], result.shape[-1]
        variables = iterate(call.operands[operand].shape, "i")[0]
        if load.op != "load" or load.children != (ex.TRUE,) or not isinstance(columns, int):
            return []
        step, *others = (stride(load.position, variable) for variable in variables)
        offset = Substitution(dict.fromkeys(variables, 0)).index(load.position)
        pitch = others[0] if others else k
        if not (isinstance(step, int) and isinstance(offset, int) and isinstance(pitch, int)):
            return []
        if step != 1 or offset % 8 or pitch % 8 or pitch < 0 or not columns:
            return []
        found.append(Matrix(load.detail, columns, k, offset, pitch, longest_chunk))
    return found


def longest_chunk(matrices: Sequence[Matrix]) -> int:
    """The size of stage with which these fill the ring best."""

    def room(longest: int) -> int:
        cut = (x._replace(longest_chunk=longest) for x in matrices)
        return sum(x.columns * -(-x.k // x.chunk_k) * longest for x in cut)

    return min(range(_MAX_CHUNK_K, _MIN_CHUNK_K - 1, -_STEP_K), key=room)


def shifts_of(matrices: Sequence[Matrix], blocks: int, aligned_columns: int) -> tuple[int, ...]:
    """For each, the first block with a column left over. Those with `aligned_columns` get one."""
    shifts, shared, following = [], dict[int, int](), 0
    for matrix in matrices:
        shifts.append(shared.get(matrix.columns, following))
        following = (shifts[-1] + matrix.columns) % blocks
        if matrix.columns == aligned_columns:
            shared[aligned_columns] = shifts[-1]
    return tuple(shifts)


def _declare_norm(io: Io) -> None:
    """The rest of what `streamed_input.cuh` needs. Short pieces spread a row over more threads."""
    rows, k = io.call.operands[0].shape[-2:]
    threads = THREADS // next_power_of_two(most(rows))
    piece = min(max(next_power_of_two(-(-int(k) // threads)), 2), 8)
    io.constants(PIECE=piece, ROW_THREADS=threads)
    io.load("load_piece", 0, (rows, k), piece)
    for name, operand in zip(("gain", "shift"), gemv.norm_operands(io.call), strict=True):
        dtype = dtypes.float32 if operand is None else io.call.operands[operand].dtype
        widened = f"lg_from_{c_type(dtype)}(x)" if dtypes.is_half(dtype) else "x"
        io.line(f"typedef {c_type(dtype)} {name.title()};")
        io.line(f"static LG_FN f32 widen_{name}({name.title()} x) {{ return {widened}; }}")
        if operand is not None:
            io.load(f"load_{name}", operand, (k,), piece, widen=False)


def streamed_gemv(job: Job, blocks: int, shifts: Sequence[int], longest: int) -> TemplateCode:
    io = Io(job)
    matrices, rows = streamed_matrices(io.call, longest), io.call.operands[0].shape[-2]
    tiles = [0] * blocks
    for number, (matrix, shift) in enumerate(zip(matrices, shifts, strict=True)):
        each, left = divmod(matrix.columns, blocks)
        counts = (each + ((block - shift) % blocks < left) for block in range(blocks))
        tiles = [n + -(-count // TILE_N) for n, count in zip(tiles, counts, strict=True)]
        shape = rows, matrix.columns
        io.output(number, shape, COLUMNS=matrix.columns, SHIFT=shift, NUMBER=number)
    batch = min(max(tiles), THREADS // (TILE_N * most(rows)))
    chunk_k = matrices[0].chunk_k
    held = min(batch * -(-matrices[0].k // chunk_k), _HELD_VECTORS // -(-chunk_k // _STEP_K))
    io.constants(BLOCKS=blocks, FEWEST_TILES=min(tiles), MOST_TILES=max(tiles))
    io.constants(BATCH=batch, HELD=held, CHUNK_K=chunk_k)
    shared_bytes = gemv.declare_rows(io, 4 * batch * most(rows) * TILE_N * WARPS)
    _declare_norm(io)
    gemv.declare_outputs(io)
    header = "persistent/streamed_gemv.cuh"
    return TemplateCode(
        io.spec("streamed_gemv", blocks, THREADS, header=header, shared_bytes=shared_bytes),
        "lg::streamed_gemv::run(io, tile, block.ring, block.scratch(), decltype(io)::All{})",
        waits=True,
    )


def _attention_layout(call: Call, target: Target) -> flash_decode.Layout:
    """With SMs to spare, a block takes fewer rows, and a warp fewer keys of a cache that grows."""
    layout = flash_decode.layout_of(call, target)
    fewer = layout._replace(rows=min(layout.rows, max(_MAX_MERGED // call.head_dims[1], 1)))
    if most(flash_decode.block_count(call, fewer)) * _MAX_GRID_SPLITS <= target.sm_count:
        layout = fewer
    if layout.on_tensor_cores and layout.rows == 1 and call.x.kv_length is not None:
        return layout._replace(keys=16, constants={"SIXTEENS": 1})
    return layout


def _attention(job: Job, target: Target) -> TemplateCode:
    io = Io(job)
    call = Call.of(io)
    layout = _attention_layout(call, target)
    groups = flash_decode.block_count(call, layout)
    key_bytes = sum(call.head_dims) * call.x.q.dtype.itemsize
    unsplit, keys_per_split = _UNSPLIT_BYTES // key_bytes, _SPLIT_BYTES // key_bytes
    longest = min(dim.bounds(call.x.keys)[1], call.params["window"] or float("inf"))
    splits = min(target.sm_count // max(most(groups), 1), _MAX_GRID_SPLITS)
    splits = 1 if longest <= unsplit else max(-int(-min(longest / keys_per_split, splits) // 1), 1)
    flash_decode.declare(io, layout, WARPS)
    knows_length = call.x.kv_length is not None and io.is_invariant(call.numbers.kv_length)
    # Keys that cannot be fetched early are better fetched once it is known which are live.
    is_eager = flash_decode.has_invariant_kv(io) and not call.params["window"]
    io.constants(GRID_SPLITS=splits, EAGER=is_eager, KNOWS_LENGTH=knows_length)
    io.constants(KEEPS_Q=call.head_dims[0] <= 128)
    io.constants(UNSPLIT_KEYS=unsplit, KEYS_PER_SPLIT=keys_per_split)
    io.sizes(tiles=groups * splits)
    spec = io.spec(
        "grid_attention",
        groups * splits,
        THREADS,
        header="persistent/grid_attention.cuh",
        shared_bytes=WARPS * layout.rows * (2 + call.head_dims[1]) * 4,
    )
    partials = most(groups) * splits * layout.rows * call.head_dims[1] * (splits > 1)
    return TemplateCode(
        spec,
        "lg::grid_attention::run(io, tile, block.scratch(), words, block.tag())",
        dim.at_least(target.sm_count, spec.blocks),
        reports_work=True,
        mailbox_bytes=partials * _PARTIAL_BYTES,
    )


def _delta_steps(job: Job, target: Target) -> TemplateCode:
    """A block has as few warps as give every SM one tile at most."""
    for warps in range(1, WARPS + 1):
        io = Io(job)
        spec = gated_delta.steps_spec(io, 32 * warps, io.is_invariant(5))
        if waits := dim.at_least(target.sm_count, spec.blocks):
            break
    return TemplateCode(spec, "lg::delta_steps::run(io, tile, block.scratch())", waits)


def _gemv(job: Job, target: Target) -> TemplateCode:
    io = Io(job)
    spec, weights = gemv.spec(io, target), gemv.weight_operands(io.call)
    # It fetches its weights before it calls `io.wait`.
    waits = dim.at_least(target.sm_count, spec.blocks) and all(map(io.is_invariant, weights))
    return TemplateCode(spec, "lg::gemv::run(io, tile, block.scratch())", waits)


_TILED = {"decode_attention": _attention, "delta_steps": _delta_steps, "gemv": _gemv}


def tiled_code(job: Job, target: Target) -> TemplateCode:
    """For a template whose tiles are dealt out to the blocks."""
    assert isinstance(job.work, TemplateCall)
    return _TILED[job.work.template.name](job, target)


def unsupported(job: Job, streams: bool, target: Target) -> str:
    """Why the template cannot be a phase, or "". `streams` says if its weights are invariant."""
    call = job.work
    assert isinstance(call, TemplateCall)
    name = call.template.name
    if name not in _TILED or "parts" in dict(call.params):
        return f"{name} cannot be a phase"
    if streams and (matrices := streamed_matrices(call)):
        shifts = shifts_of(matrices, target.sm_count, 0)
        code = streamed_gemv(job, target.sm_count, shifts, _MAX_CHUNK_K)
        fewest = dim.bounds(call.operands[0].shape[-2])[0]
    else:
        code = tiled_code(job, target)
        fewest = dim.bounds(code.spec.blocks)[0]
    if fewest < 1:
        return f"{name} may have nothing to do"
    if not dim.at_least(_MAX_TILES_PER_SM * target.sm_count, code.spec.blocks):
        return f"{name} has too many rows, or weights that cannot be streamed"
    is_roomy = code.spec.shared_bytes <= _MAX_SCRATCH_BYTES
    return "" if is_roomy else f"{name} needs too much shared memory"
