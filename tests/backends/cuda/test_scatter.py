"""Each way that the GPU has to scatter, against NumPy's updates one by one."""

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, kernel_names, normal

UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def skewed(places, *shape):
    """A few positions are very frequent, and some are out of range."""
    drawn = (places + 3) ** np.random.default_rng(0).random(shape)
    return drawn.astype(np.int64) - 1


def whole_numbers(*shape, dtype):
    """Their sums are exact in any order."""
    return (normal(*shape) * 3).round().astype(dtype)


def by_rows(x, picks):
    return (picks,) if picks.ndim == 1 else (np.arange(len(x))[:, None], picks)


def update(kind, x, picks, values):
    key = (picks,) if picks.ndim == 1 else (lg.arange(x.shape[0])[:, None], picks)
    return getattr(x.at[key], kind)(values, mode="drop")


def expected(kind, x, picks, values):
    live = picks < x.shape[picks.ndim - 1]
    key = tuple(np.broadcast_to(part, live.shape)[live] for part in by_rows(x, picks))
    result = x.astype(np.float64)
    if kind == "set":
        result[key] = values[live]
    else:
        UFUNCS[kind].at(result, key, values[live].astype(np.float64))
    return result.astype(x.dtype)


def operands(shape, picked, dtype):
    values = whole_numbers(*picked, *shape[len(picked) :], dtype=dtype)
    return whole_numbers(*shape, dtype=dtype), skewed(shape[len(picked) - 1], *picked), values


#: The shapes of an array and of its indices.
CASES = [
    ((50, 24), (300,)),
    ((129, 192), (1392,)),
    ((9000, 33), (4096,)),
    ((5000, 136), (8000,)),
    ((5000, 3), (16_384,)),
    ((320, 8), (20_001,)),
    ((6000, 72), (40_001,)),
    ((70_000,), (300_000,)),
    ((35, 29), (35, 100)),
    ((9000, 6), (9000, 7)),
    ((7, 50_257), (7, 400)),
    ((300, 999), (300, 1500)),
    ((3, 9001), (3, 20_000)),
    ((9, 4099), (9, 4099)),
    ((15, 5000), (15, 5000)),
]


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        ("add", lg.float32),
        ("add", lg.bfloat16),
        ("max", lg.float64),
        ("set", lg.float16),
        ("min", lg.int64),
    ],
    ids=str,
)
def test_every_update_counts(any_gpu, kind, dtype):
    cases = [operands(*case, dtype) for case in CASES]
    found = lg.jit(lambda cases: [update(kind, *case) for case in cases])(cases)
    assert_close(found, [expected(kind, *case) for case in cases], 0)


@pytest.mark.parametrize("kind", ["add", "set"])
def test_one_program_scatters_any_count_of_any_rows(gpu, kind):
    specs = lg.Spec(["places", "width"]), lg.Spec(["count"], lg.int64), lg.Spec(["count", "width"])
    program = lg.jit(lambda *xs: update(kind, *xs)).compile(*specs)
    for places, width, count in [
        (5, 3, 0),
        (1, 1, 9),
        (0, 4, 3),
        (9, 0, 3),
        (900, 260, 5000),
        (77, 8, 20_000),
        (9000, 65, 17_000),
    ]:
        case = operands((places, width), (count,), np.float32)
        assert_close(program(*case), expected(kind, *case), 0)


@pytest.mark.parametrize("kind", ["add", "set"])
def test_one_program_scatters_any_count_into_each_row(gpu, kind):
    specs = lg.Spec(["rows", "width"]), lg.Spec(["rows", "n"], lg.int64), lg.Spec(["rows", "n"])
    program = lg.jit(lambda *xs: update(kind, *xs)).compile(*specs)
    for rows, width, count in [(2, 5, 0), (0, 4, 3), (3, 1, 9), (5, 20_001, 8192), (3, 999, 8193)]:
        case = operands((rows, width), (rows, count), np.float32)
        assert_close(program(*case), expected(kind, *case), 0)


@pytest.mark.parametrize("kind", ["add", "set"])
@pytest.mark.parametrize("count", [300, 3000])
def test_a_few_updates_change_a_donated_array(gpu, kind, count):
    x, picks, values = operands((30_000, 32), (count,), np.float32)
    program = lg.jit(lambda x, i, v: update(kind, x, i, v), donate_argnames="x")
    assert_close(program(lg.asarray(x), picks, values), expected(kind, x, picks, values), 0)


@pytest.mark.parametrize(
    ("rows", "places", "count"), [(3, 50, 700), (3, 50, 1500), (9, 50, 700), (9, 999, 1500)]
)
def test_a_scatter_along_the_last_axis_uses_its_indices_for_every_row(gpu, rows, places, count):
    x, picks = whole_numbers(4, rows, places, dtype=np.float32), skewed(places - 10, count)
    values = whole_numbers(4, rows, count, dtype=np.float32)
    for kind in ("add", "set"):
        found = lg.jit(lambda x, i, v, kind=kind: getattr(x.at[..., i], kind)(v))(x, picks, values)
        assert_close(found, expected(kind, x.T, picks, values.T).T, 0)


@pytest.mark.parametrize("kind", ["add", "set", "max"])
@pytest.mark.parametrize("shape", [(30, 64), (30, 9, 5), (700, 1001)], ids=str)
def test_one_update_to_each_row_of_a_filled_array_is_one_launch(gpu, kind, shape):
    _, picks, values = operands(shape, (shape[0], 1), np.float32)

    def function(picks, values):
        return update(kind, lg.full(shape, 2.0), picks, values)

    wanted = expected(kind, np.full(shape, 2, np.float32), picks, values)
    assert_close(lg.jit(function)(picks, values), wanted, 0)
    assert len(kernel_names(function, picks, values)) == 1


def _gradient(function):
    return lambda x, i: lg.grad(lambda x: (function(x, i) ** 2).sum())(x)


def _rows(x):
    return lg.arange(x.shape[0])[:, None]


@pytest.mark.parametrize(
    ("function", "unique"),
    [
        (_gradient(lambda x, i: lg.take_along_axis(x, lg.argsort(x))), True),
        (_gradient(lambda x, i: x[_rows(x), lg.top_k(x, 5)[1][:, 1:]]), True),
        (_gradient(lambda x, i: x[lg.arange(x.shape[0]), i[:, 0]]), True),
        (_gradient(lambda x, i: lg.nn.embedding(lg.arange(2, 40, 3), x)), True),
        (lambda x, i: x.at[np.array([4, 1, 7])].add(1), True),
        (lambda x, i: x.at[np.array([4, 1, 4])].add(1), False),
        (lambda x, i: x.at[np.array([63, -1])].add(1), False),
        (lambda x, i: x.at[lg.arange(-40, 40)].add(1), False),
        (lambda x, i: x.at[lg.arange(300).astype(lg.int8) % 64].add(1), False),
        (lambda x, i: x.at[0, lg.argsort(x)].add(1), False),
        (lambda x, i: x.at[lg.argsort(x, axis=0), lg.argsort(x)].add(1), False),
        (lambda x, i: x.at[lg.broadcast_to(lg.arange(5), (2, 5))].add(1), False),
        (lambda x, i: x.at[_rows(x), i].add(1), False),
    ],
)
def test_only_indices_that_may_repeat_are_combined(function, unique):
    names = kernel_names(function, lg.Spec([64, 100]), lg.Spec([64, 9], lg.int64))
    assert any(name.startswith(("scatter", "radix")) for name in names) != unique


@pytest.mark.parametrize(("width", "kernels"), [(8, 2), (576, 1)])
def test_pieces_have_results_of_their_own_only_if_those_are_small(width, kernels):
    x, updates = (lg.Spec((rows, width), lg.float16) for rows in (3213, 12852))
    names = kernel_names(lambda x, at, y: x.at[at].add(y), x, lg.Spec([12852], lg.int64), updates)
    assert len(names) == kernels
