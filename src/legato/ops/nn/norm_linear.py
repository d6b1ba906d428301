"""GEMVs that share an input, as in QKV fusion, and the norm before. The compiler finds these."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg.matmul import bmm
from legato.ops.nn.norms import layer_norm_p, rms_norm_p


def _sample(x: Array, gain: Array, first: Array, second: Array) -> list[Array]:
    return list(projections_p.many(x, gain, None, first.T, second.T, norm="layer", eps=1e-5))


@composite(
    samples=[
        Sample(
            _sample,
            *(Given(shape, dtypes.float16) for shape in ((rows, 40), (40,), (FREE, 40), (20, 40))),
        )
        for rows in (1, 11)
    ]
)
def projections_p(
    x: Array, gain: Array | None, shift: Array | None, *weights: Array, norm: str | None, eps: float
) -> list[Array]:
    """`x` [M, K], after the "layer" or "rms" norm if any, times each of `weights`."""
    if norm == "layer":
        x = layer_norm_p(x, gain, shift, rank=1, eps=eps)
    elif norm == "rms":
        x = rms_norm_p(x, gain, rank=1, eps=eps)
    return [bmm(x, weight) for weight in weights]
