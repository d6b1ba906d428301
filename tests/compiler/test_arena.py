import pytest

import legato as lg
from legato.backends.cpu.backend import CpuBackend
from legato.compiler.fusion.tasks import Origin
from legato.compiler.memory.arena import check_stacking, lay_out
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import Buffer, LaunchStep, Loop

ORIGIN = Origin(("test",), None)
OUTSIDE = Buffer("input", 1)


def run(reads, writes):
    return LaunchStep(None, tuple(reads), tuple(writes), ORIGIN, job=None)


def test_a_chain_of_products_needs_room_for_two_at_any_size():
    def chain(x, w):
        for _ in range(10):
            x = x @ w
        return x

    program = lg.jit(chain, device="reference").compile(lg.Spec(("n", 64)), lg.Spec((64, 64)))
    plan = build_plan(program._traced.graph, CpuBackend())
    for n in (0, 1, 5000):
        assert lay_out(plan, {"n": n}).nbytes == 2 * n * 64 * 4


def test_the_checker_finds_a_buffer_overwritten_while_live():
    a, b = Buffer("arena", 8), Buffer("arena", 8)
    steps = [run([], [a]), run([], [b]), run([a, b], [OUTSIDE])]
    check_stacking(steps, {a: (), b: (a,)})
    with pytest.raises(lg.CompileError, match="overlap"):
        check_stacking(steps, {a: (), b: ()})
    with pytest.raises(lg.CompileError, match="overlap"):
        check_stacking([run([], [a]), run([a], [b])], {a: (), b: ()})


def test_the_checker_finds_an_overlap_that_only_some_sizes_have():
    a, b, spacer = Buffer("arena", 8), Buffer("arena", 8), Buffer("arena", lg.Dim("n"))
    steps = [run([], [a]), run([], [b]), run([a, b], [OUTSIDE])]
    check_stacking(steps, {a: (), spacer: (a,), b: (spacer,)})
    with pytest.raises(lg.CompileError, match="overlap"):
        check_stacking(steps, {a: (), spacer: (), b: (spacer,)})


def test_the_checker_knows_that_a_loop_comes_round_again():
    a, b = Buffer("arena", 8), Buffer("arena", 8)
    body = (run([a], [OUTSIDE]), run([], [b]), run([b], [OUTSIDE]))
    shared = {a: (), b: ()}
    check_stacking([run([], [a]), *body], shared)
    with pytest.raises(lg.CompileError, match="overlap"):
        check_stacking([run([], [a]), Loop(OUTSIDE, body, ORIGIN)], shared)
