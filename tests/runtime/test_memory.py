"""Every cache has a bound, and running out of memory does no lasting harm."""

import gc
import json

import numpy as np
import pytest

import legato as lg
from legato._util.lru import Lru
from legato.backends.common import module_cache
from legato.runtime import runner
from legato.runtime.devices import get_device
from tests.support import assert_close, normal, run_python

MIB = 1 << 20


def held():
    gc.collect()
    lg.synchronize()
    return lg.memory_stats()


def test_a_cache_keeps_what_was_used_last_and_fewer_of_what_is_large():
    cache = Lru(8, nbytes=len)
    for n in range(20):
        cache.get("favourite", lambda n=n: [n])
        cache.get(n, list)
    assert cache.find("favourite") == [0]
    assert [n for n in range(20) if cache.find(n) is not None] == list(range(13, 20))
    large = cache.keep("large", bytes(16 * MIB))
    assert (cache.find("large"), cache.find(19)) == (large, None)


def test_every_device_reports_the_same_figures_and_counts_its_arrays(device):
    before = held()
    x = lg.asarray(np.zeros(4 * MIB, np.uint8))
    assert held()["array_bytes"] == before["array_bytes"] + x.size
    del x
    assert held()["array_bytes"] == before["array_bytes"]
    assert before.keys() == lg.memory_stats("reference").keys()


def test_running_out_of_memory_names_the_size_and_leaves_the_device_usable(compiled_device):
    with pytest.raises(MemoryError, match="1,125,899,906,842,624 bytes"):
        lg.ones((2**24, 2**24))
    assert (lg.ones(2) + 1).tolist() == [2, 2]


def test_a_call_that_runs_out_of_memory_keeps_its_donated_arguments(compiled_device):
    def f(state, x):
        return state + lg.cumulative_sum(x[:, None] * x, axis=0).max()

    f, state = lg.jit(f, donate_argnames="state", dynamic={"x": {0: "n"}}), lg.zeros(2)
    with pytest.raises(lg.OutOfMemoryError):
        f(state, lg.ones(1 << 23))
    assert f(state, lg.ones(3)).tolist() == [3, 3]


@pytest.mark.slow
def test_a_full_gpu_gives_up_its_arena_and_cached_blocks_and_graphs_stay_right(gpu):
    from cuda.bindings import driver

    f = lg.jit(lambda x, w: lg.tanh(lg.tanh(x @ w) @ w).sum(), dynamic={"x": {0: "n"}})
    x, w = normal(32, 1024), lg.asarray(normal(1024, 1024) / 32)
    first, free = f(x, w).item(), driver.cuMemGetInfo()[1]
    rows = free // 5 // 4096
    assert f(lg.zeros((rows, 1024)), w).item() == 0
    assert held()["arena_bytes"] > free // 5
    arrays = []
    with pytest.raises(MemoryError):
        while True:
            arrays.append(lg.zeros(256 * MIB))
    assert held()["arena_bytes"] == 0
    assert len(arrays) * 1024 * MIB > 0.9 * free
    with pytest.raises(MemoryError):
        f(lg.zeros((300_000, 1024)), w)
    arrays.clear()
    assert f(x, w).item() == first
    assert f(lg.zeros((rows, 1024)), w).item() == 0
    assert held()["cached_bytes"] <= driver.cuMemGetInfo()[2] // 8


def test_freed_arrays_are_reused(gpu):
    f, x = lg.jit(lambda x: x + 1), lg.zeros(1_000_000)
    x = f(f(x))
    before = held()
    for _ in range(100):
        x = f(x)
    after = held()
    assert (
        after["array_bytes"] + after["cached_bytes"]
        <= before["array_bytes"] + before["cached_bytes"]
    )


def test_freed_blocks_beyond_the_limit_go_back_to_the_driver(gpu, monkeypatch):
    monkeypatch.setattr(get_device(gpu).context.pool, "max_cached", 20 * MIB)
    for n in range(1, 30):
        assert lg.ones(n * MIB // 4).sum().item() == n * MIB // 4
    assert held()["cached_bytes"] <= 20 * MIB


def test_the_graphs_of_old_lengths_are_destroyed_and_made_again(gpu, monkeypatch):
    monkeypatch.setattr(runner, "_BINDINGS_KEPT", (4, 4))
    f = lg.jit(lambda x, w: lg.tanh(lg.tanh(x @ w) @ w).sum(1), dynamic={"x": {0: "n"}})
    before, w = held()["graphs"], normal(8, 8)
    hosts = [normal(n, 8) for n in [*range(1, 400), *range(1, 50)]]
    results = [f(x, w) for x in hosts]
    assert_close(results, [np.tanh(np.tanh(x @ w) @ w).sum(1) for x in hosts], 1e-3)
    assert 0 < held()["graphs"] - before < 300
    del f
    assert held()["graphs"] <= before


def test_kernels_that_no_program_uses_are_unloaded_and_the_others_go_on(
    compiled_device, monkeypatch
):
    from legato.backends.cpu.toolchain import LIBRARIES

    device = get_device(compiled_device)
    loaded: module_cache.Modules = device.context.modules if device.arch else LIBRARIES
    monkeypatch.setattr(loaded, "_recent", Lru(1))
    kept = lg.jit(lambda x: x * 1.234).compile(lg.Spec([2]))
    sizes = []
    for n in range(6):
        assert lg.jit(lambda x, n=n: x + (1234 + n))(np.ones(2, np.int32)).tolist()[0] == 1235 + n
        sizes.append(held()["kernel_bytes"])
    assert 0 < sizes[-1] <= sizes[1]
    assert_close(kept(lg.ones(2)), np.float32([1.234] * 2))


def test_the_twiddles_of_long_transforms_do_not_pile_up(monkeypatch):
    from legato.ops.core import apply
    from legato.ops.signal.dft import dft_p

    cache, lengths = Lru(64, apply._constant_bytes), range(100_003, 100_043, 2)
    monkeypatch.setattr(apply, "_expansions", cache)
    for n in lengths:
        x = lg.Spec([n], lg.complex64)
        graph = apply.expansion_graph(dft_p, [apply.TensorType(x.shape, x.dtype)], {"bins": n})
        assert apply._constant_bytes(graph) > MIB / 2
    assert sum(apply._constant_bytes(x.value) for x in cache._entries.values()) <= 16 * MIB


def test_programs_for_other_lengths_share_what_they_derive_from_weights(gpu):
    weights = [lg.asarray(normal(1024, 1024, seed=n) / 32) for n in range(3)]
    f = lg.jit(lambda x: [lg.nn.linear(x, w) * 2 for w in weights])
    f(normal(100, 1024))
    before = held()["array_bytes"]
    for rows in (101, 102, 103):
        x = normal(rows, 1024)
        assert_close(f(x), [2 * x @ np.asarray(w).T for w in weights], 1e-4)
    assert held()["array_bytes"] - before < 8 * MIB


def test_eager_transforms_of_odd_lengths_share_their_kernels(compiled_device):
    def check(lengths):
        for n in lengths:
            assert_close(lg.fft.rfft(normal(n)), np.fft.rfft(normal(n)))

    check([*range(1001, 1008), 1016])
    compiled = lg.compile_count()
    check(range(1009, 1016))
    assert lg.compile_count() == compiled


@pytest.mark.slow
@pytest.mark.parametrize("work", ["calls", "transforms"])
def test_results_stay_right_and_memory_levels_off(compiled_device, work):
    environment = {"LEGATO_DEVICE": compiled_device, "OPENBLAS_NUM_THREADS": 1}
    done = run_python("-m", "tests.runtime.endurance", work, timeout=1800, **environment)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    first, second, last = map(json.loads, done.stdout.splitlines())
    for figure in ("host", "device", "legato"):
        assert last[figure] - second[figure] < 16 * MIB
        assert last[figure] - first[figure] < 128 * MIB
