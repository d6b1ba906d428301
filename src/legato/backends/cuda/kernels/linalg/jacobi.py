"""What the kernels of `eigh` and the SVD share: their teams of threads, and their dynamic sizes."""

from collections.abc import Callable, Iterator, Sequence

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.linalg.teams import Team
from legato.ir import dim
from legato.ir.dim import Size
from legato.ops.control.while_cond import cond
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray
from legato.ops.linalg.jacobi import MAX_SWEEPS, TOLERANCE

# A dynamic size gets a variant for each of these. More waste less on padding, and compile longer.
_BUCKETS = (4, 8, 16, 32, 48, 64)
# What each team's shared memory is a multiple of.
_ALIGNMENT = 16


def team_of(threads: int, needed_bytes: int, itemsize: int) -> Team:
    """A part of a warp, or whole warps."""
    size = next_power_of_two(threads) if threads <= 32 else -(-threads // 32) * 32
    return Team(size, 1, needed_bytes, max(itemsize, _ALIGNMENT // size))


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


def spec(io: Io, name: str, team: Team, exponent: int) -> KernelSpec:
    """A launch that gives each matrix a team, which scales its largest entry to `exponent`."""
    batch, m, n = io.call.operands[0].shape
    io.constants(TEAM=team.size, EXPONENT=exponent, MAX_SWEEPS=MAX_SWEEPS, TOLERANCE=TOLERANCE)
    io.sizes(m=m, n=n)
    return team.spec(io, name, f"linalg/{name}.cuh", batch)
