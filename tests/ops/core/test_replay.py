"""An eager call that is replayed does what it would have done."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import legato as lg
from legato.ops.core.apply import evaluator
from tests.support import assert_close, normal

# The first call is seen, the second recorded, and the rest are replayed.
CALLS = range(4)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x, y: 2 - x * y + 1.5,
        lambda xp, x, y: (x @ y.T).sum(0, keepdims=True),
        lambda xp, x, y: xp.concat([x[1:, None], y[::-1].reshape(4, 1, -1)], axis=0),
        lambda xp, x, y: xp.where(x > y, x, 0),
        lambda xp, x, y: xp.unstack(xp.stack([x, y])),
    ],
)
def test_later_calls_evaluate_no_op_and_follow_their_arrays(device, function):
    for n in CALLS:
        hosts = normal(4, 6, seed=n), normal(4, 6, seed=n + 10)
        with mock.patch.object(evaluator(), "evaluate", wraps=evaluator().evaluate) as evaluate:
            result = function(lg, *map(lg.asarray, hosts))
        assert_close(result, function(np, *hosts), 1e-4)
    assert not evaluate.called


def test_a_call_recorded_with_one_array_twice_serves_no_call_with_two(device):
    x, y = lg.asarray([[1.0, 2, 3, 4, 5]]), lg.asarray([[1.0] * 5])
    for _ in CALLS:
        assert (x - x.reshape(1, 5)).tolist() == [[0] * 5]
    for _ in CALLS:
        assert (x - y).tolist() == [[0, 1, 2, 3, 4]]
        assert (y - y).tolist() == [[0] * 5]


def test_arguments_that_are_equal_but_not_alike_are_told_apart():
    x, flags = lg.asarray([1, 2], device="reference"), lg.asarray([True], device="reference")
    for _ in CALLS:
        assert [(x * n).dtype for n in (1, 1.0, np.float64(1))] == [
            lg.int64,
            lg.float32,
            lg.float64,
        ]
        assert [(flags + n).dtype for n in (1, 1.0)] == [lg.int64, lg.float32]
        assert [np.signbit((x * zero).tolist()[0]) for zero in (0.0, -0.0)] == [False, True]
        assert [x[key].shape for key in ((0,), [0], slice(0, 1))] == [(), (1,), (1,)]


def test_a_number_may_be_new_at_each_call(device):
    x, small = lg.asarray(np.float16([1, 2])), lg.asarray(np.int8([1]))
    for n in (0.5, 3, -7.25, 1e6, float("nan")):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(n - x, np.float16(n) - np.float16([1, 2]), strict=True)
    assert [(small + n).tolist() for n in CALLS] == [[1 + n] for n in CALLS]
    assert (small / 2).tolist() == [0.5]
    with pytest.raises(lg.ArgumentError, match="does not fit"):
        small + 300


def test_a_call_that_reads_values_reads_them_each_time(device):
    for n in CALLS:
        x = lg.asarray(np.arange(5) < n)
        assert lg.nonzero(x)[0].tolist() == list(range(n))
        assert lg.arange(lg.asarray(n)).tolist() == list(range(n))


def test_a_replayed_view_outlives_the_donation_of_its_source(device):
    increment = lg.jit(lambda x: x + 1, donate_argnames="x")
    for _ in CALLS:
        x = lg.asarray(np.zeros(4, np.float32))
        view = x.reshape(2, 2)
        increment(x)
        assert view.tolist() == [[0, 0], [0, 0]]
        with pytest.raises(lg.ArgumentError, match="donated"):
            x.reshape(2, 2)


def test_writing_to_an_exported_result_changes_no_later_one(cpu):
    x = lg.asarray(2.0)
    for _ in CALLS:
        for result in (lg.full((), 2.0), lg.broadcast_arrays(x, 2.0)[1]):
            assert result.item() == 2
            np.from_dlpack(result)[...] = 9


def test_the_default_device_and_the_precision_are_followed():
    for _ in CALLS:
        for name in ("cpu", "reference"):
            with lg.default_device(name):
                assert lg.zeros(3).device == name
        x = lg.asarray([[1 + 2**-10]], device="reference")
        assert (x @ x).item() > 1
        assert lg.autocast(lg.matmul, lg.bfloat16)(x, x).item() == 1


def test_a_bad_index_names_the_line_of_a_replayed_call(device):
    table = lg.arange(5.0)
    for n in CALLS:
        assert table[lg.asarray([n])].tolist() == [n]
    with pytest.raises(IndexError, match=r"test_replay\.py"):
        table[lg.asarray([5])].tolist()


def test_threads_record_side_by_side(device):
    def work(n):
        x = lg.asarray(np.full((3, 2), n, np.int32), device=device)
        return {(x.T.sum(keepdims=True) + 1).item() for _ in range(20)}

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [{6 * n + 1} for n in range(8)]


def test_public_functions_can_be_pickled():
    for function in (lg.sum, lg.add, lg.tanh, lg.nn.tanh, lg.nn.gelu, lg.fft.rfft):
        assert pickle.loads(pickle.dumps(function)) is function
