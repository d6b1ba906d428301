"""The compiler, from end to end."""

from collections.abc import Container

from legato.compiler.backend import Backend
from legato.compiler.fusion.build_tasks import fuse_into_tasks
from legato.compiler.memory.arena import plan_stacking
from legato.compiler.memory.buffer_assignment import Assigner
from legato.compiler.passes.channels_last import choose_layouts
from legato.compiler.passes.copied_scatters import mark_copied_scatters
from legato.compiler.passes.early_checks import check_early
from legato.compiler.passes.expert_fusion import fuse_experts, fuse_routers
from legato.compiler.passes.fold_batch_norm import fold_batch_norms
from legato.compiler.passes.fold_transposes import fold_transposes
from legato.compiler.passes.fused_gemms import align_gemm_operands, choose_gemms, round_in_matmuls
from legato.compiler.passes.gemm_epilogues import fuse_gemm_epilogues
from legato.compiler.passes.guarded_updates import can_guard, guard_updates, marked_results
from legato.compiler.passes.hoist_broadcasts import hoist_broadcasts
from legato.compiler.passes.horizontal_fusion import (
    NORMS,
    join_fused_gemms,
    join_gemms,
    merge_projections,
)
from legato.compiler.passes.matmul_as_conv import convolve_matmuls
from legato.compiler.passes.scaled_gemms import join_scaled_gemms
from legato.compiler.passes.select import select_kernels
from legato.compiler.passes.shared_tables import store_shared_tables
from legato.compiler.passes.simplify import remove_fences, simplify
from legato.compiler.passes.weight_prepack import split_off_prepacking
from legato.compiler.plan import Plan
from legato.compiler.recurrence.persistent_scan import pair_scans
from legato.ir.graph import Graph
from legato.ir.verifier import verify
from legato.ops.linalg.grouped_matmul import grouped_gemm_p


def optimize(
    graph: Graph, backend: Backend, declined: list[str], donated: Container[int] = ()
) -> Graph:
    """The graph that fusion sees: only ops that fuse, or that `backend` has a kernel for."""
    graph = fuse_routers(fold_batch_norms(graph), backend)
    graph = select_kernels(graph, backend, declined, {*NORMS, grouped_gemm_p})
    if any(node.op is grouped_gemm_p for node in graph.all_nodes()):
        graph = select_kernels(fuse_experts(simplify(graph), backend), backend, declined, NORMS)
    if (hoisted := hoist_broadcasts(graph)) is not graph:
        # A matmul with other sizes may have another kernel, or none.
        graph = select_kernels(hoisted, backend, [], NORMS)
    graph = pair_scans(graph, backend)
    graph = choose_layouts(convolve_matmuls(graph, backend), backend)
    graph = merge_projections(round_in_matmuls(simplify(graph)), backend)
    if any(node.op in NORMS for node in graph.all_nodes()):
        graph = simplify(select_kernels(graph, backend, declined))
    graph = choose_gemms(fold_transposes(graph, backend), backend, donated)
    graph = join_scaled_gemms(fuse_gemm_epilogues(graph, backend), backend)
    graph = join_fused_gemms(join_gemms(graph, backend), backend)
    graph = check_early(store_shared_tables(remove_fences(simplify(graph))))
    graph = align_gemm_operands(graph)
    verify(graph)
    return graph


def build_plan(graph: Graph, backend: Backend, donated: Container[int] = ()) -> Plan:
    """The plan for `graph`, which may overwrite the inputs numbered in `donated`."""
    declined: list[str] = []
    marked = {new: old for new, old in marked_results(graph).items() if old in donated}
    graph = optimize(mark_copied_scatters(graph, donated), backend, declined, donated)
    if marked and not can_guard(graph):
        donated = {n for n in range(len(graph.inputs)) if n in donated} - {*marked.values()}
    else:
        graph = guard_updates(graph, marked)
    graph, prepacking = split_off_prepacking(graph)
    assigner = Assigner(backend)
    inputs, steps, outputs = assigner.program(
        fuse_into_tasks(graph, backend, donated=donated), donated
    )
    constants = {buffer: data for data, buffer in assigner.constants.items()}
    steps = list(backend.merge_loops(steps, declined))
    stacking = plan_stacking(steps)
    return Plan(
        tuple(inputs),
        tuple(outputs),
        constants,
        tuple(steps),
        stacking,
        prepacking,
        tuple(declined),
    )
