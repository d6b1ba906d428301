"""Parakeet TDT 0.6B's shape, from samples on the host to text: clips, a long file and live streams.

The weights are random, but for a bias that makes each token last three frames. So it emits 4.2
tokens a second, each of which is a word. `long_file` says where the speech is from.
"""

import contextlib
import io
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models

import legato as lg
from benchmarks.exclusive import alone
from benchmarks.models.long_file import speech, write_speech
from benchmarks.timing import DEVICE, Row, wall
from legato.cli.main import main
from legato.models import Recognizer
from legato.models.checkpoint import Checkpoint
from legato.models.parakeet.config import Config
from legato.models.parakeet.model import ParakeetTransducer

RATE, BLANK, DURATION = 16000, 8192, 3
ENCODER = {"num_mel_bins": 128, "attention_bias": False, "convolution_bias": False}
CLIPS, STREAMS, LIVE_SECONDS, PIECE = 2000, 500, 20, RATE // 10

_random = np.random.default_rng(0)


def save(folder, layers=24):
    encoder = ENCODER | {"scale_input": False, "num_hidden_layers": layers}
    settings = {"model_type": "parakeet_tdt", "encoder_config": encoder}
    Path(folder, "config.json").write_text(json.dumps(settings))
    vocab = {"." if n == 0 else f"▁w{n}": n for n in range(BLANK)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(f"{folder}/tokenizer.json")

    config, weights = Config.load(Checkpoint(folder)), {}
    torch.manual_seed(0)
    specs = lg.nn.skip_init(ParakeetTransducer, config, config.transducer).state_dict()
    for name, spec in specs.items():
        x = torch.randn(spec.shape, device=DEVICE)
        is_gain = x.ndim == 1 and not name.endswith("mean") and "bias" not in name
        weights[name] = (x / 50 + is_gain).half().cpu()
    weights["joint.head.bias"][BLANK], weights["joint.head.bias"][BLANK + 1 + DURATION] = -50, 50
    safetensors.torch.save_file(weights, f"{folder}/model.safetensors")


def clips(lengths):
    """Each is an array of its own."""
    source = speech(240)
    starts = _random.integers(len(source) - 31 * RATE, size=len(lengths))
    return [source[a : a + round(b * RATE)].copy() for a, b in zip(starts, lengths, strict=True)]


def clip_rows(asr):
    def transcribe(audios, vad):
        found = sum(len(y.tokens) for x in asr.transcribe_many(audios, vad=vad) for y in x.segments)
        assert found > 3.5 * sum(map(len, audios)) / RATE

    for vad, target in ((False, 16_000), (True, 13_000)):
        transcribe(clips(_random.uniform(2, 30, CLIPS)), vad)
        audios = clips(_random.uniform(2, 30, CLIPS))
        # A mean, as only some runs have a full collection by Python.
        seconds = wall(lambda x=audios, vad=vad: transcribe(x, vad), batch=5, repeats=1, warmups=0)
        work = f"Parakeet TDT, {CLIPS} clips of 2 to 30 s, vad={vad}"
        yield Row(work, "real time", seconds, sum(map(len, audios)) / RATE, target)


def latency_rows(asr):
    for vad in (False, True):
        audios = iter(clips(_random.uniform(9.5, 10.5, 120)))
        seconds = wall(
            lambda x=audios, vad=vad: asr.transcribe(next(x), vad=vad), repeats=100, warmups=20
        )
        work = f"Parakeet TDT, one clip of about 10 s, a new length each time, vad={vad}"
        yield Row(work, "6 ms", seconds, 0.006, 1)


def hour_rows(asr, folder):
    """The command is given the model that is loaded already."""
    arguments = ["legato", "transcribe", write_speech(f"{folder}/hour.flac", 60), "--model", folder]

    def command():
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main()
        assert len(text.getvalue().split()) > 3.5 * 3600

    with mock.patch.object(sys, "argv", arguments), mock.patch.object(Recognizer, "load") as load:
        load.return_value = asr
        seconds = wall(command, repeats=3, warmups=1)
    yield Row("Parakeet TDT, one hour of FLAC by the command", "real time", seconds, 3600, 2000)


def final_delays(asr, audios, origins, wait):
    """Pushes each stream's samples as they would be recorded from its origin on the clock.

    Gives the seconds from the end of each word until it came as final text.
    """
    streams, delays = [asr.live() for _ in audios], []
    for end in range(PIECE, len(audios[0]) + 1, PIECE):
        for stream, audio, origin in zip(streams, audios, origins, strict=True):
            if (early := origin + end / RATE - time.perf_counter()) > 0.002:
                time.sleep(early)
            for update in stream.push(audio[end - PIECE : end], wait=wait):
                now = time.perf_counter() - origin
                delays += (now - word.end for word in update.words if update.is_final)
    return delays


def live_delay(asr, count, seconds, threads):
    """The 95th percentile. Streams start within 0.1 s, or within a second if they have threads."""
    audios, offsets = clips([seconds] * count), np.sort(_random.random(count)) / 10
    origins = time.perf_counter() + 0.3 + offsets
    if threads:
        origins += _random.integers(10, size=count) / 10
        with ThreadPoolExecutor(count) as pool:
            each = pool.map(lambda x, y: final_delays(asr, [x], [y], True), audios, origins)
            delays = [delay for found in each for delay in found]
    else:
        delays = final_delays(asr, audios, origins, False)
    assert len(delays) > 3 * count * (seconds - 3)
    return float(np.quantile(delays, 0.95))


def live_rows(asr):
    with alone():
        live_delay(asr, STREAMS, 11, threads=False)
        for threads, how, target in ((False, "one thread", 1), (True, "a thread each", None)):
            delay = live_delay(asr, STREAMS, LIVE_SECONDS, threads)
            work = f"Parakeet TDT, final text of {STREAMS} live streams, {how}"
            yield Row(work, "2 s", delay, 2, target)


def rows():
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        asr = Recognizer.load(folder)
        yield from latency_rows(asr)
        yield from clip_rows(asr)
        yield from hour_rows(asr, folder)
        yield from live_rows(asr)
