"""Which matrices the one-sided Jacobi kernel takes whole, and how its threads lie over them."""

from collections.abc import Iterator
from dataclasses import dataclass

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.linalg import jacobi
from legato.backends.cuda.kernels.linalg.teams import Team
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.ops.core.apply import apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.linalg.jacobi import working_exponent
from legato.ops.linalg.qr import qr_p
from legato.ops.linalg.svd import left_factor, svd_by_rotations, svd_p, svdvals_p
from legato.ops.shape import views

NAME = "svd"
# A thread's most bytes of a column, and its most elements. It may have twice the bytes if it has
# none of V. Fewer shorten a round, and more threads then compute each rotation.
_COLUMN_BYTES, _ITEMS = 64, 16
# With one thread for a pair, thousands of small matrices leave an SM too few warps.
_MIN_LANES = 2
# Each needs up to 128 registers.
_MAX_TEAM = 512
# Gram-Schmidt completes a full U of up to so many rows, or twice the columns. More get a QR.
_COMPLETED_ROWS = 16

#: U, S and Vh, or S alone.
kernel_p = KernelOp(name=NAME)


@dataclass(frozen=True)
class _Layout:
    """For up to `rows` along the longer axis of `a`."""

    a: TensorType
    vectors: bool
    full: bool
    rows: int

    @property
    def columns(self) -> int:
        return max(int(min(self.rows, *(dim.bounds(x)[1] for x in self.a.shape[1:]))), 1)

    @property
    def lanes(self) -> int:
        items = min(_COLUMN_BYTES * (1 if self.vectors else 2) // self.a.dtype.itemsize, _ITEMS)
        return max(next_power_of_two(-(-self.rows // items)), _MIN_LANES if self.rows > 2 else 1)

    @property
    def team(self) -> Team:
        threads, itemsize = -(-self.columns // 2) * self.lanes, self.a.dtype.itemsize
        size, basis = (
            jacobi.team_of(threads, 0, itemsize).size,
            self.rows if self.full else self.columns,
        )
        items = -(-self.rows // self.lanes) + self.vectors * -(-self.columns // self.lanes)
        passed, u = size * (items if size > 32 else 1), self.rows | 1
        elements = max(passed, u * basis if self.vectors else u) + 2 * basis + self.rows
        needed = elements * itemsize + 5 * basis + 4 * (size // self.lanes + 1) + itemsize
        return jacobi.team_of(threads, needed, itemsize)

    def fits(self, target: Target) -> bool:
        return (
            self.lanes <= 32
            and self.team.size <= _MAX_TEAM
            and not (self.full and self.rows > max(_COMPLETED_ROWS, 2 * self.columns))
            and self.team.fits(target)
        )


def _largest(a: TensorType, vectors: bool, full: bool, target: Target) -> int | None:
    return jacobi.largest(
        dim.maximum(*a.shape[1:]), lambda n: _Layout(a, vectors, full, max(n, 1)).fits(target)
    )


def decompose(node: Node, target: Target) -> Decomposition | None:
    """For `svd_p` and `svdvals_p`."""
    type, vectors, full = node.inputs[0].type, node.op is svd_p, node.params.get("full", False)
    batch, m, n = type.shape
    params = {"full": full, "results": tuple(value.type for value in node.outputs)}

    def kernel(a: Array) -> list[Array]:
        return list(apply_many(kernel_p, [a], params))

    def of_triangle(a: Array) -> list[Array]:
        q, r = qr_p.many(a, complete=full)
        if not vectors:
            return [svdvals_p(r)]
        u, s, vh = svd_p.many(views.narrow(r, 1, 0, dim.minimum(m, n)), full=full)
        return [left_factor(q, u), s, vh]

    def otherwise(a: Array) -> list[Array]:
        factors = svd_by_rotations(a, full)
        return factors if vectors else [factors[1]]

    def takes_all(rows: Size) -> bool:
        most = _largest(TensorType((batch, rows, n), type.dtype), vectors, full, target)
        return most is not None and dim.at_least(most, dim.maximum(rows, n))

    if takes_all(m):
        return Decomposition(kernel)
    if takes_all(dim.minimum(m, n)):
        return Decomposition(of_triangle)
    if (most := _largest(type, vectors, full, target)) is None:
        return None
    return Decomposition(lambda a: jacobi.up_to(dim.maximum(m, n), most, kernel, otherwise, a))


def accept(node: Node, target: Target) -> Template | str:
    if node.op is not kernel_p:
        return "takes matrices whose factors fit in one block's registers and shared memory"
    return Template(NAME, reuse=(1,))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Io(job).call
    (a,), vectors, full = call.operands, len(call.results) > 1, dict(call.params)["full"]
    most = _largest(a, vectors, full, target)
    assert most is not None
    for rows, conditions in jacobi.buckets(dim.maximum(*a.shape[1:]), most):
        io, layout = Io(job), _Layout(a, vectors, full, max(rows, 1))
        io.constants(ROWS=layout.rows, COLUMNS=layout.columns, LANES=layout.lanes)
        io.constants(VECTORS=vectors, FULL=full)
        for number, name in enumerate(["left", "value", "right"] if vectors else ["value"]):
            io.store(call.results[number].shape, name=f"store_{name}", number=number)
        exponent = working_exponent(a.dtype) // 2
        spec = jacobi.spec(io, NAME, layout.team, exponent)
        spec.conditions += conditions
        yield spec
