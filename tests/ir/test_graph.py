import re
from dataclasses import replace

import pytest

import legato as lg
from legato.ir.graph import Node, TensorType
from legato.ir.verifier import verify


def program():
    function = lg.jit(lambda x, y: lg.exp(x) + y, device="reference")
    return function.compile(lg.Spec(["n"]), lg.Spec([3]))


def test_a_graph_prints_its_guards_types_and_lines():
    assert re.sub(r"  # test_graph.py:\d+, in <lambda>", "", str(program())).splitlines() == [
        "graph(%0: f32[n], %1: f32[3]):",
        "  require n - 3 == 0",
        "  %2: f32[n] = exp(%0)",
        "  %3: f32[3] = add(%2, %1)",
        "  return %3",
    ]


def test_the_verifier_finds_malformed_graphs():
    graph = program()._traced.graph
    first = graph.nodes[0]
    mistyped = Node(first.op, first.inputs, {}, [TensorType([2], lg.int8)], None)
    verify(graph)
    for nodes, problem in [
        (graph.nodes[::-1], "before it is defined"),
        (graph.nodes[:1], "never defined"),
        ((first, first), "listed twice"),
        ((mistyped,), r"recorded as \[i8\[2\]\]"),
    ]:
        with pytest.raises(lg.CompileError, match=problem):
            verify(replace(graph, nodes=nodes))
