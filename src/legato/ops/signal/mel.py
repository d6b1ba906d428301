"""A filter bank's energies in each frame of a waveform, and their gradients.

Each op's definition stores frames and spectra. Their kernels do not.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from legato.ir import dim, dtypes
from legato.ir.dim import Size
from legato.ir.dtypes import HostArray
from legato.ir.graph import TensorType
from legato.ops.core import rules
from legato.ops.core.apply import apply_many, composite
from legato.ops.core.array import Array
from legato.ops.core.conversion import astype
from legato.ops.core.definition import FREE, REGISTRY, Given, Sample
from legato.ops.indexing import gather
from legato.ops.linalg import matmul
from legato.ops.pointwise import arithmetic, logic
from legato.ops.reduce import reductions
from legato.ops.shape import views
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.sliding_window import overlap_add, windows
from legato.ops.signal import dft

# The frames of a tile take about this many bytes, so that several tiles share an SM.
_TILE_BYTES = 32 << 10
MAX_TILE_FRAMES = 128
# The filters' gradient is summed in at most this many parts, of this many elements in all.
_MAX_GROUPS = 256
_MAX_PARTIAL = 1 << 22


def frame_count(x: Array | TensorType, window: Array | TensorType, hop: int) -> Size:
    return dim.floordiv(x.shape[-1] - window.shape[0], hop) + 1


def tile_frames(window: Array | TensorType) -> int:
    """How many consecutive frames are handled together."""
    fitting = _TILE_BYTES // (int(window.shape[0]) * window.dtype.itemsize)
    return min(1 << max(fitting.bit_length() - 1, 0), MAX_TILE_FRAMES)


def host_bands(filters: HostArray) -> HostArray:
    """`bands_p` of filters that are known."""
    ranges = []
    for used in (filters != 0, filters.T != 0):
        places = np.arange(used.shape[1])
        first = np.where(used, places, len(places)).min(1, initial=len(places))
        ranges.append(np.stack([first, np.where(used, places + 1, 0).max(1, initial=0)], 1))
    ranges[0][ranges[0][:, 1] == 0] = 0, 1
    return np.concatenate(ranges).astype(np.int32)


def _bands_sample(filters: Array) -> Array:
    return bands_p(arithmetic.maximum(filters, 0))


@composite(samples=[Sample(_bands_sample, Given((FREE, 9), low=-9))])
def bands_p(filters: Array) -> Array:
    """For each filter the range of bins where it is not zero, and then the same for each bin.

    An empty filter has the first bin, so that a kernel which skips zeros still meets a NaN frame.
    """
    ranges: list[Array] = []
    for used in (filters != 0, filters.T != 0):
        places = astype(gather.along(1, used.shape[1], 2), dtypes.int32)
        first = reductions.reduce("min", logic.where(used, places, used.shape[1]), 1)
        end = reductions.reduce("max", logic.where(used, places + 1, 0), 1)
        if not ranges:
            first, end = logic.where(end == 0, 0, first), arithmetic.maximum(end, 1)
        ranges.append(views.stack([first, end], axis=1))
    return views.concat(ranges)


def _spectra(x: Array, window: Array, hop: int) -> Array:
    """[clips, frames, bins]"""
    (n_fft,) = window.shape
    return dft.transform(windows(x, -1, n_fft, hop) * window, n_fft // 2 + 1)


def _powers(spectra: Array, power: float) -> Array:
    if power < 1:
        # A magnitude whose square underflows still has such a power, and a slope, in range.
        return reductions.root(abs(spectra), power)
    energy = arithmetic.squared_magnitude(spectra)
    return energy if power == 2 else reductions.root(energy, power / 2)


def _to_frames(
    cotangent: Array, x: Array, window: Array, filters: Array, hop: int, power: float
) -> Array:
    """The cotangent of the frames after the window."""
    spectra = _spectra(x, window, hop)
    slope = matmul.bmm(cotangent.mT, filters) * power
    if power < 1:
        spectra, slope = arithmetic.sign(spectra), slope * reductions.root(abs(spectra), power - 1)
    elif power != 2:
        slope = slope * reductions.root(arithmetic.squared_magnitude(spectra), power / 2 - 1)
    (n_fft,) = window.shape
    return dft.real_inverse(spectra * (slope / dft.bin_weights(n_fft, x.dtype)), n_fft)


def _samples(name: str) -> list[Sample]:
    def sample(n_fft: int, hop: int, mels: int, power: float, dtype: dtypes.DType) -> Sample:
        def call(x: Array, window: Array, weights: Array) -> Any:
            filters = weights * (
                abs(gather.along(0, mels, 2) * 3 - gather.along(1, weights.shape[1], 2)) < 4
            )
            operands = x, window, filters, bands_p(filters)
            first = [mel_energy_p(*operands, hop=hop, power=1.0)] * (name != "mel_energy")
            return apply_many(REGISTRY[name], [*first, *operands], {"hop": hop, "power": power})

        shapes = (FREE, 20 * n_fft + 1), (n_fft,), (mels, n_fft // 2 + 1)
        return Sample(call, *(Given(shape, dtype, -1, 1) for shape in shapes))

    return [sample(48, 5, 9, 2.0, dtypes.float32), sample(16, 4, 3, 1.5, dtypes.float64)]


def _fixed_sizes(*operands: TensorType, **params: Any) -> list[Size]:
    return [size for x in operands[-3:] for size in x.shape]


@composite(
    samples=_samples("mel_to_samples"),
    fixed_sizes=_fixed_sizes,
    batch=rules.folded(shared=2),
)
def mel_to_samples_p(
    cotangent: Array,
    x: Array,
    window: Array,
    filters: Array,
    bands: Array,
    *,
    hop: int,
    power: float,
) -> Array:
    """The gradient that each tile's frames give the samples under them: [clips, tiles, span]."""
    frames, tile = (
        _to_frames(cotangent, x, window, filters, hop, power) * window,
        tile_frames(window),
    )
    clips, count, n_fft = frames.shape
    tiles = dim.ceildiv(count, tile)
    tiled = pad_axis(frames, 1, 0, tiles * tile - count).reshape(clips, tiles, tile, n_fft)
    return overlap_add(tiled, hop, (tile - 1) * hop + n_fft)


@composite(samples=_samples("mel_to_filters"), fixed_sizes=_fixed_sizes)
def mel_to_filters_p(
    cotangent: Array,
    x: Array,
    window: Array,
    filters: Array,
    bands: Array,
    *,
    hop: int,
    power: float,
) -> Array:
    """The gradient of the filters from each group of consecutive tiles: [groups, mels, bins]."""
    (clips, _, count), tile = cotangent.shape, tile_frames(window)
    tiles = dim.ceildiv(count, tile)
    most = dim.minimum(dim.floordiv(_MAX_PARTIAL, dim.maximum(filters.size, 1)), _MAX_GROUPS)
    groups = dim.maximum(dim.minimum(clips * tiles, most), 1)
    each = dim.ceildiv(clips * tiles, groups)

    def grouped(y: Array) -> Array:
        rows = pad_axis(y, 1, 0, tiles * tile - count).reshape(clips * tiles * tile, y.shape[2])
        return views.spread(rows, 0, 0, 1, groups * each * tile).reshape(
            groups, each * tile, y.shape[2]
        )

    return matmul.bmm(grouped(cotangent.mT).mT, grouped(_powers(_spectra(x, window, hop), power)))


@composite(samples=_samples("mel_backward"), transparent=True)
def mel_backward_p(
    cotangent: Array,
    x: Array,
    window: Array,
    filters: Array,
    bands: Array,
    *,
    hop: int,
    power: float,
) -> list[Array]:
    """The gradients of the waveform, the window and the filters. The window's has no kernel."""
    operands = cotangent, x, window, filters, bands
    spans = mel_to_samples_p(*operands, hop=hop, power=power)
    frames = _to_frames(cotangent, x, window, filters, hop, power)
    return [
        overlap_add(spans, tile_frames(window) * hop, x.shape[1]),
        (frames * windows(x, -1, window.shape[0], hop)).sum((0, 1)),
        mel_to_filters_p(*operands, hop=hop, power=power).sum(0),
    ]


@composite(
    samples=_samples("mel_energy"),
    fixed_sizes=_fixed_sizes,
    backward=mel_backward_p,
    batch=rules.folded(shared=1),
)
def mel_energy_p(
    x: Array, window: Array, filters: Array, bands: Array, *, hop: int, power: float
) -> Array:
    """`filters @ |spectrum| ** power` for each frame of [clips, samples]: [clips, mels, frames]."""
    return matmul.bmm(filters, _powers(_spectra(x, window, hop), power).mT)
