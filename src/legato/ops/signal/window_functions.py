"""SciPy's windows, computed on the host in double precision.

Each function gives the symmetric window of `n` points, of which there are at least two.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from legato._util.errors import ArgumentError
from legato.ir.dtypes import HostArray
from legato.ops.core.arguments import as_choice, as_int


def _distance(n: int, beyond: int = 0) -> HostArray:
    """From the middle, as a share of the way to an edge that is `beyond` half samples outside."""
    return abs(2 * np.arange(n) - (n - 1)) / (n - 1 + beyond)


def _cosines(n: int, weights: Sequence[float]) -> Any:
    phase = 2 * np.pi * np.arange(n) / (n - 1)
    return sum((-1) ** k * w * np.cos(k * phase) for k, w in enumerate(weights))


def _fixed_cosines(*weights: float) -> Callable[[int], Any]:
    return lambda n: _cosines(n, weights)


def _bohman(n: int) -> Any:
    d = _distance(n)
    return np.where(d < 1, (1 - d) * np.cos(np.pi * d) + np.sin(np.pi * d) / np.pi, 0)


def _parzen(n: int) -> Any:
    d = _distance(n, 1)
    return np.where(d <= 0.5, 1 - 6 * d**2 * (1 - d), 2 * (1 - d) ** 3)


def _tukey(n: int, alpha: float = 0.5) -> Any:
    if alpha <= 0:
        return np.ones(n)
    return np.sin(np.pi / 2 * np.minimum((1 - _distance(n)) / min(alpha, 1), 1)) ** 2


def _general_gaussian(n: int, p: float, sig: float) -> Any:
    return np.exp(-0.5 * abs((np.arange(n) - (n - 1) / 2) / sig) ** (2 * p))


def _exponential(n: int, center: float | None = None, tau: float = 1.0) -> Any:
    return np.exp(-abs(np.arange(n) - ((n - 1) / 2 if center is None else center)) / tau)


def _kaiser_bessel_derived(n: int, beta: float) -> Any:
    energy = np.cumsum(np.kaiser(n // 2 + 1, beta))
    half = np.sqrt(energy[:-1] / energy[-1])
    return np.concatenate([half, half[::-1]])


def _chebwin(n: int, attenuation: float) -> Any:
    """Its spectrum is a Chebyshev polynomial, here with the delay that centres the window."""
    angle = np.pi * np.arange(n) / n
    x = np.cosh(np.arccosh(10 ** (abs(attenuation) / 20)) / (n - 1)) * np.cos(angle)
    window = np.fft.ifft(np.cos((n - 1) * np.arccos(x + 0j)) * np.exp(-1j * (n - 1) * angle)).real
    return window / window.max()


def _taylor(n: int, nbar: int = 4, sll: float = 30.0, norm: bool = True) -> Any:
    level, m = (np.arccosh(10 ** (sll / 20)) / np.pi) ** 2, np.arange(1, nbar)
    squared_zeros = nbar**2 * (level + (m - 0.5) ** 2) / (level + (nbar - 0.5) ** 2)
    moved = 1 - m[:, None] ** 2 / squared_zeros
    unmoved = 1 - (m[:, None] / m) ** 2 + np.eye(nbar - 1)
    weights = (-1) ** (m + 1) * (moved / unmoved).prod(1)
    window = 1 + np.cos(np.pi * _distance(n, 1)[:, None] * m) @ weights
    return window / (1 + weights.sum()) if norm else window


def _dpss(n: int, half_bandwidth: float) -> Any:
    """The leading eigenvector of Slepian's tridiagonal matrix."""
    if not 0 < half_bandwidth < n / 2:
        raise ValueError("the half bandwidth must be between 0 and half the length")
    k = np.arange(n)
    diagonal = ((n - 1) / 2 - k) ** 2 * np.cos(2 * np.pi * half_bandwidth / n)
    matrix = np.diag(diagonal) + np.diag(k[1:] * (n - k[1:]) / 2, -1)
    window = abs(np.linalg.eigh(matrix)[1][:, -1])
    # The peak of an even length lies between two samples.
    return window / window.max() * (1 if n % 2 else n**2 / (n**2 + half_bandwidth))


_WINDOWS: dict[str, Callable[..., Any]] = {
    "barthann": lambda n: 0.62 - 0.24 * _distance(n) + 0.38 * np.cos(np.pi * _distance(n)),
    "bartlett": lambda n: 1 - _distance(n),
    "blackman": _fixed_cosines(0.42, 0.5, 0.08),
    "blackmanharris": _fixed_cosines(0.35875, 0.48829, 0.14128, 0.01168),
    "bohman": _bohman,
    "boxcar": _fixed_cosines(1.0),
    "chebwin": _chebwin,
    "cosine": lambda n: np.cos(np.pi / 2 * _distance(n, 1)),
    "dpss": _dpss,
    "exponential": _exponential,
    "flattop": _fixed_cosines(0.21557895, 0.41663158, 0.277263158, 0.083578947, 0.006947368),
    "gaussian": lambda n, std: _general_gaussian(n, 1, std),
    "general_cosine": _cosines,
    "general_gaussian": _general_gaussian,
    "general_hamming": lambda n, alpha: _cosines(n, (alpha, 1 - alpha)),
    "hamming": _fixed_cosines(0.54, 0.46),
    "hann": _fixed_cosines(0.5, 0.5),
    "kaiser": lambda n, beta: np.kaiser(n, beta),
    "kaiser_bessel_derived": _kaiser_bessel_derived,
    "lanczos": lambda n: np.sinc(_distance(n)),
    "nuttall": _fixed_cosines(0.3635819, 0.4891775, 0.1365995, 0.0106411),
    "parzen": _parzen,
    "taylor": _taylor,
    "triang": lambda n: 1 - _distance(n, 1 + n % 2),
    "tukey": _tukey,
}
_OTHER_NAMES = {
    "barthann": "brthan bth",
    "bartlett": "bart brt",
    "blackman": "black blk",
    "blackmanharris": "blackharr bkh",
    "bohman": "bman bmn",
    "boxcar": "box ones rect rectangular",
    "chebwin": "cheb",
    "cosine": "halfcosine",
    "exponential": "poisson",
    "flattop": "flat flt",
    "gaussian": "gauss gss",
    "general_gaussian": "general_gauss ggs",
    "hamming": "hamm ham",
    "hann": "han",
    "kaiser": "ksr",
    "kaiser_bessel_derived": "kbd",
    "lanczos": "sinc",
    "nuttall": "nutl nut",
    "parzen": "parz par",
    "taylor": "taylorwin",
    "triang": "triangle tri",
    "tukey": "tuk",
}
_ALIASES = {alias: name for name, others in _OTHER_NAMES.items() for alias in others.split()}


def get_window(
    window: str | float | tuple[Any, ...],
    Nx: int,
    fftbins: bool = True,
) -> HostArray:
    """A window of `Nx` points, as a float64 NumPy array. It is SciPy's `get_window`.

    `window` is a name such as "hann", a name and its parameters such as `("tukey", 0.25)`, or the
    beta of a Kaiser window. It is periodic, for spectra, or without `fftbins` symmetric, for filter
    design. A name that ends in "_periodic" or "_symmetric" overrides `fftbins`. "dpss" takes time
    in proportion to the cube of its length.
    """
    length = as_int("get_window", "Nx", Nx, 1)
    if not isinstance(window, str | tuple):
        window = "kaiser", window
    name, *parameters = window if isinstance(window, tuple) and window else [window]
    if isinstance(name, str):
        name = name.replace(" ", "_")
        if name.endswith(("_periodic", "_symmetric")):
            name, fftbins = name.rpartition("_")[0], name.endswith("_periodic")
        name = _ALIASES.get(name, name)
    function = _WINDOWS[as_choice("get_window", "the window", name, list(_WINDOWS))]
    if function is _kaiser_bessel_derived and (fftbins or length % 2):
        raise ArgumentError(f"get_window: {name} needs an even length and fftbins=False")
    try:
        inspect.signature(function).bind(length, *parameters)
        with np.errstate(all="ignore"):
            values = function(length + bool(fftbins), *parameters)[:length] if length > 1 else [1]
        if not np.isfinite(values).all():
            raise ValueError("its values are not finite")
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"get_window: {window!r} is not a window: {error}") from None
    return np.asarray(values, np.float64)
