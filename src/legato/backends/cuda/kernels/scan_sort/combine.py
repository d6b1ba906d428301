"""The members by which a kernel combines values: `T`, `combine` and `identity`."""

from legato.backends.cuda.codegen.functors import Io
from legato.ir.dtypes import DType
from legato.loops import expr as ex
from legato.loops.printer import Writer, binary_function, c_type
from legato.ops.reduce.cumulative import neutral_value


def declare_function(io: Io, signature: str, result: ex.Expr) -> None:
    writer = Writer(depth=0)
    with writer.block(f"static LG_FN {signature}"):
        writer.line(f"return {writer.value(result)};")
    io.line(writer.text())


def declare_combine(io: Io, kind: str, dtype: DType) -> None:
    io.line(f"typedef {c_type(dtype)} T;")
    io.line("static " + binary_function("combine", dtype, ex.COMBINE[kind]))
    declare_function(io, "T identity()", ex.literal(neutral_value(kind, dtype), dtype))
