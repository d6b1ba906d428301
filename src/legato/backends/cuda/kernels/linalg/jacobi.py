"""What the kernels of `eigh` and the SVD share: their teams of threads, and their dynamic sizes."""

from collections.abc import Callable, Iterator, Sequence

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.ir import dim
from legato.ir.dim import Size
from legato.loops.printer import c_type
from legato.ops.control.while_cond import cond
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.linalg.jacobi import MAX_SWEEPS, TOLERANCE

# The threads of a block whose teams are parts of warps. With more, the SMs' shares are less even.
_THREADS = 64
# A dynamic size gets a variant for each of these. More waste less on padding, and compile longer.
_BUCKETS = (4, 8, 16, 32, 48, 64)
# What each team's shared memory is a multiple of.
_ALIGNMENT = 16


def team_of(threads: int) -> int:
    """A part of a warp, or whole warps."""
    return next_power_of_two(threads) if threads <= 32 else -(-threads // 32) * 32


def block_bytes(team: int, team_bytes: int) -> int:
    return _teams(team) * _aligned(team_bytes)


def _teams(team: int) -> int:
    return _THREADS // team if team <= 32 else 1


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def largest(size: Size, fits: Callable[[int], bool]) -> int | None:
    """The most of `size` that a kernel takes, or None if it takes none."""
    low, high = dim.bounds(size)
    if high < float("inf") and fits(int(high)):
        return int(high)
    return max((n for n in _BUCKETS if low <= n and fits(n)), default=None)


def buckets(size: Size, most: int) -> Iterator[tuple[int, list[Size]]]:
    """The bound of `size` in each variant, and the variant's conditions."""
    yield from ((n, [n - size]) for n in _BUCKETS if dim.bounds(size)[0] <= n < most)
    yield most, []


def up_to(
    size: Size,
    most: int,
    kernel: Callable[[Array], Sequence[Array]],
    otherwise: Callable[[Array], Sequence[Array]],
    a: Array,
) -> list[Array]:
    """`kernel(a)`, with a branch to `otherwise(a)` if `size` may be over `most`."""
    if dim.at_least(most, size):
        return list(kernel(a))
    return cond(asarray(size) <= most, lambda x: list(kernel(x)), lambda x: list(otherwise(x)), a)


def spec(io: Io, name: str, team: int, team_bytes: int, exponent: int) -> KernelSpec:
    """A launch that gives each matrix of the operand a `team` of threads."""
    (a,), teams = io.call.operands, _teams(team)
    io.line(f"typedef {c_type(a.dtype)} T;")
    io.constants(TEAM=team, TEAMS=teams, TEAM_BYTES=_aligned(team_bytes), EXPONENT=exponent)
    io.constants(MAX_SWEEPS=MAX_SWEEPS, TOLERANCE=TOLERANCE)
    io.sizes(batch=a.shape[0], m=a.shape[1], n=a.shape[2])
    io.load("load", 0, a.shape)
    blocks, shared = dim.ceildiv(a.shape[0], teams), block_bytes(team, team_bytes)
    return io.spec(name, blocks, team * teams, header=f"linalg/{name}.cuh", shared_bytes=shared)
