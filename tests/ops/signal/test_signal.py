"""Transforms and spectra, against NumPy, PyTorch and worked examples."""

import numpy as np
import pytest
import torch
from transformers.audio_utils import mel_filter_bank

import legato as lg
from tests.support import assert_close, at_once_and_jitted, normal


@pytest.mark.parametrize(("dtype", "bound"), [(np.complex64, 2e-6), (np.complex128, 1e-14)])
def test_transforms_of_many_lengths_meet_the_error_bounds(compiled_device, dtype, bound):
    lengths = [2, 3, 17, 64, 400, 1001, 1009, 3072, 6000, 65536]
    inputs = [(normal(3, n) + 1j * normal(3, n, seed=1)).astype(dtype) for n in lengths]
    results = lg.jit(lambda xs: [lg.fft.fft(x) for x in xs])(inputs)
    for x, result in zip(inputs, results, strict=True):
        wanted = np.fft.fft(x.astype(np.complex128))
        assert np.linalg.norm(np.asarray(result) - wanted) <= bound * np.linalg.norm(wanted), (
            x.shape
        )


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_length_axis_and_norm_are_numpys(device, name):
    def transforms(xp, x):
        function = getattr(xp.fft, name)
        return [function(x), function(x, 5, 0, "ortho"), function(x, n=12, norm="forward")]

    x = normal(6, 9, dtype=np.float64)
    assert_close(lg.jit(lambda x: transforms(lg, x))(x), transforms(np, x))


def test_irfft_ignores_the_imaginary_parts_that_a_real_signal_cannot_have(device):
    bins = [1 + 5j, 2 - 1j, 3 + 7j]
    np.testing.assert_allclose(lg.fft.irfft(bins, 4), [2, 0, 0, -1], atol=1e-6)
    np.testing.assert_allclose(
        lg.fft.irfft(bins, 5), [2.2, -1.78898, 2.82168, -2.97447, 0.74177], atol=1e-5
    )


def test_half_precision_is_transformed_in_float32(device):
    assert_close(
        lg.fft.rfft(np.full(400, 200, np.float16)), np.array([80000] + [0] * 200, np.complex64)
    )


@pytest.mark.parametrize("pad_mode", ["reflect", "constant", "replicate", "circular"])
@pytest.mark.parametrize("n_fft", [400, 15])
def test_stft_is_pytorchs(device, pad_mode, n_fft):
    x, options = normal(2, 1000), {"win_length": n_fft - 3, "pad_mode": pad_mode}
    window = torch.hamming_window(n_fft - 3)
    wanted = torch.stft(torch.from_numpy(x), n_fft, window=window, return_complex=True, **options)
    assert_close(lg.jit(lambda x: lg.signal.stft(x, n_fft, window="hamming", **options))(x), wanted)


def test_the_last_whole_frame_is_kept(compiled_device):
    f = lg.jit(lambda x: lg.signal.stft(x, 400, 160, center=False), dynamic={"x": {0: "samples"}})
    spectra = np.asarray(f(np.ones(480400, np.float32)))
    np.testing.assert_allclose(spectra[:3].T, [[200, -100, 0]] * 3001, atol=1e-3)
    assert f(np.ones(480399, np.float32)).shape == (201, 3000)


@pytest.mark.parametrize(("scale", "norm"), [("slaney", "slaney"), ("htk", None)])
def test_mel_filters_are_those_of_transformers(scale, norm):
    wanted = mel_filter_bank(257, 40, 60.0, 7000.0, 22050, norm, scale).T.astype(np.float32)
    assert_close(
        lg.signal.mel_filters(22050, 512, 40, f_min=60, f_max=7000, scale=scale, norm=norm), wanted
    )


@pytest.mark.parametrize(("power", "log"), [(2.0, "log10"), (1.0, "ln"), (0.6, None)])
def test_log_mel_is_its_formula(device, power, log):
    x, filters = normal(2, 900), lg.signal.mel_filters(16000, 64, 10)
    spectra = torch.stft(
        torch.from_numpy(x), 64, 20, window=torch.hann_window(64), return_complex=True
    )
    energy = (torch.from_numpy(filters) @ spectra.abs() ** power).clamp(min=0.01)
    wanted = {"log10": energy.log10(), "ln": energy.log(), None: energy}[log]
    assert_close(lg.signal.log_mel(x, filters, 64, 20, power=power, floor=0.01, log=log), wanted)


def test_whispers_clamp_follows_each_clip_alone(device):
    clips = np.stack([np.sin(2 * np.pi * 440 * np.arange(16000) / 16000), np.zeros(16000)]).astype(
        "f4"
    )
    for result in map(np.asarray, at_once_and_jitted(lg.signal.whisper_log_mel, clips)):
        assert result.shape == (2, 80, 100)
        np.testing.assert_allclose([result[0].min(), result[0].max()], [-0.4113, 1.5887], atol=1e-4)
        np.testing.assert_allclose(result[1], -1.5, atol=1e-6)


def test_whisper_log_mel_names_the_least_length_and_has_no_greatest(device):
    dynamic = lg.jit(lg.signal.whisper_log_mel, dynamic={"x": {0: "samples"}})
    for function in (lg.signal.whisper_log_mel, dynamic):
        for samples in (0, 1, 199, 200):
            with pytest.raises(ValueError, match="at least 201 samples"):
                function(np.zeros(samples, np.float32))
        assert function(np.zeros(201, np.float32)).shape == (80, 1)
        assert function(np.zeros(31 * 16000, np.float32)).shape == (80, 3100)
