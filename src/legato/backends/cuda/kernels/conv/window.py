"""For what sizes the convolution that keeps a window of its input serves, and its functors."""

import math
from collections.abc import Iterator

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common.tiles import WARPGROUP_THREADS
from legato.backends.cuda.kernels.conv import geometry, implicit_gemm_tiling, window_tiling
from legato.backends.cuda.kernels.conv.window_tiling import CHUNK, CONSUMERS, TEAMS, Tiling
from legato.backends.cuda.target import REGISTERS_PER_SM, Target
from legato.compiler.fusion.tasks import Job
from legato.ir import dtypes
from legato.ir.dim import Size
from legato.loops.index import iterate, stride

# TMA's largest step, and the K of a wgmma.
_MAX_STEP = 8
_MMA_K = 16
_PRODUCER_REGISTERS = 32
# With fewer of a tile's rows in use, tiles that run on from one image to the next are faster.
_MIN_PERCENT_USED = 55
# The implicit GEMM must promise this share of the time, or the next for channels first, which it
# stores by single elements. With fewer steps or channels the epilogue counts, which it cannot hide.
_GEMM_SHARE, _GEMM_SHARE_ACROSS = 0.87, 0.78
_MIN_GEMM_STEPS, _MIN_GEMM_CHANNELS = 16, 128


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    """None or one, for results that fill enough tiles well enough."""
    io = Io(job)
    conv = geometry.of_call(io)
    if not (target.has_wgmma and dtypes.is_half(conv.dtype) and len(conv.axes) <= 2):
        return
    whole_steps = conv.groups == 1 or conv.channels % _MMA_K == 0
    copyable = conv.transposed or all(axis.stride <= _MAX_STEP for axis in conv.axes)
    # A step for each tap would be mostly zeros, where the other kernel packs taps together.
    filled = conv.channels >= _MMA_K or conv.taps == 1
    if not (whole_steps and copyable and filled):
        return
    tiling = window_tiling.choose(conv.with_rank(2), target, io.stores_across())
    if tiling and not _loses_to_implicit_gemm(tiling):
        spec = _spec(io, tiling)
        spec.conditions += [
            2 * tiling.tiles - target.sm_count,
            100 * conv.rows - _MIN_PERCENT_USED * tiling.row_tiles * tiling.rows,
            *(n - 1 for n in (*(axis.size for axis in conv.axes), *_strides(io))),
        ]
        yield spec


def _loses_to_implicit_gemm(tiling: Tiling) -> bool:
    """That has wider tiles and split-K, and its tiles run on from one short image to the next."""
    conv, target, gemm = tiling.conv, tiling.target, implicit_gemm_tiling
    steps = gemm.steps_of(conv)
    is_deep = steps >= _MIN_GEMM_STEPS and conv.out_channels >= _MIN_GEMM_CHANNELS
    if tiling.is_plane or not (is_deep and gemm.is_timed(conv, target)):
        return False
    (rival,) = gemm.for_fprop(conv, False, target)
    share = _GEMM_SHARE_ACROSS if tiling.across else _GEMM_SHARE
    return gemm.nanoseconds(rival, conv, target) < share * tiling.nanoseconds(steps)


def _strides(io: Io) -> Iterator[Size]:
    """Of both operands. TMA cannot walk a view that is flipped or broadcast."""
    for type, load in zip(io.call.operands, io.call.loads, strict=True):
        for variable in iterate(type.shape, "i")[0]:
            step = stride(load.position, variable)
            assert step is not None
            yield step


def _write_functors(io: Io, tiling: Tiling) -> None:
    conv, members, rank = tiling.conv, tiling.members, 1 + tiling.is_plane
    steps, box = tiling.steps[-rank:], tiling.box[-rank:]
    io.tensor_map("x", 0, (*(n * s for n, s in zip(box, steps, strict=True)), CHUNK), (*steps, 1))
    taps = (1, members if tiling.across else 1)[-rank:]
    io.tensor_map("w", 1, (tiling.columns // members, *taps, CHUNK))
    widest = math.gcd(tiling.slice // 2, 8)
    if not tiling.across:
        width = math.gcd(conv.out_channels, widest)
    elif members == conv.phases and not tiling.is_plane:
        width = geometry.widest(conv.axes[1].positions, math.gcd(tiling.skipped, widest))
    else:
        width = 1
    io.output(0, *geometry.access(conv.output_shape, width, tiling.across))


def _spec(io: Io, tiling: Tiling) -> KernelSpec:
    assert tiling.extent and tiling.stages
    conv, (boxes, lines, pitch), (height, width) = tiling.conv, tiling.box, tiling.extent
    consumers = CONSUMERS * TEAMS
    threads = (consumers + 1) * WARPGROUP_THREADS
    registers = REGISTERS_PER_SM // threads // 8 * 8 * (consumers + 1)
    conv._replace(axes=tiling.axes).describe(io)
    io.line(f"typedef Wgmma<{dtype_tag(conv.dtype)}> Mma;")
    io.constants(N=tiling.columns, SLABS=tiling.slabs, BOXES=boxes, BOX_ROWS=lines * pitch)
    io.constants(PLANE=tiling.is_plane, HEIGHT=height, WIDTH=width, PITCH=pitch)
    io.constants(WINDOW_ROWS=tiling.window_rows, WINDOW_STAGES=tiling.stages[0])
    io.constants(STAGES=tiling.stages[1], RESIDENT=tiling.resident_stages > 0)
    io.constants(SLICE=tiling.slice, STAGING_BYTES=tiling.staging_bytes, ACROSS=tiling.across)
    io.constants(MEMBERS=tiling.members, SKIPPED=tiling.skipped, INVARIANT=io.is_invariant(1))
    io.constants(
        PRODUCER_REGISTERS=_PRODUCER_REGISTERS,
        CONSUMER_REGISTERS=(registers - _PRODUCER_REGISTERS) // consumers // 8 * 8,
    )
    io.sizes(tiles=tiling.tiles, blocks=tiling.blocks)
    _write_functors(io, tiling)
    spec = io.spec(
        "conv_window",
        tiling.blocks,
        threads,
        header="conv/window.cuh",
        shared_bytes=tiling.shared_bytes(*tiling.stages),
        min_blocks_per_sm=1,
        flops=conv.flops,
    )
    spec.span = conv.span
    return spec
