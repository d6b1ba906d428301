"""New lengths update a graph in place, and short programs overlap from call to call."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import legato as lg
from tests.support import normal

ROWS = {"x": {0: "n"}}


def signs(*shape, seed=0):
    """Their sums and products are exact, in any order."""
    return np.sign(normal(*shape, seed=seed))


def layers(x, w):
    for _ in range(3):
        x = (x @ w).clip(-1, 1) if isinstance(x, np.ndarray) else lg.clip(x @ w, -1, 1)
    return x, x.T @ x, x[2:].sum(0)


def graphs():
    lg.synchronize()
    return lg.memory_stats()["graphs"]


def assert_equal(results, wanted):
    for result, expected in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_new_lengths_share_a_few_graphs_and_calls_in_flight_keep_theirs(gpu, dtype):
    f, w = lg.jit(layers, dynamic=ROWS), signs(64, 64)
    slow = lg.jit(lambda x: lg.fori_loop(0, 100_000, lambda i, y: y + 1, x))
    hosts = [signs(n, 64, seed=n) for n in [0, 1, 2, *range(3, 2000, 13)]]
    arrays, weight = [lg.asarray(x, dtype) for x in hosts], lg.asarray(w, dtype)
    before = graphs()
    slow(0)
    results = [f(x, weight) for x in arrays]
    assert graphs() - before <= 17
    results += [f(x, weight) for x in arrays[::7] * 2]
    for result, x in zip(results, hosts + hosts[::7] * 2, strict=True):
        assert_equal(result, layers(x, w))


def test_an_update_follows_gemms_that_change_their_kernel_and_cluster(gpu):
    hosts = signs(1024, 1024, seed=1), signs(3072, 1024, seed=2), signs(1024, 3072, seed=3)
    weights, x = [lg.asarray(w, lg.float16) for w in hosts], signs(1500, 1024)

    def chain(xp, x, weights):
        for w in weights:
            x = xp.sign(x @ w.T)
            x = x + xp.max(x, axis=1, keepdims=True)
        return x

    f, wanted = lg.jit(lambda x: chain(lg, x, weights), dynamic=ROWS), chain(np, x, hosts)
    lengths = np.random.default_rng(0).permutation(1500)[:60] + 1
    results = [f(x[:n].astype(np.float16)) for n in lengths]
    assert_equal(results, [wanted[:n] for n in lengths])


@pytest.mark.parametrize("trips", [None, 1])
def test_a_library_kernel_keeps_no_cluster_from_the_length_before(gpu, trips):
    """For these sizes on Hopper, cuBLASLt has clusters of 4 until the rows are few."""
    w = signs(48, 512)
    weight = lg.asarray(w, lg.bfloat16)

    def chain(x):
        y = lg.nn.linear(lg.extend.stored(-x), weight)
        for _ in range(4):
            y = lg.extend.stored(y[::-1])
        return y

    def looped(x):
        start = lg.zeros((x.shape[0], 48), x.dtype)
        return lg.fori_loop(0, lg.asarray(trips), lambda i, y: chain(x + y[:, :1]), start)

    f = lg.jit(looped if trips else chain, dynamic=ROWS)
    for x in (signs(n, 512, seed=n) for n in (208, 192, 5, 300, 3, 1000, 9)):
        assert_equal(f(x.astype(lg.bfloat16)).astype(lg.float32), -x @ w.T)


def test_donated_arrays_of_new_lengths_are_updated_where_they_lie(gpu):
    w = signs(64, 64)
    f = lg.jit(lambda x: layers(x, lg.asarray(w)), dynamic=ROWS, donate_argnames="x")
    hosts = [signs(n, 64, seed=n) for n in range(30, 60)]
    results = [f(f(lg.asarray(x))[0]) for x in hosts]
    for result, x in zip(results, hosts, strict=True):
        assert_equal(result, layers(layers(x, w)[0], w))


def test_loops_and_branches_are_updated_too(gpu):
    def steps(x, count):
        def step(i, y):
            return lg.cond(i % 2 == 0, lambda: y + x.sum(), lambda: y[::-1] * 2)

        return lg.fori_loop(0, count, step, x)

    def on_host(x, count):
        y = x
        for i in range(count):
            y = y[::-1] * 2 if i % 2 else y + x.sum()
        return y

    f, before = lg.jit(steps, dynamic=ROWS), graphs()
    calls = [(np.arange(n), n % 7) for n in range(1, 200, 3)]
    results = [f(*call) for call in calls]
    assert graphs() - before <= 4
    results += [f(*call) for call in calls[::5] * 2]
    results += [f(np.arange(n), 3) for n in (300, 301)]
    calls += [*calls[::5] * 2, (np.arange(300), 3), (np.arange(301), 3)]
    assert_equal(results, [on_host(*call) for call in calls])


def test_threads_at_different_lengths_never_see_each_others_updates(gpu):
    f, w = lg.jit(layers, dynamic=ROWS, device=gpu), signs(64, 64)

    def work(first):
        for n in range(first, 300, 8):
            x = signs(n, 64, seed=n)
            assert_equal(f(x, w), layers(x, w))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_bad_index_at_a_new_length_fails_that_call_alone(gpu):
    w = lg.asarray(signs(64, 64))
    f = lg.jit(lambda x: layers(w[x], w)[0], dynamic=ROWS)
    results = [f(np.full(n, 64 if n == 12 else 3)) for n in range(10, 15)]
    with pytest.raises(IndexError):
        results.pop(2).tolist()
    assert [np.asarray(x).shape[0] for x in results] == [10, 11, 13, 14]


def test_weights_that_an_earlier_call_is_still_writing_are_not_prefetched(gpu):
    shape = (2048, 2048)
    fill = lg.jit(lambda c: lg.broadcast_to(c, shape))
    gemv, tiny = lg.jit(lambda x, w: x @ w.T), lg.jit(lambda x: x * 1)
    x, values = lg.ones((1, 2048), dtype=lg.float16), [lg.asarray(np.float16(n)) for n in range(16)]
    busy = lg.jit(lambda x: lg.fori_loop(0, 100_000, lambda i, y: y + 1, x))
    for _ in range(2):
        busy(0)  # The calls queue up behind it, and then run with no gaps.
        results = []
        for value in values:
            w = fill(value)
            results.append(gemv(tiny(x), w))
        assert [set(r.tolist()[0]) for r in results] == [{2048 * n} for n in range(16)]


@pytest.mark.parametrize("rows", [4, 2048])
def test_eager_ops_that_overlap_see_each_others_results_and_uploads(gpu, rows):
    hosts = [signs(rows, 256, seed=n) for n in range(3)]

    def chain(xp):
        x = xp.asarray(hosts[0])
        for n in range(60):
            x = (x * float(n + 2) + xp.asarray(hosts[n % 3])) % 11
            x = (x % 7) @ ((x[:4].T @ x[-4:]) % 5).T
            x = (x[::-1] + xp.max(x, axis=1, keepdims=True)) % 7
        return x

    busy, wanted = lg.jit(lambda x: lg.fori_loop(0, 100_000, lambda i, y: y + 1, x)), chain(np)
    for _ in range(3):
        busy(0)
        np.testing.assert_array_equal(chain(lg), wanted)


def test_a_short_program_has_a_graph_for_each_of_a_few_results_and_copies_none(gpu):
    f = lg.jit(lambda x, w: ((x @ w) @ w) @ w)
    x, w = signs(32, 16), signs(16, 16)
    arrays = lg.asarray(x), lg.asarray(w)
    results = [f(*arrays)]
    before = lg.memory_stats()["array_bytes"]
    results += [f(*arrays) for _ in range(3)]
    assert lg.memory_stats()["array_bytes"] - before <= 3 * x.nbytes
    results += [f(*arrays) for _ in range(30)]
    assert_equal(results, [x @ w @ w @ w] * 34)
