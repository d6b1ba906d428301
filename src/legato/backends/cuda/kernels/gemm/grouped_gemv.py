"""When the grouped GEMV serves a grouped matmul, and its threads' layout."""

import math
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec, floor_power_of_two
from legato.backends.cuda.kernels.common.tiles import vector_length
from legato.backends.cuda.kernels.gemm import grouped_operands
from legato.backends.cuda.kernels.gemm.grouped_operands import Weights, neighbours
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES, Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.graph import Node, TensorType
from legato.loops.expr import TRUE
from legato.ops.core.tracing import types_of

NAME = "grouped_gemv"
# Each row reads a whole matrix. Beyond a few, there must be so many experts for each row, or
# too many read the same, which the GEMM would read once. That is slower at quantised weights.
_FEW_ROWS = 8
_EXPERTS_PER_ROW, _QUANTIZED_EXPERTS_PER_ROW = 4, 1
# The warps of a block: the most for one row, and in all.
_MAX_SPLIT, _MAX_WARPS = 16, 32
# The vectors of a column that a thread has in flight, if they are plain and if quantised. A row
# gets as many warps as have that many, since another round of loads costs more than a large block.
_STEPS, _QUANTIZED_STEPS = 4, 3
_BLOCK_N = 16
# Of a row that is normalised, the most vectors for a thread.
_MAX_NORM_VECS = 4
# Words of shared memory for each warp, for the norm and for adding up the warps' parts.
_SCRATCH_WORDS = 20


class _Layout(NamedTuple):
    #: The elements of a vector of x, and of one of weights.
    width: int
    length: int
    #: The rows of a block, and the warps of each.
    slots: int
    split: int
    steps: int

    @property
    def threads(self) -> int:
        return 32 * self.slots * self.split


def _layout(x: TensorType, weights: Weights, slots: int) -> _Layout:
    k = weights.shape[2]
    width = math.gcd(k, vector_length(x.dtype))
    length = weights.vector_length if weights.scales else width
    steps = -(-k // length // 4)
    most = _QUANTIZED_STEPS if weights.scales else _STEPS
    split = floor_power_of_two(min(steps // most, _MAX_SPLIT, _MAX_WARPS // slots))
    each = -(-steps // split)
    rounds = -(-each // most)
    return _Layout(width, length, slots, split, -(-each // rounds))


def accept(node: Node, target: Target) -> Template | str:
    types = types_of(node.inputs)
    (x, groups), (gain, shift, shares, first) = types[:2], neighbours(node.params)
    weights = Weights.of(types, first, node.params)
    if reason := grouped_operands.unsupported_weights(x, weights):
        return reason
    if node.params.get("transposed"):
        return "needs weights that are contiguous along K"
    each = _QUANTIZED_EXPERTS_PER_ROW if weights.scales else _EXPERTS_PER_ROW
    most = max(_FEW_ROWS, weights.shape[0] // each)
    if not 0 < dim.bounds(groups.size)[1] <= most:
        return f"takes up to {most} rows"
    slots = 1 if shares is None else types[shares].shape[1]
    if not (isinstance(slots, int) and slots <= _MAX_WARPS):
        return f"sums up to {_MAX_WARPS} rows"
    if shares is not None and types[shares].dtype not in (x.dtype, dtypes.float32):
        return "sums in float32"
    layout = _layout(x, weights, slots)
    vecs = weights.shape[2] // layout.width
    if node.params.get("norm") and vecs > layout.threads * _MAX_NORM_VECS:
        return "would be slower with the norm than without"
    blocks = -(-weights.shape[1] // _BLOCK_N)
    reuse = (blocks if number in (0, gain, shift) else 1 for number in range(len(types)))
    copied = weights.numbers if weights.scales else ()
    return Template(NAME, tuple(reuse), tuple(copied), pairs=shares is None)


def specs(job: Job, target: Target) -> list[KernelSpec]:
    io = Io(job)
    types, params = io.call.operands, dict(io.call.params)
    (x, groups), (_, _, shares, first) = types[:2], neighbours(params)
    weights, rows = Weights.of(types, first, params), groups.size
    layout = _layout(x, weights, 1 if shares is None else int(types[shares].shape[1]))
    halves = io.call.paired or weights.count > 1
    n = weights.shape[1] * weights.count >> halves
    results = rows if shares is None else types[shares].shape[0]
    on_tensor_cores = dtypes.is_half(x.dtype) and layout.width == 8 and target.has_cp_async

    shared_bytes = _declare_input(io, layout)
    io.constants(N=n, HALVES=halves, WEIGHTED=shares is not None, TENSOR_CORES=on_tensor_cores)
    io.constants(LENGTH=layout.length, SLOTS=layout.slots, SPLIT=layout.split)
    io.constants(STEPS=layout.steps)
    io.sizes(results=results, repeats=groups.shape[1])
    _declare_groups(io, weights)
    if shares is not None:
        io.line(f"typedef {dtype_tag(types[shares].dtype)} ShareDtype;")
        io.load("load_share", shares, (rows,))
    grouped_operands.declare_weights(io, weights, layout.width, target)
    grouped_operands.declare_output(io, 1)
    blocks = results * -(-n // (_BLOCK_N >> halves))
    header = "gemm/grouped_gemv.cuh"
    return [io.spec(NAME, blocks, layout.threads, header=header, shared_bytes=shared_bytes)]


def _declare_groups(io: Io, weights: Weights) -> None:
    """Rows that each have one expert mostly come from another grouped matmul by the same groups."""
    groups, load = io.call.operands[1], io.call.loads[1]
    is_stored = load.op == "load" and load.children == (TRUE,)
    is_invariant = all(map(io.is_invariant, range(weights.first, len(io.call.operands))))
    guesses = is_stored and is_invariant and dim.same(groups.shape[1], 1)
    io.constants(GUESSES=guesses, EXPERTS=weights.shape[0])
    io.load("load_group", 1, (groups.size,))
    if guesses:
        io.address("groups", 1, (groups.size,))


def _declare_input(io: Io, layout: _Layout) -> int:
    """What `gemv_input.cuh` needs for one row. Gives the shared memory."""
    x, params = io.call.operands[0], dict(io.call.params)
    k, norm, (gain, shift, *_) = int(x.shape[1]), params.get("norm"), neighbours(params)
    vectors = {name: n for name, n in (("gain", gain), ("shift", shift)) if n is not None}
    scratch_bytes = -(-layout.threads // 32 * _SCRATCH_WORDS * 4 // VECTOR_BYTES) * VECTOR_BYTES
    io.line(f"typedef {dtype_tag(x.dtype)} Dtype;")
    io.line("typedef Dtype::Element Element;")
    io.constants(WIDTH=layout.width, VECS=k // layout.width, PITCH=0, SCRATCH_BYTES=scratch_bytes)
    io.constants(THREADS=layout.threads, ROW_THREADS=layout.threads)
    io.constants(NORM=bool(norm), CENTRED=norm == "layer")
    io.constants(HAS_GAIN=gain is not None, HAS_SHIFT=shift is not None)
    io.constants(INVARIANT_NORM=all(map(io.is_invariant, vectors.values())))
    io.scalar("eps", params.get("eps", 0))
    io.load("load_x", 0, x.shape, layout.width, widen=False)
    for name, number in vectors.items():
        io.load(f"load_{name}", number, (k,), layout.width)
    return scratch_bytes + (k * x.dtype.itemsize if norm else 0)
