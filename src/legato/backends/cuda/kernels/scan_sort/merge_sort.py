"""The steps of the CPU's merge sort, which a saved program may hold, in terms of whole sorts."""

from legato.backends.cuda.target import Target
from legato.compiler.backend import Decomposition
from legato.ir.graph import Node
from legato.ops.core.array import Array
from legato.ops.indexing import gather
from legato.ops.reduce import sort_keys, sorting


def _sort_stretches(packed: Array, run: Array | None = None) -> Array:
    order = sorting.argsort(packed)
    regrouped = sorting.argsort(order // (sort_keys.TILE if run is None else 2 * run))
    return gather.take_along_axis(packed, gather.take_along_axis(order, regrouped))


def decompose(node: Node, target: Target) -> Decomposition:
    """For `sort_tiles_p` and `merge_runs_p`."""
    return Decomposition(_sort_stretches)
