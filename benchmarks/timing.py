"""Timing, and the row of the table that each comparison gives."""

import functools
import os
import statistics
import time
from dataclasses import dataclass

import optree
import torch

import legato as lg
from benchmarks.exclusive import alone

DEVICE = "cuda"
#: Calls queued before each wait, so that the host runs ahead and the device's time is what counts.
BATCH = 20
COMPILED = "torch.compile in a graph"
CACHES = ("LEGATO_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")


@dataclass(frozen=True)
class Row:
    work: str
    peer: str
    #: In seconds, in bytes if `is_memory`, or with no unit if `is_number`.
    ours: float
    theirs: float
    #: The least that `theirs / ours` should be.
    target: float | None
    is_memory: bool = False
    is_number: bool = False

    @property
    def ratio(self):
        return self.theirs / self.ours

    @property
    def is_missed(self):
        return self.target is not None and self.ratio < self.target


def noise(*shape, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, device=DEVICE)


def weights_of(module):
    """Copies of the weights of a PyTorch module, as legato's arrays, by name."""
    return {name: lg.asarray(x.contiguous()) for name, x in module.state_dict().items()}


def empty_caches(folder):
    """The environment for a new process whose compilers all keep their caches in `folder`."""
    return os.environ | {name: os.path.join(folder, name) for name in CACHES}


def nothing():
    pass


def wall(function, wait=nothing, *, batch=1, repeats=15, warmups=3):
    """The median time of one call, from `repeats` timings of `batch` calls and a wait."""
    if warmups:  # The first call may compile, which need not hold the other jobs up.
        function()
        wait()
        warmups -= 1
    times = []
    with alone():
        for _ in range(warmups + repeats):
            start = time.perf_counter()
            for _ in range(batch):
                function()
            wait()
            times.append((time.perf_counter() - start) / batch)
    return statistics.median(times[warmups:])


def in_turns(sides, rounds=7, **options):
    """The median time of each function and its wait. They take turns, as the machine drifts."""
    for function, wait in sides:
        for _ in range(3):  # "reduce-overhead" compiles, then records its graph.
            function()
        wait()
    with alone():
        times = [[wall(*side, warmups=1, **options) for side in sides] for _ in range(rounds)]
    return list(map(statistics.median, zip(*times, strict=True)))


def graphed(function, warm_up=None):
    """`function` captured as a CUDA graph, which leaves its Python out, and what it returned."""
    side, graph = _capture_stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            (warm_up or function)()
        torch.cuda.synchronize()
        # Not `torch.cuda.graph`, which empties the allocator's cache each time.
        graph.capture_begin()
        try:
            result = function()
        finally:
            graph.capture_end()
    return graph, result


@functools.cache
def _capture_stream():
    """One for all graphs, since cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()


def duration(seconds):
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def require_agreement(work, ours, theirs, tolerance):
    """Stop unless each relative L2 error is within `tolerance`. Results stay on the device."""
    for a, b in zip(optree.tree_leaves(ours), optree.tree_leaves(theirs), strict=True):
        if a.shape != b.shape:
            raise SystemExit(f"{work}: legato gives {a.shape} and the peer {tuple(b.shape)}")
        b = b.to(torch.promote_types(b.dtype, torch.float32))
        error = torch.linalg.vector_norm(torch.from_dlpack(a) - b) / torch.linalg.vector_norm(b)
        if not error <= tolerance:
            raise SystemExit(f"{work}: legato and the peer differ by {error:.2g}")


class Work:
    """legato's side of a row: `function`, compiled for row-major arrays equal to `tensors`.

    Work about as short as a call from Python is done `repetitions` times in each side's function.
    """

    def __init__(self, name, function, tensors, repetitions=1):
        self.name, self.tensors, self.repetitions = name, tensors, repetitions
        self.arrays = [lg.from_dlpack(tensor.contiguous()) for tensor in tensors]
        self.program = lg.jit(function).compile(*self.arrays)

    def run(self):
        return self.program(*self.arrays)

    @functools.cached_property
    def seconds(self):
        """The time of one repetition."""
        return self._time(self.run, lg.synchronize)

    def against(self, peer, function, *, target, tolerance, arrange=lambda result: result):
        """The row for `function` replayed from a graph. `arrange` gives its result our shape."""
        graph, wanted = graphed(lambda: function(*self.tensors))
        theirs = self._time(graph.replay, torch.cuda.synchronize)
        require_agreement(self.name, self.run(), arrange(wanted), tolerance)
        return Row(self.name, peer, self.seconds, theirs, target)

    def _time(self, function, wait):
        return wall(function, wait, batch=BATCH, repeats=7) / self.repetitions
