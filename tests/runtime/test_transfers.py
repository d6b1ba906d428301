"""Host arrays on their way to and from a device, alone and under `Program.map`."""

import collections
import gc
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, keep_busy, normal, run_python

LARGE = 3_000_001


def pinned_copy(host):
    pinned = lg.pinned_empty(host.shape, host.dtype)
    pinned[...] = host
    return pinned


@pytest.mark.parametrize("empty", [np.empty, lg.pinned_empty])
@pytest.mark.parametrize(("size", "calls"), [(10, 1000), (100_000, 1000), (LARGE, 30)])
def test_the_caller_may_refill_an_input_as_soon_as_the_call_returns(
    compiled_device, empty, size, calls
):
    f, host = lg.jit(lambda x: (x.min() + 1, x.max() + 1)), empty(size, np.float32)
    f(host)
    results = []
    for i in range(calls):
        if i % 100 == 0:
            keep_busy()
        host[:] = i
        results.append(f(host))
    assert [(a.item(), b.item()) for a, b in results] == [(i + 1, i + 1) for i in range(calls)]


def test_strided_read_only_and_byte_swapped_arrays_give_what_numpy_shows(device):
    a = np.arange(12).reshape(3, 4)
    assert lg.jit(lambda x: x.sum(1))(a[::-1, ::2]).tolist() == [18, 10, 2]
    assert lg.jit(lambda x: x[1])(a.T).tolist() == [1, 5, 9]
    assert lg.asarray(np.broadcast_to(a.astype(">i4")[2], (2, 4))).tolist() == [[8, 9, 10, 11]] * 2


@pytest.mark.parametrize("place", [np.array, pinned_copy])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[1, 1:],
        lambda x: x[::-1, :, 1::2].T,
        lambda x: x[:, ::-1],
        lambda x: x.reshape(-1)[::2],
        lambda x: x.reshape(-1).view(np.int8)[3:-2],
        lambda x: x.view(lg.bfloat16)[:, :, 1::2],
    ],
)
def test_any_view_of_a_large_array_crosses_both_ways(compiled_device, place, view):
    host = place(normal(3, 1100, 1001))
    x, untouched = lg.asarray(view(host)), np.zeros(host.shape, host.dtype)
    assert np.asarray(x).tobytes() == view(host).tobytes()
    target = place(untouched)
    np.copyto(view(target), x)
    view(untouched)[...] = view(host)
    assert target.tobytes() == untouched.tobytes()


def test_copyto_converts_and_broadcasts_as_numpy_does(device):
    host, x = np.zeros((2, 3)), lg.asarray([1, 2, 3])
    np.copyto(host, x)
    assert host.tolist() == [[1, 2, 3]] * 2
    with pytest.raises(ValueError, match="read-only"):
        np.copyto(np.broadcast_to(np.int64(0), 3), x)


def test_threads_transfer_side_by_side(compiled_device):
    f = lg.jit(lambda x: x * 2, dynamic={"x": {0: "n"}}, device=compiled_device)

    def work(i):
        hosts = [np.arange(LARGE // n, dtype=np.int32) + i for n in (1, 50, 2, 7)]
        return all(np.array_equal(f(host), host * 2) for host in hosts)

    with ThreadPoolExecutor(24) as pool:
        assert all(pool.map(work, range(24)))


def test_a_finished_result_is_read_without_waiting_for_later_calls(gpu):
    keep_busy().item()
    early = lg.ones(LARGE) + 1
    late = keep_busy(300_000)
    assert np.asarray(early).min() == 2
    assert not late.is_ready()


@pytest.mark.parametrize("shape", [(), 0, (2, 0), (3, 5)])
def test_pinned_empty_is_a_numpy_array_on_any_device(device, shape):
    host = lg.pinned_empty(shape, lg.bfloat16)
    host[...] = 3
    assert type(host) is np.ndarray
    assert_close(lg.asarray(host), np.full(shape, 3, lg.bfloat16))


@pytest.mark.parametrize("arguments", [(-1,), (2.5,), (2, "U3"), ((lg.Dim("n"),),), (1 << 60,)])
def test_pinned_empty_refuses_what_cannot_be(device, arguments):
    with pytest.raises(lg.Error):
        lg.pinned_empty(*arguments)


def test_what_is_sent_arrives_though_its_array_is_dropped(device):
    sent = [lg.extend.send(pinned_copy(np.full(1 << 20, n, np.int32))) for n in range(8)]
    for n, x in enumerate(sent):
        assert_close(x, np.full(1 << 20, n, np.int32))


def test_pinned_memory_lives_as_long_as_any_view_of_it_and_is_then_reused(gpu):
    before = lg.memory_stats()["pinned_array_bytes"]
    view = pinned_copy(np.arange(1 << 18))[5:]
    assert lg.memory_stats()["pinned_array_bytes"] == before + (2 << 20)
    other = pinned_copy(np.zeros(1 << 18, np.int64))
    assert view[0] == 5 + other[0]
    address = view.ctypes.data - 40
    del view
    assert lg.pinned_empty(1 << 18, np.int64).ctypes.data == address


PINNING = """
import sys, numpy as np, legato as lg
from cuda.bindings import driver as cu
if sys.argv[1:]:
    cu.cuMemHostAlloc = lambda *arguments: (cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None)
host = lg.pinned_empty(9_000_000, np.int32)
host[:] = np.arange(host.size)
results = list(lg.jit(lambda x: x + 1).compile(host).map([host] * 4))
stats = lg.memory_stats()
print(all(np.array_equal(x, host + 1) for x in results))
print(sum(n for name, n in stats.items() if name.startswith("pinned")) >> 20)
print(stats["pageable_array_bytes"] > 0, stats["pageable_result_bytes"] > 0)
"""


@pytest.mark.parametrize(("refused", "mib"), [([], 0), ([], 8), (["refused"], 1000)])
def test_pageable_memory_serves_when_pinning_fails_or_is_over_its_limit(gpu, refused, mib):
    done = run_python("-c", PINNING, *refused, LEGATO_DEVICE=gpu, LEGATO_PINNED_MIB=mib)
    assert done.stdout.split() == ["True", "0" if refused else str(mib), "True", "True"]


@pytest.mark.parametrize("count", [0, 1, 2, 9])
def test_map_gives_numpy_results_in_order(device, count):
    f = lg.jit(lambda x: {"twice": x * 2, "sum": (x.sum(), None)})
    batches = [np.full(n, n, np.float32) for n in range(count)]
    results = list(f.compile(lg.Spec(["n"])).map(iter(batches)))
    assert_close(results, [{"twice": x * 2, "sum": (x.sum(), None)} for x in batches])
    assert all(type(x) is np.ndarray for x in lg.tree.leaves(results))


@pytest.mark.parametrize("empty", [np.empty, lg.pinned_empty])
def test_map_lets_one_buffer_be_refilled_and_every_result_be_kept(compiled_device, empty):
    host = empty(500_000, np.float32)

    def batches():
        for i in range(20):
            host[:] = i
            keep_busy(200)
            yield host

    results = list(lg.jit(lambda x: x + 1).compile(host).map(batches()))
    assert [(x.min(), x.max()) for x in results] == [(i + 1, i + 1) for i in range(20)]


def test_a_batch_of_map_is_the_argument_or_holds_the_arguments(device):
    x, pair = np.float32([1, 2]), collections.namedtuple("Pair", "x gain")
    two = lg.jit(lambda x, gain: x * gain).compile(x, 1.0)
    batches = [(x, 2.0), {"gain": 3, "x": x}, pair(lg.asarray(x), 4.0)]
    assert [y.tolist() for y in two.map(batches)] == [[2, 4], [3, 6], [4, 8]]
    one = lg.jit(lambda both: both[0] + both[1]).compile((x, x))
    assert [y.tolist() for y in one.map([(x, x), ((x, x),), {"both": (x, x)}])] == [[2, 4]] * 3
    with pytest.raises(lg.DTypeError, match="iterable of batches, not int"):
        one.map(3)


def failing_batches():
    raise OSError("the disk is gone")
    yield


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (lambda: [np.full(30_000, 9), np.full(30_000, 1)], IndexError),
        (lambda: [np.zeros(3, np.int64)], lg.ShapeError),
        (failing_batches, OSError),
    ],
)
def test_an_error_in_map_comes_after_every_earlier_result(device, bad, error):
    table, good = lg.arange(5) * 10, [np.full(30_000, i) for i in range(5)]
    program = lg.jit(lambda i: table[i]).compile(good[0])
    results = []
    with pytest.raises(error):
        results.extend(x[0] for x in program.map(itertools.chain(good, bad())))
    assert results == [0, 10, 20, 30, 40]
    assert next(program.map(good[2:]))[0] == 20


def test_map_reads_only_a_little_ahead_and_may_be_left_early(compiled_device):
    gc.collect()
    counter = itertools.count()
    batches = (np.full(100_000, next(counter)) for _ in itertools.repeat(None))
    results = lg.jit(lambda x: -x).compile(np.full(100_000, 0)).map(batches)
    assert [x[0] for x in itertools.islice(results, 4)] == [0, -1, -2, -3]
    results.close()
    assert next(counter) == 6
    np.asarray(lg.ones(3))  # Downloads finish in order.
    assert lg.memory_stats()["pinned_result_bytes"] == 0
