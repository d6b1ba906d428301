"""Speech to build recordings from: synthesised, or real if LEGATO_TEST_RECORDINGS names a folder.

That has `jfk.flac` of openai/whisper's tests, `call.flac`, which is the sample of pyannote-audio,
and in `librispeech` the chapter 237-134500. Run this file to synthesise the clips with espeak-ng.
"""

import functools
import io
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

RATE = 16000
FOLDER = Path(__file__).parents[1] / "data" / "speech"
TEXTS = {
    "en-us": [
        "My sister wanted to buy a yellow bicycle before the winter.",
        "Good morning.",
        "The captain tried to find a bottle of water near the river.",
        "A young doctor promised to send a picture of the garden.",
        "His father forgot to bring the morning paper.",
        "The little girl was looking for a letter from home.",
        "Our neighbor decided to sell a small wooden table.",
        "The old teacher opened the window in the middle of the night.",
        "They walked to the station after the meeting.",
        "Ha ha ha ha ha, ha ha ha ha.",
    ],
    "en-gb+f3": ["Please remember to close the door when you leave the house this evening."],
    "de": [
        "Heute ist das Wetter sehr schön, und wir gehen in den Garten.",
        "Meine Schwester wohnt seit drei Jahren in Berlin.",
        "Der Zug nach München fährt um acht Uhr ab.",
        "Ich möchte bitte eine Tasse Kaffee mit Milch.",
        "Am Wochenende besuchen wir unsere Großeltern auf dem Land.",
        "Die Kinder spielen nach der Schule im Park.",
        "Das Buch liegt auf dem Tisch neben dem Fenster.",
        "Im Winter ist es in den Bergen sehr kalt.",
    ],
    "fr": [
        "Bonjour à tous, je suis très content de vous voir aujourd'hui.",
        "Nous allons parler de la musique et de la cuisine française.",
        "Il fait très beau, et les enfants jouent dans le jardin.",
    ],
}


@dataclass(frozen=True)
class Clip:
    samples: np.ndarray
    text: str
    #: The seconds before its first word.
    onset: float = 0.0

    @property
    def seconds(self):
        return self.samples.size / RATE


@dataclass(frozen=True)
class Voices:
    #: Of one speaker. The second is of two words.
    utterances: list[Clip]
    other_speaker: Clip
    #: One that whisper-tiny miscounts when it is repeated, and a word that it holds once.
    phrase: Clip
    greeting: Clip


def read(path):
    samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
    return soxr.resample(samples.mean(1), rate, RATE)


@functools.cache
def said(voice):
    return [Clip(read(FOLDER / f"{voice}-{n}.opus"), x) for n, x in enumerate(TEXTS[voice])]


def recording(name):
    if not (folder := os.environ.get("LEGATO_TEST_RECORDINGS")):
        pytest.skip("needs real recordings in LEGATO_TEST_RECORDINGS")
    return Path(folder, name)


def synthesised():
    utterances = said("en-us")[:-1]
    phrase = Clip(utterances[0].samples, "winter")
    return Voices(utterances, said("en-gb+f3")[0], phrase, utterances[1])


def recorded():
    lines = recording("librispeech/237-134500.trans.txt").read_text().splitlines()
    named = (line.split(" ", 1) for line in lines)
    utterances = [Clip(read(recording(f"librispeech/{x}.flac")), text, 0.3) for x, text in named]
    jfk, call = (read(recording(name)) for name in ("jfk.flac", "call.flac"))
    text = "And so my fellow Americans, ask not what your country can do for you, ask what you can"
    other = Clip(jfk, text + " do for your country.", 0.3)
    return Voices(
        utterances, other, Clip(cut(jfk, 3.1, 7.9), "country"), Clip(cut(call, 6.6, 7.3), "Hello?")
    )


def cut(samples, start, end):
    return samples[round(start * RATE) : round(end * RATE)]


def joined(clips, pause=0.0):
    return np.concatenate([np.pad(clip.samples, (0, round(pause * RATE))) for clip in clips])


def noise(seconds, level, seed=0):
    return np.random.default_rng(seed).standard_normal(round(seconds * RATE), np.float32) * level


def placed(background, *timed):
    """With each clip added at its second."""
    for second, clip in timed:
        background[round(second * RATE) :][: clip.samples.size] += clip.samples
    return background


def channels(*tracks):
    length = max(map(len, tracks))
    return np.stack([np.pad(track, (0, length - len(track))) for track in tracks]).astype("f")


def music(seconds):
    """A sung-like tune with vibrato, over plucked chords."""
    time, rng = np.arange(round(seconds * RATE)) / RATE, np.random.default_rng(0)
    notes = rng.choice([0, 2, 4, 7, 9, 12], int(seconds * 3) + 1)[(time * 3).astype(int)]
    pitch = 220 * 2 ** (notes / 12) * (1 + 0.01 * np.sin(2 * np.pi * 5 * time))
    tune = sum(np.sin(2 * np.pi * n * np.cumsum(pitch) / RATE) / n for n in range(1, 9))
    chord = sum(np.sin(2 * np.pi * hertz * time) for hertz in (110, 165, 277))
    return (
        0.1 * tune * np.sin(np.pi * (time * 3 % 1)) + 0.1 * chord * np.exp(-4 * (time % 1))
    ).astype("f")


def words(text):
    return re.findall(r"[\w']+", text.lower())


def word_error_rate(text, truth):
    wanted = words(truth)
    row = list(range(len(wanted) + 1))
    for count, word in enumerate(words(text), 1):
        above, row = row, [count]
        for n, said_word in enumerate(wanted):
            row.append(min(above[n] + (word != said_word), above[n + 1] + 1, row[n] + 1))
    return row[-1] / len(wanted)


if __name__ == "__main__":
    for voice, texts in TEXTS.items():
        for n, text in enumerate(texts):
            wave = subprocess.check_output(
                ["espeak-ng", "--stdout", "-v", voice, "-s", "140", text]
            )
            options = {"format": "OGG", "subtype": "OPUS", "compression_level": 0.9}
            soundfile.write(FOLDER / f"{voice}-{n}.opus", read(io.BytesIO(wave)), RATE, **options)
