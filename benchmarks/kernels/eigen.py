"""`eigh` and the SVD of many small matrices, as a beamformer has: 32 recordings of 257 bins.

PyTorch waits for the device to learn whether they converged, so no graph can hold its calls.
"""

import torch

import legato as lg
from benchmarks.kernels.linalg import COUNT, SIZE, TARGET, against_eager, covariances, title
from benchmarks.timing import Work, noise, require_agreement


def eigh_row(count, size, target=None):
    a = covariances(count, size)
    work = Work(title("eigh", a), lg.linalg.eigh, [a])
    values, vectors = work.run()
    require_agreement(work.name, values, torch.linalg.eigh(a).eigenvalues, 1e-5)
    # Each eigenvector's phase is free, so they are checked by the matrix that they make.
    require_agreement(work.name, (vectors * values[:, None]) @ vectors.mT.conj(), a, 1e-5)
    return against_eager(work, torch.linalg.eigh, target)


def eigvalsh_row(count, size):
    a = covariances(count, size)
    work = Work(title("eigvalsh", a), lg.linalg.eigvalsh, [a])
    require_agreement(work.name, work.run(), torch.linalg.eigvalsh(a), 1e-5)
    return against_eager(work, torch.linalg.eigvalsh)


def svd_row(count, size):
    torch.manual_seed(0)
    a = noise(count, size, size, dtype=torch.complex64)
    work = Work(title("svd", a), lg.linalg.svd, [a])
    u, s, vh = work.run()
    require_agreement(work.name, s, torch.linalg.svd(a).S, 1e-5)
    require_agreement(work.name, (u * s[:, None]) @ vh, a, 1e-5)
    return against_eager(work, torch.linalg.svd)


def rows():
    yield eigh_row(COUNT, SIZE, TARGET)
    yield eigvalsh_row(COUNT, SIZE)
    yield svd_row(COUNT, SIZE)
    yield eigh_row(1028, 32)
    yield svd_row(1028, 32)
    yield eigh_row(257, 64)
