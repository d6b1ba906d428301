"""When implicit GEMM serves a convolution's fprop or wgrad, and with what tiles and split-K."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.ir.graph import Node, Op
from legato.ops.nn.conv.conv_nhwc import SPLIT_K_MULTIPLE, conv_fprop_p, conv_wgrad_p, is_depthwise

NAMES: dict[Op, str] = {conv_fprop_p: "conv_fprop", conv_wgrad_p: "conv_wgrad"}

# The least work for each block of a cluster.
_MIN_STEPS = 4
# With few rows latency sets the time, so a block fetches up to this many steps at once.
_MAX_STAGES = 6
# The kernels compute with strides, paddings and a filter's length as 32-bit constants.
_MAX_CONSTANT = 2**29


class _Tiling(NamedTuple):
    warpgroups: int
    columns: int
    stages: int
    #: Split-K: the blocks of a cluster that share a tile's sum.
    k_splits: int = 1
    #: Whether an MMA runs on into the next step, for a block that has an SM to itself.
    lag: int = 0

    @property
    def rows(self) -> int:
        return self.warpgroups * tiles.WARPGROUP_ROWS

    @property
    def shared_bytes(self) -> int:
        ring = self.stages * (self.rows + self.columns) * tiles.ATOM_BYTES
        return max(ring, tiles.staging_bytes(self.warpgroups, self.columns))


def accept(node: Node, target: Target) -> Template | str:
    """The compiler pads the channels to whole vectors."""
    x, params = node.inputs[0].type, node.params
    filters = node.inputs[1].type.shape if node.op is conv_fprop_p else node.output.type.shape[1:]
    if not target.has_cp_async or dtypes.widened(x.dtype) != dtypes.float32 or x.ndim > 5:
        return "needs sm_80, floats of up to 32 bits, and up to three spatial axes"
    constants = (dim.product(filters), *params["stride"], *params["dilation"])
    constants += tuple(1 + before + after for before, after in params["padding"])
    if not all(isinstance(n, int) and 0 < n < _MAX_CONSTANT for n in constants):
        return "needs fixed filters, strides and paddings"
    if is_depthwise(filters[-1], filters[0], params["groups"]) or not isinstance(x.shape[-1], int):
        return "needs fixed channels, and is slower for a depthwise convolution"
    return Template(NAMES[node.op], reuse=(1, 1), copied=(0, 1))


def _three_axes(shape: Shape) -> Shape:
    return (shape[0], *[1] * (5 - len(shape)), *shape[1:])


def _spec(
    io: Io, filters: Shape, result: Shape, tiling: _Tiling, blocks: Size, target: Target
) -> KernelSpec:
    """`filters` and `result` are the shapes of those of the convolution itself."""
    name, params, (x, other) = io.call.template.name, dict(io.call.params), io.call.operands
    lead = 5 - x.ndim
    for axis, (size, count, taps, stride, dilation, (before, after)) in enumerate(
        zip(
            *(_three_axes(shape)[1:-1] for shape in (x.shape, result, filters)),
            *((1,) * lead + params[key] for key in ("stride", "dilation")),
            ((0, 0),) * lead + params["padding"],
            strict=True,
        )
    ):
        known = {
            "TAPS": taps,
            "STRIDE": stride,
            "DILATION": dilation,
            "BEFORE": before,
            "PADDED": before + after > 0,
        }
        io.constants(**{f"{key}{axis}": value for key, value in known.items()})
        io.sizes(**{f"size{axis}": size, f"count{axis}": count})
    io.constants(
        GROUPS=params["groups"], OUT_CHANNELS=filters[0] // params["groups"], CHANNELS=filters[-1]
    )
    io.constants(N=tiling.columns, STAGES=tiling.stages, K_SPLITS=tiling.k_splits, LAG=tiling.lag)
    io.constants(INVARIANT=io.is_invariant(1))
    io.sizes(rows=dim.product(result[:-1]))
    io.address("x", 0, _three_axes(x.shape))
    io.address("w", 1, _three_axes(other.shape))
    # Transposing loads of float32 tiles would have to be scalar, so TF32 would gain little.
    mma = tiles.choose_mma(x.dtype, target, params["tf32"] and name == "conv_fprop")
    spec = tiles.spec(
        io,
        "conv/implicit_gemm.cuh",
        mma,
        blocks,
        tiling.warpgroups,
        shared_bytes=tiling.shared_bytes,
        cluster=tiling.k_splits,
        flops=2 * dim.product(result) * dim.product(filters[1:]),
    )
    padded = (size + sum(ends) for size, ends in zip(x.shape[1:], params["padding"], strict=False))
    spec.span = x.shape[0] * dim.product(padded) * x.shape[-1]
    return spec


def _tilings(out_channels: int, steps: int, is_16_bit: bool, target: Target) -> Iterator[_Tiling]:
    """The split-K choice: from the tiling for the most rows to that for the fewest, most split."""
    narrow = 32 if out_channels <= 32 else 64
    if is_16_bit and target.has_wgmma and out_channels % 256 == 0 and steps > 8:
        yield _Tiling(2, 256, 4, lag=1)
    if is_16_bit and -out_channels % 128 <= out_channels // 4:
        yield _Tiling(2, 128, 3)
    yield _Tiling(2, narrow, 3)
    for splits in (1, 2, 4, 8):
        if splits == 1 or splits <= min(target.max_cluster, steps // _MIN_STEPS):
            yield _Tiling(1, narrow, min(max(-(-steps // splits), 2), _MAX_STAGES), splits)


def _fprop_specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Io(job).call
    (x, w), result, groups = call.operands, call.result.shape, dict(call.params)["groups"]
    rows, out_channels = dim.product(result[:-1]), int(w.shape[0]) // groups
    steps = -(-int(w.nbytes // w.shape[0]) // tiles.ATOM_BYTES)
    tilings = list(_tilings(out_channels, steps, dtypes.is_half(x.dtype), target))
    if not isinstance(rows, int):
        # Each would be one more kernel to compile.
        tilings = [tilings[0], next((t for t in tilings if t.k_splits == 4), tilings[-1])]
    for tiling in tilings:
        abreast = groups * -(-out_channels // tiling.columns) * tiling.k_splits
        blocks = abreast * dim.ceildiv(rows, tiling.rows)
        spare = 0 if tiling is tilings[-1] else blocks - target.enough_blocks
        if not dim.at_least(-1, spare):
            io = Io(job)
            tiles.output(io, 0, (1, rows, result[-1]), out_channels)
            spec = _spec(io, w.shape, result, tiling, blocks, target)
            spec.conditions.append(spare)
            yield spec


def _wgrad_spec(io: Io, target: Target) -> KernelSpec:
    (x, cotangent), (k_splits, *shape) = io.call.operands, io.call.result.static_shape
    groups, columns = dict(io.call.params)["groups"], math.prod(shape[1:])
    out_channels, is_16_bit = shape[0] // groups, dtypes.is_half(x.dtype)
    tiling = _Tiling(
        1 + (is_16_bit and out_channels > 64), 128 if is_16_bit and columns > 64 else 64, 3
    )
    io.sizes(
        chunk=dim.ceildiv(dim.product(cotangent.shape[:-1]), SPLIT_K_MULTIPLE * k_splits)
        * SPLIT_K_MULTIPLE
    )
    tiles.output(io, 0, (k_splits, shape[0], columns), columns)
    blocks = k_splits * groups * -(-out_channels // tiling.rows) * -(-columns // tiling.columns)
    return _spec(io, tuple(shape), cotangent.shape, tiling, blocks, target)


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io = Io(job)
    if io.call.template.name == "conv_fprop":
        yield from _fprop_specs(job, target)
    else:
        yield _wgrad_spec(io, target)
