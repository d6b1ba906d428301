"""The likeliest few of a softmax, as a router chooses experts. The compiler finds these."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.nn.softmax import softmax_p
from legato.ops.reduce import reductions
from legato.ops.reduce.sorting import top_k


def _sample(x: Array) -> list[Array]:
    return list(softmax_top_k_p.many(x, count=3))


@composite(
    samples=[Sample(_sample, Given(shape, dtypes.float32)) for shape in ((FREE, 40), (2, 3, 3))],
    transparent=True,
)
def softmax_top_k_p(x: Array, *, count: int) -> list[Array]:
    """The `count` greatest of each row's softmax, their positions, and their sum."""
    values, positions = top_k(softmax_p(x, axis=x.ndim - 1), count)
    return [values, positions, reductions.sum(values, -1)]
