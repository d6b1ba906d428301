"""`lg.signal` and its gradients, against PyTorch, SciPy, torchaudio and worked examples."""

import itertools
import math
import tracemalloc
from functools import partial

import numpy as np
import pytest
import scipy.signal
import torch

import legato as lg
from tests.support import assert_close, normal

MODES = ("full", "same", "valid")
PAD_MODES = ("reflect", "constant", "replicate", "circular")
RATES = [(48000, 16000), (8000, 16000), (44100, 16000), (16000, 22050), (1009, 400), (7, 1000)]
SCALES = {"n_ffts": (16, 64), "n_mels": (20, 10)}
TIME = {"x": {1: "samples"}}

doubles = partial(normal, dtype=np.float64)


@pytest.fixture
def reference():
    with lg.default_device("reference"):
        yield


def complex_doubles(*shape):
    return doubles(*shape) + 1j * doubles(*shape, seed=1)


def taper(length):
    """A window with no zero and no symmetry."""
    return np.random.default_rng(length).uniform(0.5, 1.5, length)


def hann(length):
    return torch.hann_window(length, dtype=torch.float64)


def torch_stft(x, window, hop, **options):
    return torch.stft(x, len(window), hop, window=window, return_complex=True, **options)


def torch_log_mel(x, filters, window, hop, power, floor=1e-10, **options):
    energy = filters @ torch_stft(x, window, hop, **options).abs() ** power
    return energy.clamp(min=floor).log10()


def torch_filters(*arguments):
    return torch.from_numpy(lg.signal.mel_filters(*arguments)).double()


def torch_whisper_log_mel(x):
    levels = torch_log_mel(x, torch_filters(16000, 400, 80), hann(400), 160, 2)[..., :-1]
    return (torch.maximum(levels, levels.amax((1, 2), keepdim=True) - 8) + 4) / 4


def torch_mel_losses(x, y, n_ffts, n_mels):
    def levels(wave, n, mels):
        return torch_log_mel(wave, torch_filters(16000, n, mels), hann(n), n // 4, 1, 1e-5)

    scales = zip(n_ffts, n_mels, strict=True)
    return sum((levels(x, *scale) - levels(y, *scale)).abs().mean((1, 2)) for scale in scales)


def torch_convolve(x, h):
    n = x.shape[-1] + h.shape[-1] - 1
    result = torch.fft.ifft(torch.fft.fft(x, n) * torch.fft.fft(h, n))
    return result if x.is_complex() or h.is_complex() else result.real


def assert_value_and_gradients(ours, theirs, *inputs, single=False):
    """PyTorch is always in double precision, and with `single` legato is not."""

    def rounded(x):
        x = np.asarray(x)
        return x.astype(np.complex64 if x.dtype.kind == "c" else np.float32) if single else x

    leaves = [torch.tensor(rounded(x).astype(x.dtype), requires_grad=True) for x in inputs]
    value = theirs(*leaves)
    cotangent = np.asarray((complex_doubles if value.is_complex() else doubles)(*value.shape))
    wanted = [value.detach(), *torch.autograd.grad(value, leaves, torch.from_numpy(cotangent))]

    def both(inputs, cotangent):
        value, pull_back = lg.vjp(ours, *inputs)
        return [value, *pull_back(cotangent)]

    results = lg.jit(both)([rounded(x) for x in inputs], rounded(cotangent))
    assert_close(results, [rounded(x.resolve_conj()) for x in wanted], 1e-4 if single else 1e-9)


def stft_case(n_fft, hop, **options):
    return (
        lambda x, w: lg.signal.stft(x, n_fft, hop, window=w, **options),
        lambda x, w: torch_stft(x, w, hop, **options),
        doubles(2, 3 * n_fft + 5),
        taper(n_fft),
    )


def log_mel_case(n_fft, hop, power, **options):
    return (
        lambda x, f, w: lg.signal.log_mel(x, f, n_fft, hop, window=w, power=power, **options),
        lambda x, f, w: torch_log_mel(x, f, w, hop, power, **options),
        doubles(2, 3 * n_fft + 5),
        abs(doubles(6, n_fft // 2 + 1)),
        taper(n_fft),
    )


def istft_case(n_fft, hop, **options):
    size = options.get("win_length", n_fft)
    return (
        lambda z, w: lg.signal.istft(z, n_fft, hop, window=w, **options),
        lambda z, w: torch.istft(z, n_fft, hop, window=w, **options),
        complex_doubles(2, n_fft // 2 + 1, 9),
        taper(size),
    )


def whisper_case():
    # The quiet part is clamped, so its gradient goes to the peak.
    x = doubles(2, 2000) * np.where(np.arange(2000) < 1100, 1, 1e-6)
    return lg.signal.whisper_log_mel, torch_whisper_log_mel, x


def mel_loss_case(**scales):
    return (
        partial(lg.signal.mel_loss, sample_rate=16000, reduction="none", **scales),
        partial(torch_mel_losses, **scales),
        doubles(2, 300),
        doubles(2, 300, seed=1),
    )


def convolution_case(x, h):
    return lambda x, h: lg.signal.fftconvolve(x, h), torch_convolve, x, h


FRAMINGS = [(16, 4), (15, 7), (12, 17), (50, 1)]
PADDINGS = [*({"pad_mode": mode} for mode in PAD_MODES), {"center": False}]
COMPILED_CASES = {
    "stft": stft_case(30, 7),
    "log_mel": log_mel_case(32, 8, 2.0),
    "whisper_log_mel": whisper_case(),
    "istft": istft_case(16, 4),
    "mel_loss": mel_loss_case(n_ffts=(32,), n_mels=(5,)),
    "fftconvolve": convolution_case(doubles(2, 40), doubles(2, 9)),
}
OTHER_CASES = {
    **{
        f"{name}-{n_fft}-{hop}-{next(iter(padding.values()))}": case
        for ((n_fft, hop), padding), power in zip(
            itertools.product(FRAMINGS, PADDINGS), itertools.cycle([1.0, 2.0, 1.5])
        )
        for name, case in (
            ("stft", stft_case(n_fft, hop, **padding)),
            (f"log_mel-power-{power}", log_mel_case(n_fft, hop, power, **padding)),
        )
    },
    "log_mel-400": log_mel_case(400, 160, 1.0),
    "log_mel-floor": log_mel_case(16, 4, 2.0, floor=100.0),
    "istft-odd": istft_case(15, 4),
    "istft-uncentred": istft_case(12, 12, center=False),
    "istft-short-window": istft_case(16, 1, win_length=11, length=7),
    "mel_loss-scales": mel_loss_case(**SCALES),
    "fftconvolve-broadcast": convolution_case(doubles(2, 1, 7), doubles(3, 20)),
    "fftconvolve-complex": convolution_case(complex_doubles(2, 12), doubles(5)),
}
CASES = COMPILED_CASES | OTHER_CASES


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_are_pytorchs_in_double_precision(reference, name):
    assert_value_and_gradients(*CASES[name])


@pytest.mark.parametrize("name", COMPILED_CASES)
def test_values_and_gradients_are_pytorchs_in_single_precision(compiled_device, name):
    assert_value_and_gradients(*CASES[name], single=True)


@pytest.mark.parametrize("name", OTHER_CASES)
def test_the_kernels_give_pytorchs_gradients_for_any_framing(gpu, name):
    assert_value_and_gradients(*CASES[name], single=True)


def test_silence_has_finite_features_and_no_gradient(device):
    filters = lg.signal.mel_filters(16000, 400, 80)
    magnitudes = partial(lg.signal.log_mel, filters=filters, n_fft=400, hop_length=160, power=1)

    def both(function, x):
        value, pull_back = lg.vjp(function, x)
        return value, *pull_back(lg.ones_like(value))

    for function, level in ((lg.signal.whisper_log_mel, -1.5), (magnitudes, -10)):
        value, gradient = lg.jit(partial(both, function))(np.zeros(16000, np.float32))
        np.testing.assert_allclose(value, level, rtol=1e-6)
        np.testing.assert_array_equal(gradient, 0)


def test_a_value_just_at_the_floor_has_no_gradient(device):
    def energy(x):
        options = {"window": "boxcar", "center": False, "floor": 2.0, "log": None}
        return lg.signal.log_mel(x, np.ones((1, 2), np.float32), 2, 2, **options).sum()

    assert lg.jit(lg.grad(energy))(np.float32([1, 0, 2, 0])).tolist() == [0, 0, 8, 0]


def test_a_nan_fills_its_own_clip_and_reaches_no_sample_beyond_its_frames(device):
    x = normal(2, 950)
    x[0, 927] = np.nan
    assert np.isnan(lg.signal.whisper_log_mel(np.roll(x, 400, 1))).mean((1, 2)).tolist() == [1, 0]
    filters = lg.signal.mel_filters(16000, 32, 4)
    gradient = lg.jit(lg.grad(lambda x: lg.signal.log_mel(x, filters, 32, 16, center=False).sum()))
    x[0, 927], x[0, 943] = 0, np.nan
    assert np.flatnonzero(np.isnan(gradient(x))).tolist() == list(range(912, 944))


def test_the_last_whole_frame_of_a_fixed_length_is_kept(reference):
    spectra = np.asarray(lg.signal.stft(np.ones(480400, np.float32), 400, 160, center=False))
    np.testing.assert_allclose(spectra[:3].T, [[200, -100, 0]] * 3001, atol=1e-3)
    assert lg.signal.stft(np.ones(480399, np.float32), 400, 160, center=False).shape == (201, 3000)


def round_trip(x, length=None, **options):
    spectra = lg.signal.stft(x, 400, 160, **options)
    return lg.signal.istft(spectra, 400, 160, length=length, **options)


def test_istft_undoes_stft_to_any_length(device):
    x = np.arange(1000, dtype=np.float32) / 1000
    exact, short, long = lg.jit(lambda x: [round_trip(x, n) for n in (1000, None, 1300)])(x)
    np.testing.assert_allclose(exact, x, atol=1e-6)
    np.testing.assert_allclose(short, x[:960], atol=1e-6)
    # The last samples are divided by the very end of one window, which magnifies their rounding.
    np.testing.assert_allclose(np.asarray(long)[:1160], np.pad(x, (0, 160), "reflect"), atol=2e-2)
    np.testing.assert_array_equal(np.asarray(long)[1160:], np.zeros(140))


def test_the_length_of_istft_may_be_dynamic(device):
    f = lg.jit(lambda x: round_trip(x, x.shape[1]), dynamic=TIME)
    for x in (normal(2, samples) for samples in (201, 960, 1000)):
        assert_close(f(x), x)


@pytest.mark.parametrize("dynamic", [None, TIME])
@pytest.mark.parametrize("window", ["hann", np.hanning(400)], ids=["named", "numpy"])
def test_istft_refuses_a_window_with_no_overlap_at_the_first_sample(reference, dynamic, window):
    with pytest.raises(ValueError, match="overlap is zero at sample"):
        lg.jit(lambda x: round_trip(x, center=False, window=window), dynamic=dynamic)(
            normal(1, 999)
        )


def test_istft_refuses_the_same_gaps_as_pytorch(reference):
    refused = []
    for size, hop, center, length in itertools.product((4, 8), (2, 4), (True, False), (None, 3, 9)):
        window = np.hanning(size + 1)[1:]
        options = {"n_fft": 8, "hop_length": hop, "win_length": size, "center": center}
        ours = partial(lg.signal.istft, window=window, length=length, **options)
        for z in (complex_doubles(5, frames) for frames in (3, 6)):
            f = lg.jit(lambda z, ours=ours: ours(z), dynamic={"z": {1: "frames"}})
            try:
                taken = torch.tensor(z), torch.tensor(window)
                wanted = torch.istft(taken[0], window=taken[1], length=length, **options)
            except RuntimeError:
                refused.append(True)
                with pytest.raises(ValueError, match="overlap is zero"):
                    f(z)
            else:
                refused.append(False)
                assert_close(f(z), wanted)
    assert 0 < sum(refused) < len(refused)


def test_a_traced_window_with_no_overlap_fails_on_the_device(device):
    f = lg.jit(lambda z, window: lg.signal.istft(z, 8, 2, window=window, center=False))
    with pytest.raises(lg.OutOfRangeError, match="overlap is zero"):
        np.asarray(f(complex_doubles(5, 4), np.hanning(8)))


@pytest.mark.filterwarnings("error")
def test_mel_loss_has_seven_scales_and_three_reductions(reference):
    x, y = doubles(2, 1500), doubles(2, 1500, seed=1)
    n_ffts, n_mels = [32 << k for k in range(7)], [5 << k for k in range(7)]
    wanted = torch_mel_losses(torch.tensor(x), torch.tensor(y), n_ffts, n_mels)
    assert_close(lg.signal.mel_loss(x, y, 16000), wanted.mean())

    def losses(x, y):
        return [lg.signal.mel_loss(x, y, 16000, reduction=r, **SCALES) for r in ("sum", "none")]

    assert not lg.signal.mel_filters(16000, 16, 20).any(axis=1).all()
    wanted = torch_mel_losses(torch.tensor(x), torch.tensor(y), **SCALES)
    assert_close(lg.jit(losses, dynamic=TIME | {"y": TIME["x"]})(x, y), [wanted.sum(), wanted])


@pytest.mark.parametrize(
    "options", [{}, {"nperseg": 33}, {"nperseg": 64, "noverlap": 0}, {"nperseg": 8, "noverlap": 7}]
)
def test_welch_is_scipys(reference, options):
    f = lg.jit(lambda x: lg.signal.welch(x, 8000, **options), dynamic=TIME)
    for x in (doubles(2, samples) + 3 for samples in (256, 1000)):
        assert_close(f(x), scipy.signal.welch(x, 8000, **options))


def interpolated(x, old, new):
    """Every output as a sum over every sample, under a Hann-windowed sinc of six crossings."""
    cutoff = 0.99 * min(old, new)
    times = np.arange(math.ceil(x.shape[-1] * new / old)) / new
    phase = ((np.arange(x.shape[-1])[:, None] / old - times) * cutoff).clip(-6, 6)
    return x @ (np.sinc(phase) * (1 + np.cos(np.pi * phase / 6)) / 2 * cutoff / old)


@pytest.mark.parametrize("rates", RATES)
def test_resample_is_its_formula_at_any_length(reference, rates):
    f = lg.jit(lambda x: lg.signal.resample(x, *rates), dynamic=TIME)
    for x in (doubles(2, samples) for samples in (0, 1, 30 if rates[0] < 10 else 1100)):
        assert_close(f(x), interpolated(x, *rates), 1e-10)


@pytest.mark.parametrize("rates", RATES)
def test_resample_and_its_gradient_are_torchaudios(reference, rates):
    theirs = pytest.importorskip("torchaudio.functional").resample
    assert_value_and_gradients(
        lambda x: lg.signal.resample(x, *rates), lambda x: theirs(x, *rates), doubles(2, 3, 500)
    )


def test_an_awkward_ratio_keeps_a_tone_and_takes_little_memory(reference):
    tone = np.sin(2 * np.pi * 440 * np.arange(50000) / 44101).astype(np.float32)
    tracemalloc.start()
    try:
        result = np.asarray(lg.signal.resample(tone, 44101, 16000))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 256 << 20
    wanted = np.sin(2 * np.pi * 440 * np.arange(18141) / 16000)
    np.testing.assert_allclose(result[20:-20], wanted[20:-20], atol=2e-3)


def test_equal_rates_change_nothing(reference):
    np.testing.assert_array_equal(lg.signal.resample(normal(2, 9), 8000, 8000), normal(2, 9))


def test_resample_stays_in_float32_under_autocast(device):
    x = normal(2, 900)
    f = lg.jit(lg.autocast(lambda x: lg.signal.resample(x, 44100, 16000), lg.bfloat16))
    assert_close(f(x), interpolated(x, 44100, 16000).astype(np.float32))


def test_half_precision_is_computed_in_float32(reference):
    def results(x):
        loss = lg.signal.mel_loss(x, x[::-1], 16000, **SCALES)
        return [loss, *lg.signal.welch(x), *(lg.signal.resample(x, 3, rate) for rate in (2, 3))]

    x = normal(2, 300, dtype=np.float16)
    assert_close(results(x), results(x.astype(np.float32)))


def scipy_convolve(x, h, mode):
    batch = np.broadcast_shapes(x.shape[:-1], h.shape[:-1])
    x, h = (np.broadcast_to(a, (*batch, a.shape[-1])) for a in (x, h))
    return scipy.signal.fftconvolve(x, h, mode, axes=-1)


@pytest.mark.parametrize(
    ("x", "h"),
    [
        (doubles(2, 30), doubles(2, 8)),
        (doubles(6), doubles(21)),
        (doubles(7), doubles(20)),
        (doubles(5), doubles(1)),
        (doubles(2, 1, 17), doubles(3, 17)),
        (doubles(30000), doubles(2, 9)),
        (complex_doubles(2, 30), doubles(7)),
        (complex_doubles(11), complex_doubles(2, 12)),
    ],
    ids=lambda x: f"{x.dtype}{list(x.shape)}",
)
def test_fftconvolve_is_scipys(reference, x, h):
    results = [lg.signal.fftconvolve(x, h, mode) for mode in MODES]
    assert_close(results, [scipy_convolve(x, h, mode) for mode in MODES])


def test_fftconvolve_of_a_long_signal_with_a_short_filter(compiled_device):
    x, h = normal(2, 50000), normal(33)
    assert_close(lg.jit(lg.signal.fftconvolve)(x, h), scipy_convolve(x, h, "full"))


def test_one_program_convolves_any_lengths(device):
    f = lg.jit(
        lambda x, h: [lg.signal.fftconvolve(x, h, mode) for mode in MODES],
        dynamic=TIME | {"h": {0: "taps"}},
    )
    for samples, taps in ((100, 7), (6, 31), (3000, 500)):
        x, h = normal(2, samples), normal(taps)
        assert_close(f(x, h), [scipy_convolve(x, h, mode) for mode in MODES])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lg.signal.istft(x, 8), lg.DTypeError, "complex"),
        (lambda x: lg.signal.istft(x[0] * 1j, 8), lg.ShapeError, "bins, frames"),
        (lambda x: lg.signal.istft(x * 1j, 16), lg.ShapeError, "9 bins, not 5"),
        (lambda x: lg.signal.istft(x[:, :0] * 1j, 8), lg.ShapeError, "one frame"),
        (lambda x: lg.signal.istft(x * 1j, 8, length=-1), lg.ArgumentError, "negative"),
        (lambda x: lg.signal.istft(x * 1j, 8, 9), lg.ArgumentError, "overlap is zero"),
        (lambda x: lg.signal.mel_loss(x, x[:1], 8000), lg.ShapeError, "y must have shape"),
        (lambda x: lg.signal.mel_loss(x, x, 8000, n_ffts=[32]), lg.ArgumentError, "same scales"),
        (lambda x: lg.signal.mel_loss(x, x, 8000, reduction="max"), lg.ArgumentError, "reduction"),
        (
            lambda x: lg.signal.log_mel(x, np.ones((1, 5)), 8, 2, power=np.inf),
            lg.ArgumentError,
            "finite",
        ),
        (lambda x: lg.signal.welch(x), lg.ShapeError, "256 samples, not 40"),
        (lambda x: lg.signal.welch(x, nperseg=8, noverlap=8), lg.ArgumentError, "less than"),
        (lambda x: lg.signal.welch(x, 0, nperseg=8), lg.ArgumentError, "positive"),
        (lambda x: lg.signal.resample(x, 0, 8000), lg.ArgumentError, "at least 1"),
        (lambda x: lg.signal.resample(x, 8000, 0.5), lg.DTypeError, "integer"),
        (lambda x: lg.signal.resample(x * 1j, 2, 1), lg.DTypeError, "real waveform"),
    ],
)
def test_bad_arguments_are_named(reference, call, error, message):
    with pytest.raises(error, match=message):
        call(normal(5, 40))


@pytest.mark.parametrize("level", [1e-21, 1e-26, 1e22])
def test_a_small_power_of_a_faint_or_loud_signal_has_its_value_and_gradient(level, device):
    x, filters = normal(200) * np.float32(level), lg.signal.mel_filters(16000, 32, 4)
    wave = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    window = torch.hann_window(32, dtype=torch.float64)
    spectra = torch.stft(wave, 32, 8, window=window, return_complex=True)
    expected = (torch.tensor(filters).double() @ spectra.abs() ** 0.1).log10().sum()
    expected.backward()

    found = lg.value_and_grad(lambda x: lg.signal.log_mel(x, filters, 32, 8, power=0.1).sum())(x)
    assert_close(found, (np.float32(expected.item()), wave.grad.float().numpy()), 1e-3)


@pytest.mark.parametrize("given", [np.asarray, lg.asarray])
def test_an_empty_filter_gives_nan_in_a_frame_that_holds_one(given, device):
    x, filters = normal(200), abs(normal(3, 17)) * np.float32([[1], [0], [1]])
    x[100] = np.nan
    spectra = torch.stft(torch.tensor(x), 32, 8, window=torch.hann_window(32), return_complex=True)
    expected = (torch.tensor(filters) @ spectra.abs() ** 2).clamp_min(1e-10).log10()
    assert_close(lg.signal.log_mel(x, given(filters), 32, 8, floor=1e-10), expected.numpy())
