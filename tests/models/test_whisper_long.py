"""Recordings of minutes and of hours."""

import json
import random
import shutil
import subprocess

import numpy as np
import pytest
import soundfile

import legato as lg
from tests.models.test_whisper import SENTENCE, load, peer
from tests.speech.voices import word_error_rate
from tests.support import WHISPER, run_python

pytestmark = pytest.mark.slow

PARTS = [
    "My sister|The old teacher|A young doctor|Our neighbor|The captain|His father|The little girl",
    "wanted to buy|forgot to bring|decided to sell|was looking for|tried to find|promised to send",
    "a yellow bicycle|some fresh bread|the broken window|a letter from home|a bottle of water|"
    "the morning paper|a small wooden table|a picture of the garden",
    "before the winter|after the meeting|on the way to school|during the storm|near the river|"
    "in the middle of the night|at the end of the year",
]


def speech(seconds, folder):
    """Synthesised sentences, no two alike, and their text."""
    choice, sentences, pieces = random.Random(0).choice, [], []
    while sum(map(len, pieces)) < 16000 * seconds:
        sentence = " ".join(choice(part.split("|")) for part in PARTS) + "."
        if sentence not in sentences:
            command = ["espeak-ng", "-v", "en-us", "-s", "140", "-w", folder / "a.wav", sentence]
            subprocess.run(command, check=True)
            sentences.append(sentence)
            pieces.append(lg.audio.load(folder / "a.wav", 16000)[0])
    return np.concatenate(pieces), " ".join(sentences)


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_five_minutes_have_no_more_errors_than_with_transformers(compiled_device, tmp_path):
    audio, truth = speech(300, tmp_path)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
    inputs = peer()[1](audio, sampling_rate=16000, return_tensors="pt", **whole)
    tokens = peer()[0].generate(**inputs, language="en", return_timestamps=True)[0].tolist()
    model = load(compiled_device)
    texts = (
        model.transcribe(audio, "en").text,
        model._tokenizer.decode([x for x in tokens if x < 50257]),
    )
    ours, theirs = (word_error_rate(text, truth) for text in texts)
    print(f"word error rate: {ours:.2%}, and {theirs:.2%} with transformers")
    assert ours <= theirs + 0.01


MEASURE = """
import json, sys
import legato as lg
from legato.models import Whisper

result = Whisper.load(sys.argv[1]).transcribe(sys.argv[2], "en", timestamps=False, max_tokens=2)
held = lg.memory_stats()
device = sum(held[name] for name in ("arena_bytes", "array_bytes", "cached_bytes"))
# The kernel's own count for a child starts from its parent's.
host = next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) << 10
print(json.dumps([result.duration, len(result.segments), device, host]))
"""


def test_three_hours_take_the_memory_of_ten_minutes(compiled_device, tmp_path):
    window, found = np.resize(SENTENCE, 480000), []
    for minutes in (10, 180):
        with soundfile.SoundFile(tmp_path / "a.flac", "w", 16000, 1) as file:
            for _ in range(2 * minutes):
                file.write(window)
        arguments = "-c", MEASURE, WHISPER, tmp_path / "a.flac"
        done = run_python(*arguments, timeout=1800, LEGATO_DEVICE=compiled_device)
        assert done.returncode == 0, done.stderr
        seconds, segments, *memory = json.loads(done.stdout)
        assert seconds == 60 * minutes and segments >= 2 * minutes
        found.append(memory)
    print(f"bytes on the device and the host: {found}")
    assert all(long <= 1.1 * short for short, long in zip(*found, strict=True))
