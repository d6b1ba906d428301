"""When Flash-Decoding serves an attention, and its split-KV choice."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.attention import mask
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim, dtypes
from legato.ir.graph import Node, TensorType

# Each query reads all the keys again, so beyond this many the matmuls of the definition win.
_MAX_QUERIES = 4
_THREADS = 256
# Keys that a group of threads has in flight: as a rule, and at most.
_AHEAD = 4
_MAX_AHEAD = 8
# A head's keys are split only while the launch has fewer blocks than this for each SM.
_BLOCKS_PER_SM = 2


def _layout(q: TensorType) -> tuple[int, int] | None:
    """(threads for each key, channels for each thread), if the head size allows the template."""
    head_dim = q.shape[-1]
    if not isinstance(head_dim, int) or not 0 < head_dim <= _THREADS:
        return None
    width = max(min(16 // q.dtype.itemsize, head_dim), head_dim // 32)
    return (head_dim // width, width) if head_dim == next_power_of_two(head_dim) else None


def accept(node: Node, target: Target) -> Template | str:
    q, k, v = (value.type for value in node.inputs[:3])
    if dtypes.widened(q.dtype) != dtypes.float32 or not dim.at_least(_MAX_QUERIES, q.shape[2]):
        return f"takes up to {_MAX_QUERIES} queries, of up to 32 bits"
    if not (_layout(q) and dim.same(q.shape[3], v.shape[3])):
        return f"needs one head size, which is a power of two up to {_THREADS}"
    queries_per_key = estimate(q.shape[1] * q.shape[2]) / max(estimate(k.shape[1]), 1)
    return Template(
        "decode_attention",
        reuse=(32, queries_per_key, queries_per_key, *[32] * len(node.inputs[3:])),
    )


def spec(io: Io, target: Target) -> KernelSpec:
    q, k, *_ = io.call.operands
    (batch, heads, queries, _), keys = q.shape, k.shape[2]
    lanes, width = _layout(q) or (0, 0)
    items = batch * heads * queries

    # A cluster's barriers cost about as much as a round of loads, so a few rounds are not split.
    rounds = -(-estimate(keys) * lanes // (_AHEAD * _THREADS))
    room = _BLOCKS_PER_SM * target.sm_count // max(estimate(items), 1)
    kv_splits = next_power_of_two(min(rounds, room, target.max_cluster)) if rounds > 4 else 1

    # If a few more would be all the keys, one round beats two.
    each = -(-estimate(keys) * lanes // (kv_splits * _THREADS))
    ahead = each if _AHEAD < each <= _MAX_AHEAD and kv_splits > 1 else _AHEAD

    mask.declare(io)
    io.constants(LANES=lanes, WIDTH=width, AHEAD=ahead, KV_SPLITS=kv_splits, THREADS=_THREADS)
    io.constants(INVARIANT=io.is_invariant(1) and io.is_invariant(2))
    for operand, name in enumerate("qkv"):
        io.load(f"load_{name}", operand, io.call.operands[operand].shape, width)
    io.store(q.shape)
    partials = _THREADS // 32 + kv_splits * (kv_splits > 1)
    return io.spec(
        "decode_attention",
        items * kv_splits,
        _THREADS,
        header="attention/flash_decode.cuh",
        cluster=kv_splits,
        shared_bytes=partials * (2 + lanes * width) * 4,
    )
