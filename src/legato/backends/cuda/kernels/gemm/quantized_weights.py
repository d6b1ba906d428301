"""The quantised operands of a template: which the tensor cores can take, and their `Format`."""

from collections.abc import Sequence
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.kernels.gemm import gemv
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import TemplateCall
from legato.ir import dtypes
from legato.ir.graph import Node, Params, TensorType
from legato.ops.core.tracing import types_of
from legato.ops.linalg.quantized import row_length

#: In the order of `Kind` in `quantized_fragments.cuh`.
KINDS = {dtypes.uint32: "INT4", dtypes.int8: "INT8", dtypes.float8_e4m3fn: "E4M3"}
SCALE_DTYPES = dtypes.float16, dtypes.bfloat16, dtypes.float32
#: An MMA's K. A vector of weights then lies in one group, or half in each of two.
MIN_GROUP = 16


class Weight(NamedTuple):
    #: The number of the operand `qweight`. Its scales are the next.
    operand: int
    qweight: TensorType
    scales: TensorType

    @property
    def columns(self) -> int:
        return int(self.qweight.shape[0])

    @property
    def k(self) -> int:
        return int(row_length(self.qweight))

    @property
    def group(self) -> int:
        return self.k // int(self.scales.shape[1])

    @property
    def row_bytes(self) -> int:
        return int(self.qweight.shape[1]) * self.qweight.dtype.itemsize

    @property
    def scale_row_bytes(self) -> int:
        return int(self.scales.shape[1] * self.scales.shape[2]) * self.scales.dtype.itemsize

    def format(self, x: TensorType) -> str:
        """Its type in `quantized_fragments.cuh`."""
        kind, scales = f"lg::quantized::{KINDS[self.qweight.dtype]}", dtype_tag(self.scales.dtype)
        arguments = f"{dtype_tag(x.dtype)}, {kind}, {scales}, {self.scales.shape[2]}, {self.group}"
        return f"lg::quantized::Format<{arguments}>"


def _weights(types: Sequence[TensorType], params: Params) -> list[Weight]:
    return [Weight(n, types[n], types[n + 1]) for n in gemv.roles(len(types), params)[2][::2]]


def of_node(node: Node) -> list[Weight]:
    return _weights(types_of(node.inputs), node.params)


def of_call(call: TemplateCall) -> list[Weight]:
    return _weights(call.operands, dict(call.params))


def unsupported(node: Node, target: Target) -> str:
    """Why no kernel can take its operands, or ""."""
    if not (dtypes.is_half(node.inputs[0].type.dtype) and target.has_cp_async):
        return "needs fp16 or bf16, and sm_80"
    for weight in of_node(node):
        sizes = *weight.qweight.shape, *weight.scales.shape
        if not all(isinstance(size, int) and size for size in sizes):
            return "needs weights of a fixed size"
        if weight.qweight.dtype not in KINDS or weight.scales.dtype not in SCALE_DTYPES:
            return "takes int4, int8 and float8_e4m3fn, with scales of up to 32 bits"
        if weight.group % MIN_GROUP:
            return f"needs groups that are multiples of {MIN_GROUP}"
    return ""


def operands(weights: Sequence[Weight]) -> tuple[int, ...]:
    return tuple(weight.operand + n for weight in weights for n in (0, 1))


def declare_addresses(io: Io, weight: Weight, column: str = "column") -> tuple[str, str]:
    """Gives the addresses of that row of the weights, and of the scale of its `group`."""
    qweight, scales = f"operand{weight.operand}", f"operand{weight.operand + 1}"
    io.address(qweight, weight.operand)
    io.address(scales, weight.operand + 1)
    return f"{qweight}() + {qweight}({column}, 0)", f"{scales}() + {scales}({column}, group, 0)"
