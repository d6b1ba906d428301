"""What the engine asks of a model, and what every such runner needs for its launches."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

import legato as lg
from legato.generation.cache_manager import Copies
from legato.generation.scheduler import Work
from legato.generation.sequence import TokenLogprob
from legato.generation.storage import Storage

Tokens: TypeAlias = list[tuple[int, TokenLogprob | None]]


class Launch(NamedTuple):
    """Queued work. `read` waits for it, and gives the new tokens of each of `rows`."""

    rows: list[Work]
    read: Callable[[], list[Tokens]]


class ModelRunner(Protocol):
    #: The pages of the KV cache, and a slot for whatever else a sequence has on the device.
    kv: Storage
    states: Storage
    #: The most sequences that run at once.
    max_rows: int
    #: Whether launches run beside the host, so that it pays to queue one ahead.
    is_async: bool

    @property
    def keeps_pools(self) -> bool:
        """Whether they are worth their memory while there is no work."""

    def clear(self) -> None:
        """Give back the pools."""

    def copy(self, copies: Copies) -> None: ...

    def prefill(self, chunks: list[Work]) -> Launch: ...

    def decode(self, rows: list[Work]) -> Launch: ...


class Buckets:
    """A program with a dynamic number of "rows", compiled for each range that has its own kernels.

    So one trace serves every batch size. `width` is the tokens that a row has in a step.
    """

    def __init__(self, program: lg.Program, most: int, is_async: bool, width: int = 1) -> None:
        tuned = (size // width for size in lg.extend.batch_buckets() if is_async)
        self._bounds = sorted({0, 1, most, *(size for size in tuned if size < most)})
        self._program = program
        self._specialized: dict[int, lg.Program] = {}

    @property
    def sizes(self) -> list[int]:
        """The most rows of each program."""
        return self._bounds[1:]

    def __getitem__(self, rows: int) -> lg.Program:
        below, most = next(pair for pair in itertools.pairwise(self._bounds) if rows <= pair[1])
        if most not in self._specialized:
            size = most if most == below + 1 else lg.Dim("rows", below + 1, most)
            self._specialized[most] = self._program.specialize(rows=size)
        return self._specialized[most]


def rounded(size: int, bits: int = 3) -> int:
    """Up to so many significant bits, so that launches of about one size share a CUDA graph."""
    return size + -size % (1 << max(size.bit_length() - bits, 0))


def table(rows: Iterable[Any], count: int, dtype: Any, fill: int = 0) -> np.ndarray[Any, Any]:
    """`rows`, and more up to `count`."""
    given = list(rows)
    return np.array(given + [[fill] * len(given[0])] * (count - len(given)), dtype)


def ragged_table(
    rows: list[Any], count: int, least: int, fill: int = 0, bits: int = 3
) -> np.ndarray[Any, Any]:
    """As `table`, for integers in rows of any lengths. It has at least `least` columns."""
    longest = max(map(len, rows))
    width = least if longest <= least else rounded(longest, bits)
    return table(([*row, *[fill] * (width - len(row))] for row in rows), count, np.int32, fill)
