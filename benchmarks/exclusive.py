"""Asking for the machine, from a process that `benchmarks.processes` started or one below it."""

import os
import socket
import sys
import time
from contextlib import contextmanager

#: The variable that holds the path of the scheduler's socket.
SCHEDULER = "LEGATO_BENCH_SCHEDULER"
#: A request is a process group in 8 bytes, or this, which asks for the time.
TIME = 0
#: While another process has work on the GPU, an empty kernel waits a time slice of over 1 ms.
#: The GPU counts as idle once so many in a row are back within so many seconds.
IDLE_PROBES, IDLE_SECONDS = 10, 300e-6
MAX_DRAIN_SECONDS = 5


def clock():
    """Seconds, less those for which jobs stood still. For cold starts, too long to time alone."""
    if (path := os.environ.get(SCHEDULER)) is None:
        return time.monotonic()
    with _asked(path, TIME) as scheduler:
        return int.from_bytes(scheduler.recv(8)) / 1e9


@contextmanager
def alone():
    """The other jobs stand still meanwhile, so compile first. It may be nested."""
    # What is nested in this, or started from it, finds no scheduler and does not ask again.
    path = os.environ.pop(SCHEDULER, None)
    if path is None:
        yield
        return
    try:
        with _asked(path, os.getpgrp()) as scheduler:
            scheduler.recv(1)
            try:
                _wait_for_idle_gpu()
                yield
            finally:
                # A process that was forked meanwhile would keep it open.
                scheduler.shutdown(socket.SHUT_WR)
    finally:
        os.environ[SCHEDULER] = path


def _wait_for_idle_gpu():
    """What the stopped jobs have queued still runs. A process without PyTorch does not wait."""
    torch = sys.modules.get("torch")
    if not (torch and torch.cuda.is_initialized()):
        return
    quick, deadline = 0, time.perf_counter() + MAX_DRAIN_SECONDS
    while quick < IDLE_PROBES and time.perf_counter() < deadline:
        time.sleep(IDLE_SECONDS)  # In which the GPU turns to any other process.
        start = time.perf_counter()
        torch.cuda._sleep(1)
        torch.cuda.synchronize()
        quick = quick + 1 if time.perf_counter() - start < IDLE_SECONDS else 0
    if quick < IDLE_PROBES:
        print("The GPU is still busy, so the next timing may be too long.", file=sys.stderr)


@contextmanager
def _asked(path, request):
    with socket.socket(socket.AF_UNIX) as scheduler:
        scheduler.connect(path)
        scheduler.sendall(request.to_bytes(8))
        yield scheduler
