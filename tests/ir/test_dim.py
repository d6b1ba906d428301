import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

import legato as lg
from legato.ir import dim

N, M = lg.Dim("n"), lg.Dim("m", min=2, max=12, multiple_of=2)


def combine(function, python):
    return lambda a, b: (function(a[0], b[0]), lambda sizes: python(a[1](sizes), b[1](sizes)))


# Each formula is a Dim, with a function that computes it on plain ints.
leaves = st.sampled_from([(N, lambda s: s["n"]), (M, lambda s: s["m"])]) | st.integers(-9, 9).map(
    lambda k: (k, lambda s: k)
)


def extend(formulas):
    divisors = formulas.filter(lambda formula: dim.at_least(formula[0], 1))
    pairs = [(f, f) for f in (operator.add, operator.sub, operator.mul)]
    pairs += [(dim.minimum, min), (dim.maximum, max)]
    return st.one_of(
        *(st.builds(combine(*pair), formulas, formulas) for pair in pairs),
        *(st.builds(combine(f, f), formulas, divisors) for f in (operator.floordiv, operator.mod)),
    )


@given(st.recursive(leaves, extend, max_leaves=8), st.integers(0, 50), st.integers(1, 6))
def test_simplified_arithmetic_and_its_bounds_agree_with_integers(formula, n, half):
    (size, compute), sizes = formula, {"n": n, "m": 2 * half}
    low, high = dim.bounds(size)
    assert low <= dim.evaluate(size, sizes) == compute(sizes) <= high
    assert not dim.at_least(size, 0) or compute(sizes) >= 0


def test_equal_formulas_have_one_form():
    assert (N + 1) * (N - 1) == N * N - 1
    assert (N - 400) // 160 + 1 == (N + 80) // 160 - 2
    assert N // 4 // 3 == N // 12
    assert (N * M + 1) // M == N
    assert M % 2 == 0


def test_a_relative_position_shift_needs_no_division():
    i, j = lg.Dim("i", min=0, max=4), lg.Dim("j", min=0, max=4)
    assert dim.same((9 * i + j + 5) // 10, i)
    wider = (9 * i + j + 6) // 10
    assert [dim.evaluate(wider, {"i": 0, "j": n}) for n in range(5)] == [0, 0, 0, 0, 1]


def test_a_comparison_that_bounds_do_not_decide_raises():
    assert M > 1
    assert M != 13
    for question in (lambda: N > 1, lambda: N == M, lambda: bool(N)):
        with pytest.raises(lg.TraceError, match=r"lg\.cond"):
            question()


def test_sizes_print_as_they_are_written():
    assert str(2 * N - M + 3) == "- m + 2*n + 3"
    assert str((N + 1) // 2) == "((n + 1) // 2)"


@pytest.mark.parametrize(
    "bounds", [{"min": -1}, {"min": 5, "max": 7, "multiple_of": 4}, {"max": 1.5}]
)
def test_impossible_bounds_are_refused(bounds):
    with pytest.raises(ValueError, match="Dim 'n'"):
        lg.Dim("n", **bounds)
