"""Launches run side by side only where that cannot change a result."""

import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import legato as lg
from legato.compiler.schedule.dependencies import Footprint, in_branches, prerequisites
from tests.support import assert_close, normal

SPANS = st.lists(
    st.builds(lambda a, n: range(a, a + n), st.integers(0, 40), st.integers(0, 8)), max_size=2
)


def overlap(first, second):
    return any(set(a) & set(b) for a in first for b in second)


def closure(edges):
    reach = []
    for earlier in edges:
        reach.append(set(earlier).union(*(reach[n] for n in earlier)))
    return reach


@given(st.lists(st.builds(Footprint, SPANS, SPANS), max_size=12))
def test_the_order_is_exactly_that_of_the_conflicts(footprints):
    conflicts = [
        [
            n
            for n, a in enumerate(footprints[:later])
            if overlap(a.writes, [*b.reads, *b.writes]) or overlap(a.reads, b.writes)
        ]
        for later, b in enumerate(footprints)
    ]
    order = prerequisites(footprints)
    reach = closure(order)
    assert reach == closure(conflicts)
    assert not any(a in reach[b] for direct in order for a, b in itertools.permutations(direct, 2))
    branched = closure(in_branches(footprints, [1] * len(footprints), 2)[0])
    assert all(map(set.issubset, reach, branched))
    for a, b, c in itertools.combinations(range(len(footprints)), 3):
        assert a in branched[b] or a in branched[c] or b in branched[c]


def test_side_work_stays_out_of_the_longest_chain():
    chain, sides = Footprint([], [range(1)]), [Footprint([], [range(n, n + 1)]) for n in (1, 2)]
    assert in_branches([chain, *sides, chain], [10, 1, 1, 10], 2) == ([(), (), (1,), (0,)], 20)


def test_a_graph_with_many_branches_is_right_every_time(gpu):
    def branch(xp, x, w):
        return xp.tanh(xp.tanh(x @ w) @ w.T) * x

    x, weights = normal(512, 256), [normal(256, 256, seed=n) / 16 for n in range(60)]
    program = lg.jit(
        lambda xs, weights: [branch(lg, x, w) for x, w in zip(xs, weights, strict=True)],
        donate_argnames="xs",
    )
    wanted = [branch(np, x, w) for w in weights]
    for _ in range(5):
        assert_close(program([lg.asarray(x) for _ in weights], weights), wanted, 1e-4)
