"""legato from inside PyTorch, as a caller sees it: all of the Python on both sides counts."""

import json
import statistics
import subprocess
import sys
import tempfile

import torch

import legato as lg
import legato.torch
from benchmarks.models.networks import TOLERANCE
from benchmarks.models.unchanged import PEER
from benchmarks.timing import DEVICE, Row, empty_caches, noise, require_agreement, wall

WAITING, QUEUED = "each call waited for", "calls queued"
MODELS = {
    "bert": "BERT-base 1×128",  # noqa: RUF001
    "resnet": "ResNet-50, batch 1",
    "whisper": "Whisper small, encoder",
}
RATE = 44100
SCALES = {32 << n: 5 << n for n in range(7)}


def in_a_new_process(model, side):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.models.compiled_model", model, side]
        done = subprocess.run(command, env=empty_caches(folder), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def model_rows(model):
    ours, theirs = (in_a_new_process(model, side) for side in ("legato", "peer"))
    yield Row(f"{MODELS[model]}, through torch.compile, {WAITING}", PEER, *theirs["waiting"], 1)
    yield Row(f"the same, {QUEUED}", PEER, *theirs["queued"], 1)
    yield Row("its first result, from empty caches", PEER, ours["first"], theirs["first"], 2)


def mean_rows(rows):
    for way in (WAITING, QUEUED):
        pairs = [(row.ours, row.theirs) for row in rows if row.work.endswith(way)]
        if len(pairs) == len(MODELS):
            means = map(statistics.geometric_mean, zip(*pairs, strict=True))
            yield Row(f"Geometric mean of the three, {way}", PEER, *means, 1.3)


def mel_loss_rows(clips=32):
    import torchaudio  # The other groups run without it.

    options = {"power": 1.0, "norm": "slaney", "mel_scale": "slaney"}
    spectrograms = [
        torchaudio.transforms.MelSpectrogram(RATE, n, hop_length=n // 4, n_mels=mels, **options)
        for n, mels in SCALES.items()
    ]
    spectrograms = [mel.to(DEVICE) for mel in spectrograms]

    def eager(x, y):
        levels = ([mel(wave).clamp(min=1e-5).log10() for wave in (x, y)] for mel in spectrograms)
        return sum(torch.nn.functional.l1_loss(*pair) for pair in levels)

    x, y = noise(clips, RATE).requires_grad_(), noise(clips, RATE)

    @torch.enable_grad()
    def step(loss_of):
        x.grad, loss = None, loss_of(x, y)
        loss.backward()
        return loss.detach(), x.grad

    sides = (lambda x, y: legato.torch.mel_loss(x, y, RATE)), eager
    name = f"legato.torch.mel_loss, {clips} clips of {RATE}, with its backward"
    require_agreement(name, tuple(map(lg.from_dlpack, step(sides[0]))), step(eager), TOLERANCE)
    times = (
        wall(lambda side=side: step(side), torch.cuda.synchronize, repeats=99) for side in sides
    )
    yield Row(name, "eager torchaudio", *times, 5)
