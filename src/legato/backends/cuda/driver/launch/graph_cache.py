"""The two ways to queue a bound plan: launch by launch, or as a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from legato._util.lru import Lru
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.launch.concurrency import choose_order
from legato.backends.cuda.driver.launch.graphs import CapturedGraph
from legato.backends.cuda.driver.launch.launches import (
    Conditional,
    KernelLaunch,
    Launch,
    LibraryLaunch,
    RuntimeArgument,
)
from legato.backends.cuda.driver.memory.pool import block_size
from legato.backends.cuda.driver.memory.storage import CudaStorage

# Up to this many launches cost less from Python than keeping a graph's addresses current.
_MAX_DIRECT = 2
# A library operand that moves between calls is copied if it is no larger than this.
_MAX_STATIC_BYTES = 4 << 20
_GRAPHS_KEPT = 8
#: Another library may take one program through all the layers of a model, each with its weights.
SHARED_GRAPHS_KEPT = 128


@dataclass(frozen=True)
class Operand:
    """One of the arrays whose address each call supplies."""

    nbytes: int
    is_input: bool
    is_output: bool


class Direct:
    def __init__(self, launches: Sequence[KernelLaunch | LibraryLaunch]) -> None:
        self._launches = launches

    def queue(self, addresses: list[int], stream: Any) -> None:
        for launch in self._launches:
            launch.issue(stream, addresses)


class Graphs:
    """Keeps a graph for each set of addresses that library calls see, and patches the others."""

    def __init__(
        self, context: Context, launches: Sequence[Launch], operands: Sequence[Operand], kept: int
    ) -> None:
        self._order, self._kept = choose_order(launches), kept
        self._context, self._launches, self._operands = context, launches, operands
        self._keyed = sorted(set(_library_operands(launches)))
        #: Small operands that were seen to move, each with the static buffer that stands in for it.
        self._static_buffers: dict[int, CudaStorage] = {}
        self._graphs: Lru[CapturedGraph] = Lru(kept)
        self._last_key: tuple[int, ...] | None = None

    def queue(self, addresses: list[int], stream: Any) -> None:
        seen, key = self._view(addresses)
        graph = self._graphs.find(key)
        if graph is None:
            self._give_static_buffers(key)
            if stream is not self._context.stream:
                # The pool is in our stream's order.
                self._context.external_streams.hand_to(int(stream))
            seen, key = self._view(addresses)
            graph = self._graphs.find(key) or self._graphs.keep(key, self._capture(seen))
        self._last_key = key

        for number in self._static_buffers:
            if self._operands[number].is_input:
                self._copy(number, addresses[number], seen[number], stream)
        graph.launch(seen, stream)
        for number in self._static_buffers:
            if self._operands[number].is_output:
                self._copy(number, seen[number], addresses[number], stream)

    def _capture(self, addresses: list[int]) -> CapturedGraph:
        context = self._context
        context.collect()
        return context.pool.make_room_for(
            None, lambda: CapturedGraph(context, self._launches, addresses, self._order)
        )

    def _view(self, addresses: list[int]) -> tuple[list[int], tuple[int, ...]]:
        """The addresses that the graph sees, and those of them that choose the graph."""
        seen = addresses.copy()
        for number, static in self._static_buffers.items():
            seen[number] = static.address
        return seen, tuple([seen[number] for number in self._keyed])

    def _give_static_buffers(self, key: tuple[int, ...]) -> None:
        previous = self._last_key or key
        for number, new, old in zip(self._keyed, key, previous, strict=True):
            nbytes = self._operands[number].nbytes
            if new != old and nbytes <= _MAX_STATIC_BYTES and number not in self._static_buffers:
                self._static_buffers[number] = CudaStorage.new(self._context, block_size(nbytes))
                self._graphs = Lru(self._kept)

    def _copy(self, number: int, source: int, target: int, stream: Any) -> None:
        ok(cu.cuMemcpyDtoDAsync(target, source, self._operands[number].nbytes, stream))


def _library_operands(launches: Sequence[Launch]) -> Iterator[int]:
    for launch in launches:
        if isinstance(launch, LibraryLaunch):
            yield from (x.number for x in launch.arguments if isinstance(x, RuntimeArgument))
        elif isinstance(launch, Conditional):
            for body in launch.bodies:
                yield from _library_operands(body)


def replayer(
    context: Context,
    launches: Sequence[Launch],
    operands: Sequence[Operand],
    kept: int = _GRAPHS_KEPT,
) -> Direct | Graphs:
    plain = [launch for launch in launches if not isinstance(launch, Conditional)]
    if len(plain) == len(launches) <= _MAX_DIRECT:
        return Direct(plain)
    return Graphs(context, launches, operands, kept)
