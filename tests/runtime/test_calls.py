"""Results belong to the caller, whatever later calls, threads or faults do."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import legato as lg
from tests.support import assert_close, normal, run_python


def several_launches(x, w):
    """Long enough to be a graph, with library calls on an input, a weight and a result."""
    return lg.tanh(lg.tanh(x @ w) @ w + x.sum()) @ w


def host_several_launches(x, w):
    return np.tanh(np.tanh(x @ w) @ w + x.sum()) @ w


def test_results_read_only_at_the_end_are_all_right(device):
    f = lg.jit(lambda x: x + 1)
    results = [f(np.array([i], np.float32)) for i in range(10)]
    assert [result.item() for result in results] == list(range(1, 11))


@pytest.mark.parametrize("rows", [16, 20000])
def test_a_replayed_graph_follows_arrays_that_move(compiled_device, rows):
    f = lg.jit(several_launches)
    hosts = [(normal(rows, 64, seed=i) / rows, normal(64, 64, seed=i // 3) / 8) for i in range(12)]
    arrays = [tuple(map(lg.asarray, pair)) for pair in hosts]
    results = [f(*pair) for pair in arrays + arrays[::-1]]
    assert_close(results, [host_several_launches(*pair) for pair in hosts + hosts[::-1]], 1e-4)


def test_donated_state_that_a_library_call_uses_may_move(compiled_device):
    f = lg.jit(lambda h, w: lg.tanh(lg.tanh(h @ w) @ w) @ w, donate_argnames="h")
    hosts, w = [normal(16, 64, seed=i) for i in range(5)], normal(64, 64) / 8
    results = [f(f(state, w), w) for state in list(map(lg.asarray, hosts))]
    for _ in range(2):
        hosts = [np.tanh(np.tanh(h @ w) @ w) @ w for h in hosts]
    assert_close(results, hosts, 1e-4)


def test_pageable_memory_serves_when_pinning_fails(gpu, monkeypatch):
    from legato.backends.cuda.driver import staging
    from legato.runtime.devices import get_device

    context, refusal = get_device(gpu).context, staging.cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    monkeypatch.setattr(staging.cu, "cuMemHostAlloc", lambda *arguments: (refusal, None))
    monkeypatch.setattr(context, "staging", staging.Staging(context.stream))
    host = normal(7_000_000)
    np.testing.assert_array_equal(lg.asarray(host), host)
    stats = lg.memory_stats()
    assert stats["pinned_staging_bytes"] == 0 < stats["pageable_staging_bytes"]


def test_a_loop_follows_arrays_that_move(compiled_device):
    f = lg.jit(lambda x, step, n: lg.fori_loop(0, n, lambda i, total: total + step, x))
    arrays = [(lg.full(5, float(i)), lg.full(5, 10.0 * i), i) for i in range(6)]
    results = [f(*arguments) for arguments in arrays]
    assert [result.tolist() for result in results] == [[i + 10.0 * i * i] * 5 for i in range(6)]


def test_new_weights_are_seen_at_once(compiled_device):
    f = lg.jit(lambda w, x: ((x @ w) * 2).T / 2 + (x @ w.T).sum() * 0)
    x, w = lg.ones((16, 1024)), lg.ones((1024, 1024))
    for _ in range(5):
        assert f(w, x).min().item() == 1024
    del w
    assert f(lg.full((1024, 1024), 2.0), x).min().item() == 2048


def test_a_graph_stays_right_after_the_arena_grows(compiled_device):
    f, (x, w) = lg.jit(several_launches), (normal(16, 64) / 16, normal(64, 64) / 8)
    before = np.asarray(f(x, w))
    rows = lg.memory_stats()["arena_bytes"] // 256 + 10000
    grown = lg.jit(several_launches)(lg.zeros((rows, 64)), w)
    assert not grown.max().item()
    assert lg.memory_stats()["arena_bytes"] >= rows * 256
    np.testing.assert_array_equal(f(x, w), before)


def test_threads_share_a_new_function(compiled_device):
    f = lg.jit(lambda x: lg.fori_loop(0, 1, lambda i, y: y + 1, x), device=compiled_device)
    start = threading.Barrier(32)

    def work(i):
        start.wait()
        return {f(np.array([i], np.float32)).item() for _ in range(100)}

    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(work, range(32))) == [{i + 1} for i in range(32)]


def test_collecting_garbage_during_a_capture_is_safe(gpu):
    x, w = normal(16, 64) / 16, normal(64, 64) / 8
    thresholds = gc.get_threshold()
    gc.set_threshold(5, 1, 1)
    try:
        for _ in range(4):
            cycle = [lg.jit(several_launches), lg.asarray(x)]
            cycle.append(cycle)
            assert_close(cycle[0](cycle[1], w), host_several_launches(x, w), 1e-4)
    finally:
        gc.set_threshold(*thresholds)


@pytest.mark.parametrize("size", [10, 100_000, 3_000_000])
def test_the_caller_may_refill_an_input_as_soon_as_the_call_returns(compiled_device, size):
    busy = lg.jit(lambda x: lg.fori_loop(0, 20_000, lambda i, y: y + 1, x))(0)
    f, host = lg.jit(lambda x: (x.min() + 1, x.max() + 1)), np.empty(size, np.float32)
    results = []
    for i in range(30):
        host[:] = i
        results.append(f(host))
    assert [(low.item(), high.item()) for low, high in results] == [
        (i + 1, i + 1) for i in range(30)
    ]
    assert busy.item() == 20_000


def test_strided_read_only_and_byte_swapped_arrays_give_what_numpy_shows(device):
    a = np.arange(12).reshape(3, 4)
    assert lg.jit(lambda x: x.sum(1))(a[::-1, ::2]).tolist() == [18, 10, 2]
    assert lg.jit(lambda x: x[1])(a.T).tolist() == [1, 5, 9]
    assert lg.asarray(np.broadcast_to(a.astype(">i4")[2], (2, 4))).tolist() == [[8, 9, 10, 11]] * 2
    large = normal(1500, 2001)[::-1, 1::2].T
    np.testing.assert_array_equal(lg.asarray(large), large)


def test_a_call_returns_before_its_result_is_ready(gpu):
    slow = lg.jit(lambda x: lg.fori_loop(0, 100_000, lambda i, y: y + 1, x))
    slow(0).item()
    early, late = lg.ones(3) + 1, slow(0)
    assert not late.is_ready()
    while not early.is_ready():
        pass
    lg.synchronize()
    assert late.is_ready()


def test_a_bad_index_fails_its_result_and_later_ones_but_no_other(device):
    pick, table = lg.jit(lambda x, i: x[i] * 2), lg.arange(5.0)
    before = pick(table, np.array([1, -1]))
    for bad in (5, -6, 2**40):
        with pytest.raises(IndexError, match=r"out of range\b.*\n(.*\n)?.*test_calls.py"):
            (pick(table, np.array([0, bad])) + 1).sum().item()
    assert before.tolist() == [2, 8]
    assert pick(table, np.array([2, 3])).tolist() == [4, 6]


def test_a_bad_index_inside_a_loop_is_reported(device):
    fill = lg.jit(
        lambda x, n: lg.fori_loop(0, n, lambda i, y: lg.dynamic_update_slice(y, i[None], [i]), x)
    )
    with pytest.raises(IndexError, match="dynamic_update_slice"):
        fill(np.zeros(3, np.int64), 4).tolist()
    assert fill(np.zeros(3, np.int64), 3).tolist() == [0, 1, 2]


def test_a_bad_index_ends_a_loop_that_would_never_end(device):
    find = lg.jit(lambda x: lg.while_loop(lambda i: x[i] != 7, lambda i: i + 1, 0))
    with pytest.raises(IndexError):
        find(np.arange(5)).item()
    assert find(np.arange(9)).item() == 7


@pytest.mark.parametrize("table", [lambda: lg.arange(5) * 2, lambda: lg.ones(5)])
def test_an_index_into_an_array_that_is_never_stored_is_checked(device, table):
    for pick in (lambda i: table()[i], lambda i: lg.dynamic_slice(table(), [i], [1])):
        with pytest.raises(IndexError):
            lg.jit(pick)(7).tolist()


def test_running_out_of_memory_names_the_size_and_leaves_the_device_usable(compiled_device):
    with pytest.raises(MemoryError, match="1,125,899,906,842,624 bytes"):
        lg.ones((2**24, 2**24))
    assert (lg.ones(2) + 1).tolist() == [2, 2]


def test_freed_arrays_are_reused(gpu):
    f, x = lg.jit(lambda x: x + 1), lg.zeros(1_000_000)
    x = f(f(x))
    stats = lg.memory_stats()
    for _ in range(100):
        x = f(x)
    after = lg.memory_stats()
    assert (
        after["array_bytes"] + after["cached_bytes"] == stats["array_bytes"] + stats["cached_bytes"]
    )


def test_two_runs_give_the_same_bits(compiled_device):
    f = lg.jit(lambda x, w: (lg.nn.softmax(x @ w).sum(0), x.sum(), x[:1] @ w.T))
    x, w = normal(3000, 512), normal(512, 512)
    assert_close(f(x, w), f(x, w), tolerance=0)


FORK = """
import os, legato as lg
lg.ones(2).sum().item()
if os.fork() == 0:
    try:
        print((lg.ones(2) + 1).tolist(), flush=True)
    except lg.Error as error:
        print(error.message, flush=True)
    os._exit(0)
os.wait()
print((lg.ones(2) + 2).tolist())
"""


def test_a_forked_child_works_on_the_cpu_and_is_told_to_spawn_on_a_gpu(compiled_device):
    child, parent = run_python("-c", FORK, LEGATO_DEVICE=compiled_device).stdout.splitlines()
    assert child == "[2.0, 2.0]" if compiled_device == "cpu" else "spawn" in child
    assert parent == "[3.0, 3.0]"


@pytest.mark.slow
def test_more_than_two_billion_elements(compiled_device):
    host = np.zeros(2**31 + 8, np.int8)
    host[-1] = 5
    y = lg.jit(lambda x: x + 1)(host)
    assert (y[-1].item(), y.argmax().item(), y.sum().item()) == (6, 2147483655, 2147483661)


@pytest.mark.slow
def test_a_wide_stride_does_not_overflow(compiled_device):
    def corner(x):
        return lg.cond(x[0, 0] > 0, lambda: x.T, lambda: -x.T)[-1]

    x = lg.jit(lambda c: lg.broadcast_to(c, (4, 800_000_000)))(np.int8([[1], [2], [3], [4]]))
    assert lg.jit(corner)(x).tolist() == [1, 2, 3, 4]
