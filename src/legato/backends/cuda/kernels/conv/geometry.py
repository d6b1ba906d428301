"""The sizes of a convolution as its kernels see them, whether it is an fprop, dgrad or wgrad."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.ir import dim, dtypes
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import DType
from legato.ir.graph import Node, Params, TensorType
from legato.loops.index import Index, reshape_index
from legato.ops.nn.conv.conv_nhwc import SPLIT_K_MULTIPLE

# The kernels compute with strides, paddings and a filter's length as 32-bit constants.
_MAX_CONSTANT = 2**29


class Axis(NamedTuple):
    #: The lengths of the input and of the result. A wgrad has those of its fprop.
    size: Size = 1
    positions: Size = 1
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0


#: Stands for an axis that a convolution lacks.
UNIT_AXIS = Axis()


class Geometry(NamedTuple):
    dtype: DType
    batch: Size
    axes: tuple[Axis, ...]
    groups: int
    #: Of a group.
    channels: int
    out_channels: int
    #: Whether it is a dgrad, in which the stride spreads the inputs.
    transposed: bool
    #: The split-K pieces of a wgrad, and otherwise 0.
    pieces: int

    @classmethod
    def of(cls, operands: Sequence[TensorType], result: TensorType, params: Params) -> Geometry:
        x, other = operands
        filters, y = (result.shape[1:], other) if "pieces" in params else (other.shape, result)
        outputs, *kernel, inputs = map(int, filters)
        window = (params[name] for name in ("stride", "dilation", "padding"))
        described = zip(x.shape[1:-1], y.shape[1:-1], kernel, *window, strict=True)
        axes = tuple(Axis(size, n, k, s, d, *ends) for size, n, k, s, d, ends in described)
        groups, pieces = params["groups"], params.get("pieces", 0)
        return cls(
            x.dtype, x.shape[0], axes, groups, inputs, outputs // groups, "space" in params, pieces
        )

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def phases(self) -> int:
        """The results of a dgrad that lie whole strides apart use the same taps."""
        return math.prod(axis.stride for axis in self.axes) if self.transposed else 1

    @property
    def has_like_phases(self) -> bool:
        """Whether it has one axis, whose phases have as many taps, and those side by side."""
        *others, axis = self.axes
        is_line = all(other is UNIT_AXIS for other in others)
        return is_line and axis.dilation == 1 and axis.taps % axis.stride == 0

    @property
    def rows(self) -> Size:
        """The positions of a phase of the result, over the batch."""
        counts = (dim.ceildiv(a.positions, a.stride if self.transposed else 1) for a in self.axes)
        return self.batch * dim.product(counts)

    @property
    def is_fixed(self) -> bool:
        """If not, tiles are chosen for a result that fills the device."""
        return isinstance(self.rows, int)

    @property
    def flops(self) -> Size:
        meetings = dim.product(a.size if self.transposed else a.positions for a in self.axes)
        filters = self.groups * self.out_channels * self.taps * self.channels
        return 2 * self.batch * meetings * filters

    @property
    def span(self) -> Size:
        """How far index arithmetic reaches into the padding."""
        reach = (a.size + a.before + abs(a.after) for a in self.axes)
        return self.batch * dim.product(reach) * self.groups * self.channels

    def with_rank(self, rank: int) -> Geometry:
        return self._replace(axes=(UNIT_AXIS,) * (rank - len(self.axes)) + self.axes)

    @property
    def input_shape(self) -> Shape:
        return self.batch, *(axis.size for axis in self.axes), self.groups * self.channels

    @property
    def output_shape(self) -> Shape:
        return self.batch, *(axis.positions for axis in self.axes), self.groups * self.out_channels

    @property
    def filter_shape(self) -> Shape:
        return self.groups * self.out_channels, *(axis.taps for axis in self.axes), self.channels

    def describe(self, io: Io) -> None:
        """Give `io` the constants and sizes that every convolution's template reads."""
        for number, axis in enumerate(self.axes):
            known = {
                "TAPS": axis.taps,
                "STRIDE": axis.stride,
                "DILATION": axis.dilation,
                "BEFORE": axis.before,
            }
            io.constants(**{f"{key}{number}": value for key, value in known.items()})
            io.sizes(output=None, **{f"size{number}": axis.size, f"count{number}": axis.positions})
        io.constants(GROUPS=self.groups, CHANNELS=self.channels, OUT_CHANNELS=self.out_channels)
        io.constants(TRANSPOSED=self.transposed)
        io.sizes(rows=self.rows)
        if self.pieces:
            io.sizes(
                chunk=dim.ceildiv(self.rows, SPLIT_K_MULTIPLE * self.pieces) * SPLIT_K_MULTIPLE
            )


def of_node(node: Node, max_rank: int) -> Geometry | str:
    """With `max_rank` spatial axes, or why no kernel can serve it."""
    x, params = node.inputs[0].type, node.params
    filters = node.output.type.shape[1:] if "pieces" in params else node.inputs[1].type.shape
    if dtypes.widened(x.dtype) != dtypes.float32 or x.ndim - 2 > max_rank:
        return f"needs floats of up to 32 bits, and up to {max_rank} spatial axes"
    constants = (*filters, dim.product(filters), *params["stride"], *params["dilation"])
    constants += tuple(1 + before + abs(after) for before, after in params["padding"])
    if not all(isinstance(n, int) and 0 < n < _MAX_CONSTANT for n in (*constants, x.shape[-1])):
        return "needs fixed channels, filters, strides and paddings"
    operands = [value.type for value in node.inputs]
    return Geometry.of(operands, node.output.type, params).with_rank(max_rank)


def of_call(io: Io) -> Geometry:
    return Geometry.of(io.call.operands, io.call.result, dict(io.call.params))


def access(
    shape: Shape, width: int, across: bool
) -> tuple[Shape, int, Callable[[Index, Shape], Index] | None]:
    """The shape, width and view of a functor, which has channels first if it goes `across`."""
    if not across:
        return shape, width, None
    first = shape[0], shape[-1], *shape[1:-1]
    return first, width, lambda at, own: reshape_index((at[0], *at[2:], at[1]), shape, own)


def widest(size: Size, most: int) -> int:
    """The largest power of two that is known to divide `size`, up to `most`, which is one too."""
    return most if dim.same(size % most, 0) else widest(size, most // 2)
