"""Thousands of small complex matrices, as a beamformer has: 32 recordings of 257 bins.

PyTorch's `eigh` waits for the device to learn whether it converged, so no graph can hold it.
"""

import torch

import legato as lg
from benchmarks.timing import BATCH, Row, Work, noise, require_agreement, wall

COUNT, SIZE = 8224, 8
TARGET = 3
SHAPE = f"{COUNT:,} complex matrices of {SIZE}×{SIZE}"  # noqa: RUF001


def covariances():
    torch.manual_seed(0)
    frames = noise(COUNT, SIZE, 4 * SIZE, dtype=torch.complex64)
    return frames @ frames.mH


def solve_row():
    tensors = [covariances(), noise(COUNT, SIZE, 1, dtype=torch.complex64)]
    work = Work(f"solve, {SHAPE}", lg.linalg.solve, tensors)

    def solve(a, b):
        return torch.linalg.solve_ex(a, b).result  # `solve` would also wait, to check for errors.

    return work.against("PyTorch's solve_ex in a graph", solve, target=TARGET, tolerance=1e-5)


def eigh_row():
    a = covariances()
    work = Work(f"eigh, {SHAPE}", lg.linalg.eigh, [a])
    values, vectors = work.run()
    require_agreement(work.name, values, torch.linalg.eigh(a).eigenvalues, 1e-5)
    # Each eigenvector's phase is free, so they are checked by the matrix that they make.
    require_agreement(work.name, (vectors * values[:, None]) @ vectors.mT.conj(), a, 1e-5)
    theirs = wall(lambda: torch.linalg.eigh(a), torch.cuda.synchronize, batch=BATCH, repeats=7)
    return Row(work.name, "eager PyTorch", work.seconds, theirs, TARGET)


def rows():
    yield solve_row()
    yield eigh_row()
