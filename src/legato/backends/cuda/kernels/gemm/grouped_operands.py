"""A grouped matmul's operands and result, and the functors of `grouped_operands.cuh`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.vectorize import VectorLoop
from legato.backends.cuda.kernels.gemm.quantized_weights import KINDS, MIN_GROUP, SCALE_DTYPES
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES
from legato.compiler.fusion.tasks import PARTNER, RESULT
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Params, TensorType
from legato.loops import expr as ex
from legato.loops.expr import Expr
from legato.loops.index import Variable
from legato.loops.printer import c_type
from legato.ops.core.apply import with_absent
from legato.ops.linalg.quantized import row_length


@dataclass(frozen=True)
class Weights:
    """`count` stacks of matrices of one type, whose operands follow each other from `first` on."""

    first: int
    count: int
    values: TensorType
    scales: TensorType | None

    @classmethod
    def of(cls, operands: Sequence[TensorType], first: int, params: Params) -> "Weights":
        count = params.get("count", 1)
        is_quantized = len(operands) - first > count
        return cls(first, count, operands[first], operands[first + 1] if is_quantized else None)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Experts, N and K."""
        experts, n, k = self.values.shape
        return int(experts), int(n), int(row_length(self.values) if self.scales else k)

    @property
    def numbers(self) -> range:
        """Those of the operands that hold values."""
        each = 2 if self.scales else 1
        return range(self.first, self.first + each * self.count, each)

    @property
    def vector_length(self) -> int:
        """The weights in 16 bytes."""
        return (
            VECTOR_BYTES // self.values.dtype.itemsize * self.shape[2] // int(self.values.shape[2])
        )


def unsupported(x: TensorType, *fixed: Size) -> str:
    """Why no grouped kernel takes rows `x` with these sizes of the weights, or ""."""
    if not (x.dtype == dtypes.float32 or dtypes.is_half(x.dtype)):
        return "takes float32, fp16 and bf16"
    is_fixed = all(isinstance(size, int) and size for size in (x.shape[1], *fixed))
    return "" if is_fixed else "needs weights of a fixed shape that are not empty"


def unsupported_weights(x: TensorType, weights: Weights) -> str:
    scales = weights.scales
    if reason := unsupported(x, *weights.values.shape, *(scales.shape if scales else ())):
        return reason
    if scales and (weights.shape[2] // scales.shape[2] % MIN_GROUP):
        return f"needs groups that are multiples of {MIN_GROUP}"
    return "" if not scales or scales.dtype in SCALE_DTYPES else "needs scales of up to 32 bits"


def neighbours(params: Params) -> tuple[int | None, int | None, int | None, int]:
    """The numbers of the operands that are the gain, the shift, the shares and the first weight."""
    absent = params.get("absent", ()) if "count" in params else (2, 3, 4)
    _, _, gain, shift, shares, first = with_absent(range(6), absent)[:6]
    return gain, shift, shares, first


def declare_plain(
    io: Io, tag: str, numbers: Sequence[int], length: int, second_half: int | None = None
) -> None:
    """`numbers` are its halves. With only one, the rows from `second_half` on may be the other."""
    type, copied = io.call.operands[numbers[0]], numbers[0] in io.call.template.copied
    shape = (1,) * (3 - type.ndim) + tuple(type.shape)
    width = math.gcd(int(shape[2]), length)
    constants = f"COLUMNS = {shape[2]}, WIDTH = {width}, COPIED = {int(copied)}, QUANTIZED = 0"
    io.line(f"struct {tag} {{ static constexpr int {constants}; }};")
    if copied:
        _declare_address(io, tag, numbers, second_half)
        return
    for number in numbers:
        io.load(f"operand{number}", number, shape, width, widen=False)
    out = f"{c_type(type.dtype)} (&out)[{width}]"
    _by_half(io, f"void load({tag}", "operand{0}(outer, {1}, at, out)", numbers, second_half, out)


def declare_weights(io: Io, weights: Weights, length: int, target: Target) -> None:
    """As the tag `W`. `length` is that of a vector of plain ones."""
    _, n, k = weights.shape
    second_half = n // 2 if io.call.paired and weights.count == 1 else None
    if not (scales := weights.scales):
        declare_plain(io, "W", weights.numbers, length, second_half)
        return
    dtype, (experts, _, groups, parts) = weights.values.dtype, scales.shape
    in_pairs = dtypes.is_half(io.call.operands[0].dtype) and target.has_cp_async and dtype in KINDS
    value = f"lg_from_{c_type(dtype)}" if dtype in dtypes.FLOAT8 else "(i8)"
    constants = {
        "COLUMNS": k,
        "WIDTH": weights.vector_length,
        "COPIED": False,
        "QUANTIZED": True,
        "IS_INT4": dtype == dtypes.uint32,
        "IN_PAIRS": in_pairs,
        "KIND": list(KINDS).index(dtype) if in_pairs else 0,
        "PARTS": parts,
        "GROUP": k // groups,
    }
    io.line("struct W {")
    io.constants(**constants)
    io.line(f"typedef {dtype_tag(scales.dtype)} ScaleDtype;")
    io.line(f"static LG_FN f32 value(u8 code) {{ return {value}(code); }}")
    io.line("};")
    _declare_address(io, "W", weights.numbers, second_half)
    tables = [number + 1 for number in weights.numbers]
    for number in tables:
        io.load(f"operand{number}", number, (experts, n, groups * parts), int(parts), widen=False)
    out = f"{c_type(scales.dtype)} (&out)[{parts}]"
    _by_half(io, "void scales(W", "operand{0}(outer, {1}, at, out)", tables, second_half, out)


def _declare_address(io: Io, tag: str, numbers: Sequence[int], second_half: int | None) -> None:
    type = io.call.operands[numbers[0]]
    for number in numbers:
        io.address(f"operand{number}", number, (1,) * (3 - type.ndim) + tuple(type.shape))
    call = "operand{0}() + operand{0}(outer, {1}, at)"
    _by_half(io, f"const void* address({tag}", call, numbers, second_half)


def _by_half(
    io: Io, head: str, call: str, numbers: Sequence[int], second_half: int | None, *last: str
) -> None:
    """A functor that gives `call` the number of a half's operand, and the row there."""
    first = call.format(numbers[0], "row")
    second = call.format(numbers[-1], f"row + {second_half}" if second_half else "row")
    arguments = ", ".join(["bool half", "idx outer", "idx row", "idx at", *last])
    body = first if first == second else f"half ? {second} : {first}"
    io.line(f"LG_FN {head}, {arguments}) const {{ return {body}; }}")


def declare_output(io: Io, width: int) -> None:
    """`Out0`, over the result as a matrix. A paired store takes the values of both halves."""
    *outer, columns = io.call.result.shape
    shape = dim.product(outer), columns
    axes = [Variable(f"a{axis}", extent) for axis, extent in enumerate(shape)]
    vector, named = VectorLoop(axes[1], width, conditional=False), {}
    for half, name in enumerate((RESULT, PARTNER)):
        text = f"{RESULT}[{half * width}{' + elem' * (width > 1)}]"
        element = Expr("named", dtypes.float32, position=vector.elem.value, detail=text)
        named[ex.named(name, dtypes.float32)] = element
    row = 0 if dim.same(shape[0], 1) else axes[0].value
    stores = io.stores_at(0, shape, (row, vector.position), named)
    io.constants(PAIRED=io.call.paired)
    io.output_functors(0, axes, vector, stores, f"const f32 (&{RESULT})[{width << io.call.paired}]")
