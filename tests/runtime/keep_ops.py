"""`python -m tests.runtime.keep_ops NAME` saves a use of each op that no kept file has yet.

It writes `tests/data/NAME.legato`, and its inputs and results in `NAME.safetensors`. A file that
was released is never made again.
"""

import math
import sys

import numpy as np

import legato as lg
from legato.compiler.passes.select import expand
from legato.ops.core.definition import REGISTRY
from legato.ops.core.tracing import inline, stage, types_of
from tests.ops.test_samples import draw
from tests.support import ROOT

DATA = ROOT / "tests" / "data"


def ops_in(graph):
    return {node.op for node in graph.all_nodes()}


def kept_ops():
    programs = (lg.load(path, device="reference") for path in DATA.glob("*.legato"))
    return set().union(*(ops_in(program._traced.graph) for program in programs))


def use(op, sample, inputs):
    """The sample's results, by way of a graph that is expanded until it holds `op` itself."""
    graph, _ = stage(lambda *xs: lg.tree.leaves(sample.function(*xs)), types_of(inputs))
    if op not in ops_in(graph):
        graph = expand(graph, lambda node: node.op is op or hasattr(node.op, "infer"))
    return inline(graph, inputs)


def main(name):
    chosen, random = [], np.random.default_rng(0)
    covered = kept_ops() | {op for op in REGISTRY.values() if op.transparent}
    for op in reversed(REGISTRY.values()):
        for sample in sorted(op.samples, key=lambda s: sum(math.prod(x.shape) for x in s.inputs)):
            if op not in covered:
                inputs = [draw(given, random) for given in sample.inputs]
                function = lg.jit(lambda xs, op=op, sample=sample: use(op, sample, xs))
                found = ops_in(function.compile(inputs)._traced.graph.pruned())
                chosen += [(op, sample, inputs)] * (op in found)
                covered |= found if op in found else set()

    def uses(inputs):
        return [use(op, sample, xs) for (op, sample, _), xs in zip(chosen, inputs, strict=True)]

    inputs = [inputs for _, _, inputs in chosen]
    program = lg.jit(uses).compile(inputs)
    program.save(DATA / f"{name}.legato")
    lg.save_arrays(DATA / f"{name}.safetensors", (inputs, program(inputs)))


if __name__ == "__main__":
    with lg.default_device("reference"):
        main(sys.argv[1])
