"""When implicit GEMM serves a convolution's fprop, dgrad or wgrad, with what tiles and split-K."""

from collections.abc import Iterator

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common import tiles
from legato.backends.cuda.kernels.conv import geometry, implicit_gemm_tiling, window
from legato.backends.cuda.kernels.conv.geometry import Geometry
from legato.backends.cuda.kernels.conv.implicit_gemm_tiling import OCTET, Tiling
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.compiler.passes.conv_lowering import MAX_TAPS_LAST
from legato.compiler.passes.matmul_as_conv import lies_as_wgrad
from legato.ir import dim, dtypes
from legato.ir.dim import Shape
from legato.ir.graph import Node, Op
from legato.loops.index import Index, unflatten
from legato.ops.nn.conv.conv_nhwc import conv_dgrad_p, conv_fprop_p, conv_wgrad_p, is_depthwise

NAMES: dict[Op, str] = {
    conv_fprop_p: "conv_fprop",
    conv_dgrad_p: "conv_fprop",
    conv_wgrad_p: "conv_wgrad",
}

# A strided dgrad with fewer output channels fills a tile better with its phases side by side.
_MIN_PHASE_CHANNELS = 16
# With this K for each phase, a dgrad's MMAs hide stores that are not side by side.
_MIN_K_TO_SCATTER = 450
# From this K on, BF16x6 has less error than FMA, whose error grows with K.
_MIN_BF16X6_K = 64
# A smaller matmul is bound by latency, and a narrower one by memory.
_MIN_MATMUL_FLOPS = 500_000_000
_MIN_MATMUL_SIZE = 128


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
    # Unless a tile has all the phases, its stores with channels first would lie a stride apart.
    scatters = conv.transposed and conv.axes[-1].stride > 1 and not conv.has_like_phases
    keeps_order = scatters and conv.taps * conv.channels < _MIN_K_TO_SCATTER * conv.phases
    return Template(NAMES[node.op], reuse=(1, 1), copied=(0, 1), keeps_order=keeps_order)


def beats_library(matmul: Node, target: Target) -> bool:
    """Whether BF16x6 is quicker for it than cuBLASLt, which has only FMA for true float32."""
    a, b = (value.type for value in matmul.inputs)
    if a.dtype != dtypes.float32 or matmul.params["tf32"] or not target.has_wgmma:
        return False
    *batch, m, k = a.shape
    sizes = m, b.shape[-1], k
    is_fixed = all(isinstance(n, int) for n in sizes)
    if not (
        is_fixed and dim.same(dim.product(batch), 1) and min(map(int, sizes)) >= _MIN_MATMUL_SIZE
    ):
        return False
    copied = sizes[:2] if lies_as_wgrad(matmul) else sizes[2:]
    is_whole = all(n % OCTET == 0 for n in copied)
    return is_whole and 2 * int(dim.product(sizes)) >= _MIN_MATMUL_FLOPS


def _uses_bf16x6(io: Io, conv: Geometry, target: Target) -> bool:
    if conv.dtype != dtypes.float32 or not target.has_wgmma or conv.channels % OCTET:
        return False
    if conv.pieces:
        is_whole = conv.out_channels % OCTET == 0
        return is_whole and not dim.at_least(_MIN_BF16X6_K - 1, conv.rows)
    k = conv.taps * conv.channels // conv.phases
    return k >= _MIN_BF16X6_K and not dict(io.call.params)["tf32"]


def _spec(io: Io, conv: Geometry, tiling: Tiling, target: Target) -> KernelSpec:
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
    io.constants(WARPGROUPS=tiling.warpgroups)
    io.line(f"typedef {mma}<{dtype_tag(conv.dtype)}> Mma;")
    spec = io.spec(
        io.call.template.name,
        tiling.blocks(conv),
        # With BF16x6, as many threads again split the operands.
        tiling.warpgroups * tiles.WARPGROUP_THREADS * (1 + bf16x6),
        header="conv/implicit_gemm.cuh",
        min_blocks_per_sm=bf16x6 * (target.smem_per_block // tiling.shared_bytes(bf16x6)),
        shared_bytes=tiling.shared_bytes(bf16x6),
        cluster=tiling.k_splits,
        flops=conv.flops,
    )
    spec.span = conv.span
    return spec


def _fprop_specs(job: Job, conv: Geometry, target: Target) -> Iterator[KernelSpec]:
    tilings = implicit_gemm_tiling.for_fprop(conv, _uses_bf16x6(Io(job), conv, target), target)
    # The functors of a phase take the coordinates of the result, and others a row.
    shape = conv.output_shape if conv.phases > 1 else (1, conv.rows, conv.output_shape[-1])
    for tiling in tilings:
        spare = 0 if tiling is tilings[-1] else tiling.blocks(conv) - target.enough_blocks
        if not dim.at_least(-1, spare):
            io = Io(job)
            tiles.output(io, 0, shape, conv.out_channels)
            spec = _spec(io, conv, tiling, target)
            spec.conditions.append(spare)
            yield spec


def _wgrad_spec(io: Io, conv: Geometry, target: Target) -> KernelSpec:
    columns, taps = conv.taps * conv.channels, conv.taps
    shape = conv.pieces, conv.groups * conv.out_channels, columns
    taps_last = io.stores_across() and 1 < taps <= MAX_TAPS_LAST and conv.channels % OCTET == 0
    tiling = implicit_gemm_tiling.for_wgrad(conv, _uses_bf16x6(io, conv, target), taps_last, target)
    io.constants(TAPS_LAST=taps_last)

    def view(at: Index, own: Shape) -> Index:
        return *at[:2], *unflatten(at[2] % taps, own[2:-1]), at[2] // taps

    if taps_last:
        io.output(0, shape, OCTET, view, ACROSS=False)
    else:
        tiles.output(io, 0, shape, columns)
    return _spec(io, conv, tiling, target)


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    io = Io(job)
    conv = geometry.of_call(io).with_rank(3)
    if conv.pieces:
        yield _wgrad_spec(io, conv, target)
    else:
        yield from window.specs(job, target)
        yield from _fprop_specs(job, conv, target)
