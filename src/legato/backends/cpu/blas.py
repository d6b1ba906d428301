"""GEMMs as kernels that call OpenBLAS, a tile at a time.

The library is a private copy held to one thread. NumPy's has threads of its own, which keep
spinning after each GEMM and would take the cores from the kernel that follows it.
"""

import ctypes
import functools
import math
from dataclasses import astuple
from importlib import resources, util
from pathlib import Path
from typing import Any

from legato._util.errors import DependencyError
from legato.ir import dtypes
from legato.ir.dtypes import DType
from legato.loops.printer import c_type

PREFIXES = {dtypes.float32: "s", dtypes.float64: "d", dtypes.complex64: "c", dtypes.complex128: "z"}
_TEXT = resources.files(__package__).joinpath("gemm.h").read_text()
# A tile is worth a thread from this many elements read, counting this many FMAs as one more.
_WORK_PER_TILE = 32768
_FMAS_PER_READ = 16
# A tile's sides are multiples of this, which suits the library's inner kernels.
_GRAIN = 16


@functools.cache
def _library() -> ctypes.CDLL:
    # Importing the package would make its symbols global, where they could displace NumPy's.
    package = util.find_spec("scipy_openblas64")
    if package is None or package.origin is None:
        raise DependencyError("matmuls on the CPU need the package scipy-openblas64")
    library = ctypes.CDLL(str(Path(package.origin).parent / "lib" / "libscipy_openblas64_.so"))
    library.scipy_openblas_set_num_threads64_(1)
    return library


@functools.cache
def gemm_source(dtype: DType) -> str:
    scalar = "(&(x))" if dtype.kind == "c" else "(x)"
    return f"typedef {c_type(dtype)} T;\n#define SCALAR(x) {scalar}\n{_TEXT}"


def gemm_arguments(call: Any, dtype: DType, threads: int) -> tuple[list[int], int]:
    """The kernel's `Gemm` for a call with fixed sizes, and how many tiles it has."""
    m, n = call.m, call.n
    if not call.batch * m * n:
        return [0, 0, 1, 1, 1, 1, 1, *[0] * 8], 0
    work = call.batch * call.k * (m + n + m * n // _FMAS_PER_READ)
    wanted = max(min(threads, work // _WORK_PER_TILE), 1)

    # Each tile packs its rows and columns anew, so square ones waste the least.
    per_matrix = wanted // math.gcd(wanted, call.batch) if call.batch < 2 * wanted else 1
    divisors = (d for d in range(1, per_matrix + 1) if per_matrix % d == 0)
    down = min(divisors, key=lambda d: m / d + n * d / per_matrix)
    tile_m, tile_n = (
        -(-size // (parts * _GRAIN)) * _GRAIN
        for size, parts in ((m, down), (n, per_matrix // down))
    )
    functions = (
        getattr(_library(), f"scipy_cblas_{PREFIXES[dtype]}{f}64_") for f in ("gemm", "gemv")
    )
    addresses = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    arguments = [*addresses, m, n, call.k, tile_m, tile_n, *astuple(call.a), *astuple(call.b)]
    return arguments, call.batch * -(-m // tile_m) * -(-n // tile_n)
