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
# What each team's shared memory is a multiple of, and the bytes of all the banks.
_ALIGNMENT, _BANK_BYTES = 16, 128


def team_of(threads: int) -> int:
    """A part of a warp, or whole warps."""
    return next_power_of_two(threads) if threads <= 32 else -(-threads // 32) * 32


def block_bytes(team: int, team_bytes: int, itemsize: int) -> int:
    return _teams(team) * _pitch(team, team_bytes, itemsize)


def _teams(team: int) -> int:
    return _THREADS // team if team <= 32 else 1


def _pitch(team: int, team_bytes: int, itemsize: int) -> int:
    """An odd multiple of what a team reads at once, so that a warp's teams use different banks."""
    unit = min(max(team * itemsize, _ALIGNMENT), _BANK_BYTES)
    return (-(-team_bytes // unit) | 1) * unit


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
    pitch = _pitch(team, team_bytes, a.dtype.itemsize)
    io.line(f"typedef {c_type(a.dtype)} T;")
    io.constants(TEAM=team, TEAMS=teams, TEAM_BYTES=pitch, EXPONENT=exponent)
    io.constants(MAX_SWEEPS=MAX_SWEEPS, TOLERANCE=TOLERANCE)
    io.sizes(batch=a.shape[0], m=a.shape[1], n=a.shape[2])
    io.load("load", 0, a.shape)
    blocks, shared = dim.ceildiv(a.shape[0], teams), teams * pitch
    return io.spec(name, blocks, team * teams, header=f"linalg/{name}.cuh", shared_bytes=shared)
