"""When the FFT template serves a transform, and its radices and twiddles."""

import numpy as np

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import Draft
from legato.compiler.backend import Template
from legato.ir import dim
from legato.ir.graph import Node
from legato.loops.printer import c_type
from legato.ops.fourier import roots_of_unity

# Odd radices go first: their first pass writes with a stride that spreads over the banks.
_RADICES = (13, 11, 7, 5, 3, 4, 2)
_THREADS = 256
# Bytes of rows for each block: the most that fits twice in shared memory, and the aim.
_LONGEST_ROW_BYTES = 24 * 1024
_BLOCK_BYTES = 16 * 1024


def _factor(n: int) -> list[int] | None:
    radices = []
    for radix in _RADICES:
        while n % radix == 0:
            radices.append(radix)
            n //= radix
    return radices or [1] if n == 1 else None


def accept(node: Node) -> Template | None:
    n = int(node.inputs[0].type.shape[-1])
    fits = n * node.output.type.dtype.itemsize <= _LONGEST_ROW_BYTES
    return Template("fft", reuse=(1,)) if fits and _factor(n) else None


def draft(io: Io, arch: int) -> Draft:
    (x,), result = io.call.operands, io.call.result
    n, bins, rows = int(x.shape[-1]), int(result.shape[-1]), dim.product(x.shape[:-1])
    per_block = max(_BLOCK_BYTES // (n * result.dtype.itemsize), 1)
    type = c_type(result.dtype)
    roots = roots_of_unity(np.arange(n), n).astype(result.dtype).tolist()
    table = "".join(f"  {{{z.real!r}, {z.imag!r}}},\n" for z in roots)

    io.constants(N=n, BINS=bins, ROWS=per_block, THREADS=_THREADS)
    io.line(f"typedef {c_type(x.dtype)} Input;")
    io.line(f"typedef Radices<{', '.join(map(str, _factor(n) or ()))}> Passes;")
    io.line(f"static LG_FN {type} root(int k) {{ return roots[k]; }}")
    io.size("rows", rows)
    io.load("load", 0, (rows, n))
    io.store((rows, bins))
    tables = f"static __device__ const {type} roots[{n}] = {{\n{table}}};\n\n"
    return io.draft("fft", dim.ceildiv(rows, per_block), _THREADS, tables=tables)
