"""FFTs and STFTs, in float32, as cuFFT has few sizes in fp16 and none in bf16.

Inductor leaves complex ops to the eager kernels. `torch.istft` waits for the device, so it cannot
be in a graph, and the peer is its steps without that check.
"""

import torch
import torch.nn.functional as F

import legato as lg
from benchmarks.sweep.problem import FP32, Operand, Problem, by, eager, eager_and_compiled, normal

#: The sizes of frames, and their hops.
FRAMES = [(16, 4), (20, 5), (320, 160), (400, 160), (512, 128), (512, 160), (640, 320), (800, 200)]
FRAMES += [(960, 480), (1024, 256), (1280, 320), (1920, 480), (2048, 512), (4096, 1024)]


def _spectrum(*shape):
    def fill(shape, device):
        return torch.randn(shape, dtype=torch.complex64, device=device)

    return Operand(shape, fill, torch.complex64)


def _real_spectrum(*shape, n, axis):
    """That of a real signal of `n` samples along `axis`."""

    def fill(shape, device):
        signal = torch.randn(*shape[:axis], n, *shape[axis + 1 :], device=device)
        return torch.fft.rfft(signal, dim=axis, norm="ortho").contiguous()

    return Operand(shape, fill, torch.complex64)


def _hann(n):
    def fill(shape, device):
        return torch.hann_window(n, device=device)

    return Operand((n,), fill, is_weight=True, has_gradient=False)


def transform(name, rows, n):
    operand = {
        "rfft": normal(rows, n),
        "irfft": _real_spectrum(rows, n // 2 + 1, n=n, axis=1),
        "fft": _spectrum(rows, n),
    }[name]
    return Problem(
        f"{name} of {by(rows, n)}",
        FP32,
        [operand],
        lambda x: getattr(lg.fft, name)(x, n=n),
        eager(lambda x: getattr(torch.fft, name)(x, n=n)),
        elements=2 * rows * n,
    )


def draw_frames(pick):
    n = pick.choice(FRAMES)[0]
    return transform(pick.choice(["rfft", "irfft", "fft"]), pick.size(64, 131072), n)


def draw_clips(pick):
    """Whole seconds, a power of two, or a clip of any length."""
    seconds = pick.randint(1, 30) * pick.choice([16000, 22050, 24000, 44100])
    n = seconds if pick.chance(0.5) else pick.size(8000, 1 << 20)
    return transform(pick.choice(["rfft", "rfft", "irfft"]), pick.batch(), n)


def _draw_stft(pick, power):
    (n, hop), shape = pick.choice(FRAMES), (pick.batch(), pick.size(8192, 480000))

    def ours(x, window):
        z = lg.signal.stft(x, n, hop, window=window)
        return lg.real(z) ** 2 + lg.imag(z) ** 2 if power else z

    def theirs(x, window):
        z = torch.stft(x, n, hop, window=window, return_complex=True)
        return torch.view_as_real(z).square().sum(-1) if power else z

    return Problem(
        f"{'power of ' * power}STFT of {by(*shape)}, frames of {n}, hop {hop}",
        FP32,
        [normal(*shape), _hann(n)],
        ours,
        (eager_and_compiled if power else eager)(theirs),
        power and pick.chance(0.6),
        elements=2 * shape[0] * shape[1] * n // hop,
    )


def draw_inverse_stft(pick):
    (n, hop), batch = pick.choice(FRAMES), pick.batch(32)
    frames = pick.size(8192, 480000) // hop + 1

    def overlapped(x):
        total = F.fold(x, (1, n + hop * (frames - 1)), (1, n), stride=(1, hop))
        return total[:, 0, 0, n // 2 : -(n // 2)]

    def theirs(z, window):
        envelope = overlapped(window.square()[None, :, None].expand(1, n, frames))
        return overlapped(torch.fft.irfft(z, n, dim=1) * window[:, None]) / envelope

    return Problem(
        f"inverse STFT of {by(batch, frames)} frames of {n}, hop {hop}",
        FP32,
        [_real_spectrum(batch, n // 2 + 1, frames, n=n, axis=1), _hann(n)],
        lambda z, window: lg.signal.istft(z, n, hop, window=window),
        eager_and_compiled(theirs),
        reference=lambda z, window: torch.istft(z, n, hop, window=window),
        elements=2 * batch * frames * n,
    )


KINDS = [
    draw_frames,
    lambda pick: _draw_stft(pick, power=True),
    draw_clips,
    lambda pick: _draw_stft(pick, power=False),
    draw_inverse_stft,
]
