"""The values that are known while tracing, since they are computed from constants alone."""

import itertools
import math
from collections.abc import Callable

from legato._util.errors import OutOfRangeError
from legato.compiler.interpreter import interpret
from legato.ir import dim, dtypes
from legato.ir.dtypes import HostArray
from legato.ir.graph import Graph, Node, Value
from legato.ops.core.apply import constant_p
from legato.ops.core.definition import Definition

# A longer chain, asked for at each of its links, would take quadratic time.
_MAX_SCALAR_NODES = 16


def ancestors(value: Value, is_allowed: Callable[[Node], bool]) -> list[Node] | None:
    """The nodes that compute `value`, in order, unless it needs an input or any other node."""
    ordered: dict[Node, None] = {}
    pending = [(value.node, False)]
    while pending:
        node, is_ready = pending.pop()
        if node is None or not (is_ready or is_allowed(node)):
            return None
        if is_ready:
            ordered[node] = None
        elif node not in ordered:
            pending += [(node, True), *((x.node, False) for x in node.inputs)]
    return list(ordered)


def host_value(value: Value, max_size: int, max_nodes: float = math.inf) -> HostArray | None:
    """Its elements, if no array on the way has more than `max_size` or is on a device."""

    visits = itertools.count()

    def is_known(node: Node) -> bool:
        assert isinstance(node.op, Definition)
        if next(visits) >= max_nodes:
            return False
        if node.subgraphs or (node.op is constant_p and not node.params["data"].on_host):
            return False
        sizes = [*node.op.sizes_in(node.params), *(n for x in node.outputs for n in x.type.shape)]
        is_static = not dim.names_in(sizes) and node.defines is None
        return is_static and all(x.type.size <= max_size for x in node.outputs)

    nodes = ancestors(value, is_known)
    try:
        return None if nodes is None else interpret(Graph((), tuple(nodes), (value,)), {})[0]
    except OutOfRangeError:
        return None  # It is for the program to report, if it gets there.


def scalar_of(value: Value) -> float | None:
    is_real = dtypes.kind(value.type.dtype) in ("int", "float")
    found = (
        host_value(value, 1, _MAX_SCALAR_NODES)
        if is_real and dim.same(value.type.size, 1)
        else None
    )
    return None if found is None else float(found.item())
