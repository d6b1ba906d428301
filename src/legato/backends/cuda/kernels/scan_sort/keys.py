"""What a kernel needs for `keys.cuh`, and for results that are values with their positions."""

from typing import Any

import numpy as np

from legato.backends.cuda.codegen.functors import Io
from legato.ir import dtypes
from legato.ir.dim import Shape
from legato.ir.dtypes import DType
from legato.ir.graph import TensorType
from legato.loops.printer import c_type

DIGIT_BITS = 8
DIGITS = 1 << DIGIT_BITS


def unsigned(itemsize: int) -> DType:
    return np.dtype(f"u{itemsize}")


def declare(io: Io, dtype: DType, descending: Any) -> None:
    bits = unsigned(dtype.itemsize)
    infinity = int(np.array(np.inf, dtype).view(bits)) if dtypes.is_inexact(dtype) else 0
    io.line(f"typedef {c_type(dtype)} T;")
    io.line(f"typedef {c_type(bits)} Bits;")
    io.line(f"typedef {c_type(unsigned(max(dtype.itemsize, 4)))} Key;")
    io.line(f"static constexpr Key INFINITY_BITS = {infinity:#x};")
    io.constants(SIGNED=dtype.kind == "i", DESCENDING=descending)


def result_types(shape: Shape, dtype: DType) -> tuple[TensorType, TensorType]:
    return TensorType(shape, dtype), TensorType(shape, dtypes.int64)


def store_results(io: Io, shape: Shape) -> None:
    io.store(shape, name="store_value", widen=False)
    io.store(shape, name="store_position", number=1)
