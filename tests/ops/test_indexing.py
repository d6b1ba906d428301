"""Indexing and updates by index, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import legato as lg
from tests.support import assert_close, at_once_and_jitted, kernel_names, normal

UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def random_key(rng, shape):
    """Any mix of NumPy's kinds of index that is valid for `shape`."""
    key, axis, count = [], 0, int(rng.integers(1, 4))
    while axis < len(shape) and rng.random() < 0.9:
        n = shape[axis]
        kind = rng.choice(
            ["int", "slice", "array", "column", "scalar", "mask", "new", "true", "rest"]
        )
        axis += kind not in ("new", "true", "rest")
        if kind == "slice":
            ends = (
                None if rng.random() < 0.5 else int(rng.integers(-n - 1, n + 2)) for _ in range(2)
            )
            key.append(slice(*ends, int(rng.choice([1, 1, 2, -1, -3]))))
        elif (
            kind == "mask" and np.prod(covered := shape[axis - 1 : axis + rng.integers(2)]) >= count
        ):
            key.append((rng.permutation(np.prod(covered)) < count).reshape(covered))
            axis += len(covered) - 1
        elif kind == "rest":
            if not any(item is ... for item in key):
                key.append(...)
                axis = int(rng.integers(axis, len(shape) + 1))
        elif kind in ("new", "true"):
            key.append(None if kind == "new" else np.array(True))
        else:
            picks = np.asarray(
                rng.integers(-n, n, {"array": count, "column": (2, 1)}.get(kind, ()))
            )
            key.append(int(picks) if kind == "int" else picks)
    rest = [slice(None)] * (len(shape) - axis) if any(item is ... for item in key) else []
    return (*key, *rest)


def check_key(seed, compiled):
    rng = np.random.default_rng(seed)
    x = rng.integers(-99, 99, rng.integers(1, 5, rng.integers(5)))
    key = random_key(rng, x.shape)
    values = rng.integers(-99, 99, x[key].shape[rng.integers(2) :])
    wanted = [np.asarray(x[key]), x.copy(), *(x.copy() for _ in UFUNCS)]
    # One element at a time, since NumPy does not promise that the last of several wins.
    places = np.arange(x.size).reshape(x.shape)[key]
    for place, value in zip(
        np.ravel(places), np.broadcast_to(values, np.shape(places)).flat, strict=True
    ):
        wanted[1].flat[place] = value
        for result, ufunc in zip(wanted[2:], UFUNCS.values(), strict=True):
            result.flat[place] = ufunc(result.flat[place], value)

    def function(x, values, arrays):
        rest = iter(arrays)
        own = tuple(next(rest) if isinstance(item, np.ndarray) else item for item in key)
        return [x[own], *(getattr(x.at[own], name)(values) for name in ("set", *UFUNCS))]

    arrays = [item for item in key if isinstance(item, np.ndarray)]
    if compiled:
        assert_close(lg.jit(function)(x, values, arrays), wanted)
    else:
        assert_close(function(lg.asarray(x), values, arrays), wanted)
        assert_close(function(lg.asarray(x), values, map(lg.asarray, arrays)), wanted)


@settings(max_examples=200)
@given(st.integers(0, 2**32))
def test_any_key_reads_and_updates_what_numpy_does(seed):
    with lg.default_device("reference"):
        check_key(seed, compiled=False)


@pytest.mark.parametrize("seed", range(20))
def test_any_key_compiles(compiled_device, seed):
    check_key(seed, compiled=True)


def test_a_bad_index_raises_or_is_dropped(device):
    x, bad = lg.zeros(3), lg.asarray([1, 3, -4, -1])
    for function in (
        lambda x, i: x.at[i].add(1),
        lambda x, i: x.at[i].set(1),
        lambda x, i: x[None][i * 0, i],
    ):
        for run in (function, lg.jit(function)):
            with pytest.raises(IndexError, match="out of range"):
                run(x, bad).tolist()
    assert x.at[bad].add(1, mode="drop").tolist() == [0, 1, 1]
    assert x.at[5].set(1, mode="drop").tolist() == [0, 0, 0]
    assert lg.zeros(0).at[bad].max(1, mode="drop").tolist() == []
    assert x.at[lg.asarray([2**64 - 1], lg.uint64)].set(1, mode="drop").tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.__setitem__(0, 1), TypeError, r"\.at\[key\]\.set"),
        (lambda x: x.at[0].set(1, mode="clip"), ValueError, "mode is one of"),
        (lambda x: x.at[0].set(np.float64(1)), TypeError, "would narrow it"),
        (lambda x: x.at[:2].set(lg.ones((3, 3))), ValueError, "does not broadcast"),
        (lambda x: x.at[3].set(1), IndexError, "out of range"),
        (lambda x: x[lg.asarray([True, False])], IndexError, "does not match"),
        (lambda x: x[[0, 1], [0, 1, 2]], ValueError, "do not broadcast"),
        (lambda x: x[lg.ones(2)], TypeError, "must be integers"),
    ],
)
def test_a_misuse_is_a_clear_error(cpu, call, error, message):
    with pytest.raises(error, match=message):
        call(lg.ones((3, 3)))


@pytest.mark.parametrize(
    ("count", "rows", "width"), [(50_000, 7, 1), (3000, 200, 96), (5000, 100_000, 2)]
)
def test_a_large_scatter_is_accurate_and_the_same_every_time(compiled_device, count, rows, width):
    picks = (np.random.default_rng(0).random(count) ** 3 * rows).astype(np.int32)
    x, values = normal(rows, width), normal(count, width, seed=1)
    wanted = x.astype(np.float64)
    np.add.at(wanted, picks, values)
    _, *results = at_once_and_jitted(lambda x, i, v: x.at[i].add(v), x, picks, values)
    assert_close(results[0], wanted.astype(np.float32))
    assert len({np.asarray(y).tobytes() for y in results}) == 1


def test_16_bit_values_are_added_in_float32_and_nan_stays_in_its_row(device):
    picks, values = np.arange(6000) % 2, np.ones(6000, np.float16)
    values[1] = np.nan
    assert_close(lg.zeros(3, lg.float16).at[picks].add(values), np.float16([3000, np.nan, 0]), 0)


def test_an_update_of_a_donated_array_moves_only_what_changes():
    pool, rows, slots = lg.Spec((4096, 512)), lg.Spec((8, 512)), lg.Spec([8], lg.int32)
    for function in (
        lambda x, v, i: x.at[i].set(v),
        lambda x, v, i: x.at[i].add(v),
        lambda x, v, i: x.at[2:10].add(v),
    ):
        report = (
            lg.jit(function, donate_argnames="x")
            .compile(pool, rows, slots, target="sm_90")
            .explain()
        )
        assert ("copy",) not in [kernel.ops for kernel in report.kernels]
    assert kernel_names(
        lambda x, v, i: x.at[i[0]].set(v[0]), pool, rows, slots, donate_argnames="x"
    ) == ["map"]


def test_a_size_from_data_is_counted_and_never_compiles_again(compiled_device):
    @lg.jit(dynamic={"x": {0: "n"}}, donate_argnames="total")
    def f(total, x):
        kept = x[x > 0]
        return (
            total + kept.sum(),
            lg.unique_values(lg.round(kept)) * 2,
            lg.ones(kept.shape),
            x.at[x > 0].set(0),
        )

    program = f.compile(lg.Spec(()), lg.Spec(["n"]))
    program.warmup()
    assert program.explain().host_syncs == 2
    before = lg.compile_count()
    for x in (normal(5000), normal(9), -np.ones(4, np.float32), normal(0)):
        kept = x[x > 0]
        wanted = 1 + kept.sum(), np.unique(kept.round()) * 2, np.ones_like(kept), np.minimum(x, 0)
        assert_close(program(np.float32(1), x), wanted)
    assert lg.compile_count() == before


def test_sizes_from_data_that_must_agree_are_checked(device):
    f = lg.jit(lambda x, y: x[x > 0] + y[y > 0])
    assert f(np.float32([1, 0]), np.float32([0, 2])).tolist() == [3]
    with pytest.raises(ValueError, match="do not broadcast"):
        f(np.float32([1, 1, 1]), np.float32([0, 2, 2]))


def test_a_fixed_size_needs_no_wait(compiled_device):
    def f(x):
        return (
            lg.nonzero(x, size=3, fill_value=-1),
            lg.unique_all(x, size=4, fill_value=9),
            lg.repeat(x, x, size=5),
        )

    x = np.int64([[2, 0, 1, 2], [0, 0, 0, 3]])
    program = lg.jit(lg.vmap(f)).compile(x)
    (places,), unique, repeated = lg.tree.map(lg.Array.tolist, program(x))
    assert program.explain().host_syncs == 0
    assert places == [[0, 2, 3], [3, -1, -1]]
    assert (unique.values, unique.counts) == (
        [[0, 1, 2, 9], [0, 3, 9, 9]],
        [[1, 1, 2, 0], [3, 1, 0, 0]],
    )
    assert repeated == [[2, 2, 1, 2, 2], [3, 3, 3, 0, 0]]


def test_a_mask_waits_once_and_not_at_all_for_one_value(compiled_device):
    def one_value(x):
        rows, columns = x[:, 0] > 0, x[0] > 0
        return x.at[rows, :].set(0), x.at[:, columns].add(1), x.at[..., columns].max(0)

    def doubled(x):
        mask = x > 0
        return x.at[mask].set(x[mask] * 2)

    x = normal(5, 6)
    wanted = np.where(x[:, :1] > 0, 0, x), x + (x[0] > 0), np.where(x[0] > 0, x.clip(0), x)
    for function, waits, result in (
        (one_value, 0, wanted),
        (doubled, 1, np.where(x > 0, 2 * x, x)),
    ):
        program = lg.jit(function).compile(x)
        assert program.explain().host_syncs == waits
        assert_close(program(x), result)


@pytest.mark.parametrize("dtype", [lg.float32, lg.float16], ids=str)
def test_a_bad_index_into_zeros_is_still_an_error(device, dtype):
    with pytest.raises(IndexError):
        lg.jit(lambda i: lg.zeros(3)[i].astype(dtype))(lg.asarray([7])).tolist()


def test_odd_lists_of_indices(cpu):
    x = lg.ones((3, 3))
    assert lg.take(x, [], axis=0).shape == lg.repeat(x[:0], [], axis=0).shape == (0, 3)
    with pytest.raises(lg.ShapeError):
        x[[[0], [1, 2]]]
    for count in (-1, 2**62):
        with pytest.raises(lg.Error, match="negative or huge"):
            lg.repeat(x[0], lg.full(3, count))


EMPTY_KEYS = [
    np.zeros(0, bool),
    np.zeros((0, 2), bool),
    np.zeros((4, 0), bool),
    (slice(None), np.zeros(0, bool)),
    (np.zeros(0, bool), 1),
    range(0),
    ([], [9]),
]


@pytest.mark.parametrize("key", EMPTY_KEYS, ids=range(len(EMPTY_KEYS)))
def test_an_empty_mask_or_index_selects_nothing_as_in_numpy(key, device):
    x, items = normal(4, 2), key if isinstance(key, tuple) else (key,)
    on_device = tuple(lg.asarray(k) if isinstance(k, np.ndarray) else k for k in items)
    for ours in (key, on_device):
        assert_close(lg.asarray(x)[ours], x[key])
        assert_close(lg.asarray(x).at[ours].set(7), x)


def test_a_dynamic_mask_must_fit_or_be_empty(device):
    dynamic = {"x": {0: "rows"}, "mask": {0: "flags"}}
    select = lg.jit(lambda x, mask: (x[mask], x.at[mask].set(0)), dynamic=dynamic)
    x = normal(4, 2)
    for mask in (np.zeros(0, bool), np.arange(4) > 1):
        cleared = x.copy()
        cleared[mask] = 0
        assert_close(select(x, mask), (x[mask], cleared))
    for mask in (np.zeros(3, bool), np.zeros((0, 3), bool)):
        with pytest.raises(IndexError, match="does not match"):
            select(x, mask)
