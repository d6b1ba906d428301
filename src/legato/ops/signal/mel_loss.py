"""The distance between two waveforms' log-mel spectrograms, at several resolutions."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from legato._util.errors import ArgumentError
from legato.ops.core.arguments import as_choice, as_int, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import promote
from legato.ops.reduce import reductions
from legato.ops.signal.filterbanks import mel_filters
from legato.ops.signal.stft import as_waveform, log_mel

_FLOOR = 1e-5
_HOPS_IN_A_FRAME = 4


def _distances(x: Array, y: Array, sample_rate: float, n_fft: int, n_mels: int) -> Array:
    """One for each clip."""
    n_fft = as_int("mel_loss", "each of n_ffts", n_fft, _HOPS_IN_A_FRAME)
    filters = mel_filters(sample_rate, n_fft, as_int("mel_loss", "each of n_mels", n_mels, 1))
    first, second = (
        log_mel(wave, filters, n_fft, n_fft // _HOPS_IN_A_FRAME, power=1.0, floor=_FLOOR)
        for wave in (x, y)
    )
    return reductions.mean(abs(first - second), (-2, -1))


def mel_loss(
    x: ArrayLike,
    y: ArrayLike,
    sample_rate: float,
    *,
    n_ffts: Sequence[int] = (32, 64, 128, 256, 512, 1024, 2048),
    n_mels: Sequence[int] = (5, 10, 20, 40, 80, 160, 320),
    reduction: str = "mean",
) -> Array:
    """The mean absolute difference of the log-mel magnitudes of `x` and `y`, summed over scales.

    A scale has one of `n_ffts` and one of `n_mels`, a hop of `n_fft // 4`, a floor of 1e-5 and
    log10. Each clip has a loss: `reduction` takes their "mean" or "sum", or is "none" to keep all.
    A clip must be longer than half the largest `n_fft`.
    """
    first, second = (as_waveform("mel_loss", wave) for wave in promote(x, y))
    require_shape("mel_loss", "y", second.shape, first.shape)
    as_choice("mel_loss", "reduction", reduction, ("mean", "sum", "none"))
    listed = isinstance(n_ffts, Sequence) and isinstance(n_mels, Sequence)
    if not (listed and len(n_ffts) == len(n_mels) > 0):
        raise ArgumentError(
            f"mel_loss: n_ffts and n_mels must list the same scales, not {n_ffts} and {n_mels}"
        )
    scales = zip(n_ffts, n_mels, strict=True)
    losses: Array = functools.reduce(
        operator.add, (_distances(first, second, sample_rate, *scale) for scale in scales)
    )
    if reduction == "none":
        return losses
    return reductions.mean(losses) if reduction == "mean" else reductions.sum(losses)
