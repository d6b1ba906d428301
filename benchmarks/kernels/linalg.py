"""Thousands of small complex matrices, as a beamformer has: 32 recordings of 257 bins."""

import torch

import legato as lg
from benchmarks.timing import Row, Work, noise, require_agreement, wall

COUNT, SIZE = 8224, 8
TARGET = 3
# Dereverberation by WPE, with 8 microphones and 8 taps, of 4 recordings.
WPE_COUNT, WPE_SIZE = 1028, 64
# A launch is shorter than a call from Python. With PDL, ours overlap: a lone one takes longer.
REPETITIONS = 8


def covariances(count=COUNT, size=SIZE):
    torch.manual_seed(0)
    frames = noise(count, size, 4 * size, dtype=torch.complex64)
    return frames @ frames.mH


def title(name, a):
    count, size, _ = a.shape
    return f"{name}, {count:,} complex matrices of {size}×{size}"  # noqa: RUF001


def graph_row(name, operands, target=None):
    """PyTorch's `_ex` functions do not wait to check for errors, so a graph can hold them."""
    ours, theirs = getattr(lg.linalg, name), getattr(torch.linalg, f"{name}_ex")
    count = len(operands)

    def repeated(function):
        return lambda *xs: [function(*xs[n : n + count]) for n in range(0, len(xs), count)]

    tensors = [x * (n + 1) for n in range(REPETITIONS) for x in operands]
    work = Work(title(name, operands[0]), repeated(ours), tensors, REPETITIONS)
    peer = repeated(lambda *xs: theirs(*xs)[0])
    return work.against(f"PyTorch's {name}_ex in a graph", peer, target=target, tolerance=1e-5)


def against_eager(work, function, target=None):
    theirs = wall(lambda: function(*work.tensors), torch.cuda.synchronize, batch=5, repeats=7)
    return Row(work.name, "eager PyTorch", work.seconds, theirs, target)


def eager_row(name, operands, peer):
    """For what no graph of PyTorch's can hold."""
    work = Work(title(name, operands[0]), getattr(lg.linalg, name), operands)
    require_agreement(work.name, work.run(), peer(*operands), 1e-5)
    return against_eager(work, peer)


def rows():
    a = covariances()
    yield graph_row("solve", [a, noise(COUNT, SIZE, 1, dtype=a.dtype)], TARGET)
    yield graph_row("inv", [a])
    yield graph_row("cholesky", [a])
    # PyTorch makes each Q with launches of its own, so one recording is enough.
    yield eager_row("qr", [covariances(257)], torch.linalg.qr)
    large = [covariances(WPE_COUNT, WPE_SIZE), noise(WPE_COUNT, WPE_SIZE, SIZE, dtype=a.dtype)]
    yield eager_row("solve", large, lambda a, b: torch.linalg.solve_ex(a, b).result)
