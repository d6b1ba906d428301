"""A GEMV whose weights come through the ring: which can, the size of a stage, and its `Io`."""

from collections.abc import Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.gemm import gemv, quantized_gemv, quantized_weights
from legato.backends.cuda.persistent.layout import GAP, THREADS, TILE_N, WARPS, rounded_up
from legato.backends.cuda.persistent.nests import most
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.loops import expr as ex
from legato.loops.expr import Slot, Substitution
from legato.loops.index import flatten, iterate, stride

#: The templates that can be streamed.
GEMVS = "gemv", quantized_gemv.NAME
# Every block needs all of a GEMV's input: so many bytes at most for one row, and for several.
_MAX_INPUT_BYTES = 64 << 10, 32 << 10
# The vectors of weights that wait in a thread's registers for the input. More would be spilled.
_HELD_VECTORS = 25
# With quantised weights: those of x that it keeps, for one row and for several. The first is also
# the most of both together.
_KEPT_VECTORS = 33, 16
# The warps take so much of K in a step.
_STEP_K = 32 * WARPS
# The most of K for a stage. Smaller chunks would come too slowly, and larger be too coarse to pace.
_LONGEST_CHUNKS = 1280, 1024, 768
# The most room that a stage has for scales.
_MAX_SCALE_BYTES = 12 << 10
# So many come again with each chunk sooner than the warp can start a copy for each row's part.
_FEW_SCALE_BYTES = 5 << 10


class Matrix(NamedTuple):
    """Weights that can be streamed. Distances are in elements of two bytes."""

    slot: Slot
    columns: int
    k: int
    offset: int
    pitch: int
    #: If it is quantised: its scales, their bytes in a row, and the groups that those are for.
    scales: Slot | None = None
    scale_pitch: int = 0
    groups: int = 1


class Stage(NamedTuple):
    """A stage of the ring."""

    #: The most of K that it has room for.
    longest_chunk: int = 1024
    #: In bytes.
    scale_room: int = 0

    @property
    def nbytes(self) -> int:
        return rounded_up(2 * TILE_N * self.longest_chunk + GAP + self.scale_room, 128)

    def chunk_k(self, k: int) -> int:
        """All of K, or its most even cut into whole steps."""
        chunks = -(-k // self.longest_chunk)
        return k if chunks == 1 else rounded_up(-(-k // chunks), _STEP_K)

    def scale_chunk(self, matrix: Matrix) -> int:
        """The bytes of a row's scales that each chunk brings, or 0 if it brings all of them."""
        chunk_k = self.chunk_k(matrix.k)
        nbytes = matrix.scale_pitch * chunk_k // matrix.k
        is_whole = chunk_k * matrix.groups % matrix.k == 0 and nbytes % 16 == 0
        pays = chunk_k < matrix.k and TILE_N * matrix.scale_pitch > _FEW_SCALE_BYTES
        return nbytes if pays and is_whole and matrix.scale_pitch % 16 == 0 else 0

    def scale_bytes(self, matrix: Matrix) -> int:
        """What its scales take of a stage."""
        if chunk := self.scale_chunk(matrix):
            return TILE_N * (chunk + 16)
        return TILE_N * matrix.scale_pitch + 16 * bool(matrix.scale_pitch % 16)


def best_stage(matrices: Sequence[Matrix]) -> Stage:
    """That with which these take the least room."""

    def with_scales(stage: Stage) -> Stage:
        return stage._replace(scale_room=max(map(stage.scale_bytes, matrices), default=0))

    def room(stage: Stage) -> int:
        return stage.nbytes * sum(x.columns * -(-x.k // stage.chunk_k(x.k)) for x in matrices)

    return min((with_scales(Stage(n)) for n in _LONGEST_CHUNKS), key=room)


def matrices_of(call: TemplateCall) -> list[Matrix]:
    """One for each result of a GEMV, or none if they cannot all be streamed."""
    if call.template.name not in GEMVS or not dtypes.is_half(call.operands[0].dtype):
        return []
    x = call.operands[0]
    rows, k = most(x.shape[-2]), int(x.shape[-1])
    if k % 8 or rows > gemv.ROW_LIMITS[0] or 2 * rows * k > _MAX_INPUT_BYTES[rows > 1]:
        return []
    if call.template.name == quantized_gemv.NAME:
        found = [_quantized(call, weight) for weight in quantized_weights.of_call(call)]
    else:
        pairs = zip(gemv.weight_operands(call), call.results, strict=True)
        found = [_plain(call, operand, result.shape[-1], k) for operand, result in pairs]
    return [matrix for matrix in found if matrix] if all(found) else []


def _strides(call: TemplateCall, operand: int) -> list[int] | None:
    """Its offset in memory and then the step of each axis longer than 1, if they are fixed."""
    load, variables = call.loads[operand], iterate(call.operands[operand].shape, "i")[0]
    if load.op != "load" or load.children != (ex.TRUE,):
        return None
    offset = Substitution(dict.fromkeys(variables, 0)).index(load.position)
    found = [offset, *(stride(load.position, variable) for variable in variables)]
    fixed = [x for x in found if isinstance(x, int)]
    return fixed if len(fixed) == len(found) else None


def _plain(call: TemplateCall, operand: int, columns: Size, k: int) -> Matrix | None:
    if not (strides := _strides(call, operand)) or not isinstance(columns, int) or not columns:
        return None
    offset, step, pitch, *_ = *strides, k
    if step != 1 or offset % 8 or pitch % 8 or pitch < 0:
        return None
    return Matrix(call.loads[operand].detail, columns, k, offset, pitch)


def _quantized(call: TemplateCall, weight: quantized_weights.Weight) -> Matrix | None:
    """It must be whole arrays."""
    for operand in (weight.operand, weight.operand + 1):
        shape = call.operands[operand].shape
        if not dim.same(call.loads[operand].position, flatten(iterate(shape, "i")[1], shape)):
            return None
    qweight, scales = (call.loads[weight.operand + n].detail for n in (0, 1))
    k, groups = weight.row_bytes // 2, int(weight.scales.shape[1])
    matrix = Matrix(qweight, weight.columns, k, 0, k, scales, weight.scale_row_bytes, groups)
    fits = all(Stage(n).scale_bytes(matrix) <= _MAX_SCALE_BYTES for n in _LONGEST_CHUNKS)
    return matrix if fits else None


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


def _quantized_constants(
    io: Io, number: int, matrix: Matrix, stage: Stage, holdable: int
) -> dict[str, int]:
    """Those of an output of `streamed_quantized.cuh`, which may hold up to `holdable` tiles."""
    weight, rows = quantized_weights.of_call(io.call)[number], most(io.call.operands[0].shape[0])
    steps = -(-matrix.k // _STEP_K)
    # In vectors for each thread. A step's scales count as a quarter or a half of one.
    of_x = steps * weight.k // matrix.k // 2 * -(-rows // 4)
    keeps_x = of_x <= _KEPT_VECTORS[rows > 1]
    room = min(_KEPT_VECTORS[0] - keeps_x * of_x, _HELD_VECTORS)
    return {
        "CHUNK_K": stage.chunk_k(matrix.k),
        "SCALE_PITCH": matrix.scale_pitch,
        "SCALE_CHUNK": stage.scale_chunk(matrix),
        "KEEPS_X": keeps_x,
        "HELD": min(holdable, 4 * room // (steps * (6 if weight.group % 32 else 5))),
    }


def gemv_spec(job: Job, blocks: int, shifts: Sequence[int], stage: Stage) -> KernelSpec:
    io = Io(job)
    matrices, (rows, k) = matrices_of(io.call), io.call.operands[0].shape[-2:]
    #: For each matrix, those of each block.
    tiles = []
    for matrix, shift in zip(matrices, shifts, strict=True):
        each, left = divmod(matrix.columns, blocks)
        tiles.append([-(-(each + ((n - shift) % blocks < left)) // TILE_N) for n in range(blocks)])
    totals, results = list(map(sum, zip(*tiles, strict=True))), TILE_N * most(rows)
    batch = min(max(totals), THREADS // results)
    io.constants(BLOCKS=blocks, FEWEST_TILES=min(totals), MOST_TILES=max(totals), BATCH=batch)
    for number, (matrix, shift) in enumerate(zip(matrices, shifts, strict=True)):
        constants = {"COLUMNS": matrix.columns, "SHIFT": shift, "NUMBER": number}
        if matrix.scales:
            holdable = 0 if number else min(*tiles[0], batch)
            constants |= _quantized_constants(io, number, matrix, stage, holdable)
        io.output(number, (rows, matrix.columns), **constants)
    if matrices[0].scales:
        name = "streamed_quantized"
        for number, weight in enumerate(quantized_weights.of_call(io.call)):
            quantized_gemv.declare_format(io, number, weight)
    else:
        name, chunk_k = "streamed_gemv", stage.chunk_k(int(k))
        held = min(batch * -(-int(k) // chunk_k), _HELD_VECTORS // -(-chunk_k // _STEP_K))
        io.constants(CHUNK_K=chunk_k, HELD=held)
    shared_bytes = gemv.declare_rows(io, 4 * batch * results * WARPS)
    _declare_norm(io)
    gemv.declare_outputs(io)
    header = f"persistent/{name}.cuh"
    return io.spec(name, blocks, THREADS, header=header, shared_bytes=shared_bytes)
