"""When the convolution from a few channels serves an fprop or a dgrad, and its functors."""

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.common.tiles import vector_length
from legato.backends.cuda.kernels.conv import geometry
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.ir import dim, dtypes
from legato.ir.graph import Node

NAME = "conv_few_inputs"

# The positions and the output channels of a thread.
_EDGE = 8
_THREADS = 128
_MIN_BLOCKS = 4
# Up to these sizes, FMA keeps up with the stores.
_MAX_CHANNELS = 3
_MAX_K = 32
# With a longer K and more output channels, fp16 and bf16 repay an im2col buffer for tensor cores.
_MAX_HALF_K = 16
_MAX_HALF_OUT_CHANNELS = 64
# The most threads that share a position, if the result lies across and if not. More would load
# its inputs less often, and store shorter lines of positions.
_ABREAST = {True: 4, False: 8}


def accept(node: Node, target: Target) -> Template | str:
    conv = geometry.of_node(node, max_rank=2)
    if isinstance(conv, str):
        return conv
    k = conv.channels * conv.taps
    if conv.groups > 1 or conv.phases > 1 or conv.channels > _MAX_CHANNELS or k > _MAX_K:
        return f"is for up to {_MAX_CHANNELS} channels, and {_MAX_K} terms in a sum"
    if conv.out_channels % _EDGE:
        return f"needs a multiple of {_EDGE} output channels"
    has_tensor_cores = dtypes.is_half(conv.dtype) and target.has_cp_async
    if has_tensor_cores and k > _MAX_HALF_K and conv.out_channels > _MAX_HALF_OUT_CHANNELS:
        return "is slower for so many output channels"
    sharers = -(-conv.out_channels // (_EDGE * min(_ABREAST.values())))
    return Template(NAME, reuse=(conv.taps * sharers, _THREADS))


def spec(io: Io, target: Target) -> KernelSpec:
    conv, across = geometry.of_call(io).with_rank(2), io.stores_across()
    positions = dim.product(axis.positions for axis in conv.axes)
    sharers = -(-conv.out_channels // (_EDGE * _ABREAST[across]))
    abreast = -(-conv.out_channels // (_EDGE * sharers))
    down = _THREADS // max(abreast, _ABREAST[True])
    conv.describe(io)
    io.constants(DOWN=down, ABREAST=abreast)
    io.load("x", 0, conv.input_shape)
    io.load("w", 1, conv.filter_shape)
    width = geometry.widest(positions if across else _EDGE, vector_length(conv.dtype))
    io.output(0, *geometry.access((conv.batch, positions, conv.out_channels), width, across))
    spec = io.spec(
        NAME,
        conv.batch * dim.ceildiv(positions, _EDGE * down) * sharers,
        down * abreast,
        header="conv/few_inputs.cuh",
        shared_bytes=4 * conv.channels * conv.taps * _EDGE * (down + abreast),
        min_blocks_per_sm=_MIN_BLOCKS,
        flops=conv.flops,
    )
    spec.span = conv.span
    return spec
