"""How far to split an attention's keys: over a cluster, or over the GPU with a second kernel."""

import math
from collections.abc import Container, Sequence

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, floor_power_of_two, next_power_of_two
from legato.backends.cuda.kernels.attention.operands import Call
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.cost_model import estimate
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.ops.core.apply import apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.nn.attention.flash import attention_p

#: Attention over each of so many `parts` of the keys: the results in float32, each row's max, which
#: is minus infinity if it has no key there, and the log of its sum.
partial_attention_p = KernelOp(name="partial_attention")
merge_attention_p = KernelOp(name="merge_attention")

# This share of the SMs, each reading as fast as it can, takes all of the memory's bandwidth.
_SATURATING_SHARE = 0.7
# A second kernel takes as long as an SM does to read this much.
_MERGE_BYTES = 110_000
# What a dynamic number of keys is taken to be. A short context loses less by a split than a long
# one does without.
_LONG_CONTEXT = 4096
# The cluster for a number of blocks that is dynamic. Each further size would be one more compile.
_DYNAMIC_SPLITS = 4
# A cluster's barriers cost about as much as a step, so fewer steps than this are not split.
_MIN_STEPS = 3
_MERGE_THREADS = 128


def cluster_splits(
    blocks: Size, capacity: int, steps: Size, target: Target
) -> list[tuple[int, list[Size]]]:
    """The sizes of cluster worth having, each with the conditions under which it is.

    Without one there are `blocks`, where the GPU has room for `capacity`. The keys suffice for
    `steps` blocks.
    """
    splits = capacity // max(estimate(blocks), 1)
    if not isinstance(blocks, int):
        splits = max(splits, _DYNAMIC_SPLITS)
    splits = floor_power_of_two(int(min(splits, dim.bounds(steps)[1], target.max_cluster)))
    conditions = [capacity - blocks * splits, steps - max(splits // 2, _MIN_STEPS)]
    return [(splits, conditions), (1, [])][splits == 1 :]


def spread(
    shared_bytes: int, blocks: Size, cluster: int, shares: Container[int], target: Target
) -> int:
    """Shared memory that holds each SM to its share of the blocks, if that is one of `shares`.

    Under PDL blocks start wherever the launch before has left room, so some SMs would get more and
    others none. Larger clusters than pairs need that freedom to fit.
    """
    share = -(-blocks * cluster // target.sm_count) if isinstance(blocks, int) else 0
    if cluster > 2 or share not in shares:
        return shared_bytes
    # The driver adds a KiB to each block's.
    return max(shared_bytes, (target.smem_per_block + 1024) // (share + 1))


def across_the_gpu(
    node: Node, blocks: Size, capacity: int, min_keys: int, target: Target
) -> Decomposition | None:
    """Two kernels for `node`, if its `blocks` would leave too many SMs idle even in clusters."""
    call, count = Call.of(node), max(estimate(blocks), 1)
    keys = call.keys_per_sequence
    keys = keys if isinstance(keys, int) else int(min(dim.bounds(keys)[1], _LONG_CONTEXT))
    each = keys * sum(call.head_dims) * call.x.q.dtype.itemsize
    spread = each * count / (_SATURATING_SHARE * target.sm_count) + _MERGE_BYTES
    parts = min(capacity // count, keys // min_keys)
    if node.op is not attention_p or parts <= target.max_cluster:
        return None
    if each / target.max_cluster <= spread:
        return None
    return in_parts(node, parts)


def in_parts(node: Node, parts: int) -> Decomposition:
    result = node.outputs[0].type
    shapes = result.shape, result.shape[:3], result.shape[:3]
    types = tuple(TensorType((parts, *shape), dtypes.float32) for shape in shapes)

    def launches(*arrays: Array) -> Sequence[Array]:
        params = {**node.params, "parts": parts, "results": types}
        partials = apply_many(partial_attention_p, arrays, params)
        return apply_many(merge_attention_p, partials, {"results": (result,)})

    return Decomposition(launches)


def accept_merge(node: Node, target: Target) -> Template:
    return Template("merge_attention", reuse=(1, 16, 16))


def merge_spec(io: Io, target: Target) -> KernelSpec:
    parts, *outer, channels = io.call.operands[0].shape
    rows, width = dim.product(outer), math.gcd(int(channels), 4)
    # A thread takes a few parts, so that many rows do not make many warps.
    lanes = min(next_power_of_two(-(-int(parts) // 4)), 32)
    io.constants(PARTS=parts, VALUE_DIM=channels, LANES=lanes, THREADS=_MERGE_THREADS)
    io.sizes(rows=rows)
    io.load("load_result", 0, (parts, rows, channels), width)
    io.load("load_row_max", 1, (parts, rows))
    io.load("load_log_sum", 2, (parts, rows))
    io.output(0, (rows, channels), width)
    blocks = dim.ceildiv(rows * (channels // width) * lanes, _MERGE_THREADS)
    return io.spec("merge_attention", blocks, _MERGE_THREADS, header="attention/merge.cuh")
