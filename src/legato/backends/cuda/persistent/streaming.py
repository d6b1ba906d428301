"""A GEMV whose weights come through the ring: which can, the size of a stage, and its `Io`."""

from collections.abc import Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.gemm import gemv
from legato.backends.cuda.persistent.layout import GAP, THREADS, TILE_N, WARPS, rounded_up
from legato.backends.cuda.persistent.nests import most
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.ir import dtypes
from legato.loops import expr as ex
from legato.loops.expr import Slot, Substitution
from legato.loops.index import iterate, stride

# Every block needs all of a GEMV's input: so many bytes at most for one row, and for several.
_MAX_INPUT_BYTES = 64 << 10, 32 << 10
# The vectors of weights that wait in a thread's registers for the input. More would be spilled.
_HELD_VECTORS = 25
# The warps take so much of K in a step.
_STEP_K = 32 * WARPS
# The most of K for a stage. Smaller chunks would come too slowly, and larger be too coarse to pace.
_LONGEST_CHUNKS = 1280, 1024, 768


class Matrix(NamedTuple):
    """Weights that can be streamed. Distances are in elements."""

    slot: Slot
    columns: int
    k: int
    offset: int
    pitch: int


class Stage(NamedTuple):
    """A stage of the ring."""

    #: The most of K that it has room for.
    longest_chunk: int = 1024

    @property
    def nbytes(self) -> int:
        return rounded_up(2 * TILE_N * self.longest_chunk + GAP, 128)

    def chunk_k(self, k: int) -> int:
        """All of K, or its most even cut into whole steps."""
        chunks = -(-k // self.longest_chunk)
        return k if chunks == 1 else rounded_up(-(-k // chunks), _STEP_K)


def best_stage(matrices: Sequence[Matrix]) -> Stage:
    """That with which these take the least room."""

    def room(stage: Stage) -> int:
        return stage.nbytes * sum(x.columns * -(-x.k // stage.chunk_k(x.k)) for x in matrices)

    return min(map(Stage, _LONGEST_CHUNKS), key=room)


def matrices_of(call: TemplateCall) -> list[Matrix]:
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
        found.append(Matrix(load.detail, columns, k, offset, pitch))
    return found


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
        io.widening(name, dtypes.float32 if operand is None else io.call.operands[operand].dtype)
        if operand is not None:
            io.load(f"load_{name}", operand, (k,), piece, widen=False)


def gemv_spec(job: Job, blocks: int, shifts: Sequence[int], stage: Stage) -> KernelSpec:
    io = Io(job)
    matrices, (rows, k) = matrices_of(io.call), io.call.operands[0].shape[-2:]
    tiles = [0] * blocks
    for number, (matrix, shift) in enumerate(zip(matrices, shifts, strict=True)):
        each, left = divmod(matrix.columns, blocks)
        counts = (each + ((block - shift) % blocks < left) for block in range(blocks))
        tiles = [n + -(-count // TILE_N) for n, count in zip(tiles, counts, strict=True)]
        shape = rows, matrix.columns
        io.output(number, shape, COLUMNS=matrix.columns, SHIFT=shift, NUMBER=number)
    results, chunk_k = TILE_N * most(rows), stage.chunk_k(int(k))
    batch = min(max(tiles), THREADS // results)
    held = min(batch * -(-int(k) // chunk_k), _HELD_VECTORS // -(-chunk_k // _STEP_K))
    io.constants(BLOCKS=blocks, FEWEST_TILES=min(tiles), MOST_TILES=max(tiles))
    io.constants(CHUNK_K=chunk_k, BATCH=batch, HELD=held)
    shared_bytes = gemv.declare_rows(io, 4 * batch * results * WARPS)
    _declare_norm(io)
    gemv.declare_outputs(io)
    header = "persistent/streamed_gemv.cuh"
    return io.spec("streamed_gemv", blocks, THREADS, header=header, shared_bytes=shared_bytes)
