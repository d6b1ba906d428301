"""What the compiler needs to know of the CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from legato.backends.cpu.blas import PREFIXES
from legato.backends.cpu.codegen import CKernel, generate
from legato.backends.cpu.kernels import KERNELS
from legato.compiler.backend import (
    Costs,
    Decomposition,
    Implementation,
    Library,
    Splitting,
    UnfusedKernel,
)
from legato.compiler.fusion.tasks import GemmCall, Job, LibraryGemm, UnfusedCall
from legato.compiler.plan import Step
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Node
from legato.loops.index import points
from legato.loops.nest import Nest
from legato.ops.control.while_cond import cond
from legato.ops.core.conversion import asarray
from legato.ops.linalg.grouped_matmul import grouped_gemm_p
from legato.ops.linalg.grouped_tiles import gemm_by_rows, gemm_by_tiles
from legato.ops.linalg.matmul import matmul_p
from legato.ops.signal.dft import dft_p, is_bounded_power

# (length above which to split, elements in a piece at least, partial results to aim for). A piece
# of a column is short, so that its lines are still in the cache for the next column.
_ROW = (65536, 1024, 1024)
_COLUMN = (2048, 128, 32768)
# Up to so many rows for each expert, a GEMV for each row is quicker than padded tiles are.
# The second is for quantised weights, which each row unpacks again.
_GEMV_ROWS_PER_EXPERT = 6, 2


def _grouped_gemm(node: Node) -> Decomposition | None:
    _, groups, weights, *scales = (value.type for value in node.inputs)
    rows, most = groups.size, _GEMV_ROWS_PER_EXPERT[len(scales)] * weights.shape[0]
    if node.params["transposed"] or dim.at_least(rows, most + 1):
        return None
    by_rows, by_tiles = (partial(f, transposed=False) for f in (gemm_by_rows, gemm_by_tiles))
    if dim.at_least(most, rows):
        return Decomposition(by_rows)
    return Decomposition(lambda *xs: cond(asarray(rows) <= most, by_rows, by_tiles, *xs))


@dataclass(frozen=True)
class CpuBackend:
    name: str = "cpu"
    costs: Costs = Costs(launch=5e4, byte=2)  # noqa: RUF009

    def select(self, node: Node) -> Implementation | None:
        if node.op is grouped_gemm_p:
            return _grouped_gemm(node)
        # A transform of fixed length is faster as GEMMs.
        if node.op in KERNELS and (node.op is not dft_p or is_bounded_power(node)):
            return UnfusedKernel()
        blas = node.op is matmul_p and node.inputs[0].type.dtype in PREFIXES
        return Library() if blas else None

    def why_expanded(self, node: Node) -> str:
        return ""

    def piece_length(self, splitting: Splitting) -> Size | None:
        nest = splitting.nest
        rows, length = points(nest.rows), points(nest.columns)
        threshold, least, wanted = _COLUMN if splitting.across else _ROW
        if dim.at_least(threshold, length) or dim.at_least(4 * rows, wanted):
            return None
        # With a dynamic number of rows, staying fused with the rest of the row's work is better.
        if isinstance(rows, dim.Dim) and (len(nest.passes()) > 1 or splitting.stores_elements):
            return None
        pieces = dim.maximum(dim.minimum(length // least, dim.floordiv(wanted, rows)), 1)
        return dim.maximum(dim.ceildiv(length, pieces), 1)

    def column_sum_blocks(self, nest: Nest, sums: int) -> int | None:
        return None

    def merge_loops(self, steps: Sequence[Step], declined: list[str]) -> Sequence[Step]:
        return steps

    def lower(self, job: Job) -> CKernel | LibraryGemm:
        if isinstance(job.work, GemmCall):
            return LibraryGemm("blas", job.work, job.inputs[0].dtype, job.outputs[0].dtype)
        if isinstance(job.work, UnfusedCall):
            return KERNELS[job.work.op](*job.inputs, **dict(job.work.params))
        assert isinstance(job.work, Nest)
        return generate(job, job.work)
