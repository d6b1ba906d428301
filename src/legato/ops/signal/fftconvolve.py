"""Long convolutions, through the Fourier transform."""

from __future__ import annotations

from legato._util.errors import ShapeError
from legato.ir import dim, dtypes
from legato.ir.builder import require_at_least
from legato.ir.dim import Size
from legato.ops.core.apply import composite
from legato.ops.core.arguments import as_choice, broadcast_shapes
from legato.ops.core.array import Array, ArrayLike
from legato.ops.core.conversion import asarray, promote, widen
from legato.ops.core.definition import FREE, Given, Sample
from legato.ops.shape import views
from legato.ops.shape.padding import pad_axis
from legato.ops.shape.sliding_window import windows
from legato.ops.signal import dft

# A row of this many bytes stays on the chip with room for others beside it.
_ROW_BYTES = 32 << 10
# A block of a long signal is at least this long, and this many times as long as the filter.
_SHORTEST_BLOCK = 1024
_BLOCK_TO_FILTER = 4


def fftconvolve(x: ArrayLike, h: ArrayLike, mode: str = "full") -> Array:
    """The convolution of `x` and `h` along their last axes, as SciPy's. Other axes broadcast.

    `mode` is "full", "same" for the middle with the length of `x`, or "valid" for the part in which
    the shorter lies wholly inside the longer.

    A dynamic signal may have any length if the filter is fixed and has up to 512 taps. Otherwise
    the two lengths may add up to 2**24.
    """
    as_choice("fftconvolve", "mode", mode, ("full", "same", "valid"))
    operands = promote(x, h, inexact=True)
    if not all(y.ndim for y in operands):
        raise ShapeError("fftconvolve: both arrays need a time axis")
    return fftconvolve_p(*operands, mode=mode)


def _convolve(x: Array, h: Array, n: Size, start: Size, count: Size) -> Array:
    """Part of the circular convolution of length `n`."""
    bins = n if dtypes.kind(x.dtype) == "complex" else n // 2 + 1
    scale = 1 / asarray(n, dtypes.real_of(x.dtype))
    spectrum = dft.transform(dft.resized(h * scale, n), bins)
    batch = broadcast_shapes("fftconvolve", x.shape[:-1], h.shape[:-1])
    return dft.circular(views.broadcast_to(dft.resized(x, n), (*batch, n)), spectrum, start, count)


def _in_blocks(x: Array, h: Array, start: Size, count: Size) -> Array:
    """Overlap and save: each block of `x` gives the outputs whose inputs all lie inside it."""
    taps = h.shape[-1]
    n = int(dim.power_of_two(max(_BLOCK_TO_FILTER * taps, _SHORTEST_BLOCK)))
    step = n - taps + 1
    blocks = dim.ceildiv(count, step)
    covered = views.narrow(
        pad_axis(x, -1, taps - 1, n), x.ndim - 1, start, blocks * step + taps - 1
    )
    parts = _convolve(windows(covered, -1, n, step), h[..., None, :], n, taps - 1, step)
    joined = parts.reshape(*parts.shape[:-2], blocks * step)
    return views.narrow(joined, joined.ndim - 1, 0, count)


@composite(
    samples=[
        Sample(fftconvolve, Given((2, 1, 30)), Given((3, 11), dtypes.float16)),
        Sample(
            lambda x, h: fftconvolve(x, h, "same"), Given((2, FREE), dtypes.complex64), Given((4,))
        ),
        Sample(lambda x, h: fftconvolve(x, h, "valid"), Given((5,)), Given((9000,))),
    ],
    fixed_sizes=lambda x, h, **params: (x.shape[-1], h.shape[-1]),
)
def fftconvolve_p(x: Array, h: Array, *, mode: str) -> Array:
    x, h = widen(x), widen(h)
    first, second = x.shape[-1], h.shape[-1]
    shorter, total = dim.minimum(first, second), first + second - 1
    require_at_least(shorter, 1, "fftconvolve: an array is empty")
    start, count = {
        "full": (0, total),
        "same": ((second - 1) // 2, first),
        "valid": (shorter - 1, total - 2 * (shorter - 1)),
    }[mode]
    # What wraps around may land anywhere but on the part that is kept.
    n = dft.fast_length(dim.maximum(start + count, total - start))
    if not dim.at_least(_ROW_BYTES, n * x.dtype.itemsize):
        for signal, taps in ((x, h), (h, x)):
            size = taps.shape[-1]
            if isinstance(size, int) and size * _BLOCK_TO_FILTER * x.dtype.itemsize <= _ROW_BYTES:
                return _in_blocks(signal, taps, start, count)
    if not isinstance(n, int):
        limit = dft.LONGEST_DYNAMIC**2
        require_at_least(limit, n, f"fftconvolve: dynamic lengths may add up to at most {limit:,}")
    return _convolve(x, h, n, start, count)
