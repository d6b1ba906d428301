"""When implicit GEMM serves a convolution's fprop, dgrad or wgrad, with what tiles and split-K."""

from collections.abc import Iterator
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.kernels.conv import geometry, window
from legato.backends.cuda.kernels.conv.geometry import Geometry
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, Op
from legato.ops.nn.conv.conv_nhwc import conv_dgrad_p, conv_fprop_p, conv_wgrad_p, is_depthwise

NAMES: dict[Op, str] = {
    conv_fprop_p: "conv_fprop",
    conv_dgrad_p: "conv_fprop",
    conv_wgrad_p: "conv_wgrad",
}

# The least work for each block of a cluster.
_MIN_STEPS = 4
# With few rows latency sets the time, so a block fetches up to this many steps at once.
_MAX_STAGES = 6
# A strided dgrad with fewer output channels fills a tile better with its phases side by side.
_MIN_PHASE_CHANNELS = 16
# From this K on, BF16x6 has less error than FMA, whose error grows with K.
_MIN_BF16X6_K = 64
# Its two stages of three planes each.
_BF16X6_PLANES = 6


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

    def shared_bytes(self, bf16x6: bool) -> int:
        stages = max(self.stages, _BF16X6_PLANES * bf16x6)
        ring = stages * (self.rows + self.columns) * tiles.ATOM_BYTES
        return max(ring, tiles.staging_bytes(self.warpgroups, self.columns))


def accept(node: Node, target: Target) -> Template | str:
    """The compiler pads the channels to whole vectors."""
    conv = geometry.of_node(node, max_rank=3)
    if isinstance(conv, str):
        return conv
    if not target.has_cp_async:
        return "needs sm_80"
    if is_depthwise(conv.channels, conv.groups * conv.out_channels, conv.groups):
        return "is slower for a depthwise convolution"
    if conv.phases > 1 and conv.out_channels < _MIN_PHASE_CHANNELS:
        return "is slower for a strided dgrad to few channels"
    return Template(NAMES[node.op], reuse=(1, 1), copied=(0, 1))


def _uses_bf16x6(io: Io, conv: Geometry, target: Target) -> bool:
    if conv.dtype != dtypes.float32 or not target.has_wgmma or conv.channels % 8:
        return False
    if conv.pieces:
        return conv.out_channels % 8 == 0 and not dim.at_least(_MIN_BF16X6_K - 1, conv.rows)
    k = conv.taps * conv.channels // conv.phases
    return k >= _MIN_BF16X6_K and not dict(io.call.params)["tf32"]


def _spec(io: Io, conv: Geometry, tiling: _Tiling, blocks: Size, target: Target) -> KernelSpec:
    bf16x6 = _uses_bf16x6(io, conv, target)
    conv.describe(io)
    for number, axis in enumerate(conv.axes):
        overhangs = conv.transposed and axis is not geometry.UNIT_AXIS
        io.constants(**{f"PADDED{number}": overhangs or axis.before + axis.after > 0})
    io.constants(N=tiling.columns, STAGES=tiling.stages, K_SPLITS=tiling.k_splits, LAG=tiling.lag)
    io.constants(INVARIANT=io.is_invariant(1), BF16X6=bf16x6)
    io.address("x", 0, conv.input_shape)
    io.address("w", 1, conv.output_shape if conv.pieces else conv.filter_shape)
    # Transposing loads of float32 tiles would have to be scalar, so TF32 would gain little.
    mma = tiles.choose_mma(conv.dtype, target, dict(io.call.params)["tf32"] and not conv.pieces)
    spec = tiles.spec(
        io,
        "conv/implicit_gemm.cuh",
        mma,
        blocks,
        tiling.warpgroups,
        shared_bytes=tiling.shared_bytes(bf16x6),
        cluster=tiling.k_splits,
        flops=conv.flops,
    )
    spec.span = conv.span
    return spec


def _tilings(conv: Geometry, bf16x6: bool, target: Target) -> Iterator[_Tiling]:
    """The split-K choice: from the tiling for the most rows to that for the fewest, most split."""
    out_channels, is_16_bit = conv.out_channels, dtypes.is_half(conv.dtype)
    row_bytes = conv.taps * conv.channels * (2 if bf16x6 else conv.dtype.itemsize)
    steps = -(-row_bytes // (conv.phases * tiles.ATOM_BYTES))
    narrow = 32 if out_channels <= 32 else 64
    if is_16_bit and target.has_wgmma and out_channels % 256 == 0 and steps > 8:
        yield _Tiling(2, 256, 4, lag=1)
    if is_16_bit or bf16x6:
        if -out_channels % 96 < min(-out_channels % 128, -out_channels % 64 + 1):
            yield _Tiling(2, 96, 3)
        elif -out_channels % 128 <= out_channels // 4:
            yield _Tiling(2, 128, 3)
    yield _Tiling(2, narrow, 3)
    for splits in (1, 2, 4, 8):
        if splits == 1 or splits <= min(target.max_cluster, steps // _MIN_STEPS):
            yield _Tiling(1, narrow, min(max(-(-steps // splits), 2), _MAX_STAGES), splits)


def _fprop_specs(job: Job, conv: Geometry, target: Target) -> Iterator[KernelSpec]:
    tilings = list(_tilings(conv, _uses_bf16x6(Io(job), conv, target), target))
    if not conv.is_fixed:
        # Each would be one more kernel to compile.
        tilings = [tilings[0], next((t for t in tilings if t.k_splits == 4), tilings[-1])]
    # The functors of a phase take the coordinates of the result, and others a row.
    shape = conv.output_shape if conv.phases > 1 else (1, conv.rows, conv.output_shape[-1])
    for tiling in tilings:
        abreast = conv.groups * -(-conv.out_channels // tiling.columns) * tiling.k_splits
        blocks = abreast * conv.phases * dim.ceildiv(conv.rows, tiling.rows)
        spare = 0 if tiling is tilings[-1] else blocks - target.enough_blocks
        if not dim.at_least(-1, spare):
            io = Io(job)
            tiles.output(io, 0, shape, conv.out_channels)
            spec = _spec(io, conv, tiling, blocks, target)
            spec.conditions.append(spare)
            yield spec


def _wgrad_spec(io: Io, conv: Geometry, target: Target) -> KernelSpec:
    columns = conv.taps * conv.channels

    def blocks(tiling: _Tiling) -> int:
        tiled = -(-conv.out_channels // tiling.rows) * -(-columns // tiling.columns)
        return conv.pieces * conv.groups * tiled

    tiling = _Tiling(1 + (conv.out_channels > 64), 128 if columns > 64 else 64, 3)
    # BF16x6 has registers for a wide tile only with two warpgroups.
    wide = dtypes.is_half(conv.dtype) or (_uses_bf16x6(io, conv, target) and tiling.warpgroups > 1)
    if not wide or blocks(tiling) < target.enough_blocks:
        tiling = _Tiling(1, 64, 3)
    tiles.output(io, 0, (conv.pieces, conv.groups * conv.out_channels, columns), columns)
    return _spec(io, conv, tiling, blocks(tiling), target)


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io = Io(job)
    conv = geometry.of_call(io).with_rank(3)
    if conv.pieces:
        yield _wgrad_spec(io, conv, target)
    else:
        yield from window.specs(job, target)
        yield from _fprop_specs(job, conv, target)
