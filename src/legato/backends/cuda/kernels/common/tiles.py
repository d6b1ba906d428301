"""What the templates that multiply tiles share: which instruction does it, and their memory."""

import math
from typing import Any, Literal

from legato.backends.cuda.codegen.functors import Io, dtype_tag
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES
from legato.ir import dtypes
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import DType

#: Rows of sums for a warpgroup, and its threads.
WARPGROUP_ROWS = 64
WARPGROUP_THREADS = 128
PANEL_BYTES = 128
# A staged row of sums has this many more, which spreads a column over the banks.
_STAGING_PAD = 8

#: The structs of `smem_tile.cuh`.
Unit = Literal["Wgmma", "MmaSync", "Fma"]


def unit(dtype: DType, target: Target, tf32: bool = False) -> Unit:
    if dtypes.is_half(dtype):
        return "Wgmma" if target.has_wgmma else "MmaSync"
    return "MmaSync" if tf32 else "Fma"


def vector_length(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.itemsize


def staging_bytes(groups: int, columns: int) -> int:
    """The shared memory through which a block's sums are stored."""
    return groups * WARPGROUP_ROWS * (columns + _STAGING_PAD) * 4


def output(io: Io, number: int, shape: Shape, grain: int) -> None:
    """An output for `TileWriter`, whose tiles start and end at multiples of `grain` columns."""
    io.output(number, shape, 1 if io.stores_across(number) else math.gcd(grain, 8))


def spec(io: Io, header: str, unit: Unit, blocks: Size, groups: int, **options: Any) -> KernelSpec:
    """The kernel for tiles of the first operand's dtype."""
    io.constants(WARPGROUPS=groups)
    io.line(f"typedef {unit}<{dtype_tag(io.call.operands[0].dtype)}> Mma;")
    return io.spec(
        io.call.template.name, blocks, groups * WARPGROUP_THREADS, header=header, **options
    )
