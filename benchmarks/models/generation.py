"""The generation engine: decode steps beside the copy rate, continuous batching, and beams."""

import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import legato as lg
from benchmarks.models.language import QWEN, copy_rate, random_model, weight_bytes
from benchmarks.models.whisper import AUDIO, exactly, random_peer, save
from benchmarks.timing import DEVICE, Row, wall
from legato.models import Whisper
from legato.models.language.config import LINEAR

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SHAPES = {
    "Qwen3-0.6B": {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "Llama-3.2-1B": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    | {"tie_word_embeddings": True},
    "Llama-3.1-8B": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "Qwen3.5-0.8B": QWEN,
}
LARGE = {"width": 1280, "heads": 20, "layers": 32, "mels": 128}
#: By batch and context: the least share of the copy rate.
STEP_TARGETS = {
    "Qwen3-0.6B": {(1, 128): 0.62, (1, 8192): 0.45, (32, 128): 0.4},
    "Qwen3.5-0.8B": {(1, 128): 0.68, (1, 8192): None},
    "Llama-3.2-1B": {(1, 128): 0.85, (1, 8192): None, (32, 128): 0.55},
    "Llama-3.1-8B": {(1, 128): 0.93, (32, 128): 0.75},
}
FEW, MANY = 8, 72
REQUESTS, AT_A_TIME, PROMPT = 256, 64, 128

_random = np.random.default_rng(0)


def prompts(batch, length):
    return _random.integers(0, 100000, (batch, length))


def step_seconds(model, batch, context):
    """The difference between two lengths. `context` is the mean over the steps between them."""
    given = prompts(batch, context - (FEW + MANY) // 2)
    few, many = (
        wall(lambda n=n: model.generate(given, n), repeats=3, warmups=2) for n in (FEW, MANY)
    )
    return (many - few) / (MANY - FEW)


def step_bytes(model, batch, context):
    """The weights, without an embedding that is only looked up, and every row's keys and values."""
    config = model._config
    unread = 0 if config.tie_word_embeddings else 2 * config.vocab_size * config.hidden_size
    layers = sum(kind != LINEAR for kind in config.layer_types)
    token = 4 * layers * config.num_key_value_heads * config.head_dim
    return weight_bytes(model) - unread + batch * context * token


def step_rows(name):
    model, rate = random_model(settings=SHAPES[name]), copy_rate()
    for (batch, context), target in STEP_TARGETS[name].items():
        nbytes = step_bytes(model, batch, context)
        work = f"A step of {name}, batch {batch}, context {context}"
        peer = f"its {nbytes / 1e6:.0f} MB at the copy rate, {rate / 1e12:.2f} TB/s"
        yield Row(work, peer, step_seconds(model, batch, context), nbytes / rate, target)


def continuous_rows():
    """Each thread makes its next request when it has its answer. Every prompt is new."""
    model, counts = random_model(settings=SHAPES["Qwen3-0.6B"]), _random.integers(16, 513, REQUESTS)
    mean = round(counts.mean())

    def serve():
        with ThreadPoolExecutor(AT_A_TIME) as pool:
            results = pool.map(model.generate, prompts(REQUESTS, PROMPT), counts)
            assert [len(x.tokens) for x in results] == counts.tolist()

    full = wall(lambda: model.generate(prompts(AT_A_TIME, PROMPT), mean), repeats=3, warmups=2)
    seconds = wall(serve, repeats=3, warmups=2)
    work = f"Qwen3-0.6B, {REQUESTS} requests of 16 to 512 tokens out, {AT_A_TIME} at a time"
    yield Row(work, "full batches", seconds, full * int(counts.sum()) / (AT_A_TIME * mean), 0.8)


def large_whisper():
    with tempfile.TemporaryDirectory() as folder:
        save(random_peer("float16", DEVICE, **LARGE), folder)
        return Whisper.load(folder, lg.float16)


def beam_rows():
    model, work = large_whisper(), "Whisper large-v3, float16, 100 tokens"

    def transcribe(beams=1):
        return model.transcribe(AUDIO, beam_size=beams, **exactly(100))

    greedy, beams = (wall(lambda n=n: transcribe(n), repeats=5, warmups=1) for n in (1, 5))
    yield Row(f"{work}, one clip with 5 beams", "greedy", beams, greedy, 1 / 1.4)
    with ThreadPoolExecutor(8) as pool:
        shared = wall(lambda: list(pool.map(transcribe, [1] * 16)), repeats=1, warmups=2)
    yield Row(f"{work}, 16 clips from 8 threads", "one after another", shared, 16 * greedy, 1)
