"""Asking for the machine, from a process that `benchmarks.processes` started or one below it."""

import os
import socket
import time
from contextlib import contextmanager

#: The variable that holds the path of the scheduler's socket.
SCHEDULER = "LEGATO_BENCH_SCHEDULER"
#: A request is a process group in 8 bytes, or this, which asks for the time.
TIME = 0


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
                yield
            finally:
                # A process that was forked meanwhile would keep it open.
                scheduler.shutdown(socket.SHUT_WR)
    finally:
        os.environ[SCHEDULER] = path


@contextmanager
def _asked(path, request):
    with socket.socket(socket.AF_UNIX) as scheduler:
        scheduler.connect(path)
        scheduler.sendall(request.to_bytes(8))
        yield scheduler
