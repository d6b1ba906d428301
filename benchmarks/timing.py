"""Timing, and the row of the table that each comparison gives."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch

import legato as lg


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    #: In seconds, or in bytes if `is_memory`.
    ours: float
    theirs: float
    #: The least that `theirs / ours` should be.
    target: float
    is_memory: bool = False


def nothing():
    pass


def wall(function, wait=nothing, *, batch=1, repeats=15, warmups=3):
    """The median time of one call, from `repeats` timings of `batch` calls and a wait."""
    times = []
    for _ in range(warmups + repeats):
        start = time.perf_counter()
        for _ in range(batch):
            function()
        wait()
        times.append((time.perf_counter() - start) / batch)
    return statistics.median(times[warmups:])


def graphed(function):
    """`function` captured as a CUDA graph, which leaves its Python out, and what it returned."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            function()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def require_agreement(work, ours, theirs, tolerance):
    """Stop unless the relative L2 error between the two results is within `tolerance`."""
    theirs = theirs.float().cpu().numpy()
    error = np.linalg.norm(np.asarray(lg.astype(ours, lg.float32)) - theirs) / np.linalg.norm(
        theirs
    )
    if not error <= tolerance:
        raise SystemExit(f"{work}: legato and the peer differ by {error:.2g}")
