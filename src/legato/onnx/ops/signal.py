"""Fourier transforms. ONNX holds a complex number as a last axis of 2."""

from __future__ import annotations

import numpy as np

import legato as lg
from legato import Array
from legato.onnx import limits
from legato.onnx.importer.graphs import Host, Node, as_dtype
from legato.onnx.importer.registry import Ints, Sizes, op
from legato.onnx.importer.values import widened
from legato.onnx.shapes import sizes
from legato.onnx.shapes.sizes import as_axis


def _numbers(x: Array) -> Array:
    wide = widened(x)
    return wide[..., 0] if sizes.fixed(x.shape[-1]) == 1 else wide[..., 0] + wide[..., 1] * 1j


def _pairs(z: Array, like: Array) -> Array:
    parts = [z.real, z.imag] if z.dtype.kind == "c" else [z]
    return lg.stack(parts, axis=-1).astype(like.dtype)


@op("DFT", precision="wide")
def dft(
    x: Array,
    length: Sizes | None = None,
    axis: Ints | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Array:
    given = (-2 if node.version >= 20 else 1) if axis is None else int(np.ravel(axis)[0])
    limits.check_shape(length or ())
    function = getattr(lg.fft, "i" * inverse + "r" * onesided + "fft")
    return _pairs(function(_numbers(x), length[0] if length else None, as_axis(given, x.ndim)), x)


@op("STFT", precision="wide")
def stft(
    x: Array,
    step: Ints,
    window: Array | None = None,
    length: Ints | None = None,
    *,
    onesided: int = 1,
) -> Array:
    signal = _numbers(x) if x.ndim == 3 else widened(x)
    size = length[0] if length else sizes.fixed(window.shape[0]) if window is not None else step[0]
    limits.TABLE.check(size)
    weights = lg.ones(size, widened(x).dtype) if window is None else widened(window)
    if onesided:
        return _pairs(lg.signal.stft(signal, size, step[0], window=weights, center=False).mT, x)
    starts = lg.arange((signal.shape[-1] - size) // step[0] + 1)[:, None] * step[0]
    return _pairs(lg.fft.fft(signal[:, starts + lg.arange(size)] * weights), x)


@op("MelWeightMatrix")
def mel_weights(
    bands: Ints, length: Ints, rate: Ints, low: Host, high: Host, *, output_datatype: int = 1
) -> Host:
    """Triangles whose corners lie on whole bins."""
    limits.TABLE.check(max(bands[0], 1) * max(length[0] // 2 + 1, 1))
    first, last = (2595 * np.log10(1 + float(edge) / 700) for edge in (low.item(), high.item()))
    mels = first + np.arange(bands[0] + 2) * (last - first) / (bands[0] + 2)
    corners = (length[0] + 1) * 700 * (10 ** (mels / 2595) - 1) // rate[0]
    left, peak, right, bins = (
        corners[:-2],
        corners[1:-1],
        corners[2:],
        np.arange(length[0] // 2 + 1)[:, None],
    )
    rising, falling = (
        (bins - left) / np.maximum(peak - left, 1),
        (right - bins) / np.maximum(right - peak, 1),
    )
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    return weights.astype(as_dtype(output_datatype))
