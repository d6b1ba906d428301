"""Long runs for `test_memory.py`. Each prints the memory in use after each third of it."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import legato as lg

THREADS, SHAPES, CALLS = 16, 1000, 100_000


def report():
    lg.synchronize()
    figures = {
        "host": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "device": 0,
        "legato": sum(lg.memory_stats().values()),
        "compiled": lg.compile_count(),
        "seconds": round(time.monotonic() - START),
    }
    if lg.zeros(0).device != "cpu":
        from cuda.bindings import driver

        _, free, total = driver.cuMemGetInfo()
        figures["device"] = total - free
    print(json.dumps(figures), flush=True)


def calls():
    """Whole numbers, so that every result is exact. One call in fifty has a bad index."""
    weight = np.random.default_rng(0).integers(-2, 3, (32, 32)).astype(np.float32)

    def network(x, row, w):
        y = abs(x @ w) @ w
        return y + y[row]

    f, w = lg.jit(network, dynamic={"x": {0: "rows"}}), lg.asarray(weight)

    def work(seed):
        random = np.random.default_rng(seed)
        for _ in range(-(-CALLS // (3 * THREADS))):
            rows, bad = int(random.integers(SHAPES)) + 1, random.random() < 0.02
            x = random.integers(-4, 5, (rows, 32), np.int8).astype(np.float32)
            try:
                result = np.asarray(f(x, rows if bad else rows - 1, w))
            except IndexError:
                assert bad
            else:
                assert not bad and np.array_equal(result, network(x, rows - 1, weight))

    for third in range(3):
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(work, range(third * THREADS, (third + 1) * THREADS)))
        report()


def transforms():
    for lengths in np.array_split(np.arange(1000, 3001), 3):
        for n in map(int, lengths):
            assert abs(np.asarray(lg.fft.rfft(lg.ones(n)))[0] - n) <= n * 2e-6
        report()


if __name__ == "__main__":
    START = time.monotonic()
    {"calls": calls, "transforms": transforms}[sys.argv[1]]()
