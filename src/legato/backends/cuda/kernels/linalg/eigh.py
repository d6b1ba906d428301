"""How the threads of the two-sided Jacobi kernel lie over a Hermitian matrix."""

from collections.abc import Iterator
from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.linalg import jacobi
from legato.backends.cuda.kernels.linalg.teams import Team
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job
from legato.ir.graph import Node, TensorType
from legato.ops.core.apply import apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.linalg.eigh import eigh_by_rotations
from legato.ops.linalg.jacobi import working_exponent

NAME = "eigh"
# A thread's most pairs of elements of the eigenvectors. Fewer take more threads and more shuffles.
# It has twice as many where a warp has too few threads for the rows, if registers allow.
_PAIRS = 8
# Its share of the 2x2 blocks where there are no eigenvectors. Fewer shorten a round, and leave more
# threads idle while the rotations are found. A large matrix has only so many threads.
_BLOCKS, _MAX_THREADS = 1, 512
# The eigenvectors and half the matrix are in one block's registers.
_MAX_SIZE, _MAX_BYTES = 128, 80 << 10

kernel_p = KernelOp(name=NAME)


@dataclass(frozen=True)
class _Layout:
    pairs: int
    split: int
    team: Team

    @staticmethod
    def of(n: int, itemsize: int, vectors: bool) -> "_Layout":
        pairs = max(-(-n // 2), 1)
        held = _PAIRS * (2 if n > 32 and itemsize <= 8 else 1)
        split = next_power_of_two(-(-pairs // held)) if vectors else 1
        pairs = -(-pairs // split) * split
        blocks = pairs * (pairs - 1) // 2
        threads = n * split if vectors else min(-(-blocks // _BLOCKS), _MAX_THREADS)
        size = (4 * blocks + 9 * pairs + 2 * split) * itemsize + 8 * pairs + 4
        return _Layout(pairs, split, jacobi.team_of(max(threads, pairs), size, itemsize))


def _largest(a: TensorType) -> int | None:
    return jacobi.largest(
        a.shape[1], lambda n: n <= _MAX_SIZE and n * n * a.dtype.itemsize <= _MAX_BYTES
    )


def decompose(node: Node, target: Target) -> Decomposition | None:
    """For `eigh_p`."""
    if (most := _largest(node.inputs[0].type)) is None:
        return None
    results = tuple(value.type for value in node.outputs)

    def kernel(a: Array) -> list[Array]:
        return list(apply_many(kernel_p, [a], {"results": results}))

    def otherwise(a: Array) -> list[Array]:
        return eigh_by_rotations(a)[: len(results)]

    return Decomposition(lambda a: jacobi.up_to(a.shape[1], most, kernel, otherwise, a))


def accept(node: Node, target: Target) -> Template | str:
    if _largest(node.inputs[0].type) is None:
        return f"takes matrices of up to {_MAX_SIZE} rows and {_MAX_BYTES >> 10} KiB"
    return Template(NAME, reuse=(1,))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    (a,), (_, *vectors) = Io(job).call.operands, Io(job).call.results
    most = _largest(a)
    assert most is not None
    for n, conditions in jacobi.buckets(a.shape[1], most):
        io, layout = Io(job), _Layout.of(n, a.dtype.itemsize, bool(vectors))
        io.constants(PAIRS=layout.pairs, SPLIT=layout.split, VECTORS=bool(vectors))
        if vectors:
            io.store(a.shape, name="store_vector", number=1)
        spec = jacobi.spec(io, NAME, layout.team, working_exponent(a.dtype))
        spec.conditions += conditions
        yield spec
