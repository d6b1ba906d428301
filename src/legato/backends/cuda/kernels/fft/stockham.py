"""Planning a block's FFT: its radices, its threads, and how rows lie in shared memory."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from legato.backends.cuda.codegen.functors import Io
from legato.backends.cuda.codegen.kernel import KernelSpec
from legato.backends.cuda.target import REGISTERS_PER_SM
from legato.ir import dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import DType, HostArray
from legato.loops.printer import c_type
from legato.ops.signal.dft import roots_of_unity

# A butterfly's values take up to this many bytes of a thread's registers.
_BUTTERFLY_BYTES = 256
# Beyond this, a block's threads have too few registers each.
_MAX_THREADS = 512
# Registers for a thread beyond its butterflies. With more, too few blocks hide each other's waits.
_SPARE_REGISTERS = 32
# A convolution spills with so few.
_CIRCULAR_SPARE = 64
_BANK_ROW_BYTES = 128


def _factorings(n: int, count: int, largest: int) -> Iterator[tuple[int, ...]]:
    """Ascending ways to write `n` as `count` factors, those with a smaller last one first."""
    if count == 1:
        yield from [(n,)] * (n <= largest)
    else:
        for last in (f for f in range(2, largest + 1) if n % f == 0 and n > f):
            yield from ((*rest, last) for rest in _factorings(n // last, count - 1, last))


@functools.lru_cache(maxsize=1024)
def radices(n: int, dtype: DType, fewest: int = 1, largest: int = 0) -> tuple[int, ...] | None:
    """The fewest and most even radices for `n`, if a block can take a row with them."""
    largest = largest or _BUTTERFLY_BYTES // dtype.itemsize
    if n > largest * _MAX_THREADS:
        return None
    counts = (*range(fewest, 6), 1)
    found = next((x for count in counts for x in _factorings(n, count, largest)), None)
    # With the largest first, each later pass writes long contiguous stretches.
    return found[::-1] if found and n // found[-1] <= _MAX_THREADS else None


def _threads(n: int, rows: int, passes: Sequence[int]) -> int:
    return -(-rows * n // max(passes) // 32) * 32


def idle_fraction(n: int, rows: int, passes: Sequence[int]) -> float:
    """How much of a block's time its threads have no butterfly."""
    threads = _threads(n, rows, passes)
    offered = sum(-(-rows * n // radix // threads) * threads * radix for radix in passes)
    return 1 - rows * n * len(passes) / offered


@dataclass(frozen=True)
class _Step:
    """A step in which each of `count` places of each row is a thread's."""

    count: int
    across: bool

    def places(self, rows: int) -> tuple[HostArray, HostArray]:
        """The row and place of each of the first threads."""
        item = np.arange(min(rows * self.count, 256))
        return (
            (item % rows, item // rows) if self.across else (item // self.count, item % self.count)
        )


@dataclass(frozen=True)
class BlockPlan:
    n: int
    dtype: DType
    rows: int
    threads: int
    #: (radix, across, pad, pitch) as `Pass` in stockham.cuh takes them.
    passes: tuple[tuple[int, bool, int, int], ...]
    #: The places that a row takes when it is kept whole, or 0 if it never is.
    pitch: int
    pairs_across: bool

    @property
    def buffer(self) -> int:
        return self.rows * max(self.pitch, *(pitch for *_, pitch in self.passes))

    def spec(self, io: Io, name: str, file: str, blocks: Size, shared_bytes: int = 0) -> KernelSpec:
        """The kernel `name` of `file`.cuh, once `io` has all else that it needs."""
        tables, done = [], 1
        for radix, *_ in self.passes:
            powers = np.outer(np.arange(1, radix), np.arange(done if done > 1 else 0))
            tables.append(roots_of_unity(powers.ravel(), done * radix))
            done *= radix
        turns = roots_of_unity(np.arange(self.n // 2 + 1 if self.pitch else 1), 2 * self.n)
        twiddles = np.concatenate([*tables, turns]).astype(self.dtype)
        listed = ", ".join(f"Pass<{', '.join(str(int(x)) for x in each)}>" for each in self.passes)
        io.constants(N=self.n, ROWS=self.rows, THREADS=self.threads, PITCH=self.pitch)
        io.constants(TURNS=len(twiddles) - len(turns), PAIRS_ACROSS=self.pairs_across)
        io.line(f"typedef {c_type(self.dtype)} C;")
        io.line(f"typedef ::Passes<{listed}> Passes;")
        digits = 9 if self.dtype == dtypes.complex64 else 17
        table = "".join(
            f"{{{z.real:.{digits}g}, {z.imag:.{digits}g}}},\n" for z in twiddles.tolist()
        )
        io.line("static LG_FN C twiddle(u32 k) {")
        io.line(f"  static const C table[] = {{\n{table}}};")
        io.line("  return table[k];\n  }")
        held = max(
            -(-self.rows * self.n // radix // self.threads) * radix for radix, *_ in self.passes
        )
        registers = held * self.dtype.itemsize // 4 + (
            _CIRCULAR_SPARE if name == "circular" else _SPARE_REGISTERS
        )
        return io.spec(
            name,
            blocks,
            self.threads,
            min_blocks_per_sm=max(REGISTERS_PER_SM // (registers * self.threads), 1),
            header=f"fft/{file}.cuh",
            shared_bytes=max(self.buffer * self.dtype.itemsize, shared_bytes),
        )


@functools.lru_cache(maxsize=1024)
def plan_block(
    n: int,
    dtype: DType,
    passes: tuple[int, ...],
    rows: int,
    room: int,
    *,
    reads_across: bool = False,
    writes_across: bool = False,
    kept: bool = False,
    pairs_across: bool = False,
) -> BlockPlan | None:
    """The plan for `rows` rows in `room` bytes of shared memory, if they fit."""
    threads, places = _threads(n, rows, passes), room // dtype.itemsize // rows
    if threads > _MAX_THREADS or n + kept > places:
        return None
    last = len(passes) - 1
    steps = [
        _Step(n // radix, writes_across if number == last else reads_across)
        for number, radix in enumerate(passes)
    ]
    banks = _BANK_ROW_BYTES // dtype.itemsize

    def best(
        least: Callable[[int], int], pads: range, *accesses: tuple[_Step, Callable[..., HostArray]]
    ) -> tuple[int, int]:
        """The pad and pitch with the fewest bank conflicts, and then the least memory."""
        sampled = [(*step.places(rows), place) for step, place in accesses]

        def cost(pad: int, pitch: int) -> float:
            turns = (_conflicts(row * pitch + place(j, pad), banks) for row, j, place in sampled)
            return sum(turns) + 2 * pitch / n

        options = [
            (pad, least(pad) + more) for pad in pads for more in range(banks if rows > 1 else 1)
        ]
        return min((x for x in options if x[1] <= places), key=lambda x: cost(*x))

    planned, done = [], 1
    for radix, step, following in zip(passes, steps, steps[1:], strict=False):
        group = done * radix
        layout = best(
            lambda pad, group=group: n + n // group * pad,  # type: ignore[misc]
            range(min(banks, group // 2 + 1) if done % banks else 1),
            (step, lambda j, pad, done=done, group=group: j // done * (group + pad) + j % done),
            (following, lambda j, pad, group=group: j + j // group * pad),
        )
        planned.append((radix, step.across, *layout))
        done = group
    planned.append((passes[-1], steps[-1].across, 0, 0))
    whole = [(step, lambda j, pad: j) for step in (steps[-1], _Step(n // 2 + 1, pairs_across))]
    pitch = best(lambda pad: n + 1, range(1), *whole)[1] if kept else 0
    return BlockPlan(n, dtype, rows, threads, tuple(planned), pitch, pairs_across)


def _conflicts(addresses: HostArray, banks: int) -> float:
    """The turns that an access takes on average. Shared memory serves `banks` threads at once."""
    groups = np.arange(len(addresses)) // banks
    counts = np.bincount(groups * banks + addresses % banks, minlength=(groups[-1] + 1) * banks)
    return float(counts.reshape(-1, banks).max(1).mean())
