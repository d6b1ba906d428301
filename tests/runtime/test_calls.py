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


def test_a_loop_follows_arrays_that_move(compiled_device):
    f = lg.jit(lambda x, step, n: lg.fori_loop(0, n, lambda i, total: total + step, x))
    arrays = [(lg.full(5, float(i)), lg.full(5, 10.0 * i), i) for i in range(6)]
    results = [f(*arguments) for arguments in arrays]
    assert [result.tolist() for result in results] == [[i + 10.0 * i * i] * 5 for i in range(6)]


@pytest.mark.parametrize(
    "function", [lambda w, x: x @ w, lambda w, x: ((x @ w) * 2).T / 2 + (x @ w.T).sum() * 0]
)
@pytest.mark.parametrize("rows", [16, 64])
def test_new_weights_are_seen_at_once(compiled_device, function, rows):
    f = lg.jit(function)
    x, w = lg.ones((rows, 1024)), lg.ones((1024, 1024))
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


@pytest.mark.parametrize(
    "function", [lambda x: x + 1, lambda x: lg.fori_loop(0, 1, lambda i, y: y + 1, x)]
)
def test_threads_share_a_new_function(compiled_device, function):
    f = lg.jit(function, device=compiled_device)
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


def test_two_runs_give_the_same_bits(compiled_device):
    f = lg.jit(lambda x, w: (lg.nn.softmax(x @ w).sum(0), x.sum(), x[:1] @ w.T))
    x, w = normal(3000, 512), normal(512, 512)
    assert_close(f(x, w), f(x, w), tolerance=0)


FORK = """
import os, numpy as np, legato as lg
f = lg.jit(lambda x: x + 1)
def in_child():
    if os.fork() == 0:
        try:
            print(f(np.ones(2)).tolist(), flush=True)
        except lg.Error as error:
            print(error.message, flush=True)
        os._exit(0)
    os.wait()
in_child()
f(np.ones(2)).tolist()
in_child()
print(f(np.ones(2) + 1).tolist())
"""


def test_a_child_forked_after_a_gpu_was_used_is_told_to_spawn_and_others_work(compiled_device):
    done = run_python("-c", FORK, LEGATO_DEVICE=compiled_device)
    early, late, parent = done.stdout.splitlines()
    assert (early, parent) == ("[2.0, 2.0]", "[3.0, 3.0]")
    assert late == "[2.0, 2.0]" if compiled_device == "cpu" else "spawn" in late


INTERRUPT = """
import os, signal, sys, threading, legato as lg
def interrupted(wait, seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        wait()
    except KeyboardInterrupt as interrupt:
        print("stopped" in str(getattr(interrupt, "__notes__", "")), end=" ", flush=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
def count(x, end):
    return lg.while_loop(lambda y: y != end, lambda y: y + 1, x)
f, results = lg.jit(count), []
update = lg.jit(lambda state, x: state + x, donate_argnames=sys.argv[1:])
update(lg.asarray(0), f(lg.asarray(0), 3)).item()
def endless():
    results.append(update(lg.asarray(0), f(lg.asarray(0), -1)))
    results[0].item()
interrupted(endless, 1.5)
if sys.argv[1:]:
    interrupted(lg.synchronize, 0.2)
print(f(lg.asarray(0), 3).item(), end=" ")
for result in results:
    try:
        (result + 1).item()
    except lg.DeviceError as error:
        print(error.message)
"""
STOPPED = "3 the array comes from a call that Ctrl-C stopped\n"


def test_ctrl_c_ends_an_endless_call_and_the_next_works(compiled_device):
    done = run_python("-c", INTERRUPT, LEGATO_DEVICE=compiled_device, timeout=60)
    assert done.stdout == ("False 3 " if compiled_device == "cpu" else "True " + STOPPED)


def test_a_call_that_donated_state_depends_on_is_stopped_only_by_a_second_ctrl_c(gpu):
    done = run_python("-c", INTERRUPT, "state", LEGATO_DEVICE=gpu, timeout=60)
    assert done.stdout == "False True " + STOPPED


def test_a_process_can_exit_while_the_gpu_is_in_an_endless_loop(gpu):
    script = INTERRUPT[: INTERRUPT.index("def endless")] + "f(lg.asarray(0), -1)"
    assert run_python("-c", script, LEGATO_DEVICE=gpu, timeout=60).returncode == 0


LATE_THREAD = """
import threading, numpy as np, legato as lg
def work():
    threading.main_thread().join()
    print(lg.jit(lambda x: (x * 3).max() - x.min())(np.ones(5_000_000)).item())
threading.Thread(target=work).start()
"""


def test_a_thread_may_go_on_after_the_main_one_has_ended(compiled_device, tmp_path):
    done = run_python("-c", LATE_THREAD, LEGATO_DEVICE=compiled_device, LEGATO_CACHE_DIR=tmp_path)
    assert (done.stdout, done.stderr) == ("2.0\n", "")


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
