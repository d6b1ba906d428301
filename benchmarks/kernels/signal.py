"""Transforms, convolution and log-mel features, against cuFFT and torch.compile.

`torch.compile` leaves complex ops to PyTorch's eager kernels. One clip takes less time than a call
from Python, so both sides run five in a row in one graph. Memory is legato's arena and results,
against the peak of PyTorch's tensors beyond its inputs.
"""

import torch

import legato as lg
from benchmarks.timing import COMPILED, DEVICE, Row, Work, noise

NBYTES = 256 << 20
#: One clip takes less time than a call from Python, so each side's graph holds this many. Much
#: more would pass 100 µs, and legato would then run them side by side, which the peer does not.
SINGLE_CLIPS = 5
CLIP_SAMPLES = 30 * 16000
LOSS_RATE = 44100
LOSS_SCALES = {32 << k: 5 << k for k in range(7)}
#: The dtype, the length and the target.
TRANSFORMS = [
    (torch.float32, 400, 2),
    (torch.complex64, 400, 1.3),
    *((torch.complex64, n, 0.9) for n in (64, 512, 1000, 1024, 4096)),
    (torch.complex128, 1024, 0.9),
    *((torch.complex64, n, 0.8) for n in (1009, 4093, 65536, 2**20)),
]
CUFFT = "cuFFT in a graph"


def transform_row(dtype, n, target):
    x = noise(NBYTES // dtype.itemsize // n, n, dtype=dtype)
    name = "fft" if dtype.is_complex else "rfft"
    label = f"{name}, {str(dtype).removeprefix('torch.')}, n = {n}"
    work = Work(label, getattr(lg.fft, name), [x])
    tolerance = 1e-13 if dtype == torch.complex128 else 1e-5
    return work.against(CUFFT, getattr(torch.fft, name), target=target, tolerance=tolerance)


def convolution_row(count=1024, n=4096):
    """The peer is given the filters' spectra, and legato computes them at each call."""
    signals, taps = noise(count, n), noise(count, n)
    spectra = torch.fft.rfft(taps, 2 * n)

    def ours(x, h):
        return lg.signal.fftconvolve(x, h)[:, :n]

    def theirs(x, h):
        return torch.fft.irfft(torch.fft.rfft(x, 2 * n) * spectra)[:, :n].contiguous()

    work = Work(f"FFT convolution, {count} rows of {n}", ours, [signals, taps])
    return work.against(CUFFT, theirs, target=2, tolerance=1e-5)


def filters_and_window(rate, n_fft, n_mels):
    filters = torch.from_numpy(lg.signal.mel_filters(rate, n_fft, n_mels))
    return filters.to(DEVICE), torch.hann_window(n_fft, device=DEVICE)


def compiled_whisper_log_mel():
    filters, window = filters_and_window(16000, 400, 80)

    def features(x):
        spectra = torch.stft(x, 400, 160, window=window, return_complex=True)
        power = torch.view_as_real(spectra)[..., :-1, :].square().sum(-1)
        levels = (filters @ power).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8) + 4) / 4

    return torch.compile(features, dynamic=False)


def forward_row(peer, clips, repetitions, target):
    work = Work(
        f"Whisper log-mel, {clips} clip{'s' * (clips > 1)}",
        lambda *batches: [lg.signal.whisper_log_mel(x) for x in batches],
        [noise(clips, CLIP_SAMPLES) for _ in range(repetitions)],
        repetitions,
    )
    return work.against(
        COMPILED, lambda *batches: [peer(x) for x in batches], target=target, tolerance=1e-4
    )


def backward_rows(peer, clips=64):
    def ours(x, cotangent):
        features, pull_back = lg.vjp(lg.signal.whisper_log_mel, x)
        return features, *pull_back(cotangent)

    @torch.enable_grad()
    def theirs(x, cotangent):
        x = x.detach().requires_grad_()
        features = peer(x)
        return features.detach(), *torch.autograd.grad(features, x, cotangent)

    tensors = [noise(clips, CLIP_SAMPLES), noise(clips, 80, CLIP_SAMPLES // 160)]
    work = Work(f"Whisper log-mel, {clips} clips, forward and backward", ours, tensors)
    yield work.against(COMPILED, theirs, target=5, tolerance=1e-3)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result_bytes = sum(result.nbytes for result in theirs(*tensors))
    peak = torch.cuda.max_memory_allocated() - before
    held = work.program.explain().arena_bytes + result_bytes
    yield Row("its peak memory", "torch.compile", held, peak, 4, is_memory=True)


def loss_row(clips=32):
    scales = {n: filters_and_window(LOSS_RATE, n, mels) for n, mels in LOSS_SCALES.items()}

    def levels(x, n_fft):
        filters, window = scales[n_fft]
        spectra = torch.stft(x, n_fft, n_fft // 4, window=window, return_complex=True)
        return (filters @ spectra.abs()).clamp(min=1e-5).log10()

    def ours(x, y):
        return lg.value_and_grad(lambda x: lg.signal.mel_loss(x, y, LOSS_RATE))(x)

    @torch.enable_grad()
    def theirs(x, y):
        x = x.detach().requires_grad_()
        loss = sum((levels(x, n) - levels(y, n)).abs().mean() for n in scales)
        return loss.detach(), *torch.autograd.grad(loss, x)

    name = f"Seven-scale mel loss, {clips} clips of {LOSS_RATE}, forward and backward"
    work = Work(name, ours, [noise(clips, LOSS_RATE) for _ in range(2)])
    # Where two levels nearly tie, rounding decides the sign of their term's gradient.
    return work.against("PyTorch in a graph", theirs, target=4, tolerance=1e-2)


def fft_rows():
    torch.manual_seed(0)
    yield convolution_row()
    for transform in TRANSFORMS:
        yield transform_row(*transform)


def rows():
    torch.manual_seed(0)
    peer = compiled_whisper_log_mel()
    yield forward_row(peer, 64, 1, 5)
    yield forward_row(peer, 1, SINGLE_CLIPS, 3)
    yield from backward_rows(peer)
    yield loss_row()
