"""Fourier transforms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import legato as lg
from legato import Array, fft
from legato.torch.lowering.interpreter import Site, cast
from legato.torch.lowering.registry import lowers
from legato.torch.lowering.sizes import Size
from legato.torch.ops.shapes import pad, unfold, unfold_backward

# ATen numbers its scalings: by 1, by the root of the length, by the length.
_FORWARD_NORMS = ("backward", "ortho", "forward")
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


@lowers("_fft_c2c")
def complex_to_complex(x: Array, dims: Sequence[int], norm: int, forward: bool) -> Array:
    if forward:
        return fft.fftn(x, axes=dims, norm=_FORWARD_NORMS[norm])
    return fft.ifftn(x, axes=dims, norm=_INVERSE_NORMS[norm])


@lowers("_fft_r2c")
def real_to_complex(x: Array, dims: Sequence[int], norm: int, onesided: bool) -> Array:
    return (fft.rfftn if onesided else fft.fftn)(x, axes=dims, norm=_FORWARD_NORMS[norm])


@lowers("_fft_c2r")
def complex_to_real(x: Array, dims: Sequence[int], norm: int, length: Size) -> Array:
    lengths = [*(x.shape[dim] for dim in dims[:-1]), length]
    return fft.irfftn(x, lengths, dims, _INVERSE_NORMS[norm])


def _framing(n_fft: int, hop: int | None, length: int | None, window: Any, like: Array) -> Any:
    """The hop, and the window in the middle of a frame."""
    window = lg.ones(length or n_fft, like.real.dtype) if window is None else window
    missing = n_fft - window.shape[0]
    return hop or n_fft // 4, pad(window, [missing // 2, missing - missing // 2], "constant")


@lowers("stft.default")
def stft(x: Array, n_fft: int, hop: Any, length: Any, window: Any, *rest: Any, site: Site) -> Array:
    normalized, onesided, _, align_to_window = rest
    if align_to_window:
        missing = n_fft - (length or n_fft)
        x = pad(x, [missing // 2] * 2, "constant")
    hop, window = _framing(n_fft, hop, length, window, x)
    if onesided is False or "c" in (x.dtype.kind, window.dtype.kind):
        z = fft.fft(unfold(x, -1, n_fft, hop) * window).mT
    else:
        z = lg.signal.stft(x, n_fft, hop, window=window, center=False)
    z = z / math.sqrt(n_fft) if normalized else z
    return z if site.dtype.kind == "c" else lg.stack([z.real, z.imag], axis=-1)


@lowers("stft.center")
def centered_stft(x: Array, n_fft: int, *rest: Any, site: Site) -> Array:
    hop, length, window, center, mode, *options = rest
    x = pad(x, [n_fft // 2] * 2, mode) if center else x
    return stft(x, n_fft, hop, length, window, *options, site=site)


@lowers("istft")
def istft(z: Array, n_fft: int, hop: Any, win_length: Any, window: Any, *rest: Any) -> Array:
    center, normalized, _, length, is_complex = rest
    hop, window = _framing(n_fft, hop, win_length, window, z)
    z = z * math.sqrt(n_fft) if normalized else z
    if not is_complex:
        half = z[..., : n_fft // 2 + 1, :]
        return lg.signal.istft(half, n_fft, hop, window=window, center=center, length=length)

    def added(frames: Array) -> Array:
        end, start = (z.shape[-1] - 1) * hop + n_fft, n_fft // 2 * center
        wave = unfold_backward(frames, (*frames.shape[:-2], end), -1, n_fft, hop)
        return wave[..., start : end - start if length is None else start + length]

    wave = added(fft.ifft(z.mT) * window) / added(lg.broadcast_to(window**2, z.mT.shape[-2:]))
    return wave if length is None else pad(wave, [0, length - wave.shape[-1]], "constant")


def _window(name: str, shape: Callable[..., Array]) -> None:
    """`shape` takes each point's place from 0 to 1, and the op's further arguments."""

    @lowers(f"{name}_window")
    def lower(length: Size, periodic: bool = True, *options: float) -> Array:
        span = cast(length, lg.float64) - (not periodic)
        return lg.where(lg.asarray(length) == 1, 1, shape(lg.arange(length) / span, *options))


def _cosine(at: Array, cycles: int) -> Array:
    return lg.cos(2 * math.pi * cycles * at)


_window("bartlett", lambda at: 1 - abs(2 * at - 1))
_window("blackman", lambda at: 0.42 - 0.5 * _cosine(at, 1) + 0.08 * _cosine(at, 2))
_window("hamming", lambda at, alpha=0.54, beta=0.46: alpha - beta * _cosine(at, 1))
_window("hann", lambda at: 0.5 - 0.5 * _cosine(at, 1))
lowers("fft_fftfreq")(lambda n, spacing: fft.fftfreq(n, spacing, dtype=lg.float64))
lowers("fft_rfftfreq")(lambda n, spacing: fft.rfftfreq(n, spacing, dtype=lg.float64))
