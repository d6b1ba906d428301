"""When direct convolution serves an fprop, a dgrad or a wgrad, and its functors."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.conv import direct_nhwc, direct_tiling, geometry
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.ir.graph import Node, Op
from legato.ops.nn.conv.conv_nhwc import MIN_OUT_CHANNELS, conv_dgrad_p, conv_fprop_p, conv_wgrad_p

NAMES: dict[Op, str] = {
    conv_fprop_p: "conv_direct",
    conv_dgrad_p: "conv_direct",
    conv_wgrad_p: "conv_direct_wgrad",
}

# How often an input is loaded, as windows overlap, and a weight, as each block loads its own.
_INPUT_REUSE = 1.25
_WEIGHT_REUSE = 64
# Registers for so many threads on an SM hide the latency of staging.
_RESIDENT_THREADS = 768


def accept(node: Node, target: Target) -> Template | str:
    conv = geometry.of_node(node, max_rank=2)
    if isinstance(conv, str):
        return conv
    # The phases of a dgrad can be the columns of a GEMM.
    if conv.out_channels * (conv.phases if conv.groups == 1 else 1) >= MIN_OUT_CHANNELS:
        return "is slower for so many output channels"
    if not direct_tiling.fits(conv):
        return "has no room for a window of the input"
    return Template(NAMES[node.op], reuse=(_INPUT_REUSE, 1 if conv.pieces else _WEIGHT_REUSE))


def spec(io: Io, target: Target) -> KernelSpec:
    conv = geometry.of_call(io).with_rank(2)
    outputs_across = io.loads_across(1) if conv.pieces else io.stores_across()
    across = (
        io.loads_across(0) or conv.input_shape[-1] == 1,
        outputs_across or conv.output_shape[-1] == 1,
    )
    is_across = across[0] or (across[1] and conv.groups > 1)
    if not is_across and (in_registers := direct_nhwc.choose(conv, target)):
        return direct_nhwc.spec(io, in_registers)
    tiling = direct_tiling.choose(conv, across, target.sm_count)
    (window, lead), results = tiling.window(), tiling.results()
    conv.describe(io)
    io.constants(LANES=tiling.lanes, ROWS=tiling.rows, RUNS=tiling.runs, RUN=tiling.run)
    io.constants(LEAD=lead, SPAN0=tiling.spans[0], UNROLLED=tiling.spans[1])
    io.line(f"typedef {window.c_type()} Window;")
    io.line(f"typedef {results.c_type()} Results;")
    positions = geometry.access(conv.output_shape, results.width, results.across)
    io.load("x", 0, *geometry.access(conv.input_shape, window.width, window.across))
    if conv.pieces:
        io.load("cotangent", 1, *positions)
        io.store((conv.pieces, *conv.filter_shape))
    else:
        io.load("w", 1, conv.filter_shape)
        io.output(0, *positions)
    spec = io.spec(
        io.call.template.name,
        tiling.blocks,
        tiling.threads,
        header="conv/direct.cuh",
        shared_bytes=tiling.shared_bytes(),
        min_blocks_per_sm=min(
            _RESIDENT_THREADS // tiling.threads, target.smem_per_block // tiling.shared_bytes()
        ),
        flops=conv.flops,
    )
    spec.span = conv.span
    return spec
