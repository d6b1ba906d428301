"""The copies that end a loop's body, which a small map before them makes on a GPU."""

import numpy as np
import pytest

import legato as lg

TRIPS = 7
STEPS = {
    "swap": lambda xp, n, a, b: (b, a + n),
    "reversed": lambda xp, n, a, b: (a[::-1] + b, b - n),
    "crossed": lambda xp, n, a, b: (b[::-1] + 1, a[::-1] * 2),
    "twice": lambda xp, n, a, b: (a + b[::-1],) * 2,
    "first element": lambda xp, n, a, b: (a + a[0], xp.where(n % 2 == 0, a, b)),
}


def loop(step):
    def run(a, b):
        def body(carry):
            return carry[0] + 1, *step(lg, *carry)

        return lg.while_loop(lambda carry: carry[0] < TRIPS, body, (lg.zeros((), lg.int32), a, b))

    return run


@pytest.mark.parametrize("name", STEPS)
def test_a_loop_of_small_maps_has_no_launch_that_only_copies(name):
    spec = lg.Spec([1500], lg.int32)
    report = lg.jit(loop(STEPS[name])).compile(spec, spec, target="sm_90").explain()
    assert [k.ops for k in report.kernels if k.within].count(("copy",)) == 0


@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("length", [1, 33, 1025, 2048, 2049])
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.sampled(12)
def test_every_carry_is_read_before_it_is_replaced(compiled_device, name, length, is_dynamic):
    a, b = np.random.default_rng(0).integers(-99, 99, (2, length), dtype=np.int32)
    dynamic = {x: {0: lg.Dim("n", 1, max(length, 2048))} for x in "ab" if is_dynamic}
    _, *found = lg.jit(loop(STEPS[name]), dynamic=dynamic, device=compiled_device)(a, b)
    for n in range(TRIPS):
        a, b = STEPS[name](np, n, a, b)
    np.testing.assert_array_equal([np.asarray(x) for x in found], [a, b])


@pytest.mark.parametrize(("rounds", "launches"), [(1, 1), (20, 2)])
def test_a_long_computation_is_not_confined_to_one_block_for_a_copy(rounds, launches):
    def f(x, y):
        for _ in range(rounds):
            x = lg.sin(x) + lg.exp(-x)
        return x, y

    program = lg.jit(f).compile(lg.Spec([2048]), lg.Spec([]), target="sm_90")
    assert len(program.explain().kernels) == launches
