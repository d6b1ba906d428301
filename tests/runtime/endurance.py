"""Long runs for `test_memory.py`. Each prints the memory in use three times on its way."""

import functools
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


def network(x, row, w):
    y = abs(x @ w) @ w
    return y + y[row]


def caller():
    """A function that makes checked calls. One in fifty has a bad index."""
    # Whole numbers, so that every result is exact.
    random = np.random.default_rng(0)
    table, weight = (random.integers(-4, 5, (n, 32)).astype(np.float32) for n in (2 * SHAPES, 32))
    products = abs(table @ weight) @ weight
    f, w = lg.jit(network, dynamic={"x": {0: "rows"}}), lg.asarray(weight)

    def call(seed, count):
        draws = np.random.default_rng(seed).integers([SHAPES, SHAPES, 50], size=(count, 3))
        for first, last, good in draws.tolist():
            rows = slice(first, first + last + 1)
            try:
                result = np.asarray(f(table[rows], last + (not good), w))
            except IndexError:
                assert not good
            else:
                assert good and result.tobytes() == (products[rows] + products[rows][-1]).tobytes()

    return call


def calls():
    call = functools.partial(caller(), count=-(-CALLS // (3 * THREADS)))
    for third in range(3):
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(call, range(third * THREADS, (third + 1) * THREADS)))
        report()


def transforms():
    for lengths in [*np.array_split(np.arange(1000, 3001), 2), range(1000, 3001)]:
        for n in map(int, lengths):
            assert abs(np.asarray(lg.fft.rfft(lg.ones(n)))[0] - n) <= n * 2e-6
        report()


if __name__ == "__main__":
    START = time.monotonic()
    {"calls": calls, "transforms": transforms}[sys.argv[1]]()
