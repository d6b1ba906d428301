"""`legato serve` under load from other processes over loopback, beside the same model in Python.

Parakeet's weights are those of `parakeet`. Whisper's are random, but for position embeddings that
make it write 4 words a second and align them evenly, so that it hears each clip once.
"""

import contextlib
import http.client
import io
import itertools
import json
import multiprocessing
import re
import string
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import legato as lg
from benchmarks.exclusive import alone
from benchmarks.models import parakeet, whisper
from benchmarks.models.generation import SHAPES
from benchmarks.models.long_file import TURBO
from benchmarks.timing import DEVICE, Row, wall
from legato.models import LanguageModel, Recognizer
from legato.models.checkpoint import Checkpoint
from legato.models.language.config import Config
from legato.models.language.model import CausalLM

CLIENTS, PROCESSES, SECONDS = 64, 4, 5
CLIP_SECONDS, WORDS = 10, 40
STREAMS, LIVE_SECONDS = 300, 15
PROMPT, TOKENS = 128, 256


@contextlib.contextmanager
def server(folder):
    """Gives what waits until it is ready, and then gives its port."""
    log = Path(folder, "log")
    command = [sys.executable, "-m", "legato", "serve", "--model", folder, "--port", "0"]
    with log.open("w") as file:
        process = subprocess.Popen(command, stderr=file)

    def port():
        while not (ready := re.search(r"ready at \S+:(\d+)", log.read_text())):
            if process.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.1)
        return int(ready[1])

    try:
        yield port
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def client_processes():
    from benchmarks.models import serving_clients  # The other groups run without its packages.

    with ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(serving_clients.message, range(PROCESSES)))
        yield serving_clients, pool


def rate(clients, pool, port, *request):
    """The work of all clients in a second, after a shorter run that builds the CUDA graphs."""
    with alone():
        for seconds in (SECONDS / 2, SECONDS):
            start, count = time.time() + 0.2, CLIENTS // PROCESSES
            runs = [
                pool.submit(clients.closed_loop, port, count, start, seconds, *request)
                for _ in range(PROCESSES)
            ]
            found = sum(run.result() for run in runs)
    return found


def as_wav(samples):
    import soundfile

    soundfile.write(file := io.BytesIO(), samples, parakeet.RATE, format="WAV")
    return file.getvalue()


def clip_rows(name, folder, port, clients, pool, target):
    """The Python call is given the samples, so the server's share includes decoding the file."""
    audios = parakeet.clips([CLIP_SECONDS] * CLIENTS)
    uploads, asr = [clients.upload(as_wav(x)) for x in audios], Recognizer.load(folder)
    asr.transcribe(audios[0])
    connection = http.client.HTTPConnection("127.0.0.1", port())
    with alone():
        served = wall(lambda: clients.transcribe(connection, 0, uploads), repeats=40, warmups=10)
        called = wall(lambda: asr.transcribe(audios[0]), repeats=40, warmups=10)
    work = f"{name}, served: one client's clip of {CLIP_SECONDS} s"
    yield Row(work, "the Python call and 5 ms", served, called + 0.005, 1)
    speed = rate(clients, pool, port(), clients.transcribe, uploads)
    work = f"{name}, served: an hour of such clips from {CLIENTS} clients"
    yield Row(work, "real time", 3600 / speed, 3600, target)


def live_delay(clients, pool, port, seconds):
    """The 95th percentile. Streams start within a second."""
    import soxr

    audios = (
        soxr.resample(x, parakeet.RATE, clients.LIVE_RATE) for x in parakeet.clips([seconds] * 25)
    )
    pcm = [(x * 32000).astype("<i2").tobytes() for x in audios] * (STREAMS // PROCESSES // 25)
    starts = time.time() + 1 + np.random.default_rng(0).random((PROCESSES, len(pcm)))
    runs = [pool.submit(clients.live, port, pcm, own.tolist()) for own in starts]
    delays = [delay for run in runs for delay in run.result()]
    assert len(delays) > 3 * STREAMS * (seconds - 3)
    return float(np.quantile(delays, 0.95))


def parakeet_rows():
    with tempfile.TemporaryDirectory() as folder:
        parakeet.save(folder)
        with server(folder) as port, client_processes() as clients:
            yield from clip_rows("Parakeet TDT", folder, port, *clients, 3000)
            with alone():
                live_delay(*clients, port(), 3)
                delay = live_delay(*clients, port(), LIVE_SECONDS)
            yield Row(
                f"Parakeet TDT, served: final text of {STREAMS} live streams", "2 s", delay, 2, 1
            )


def save_whisper(folder, shape):
    peer, stamp = whisper.random_peer("float16", DEVICE, **shape), whisper.NO_TIMESTAMPS + 1
    words = range(1000, 1000 * (WORDS + 1), 1000)
    script = [whisper.ENGLISH, whisper.TRANSCRIBE, stamp, *words, stamp + 490, whisper.END]
    decoder = peer.model.decoder
    with torch.no_grad():
        decoder.embed_positions.weight[: len(script)] = 1000 * decoder.embed_tokens.weight[script]
        decoder.layer_norm.weight *= 10
        said = [word for word in words for _ in range(50 * CLIP_SECONDS // WORDS)]
        positions = peer.model.encoder.embed_positions.weight
        positions[: len(said)] = 1000 * decoder.embed_tokens.weight[said]
        attention = decoder.layers[-1].encoder_attn
        attention.k_proj.weight[:] = attention.q_proj.weight
    peer.save_pretrained(folder)
    # Digits would count as more than anyone can say in the time.
    spellings = ("Ġ" + "".join(x) for x in itertools.product(string.ascii_lowercase, repeat=4))
    vocab = dict(zip(spellings, range(whisper.VOCABULARY), strict=False))
    Tokenizer(models.WordLevel(vocab, "Ġaaaa")).save(f"{folder}/tokenizer.json")


def turbo_rows():
    with tempfile.TemporaryDirectory() as folder:
        save_whisper(folder, TURBO)
        with server(folder) as port, client_processes() as clients:
            yield from clip_rows("Whisper turbo", folder, port, *clients, 900)


def save_language_model(folder, shape):
    """A prompt has a token for each byte, and no token ends a reply."""
    Path(folder, "config.json").write_text(json.dumps(shape))
    Path(folder, "chat_template.jinja").write_text("{{ messages[0].content }}")
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += (f"Ġw{n}" for n in range(len(pieces), shape["vocab_size"]))
    tokenizer = Tokenizer(models.BPE({x: n for n, x in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(f"{folder}/tokenizer.json")
    specs = lg.nn.skip_init(CausalLM, Config.from_settings(Checkpoint(folder).config)).state_dict()
    weights = {
        name: (torch.randn(x.shape, device=DEVICE) / 50 + (len(x.shape) == 1)).bfloat16().cpu()
        for name, x in specs.items()
        if name != "lm_head.weight"
    }
    safetensors.torch.save_file(weights, f"{folder}/model.safetensors")


def chat_rows(name="Qwen3-0.6B"):
    with tempfile.TemporaryDirectory() as folder:
        save_language_model(folder, SHAPES[name])
        with server(folder) as port, client_processes() as (clients, pool):
            model = LanguageModel.load(folder)

            def batch():
                model.generate([clients.message(PROMPT) for _ in range(CLIENTS)], TOKENS)

            full = wall(batch, repeats=3, warmups=2)
            for streams in (False, True):
                speed = rate(clients, pool, port(), clients.chat, PROMPT, TOKENS, streams)
                work = f"{name}, served: {TOKENS} tokens for each of {CLIENTS} clients"
                seconds = CLIENTS * TOKENS / speed
                yield Row(work + ", streamed" * streams, "one batch in Python", seconds, full, 0.8)
