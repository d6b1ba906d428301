"""What the templates that multiply tiles share: which instruction does it, and their memory."""

import math
from typing import Any, Literal

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.target import Target
from legato.compiler.backend import VECTOR_BYTES
from legato.ir import dtypes
from legato.ir.dim import Shape, Size
from legato.ir.dtypes import DType
from legato.loops.printer import c_type

#: Rows of sums for a warpgroup, and its threads.
WARPGROUP_ROWS = 64
WARPGROUP_THREADS = 128
PANEL_BYTES = 128
# A staged row of sums has this many more, which spreads a column over the banks.
_STAGING_PAD = 8

Unit = Literal["wgmma", "mma", "fma"]


def unit(dtype: DType, target: Target, tf32: bool = False) -> Unit:
    if dtypes.is_half(dtype):
        return "wgmma" if target.has_wgmma else "mma"
    return "mma" if tf32 else "fma"


def vector_length(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.itemsize


def staging_bytes(groups: int, columns: int) -> int:
    """The shared memory through which a block's sums are stored."""
    return groups * WARPGROUP_ROWS * (columns + _STAGING_PAD) * 4


def output(io: Io, number: int, shape: Shape, grain: int) -> None:
    """An output for `TileWriter`, whose tiles start and end at multiples of `grain` columns."""
    io.output(number, shape, 1 if io.stores_across(number) else math.gcd(grain, 8))


def mma_macros(io: Io, dtype: DType) -> None:
    operands, depth = (c_type(dtype), 16) if dtypes.is_half(dtype) else ("tf32", 8)
    io.macros(LG_OPERANDS=f'"{operands}"', LG_SHAPE=f'"m16n8k{depth}"')


def spec(
    io: Io, files: list[str], unit: Unit, blocks: Size, groups: int, **options: Any
) -> KernelSpec:
    """The kernel for tiles of the first operand's dtype."""
    dtype = io.call.operands[0].dtype
    io.constants(WARPGROUPS=groups)
    io.macros(LG_ELEMENT=c_type(dtype), LG_UNIT=f"LG_{unit.upper()}")
    if unit == "mma":
        mma_macros(io, dtype)
    common = ["smem_tile", *["mma"] * (unit == "mma"), f"tiles_{unit}", "epilogue"]
    files = [*(f"common/{name}" for name in common), *files]
    return io.spec(
        io.call.template.name, blocks, groups * WARPGROUP_THREADS, files=files, **options
    )
