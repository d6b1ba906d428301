"""From a seed to its problems."""

from dataclasses import dataclass

from benchmarks.sweep import (
    attention,
    convolution,
    fft,
    indexing,
    matmul,
    norms,
    recurrences,
    reductions,
    scans,
    sorting,
)
from benchmarks.sweep.problem import FP32, Problem
from benchmarks.sweep.sizes import Picker

#: Each family's kinds, which take turns, and its share of the draws.
FAMILIES = {
    "matmul": (matmul.KINDS, 28),
    "convolution": (convolution.KINDS, 28),
    "attention": (attention.KINDS, 24),
    "norm": (norms.KINDS, 14),
    "reduction": (reductions.KINDS, 14),
    "scan": (scans.KINDS, 10),
    "sort": (sorting.KINDS, 14),
    "indexing": (indexing.KINDS, 14),
    "fft": (fft.KINDS, 14),
    "recurrence": (recurrences.KINDS, 12),
}
DRAWS = sum(share for _, share in FAMILIES.values())
#: A problem is drawn again if it would take over about 10 ms, or if its reference would not leave
#: room for the other processes. Float32 has no tensor cores.
MAX_FLOPS, MAX_FLOAT32_FLOPS = 4e12, 4e11
MAX_BYTES = 512 << 20


@dataclass(frozen=True)
class Draw:
    seed: int
    family: str
    number: int
    problem: Problem


def fits(problem):
    passes = 3 if problem.backward else 1
    most = MAX_FLOAT32_FLOPS if problem.dtype == FP32 else MAX_FLOPS
    nbytes = problem.largest * problem.dtype.itemsize
    return passes * problem.flops <= most and passes * nbytes <= MAX_BYTES


def draw(seed, family, number):
    """It depends on nothing else, so a run of one family repeats that part of the whole."""
    kinds, pick = FAMILIES[family][0], Picker(f"{seed} {family} {number}")
    while not fits(problem := kinds[(seed + number) % len(kinds)](pick)):
        pass
    return Draw(seed, family, number, problem)


def draws(seed, count=DRAWS, families=FAMILIES):
    """Those of the first `count` that are of `families`, which are mixed evenly."""
    places = sorted(
        ((number + 0.5) / share, family, number)
        for family, (_, share) in FAMILIES.items()
        for number in range(share * (count // DRAWS + 1))
    )
    return [draw(seed, family, n) for _, family, n in places[:count] if family in families]
