"""When the GEMV template serves a matmul, its threads' layout, and its split-K choice."""

from collections.abc import Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES, Template
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.elements import role
from legato.compiler.fusion.strided import as_matrix
from legato.compiler.fusion.tasks import TemplateCall
from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.ir.graph import Node, Params, TensorType, Value
from legato.loops.index import Index
from legato.ops.core.apply import with_absent

# The rows of a block. On tensor cores a GEMM may have several such M tiles, each of which reads
# all the weights again, so a matrix must be small.
_BLOCK_M = 16
_MAX_M_TILES = 4
_MAX_REREAD_WEIGHTS = 3 << 20
#: The most rows that it takes with any weights, and with small ones.
ROW_LIMITS = (_BLOCK_M, _BLOCK_M * _MAX_M_TILES)
# From this many rows on, multiply-adds would take longer than reading the weights does.
_TENSOR_ROWS = 3
# Without tensor cores, more rows than this are left to the library unless the weights are few.
_MAX_SCALAR_ROWS = 8
_FEW_WEIGHTS = 1 << 20
# With several rows of an odd K, so many multiply-adds take as long as padding them for the GEMM. It
# is twice as many if K is even, and again in float32.
_MAX_ODD_TERMS = 3 << 20
# Each block reads all of the input. Hopper's GEMM is quicker from so many elements of that, or from
# so many weights for over 8 rows.
_MAX_INPUT, _MAX_WEIGHTS = 32 << 10, 8 << 20
THREADS = 256
# On tensor cores, fewer blocks hold more weights. That pays for this many, if their
# columns are few enough for all the blocks to run at once.
_MANY_WEIGHTS = 3 << 20
_COLUMNS_PER_SM = 64
# There: the vectors that a thread holds, and the most columns for a block.
_TENSOR_VECS = 16
_MAX_BLOCK_N = 32
# Vectors of weights that a thread holds in registers: what it aims for, and the most.
_STEPS = 4
_MAX_STEPS = 8
# Of a row that is normalised, the most vectors for a thread: if one warp takes it, and at all.
_NORM_VECS = 3
_MAX_NORM_VECS = 8
# Normalising more elements than this, over all blocks, takes longer than a kernel of its own.
_MAX_NORMALISED = 1 << 22
# With more rows than this a block normalises slowly, so the limit is a quarter of that.
_QUICK_NORM_ROWS = 4


class _Layout(NamedTuple):
    #: The most rows of a block, and a row as vectors of `width`.
    rows: int
    vecs: int
    width: int
    tensor: bool
    #: The columns of a block, and the vectors of a column's weights that a thread holds.
    block_n: int
    steps: int
    #: The threads that normalise a row.
    row_threads: int
    m_tiles: int = 1

    def block_n_of(self, columns: Size) -> int:
        """A narrow output's blocks take one tile, so that it adds nothing to the registers."""
        return 8 if self.tensor and estimate(columns) <= 4 * self.block_n else self.block_n


def roles(count: int, params: Params) -> tuple[int | None, int | None, list[int]]:
    """The numbers of the operands that are the norm's gain and shift, and the weights."""
    _, gain, shift, *weights = with_absent(
        range(count), params.get("absent", ()) if "norm" in params else (1, 2)
    )
    return gain, shift, weights


def _row_layout(x: TensorType) -> tuple[int, int, int, int]:
    """A `_Layout`'s rows, width, vecs and row_threads."""
    rows, k = min(int(dim.bounds(x.shape[-2])[1]), _BLOCK_M), int(x.shape[-1])
    width = min(VECTOR_BYTES // x.dtype.itemsize, k & -k)
    vecs = k // width
    # A row over several warps holds up all of them, so it may as well have all that it can.
    row_threads = THREADS // next_power_of_two(rows)
    return rows, width, vecs, min(row_threads, 32) if vecs <= 32 * _NORM_VECS else row_threads


def _layout(x: TensorType, columns: Sequence[Size], target: Target) -> _Layout:
    rows, width, vecs, row_threads = _row_layout(x)
    m_tiles, k = -(-int(dim.bounds(x.shape[-2])[1]) // _BLOCK_M), int(x.shape[-1])
    total = sum(map(estimate, columns))
    is_one_wave = total <= _COLUMNS_PER_SM * target.sm_count
    wanted = rows >= _TENSOR_ROWS or (total * k >= _MANY_WEIGHTS and is_one_wave)
    if wanted and width == 8 and target.has_cp_async:
        blocks = 2 * target.enough_blocks
        block_n = next((n for n in (_MAX_BLOCK_N, 16) if total * m_tiles >= n * blocks), 8)
        steps = max(min(-(-vecs * 8 // THREADS), _TENSOR_VECS * 8 // block_n), 1)
        return _Layout(rows, vecs, width, True, block_n, steps, row_threads, m_tiles)
    group = min(next_power_of_two(-(-vecs // _STEPS)), THREADS)
    # Split-K within a block: with too few blocks, each column is spread over more threads.
    while group < min(vecs, THREADS) and total * group < target.enough_blocks * THREADS:
        group *= 2
    return _Layout(rows, vecs, width, False, THREADS // group, -(-vecs // group), row_threads)


def _blocks(columns: Sequence[Size], layout: _Layout) -> Size:
    return sum(dim.ceildiv(count, layout.block_n_of(count)) for count in columns)


def norm_pays(x: TensorType, blocks: int) -> bool:
    block_m, width, vecs, row_threads = _row_layout(x)
    rows = -(-int(dim.bounds(x.shape[-2])[1]) // _BLOCK_M) * block_m
    limit = _MAX_NORMALISED // (1 if rows <= _QUICK_NORM_ROWS else 4)
    return vecs <= row_threads * _MAX_NORM_VECS and blocks * rows * vecs * width <= limit


def _scratch_bytes(layout: _Layout, columns: Sequence[Size], norm: bool) -> int:
    """The shared memory through which the warps add up their parts, in float32."""
    if layout.tensor:
        each = _BLOCK_M * max(map(layout.block_n_of, columns))
    else:
        each = max(layout.rows * (THREADS // layout.block_n > 32), 2 * norm)
    return THREADS // 32 * each * 4


def _is_computed(weight: Value) -> bool:
    """As dequantised ones are. A GEMM would need it stored."""
    source = as_matrix(weight)[0].node
    return source is not None and role(source) != "opaque"


def _is_k_major(weight: Value) -> bool:
    layout = as_matrix(weight)[1]
    return layout.transposed or (dim.same(weight.type.shape[-1], 1) and dim.same(layout.leading, 1))


def _suits_gemm(rows: Size, weight: Value) -> bool:
    if _is_computed(weight):
        return False
    k, n = map(estimate, weight.type.shape[-2:])
    fewest, most = dim.bounds(rows)
    if most > _BLOCK_M:
        return k * n > _FEW_WEIGHTS or _BLOCK_M * k >= _MAX_INPUT
    is_large = fewest > _MAX_SCALAR_ROWS and k * n >= _MAX_WEIGHTS
    return fewest > 1 and (is_large or fewest * k >= _MAX_INPUT)


def _is_too_odd(x: TensorType, layout: _Layout, columns: int) -> bool:
    fewest, itemsize = dim.bounds(x.shape[-2])[0], x.dtype.itemsize
    most = _MAX_ODD_TERMS * min(layout.width, 2) * itemsize // 2
    is_odd = layout.width * itemsize < VECTOR_BYTES
    return is_odd and fewest > 1 and fewest * int(x.shape[-1]) * columns > most


def accept(node: Node, target: Target) -> Template | str:
    """For a matmul, or for a norm with its linear layers."""
    x = node.inputs[0].type
    *batch, rows, k = x.shape
    if not (isinstance(k, int) and k and dim.same(dim.product(batch), 1)):
        return "needs a fixed K and no batch"
    if not 0 < dim.bounds(rows)[1] <= _BLOCK_M * _MAX_M_TILES:
        return f"takes up to {_BLOCK_M * _MAX_M_TILES} rows"
    if dtypes.widened(x.dtype) != dtypes.float32:
        return "takes floats of up to 32 bits"
    weights = [node.inputs[n] for n in roles(len(node.inputs), node.params)[2]]
    columns = [w.type.shape[-1] for w in weights]
    layout, total = _layout(x, columns, target), sum(map(estimate, columns))
    too_many = layout.rows > _MAX_SCALAR_ROWS and total * k > _FEW_WEIGHTS * len(weights)
    if not layout.tensor and (too_many or layout.steps > _MAX_STEPS):
        return "needs tensor cores for this size"
    if _is_too_odd(x, layout, total) and not any(map(_is_computed, weights)):
        return "would be slower than a GEMM, as its rows are not whole vectors"
    small = all(estimate(count) * k <= _MAX_REREAD_WEIGHTS for count in columns)
    if dim.bounds(rows)[1] > _BLOCK_M and not (layout.tensor and small):
        return f"takes over {_BLOCK_M} rows only with small weights, on tensor cores"
    if not all(map(_is_k_major, weights)):
        return "needs weights that are contiguous along K"
    if target.has_wgmma and layout.tensor and any(_suits_gemm(rows, w) for w in weights):
        return "would be slower than the GEMM"
    readers = blocks = estimate(_blocks(columns, layout))
    if not node.params.get("norm"):
        readers = blocks if layout.tensor else total
    elif not norm_pays(x, blocks):
        return "would be slower with the norm than without"
    vectors = len(node.inputs) - len(weights) - 1
    again = [*[blocks] * vectors, *[1] * len(weights)]
    return Template("gemv", reuse=(readers, *(count * layout.m_tiles for count in again)))


def weight_operands(call: TemplateCall) -> list[int]:
    return roles(len(call.operands), dict(call.params))[2]


def norm_operands(call: TemplateCall) -> tuple[int | None, int | None]:
    """The numbers of the gain and the shift."""
    return roles(len(call.operands), dict(call.params))[:2]


def declare_rows(io: Io, scratch_bytes: int) -> int:
    """The input and its norm. Gives the shared memory, with that for the normalised rows."""
    (x, *_), params = io.call.operands, dict(io.call.params)
    (rows, k), norm, (gain, shift) = x.shape[-2:], params.get("norm"), norm_operands(io.call)
    most, width, vecs, _ = _row_layout(x)
    # Rows that lie half a line of banks apart can be read two at a time.
    pitch = vecs + (4 - vecs) % 8
    io.line(f"typedef {dtype_tag(x.dtype)} Dtype;")
    io.line("typedef Dtype::Element Element;")
    io.constants(M=most, WIDTH=width, VECS=vecs, THREADS=THREADS, SCRATCH_BYTES=scratch_bytes)
    io.constants(NORM=bool(norm), CENTRED=norm == "layer", PITCH=pitch)
    io.constants(HAS_GAIN=gain is not None, HAS_SHIFT=shift is not None)
    io.constants(INVARIANT_NORM=all(io.is_invariant(n) for n in (gain, shift) if n is not None))
    io.sizes(rows=rows)
    io.scalar("eps", params.get("eps", 0))
    io.load("load_x", 0, (rows, k), width, widen=False)
    return scratch_bytes + (most * pitch * width * x.dtype.itemsize if norm else 0)


def declare_norm(io: Io) -> None:
    """The rest of what `gemv_input.cuh` needs."""
    x = io.call.operands[0]
    _, width, _, row_threads = _row_layout(x)
    io.constants(ROW_THREADS=row_threads)
    for name, operand in zip(("gain", "shift"), norm_operands(io.call), strict=True):
        if operand is not None:
            io.load(f"load_{name}", operand, x.shape[-1:], width)


def declare_outputs(io: Io) -> None:
    outputs = ", ".join(f"Out{n}" for n in range(len(io.call.results)))
    io.line(f"typedef lg::gemv::Outputs<{outputs}> All;")


def spec(io: Io, target: Target) -> KernelSpec:
    x, weights = io.call.operands[0], weight_operands(io.call)
    rows, k = x.shape[-2:]
    columns = [result.shape[-1] for result in io.call.results]
    layout, norm = _layout(x, columns, target), dict(io.call.params).get("norm")
    shared_bytes = declare_rows(io, _scratch_bytes(layout, columns, bool(norm)))
    io.constants(TENSOR_CORES=layout.tensor, STEPS=layout.steps, M_TILES=layout.m_tiles > 1)
    io.constants(QUANTIZED=False, GROUP=THREADS // layout.block_n)
    io.constants(INVARIANT=all(map(io.is_invariant, weights)))
    declare_norm(io)
    for number, (operand, count) in enumerate(zip(weights, columns, strict=True)):
        io.output(number, (rows, count), BLOCK_N=layout.block_n_of(count))
        io.sizes(output=number, columns=count)
        io.load(
            "load_w", operand, (count, k), layout.width, _transposed, widen=False, output=number
        )
    declare_outputs(io)
    return io.spec(
        "gemv",
        _blocks(columns, layout) * dim.ceildiv(rows, _BLOCK_M),
        THREADS,
        header="gemm/gemv.cuh",
        min_blocks_per_sm=2 * layout.tensor,
        shared_bytes=shared_bytes,
    )


def _transposed(index: Index, shape: Shape) -> Index:
    return (*[0] * (len(shape) - 2), *index[::-1])
