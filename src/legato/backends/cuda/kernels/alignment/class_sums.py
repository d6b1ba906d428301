"""The chance of each class in each frame, from that of each of CTC's states."""

from collections.abc import Iterator

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import TensorType
from legato.loops.printer import c_type
from legato.ops.core.apply import apply
from legato.ops.core.array import Array
from legato.ops.core.conversion import asarray, astype
from legato.ops.core.definition import KernelOp
from legato.ops.core.markers import stored
from legato.ops.indexing.gather import along, gather
from legato.ops.indexing.scatter import scatter
from legato.ops.nn.alignment.ctc import Trellis
from legato.ops.pointwise.logic import where
from legato.ops.reduce.reductions import reduce
from legato.ops.shape.creation import arange
from legato.ops.shape.views import broadcast_to

_WARPS = 4
# The columns whose loads a thread has in flight. More take registers.
_ITEMS = 4
# From this many labels, the rows that are being gathered from no longer stay in the caches.
_MIN_STAGED = 512
# More stage longer rows, and leave an SM fewer warps.
_MAX_STAGED_BYTES = 64 << 10

class_sums_p = KernelOp(name="class_sums")


def class_chances(trellis: Trellis, posteriors: Array, classes: Size) -> Array:
    """[batch, frames, classes], as a gather, which fuses into a reader such as a log-softmax's."""
    (batch, frames, _), targets = posteriors.shape, trellis.targets
    width = targets.shape[1]
    places = arange(width, dtype=dtypes.int32)
    # Counting sorts in one launch. It is quadratic in the labels, as the trellis is already.
    own, others = targets[..., None], targets[:, None]
    precedes = where(places < places[:, None], others <= own, others < own)
    ranks = reduce("sum", astype(precedes, dtypes.int32), 2)
    order = stored(reduce("max", where(ranks[:, None] == places[:, None], places, 0), 2))
    # Where the sum of each class is, or -1.
    ends = where(arange(classes) == trellis.blank, asarray(width, dtypes.int32), -1)
    ends = broadcast_to(ends, (batch, classes))
    ends = scatter("max", ends, ranks, [along(0, batch, 2), targets], (0, 1))

    type = TensorType((batch, frames, width + 1), posteriors.dtype)
    given = posteriors[..., ::2], posteriors[..., 1::2], targets, order
    sums = apply(class_sums_p, *given, results=(type,))
    return gather(sums, [along(0, batch, 3), along(1, frames, 3), ends[:, None]], raw=True)


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    sums = Io(job).call.result
    width = sums.shape[2] - 1
    room = min(target.smem_per_block, _MAX_STAGED_BYTES) // (_WARPS * sums.dtype.itemsize)
    staged = int(min(dim.bounds(width)[1], room))
    spec = _spec(Io(job), staged)
    spec.conditions += [width - _MIN_STAGED, staged - width]
    yield spec
    yield _spec(Io(job), 0)


def _spec(io: Io, staged: int) -> KernelSpec:
    sums = io.call.result
    batch, frames, columns = sums.shape
    for number, name in enumerate(("blanks", "labels", "classes", "order")):
        io.load(f"load_{name}", number, io.call.operands[number].shape)
    io.store(sums.shape)
    io.line(f"typedef {c_type(sums.dtype)} Real;")
    items = -(-int(min(dim.bounds(columns)[1], 32 * _ITEMS)) // 32)
    io.constants(WARPS=_WARPS, ITEMS=items, STAGED=staged)
    io.sizes(lines=batch * frames, frames=frames, width=columns - 1)
    return io.spec(
        class_sums_p.name,
        dim.ceildiv(batch * frames, _WARPS),
        32 * _WARPS,
        header="alignment/class_sums.cuh",
        shared_bytes=_WARPS * staged * sums.dtype.itemsize,
    )
