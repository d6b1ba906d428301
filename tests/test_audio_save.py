import errno
import os
import shutil
import wave

import numpy as np
import pytest
import soundfile
import torch

import legato as lg

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def tones(frames=48000):
    """Two channels that differ, and fade in and out."""
    waves = np.sin(np.arange(frames) * np.array([[0.05], [0.11]]))
    return (0.5 * waves * np.hanning(frames)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "error"),
    [
        *((name, 0) for name in ("a.wav", "é è.WAV", "a.caf")),
        *((name, 2**-24) for name in ("a.flac", "a.aiff")),
        *((name, 0.05) for name in ("a.ogg", "a.opus", "a.mp3")),
    ],
)
def test_what_is_saved_is_loaded(tmp_path, name, error):
    for samples in (tones(150_001), tones(150_001)[0]):
        lg.audio.save(tmp_path / name, samples, 48000)
        loaded, rate = lg.audio.load(tmp_path / name, mono=samples.ndim == 1)
        assert (loaded.shape, rate) == (samples.shape, 48000)
        assert abs(loaded - samples).max() <= error
    assert os.listdir(tmp_path) == [name]


def test_any_librarys_array_may_be_saved(tmp_path, device):
    samples = np.round(tones(100) * 64) / 64
    arrays = [lg.asarray(samples, dtype) for dtype in (lg.float32, lg.bfloat16, lg.float64)]
    for given in (*arrays, torch.from_numpy(samples), samples.astype(">f4"), samples.tolist()):
        lg.audio.save(tmp_path / "a.wav", given, 8000)
        np.testing.assert_array_equal(soundfile.read(tmp_path / "a.wav")[0].T, samples)


def test_16_bit_samples_keep_their_bits_as_integers_and_as_floats(tmp_path):
    every = np.arange(-32768, 32768).astype(np.int16)
    for given, subtype in ((every, None), (every / 32768, "PCM_16")):
        lg.audio.save(tmp_path / "a.wav", given, 8000, subtype=subtype)
        with wave.open(str(tmp_path / "a.wav")) as file:
            assert file.readframes(1 << 20) == every.tobytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.int32])
@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_an_integers_range_is_full_scale(tmp_path, name, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    lg.audio.save(tmp_path / name, np.array([low, (low + high + 1) // 2, high], dtype), 8000)
    expected = [-1, 0, 1 - 2 / (high - low + 1)]
    np.testing.assert_allclose(soundfile.read(tmp_path / name)[0], expected, atol=2**-23)


def test_loud_samples_are_kept_as_floats_and_otherwise_clipped_with_a_warning(tmp_path):
    loud = np.array([0.5, 1, -1, 1.5, -3], np.float32)
    lg.audio.save(tmp_path / "a.wav", loud, 8000)
    np.testing.assert_array_equal(lg.audio.load(tmp_path / "a.wav")[0], loud)
    lg.audio.save(tmp_path / "a.flac", loud[:3], 8000)
    for name, subtype in (("a.flac", None), ("a.wav", "PCM_16"), ("a.wav", "PCM_32")):
        with pytest.warns(RuntimeWarning, match="reach 3, and are clipped"):
            lg.audio.save(tmp_path / name, loud, 8000, subtype=subtype)
        np.testing.assert_allclose(lg.audio.load(tmp_path / name)[0], loud.clip(-1, 1), atol=4e-5)


def test_no_samples_make_a_wav(tmp_path):
    lg.audio.save(tmp_path / "a.wav", np.zeros((2, 0)), 8000)
    assert lg.audio.load(tmp_path / "a.wav", mono=False)[0].shape == (2, 0)


def test_a_wav_too_large_for_its_header_becomes_rf64(tmp_path, monkeypatch):
    monkeypatch.setattr("legato.audio.writing._MAX_DATA_BYTES", 1000)
    lg.audio.save(tmp_path / "a.wav", tones(), 8000)
    assert soundfile.info(tmp_path / "a.wav").format == "RF64"
    np.testing.assert_array_equal(lg.audio.load(tmp_path / "a.wav", mono=False)[0], tones())
    with pytest.raises(lg.ArgumentError, match="4 GiB"):
        lg.audio.save(tmp_path / "a.aiff", tones(), 8000)


@pytest.mark.parametrize(
    ("name", "samples", "rate", "message"),
    [
        ("a.wav", [0.0, np.nan], 8000, "NaN"),
        ("a.flac", [0.0, -np.inf], 8000, "infinite"),
        ("a.wav", np.array([1e300]), 8000, "too large"),
        ("a.wav", [1, 2, 3], 8000, "not int64"),
        ("a.wav", np.zeros(3, np.complex64), 8000, "not complex64"),
        ("a.wav", np.zeros((500, 2)), 8000, "transpose"),
        ("a.wav", np.zeros((1, 2, 500)), 8000, r"not \[1, 2, 500\]"),
        ("a.wav", np.zeros((0, 5)), 8000, r"not \[0, 5\]"),
        ("a.wav", [0.0], 0, "at least 1"),
        ("a.wav", [0.0], 8000.5, "integer"),
        ("a.opus", [0.0], 44100, "not 44100"),
        ("a.mp3", [0.0], 96000, "not 96000"),
        ("a.ogg", [0.0], 400_000, "1000 to 200000"),
        ("a.flac", [0.0], 96001, "in tens"),
        ("a.flac", np.zeros((9, 50)), 8000, "8 channels"),
        ("a.ogg", np.zeros((6, 50)), 8000, "2 channels"),
        ("a.flac", np.zeros(0), 8000, "none"),
        ("a.txt", [0.0], 8000, r"\.wav"),
    ],
)
def test_bad_input_is_one_error_and_leaves_the_old_file(tmp_path, name, samples, rate, message):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(lg.Error, match=message):
        lg.audio.save(tmp_path / name, samples, rate)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fill(source, file):
        file.write(source.read(100))
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "a.wav").write_bytes(b"old")
    monkeypatch.setattr(shutil, "copyfileobj", fill)
    with pytest.raises(lg.FileError, match="no space"):
        lg.audio.save(tmp_path / "a.wav", tones(), 8000)
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(lg.MissingFileError, match="nowhere"):
        lg.audio.save(tmp_path / "nowhere" / "a.wav", tones(), 8000)


def test_minutes_of_vorbis_do_not_overflow_the_encoders_stack(tmp_path):
    lg.audio.save(tmp_path / "a.ogg", np.zeros(3_000_000, np.float32), 16000)
    assert soundfile.info(tmp_path / "a.ogg").frames == 3_000_000
