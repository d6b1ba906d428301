"""Moving out of a `scan` all but its recurrence."""

import pytest

import legato as lg
from legato.compiler.passes.select import expand
from legato.compiler.passes.simplify import simplify
from legato.compiler.recurrence.code_motion import Fission, split_matmuls
from legato.ops.control.scan import scan_p
from legato.ops.core.apply import apply_many
from legato.ops.core.tracing import inline, interpret, repeat, subgraph, types_of
from legato.ops.linalg.matmul import matmul_p
from tests import cells
from tests.support import assert_close

CELLS = [cell for cell in map(cells.draw, range(60)) if cell.batch < 10 and cell.width <= 64]


def with_fission(graph, arrays, steps):
    """The results of `graph`, with each scan in its parts. `steps` gains what stays in a loop."""

    def run(node, operands):
        if node.op is not scan_p:
            return repeat(node, operands)
        carried = node.params["carried"]
        body = simplify(expand(node.params["body"], lambda inner: inner.op is matmul_p))
        parts = Fission(split_matmuls(body, carried), carried, node.params["sliced"])
        steps.append(parts.step)
        stacks, kept = parts.start(operands, node.params["length"]), len(parts.kept)
        inputs = [operands[n] for n in parts.kept]
        inputs += [stacks.get(value).array for value in parts.step.inputs[kept:]]
        step = subgraph(lambda *given: inline(parts.step, given), types_of(parts.step.inputs))
        params = {**node.params, "body": step, "carried": kept, "sliced": parts.sliced}
        return parts.finish(stacks, operands, apply_many(scan_p, inputs, params))

    return interpret(graph, arrays, run)


@pytest.mark.parametrize("cell", CELLS, ids=str)
def test_results_stay_and_only_matmuls_by_fixed_weights_are_left_in_the_loop(cell):
    leaves, steps = lg.tree.leaves(cell.operands()), []

    def flat(*arrays):
        rest = iter(arrays)
        return lg.tree.leaves(cell(*lg.tree.map(lambda _: next(rest), cell.operands())))

    whole = lg.jit(flat, device="reference").compile(*leaves)
    graph = whole._traced.graph
    found = lg.jit(lambda *arrays: with_fission(graph, arrays, steps), device="reference")(*leaves)
    assert_close(found, whole(*leaves), 1e-5 if cell.dtype == lg.float32 else 5e-2)
    for step in steps:
        matmuls = [node for node in step.nodes if node.op is matmul_p]
        assert matmuls and all(set(node.inputs) & set(step.inputs) for node in matmuls)
        assert all(cells.FEATURES not in node.inputs[0].type.shape for node in matmuls)
