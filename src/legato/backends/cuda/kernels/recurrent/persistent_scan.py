"""Which scans become one kernel with resident weights, and its variants by the batch's size."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.kernels.recurrent import scan_layout
from legato.backends.cuda.kernels.recurrent.scan_codegen import ScanIo, rows_run
from legato.backends.cuda.kernels.recurrent.scan_layout import CellShape, Layout
from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition, Template
from legato.compiler.fusion.tasks import Job, TemplateCall
from legato.compiler.recurrence.cell import NotACellError
from legato.compiler.recurrence.persistent_scan import Recurrence, ScanAsCell
from legato.ir import dim
from legato.ir.graph import Node
from legato.ops.control.scan import scan_p
from legato.ops.linalg.matmul import matmul_p

NAME = "persistent_scan"
# Fewer steps do not pay for loading the weights into each block.
_MIN_STEPS = 4
# A dynamic batch gets the layouts that suit these sizes. Each costs a compile.
_BATCHES = (4, 24, 64, 512)
# A step in a CUDA graph takes about so many cycles for each matmul and the kernels around it. An
# SM does so many multiply-adds in a cycle of a large GEMM, by the itemsize.
_GRAPH_CYCLES = 14000
_GEMM_RATES = {2: 1000, 4: 100}
# What is fused into a sequence's load lengthens each step, and so counts as if it were repeated.
_SEQUENCE_REUSE = 4


def _accept_scan(node: Node, target: Target) -> Decomposition | str:
    """A scan with no matmul gets no reason, as no kernel was to be expected."""
    if not any(inner.op is matmul_p for inner in node.params["body"].all_nodes()):
        return ""
    if dim.at_least(_MIN_STEPS - 1, node.params["length"]):
        return "is slower for so few steps"
    try:
        scan = ScanAsCell(node)
    except NotACellError as reason:
        return str(reason)
    return _obstacle([scan.recurrence], target) or Decomposition(scan)


def accept(node: Node, target: Target) -> Template | Decomposition | str:
    """A `scan` decomposes to what leaves its loop, and the op that this template serves."""
    if node.op is scan_p:
        return _accept_scan(node, target)
    recurrences = node.params["recurrences"]
    reuse = (
        _SEQUENCE_REUSE if n is not None and 0 <= n - x.carried < x.sliced else 1
        for x in recurrences
        for n in (*x.inputs, *[None] * len(x.cell.matmuls))
    )
    return _obstacle(recurrences, target) or Template(NAME, tuple(reuse), persistent=True)


def _obstacle(recurrences: Sequence[Recurrence], target: Target) -> str:
    cell, batch = CellShape.of(*(x.cell for x in recurrences)), recurrences[0].cell.row.extent
    if cell is None or not all(dim.same(x.cell.row.extent, batch) for x in recurrences):
        return "pairs only cells that are alike"
    least, copies = max(int(dim.bounds(batch)[0]), 1), len(recurrences)
    layout = scan_layout.choose(cell, least, copies, target)
    if layout is None:
        return "has no room on the SMs for the weights and the state"
    each = least * cell.width**2 / target.sm_count
    graph = sum(
        _GRAPH_CYCLES + each * x.inputs * x.outputs / _GEMM_RATES[x.itemsize] for x in cell.matmuls
    )
    if layout.cycles(least, copies, target) > copies * graph:
        return "is slower than a GEMM for each step, for so large a batch"
    return ""


def specs(job: Job, target: Target) -> Iterator[KernelSpec]:
    assert isinstance(job.work, TemplateCall)
    recurrences = dict(job.work.params)["recurrences"]
    cell, batch = CellShape.of(*(x.cell for x in recurrences)), recurrences[0].cell.row.extent
    least, most = (max(x, 1) for x in dim.bounds(batch))
    # By layout, the largest batch that it is for.
    layouts: dict[Layout, int] = {}
    for size in sorted({int(min(max(x, least), most)) for x in _BATCHES}):
        layout = scan_layout.choose(cell, size, len(recurrences), target)
        assert layout
        layouts[layout] = size
    ordered = sorted(layouts, key=layouts.__getitem__)
    for layout in ordered:
        spec = _spec(job, layout, recurrences, target)
        if layout is not ordered[-1]:
            spec.conditions.append(
                _reach(layout, layouts[layout], len(recurrences), target) - batch
            )
        yield spec


def _reach(layout: Layout, batch: int, copies: int, target: Target) -> int:
    """The largest batch that takes no more waves than `batch` does."""
    wave = max(layout.groups(target) // copies, 1) * layout.rows
    return math.ceil(batch / wave) * wave


def _spec(
    job: Job, layout: Layout, recurrences: Sequence[Recurrence], target: Target
) -> KernelSpec:
    copies, rows = len(recurrences), functools.reduce(dim.maximum, map(rows_run, recurrences))
    groups, most = dim.ceildiv(rows, layout.rows), layout.groups(target) // copies
    if layout.is_cooperative:
        groups = dim.minimum(groups, most)
    io = ScanIo(job, layout, groups)
    spec = io.spec(
        NAME,
        groups * copies * layout.blocks,
        layout.threads,
        header="recurrent/persistent_scan.cuh",
        cluster=layout.blocks if layout.is_clustered else 1,
        shared_bytes=io.memory.shared_bytes,
        min_blocks_per_sm=1,
    )
    workspace = groups * copies * io.memory.workspace_bytes
    return replace(spec, cooperative=layout.is_cooperative, workspace_bytes=workspace)
