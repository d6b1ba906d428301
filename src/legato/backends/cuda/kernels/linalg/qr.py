"""QR of matrices with few columns: in shared memory or, if they may be too tall, in a workspace."""

from collections.abc import Iterator

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, next_power_of_two
from legato.backends.cuda.kernels.linalg.teams import Team
from legato.backends.cuda.target import MAX_THREADS, Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim
from legato.ir.dim import Size
from legato.ir.dtypes import DType
from legato.ir.graph import Node, TensorType
from legato.ops.core.apply import apply_many
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp
from legato.ops.linalg.matrices import MAX_SMALL

# A thread's share of a column, while a block has threads enough. With more, less of a step goes to
# its reductions, and the step takes longer.
_ROWS_PER_THREAD = 16
_MAX_GROUPS, _MAX_THREADS = 32, MAX_THREADS // 2
# The heights that a dynamic one chooses from, with the greatest that fits in shared memory.
_DYNAMIC_HEIGHTS = (16, 128, 512)
# A thread's sum of more terms is compensated.
_MAX_PLAIN_TERMS = 32
# A block streams a matrix of this many elements in about the time of the composite's launches for
# one column. Fixed ones that are larger are left to the composite, unless they fill the device.
_MAX_LONE_ELEMENTS = 1 << 16

#: Q, R and a workspace, which is empty while a matrix fits in shared memory.
householder_p = KernelOp(name="householder")


def _team(height: int | None, columns: int, dtype: DType) -> tuple[Team, int]:
    """And the pitch of a column in shared memory. With no `height` that is 0, for a workspace."""
    groups = min(next_power_of_two(columns), _MAX_GROUPS)
    if height is None:
        groups = max(groups // 4, 1)
        return Team(_MAX_THREADS // groups, groups, columns * dtype.itemsize, dtype.itemsize), 0
    rows = min(next_power_of_two(-(-height // _ROWS_PER_THREAD)), _MAX_THREADS // groups)
    # An odd multiple of a group's threads keeps neighbouring groups in different banks.
    run = min(rows, 16)
    pitch = (-(-height // run) | 1) * run
    return Team(rows, groups, (pitch + 1) * columns * dtype.itemsize, dtype.itemsize), pitch


def _columns(n: Size, kept: Size) -> float:
    """The most that a matrix, or its Q, may have."""
    return max(dim.bounds(n)[1], dim.bounds(kept)[1])


def _tallest(m: Size, columns: int, dtype: DType, target: Target) -> int:
    """The greatest height, up to that of `m`, that a kernel keeps in shared memory."""
    height = int(min(dim.bounds(m)[1], target.smem_per_block // (columns * dtype.itemsize)))
    while not _team(height, columns, dtype)[0].fits(target):
        height -= max(height // 64, 1)
    return height


def decline(node: Node, target: Target) -> str:
    """Why `decompose` does not serve the node, if it does not."""
    a, (q, _) = node.inputs[0].type, (value.type for value in node.outputs)
    batch, m, n = a.shape
    if not (_columns(n, q.shape[2]) <= MAX_SMALL and min(dim.bounds(x)[1] for x in (m, n)) > 0):
        return f"takes rows, and Q's, that are known to have from 1 to {MAX_SMALL} elements"
    if dim.at_least(m * n, _MAX_LONE_ELEMENTS) and dim.at_least(m * n, batch * _MAX_LONE_ELEMENTS):
        return "would leave most SMs idle for so few and such tall matrices"
    return ""


def decompose(node: Node, target: Target) -> Decomposition | None:
    if decline(node, target):
        return None
    q, r = (value.type for value in node.outputs)
    (batch, m, kept), n = q.shape, r.shape[2]
    tallest = _tallest(m, int(_columns(n, kept)), q.dtype, target)
    is_taller = dim.minimum(dim.floordiv(m, tallest + 1), 1)
    workspace = TensorType((batch * m * dim.maximum(n, kept) * is_taller,), q.dtype)

    def launch(a: Array) -> list[Array]:
        return list(apply_many(householder_p, [a], {"results": (q, r, workspace)})[:2])

    return Decomposition(launch)


def accept(node: Node, target: Target) -> Template:
    return Template(householder_p.name, reuse=(1,))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    q, r, _ = Io(job).call.results
    (batch, m, kept), n = q.shape, r.shape[2]
    columns = int(_columns(n, kept))
    tallest = _tallest(m, columns, q.dtype, target)
    for height in (*(x for x in _DYNAMIC_HEIGHTS if x < tallest), tallest, None):
        if height is not None and dim.at_least(m, height + 1):
            continue
        io, (team, pitch) = Io(job), _team(height, columns, q.dtype)
        is_long = height is None or height > _MAX_PLAIN_TERMS * team.row_threads
        io.constants(PITCH=pitch, MAX_COUNT=columns, LONG=is_long)
        io.sizes(m=m, n=n, kept=kept)
        io.store(r.shape, name="store_r", number=1)
        # Nothing reads the workspace, so nothing is fused into its one store.
        (store,) = io.call.stores[2]
        io.line(f"LG_FN auto workspace() const {{ return {store.slot.name}; }}")
        spec = team.spec(io, householder_p.name, "linalg/qr.cuh", batch)
        spec.conditions += [] if height is None else [height - m]
        yield spec
