"""`legato transcribe --live`, and the reading of a pipe."""

import fcntl
import io
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import soundfile

import legato as lg
from tests.speech.voices import RATE, said, word_error_rate
from tests.support import WHISPER, environment_with

CLIP = said("en-us")[4]


def encoded(samples, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, **{"format": "WAV"} | options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("options", "raw_rate"),
    [({}, None), ({"subtype": "PCM_U8"}, None), ({"format": "RAW", "subtype": "PCM_16"}, RATE)],
)
def test_samples_come_while_their_pipe_is_still_open(options, raw_rate):
    (reading, writing), samples = os.pipe(), np.resize(CLIP.samples, 8000 if raw_rate else 70_000)
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 1 << 20)
    with open(reading, "rb") as pipe, ThreadPoolExecutor(1) as pool:
        with open(writing, "wb", 0) as recorder:
            recorder.write(encoded(samples, **options))
            pieces = lg.audio.listen(pipe, RATE, raw_rate=raw_rate)
            first = pool.submit(next, pieces).result(10)
        np.testing.assert_allclose(np.concatenate([first, *pieces]), samples, atol=1e-2)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_channels_are_mixed_and_resampled(kind, tmp_path):
    tone = np.sin(np.arange(48000) / 10) / 2
    (path := tmp_path / "x").write_bytes(encoded(np.stack([tone, tone / 2], 1), 48000, format=kind))
    with path.open("rb") as file:
        samples = np.concatenate(list(lg.audio.listen(file, RATE)))
    assert abs(len(samples) - RATE) < 1000
    assert samples[2000:-2000].max() == pytest.approx(0.375, abs=0.02)


@pytest.mark.parametrize(("kind", "picture"), [("mpegts", "mpeg2video"), ("flv", "flv")])
def test_the_sound_of_a_broadcast_is_found(kind, picture, tmp_path):
    with av.open(path := tmp_path / "x", "w", kind) as container:
        video = container.add_stream(picture, 25, width=64, height=64)
        audio = container.add_stream("aac", RATE, layout="mono")
        for n in range(75):
            frame = av.AudioFrame.from_ndarray(CLIP.samples[None, :640].copy(), "flt", "mono")
            frame.rate, frame.pts = RATE, 640 * n
            container.mux([*video.encode(av.VideoFrame(64, 64)), *audio.encode(frame)])
    with path.open("rb") as file:
        assert abs(sum(map(len, lg.audio.listen(file, RATE))) - 3 * RATE) < 3000


def test_a_wav_goes_on_beyond_the_length_in_its_header(tmp_path):
    (path := tmp_path / "x").write_bytes(encoded(np.zeros(100)) + bytes(20_000))
    with path.open("rb") as file:
        assert sum(map(len, lg.audio.listen(file, RATE))) == 10_100


def test_text_comes_from_standard_input_before_it_ends():
    command = [sys.executable, "-m", "legato", "transcribe", "-", "--live", "--model", WHISPER]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    environment = environment_with(LEGATO_DEVICE="cpu")
    with subprocess.Popen([*command, "--format", "json"], env=environment, **pipes) as process:
        try:
            process.stdin.write(encoded(CLIP.samples))
            process.stdin.flush()
            first = process.stdout.readline()
            process.stdin.close()
            updates = list(map(json.loads, [first, *process.stdout]))
            assert process.wait() == 0
        finally:
            process.kill()
    assert not all(x["is_final"] for x in updates)
    assert word_error_rate("".join(x["text"] for x in updates if x["is_final"]), CLIP.text) < 0.2


def test_txt_is_the_final_text_alone(transcribe, tmp_path):
    (tmp_path / "x").write_bytes(encoded(CLIP.samples, format="RAW", subtype="PCM_16"))
    status, text, _ = transcribe("x", "--live", "--sample-rate", RATE)
    assert status == 0 and word_error_rate(text, CLIP.text) < 0.2
    assert text == text.strip() + "\n" and "\x1b" not in text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("x --live", "x: cannot be read as audio"),
        ("gone --live", "cannot read gone"),
        ("x x --live", "--live takes one input"),
        ("x --live --format srt", "writes txt or json"),
        ("x --live --output-dir out", "--output-dir has no use with --live"),
        ("x --sample-rate 8000", "--sample-rate needs --live"),
    ],
)
def test_a_mistake_is_one_error(transcribe, tmp_path, flags, message):
    (tmp_path / "x").write_text("no sound " * 100)
    status, text, errors = transcribe(*flags.split())
    assert (status, text, errors.count("\n")) == (1, "", 1) and message in errors
