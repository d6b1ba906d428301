"""Windows, the DCT, MFCCs and Kaldi's features, against SciPy, transformers and torchaudio."""

import itertools
from functools import partial

import numpy as np
import pytest
import scipy.fft
import scipy.signal
import torch
from transformers import audio_utils

import legato as lg
from legato.signal import dct, get_window, idct, kaldi_fbank, mfcc
from tests.support import SAMPLE, assert_close, normal

doubles = partial(normal, dtype=np.float64)
EPSILON = float(np.finfo(np.float32).eps)


@pytest.fixture
def reference():
    with lg.default_device("reference"):
        yield


@pytest.fixture(scope="module")
def speech():
    """Two clips, of which one is much quieter."""
    samples = lg.audio.load(SAMPLE, 16000)[0].astype(np.float64)
    return np.stack([samples[:20_011], 1e-2 * samples[-20_011:] + 1e-3])


WINDOWS = [
    *("barthann", "bartlett", "blackman", "blackmanharris", "bohman", "boxcar", "cosine"),
    *("exponential", "flattop", "hamming", "hann", "lanczos", "nuttall", "parzen", "taylor"),
    *("triang", "tukey", "rectangular", 4.0, ("kaiser", 8), ("chebwin", 80), ("dpss", 0.9)),
    *(("exponential", None, 3.0), ("gaussian", 2.5), ("general gaussian", 1.5, 7)),
    *(("general_cosine", [1, 1.9, 0.3]), ("general_hamming", 0.7), ("taylor", 6, 50, False)),
    *(("tukey", 0), ("tukey", 0.2), ("tukey", 3)),
    *("tri", "blackharr", ("general gauss", 1.5, 7)),
]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_windows_are_scipys(window):
    for length, periodic in itertools.product((1, 2, 3, 6, 51, 400), (True, False)):
        expected = scipy.signal.get_window(window, length, periodic)
        np.testing.assert_allclose(get_window(window, length, periodic), expected, atol=1e-10)


def test_the_ending_of_a_name_chooses_the_symmetry():
    assert_close(get_window("hann_periodic", 8, False), scipy.signal.get_window("hann", 8))
    assert_close(get_window(("kaiser_symmetric", 8), 8), np.kaiser(8, 8))


def test_the_kaiser_bessel_derived_window_is_scipys():
    assert_close(get_window(("kbd", 4), 64, False), scipy.signal.get_window(("kbd", 4), 64, False))


@pytest.mark.parametrize("type", [1, 2, 3, 4])
def test_cosine_transforms_are_scipys(reference, type):
    x = doubles(2, 9, 3)
    for ours, theirs in ((dct, scipy.fft.dct), (idct, scipy.fft.idct)):
        for norm, ends in itertools.product((None, "ortho", "forward"), (None, True, False)):
            expected = theirs(x, type, None, 1, norm, orthogonalize=ends)
            assert_close(ours(x, type, None, 1, norm, orthogonalize=ends), expected)
        for n in (1 + (type == 1), 16):
            assert_close(ours(x + 1j * x[::-1], type, n), theirs(x + 1j * x[::-1], type, n))


def test_one_cosine_transform_serves_every_length(device):
    program = lg.jit(lambda x: dct(x, norm="ortho")).compile(lg.Spec([2, "n"]))
    for n in (1, 80, 4099):
        assert_close(program(normal(2, n)), scipy.fft.dct(normal(2, n), norm="ortho"), 2e-6)


def cepstra(x, count, n_fft, hop, filters, **options):
    window = audio_utils.window_function(n_fft)
    levels = audio_utils.spectrogram(
        x, window, n_fft, hop, power=2, mel_filters=filters, dtype=np.float64, **options
    )
    return scipy.fft.dct(levels, axis=0, norm="ortho")[:count]


def test_each_clips_mfccs_are_the_dct_of_its_own_decibels(device, speech):
    filters = audio_utils.mel_filter_bank(201, 40, 0, 8000, 16000)
    expected = np.stack(
        [cepstra(x, 13, 400, 200, filters, log_mel="dB", db_range=80) for x in speech]
    )
    found = lg.jit(lambda x: mfcc(x, 16000, 13, n_mels=40), dynamic={"x": {1: "samples"}})
    assert_close(found(speech.astype(np.float32)), expected.astype(np.float32))


def test_mfccs_take_librosas_options(reference, speech):
    filters = audio_utils.mel_filter_bank(1025, 128, 0, 8000, 16000, "slaney", "slaney")
    options = {"n_fft": 2048, "hop_length": 512, "mel_scale": "slaney", "mel_norm": "slaney"}
    expected = cepstra(speech[0], 20, 2048, 512, filters, log_mel="dB", pad_mode="constant")
    found = mfcc(speech[0], 16000, 20, pad_mode="constant", top_db=None, **options)
    assert_close(found, expected, 1e-6)


@pytest.mark.filterwarnings("ignore:At least one mel filterbank")
@pytest.mark.parametrize("options", [{}, {"log_mels": True}, {"n_mfcc": 5, "sample_rate": 8000}])
def test_mfccs_are_torchaudios(reference, speech, options):
    theirs = pytest.importorskip("torchaudio.transforms").MFCC(**options)
    x = speech.astype(np.float32)
    assert_close(mfcc(x, **options), theirs(torch.tensor(x[:, None]))[:, 0].numpy(), 2e-5)


def transformers_fbank(x, mels=23):
    filters = audio_utils.mel_filter_bank(257, mels, 20, 8000, 16000, None, "kaldi", True)
    window = audio_utils.window_function(400, "povey", periodic=False)
    options = {"center": False, "preemphasis": 0.97, "remove_dc_offset": True, "log_mel": "log"}
    return audio_utils.spectrogram(
        x, window, 400, 160, 512, 2, mel_filters=filters, mel_floor=EPSILON, **options
    ).T


def test_kaldis_features_of_a_batch_of_any_length_are_transformers(device, speech):
    program = lg.jit(lambda x: kaldi_fbank(x, num_mel_bins=80)).compile(lg.Spec([2, "samples"]))
    for samples in (400, 559, 560, 15_000):
        x = (32768 * speech[:, 5000 : 5000 + samples]).astype(np.float32)
        assert_close(program(x), np.stack([transformers_fbank(row, 80) for row in x]), 2e-4)


def test_unsnipped_frames_are_those_of_the_mirrored_waveform(reference, speech):
    mirrored = np.pad(speech[0], (120, 400), "symmetric")
    found = kaldi_fbank(speech, channel=0, snip_edges=False).astype(lg.float32)
    assert_close(found, transformers_fbank(mirrored)[:125])


def test_the_energy_comes_first_or_last_and_means_are_subtracted(reference, speech):
    x = 32768 * speech[0]
    frames = np.lib.stride_tricks.sliding_window_view(x, 400)[::160]
    columns = [np.log(np.maximum(400 * frames.var(1), 1))[:, None], transformers_fbank(x)]
    assert_close(kaldi_fbank(x, use_energy=True), np.hstack(columns), 1e-6)
    last = np.hstack(columns[::-1])
    found = kaldi_fbank(x, use_energy=True, htk_compat=True, subtract_mean=True)
    assert_close(found, last - last.mean(0), 1e-6)


@pytest.mark.parametrize("warp", [0.8, 1.25])
def test_vtln_finds_a_tone_where_one_of_warp_times_its_frequency_was(reference, warp):
    def loudest(hz, **options):
        tone = np.sin(2 * np.pi * hz * np.arange(400) / 16000)
        return lg.argmax(kaldi_fbank(tone, **options)).item()

    assert loudest(2000, vtln_warp=warp) == loudest(2000 * warp) != loudest(2000)


def test_dither_is_noise_of_that_deviation_from_the_key(reference):
    found = partial(kaldi_fbank, np.zeros(16000), dither=3, use_energy=True)
    first, again, other = (np.asarray(found(key=lg.random.key(seed))) for seed in (0, 0, 1))
    assert np.exp(first[:, 0]).mean() == pytest.approx(399 * 9, rel=0.03)
    assert (first == again).all()
    assert (first != other).all()


def test_a_waveform_under_the_least_duration_has_no_frames(reference):
    program = lg.jit(lambda x: kaldi_fbank(x, min_duration=0.5)).compile(lg.Spec(["samples"]))
    assert [program(normal(n)).shape for n in (7999, 8000)] == [(0, 23), (48, 23)]


KALDI_OPTIONS = [
    {},
    {"window_type": "blackman", "blackman_coeff": 0.4, "use_power": False, "channel": 1},
    {"window_type": "hanning", "snip_edges": False, "low_freq": 100, "high_freq": -400},
    {"window_type": "hamming", "snip_edges": False, "frame_length": 10, "frame_shift": 33.3},
    {"window_type": "rectangular", "round_to_power_of_two": False, "use_log_fbank": False},
    {"use_energy": True, "raw_energy": False, "energy_floor": 0, "htk_compat": True},
    {"use_energy": True, "remove_dc_offset": False, "preemphasis_coefficient": 0},
    {"vtln_warp": 0.9, "num_mel_bins": 40, "subtract_mean": True},
    {"vtln_warp": 1.15, "vtln_low": 200, "vtln_high": 9000, "sample_frequency": 22050},
]


@pytest.mark.parametrize("options", KALDI_OPTIONS)
def test_kaldis_features_and_their_gradient_are_torchaudios(reference, speech, options):
    theirs = pytest.importorskip("torchaudio.compliance.kaldi").fbank
    x = torch.tensor(32768 * speech + doubles(*speech.shape), requires_grad=True)
    expected = theirs(x, **options)
    weights = doubles(*expected.shape)
    (gradient,) = torch.autograd.grad(expected, x, torch.tensor(weights))
    found, pull_back = lg.vjp(partial(kaldi_fbank, **{"channel": 0} | options), x.detach().numpy())
    # Its filters are computed in float32.
    assert_close([found, *pull_back(weights)], [expected.detach().numpy(), gradient.numpy()], 3e-5)


@pytest.mark.parametrize("function", [mfcc, kaldi_fbank, partial(kaldi_fbank, use_power=False)])
def test_silence_has_a_gradient_of_zero_and_a_nan_stays_in_its_clip(reference, function):
    x = np.zeros((2, 800), np.float32)
    assert not np.asarray(lg.grad(lambda x: function(x).sum())(x)).any()
    x[0, 300] = np.nan
    assert np.isnan(function(x)).any((1, 2)).tolist() == [True, False]
    assert function(x[:0].astype(np.float16)).dtype == lg.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: get_window("hanning", 8), "one of"),
        (lambda x: get_window("kaiser", 8), "beta"),
        (lambda x: get_window(("hann", 1), 8), "too many"),
        (lambda x: get_window(("gaussian", 0), 8), "not finite"),
        (lambda x: get_window(("kbd", 4), 8), "fftbins=False"),
        (lambda x: get_window("hann", 0), "at least 1"),
        (lambda x: dct(x, 5), "not 5"),
        (lambda x: dct(x, 1, 1), "at least 2"),
        (lambda x: idct(x, norm="unit"), "ortho"),
        (lambda x: mfcc(x, n_mels=20), "more than n_mels"),
        (lambda x: mfcc(x, top_db=-1), "top_db"),
        (lambda x: kaldi_fbank(x[:399]), "at least 400 samples"),
        (lambda x: kaldi_fbank(x, dither=1), "needs a key"),
        (lambda x: kaldi_fbank(x, channel=0), "channels, time"),
        (lambda x: kaldi_fbank(x, frame_length=0.025), "2 samples"),
        (lambda x: kaldi_fbank(x, high_freq=9000), "not a band"),
        (lambda x: kaldi_fbank(x, vtln_warp=1.1, vtln_low=10), "VTLN"),
        (lambda x: kaldi_fbank(x, window_type="hann"), "hanning"),
        (lambda x: kaldi_fbank(x, preemphasis_coefficient=2), "from 0 to 1"),
    ],
)
def test_bad_arguments_are_named(reference, call, message):
    with pytest.raises(lg.Error, match=message):
        call(normal(800))
