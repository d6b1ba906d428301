"""Thousands of small complex matrices, as a beamformer has: 32 recordings of 257 bins.

PyTorch's `_ex` functions do not wait for the device to check for errors, so a graph can hold them.
"""

import torch

import legato as lg
from benchmarks.timing import Row, Work, noise, require_agreement, wall

COUNT, SIZE = 8224, 8
TARGET = 3
SHAPE = f"{COUNT:,} complex matrices of {SIZE}×{SIZE}"  # noqa: RUF001
# Dereverberation by WPE, with 8 microphones and 8 taps, of 4 recordings.
WPE_COUNT, WPE_SIZE = 1028, 64


def covariances(count=COUNT, size=SIZE):
    torch.manual_seed(0)
    frames = noise(count, size, 4 * size, dtype=torch.complex64)
    return frames @ frames.mH


def row(name, tensors, target=None):
    count, size, _ = tensors[0].shape
    title = f"{name}, {count:,} complex matrices of {size}×{size}"  # noqa: RUF001
    work, peer = Work(title, getattr(lg.linalg, name), tensors), getattr(torch.linalg, f"{name}_ex")
    return work.against(
        f"PyTorch's {name}_ex in a graph", lambda *xs: peer(*xs)[0], target=target, tolerance=1e-5
    )


def solve_row(count=COUNT, size=SIZE, columns=1, target=TARGET):
    tensors = [covariances(count, size), noise(count, size, columns, dtype=torch.complex64)]
    return row("solve", tensors, target)


def qr_row():
    """PyTorch makes each Q with launches of its own, so this is of one recording."""
    a = covariances(257)
    work = Work(f"qr, 257 complex matrices of {SIZE}×{SIZE}", lg.linalg.qr, [a])  # noqa: RUF001
    require_agreement(work.name, tuple(work.run()), tuple(torch.linalg.qr(a)), 1e-5)
    theirs = wall(lambda: torch.linalg.qr(a), torch.cuda.synchronize, repeats=7)
    return Row(work.name, "eager PyTorch", work.seconds, theirs, None)


def rows():
    yield solve_row()
    yield solve_row(WPE_COUNT, WPE_SIZE, SIZE, target=None)
    yield row("inv", [covariances()])
    yield row("cholesky", [covariances()])
    yield qr_row()
