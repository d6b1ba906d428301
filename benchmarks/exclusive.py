"""Asking for the machine, from a process that `benchmarks.processes` started or one below it."""

import os
import socket
from contextlib import contextmanager

#: The variable that holds the path of the scheduler's socket.
SCHEDULER = "LEGATO_BENCH_SCHEDULER"
#: A request is a process group in 8 bytes, or this, which asks that no job be stopped.
NOBODY = 0


def alone():
    """The other jobs stand still meanwhile, so compile first. It may be nested."""
    return _granted(os.getpgrp())


def uninterrupted():
    """Nobody is `alone` meanwhile. For cold starts, which are too long to time one by one."""
    return _granted(NOBODY)


@contextmanager
def _granted(request):
    # What is nested in this, or started from it, finds no scheduler and does not ask again.
    path = os.environ.pop(SCHEDULER, None)
    if path is None:
        yield
        return
    try:
        with socket.socket(socket.AF_UNIX) as scheduler:
            scheduler.connect(path)
            scheduler.sendall(request.to_bytes(8))
            scheduler.recv(1)
            try:
                yield
            finally:
                # A process that was forked meanwhile would keep it open.
                scheduler.shutdown(socket.SHUT_WR)
    finally:
        os.environ[SCHEDULER] = path
