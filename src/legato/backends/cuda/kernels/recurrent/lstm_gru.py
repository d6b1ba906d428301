"""When the weights of an LSTM or a GRU fit one SM, and how they lie in it."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.target import REGISTERS_PER_SM, Target
from legato.compiler.backend import VECTOR_BYTES, Template
from legato.ir import dim, dtypes
from legato.ir.graph import Node, TensorType

_MAX_HIDDEN = 128
# Each row is a block, and they run in waves. Beyond so many, a GEMM for each step is quicker.
_MAX_WAVES = 8
# Fewer steps do not pay for loading the weights into each block.
_MIN_STEPS = 4
# What a thread needs beside its weights.
_WORKING_REGISTERS = 40
_OPERANDS = ("inputs", "first", "weight", "bias", "live")


def _layout(weight: TensorType) -> tuple[int, int, int]:
    """The threads, the vectors of weights in each one's registers, and the shared memory."""
    rows, hidden = map(int, weight.shape)
    threads = -(-hidden // 16) * 64
    vectors = rows // hidden * threads // 64
    kept = min(vectors, (REGISTERS_PER_SM // threads - _WORKING_REGISTERS) // 4)
    # It has the other weights, and two buffers of `h` with a float for every four threads.
    return threads, kept, (vectors - kept) * threads * VECTOR_BYTES + 2 * threads


def accept(node: Node, target: Target) -> Template | str:
    inputs, first, weight = (value.type for value in node.inputs[:3])
    (steps, batch, _), hidden = inputs.shape, weight.shape[1]
    fits = isinstance(hidden, int) and 0 < hidden <= _MAX_HIDDEN and first.dtype == dtypes.float32
    if not fits:
        return f"takes up to {_MAX_HIDDEN} units, of up to 32 bits"
    if dim.at_least(batch - 1, _MAX_WAVES * target.sm_count) or dim.at_least(_MIN_STEPS - 1, steps):
        return "is slower for so large a batch, or so few steps"
    if _layout(weight)[2] > target.smem_per_block:
        return "has no room for the weights on an SM"
    return Template("recurrence", (1, 4, 32, 32, 32)[: len(node.inputs)])


def spec(io: Io, target: Target) -> KernelSpec:
    params = dict(io.call.params)
    names = [name for n, name in enumerate(_OPERANDS) if n not in params.get("absent", ())]
    inputs, _, weight = io.call.operands[:3]
    (steps, batch, _), (rows, hidden) = inputs.shape, weight.shape
    threads, kept, shared_bytes = _layout(weight)
    io.constants(HIDDEN=hidden, GATES=rows // hidden, THREADS=threads, IN_REGISTERS=kept)
    io.constants(REVERSE=params["reverse"], BIASED="bias" in names, MASKED="live" in names)
    io.sizes(steps=steps, rows=batch)
    half = {dtypes.float16: "f16", dtypes.bfloat16: "bf16"}.get(weight.dtype)
    rounded = f"lg_from_{half}(lg_to_{half}(x))" if half else "x"
    io.line(f"LG_FN f32 round(f32 x) const {{ return {rounded}; }}")
    for number, (name, operand) in enumerate(zip(names, io.call.operands, strict=False)):
        io.load(f"load_{name}", number, (steps, batch) if name == "live" else operand.shape)
    io.store(io.call.result.shape)
    return io.spec(
        "recurrence",
        batch,
        threads,
        header="recurrent/lstm_gru.cuh",
        shared_bytes=shared_bytes,
        min_blocks_per_sm=1,
    )
