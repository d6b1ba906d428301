"""Short-time spectra and log-mel features. Time is the last axis, and any others are a batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from legato._util.errors import ArgumentError, DTypeError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_choice, as_int, require_rank, require_shape
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import as_inexact, asarray, beside, together, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.pointwise import logic, transcendental
from legato.ops.reduce import reductions
from legato.ops.shape import views
from legato.ops.shape.padding import MODES, pad_axis
from legato.ops.shape.sliding_window import windows
from legato.ops.signal import dft, filterbanks, mel
from legato.ops.signal.window_functions import get_window

_WINDOWS = ("hann", "hamming", "blackman", "boxcar")
# PyTorch's names for two of the modes.
_MODE_ALIASES = {"replicate": "edge", "circular": "wrap"}

_WHISPER_RATE = 16000
_WHISPER_N_FFT = 400
_WHISPER_HOP = 160
_WHISPER_FLOOR = 1e-10
# Whisper keeps this many decades of power below a clip's peak.
_WHISPER_RANGE = 8


def as_waveform(name: str, x: ArrayLike) -> Array:
    array = as_inexact(x)
    if dtypes.kind(array.dtype) != "float":
        raise DTypeError(f"{name} takes a real waveform, not {array.dtype}")
    if not array.ndim:
        raise ShapeError(f"{name}: the waveform needs a time axis")
    return array


def as_framing(
    name: str,
    x: Array,
    n_fft: int,
    hop_length: int | None,
    win_length: int | None,
    window: ArrayLike | str,
    center: bool,
    pad_mode: str,
) -> tuple[Array, dict[str, Any]]:
    """Check the arguments. Gives the window, as long as a frame, and the other parameters."""
    n_fft = as_int(name, "n_fft", n_fft, 1)
    hop = as_int(name, "hop_length", n_fft // 4 if hop_length is None else hop_length, 1)
    mode = as_choice(name, "pad_mode", pad_mode, (*MODES, *_MODE_ALIASES))
    length = n_fft if win_length is None else as_int(name, "win_length", win_length, 1)
    if length > n_fft:
        raise ArgumentError(f"{name}: win_length {length} is more than n_fft {n_fft}")
    if isinstance(window, str):
        as_choice(name, "window", window, _WINDOWS)
        window = get_window(window, length)
    taper = asarray(
        window, dtypes.widened(x.dtype), None if isinstance(window, Array) else x.device
    )
    require_shape(name, "the window", taper.shape, (length,))
    before = (n_fft - length) // 2
    taper = pad_axis(taper, 0, before, n_fft - length - before)
    return taper, {
        "n_fft": n_fft,
        "hop": hop,
        "pad": _MODE_ALIASES.get(mode, mode) if center else None,
    }


def _padded(name: str, x: Array, n_fft: int, pad: str | None) -> Array:
    half = n_fft // 2 if pad else 0
    least = max(n_fft - 2 * half, {"reflect": half + 1, "edge": 1, "wrap": 1}.get(pad or "", 0))
    require_at_least(
        x.shape[-1], least, f"{name} needs at least {least} samples, not {x.shape[-1]}"
    )
    return pad_axis(widen(x), -1, half, half, pad or "constant")


def stft(
    x: ArrayLike,
    n_fft: int,
    hop_length: int | None = None,
    *,
    win_length: int | None = None,
    window: ArrayLike | str = "hann",
    center: bool = True,
    pad_mode: str = "reflect",
) -> Array:
    """The short-time Fourier transform, [..., bins, frames], as `torch.stft` gives it.

    `window` is "hann", "hamming", "blackman" or "boxcar" (all periodic), or an array of
    `win_length` values, as `get_window` gives. `hop_length` defaults to `n_fft // 4`, the window to
    Hann and the padding to a reflection.
    """
    wave = as_waveform("stft", x)
    taper, framing = as_framing(
        "stft", wave, n_fft, hop_length, win_length, window, center, pad_mode
    )
    return stft_p(wave, taper, **framing)


@composite(
    samples=[
        Sample(lambda x: stft(x, 400, 160), Given((FREE, 900))),
        Sample(lambda x: stft(x, 6, 1, win_length=3, center=False), Given((FREE,), dtypes.float64)),
    ],
    fixed_sizes=lambda x, window, **params: window.shape,
    batch=rules.leading(shared=1),
)
def stft_p(x: Array, window: Array, *, n_fft: int, hop: int, pad: str | None) -> Array:
    frames = windows(_padded("stft", x, n_fft, pad), -1, n_fft, hop)
    return dft.transform(frames * window, n_fft // 2 + 1).mT


def log_mel(
    x: ArrayLike,
    filters: ArrayLike,
    n_fft: int,
    hop_length: int,
    *,
    win_length: int | None = None,
    window: ArrayLike | str = "hann",
    center: bool = True,
    pad_mode: str = "reflect",
    power: float = 2.0,
    floor: float = 1e-10,
    log: str | None = "log10",
) -> Array:
    """`log(max(filters @ |stft(x)| ** power, floor))`, [..., mels, frames].

    `filters` is [mels, n_fft // 2 + 1], and `log` is "log10", "ln" or None.

    The filters and the window may be learned. A value at the floor has no gradient, so silence has
    none.

    On a GPU, it and its gradients to the waveform and the filters store no frames or spectra, if
    `n_fft` is even, has no prime factor above 31 and is at least `hop_length`, and `power` is at
    least 1. The gradient to a window does store them. Sparse filters are faster than dense ones,
    and NumPy filters save two small launches.
    """
    wave, bank = together(x, filters)
    wave = as_waveform("log_mel", wave)
    taper, framing = as_framing(
        "log_mel", wave, n_fft, hop_length, win_length, window, center, pad_mode
    )
    require_rank("log_mel", "the filters", bank.shape, 2)
    require_shape("log_mel", "the filters", bank.shape, (bank.shape[0], n_fft // 2 + 1))
    as_choice("log_mel", "log", log, ("log10", "ln", None))
    if not 0 < power < np.inf:
        raise ArgumentError(f"log_mel: power must be positive and finite, not {power}")
    if dtypes.kind(bank.dtype) == "complex":
        raise DTypeError(f"log_mel takes real filters, not {bank.dtype}")
    known = isinstance(filters, np.ndarray)
    bands = beside(mel.host_bands(np.asarray(filters)), wave.device) if known else mel.bands_p(bank)
    return log_mel_p(
        wave, taper, bank, bands, **framing, power=float(power), floor=float(floor), log=log
    )


def _at_least(x: Array, floor: ArrayLike) -> Array:
    # With `where`, a clamped entry has no gradient, and NaN passes through.
    return logic.where(x <= floor, floor, x)


@composite(
    samples=[
        Sample(lambda x, f: log_mel(x, f, 30, 8), Given((FREE, 100)), Given((5, 16), low=0.0)),
        Sample(
            lambda x, f: log_mel(x, f, 4, 2, power=1.0, log="ln", pad_mode="constant"),
            Given((FREE,), dtypes.float16),
            Given((2, 3), low=0.0),
        ),
    ],
    fixed_sizes=lambda x, *rest, **params: [size for operand in rest for size in operand.shape],
    batch=rules.leading(shared=1),
)
def log_mel_p(
    x: Array,
    window: Array,
    filters: Array,
    bands: Array,
    *,
    n_fft: int,
    hop: int,
    pad: str | None,
    power: float,
    floor: float,
    log: str | None,
) -> Array:
    energies = _energies(_padded("log_mel", x, n_fft, pad), window, filters, bands, hop, power)
    levels = _at_least(energies, floor)
    if log is None:
        return levels
    return transcendental.log10(levels) if log == "log10" else transcendental.log(levels)


def _energies(
    x: Array, window: Array, filters: Array, bands: Array, hop: int, power: float
) -> Array:
    clips = x.reshape(dim.product(x.shape[:-1]), x.shape[-1])
    result = mel.mel_energy_p(clips, window, filters.astype(x.dtype), bands, hop=hop, power=power)
    return result.reshape(*x.shape[:-1], *result.shape[1:])


def whisper_log_mel(x: ArrayLike, n_mels: int = 80) -> Array:
    """Whisper's features of 16 kHz audio, [..., n_mels, samples // 160]. No padding to 30 s."""
    n_mels = as_int("whisper_log_mel", "n_mels", n_mels, 1)
    return whisper_log_mel_p(as_waveform("whisper_log_mel", x), n_mels=n_mels)


@composite(samples=[Sample(whisper_log_mel, Given((FREE, 1000)))], batch=rules.leading())
def whisper_log_mel_p(x: Array, *, n_mels: int) -> Array:
    padded = _padded("whisper_log_mel", x, _WHISPER_N_FFT, "reflect")
    filters = filterbanks.mel_filters(_WHISPER_RATE, _WHISPER_N_FFT, n_mels)
    window = asarray(get_window("hann", _WHISPER_N_FFT), padded.dtype)
    # Without the last step's samples there is no last frame.
    kept = views.narrow(padded, x.ndim - 1, 0, padded.shape[-1] - _WHISPER_HOP)
    bank = asarray(filters), asarray(mel.host_bands(filters))
    energies = _energies(kept, window, *bank, _WHISPER_HOP, 2.0)
    # The logarithm is monotonic, so the clamps can come before it, and it is taken only once.
    peak = reductions.max(energies, (-2, -1), keepdims=True)
    lowest = _at_least(peak * 10.0**-_WHISPER_RANGE, _WHISPER_FLOOR)
    # An entry just at the bottom of the range keeps its gradient, and a NaN peak fills the clip.
    return (transcendental.log10(logic.where(energies >= lowest, energies, lowest)) + 4) / 4
