"""Laying audio out as a batch, in memory that crosses to the device without another copy."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import Any, TypeAlias

import numpy as np

import legato as lg
from legato.speech.frames import PCM_STEP, Floats, Spliced, is_pcm

_COPYING_THREADS = 8
# A thread is woken for no fewer samples, which take about as long to copy as that does.
_LEAST_SHARE = 1 << 19
#: The array that tells how much work it is, and another argument.
_Job: TypeAlias = tuple[Floats, Any]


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
    """float32 [windows, length], padded with zeros."""
    starts = [(row * length, window) for row, window in enumerate(windows)]
    return laid_out(starts, (len(windows), length), pool, device, pads_rows=True)


def laid_out(
    starts: Sequence[tuple[int, Spliced]],
    shape: tuple[int, int],
    pool: Executor,
    device: str,
    pads_rows: bool = False,
) -> Any:
    """float32, with each one's samples from its flat index on, and anything at all elsewhere.

    16-bit samples cross to a GPU as they are.
    """
    are_pcm = device.startswith("cuda") and all(is_pcm(x) for _, w in starts for x in w.pieces)
    # Sizes are rounded up so that the pool of pinned memory has a block to give again.
    rounded = 1 << (shape[0] - 1).bit_length(), shape[1]
    batch = lg.pinned_empty(rounded, np.int16 if are_pcm else np.float32, device=device)[: shape[0]]
    flat, copies = batch.reshape(-1), list[_Job]()
    for start, window in starts:
        end = start
        for piece in window.pieces:
            copies.append((flat[end : end + piece.size].reshape(piece.shape), piece))
            end += piece.size
        if pads_rows:
            copies.append((flat[end : start + shape[1]], flat.dtype.type(0)))
    in_shares(_copy, copies, pool)
    sent = lg.extend.send(batch, device=device)
    return _widening(device)(sent) if are_pcm else sent


def warmup(device: str) -> None:
    """Compile what `laid_out` can need."""
    if device.startswith("cuda"):
        _widening(device).compile(lg.Spec([1, 1], lg.int16)).warmup()


def _copy(target: Floats, source: Any) -> None:
    if is_pcm(source) and not is_pcm(target):
        np.multiply(source, np.float32(PCM_STEP), out=target)
    else:
        target[...] = source


def in_shares(
    function: Callable[[Floats, Any], object], jobs: Sequence[_Job], pool: Executor
) -> None:
    """Call it with each job. The pool's threads get runs of about the same number of samples."""

    def run(share: Sequence[_Job]) -> None:
        for job in share:
            function(*job)

    total, done = sum(samples.size for samples, _ in jobs) + 1, 0
    count = 1 if isinstance(pool, Inline) else min(total // _LEAST_SHARE, _COPYING_THREADS)
    if count < 2:
        return run(jobs)
    shares: list[list[_Job]] = [[] for _ in range(count)]
    for job in jobs:
        shares[(done + job[0].size // 2) * count // total].append(job)
        done += job[0].size
    others = [pool.submit(run, share) for share in shares[1:]]
    try:
        run(shares[0])
    finally:
        for other in others:
            other.result()


@functools.cache
def _widening(device: str) -> Any:
    axes = {"pcm": {0: "windows", 1: "samples"}}
    return lg.jit(lambda pcm: pcm.astype(lg.float32) * PCM_STEP, dynamic=axes, device=device)
