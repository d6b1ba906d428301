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

#: Rows of accumulators for a warpgroup, and its threads.
WARPGROUP_ROWS = 64
WARPGROUP_THREADS = 128
#: A row of a swizzle atom.
ATOM_BYTES = 128
# A staged row of accumulators has this many more, which spreads a column over the banks.
_STAGING_PAD = 8

#: The structs of `smem_tile.cuh`.
Mma = Literal["Wgmma", "MmaSync", "Fma"]


def choose_mma(dtype: DType, target: Target, tf32: bool = False) -> Mma:
    if dtypes.is_narrow(dtype):
        return "Wgmma" if target.has_wgmma else "MmaSync"
    return "MmaSync" if tf32 else "Fma"


def vector_length(dtype: DType) -> int:
    return VECTOR_BYTES // dtype.itemsize


def staging_bytes(warpgroups: int, columns: int) -> int:
    """The shared memory through which a block's accumulators are stored."""
    return warpgroups * WARPGROUP_ROWS * (columns + _STAGING_PAD) * 4


def output(io: Io, number: int, shape: Shape, grain: int) -> None:
    """An output for `Epilogue`, whose tiles start and end at multiples of `grain` columns."""
    io.output(number, shape, 1 if io.stores_across(number) else math.gcd(grain, 8))


def spec(
    io: Io, header: str, mma: Mma, blocks: Size, warpgroups: int, **options: Any
) -> KernelSpec:
    """The kernel for tiles of the first operand's dtype."""
    io.constants(WARPGROUPS=warpgroups)
    io.line(f"typedef {mma}<{dtype_tag(io.call.operands[0].dtype)}> Mma;")
    return io.spec(
        io.call.template.name, blocks, warpgroups * WARPGROUP_THREADS, header=header, **options
    )
