"""The launch that sweeps each row's lattice, and how its warps lie over the columns."""

from collections.abc import Iterator, Mapping

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec, floor_power_of_two
from legato.backends.cuda.kernels.recurrent.named_operands import launch
from legato.backends.cuda.target import Target
from legato.compiler.backend import Template
from legato.compiler.fusion.tasks import Job
from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.graph import Node, TensorType
from legato.loops.printer import c_type
from legato.ops.core.array import Array
from legato.ops.core.definition import KernelOp

#: The steps between barriers, whose arcs are loaded while the chunk before runs. More hide more
#: latency, but take registers, and each warp starts that many steps after its neighbour. Ratios
#: grow for as long, and lose digits.
CHUNK = 8
#: How far before and beyond its frames a sweep loads CTC's arcs.
MARGIN = CHUNK + 1
#: Columns that lie side by side along an anti-diagonal of the transducer's lattice: a power of two.
#: More make wider accesses, and take as many spare rows.
SKEW = 8
# A block with this many warps keeps an SM's special function units busy. Only one whose width is
# fixed has more, where they save a strip.
_WARPS = 8
# On an SM. More would leave a thread too few registers for float32 arcs.
_MAX_WARPS = 16
# A cluster's barrier is slow, so it pays only from this many columns.
_CLUSTER_COLUMNS = 512
# The float64 that a `Weight` takes.
_VALUE_WORDS = 2
# A row of a table is whole sectors of float64.
_SECTOR = 4

ctc_p, rnnt_p, viterbi_p = OPS = [KernelOp(name=f"{x}_sweep") for x in ("ctc", "rnnt", "viterbi")]


def table_columns(width: Size) -> Size:
    """For `width` labels: one column for each, a last one and a spare one."""
    return dim.ceildiv(width + 2, _SECTOR) * _SECTOR


def sweep(
    op: KernelOp, operands: Mapping[str, Array], steps: Size, table: TensorType | None
) -> list[Array]:
    """Each row's log-likelihood or, by Viterbi's algorithm, its last state; and the `table`.

    `operands` have `frames` and `labels`, and start with the arcs. Those must be `stored`, since
    arithmetic on them would wait for loads that are meant to run ahead. The table's first axis has
    each row's directions. What lies outside a row's lattice is left as it was.
    """
    batch = operands["frames"].shape[0]
    lines = table.shape[0] if table else batch
    total = TensorType((batch,), dtypes.int32 if op is viterbi_p else dtypes.float64)
    edge = TensorType((lines, CHUNK + steps, _VALUE_WORDS), dtypes.float64)
    return list(launch(op, operands, [edge, total, *([table] if table else [])])[1:])


def accept(node: Node, target: Target) -> Template:
    return Template(node.op.name, reuse=(1,) * len(node.inputs))


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    call = Io(job).call
    columns, lines = call.operands[0].shape[-1], call.results[0].shape[0]
    most = int(min(dim.bounds(columns)[1], 1 << 30))
    is_fixed, warps = isinstance(columns, int), -(-most // 32)
    limit = _MAX_WARPS if is_fixed and call.operands[0].dtype == dtypes.float32 else _WARPS
    # Clusters that must wait for each other's SMs gain nothing.
    fitting = target.sm_count // int(max(dim.bounds(lines)[0], 1))
    cluster = min(target.max_cluster, floor_power_of_two(fitting))
    if cluster > 1 and most > _CLUSTER_COLUMNS:
        spec = _spec(Io(job), target, _evenly(-(-warps // cluster), limit), cluster)
        spec.conditions += [columns - _CLUSTER_COLUMNS - 1]
        spec.conditions += [] if isinstance(lines, int) else [2 * target.sm_count - lines * cluster]
        yield spec
    yield _spec(Io(job), target, _evenly(warps, limit), 1)


def _evenly(warps: int, limit: int) -> int:
    """Those of each of the fewest equal strips."""
    return -(-warps // -(-warps // limit))


def _spec(io: Io, target: Target, warps: int, cluster: int) -> KernelSpec:
    name, arcs, (edge, total, *tables) = io.call.template.name, io.call.operands[0], io.call.results
    is_viterbi = name == viterbi_p.name
    for number, operand in enumerate(dict(io.call.params)["names"]):
        io.load(f"load_{operand}", number, io.call.operands[number].shape)
    io.store(total.shape, name="store_total", number=1)
    for table in tables:
        io.store(table.shape, name="store_table", number=2, width=4 * is_viterbi)
    # Nothing else reads the edge, so nothing is fused into its store.
    buffer, pitch = io.call.stores[0][0].slot.name, io.index(dim.product(edge.shape[1:]))
    io.line(f"LG_FN f64* edge(idx line) const {{ return {buffer} + line * ({pitch}); }}")
    io.line(f"typedef {c_type(arcs.dtype)} Real;")
    io.constants(CHUNK=CHUNK, MARGIN=MARGIN, SKEW=SKEW, WARPS=warps, CLUSTER=cluster)
    io.constants(HAS_RATIOS=not is_viterbi)
    io.constants(DIRECTIONS=2 if tables and not is_viterbi else 1)
    io.sizes(width=arcs.shape[-1] - 1)
    blocks = edge.shape[0] * cluster
    # Blocks that could share an SM may be put on one while others are idle.
    is_packed = arcs.dtype == dtypes.float32 and not dim.at_least(target.sm_count, blocks)
    return io.spec(
        name,
        blocks,
        32 * warps,
        header=f"alignment/{name.removesuffix('_sweep')}.cuh",
        cluster=cluster,
        min_blocks_per_sm=_MAX_WARPS // warps if is_packed else 1,
        shared_bytes=2 * (warps + 1) * CHUNK * 8 * _VALUE_WORDS,
    )
