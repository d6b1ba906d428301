"""The two ways to queue a bound plan: launch by launch, or as a graph."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from legato._util.lru import Lru
from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.launch.concurrency import choose_order
from legato.backends.cuda.driver.launch.graphs import CapturedGraph, GraphExec
from legato.backends.cuda.driver.launch.launches import (
    Conditional,
    KernelLaunch,
    Launch,
    LibraryLaunch,
    PlainLaunch,
    RuntimeArgument,
)
from legato.backends.cuda.driver.memory.pool import block_size
from legato.backends.cuda.driver.memory.storage import CudaStorage
from legato.compiler.schedule.dependencies import Order, in_line

# Up to this many launches, with a library's counted twice, cost less from Python than keeping a
# graph's addresses current. With PDL they also follow the call before more closely than a graph.
_MAX_DIRECT = 4
# A library operand that moves between calls is copied if it is no larger than this.
_MAX_STATIC_BYTES = 4 << 20
# With fewer launches such a copy would show and a capture is quick, so more graphs are tried first.
_MIN_LAUNCHES_TO_COPY = 48
_TOPOLOGIES_KEPT = 48
_GRAPHS_KEPT = 8
# Another library may take one program through all the layers of a model, each with its weights.
_SHARED_GRAPHS_KEPT = 128
# Patching half as many nodes as this costs too little to be worth more graphs.
_MIN_LAUNCHES_BY_ADDRESSES = 12
# The addresses of arrays up to this size seldom recur, so their nodes are patched.
_MAX_PATCHED_BYTES = 1 << 20

Borrow: TypeAlias = Callable[[CapturedGraph], GraphExec]


@dataclass(frozen=True)
class Operand:
    """One of the arrays whose address each call supplies."""

    nbytes: int
    is_input: bool
    is_output: bool


class Direct:
    def __init__(self, launches: Sequence[PlainLaunch]) -> None:
        self._launches = [(x.issue, isinstance(x, KernelLaunch)) for x in launches]

    def queue(self, addresses: list[int], stream: Any, pdl: bool) -> None:
        """Without `pdl`, none of our kernels starts before all earlier calls have ended."""
        for issue, is_kernel in self._launches:
            issue(stream, addresses, pdl)
            pdl |= is_kernel


class UpdatedGraphs:
    """The graphs that a plan's first call at new sizes updates in place, one for each topology.

    The topology changes where a launch has nothing to do, or cuBLASLt splits K. A launch with
    another cluster counts as a change too.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._graphs: Lru[GraphExec] = Lru(_TOPOLOGIES_KEPT)

    def updated_to(self, captured: CapturedGraph, kind: Hashable) -> GraphExec:
        """Launch it before giving up the device's lock. Only graphs of one `kind` share one."""
        graph = captured.graph
        key = kind, graph.node_count, tuple(captured.attributes)
        found = self._graphs.find(key)
        if found and found.update(graph):
            return found
        self._graphs.forget(key)
        return self._graphs.keep(key, GraphExec(self._context, graph))


class Graphs:
    """Keeps a graph for each set of addresses that library calls see, and patches the others.

    With `borrow`, the first call updates another's graph, since these sizes may never come again.
    """

    def __init__(
        self,
        context: Context,
        launches: Sequence[Launch],
        operands: Sequence[Operand],
        kept: int,
        borrow: Borrow | None,
    ) -> None:
        self._context, self._launches, self._operands = context, launches, operands
        self._kept, self._borrow = kept, borrow
        self._order: Order | None = None
        self._keyed = sorted(set(_library_operands(launches)))
        #: Small operands that were seen to move, each with the static buffer that stands in for it.
        self._static_buffers: dict[int, CudaStorage] = {}
        self._captures_before_copying = _GRAPHS_KEPT * (len(launches) < _MIN_LAUNCHES_TO_COPY)
        self._graphs: Lru[CapturedGraph] = Lru(kept)
        self._last_key: tuple[int, ...] | None = None

    def queue(self, addresses: list[int], stream: Any, pdl: bool) -> None:
        """A graph starts when all earlier calls have ended, whatever `pdl` allows."""
        seen, key = self._view(addresses)
        if self._borrow:
            borrow, self._borrow, self._last_key = self._borrow, None, key
            borrow(self._capture(key, seen, in_line(len(self._launches)))).launch(stream)
            if any(isinstance(launch, Conditional) for launch in self._launches):
                # The driver allows a graph with conditional nodes one instance at a time.
                self._graphs.forget(key)
            return
        if self._order is None:
            self._order = choose_order(self._launches)
            if self._order != in_line(len(self._launches)):
                self._graphs = Lru(self._kept)
        graph = self._graphs.find(key)
        if graph is None:
            self._give_static_buffers(key)
            if stream is not self._context.stream:
                # The pool is in our stream's order.
                self._context.external_streams.hand_to(int(stream))
            seen, key = self._view(addresses)
            graph = self._graphs.find(key) or self._capture(key, seen, self._order)
        self._last_key = key

        for number in self._static_buffers:
            if self._operands[number].is_input:
                self._copy(number, addresses[number], seen[number], stream)
        graph.launch(seen, stream)
        for number in self._static_buffers:
            if self._operands[number].is_output:
                self._copy(number, seen[number], addresses[number], stream)

    def _capture(self, key: Hashable, addresses: list[int], order: Order) -> CapturedGraph:
        graph = _capture(self._context, self._launches, addresses, order)
        self._captures_before_copying -= 1
        return self._graphs.keep(key, graph)

    def _view(self, addresses: list[int]) -> tuple[list[int], tuple[int, ...]]:
        """The addresses that the graph sees, and those of them that choose the graph."""
        seen = addresses.copy()
        for number, static in self._static_buffers.items():
            seen[number] = static.address
        return seen, tuple([seen[number] for number in self._keyed])

    def _give_static_buffers(self, key: tuple[int, ...]) -> None:
        if self._captures_before_copying > 0:
            return
        previous = self._last_key or key
        for number, new, old in zip(self._keyed, key, previous, strict=True):
            nbytes = self._operands[number].nbytes
            if new != old and nbytes <= _MAX_STATIC_BYTES and number not in self._static_buffers:
                self._static_buffers[number] = CudaStorage.new(self._context, block_size(nbytes))
                self._graphs = Lru(self._kept)

    def _copy(self, number: int, source: int, target: int, stream: Any) -> None:
        ok(cu.cuMemcpyDtoDAsync(target, source, self._operands[number].nbytes, stream))


class GraphsByAddresses:
    """For another library's calls, between which most arrays may move, as in training.

    Patching most nodes costs as much as launching them, and a capture several times that. So such
    a call is launched directly, and gets a graph of its own once its addresses recur.
    """

    def __init__(
        self,
        context: Context,
        launches: Sequence[PlainLaunch],
        operands: Sequence[Operand],
        usual: Graphs,
    ) -> None:
        self._context, self._launches, self._usual = context, launches, usual
        self._direct = Direct(launches)
        #: For each runtime argument, the launches that use it.
        self._users = defaultdict[int, set[int]](set)
        for n, launch in enumerate(launches):
            own = launch.runtime_arguments if isinstance(launch, KernelLaunch) else ()
            for number in (*(number for _, number in own), *_library_operands([launch])):
                self._users[number].add(n)
        large = (n for n, x in enumerate(operands) if x.nbytes > _MAX_PATCHED_BYTES)
        self._keyed = sorted({*large, *_library_operands(launches)})
        self._graphs: Lru[CapturedGraph] = Lru(_SHARED_GRAPHS_KEPT)
        self._seen: Lru[bool] = Lru(_SHARED_GRAPHS_KEPT)
        #: The addresses of the last call that `usual` queued.
        self._last: list[int] = []

    def queue(self, addresses: list[int], stream: Any, pdl: bool) -> None:
        if addresses == self._last:
            self._usual.queue(addresses, stream, pdl)
        elif graph := self._graphs.find(key := tuple(map(addresses.__getitem__, self._keyed))):
            graph.launch(addresses, stream)
        elif not self._has_mostly_moved(addresses):
            self._last = addresses
            self._usual.queue(addresses, stream, pdl)
        elif self._seen.find(key):
            # Branches would take the host longer to launch, and here its time is what counts.
            order = in_line(len(self._launches))
            graph = _capture(self._context, self._launches, addresses, order)
            self._graphs.keep(key, graph).launch(addresses, stream)
        else:
            self._seen.keep(key, True)
            self._direct.queue(addresses, stream, pdl)

    def _has_mostly_moved(self, addresses: list[int]) -> bool:
        moved = itertools.compress(itertools.count(), map(operator.ne, addresses, self._last))
        users = set[int]().union(*map(self._users.__getitem__, moved))
        return 2 * len(users) > max(len(self._launches), _MIN_LAUNCHES_BY_ADDRESSES)


def _capture(
    context: Context, launches: Sequence[Launch], addresses: list[int], order: Order
) -> CapturedGraph:
    context.collect()
    return context.pool.make_room_for(
        None, lambda: CapturedGraph(context, launches, addresses, order)
    )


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
    borrow: Borrow | None,
    kept: int = _GRAPHS_KEPT,
) -> Direct | Graphs:
    plain = [launch for launch in launches if not isinstance(launch, Conditional)]
    cost = len(plain) + sum(isinstance(launch, LibraryLaunch) for launch in plain)
    if len(plain) == len(launches) and cost <= _MAX_DIRECT:
        return Direct(plain)
    return Graphs(context, launches, operands, kept, borrow)


def foreign_replayer(
    context: Context, launches: Sequence[Launch], operands: Sequence[Operand], borrow: Borrow | None
) -> Direct | Graphs | GraphsByAddresses:
    """For calls on another library's memory."""
    usual = replayer(context, launches, operands, borrow, _SHARED_GRAPHS_KEPT)
    plain = [launch for launch in launches if not isinstance(launch, Conditional)]
    if isinstance(usual, Direct) or len(plain) < len(launches):
        return usual
    return GraphsByAddresses(context, plain, operands, usual)
