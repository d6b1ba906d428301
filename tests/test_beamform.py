"""The example that beamforms a microphone array's recording."""

import re

import numpy as np
import pytest
import soundfile

import legato as lg
from tests.support import ROOT, SAMPLE, normal, run_python

images = pytest.importorskip("PIL.Image")
SCRIPT = ROOT / "examples" / "beamform.py"


def test_the_snr_of_a_recording_rises_although_a_microphone_is_dead(compiled_device, tmp_path):
    sentence, rate = lg.audio.load(SAMPLE, 16000)
    speech = np.pad(sentence, (0, rate))
    fan, hiss = normal(len(speech)), normal(4, len(speech))
    waves = np.array([np.roll(speech, n) + sentence.std() * np.roll(fan, -2 * n) for n in range(4)])
    waves += 0.01 * sentence.std() * hiss
    waves[3] = 0
    soundfile.write(tmp_path / "array.wav", waves.T, rate, "FLOAT")

    folder, noise = tmp_path / "new", (len(sentence) / rate + 0.1, len(speech) / rate)
    arguments = tmp_path / "array.wav", "--noise", *noise, "--reference", 1, "--output", folder
    done = run_python(SCRIPT, *arguments, LEGATO_DEVICE=compiled_device)
    assert done.returncode == 0, done.stderr
    before, after = (soundfile.read(folder / f"{name}.wav")[0] for name in ("before", "after"))
    np.testing.assert_array_equal(before, waves[1])
    assert np.std(after - np.roll(speech, 1)) < np.std(before - np.roll(speech, 1)) / 5
    with images.open(folder / "spectrograms.png") as image:
        assert (image.format, image.size) == ("PNG", (len(speech) // 128 + 1, 2 * 257))


@pytest.mark.slow
def test_the_snr_of_the_simulation_rises(compiled_device, tmp_path):
    done = run_python(SCRIPT, "--output", tmp_path, LEGATO_DEVICE=compiled_device)
    assert done.returncode == 0, done.stderr
    before, after = map(float, re.findall(r"(\S+) dB", done.stdout))
    assert after > before + 12


def test_a_dead_reference_is_refused(tmp_path):
    soundfile.write(tmp_path / "array.wav", normal(32000, 2) * [0, 0.1], 16000)
    done = run_python(SCRIPT, tmp_path / "array.wav", "--output", tmp_path / "new")
    assert "channel 0 is silent" in done.stderr


def test_one_channel_is_refused(tmp_path):
    done = run_python(SCRIPT, SAMPLE, "--output", tmp_path / "new")
    assert "has one channel" in done.stderr
    assert not (tmp_path / "new").exists()
