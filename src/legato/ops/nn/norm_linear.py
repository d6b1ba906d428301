"""GEMVs that share an input, as in QKV fusion, and the norm before. The compiler finds these."""

from __future__ import annotations

from legato.ir import dtypes
from legato.ops.core.apply import composite
from legato.ops.core.array import Array
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.linalg import quantized
from legato.ops.linalg.matmul import bmm
from legato.ops.nn.norms import layer_norm_p, rms_norm_p


def normalized(
    x: Array, gain: Array | None, shift: Array | None, norm: str | None, eps: float
) -> Array:
    if norm == "layer":
        return layer_norm_p(x, gain, shift, rank=1, eps=eps)
    return rms_norm_p(x, gain, rank=1, eps=eps) if norm == "rms" else x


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
    x = normalized(x, gain, shift, norm, eps)
    return [bmm(x, weight) for weight in weights]


def _quantized_sample(x: Array, values: Array, scales: Array, bytes: Array) -> list[Array]:
    weights = quantized.pack_int4(values), scales, bytes, scales[..., :1]
    return list(quantized_projections_p.many(x, x[0], None, *weights, norm="rms", eps=1e-5))


@composite(
    samples=[Sample(_quantized_sample, *quantized.sample_operands(3, dtypes.float16))],
    fixed_sizes=lambda *operands, **params: [n for x in operands[1:] for n in x.shape],
)
def quantized_projections_p(
    x: Array, gain: Array | None, shift: Array | None, *weights: Array, norm: str | None, eps: float
) -> list[Array]:
    """The same for `weights` that are each a qweight and its scales."""
    x, pairs = normalized(x, gain, shift, norm, eps), zip(weights[::2], weights[1::2], strict=True)
    return [quantized.quantized_matmul_p(x, *pair, fp8_input=False) for pair in pairs]
