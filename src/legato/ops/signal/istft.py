"""The inverse of the short-time Fourier transform."""

from __future__ import annotations

import numpy as np

from legato._util.errors import ArgumentError, DTypeError, ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least, require_equal
from legato.ir.dim import Size
from legato.ir.dtypes import HostArray
from legato.ops.core import rules
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_size
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, require_within
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.shape import creation, views
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.sliding_window import overlap_add
from legato.ops.signal import fft
from legato.ops.signal.stft import as_framing
from legato.ops.signal.window_functions import get_window

# A sample whose squared windows add up to less than this is lost. The bound is PyTorch's.
_MIN_OVERLAP = 1e-11
_NO_OVERLAP = "istft: the window's overlap is zero"


def _require_overlap(
    window: HostArray, n_fft: int, hop: int, frames: Size, start: int, stop: Size
) -> None:
    """Raise if a sample from `start` to `stop` is in a gap, whatever the count of frames."""
    squares = np.zeros((-(-n_fft // hop) + 1, hop))
    before = (n_fft - len(window)) // 2
    squares.reshape(-1)[before : before + len(window)] = window.astype(np.float64) ** 2
    # From the first frame's start, were there no last frame. Its last row repeats for ever.
    rising = squares.cumsum(0) < _MIN_OVERLAP
    for gap in np.flatnonzero(rising.ravel()[start:])[:1].tolist():
        require_at_least(start + gap, stop, f"{_NO_OVERLAP} at sample {gap}", ArgumentError)
    # From the last frame's start, were there no first, and without the gaps that repeat.
    falling = (squares[::-1].cumsum(0)[::-1] < _MIN_OVERLAP) & ~rising[-1]
    for gap in np.flatnonzero(falling)[:1].tolist():
        place = (frames - 1) * hop + gap
        require_at_least(place, stop, f"{_NO_OVERLAP} at sample {place - start}", ArgumentError)


def istft(
    z: ArrayLike,
    n_fft: int,
    hop_length: int | None = None,
    *,
    win_length: int | None = None,
    window: ArrayLike | str = "hann",
    center: bool = True,
    length: Size | None = None,
) -> Array:
    """The waveform whose `stft` is nearest to `z` [..., bins, frames], as `torch.istft` gives it.

    `length` crops it, or pads it with zeros. Some window must be nonzero at each sample that is
    kept, which Hann with `center=False` is not. A named or NumPy window that fails this is a
    `ValueError`. Any other is checked on the device, and fails as a bad index does.
    """
    spectra = asarray(z)
    if dtypes.kind(spectra.dtype) != "complex":
        raise DTypeError(f"istft takes a complex spectrogram, not {spectra.dtype}")
    if spectra.ndim < 2:
        raise ShapeError(f"istft takes [..., bins, frames], not {list(spectra.shape)}")
    like = creation.empty(0, np.finfo(spectra.dtype).dtype, device=spectra.device)
    taper, framing = as_framing(
        "istft", like, n_fft, hop_length, win_length, window, center, "constant"
    )
    n_fft, hop = framing["n_fft"], framing["hop"]
    bins, frames = spectra.shape[-2:]
    require_equal(
        bins, n_fft // 2 + 1, f"istft: n_fft {n_fft} has {n_fft // 2 + 1} bins, not {bins}"
    )
    require_at_least(frames, 1, "istft needs at least one frame")

    start, end = n_fft // 2 if center else 0, (frames - 1) * hop + n_fft
    length = end - 2 * start if length is None else as_size("istft", "length", length)
    require_at_least(length, 0, f"istft: length must not be negative: {length}", ArgumentError)
    kept = dim.minimum(length, end - start)
    if isinstance(window, str):
        window = get_window(window, win_length or n_fft)
    if isinstance(window, np.ndarray):
        _require_overlap(window, n_fft, hop, frames, start, start + kept)
    return istft_p(spectra, taper, n_fft=n_fft, hop=hop, start=start, length=length)


@composite(
    samples=[
        Sample(lambda z: istft(z, 16), Given((2, 9, FREE), dtypes.complex64)),
        Sample(
            lambda z, w: istft(z, 5, 3, window=w, center=False, length=20),
            Given((FREE, 3, 5), dtypes.complex128),
            Given((5,), dtypes.float64, low=0.5),
        ),
    ],
    size_params=("length",),
    batch=rules.leading(shared=1),
)
def istft_p(z: Array, window: Array, *, n_fft: int, hop: int, start: int, length: Size) -> Array:
    frames = z.shape[-1]
    end = (frames - 1) * hop + n_fft
    kept = dim.minimum(length, end - start)

    def added(pieces: Array) -> Array:
        return views.narrow(overlap_add(pieces, hop, end), pieces.ndim - 2, start, kept)

    overlap = added(views.broadcast_to(window * window, (frames, n_fft)))
    lost = require_within((overlap < _MIN_OVERLAP).astype(dtypes.int32), 0, 0, _NO_OVERLAP)
    # `lost` is all zeros. It is added because only a value that is used is checked.
    wave = added(fft.irfft(z.mT, n_fft) * window) / (overlap + lost)
    return pad_axis(wave, -1, 0, dim.maximum(length - kept, 0))
