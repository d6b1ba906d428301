"""Laying audio out as a batch, in memory that crosses to the device without another copy."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any

import numpy as np

import legato as lg
from legato.speech.frames import PCM_STEP, Floats, Spliced, as_floats, is_pcm

_COPYING_THREADS = 8


@functools.cache
def copying_threads() -> Executor:
    """For short work that the device waits for. They last, as starting them would take longer."""
    return ThreadPoolExecutor(_COPYING_THREADS, "legato-staging")


os.register_at_fork(after_in_child=copying_threads.cache_clear)


class Inline(Executor):
    """For one short recording that is in memory already, threads would only add to its latency."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(fn(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future


def prepared(requests: Sequence[Any], pool: Executor) -> list[Spliced]:
    """The `samples` of each, after any `prepare` that it has."""
    jobs = [pool.submit(x.prepare, x.samples) if x.prepare else None for x in requests]
    return [job.result() if job else x.samples for job, x in zip(jobs, requests, strict=True)]


def staged(windows: Sequence[Spliced], length: int, pool: Executor, device: str) -> Any:
    """float32 [windows, length], padded with zeros. 16-bit samples cross to a GPU as they are."""
    are_pcm = device.startswith("cuda") and all(is_pcm(x) for w in windows for x in w.pieces)
    dtype = np.int16 if are_pcm else np.float32
    # Sizes are rounded up so that the pool of pinned memory has a block to give again.
    rows = 1 << (len(windows) - 1).bit_length()
    batch: Floats = lg.pinned_empty((rows, length), dtype, device=device)[: len(windows)]

    def fill(first: int) -> None:
        for row, window in zip(batch[first::shares], windows[first::shares], strict=True):
            end = 0
            for piece in window.pieces:
                same = as_floats(piece) if is_pcm(piece) and not are_pcm else piece
                row[end : end + piece.size] = same.ravel()
                end += piece.size
            row[end:] = 0

    shares = min(len(windows), _COPYING_THREADS)
    list((pool.map if shares > 1 else map)(fill, range(shares)))
    return _widening(device)(batch) if are_pcm else batch


@functools.cache
def _widening(device: str) -> Callable[[Any], lg.Array]:
    axes = {"pcm": {0: "windows", 1: "samples"}}
    return lg.jit(lambda pcm: pcm.astype(lg.float32) * PCM_STEP, dynamic=axes, device=device)
