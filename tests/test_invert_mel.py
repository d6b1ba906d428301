"""The example that recovers a waveform from its log-mel spectrogram."""

import re

import pytest
import soundfile

import legato as lg
from tests.support import ROOT, SAMPLE, run_python


def test_the_loss_falls_and_both_files_are_valid(compiled_device, tmp_path):
    images = pytest.importorskip("PIL.Image")
    script, folder = ROOT / "examples" / "invert_mel.py", tmp_path / "new"
    done = run_python(script, "--steps", 40, "--output", folder, LEGATO_DEVICE=compiled_device)
    assert done.returncode == 0, done.stderr
    first, last = map(float, re.findall(r"loss (\S+)", done.stdout))
    assert last < first / 5

    samples = len(lg.audio.load(SAMPLE, 16000)[0])
    wave, rate = soundfile.read(folder / "recovered.wav")
    assert (wave.shape, rate) == ((samples,), 16000)
    assert wave.std() > 0.005
    with images.open(folder / "spectrograms.png") as image:
        assert (image.format, image.size) == ("PNG", (samples // 128 + 1, 160))
        assert image.getextrema()[1] == 255
