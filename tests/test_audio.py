import io
import os

import numpy as np
import pytest
import soundfile

import legato as lg


def test_stereo_is_mixed_and_resampled_without_aliasing(tmp_path):
    time = np.arange(48000) / 48000
    soundfile.write(
        tmp_path / "a.wav", 0.8 * np.sin(2 * np.pi * time[:, None] * [440, 10000]), 48000
    )
    samples, rate = lg.audio.load(tmp_path / "a.wav", 16000)
    amplitudes = np.abs(np.fft.rfft(samples)) / 8000
    assert (samples.shape, samples.dtype, rate) == ((16000,), np.float32, 16000)
    assert amplitudes[440] == pytest.approx(0.4, abs=1e-3)
    assert amplitudes[6000] < 1e-3

    channels, rate = lg.audio.load(tmp_path / "a.wav", mono=False)
    assert (channels.shape, rate) == ((2, 48000), 48000)


@pytest.mark.parametrize("name", ["a.flac", "b.ogg", "c.mp3", "é è.WAV"])
def test_common_formats_and_names_load(tmp_path, name):
    soundfile.write(tmp_path / name, np.sin(np.arange(16000) / 10) / 2, 16000)
    samples, _ = lg.audio.load(str(tmp_path / name))
    assert np.abs(samples[4000:12000]).max() == pytest.approx(0.5, abs=0.05)


def test_a_file_with_no_samples_is_empty(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros((0, 2)), 44100)
    assert lg.audio.load(tmp_path / "a.wav", 16000)[0].shape == (0,)


def test_a_pipe_loads():
    read, write = os.pipe()
    content = io.BytesIO()
    soundfile.write(content, np.full(100, 0.5), 8000, format="WAV")
    with open(read, "rb"):
        with open(write, "wb") as pipe:
            pipe.write(content.getvalue())
        assert lg.audio.load(f"/dev/fd/{read}")[0].tolist() == [0.5] * 100


def test_what_cannot_be_read_is_named(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "nan.wav", [np.nan], 16000, "FLOAT")
    for name, message in [
        ("nan.wav", "NaN"),
        ("gone.wav", "no such file"),
        ("text.wav", "as audio"),
        ("", "is a directory"),
    ]:
        with pytest.raises(lg.FileError, match=f"{tmp_path / name}: .*{message}"):
            lg.audio.load(tmp_path / name)
