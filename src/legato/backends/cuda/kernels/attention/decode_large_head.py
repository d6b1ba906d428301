"""When Flash-Decoding for very large heads serves an attention, and its split-KV choice."""

from collections.abc import Iterator

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.attention import flash, operands
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.strided import has_aligned_rows
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.graph import Node, TensorType

_TILE = 16
_WARPS = 8
_MAX_ROWS = 24
# The queries and the result are in registers, which hold this many rows times channels.
_MAX_HELD = 24 * 1280
# Two stages suffice, or four if the keys are the values. More keep more tiles in flight.
_STAGES = range(8, 1, -1)
# Clusters of two blocks can fill a device, but clusters of four only this fraction of its SMs.
_FILLED_BY_FOURS = 0.85


def _rows(q: TensorType, k: TensorType) -> int:
    """The queries that share a key head."""
    return int(q.shape[1]) // int(k.shape[1]) * int(q.shape[2])


def _padded(rows: int) -> int:
    return -(-rows // 8) * 8


def _shared_bytes(rows: int, head_dim: int, stages: int, same: bool) -> int:
    stage = 2 * _TILE * head_dim * (1 if same else 2)
    exchange = _padded(rows) * (4 * _WARPS * _TILE + 2 * _TILE + 4)
    return max(stages * (stage + 8) + 2 * exchange, 4 * _padded(rows) * (head_dim + 4))


def accept(node: Node, target: Target) -> Template | str:
    q, k, v, *limits = (value.type for value in node.inputs)
    if limits or node.params["causal"] or node.params["window"] or not dtypes.is_half(q.dtype):
        return "needs fp16 or bf16, with no key masked"
    if target.max_cluster < 4 or not all(isinstance(n, int) for n in (*q.shape[1:], k.shape[1])):
        return "needs clusters of 4, and fixed heads and queries"
    rows, head_dim = _rows(q, k), int(q.shape[3])
    if head_dim <= flash.MAX_HEAD or head_dim % (16 * _WARPS) or not dim.same(v.shape[3], head_dim):
        return f"takes head sizes over {flash.MAX_HEAD} that are multiples of {16 * _WARPS}"
    if not 0 < rows <= _MAX_ROWS or _padded(rows) * head_dim > _MAX_HELD:
        return f"has no registers for {rows} queries of that size"
    if _shared_bytes(rows, head_dim, _STAGES[-1], same=False) > target.smem_per_block:
        return "has no tile that fits the shared memory"
    if not all(map(has_aligned_rows, node.inputs[1:])):
        return "needs keys and values with no axis reversed"
    return Template("wide_attention", reuse=(4, 1, 1), copied=(1, 2))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io = Io(job)
    few = _spec(io, target, kv_splits=4)
    clusters = int(_FILLED_BY_FOURS * target.sm_count) // 4
    few.conditions.append(clusters - dim.product(io.call.operands[1].shape[:2]))
    yield few
    yield _spec(Io(job), target, kv_splits=2)


def _spec(io: Io, target: Target, kv_splits: int) -> KernelSpec:
    q, k, _ = io.call.operands
    rows, head_dim, same = _rows(q, k), int(q.shape[3]), io.call.loads[1] == io.call.loads[2]
    stages = next(
        n for n in _STAGES if _shared_bytes(rows, head_dim, n, same) <= target.smem_per_block
    )
    shape = (dim.product(k.shape[:2]), rows, head_dim)

    operands.declare_sizes(io)
    io.constants(ROWS=rows, HEAD_DIM=head_dim, KV_SPLITS=kv_splits, STAGES=stages, SAME=same)
    io.constants(INVARIANT=io.is_invariant(1) and io.is_invariant(2))
    io.load("load_q", 0, shape, 2, widen=False)
    io.tensor_map("copy_k", 1, (_TILE, 64))
    io.tensor_map("copy_v", 2, (_TILE, 64))
    tiles.output(io, 0, shape, 4)
    return tiles.spec(
        io,
        "attention/decode_large_head.cuh",
        "MmaSync",
        blocks=shape[0] * kv_splits,
        warpgroups=32 * _WARPS // tiles.WARPGROUP_THREADS,
        cluster=kv_splits,
        shared_bytes=_shared_bytes(rows, head_dim, stages, same),
    )
