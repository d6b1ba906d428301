"""LU, solves, inverses and Cholesky factors of small matrices, each in a team's registers."""

from collections.abc import Iterator
from typing import NamedTuple

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.linalg.teams import WARP, Team
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dtypes import DType
from legato.ir.graph import Node
from legato.ops.linalg import equilibration, lu, solve
from legato.ops.linalg.matrices import MAX_SMALL


class _Grid(NamedTuple):
    #: Fewer threads do more arithmetic for each value that they exchange, and more shorten a step.
    team: int
    #: Those that share a column of the matrix, and of its inverse.
    row_threads: int
    inverse_row_threads: int

    def padded(self, n: int) -> int:
        """The size that the tiles span."""
        return n + -n % max(self.row_threads, self.team // self.inverse_row_threads)


# Up to each size.
_GRIDS = {
    2: _Grid(2, 2, 1),
    4: _Grid(4, 4, 1),
    8: _Grid(8, 8, 1),
    12: _Grid(4, 4, 1),
    16: _Grid(16, 16, 1),
    24: _Grid(32, 8, 4),
    32: _Grid(32, 16, 2),
    48: _Grid(128, 16, 8),
    64: _Grid(256, 32, 8),
    80: _Grid(256, 16, 16),
    MAX_SMALL: _Grid(256, 32, 8),
}
# A thread has two tiles of an inverse in its registers. A warp's team is doubled beyond this.
_MAX_TILE_BYTES = 288
# Up to this size every step has its own code.
_MAX_UNROLLED = 8
# The sizes that a dynamic one chooses from, below its bound.
_DYNAMIC_SIZES = (8, 32)
# A team takes this many tiles of right-hand sides. With more, fewer teams repeat the factorisation.
_TILES_PER_TEAM = 2


def _grid(n: int, dtype: DType) -> _Grid:
    grid = next(grid for size, grid in _GRIDS.items() if n <= size)
    if grid.team <= WARP and grid.padded(n) ** 2 * dtype.itemsize > grid.team * _MAX_TILE_BYTES:
        return _Grid(2 * grid.team, grid.row_threads, 2 * grid.inverse_row_threads)
    return grid


def _team(name: str, n: int, dtype: DType) -> Team:
    grid = _grid(n, dtype)
    padded = grid.padded(n)
    needed = padded * (padded | 1) * dtype.itemsize
    if name != "cholesky":  # `Lu::Memory` has two matrices, and eight vectors.
        needed = 2 * needed + padded * (dtype.itemsize + 2 * dtypes.real_of(dtype).itemsize + 5 * 4)
    return Team(grid.row_threads, grid.team // grid.row_threads, needed, dtype.itemsize)


def accept(node: Node, target: Target) -> Template | str:
    a, name = node.inputs[0].type, node.op.name
    bound = dim.bounds(a.shape[1])[1]
    if not 0 < bound <= MAX_SMALL:
        return f"takes a size that is known to be from 1 to {MAX_SMALL}"
    if not _team(name, int(bound), a.dtype).fits(target):
        return "takes matrices that fit in shared memory"
    return Template(name, reuse=(1,) * len(node.inputs))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Io(job).call
    n = call.operands[0].shape[1]
    least, most = map(int, dim.bounds(n))
    for size in (*(x for x in _DYNAMIC_SIZES if least <= x < most), most):
        for spec in _SPECS[call.template.name](job, size):
            spec.conditions.append(size - n)
            yield spec


def _start(job: Job, size: int) -> tuple[Io, Team]:
    io = Io(job)
    a, name = io.call.operands[0], io.call.template.name
    n, grid = a.shape[1], _grid(size, a.dtype)
    io.sizes(n=n)
    io.constants(INVARIANT=io.is_invariant(0))
    io.constants(PADDED=grid.padded(size), UNROLLED=isinstance(n, int) and n <= _MAX_UNROLLED)
    if name != "cholesky":
        io.constants(INVERSE_ROW_THREADS=grid.inverse_row_threads)
        io.constants(ROUNDS=equilibration.ROUNDS, WIDE_SPAN=equilibration.WIDE_SPAN)
        io.constants(MAX_GROWTH=lu.MAX_GROWTH, MAX_ATTEMPTS=lu.MAX_ATTEMPTS)
        io.constants(MAY_GROW=size > lu.MAX_SAFE_SIZE, HEADROOM=solve.HEADROOM)
        io.line(f"static constexpr u32 HASH = {lu.HASH}u;")
        io.line(f"static constexpr f32 MAX_IMBALANCE = {equilibration.MAX_IMBALANCE};")
        io.line(f"static constexpr f32 MAX_UNCERTAINTY = {solve.MAX_UNCERTAINTY};")
    return io, _team(name, size, a.dtype)


def _cholesky_specs(job: Job, size: int) -> Iterator[KernelSpec]:
    io, team = _start(job, size)
    yield team.spec(io, "cholesky", "linalg/cholesky.cuh", io.call.result.shape[0])


def _inv_specs(job: Job, size: int) -> Iterator[KernelSpec]:
    io, team = _start(job, size)
    yield team.spec(io, "inv", "linalg/solve.cuh", io.call.result.shape[0])


def _lu_specs(job: Job, size: int) -> Iterator[KernelSpec]:
    io, team = _start(job, size)
    batch, n, _ = io.call.operands[0].shape
    io.store((batch,), name="store_is_odd", number=2)
    for name, number in (("order", 1), ("row_power", 3), ("column_power", 4)):
        io.store((batch, n), name=f"store_{name}", number=number)
    yield team.spec(io, "lu", "linalg/lu.cuh", batch)


def _solve_specs(job: Job, size: int) -> Iterator[KernelSpec]:
    """For so few right-hand sides that each has a group of the matrix's grid, and for more."""
    b = Io(job).call.result
    (batch, n, k), grid = b.shape, _grid(size, b.dtype)
    few = grid.team // grid.row_threads
    for rows, most in ((grid.row_threads, few), (grid.inverse_row_threads, None)):
        if most and dim.at_least(k, most + 1):
            continue
        io, team = _start(job, size)
        groups = grid.team // rows
        width = -(-int(most or min(dim.bounds(k)[1], size)) // groups)
        share = _TILES_PER_TEAM * width * groups
        shares = dim.ceildiv(k, share)
        io.constants(ADJOINT=dict(io.call.params)["adjoint"], RIGHT_ROW_THREADS=rows)
        io.constants(WIDTH=width, SHARE=share)
        io.sizes(k=k, shares=dim.maximum(shares, 1))
        io.load("load_right", 1, b.shape)
        spec = team.spec(io, "lu_solve", "linalg/solve.cuh", batch * shares * dim.minimum(n, 1))
        spec.conditions += [most - k] if most else []
        yield spec


_SPECS = {"cholesky": _cholesky_specs, "inv": _inv_specs, "lu": _lu_specs, "solve": _solve_specs}
