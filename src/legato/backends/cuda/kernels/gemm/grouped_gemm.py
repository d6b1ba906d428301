"""The grouped GEMM and its wgrad as launches: a sort, a table of tiles, and the GEMM itself.

Matmuls by the same groups make the same sort and table, which the compiler then shares.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.kernels.common.tiles import ATOM_BYTES, WARPGROUP_ROWS, vector_length
from legato.backends.cuda.kernels.gemm import grouped_operands
from legato.backends.cuda.kernels.gemm.grouped_operands import Weights, neighbours
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import Node, TensorType
from legato.ops.core.apply import apply, apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.core.tracing import types_of
from legato.ops.linalg.grouped_tiles import sort_by_group

#: From sorted groups: the table of tiles, and the first row of each group.
group_offsets_p = KernelOp(name="group_offsets")
#: Of x, the table, the rows in sorted order, and the weights.
sorted_gemm_p = KernelOp(name="grouped_gemm")
#: Of the products' cotangents, x, the first row of each group, and the rows in sorted order.
sorted_wgrad_p = KernelOp(name="grouped_wgrad")

# From so many rows for each expert, a tile has two warpgroups. With fewer, reading the weights
# takes longer than multiplying them.
_MANY_ROWS = 56
_OFFSETS_THREADS = 256
_ENTRY = 4


class _Tiling(NamedTuple):
    n: int
    stages: int
    blocks_per_sm: int


# On tensor cores, by the rows of a tile. A block's epilogue overlaps the others on its SM.
_TILINGS = {64: _Tiling(128, 3, 3), 128: _Tiling(128, 3, 2)}
_FMA_TILING = _Tiling(64, 2, 2)
# Weights that go through registers are only one step ahead, so a longer ring would gain nothing.
_QUANTIZED_TILINGS = {64: _Tiling(256, 2, 2), 128: _Tiling(128, 2, 2)}


def _tile_rows(rows: Size, experts: int) -> Size:
    return WARPGROUP_ROWS * (1 + dim.minimum(rows // (_MANY_ROWS * experts), 1))


def _most_tiles(rows: Size, experts: int) -> Size:
    """The rows with no expert are a group too."""
    return dim.minimum(rows, rows // _tile_rows(rows, experts) + experts + 1)


def _sorted(groups: Array, experts: int) -> tuple[Array, Array, Array]:
    """The table, the offsets and the order."""
    ordered, order = sort_by_group(groups, experts)
    shapes = (_most_tiles(groups.size, experts), _ENTRY), (experts + 1,)
    results = tuple(TensorType(shape, dtypes.int32) for shape in shapes)
    table, offsets = apply_many(group_offsets_p, [ordered], {"results": results})
    return table, offsets, order


def _decompose(node: Node) -> Decomposition | str:
    types = types_of(node.inputs)
    weights = Weights.of(types, neighbours(node.params)[3], node.params)
    if reason := grouped_operands.unsupported_weights(types[0], weights):
        return reason
    if node.params.get("norm") or weights.first > 2:
        return "has no norm and no weighted sum"
    transposed, (experts, n, k) = node.params.get("transposed", False), weights.shape
    result = TensorType((*types[1].shape, k if transposed else n * weights.count), types[0].dtype)

    def launches(x: Array, groups: Array, *stored: Array) -> Array:
        table, _, order = _sorted(groups, experts)
        params = {"count": weights.count, "transposed": transposed, "results": (result,)}
        return apply(sorted_gemm_p, x, table, order, *stored, **params)

    return Decomposition(launches)


def _decompose_wgrad(node: Node) -> Decomposition | str:
    result = node.output.type
    if reason := grouped_operands.unsupported(node.inputs[1].type, *result.shape):
        return reason

    def launches(products: Array, x: Array, groups: Array) -> Array:
        _, offsets, order = _sorted(groups, int(result.shape[0]))
        flat = products.reshape(groups.size, result.shape[1])
        params = {"repeats": groups.shape[1], "results": (result,)}
        return apply(sorted_wgrad_p, flat, x, offsets, order, **params)

    return Decomposition(launches)


def accept_offsets(node: Node, target: Target) -> Template:
    return Template(group_offsets_p.name, reuse=(32,))


def offsets_specs(job: Job, target: Target) -> list[KernelSpec]:
    io = Io(job)
    (ordered,), (table, offsets) = io.call.operands, io.call.results
    rows, groups = ordered.size, int(offsets.size)
    io.constants(THREADS=_OFFSETS_THREADS, GROUPS=groups)
    io.sizes(rows=rows, tile_rows=_tile_rows(rows, groups - 1), tiles=table.shape[0])
    io.load("load", 0, (rows,))
    io.store(table.shape, name="store_tile", width=_ENTRY)
    io.store((groups,), name="store_offset", number=1)
    header, shared_bytes = "gemm/grouped_offsets.cuh", _OFFSETS_THREADS // 32 * 4
    name = group_offsets_p.name
    return [io.spec(name, 1, _OFFSETS_THREADS, header=header, shared_bytes=shared_bytes)]


def _copied(types: Sequence[TensorType], numbers: Sequence[int], target: Target) -> list[int]:
    """Those of these plain operands that cp.async can copy."""
    whole = (n for n in numbers if int(types[n].shape[-1]) % vector_length(types[n].dtype) == 0)
    return list(whole) if target.has_cp_async else []


def accept(node: Node, target: Target) -> Template | Decomposition | str:
    if node.op is not sorted_gemm_p:
        return _decompose(node)
    types = types_of(node.inputs)
    weights = Weights.of(types, 3, node.params)
    numbers = weights.numbers
    copied = [
        *_copied(types, [0], target),
        *(numbers if weights.scales else _copied(types, numbers, target)),
    ]
    reuse = (-(-int(node.output.type.shape[-1]) // _FMA_TILING.n), *[1] * (len(types) - 1))
    return Template(sorted_gemm_p.name, reuse, tuple(copied), pairs=not node.params["transposed"])


def accept_wgrad(node: Node, target: Target) -> Template | Decomposition | str:
    if node.op is not sorted_wgrad_p:
        return _decompose_wgrad(node)
    _, n, k = (-(-int(size) // _FMA_TILING.n) for size in node.output.type.shape)
    copied = _copied(types_of(node.inputs), [0, 1], target)
    return Template(sorted_wgrad_p.name, (k, n, 1, 1), tuple(copied))


def _tile_dtype(io: Io, target: Target) -> DType:
    return io.call.operands[0].dtype if target.has_cp_async else dtypes.float32


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Io(job).call
    rows, experts = call.operands[2].size, int(call.operands[3].shape[0])
    if not dim.at_least(rows, _MANY_ROWS * experts):
        spec = _spec(Io(job), WARPGROUP_ROWS, target)
        spec.conditions.append(_MANY_ROWS * experts - 1 - rows)
        yield spec
    yield _spec(Io(job), 2 * WARPGROUP_ROWS, target)


def _spec(io: Io, m: int, target: Target) -> KernelSpec:
    (x, table, order, *_), params = io.call.operands, dict(io.call.params)
    weights, dtype = Weights.of(io.call.operands, 3, params), _tile_dtype(io, target)
    tiling = (_QUANTIZED_TILINGS if weights.scales else _TILINGS)[m]
    tiling = tiling if dtypes.is_half(dtype) else _FMA_TILING
    halves = io.call.paired or weights.count > 1
    all_columns = int(io.call.result.shape[-1]) << io.call.paired
    columns = all_columns >> halves
    io.constants(COLUMNS=columns, HALVES=halves, TRANSPOSED=params["transposed"])
    io.constants(EXPERTS=weights.shape[0])
    io.sizes(tiles=table.shape[0], repeats=io.call.result.shape[1])
    io.load("load_tile", 1, table.shape, _ENTRY)
    io.load("load_order", 2, order.shape)
    grouped_operands.declare_plain(io, "X", [0], vector_length(dtype))
    grouped_operands.declare_weights(io, weights, vector_length(dtype), target)
    grouped_operands.declare_output(io, math.gcd(columns, 8))
    blocks = table.shape[0] * -(-columns // (tiling.n >> halves))
    return _finish(io, m, tiling, blocks, 2 * order.size * x.shape[1] * all_columns, target)


def wgrad_specs(job: Job, target: Target) -> list[KernelSpec]:
    io = Io(job)
    (_, _, offsets, order), (experts, n, k) = io.call.operands, map(int, io.call.result.shape)
    dtype, m = _tile_dtype(io, target), 2 * WARPGROUP_ROWS
    tiling = _TILINGS[m] if dtypes.is_half(dtype) else _FMA_TILING
    io.sizes(repeats=dict(io.call.params)["repeats"])
    io.load("load_offset", 2, offsets.shape)
    io.load("load_order", 3, order.shape)
    for number, tag in enumerate("YX"):
        grouped_operands.declare_plain(io, tag, [number], vector_length(dtype))
    grouped_operands.declare_output(io, math.gcd(k, 8))
    blocks = experts * -(-n // m) * -(-k // tiling.n)
    return [_finish(io, m, tiling, blocks, 2 * order.size * n * k, target)]


def _finish(
    io: Io, m: int, tiling: _Tiling, blocks: Size, flops: Size, target: Target
) -> KernelSpec:
    name, dtype, warpgroups = io.call.template.name, _tile_dtype(io, target), m // WARPGROUP_ROWS
    io.line(f"typedef {dtype_tag(io.call.operands[0].dtype)} Dtype;")
    io.line(f"typedef {tiles.choose_mma(dtype, target)}<{dtype_tag(dtype)}> Mma;")
    io.constants(M=m, N=tiling.n, STAGES=tiling.stages, WARPGROUPS=warpgroups)
    io.constants(HAS_CP_ASYNC=target.has_cp_async)
    ring = tiling.stages * (m + tiling.n) * ATOM_BYTES
    # After these come two numbers for each row: where it is read, and where it is stored.
    shared_bytes = max(ring, tiles.staging_bytes(warpgroups, tiling.n)) + 8 * m
    return io.spec(
        name,
        blocks,
        warpgroups * tiles.WARPGROUP_THREADS,
        header=f"gemm/{name}.cuh",
        shared_bytes=shared_bytes,
        min_blocks_per_sm=tiling.blocks_per_sm,
        flops=flops,
    )
