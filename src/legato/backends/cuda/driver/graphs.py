"""Capturing launches as one CUDA graph, with loops and branches as conditional nodes."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from legato.backends.cuda.driver.api import cu, ok
from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.launches import Conditional, KernelLaunch, Launch
from legato.backends.cuda.nvrtc import SET_CONDITION

_THREAD_LOCAL = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL


class CapturedGraph:
    """Make and launch it under the device's lock."""

    def __init__(
        self, context: Context, launches: Sequence[Launch], addresses: Sequence[int]
    ) -> None:
        self._context = context
        self._addresses = list(addresses)
        # Our kernels that use a moving address, each with its node.
        self._patchable: list[tuple[KernelLaunch, Any]] = []
        graph = ok(cu.cuGraphCreate(0))
        weakref.finalize(self, context.garbage.append, (cu.cuGraphDestroy, graph))
        self._record(graph, launches, depth=0)
        self._executable = ok(cu.cuGraphInstantiate(graph, 0))
        weakref.finalize(self, context.garbage.append, (cu.cuGraphExecDestroy, self._executable))

    def launch(self, addresses: list[int]) -> None:
        """Only addresses that no library call uses may differ from those it was captured with."""
        if addresses != self._addresses:
            pairs = zip(addresses, self._addresses, strict=True)
            moved = {number for number, (new, old) in enumerate(pairs) if new != old}
            # If this is interrupted, the next launch must patch these again, whatever it is given.
            self._addresses = [0 if n in moved else x for n, x in enumerate(addresses)]
            for launch, node in self._patchable:
                if any(number in moved for _, number in launch.moving):
                    launch.patch(self._executable, node, addresses)
            self._addresses = addresses
        ok(cu.cuGraphLaunch(self._executable, self._context.stream))

    @contextmanager
    def _capturing(self, graph: Any, depth: int) -> Iterator[Any]:
        stream = self._context.capture_stream(depth)
        ok(cu.cuStreamBeginCaptureToGraph(stream, graph, None, None, 0, _THREAD_LOCAL))
        try:
            yield stream
        finally:
            ended = cu.cuStreamEndCapture(stream)
        ok(ended)

    def _record(self, graph: Any, launches: Sequence[Launch], depth: int) -> None:
        with self._capturing(graph, depth) as stream:
            after_ours = False
            for launch in launches:
                if isinstance(launch, KernelLaunch):
                    self._kernel(launch, stream, after_ours)
                elif isinstance(launch, Conditional):
                    self._conditional(launch, graph, stream, after_ours, depth)
                else:
                    launch.issue(stream, self._addresses)
                after_ours = isinstance(launch, KernelLaunch)

    def _kernel(self, launch: KernelLaunch, stream: Any, after_ours: bool) -> None:
        early = after_ours and self._context.gpu.arch >= 90
        (launch.issue_early if early else launch.issue)(stream, self._addresses)
        if launch.moving:
            self._patchable.append((launch, _last_node(stream)))

    def _conditional(
        self, launch: Conditional, graph: Any, stream: Any, after_ours: bool, depth: int
    ) -> None:
        context, looping = self._context, len(launch.bodies) == 1
        handle = ok(cu.cuGraphConditionalHandleCreate(graph, context.handle, 0, 0))
        function = context.function(SET_CONDITION, "set_condition")
        decide = KernelLaunch(function, 1, 1, [launch.predicate, int(handle), launch.fault])
        self._kernel(decide, stream, after_ours)

        kinds = cu.CUgraphConditionalNodeType
        params = cu.CUgraphNodeParams()
        params.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        params.conditional.handle, params.conditional.ctx = handle, context.handle
        params.conditional.type = (
            kinds.CU_GRAPH_COND_TYPE_WHILE if looping else kinds.CU_GRAPH_COND_TYPE_IF
        )
        params.conditional.size = len(launch.bodies)
        node = ok(cu.cuGraphAddNode(graph, [_last_node(stream)], None, 1, params))
        replace = cu.CUstreamUpdateCaptureDependencies_flags.CU_STREAM_SET_CAPTURE_DEPENDENCIES
        ok(cu.cuStreamUpdateCaptureDependencies(stream, [node], None, 1, replace))
        for number, body in enumerate(launch.bodies):
            self._record(
                params.conditional.phGraph_out[number], body + (decide,) * looping, depth + 1
            )


def _last_node(stream: Any) -> Any:
    (node,) = ok(cu.cuStreamGetCaptureInfo(stream))[3]
    return cu.CUgraphNode(int(node))
