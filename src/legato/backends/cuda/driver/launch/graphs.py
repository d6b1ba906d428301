"""Capturing launches as one CUDA graph, with loops and branches as conditional nodes."""

from __future__ import annotations

import itertools
import operator
import weakref
from collections.abc import Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.launch.launches import (
    Conditional,
    KernelLaunch,
    Launch,
    LibraryLaunch,
)
from legato.compiler.schedule.dependencies import Order, in_line

_KERNEL = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL
_CLUSTER = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
_COOPERATIVE = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
_UPDATE_REFUSED = cu.CUresult.CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE
_THREAD_LOCAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


@contextmanager
def capturing(stream: Any, graph: Any) -> Iterator[Any]:
    """Make what is queued on `stream` the nodes of `graph`."""
    ok(cu.cuStreamBeginCaptureToGraph(stream, graph, None, None, 0, _THREAD_LOCAL))
    try:
        yield stream
    finally:
        ended = cu.cuStreamEndCapture(stream)
    ok(ended)


class Graph:
    """It is destroyed once nothing refers to it, and the work queued by then has ended."""

    def __init__(self, context: Context) -> None:
        self.handle = ok(cu.cuGraphCreate(0))
        weakref.finalize(self, context.discard, cu.cuGraphDestroy, self.handle)

    @property
    def node_count(self) -> int:
        return int(ok(cu.cuGraphGetNodes(self.handle, 0))[1])


class GraphExec:
    """An instantiated graph. A change to it affects only the launches that are queued later."""

    def __init__(self, context: Context, graph: Graph) -> None:
        # The kernels that decide loops and branches hold its conditional handles.
        self._graph = graph
        self.handle = context.pool.make_room_for(
            None, lambda: ok(cu.cuGraphInstantiate(graph.handle, 0))
        )
        weakref.finalize(self, context.discard, cu.cuGraphExecDestroy, self.handle)
        context.graphs += 1

    def update(self, graph: Graph) -> bool:
        """Make it do what `graph` does. False if the two differ in their topology.

        They must agree in `CapturedGraph.attributes`. A kernel that takes the place of one with a
        cluster would keep that cluster, and silently give wrong results.
        """
        result = cu.cuGraphExecUpdate(self.handle, graph.handle)
        if result[0] == _UPDATE_REFUSED:
            return False
        ok(result)
        self._graph = graph
        return True

    def upload(self, stream: Any) -> None:
        """Do ahead of time what the first launch would."""
        ok(cu.cuGraphUpload(self.handle, stream))

    def launch(self, stream: Any) -> None:
        ok(cu.cuGraphLaunch(self.handle, stream))


class CapturedGraph:
    """Make and launch it under the device's lock."""

    def __init__(
        self, context: Context, launches: Sequence[Launch], addresses: Sequence[int], order: Order
    ) -> None:
        self._context = context
        self._addresses = list(addresses)
        # For each runtime argument, the nodes of our kernels that use it.
        self._users: list[list[tuple[KernelLaunch, Any]]] = [[] for _ in addresses]
        self._executable: GraphExec | None = None
        self.graph = Graph(context)
        #: Those of each launch that `GraphExec.update` may leave as they were, and not say so.
        self.attributes: list[Hashable] = []
        self._library_attributes: dict[object, Hashable] = {}
        self._record(self.graph.handle, launches, order, depth=0)

    def instantiate(self) -> GraphExec:
        self._executable = self._executable or GraphExec(self._context, self.graph)
        return self._executable

    def launch(self, addresses: list[int], stream: Any) -> None:
        """Only addresses that no library call uses may differ from those it was captured with."""
        executable = self._executable or self.instantiate()
        if addresses != self._addresses:
            moved = list(
                itertools.compress(itertools.count(), map(operator.ne, addresses, self._addresses))
            )
            # If this is interrupted, the next launch must patch these again, whatever it is given.
            for number in moved:
                self._addresses[number] = 0
            for launch, node in {id(user): user for n in moved for user in self._users[n]}.values():
                launch.patch(executable.handle, node, addresses)
            self._addresses = addresses.copy()
        executable.launch(stream)

    def _record(self, graph: Any, launches: Sequence[Launch], order: Order, depth: int) -> None:
        # A launch follows the one before it anyway, so only forks and joins need to know nodes.
        jumps = {n: earlier for n, earlier in enumerate(order) if earlier != (n - 1,) * (n > 0)}
        ends: dict[int, Any] = dict.fromkeys(itertools.chain(*jumps.values()))
        #: For each launch so far, whether its last node is a kernel.
        kernels: list[bool] = []
        with capturing(self._context.capture_stream(depth), graph) as stream:
            for number, (launch, earlier) in enumerate(zip(launches, order, strict=True)):
                if number in jumps:
                    _follow(stream, [ends[n] for n in earlier])
                after_kernel = len(earlier) == 1 and kernels[earlier[0]]
                if isinstance(launch, KernelLaunch):
                    self._kernel(launch, stream, after_kernel)
                elif isinstance(launch, Conditional):
                    self._conditional(launch, graph, stream, after_kernel, depth)
                else:
                    self._library(launch, stream)
                kernels.append(
                    isinstance(launch, KernelLaunch)
                    or ok(cu.cuGraphNodeGetType(_last_node(stream))) == _KERNEL
                )
                if number in ends:
                    ends[number] = _last_node(stream)

    def _kernel(self, launch: KernelLaunch, stream: Any, after_kernel: bool) -> None:
        launch.issue(stream, self._addresses, pdl=after_kernel)
        self.attributes.append(launch.attributes)
        if launch.runtime_arguments:
            user = launch, _last_node(stream)
            for _, number in launch.runtime_arguments:
                self._users[number].append(user)

    def _library(self, launch: LibraryLaunch, stream: Any) -> None:
        """Identical layers share their `function`, so the driver is asked once for them all."""
        known = self._library_attributes.get(launch.function)
        before = set(map(int, _last_nodes(stream))) if known is None else set()
        launch.issue(stream, self._addresses)
        if known is None:
            known = tuple(_attributes(_last_node(stream), before))
            self._library_attributes[launch.function] = known
        self.attributes.append(known)

    def _conditional(
        self, launch: Conditional, graph: Any, stream: Any, after_kernel: bool, depth: int
    ) -> None:
        context, looping = self._context, len(launch.bodies) == 1
        handle = ok(cu.cuGraphConditionalHandleCreate(graph, context.handle, 0, 0))
        arguments = [launch.predicate, int(handle), launch.error_flag]
        decide = KernelLaunch(launch.decider, arguments)
        self._kernel(decide, stream, after_kernel)

        kinds = cu.CUgraphConditionalNodeType
        params = cu.CUgraphNodeParams()
        params.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        params.conditional.handle, params.conditional.ctx = handle, context.handle
        params.conditional.type = (
            kinds.CU_GRAPH_COND_TYPE_WHILE if looping else kinds.CU_GRAPH_COND_TYPE_IF
        )
        params.conditional.size = len(launch.bodies)
        node = ok(cu.cuGraphAddNode(graph, [_last_node(stream)], None, 1, params))
        _follow(stream, [node])
        for number, body in enumerate(launch.bodies):
            steps = body + (decide,) * looping
            self._record(
                params.conditional.phGraph_out[number], steps, in_line(len(steps)), depth + 1
            )


def _follow(stream: Any, nodes: Sequence[Any]) -> None:
    """Make what is captured next depend on `nodes` alone."""
    replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
    ok(cu.cuStreamUpdateCaptureDependencies(stream, list(nodes), None, len(nodes), replace))


def _last_nodes(stream: Any) -> list[Any]:
    return [cu.CUgraphNode(int(node)) for node in ok(cu.cuStreamGetCaptureInfo(stream))[3] or ()]


def _last_node(stream: Any) -> Any:
    (node,) = _last_nodes(stream)
    return node


def _attributes(node: Any, before: Container[int]) -> Iterator[Hashable]:
    """The cluster and cooperation of `node`, and of the nodes between `before` and it."""
    if ok(cu.cuGraphNodeGetType(node)) == _KERNEL:
        value = ok(cu.cuGraphKernelNodeGetAttribute(node, _CLUSTER))
        yield value.clusterDim.x, value.clusterDim.y, value.clusterDim.z
        yield ok(cu.cuGraphKernelNodeGetAttribute(node, _COOPERATIVE)).cooperative
    count = ok(cu.cuGraphNodeGetDependencies(node, 0))[-1]
    for other in ok(cu.cuGraphNodeGetDependencies(node, count))[0] if count else ():
        if int(other) not in before:
            yield from _attributes(other, before)
