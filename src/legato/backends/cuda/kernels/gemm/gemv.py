"""When the matrix-vector template serves a product, and how its threads are laid out."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.gemm import int4_dequant
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.cost_model import estimate
from legato.compiler.fusion.strided import as_matrix
from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.ir.graph import Node, Params, TensorType
from legato.loops.index import Index
from legato.ops.core.apply import with_absent

# The rows of a block. On tensor cores a product may have several such bands, each of which reads
# all the weights again, so a matrix must be small.
_BAND_ROWS = 16
_MAX_BANDS = 4
_MAX_BANDED_WEIGHTS = 3 << 20
#: The most rows that it takes with any weights, and with small ones.
ROW_LIMITS = (_BAND_ROWS, _BAND_ROWS * _MAX_BANDS)
# From this many rows on, multiply-adds would take longer than reading the weights does.
_TENSOR_ROWS = 3
# Without tensor cores, more rows than this are left to the library unless the weights are few.
_MAX_SCALAR_ROWS = 8
_FEW_WEIGHTS = 1 << 20
_THREADS = 256
# On tensor cores, fewer blocks hold more weights. That pays for packed ones, and for this many if
# their columns are few enough for all the blocks to run at once.
_MANY_WEIGHTS = 3 << 20
_COLUMNS_PER_SM = 64
# There: the vectors that a thread holds, the vectors of packed weights that it takes together, and
# the most columns for a block.
_TENSOR_RUNS = 16
_PACKED_SPAN = 4
_MAX_SHARE = 32
# Runs of weights that a thread holds in registers: what it aims for, and the most.
_STEPS = 4
_MAX_STEPS = 8
# Of a row that is normalised, the most runs for a thread: if one warp takes it, and at all.
_NORM_RUNS = 3
_MAX_NORM_RUNS = 8
# Normalising more elements than this, over all blocks, takes longer than a kernel of its own.
_MAX_NORMALISED = 1 << 22
# With more rows than this a block normalises slowly, so the limit is a quarter of that.
_QUICK_NORM_ROWS = 8


class _Layout(NamedTuple):
    #: The most rows of a block, and a row as runs of `width`.
    rows: int
    runs: int
    width: int
    tensor: bool
    #: The columns of a block, and the runs of a column's weights that a thread holds.
    share: int
    steps: int
    #: The threads that normalise a row.
    team: int
    #: The neighbouring runs that a thread takes in each step.
    span: int = 1
    bands: int = 1

    def share_of(self, columns: Size) -> int:
        """A narrow output's blocks take one tile, so that it adds nothing to the registers."""
        return 8 if self.tensor and estimate(columns) <= 4 * self.share else self.share


def _roles(count: int, params: Params) -> tuple[int | None, int | None, list[int]]:
    """The numbers of the operands that are the norm's gain and shift, and the weights."""
    _, gain, shift, *weights = with_absent(
        range(count), params.get("absent", ()) if "norm" in params else (1, 2)
    )
    return gain, shift, weights


def _layout(
    x: TensorType, columns: Sequence[Size], target: Target, packed: bool = False
) -> _Layout:
    most, depth = int(dim.bounds(x.shape[-2])[1]), int(x.shape[-1])
    rows, bands = min(most, _BAND_ROWS), -(-most // _BAND_ROWS)
    width, total = min(16 // x.dtype.itemsize, depth & -depth), sum(map(estimate, columns))
    runs = depth // width
    # A team of several warps holds up all of them, so it may as well be as large as it can.
    team = _THREADS // next_power_of_two(rows)
    team = min(team, 32) if runs <= 32 * _NORM_RUNS else team
    is_one_wave = total <= _COLUMNS_PER_SM * target.sm_count
    wanted = rows >= _TENSOR_ROWS or packed or (total * depth >= _MANY_WEIGHTS and is_one_wave)
    if wanted and width == 8 and target.has_cp_async:
        blocks = 2 * target.enough_blocks
        share = next((n for n in (_MAX_SHARE, 16) if total * bands >= n * blocks), 8)
        span = math.gcd(runs, _PACKED_SPAN) if packed else 1
        steps = max(min(-(-runs * 8 // (span * _THREADS)), _TENSOR_RUNS * 8 // (share * span)), 1)
        return _Layout(rows, runs, width, True, share, steps, team, span, bands)
    group = min(next_power_of_two(-(-runs // _STEPS)), _THREADS)
    # Split-K within a block: with too few blocks, each column is spread over more threads.
    while group < min(runs, _THREADS) and total * group < target.enough_blocks * _THREADS:
        group *= 2
    return _Layout(rows, runs, width, False, _THREADS // group, -(-runs // group), team)


def _blocks(columns: Sequence[Size], layout: _Layout) -> Size:
    return sum(dim.ceildiv(count, layout.share_of(count)) for count in columns)


def _norm_pays(layout: _Layout, blocks: int) -> bool:
    rows = layout.bands * layout.rows
    limit = _MAX_NORMALISED // (1 if rows <= _QUICK_NORM_ROWS else 4)
    fits = layout.runs <= layout.team * _MAX_NORM_RUNS
    return fits and blocks * rows * layout.runs * layout.width <= limit


def _scratch_bytes(layout: _Layout, columns: Sequence[Size], norm: bool) -> int:
    """The shared memory through which the warps add up their parts, in float32."""
    if layout.tensor:
        each = _BAND_ROWS * max(map(layout.share_of, columns))
    else:
        each = layout.rows if _THREADS // layout.share > 32 else norm and layout.team > 32
    return _THREADS // 32 * each * 4


def accept(node: Node, target: Target) -> Template | str:
    """For a product, or for projections."""
    x = node.inputs[0].type
    *batch, rows, depth = x.shape
    if not (isinstance(depth, int) and depth and dim.same(dim.product(batch), 1)):
        return "needs a fixed K and no batch"
    if not 0 < dim.bounds(rows)[1] <= _BAND_ROWS * _MAX_BANDS:
        return f"takes up to {_BAND_ROWS * _MAX_BANDS} rows"
    if dtypes.widened(x.dtype) != dtypes.float32:
        return "takes floats of up to 32 bits"
    weights = [node.inputs[n] for n in _roles(len(node.inputs), node.params)[2]]
    columns = [w.type.shape[-1] for w in weights]
    layout, total = _layout(x, columns, target), sum(map(estimate, columns))
    too_many = layout.rows > _MAX_SCALAR_ROWS and total * depth > _FEW_WEIGHTS * len(weights)
    if not layout.tensor and (too_many or layout.steps > _MAX_STEPS):
        return "needs tensor cores for this size"
    small = all(estimate(count) * depth <= _MAX_BANDED_WEIGHTS for count in columns)
    if dim.bounds(rows)[1] > _BAND_ROWS and not (layout.tensor and small):
        return f"takes over {_BAND_ROWS} rows only with small weights, on tensor cores"
    if not all(as_matrix(w)[1].transposed for w in weights):
        return "needs weights that are contiguous along K"
    readers = blocks = estimate(_blocks(columns, layout))
    if not node.params.get("norm"):
        readers = blocks if layout.tensor else total
    elif not _norm_pays(layout, blocks):
        return "would be slower with the norm than without"
    vectors = len(node.inputs) - len(weights) - 1
    again = [*[blocks] * vectors, *[1] * len(weights)]
    return Template("gemv", reuse=(readers, *(count * layout.bands for count in again)))


def spec(io: Io, target: Target) -> KernelSpec:
    (x, *_), params = io.call.operands, dict(io.call.params)
    gain, shift, weights = _roles(len(io.call.operands), params)
    rows, depth = x.shape[-2:]
    columns = [result.shape[-1] for result in io.call.results]
    packed = any(io.call.loads[n].op != "load" for n in weights)
    layout, norm = _layout(x, columns, target, packed), params.get("norm")
    # Rows that lie half a line of banks apart can be read two at a time.
    pitch = layout.runs + (4 - layout.runs) % 8

    scratch_bytes = _scratch_bytes(layout, columns, bool(norm))
    input_bytes = layout.rows * pitch * layout.width * x.dtype.itemsize if norm else 0

    io.line(f"typedef {dtype_tag(x.dtype)} Dtype;")
    io.line("typedef Dtype::Element Element;")
    io.constants(TENSOR_CORES=layout.tensor, SCRATCH_BYTES=scratch_bytes)
    io.constants(M=layout.rows, WIDTH=layout.width, VECS=layout.runs, STEPS=layout.steps)
    io.constants(THREADS=_THREADS, SPAN=layout.span, GROUP=_THREADS // layout.share)
    io.constants(BANDS=layout.bands > 1)
    io.constants(NORM=bool(norm), CENTRED=norm == "layer", TEAM=layout.team, PITCH=pitch)
    io.constants(HAS_GAIN=gain is not None, HAS_SHIFT=shift is not None)
    io.constants(STABLE=all(map(io.is_stable, weights)))
    io.constants(STABLE_NORM=all(io.is_stable(n) for n in (gain, shift) if n is not None))
    io.sizes(rows=rows)
    io.scalar("eps", params.get("eps", 0))
    io.load("load_x", 0, (rows, depth), layout.width, widen=False)
    for name, operand in (("gain", gain), ("shift", shift)):
        if operand is not None:
            io.load(f"load_{name}", operand, (depth,), layout.width)
    for number, (operand, count) in enumerate(zip(weights, columns, strict=True)):
        io.output(number, (rows, count), SHARE=layout.share_of(count))
        io.sizes(output=number, columns=count)
        io.load(
            "load_w",
            operand,
            (count, depth),
            layout.width,
            _turned,
            widen=False,
            output=number,
            shortcut=int4_dequant.write_unpacking if layout.tensor else None,
        )
    io.line(f"typedef lg::gemv::Outputs<{', '.join(f'Out{n}' for n in range(len(weights)))}> All;")
    return io.spec(
        "gemv",
        _blocks(columns, layout) * dim.ceildiv(rows, _BAND_ROWS),
        _THREADS,
        header="gemm/gemv.cuh",
        resident=2 * layout.tensor,
        shared_bytes=scratch_bytes + input_bytes,
    )


def _turned(index: Index, shape: Shape) -> Index:
    return (*[0] * (len(shape) - 2), *index[::-1])
