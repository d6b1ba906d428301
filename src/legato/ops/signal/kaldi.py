"""Kaldi's filter bank features."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Size
from legato.ir.dtypes import HostArray
from legato.ops import random
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_choice, as_float, as_int
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, together, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.pointwise import arithmetic, logic, transcendental
from legato.ops.reduce import reductions
from legato.ops.shape import views
from legato.ops.shape.sliding_window import windows
from legato.ops.signal import fft
from legato.ops.signal.stft import as_waveform
from legato.ops.signal.window_functions import get_window

_NAME = "kaldi_fbank"
# Kaldi's floor under every logarithm, whatever the dtype.
_FLOOR = float(np.finfo(np.float32).eps)
_POVEY_EXPONENT = 0.85


def kaldi_fbank(
    waveform: ArrayLike,
    *,
    blackman_coeff: float = 0.42,
    channel: int = -1,
    dither: float = 0.0,
    energy_floor: float = 1.0,
    frame_length: float = 25.0,
    frame_shift: float = 10.0,
    high_freq: float = 0.0,
    htk_compat: bool = False,
    low_freq: float = 20.0,
    min_duration: float = 0.0,
    num_mel_bins: int = 23,
    preemphasis_coefficient: float = 0.97,
    raw_energy: bool = True,
    remove_dc_offset: bool = True,
    round_to_power_of_two: bool = True,
    sample_frequency: float = 16000.0,
    snip_edges: bool = True,
    subtract_mean: bool = False,
    use_energy: bool = False,
    use_log_fbank: bool = True,
    use_power: bool = True,
    vtln_high: float = -500.0,
    vtln_low: float = 100.0,
    vtln_warp: float = 1.0,
    window_type: str = "povey",
    key: ArrayLike | None = None,
) -> Array:
    """Kaldi's features, [..., frames, num_mel_bins + use_energy], with the options and defaults of
    `torchaudio.compliance.kaldi.fbank`. Frames are given in milliseconds, and no option is traced.

    Leading axes are a batch, where torchaudio keeps the first row. `channel` from 0 up takes one
    row of [..., channels, time]. `dither` needs a `key` from `lg.random`. A waveform must fill one
    frame, and one shorter than `min_duration` has no frames.

    Most models that were trained on these expect samples that are scaled by 32768.
    """
    wave, key = together(waveform, key)
    wave = as_waveform(_NAME, wave)
    if as_int(_NAME, "channel", channel, -1) >= 0:
        if wave.ndim < 2:
            raise ShapeError(
                f"{_NAME}: channel needs [..., channels, time], not {list(wave.shape)}"
            )
        wave = wave[..., channel, :]
    rate = _within("sample_frequency", sample_frequency)
    size = int(rate * _within("frame_length", frame_length) * 0.001)
    hop = int(rate * _within("frame_shift", frame_shift) * 0.001)
    if size < 2 or hop < 1:
        raise ArgumentError(
            f"{_NAME}: a frame needs 2 samples and a shift 1, but they have {size} and {hop}"
        )
    n_fft = int(dim.power_of_two(size)) if round_to_power_of_two else size
    if _within("dither", dither) and key is None:
        raise ArgumentError(f"{_NAME}: dither needs a key, such as key=lg.random.key(0)")
    window = _window(window_type, size, _within("blackman_coeff", blackman_coeff))
    edges = _edges(rate, num_mel_bins, low_freq, high_freq, vtln_low, vtln_high, vtln_warp)
    dtype = dtypes.widened(wave.dtype)
    return kaldi_fbank_p(
        wave,
        asarray(window, dtype, wave.device),
        asarray(_filters(edges, rate, n_fft), dtype, wave.device),
        random.as_key(_NAME, key) if dither else None,
        n_fft=n_fft,
        hop=hop,
        shortest=math.ceil(_within("min_duration", min_duration) * rate),
        snip_edges=bool(snip_edges),
        dither=float(dither),
        remove_dc=bool(remove_dc_offset),
        preemphasis=_within("preemphasis_coefficient", preemphasis_coefficient, 1),
        power=2 if use_power else 1,
        log=bool(use_log_fbank),
        energy=("last" if htk_compat else "first") if use_energy else None,
        raw_energy=bool(raw_energy),
        energy_floor=max(_within("energy_floor", energy_floor), _FLOOR),
        subtract_mean=bool(subtract_mean),
    )


def _within(what: str, value: Any, most: float = math.inf) -> float:
    number = as_float(_NAME, what, value)
    if not (0 <= number <= most and math.isfinite(number)):
        wanted = f"from 0 to {most}" if most < math.inf else "finite and at least 0"
        raise ArgumentError(f"{_NAME}: {what} must be {wanted}, not {value}")
    return number


def _window(name: str, size: int, blackman: float) -> HostArray:
    weights = {
        "povey": (0.5, 0.5),
        "hanning": (0.5, 0.5),
        "hamming": (0.54, 0.46),
        "blackman": (blackman, 0.5, 0.5 - blackman),
        "rectangular": (1.0,),
    }
    as_choice(_NAME, "window_type", name, list(weights))
    window = get_window(("general_cosine", weights[name]), size, fftbins=False)
    return window**_POVEY_EXPONENT if name == "povey" else window


def _to_mel(hz: Any) -> Any:
    """Its unit is left out, since it cancels."""
    return np.log1p(hz / 700)


def _edges(
    rate: float,
    count: int,
    low: float,
    high: float,
    vtln_low: float,
    vtln_high: float,
    warp: float,
) -> Any:
    """The corners of the triangles, in mels."""
    count, nyquist = as_int(_NAME, "num_mel_bins", count, 1), rate / 2
    low, high = _within("low_freq", low), as_float(_NAME, "high_freq", high)
    high += nyquist * (high <= 0)
    if not low < high <= nyquist:
        raise ArgumentError(f"{_NAME}: {low} to {high} Hz at {rate} Hz is not a band")
    edges = np.linspace(_to_mel(low), _to_mel(high), count + 2)
    if _within("vtln_warp", warp) == 1:
        return edges
    # Vocal tract length normalisation divides frequencies between two knees, and keeps the ends.
    vtln_low, vtln_high = _within("vtln_low", vtln_low), as_float(_NAME, "vtln_high", vtln_high)
    vtln_high += nyquist * (vtln_high < 0)
    first, second = vtln_low * max(warp, 1), vtln_high * min(warp, 1)
    if not (low < vtln_low and first < second and vtln_high < high):
        raise ArgumentError(
            f"{_NAME}: a VTLN band of {vtln_low} to {vtln_high} Hz, warped by {warp}, does not lie "
            f"within {low} to {high} Hz"
        )
    knees = [low, first, second, high], [low, first / warp, second / warp, high]
    return _to_mel(np.interp(700 * np.expm1(edges), *knees))


def _filters(edges: HostArray, rate: float, n_fft: int) -> Any:
    """[bins, mels]. Unlike librosa's, the sides are straight on the mel scale."""
    mel = _to_mel(np.arange(n_fft // 2 + 1) * rate / n_fft)[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    return np.minimum((mel - low) / (centre - low), (high - mel) / (high - centre)).clip(min=0)


def _frames(x: Array, size: int, hop: int, snip_edges: bool, shortest: int) -> Array:
    last, samples = x.ndim - 1, x.shape[-1]
    require_at_least(samples, size, f"{_NAME} needs at least {size} samples, not {samples}")
    count: Size = dim.floordiv(samples - size, hop) + 1
    if not snip_edges:
        # Frames are centred on their shifts, and the ends are mirrored.
        count, before = dim.floordiv(samples + hop // 2, hop), size // 2 - hop // 2
        ends = views.narrow(x, last, 0, size), views.narrow(x, last, samples - size, size)
        mirrored = views.concat([ends[0][..., ::-1], x, ends[1][..., ::-1]], axis=last)
        x = views.narrow(mirrored, last, size - before, samples + size + before)
    if shortest > size:
        count *= dim.minimum(dim.floordiv(samples, shortest), 1)
    return views.narrow(windows(x, last, size, hop), last, 0, count)


def _log(x: Array, floor: float) -> Array:
    return transcendental.log(logic.where(x <= floor, floor, x))


def _sample(x: Array, **options: Any) -> Array:
    return kaldi_fbank(x, sample_frequency=600, num_mel_bins=3, use_energy=True, **options)


@composite(
    samples=[
        Sample(_sample, Given((FREE, 40))),
        Sample(
            lambda x: _sample(x, frame_length=10, snip_edges=False, dither=1, key=random.key(0)),
            Given((FREE,)),
        ),
    ],
    fixed_sizes=lambda x, window, filters, *key, **params: [*window.shape, *filters.shape, 2],
)
def kaldi_fbank_p(
    x: Array,
    window: Array,
    filters: Array,
    key: Array | None,
    *,
    n_fft: int,
    hop: int,
    shortest: int,
    snip_edges: bool,
    dither: float,
    remove_dc: bool,
    preemphasis: float,
    power: int,
    log: bool,
    energy: str | None,
    raw_energy: bool,
    energy_floor: float,
    subtract_mean: bool,
) -> Array:
    """`energy` is where the frame's log energy goes among the features."""
    raw = _frames(widen(x), int(window.shape[0]), hop, snip_edges, shortest)
    if key is not None:
        raw = raw + dither * random.normal(key, raw.shape, raw.dtype)
    if remove_dc:
        # The mean of a large offset would be rounded by more than a quiet signal on top of it.
        raw = raw - raw[..., :1]
        raw = raw - reductions.mean(raw, -1, keepdims=True)
    previous = views.concat([raw[..., :1], raw[..., :-1]], axis=-1)
    frames = (raw - preemphasis * previous if preemphasis else raw) * window
    spectra = fft.rfft(frames, n_fft)
    features = (arithmetic.squared_magnitude(spectra) if power == 2 else abs(spectra)) @ filters
    if log:
        features = _log(features, _FLOOR)
    if energy:
        level = _log(((raw if raw_energy else frames) ** 2).sum(-1, keepdims=True), energy_floor)
        features = views.concat([level, features][:: 1 if energy == "first" else -1], axis=-1)
    return features - reductions.mean(features, -2, keepdims=True) if subtract_mean else features
