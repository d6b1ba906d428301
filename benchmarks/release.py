"""This legato against 0.1.0, of which LEGATO_BENCH_RELEASE names a checkout.

Each timing is a new process with one of the two, and they take turns.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from benchmarks.models.generation import LARGE, SHAPES
from benchmarks.models.networks import bert_peer
from benchmarks.models.whisper import SIZES, random_peer, save
from benchmarks.timing import DEVICE, Row, empty_caches

RELEASE, PEER = "LEGATO_BENCH_RELEASE", "legato 0.1.0"
ROOT = Path(__file__).parents[1]
TURBO = {"width": 1280, "heads": 20, "layers": 32, "decoder_layers": 4, "mels": 128}
WHISPERS = {
    "tiny": dict(zip(("width", "heads", "layers"), SIZES["tiny"], strict=True)),
    "turbo": TURBO,
    "large-v3": LARGE,
}
#: For each model and any quantisation: the work, as a batch, a prompt's length and a count of
#: tokens, and its target.
LANGUAGE_WORK = {
    "Qwen3-0.6B": {
        (32, 128, 1): 12,
        (1, 128, 1): 1,
        (1, 128, 128): 1,
        (1, 8192, 128): 1,
        (4, 128, 128): 1,
    },
    "Llama-3.2-1B": {(1, 128, 128): 1, (1, 8192, 128): 1},
    "Llama-3.1-8B": {(1, 128, 128): 1, (1, 8192, 128): 1},
    "Llama-3.1-8B int4": {(1, 128, 128): 1},
    "Qwen3.5-0.8B": {(1, 128, 128): 1},
}
COMPILES = 3

COMPILE = """
import sys, time
import numpy as np
import legato as lg
from benchmarks.bert import Bert
from benchmarks.exclusive import alone

model = Bert(lg.load_arrays(sys.argv[1] + "/model.safetensors"), layers=12, heads=12)
lg.synchronize()
with alone():
    start = time.perf_counter()
    np.asarray(lg.jit(model)(np.arange(128)[None]))
    print(time.perf_counter() - start)
"""
# Random weights never end a text, so each clip gets 100 tokens. 0.1.0 has no speech detector.
CLIPS = """
import json, statistics, sys, time
import numpy as np
from benchmarks.exclusive import alone
from legato.models import Whisper

model, count, times = Whisper.load(sys.argv[1]), int(sys.argv[3]), []
clips = np.random.default_rng(0).uniform(-0.5, 0.5, (count, 480000)).astype(np.float32)
options = dict(language="en", timestamps=False, temperature=0, min_tokens=100, max_tokens=100)
options |= json.loads(sys.argv[2])

def transcribe():
    if count == 1:
        return [model.transcribe(clips[0], **options)]
    return list(model.transcribe_many(clips, count, **options))

assert [sum(len(x.tokens) for x in result.segments) for result in transcribe()] == [100] * count
with alone():
    for _ in range(25 if count == 1 else 5):
        start = time.perf_counter()
        transcribe()
        times.append(time.perf_counter() - start)
print(statistics.median(times))
"""
# Every prompt is new, so no prefix is cached.
GENERATE = """
import json, statistics, sys, time
import numpy as np
from benchmarks.exclusive import alone
from legato.models import LanguageModel

model = LanguageModel.load(sys.argv[1], quantize=sys.argv[3] or None)
random, medians = np.random.default_rng(0), []
for batch, length, count in json.loads(sys.argv[2]):
    prompts, times = random.integers(0, 100000, (7, batch, length)), []
    for each in prompts[:2]:
        assert [len(x.tokens) for x in model.generate(each, count)] == [count] * batch
    with alone():
        for each in prompts[2:]:
            start = time.perf_counter()
            model.generate(each, count)
            times.append(time.perf_counter() - start)
    medians.append(statistics.median(times))
print(json.dumps(medians))
"""


def checkout():
    if not os.environ.get(RELEASE):
        raise SystemExit(f"set {RELEASE} to a checkout of legato 0.1.0")
    return Path(os.environ[RELEASE])


def run_with(tree, script, *arguments, environment=os.environ):
    """What `script` prints as JSON, in a new process with the legato of the checkout `tree`."""
    paths = os.pathsep.join([str(tree / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-c", script, *arguments]
    return json.loads(subprocess.check_output(command, env={**environment, "PYTHONPATH": paths}))


def compile_rows():
    def seconds(tree):
        with tempfile.TemporaryDirectory() as caches:
            return run_with(tree, COMPILE, folder, environment=empty_caches(caches))

    trees = ROOT, checkout()
    with tempfile.TemporaryDirectory() as folder:
        bert_peer().save_pretrained(folder)
        turns = [list(map(seconds, trees)) for _ in range(COMPILES)]
    times = map(statistics.median, zip(*turns, strict=True))
    yield Row("Compiling BERT-base, from empty caches", PEER, *times, 1 / 1.5)


def clip_seconds(name, count):
    """Ours and the release's."""
    sides = (ROOT, {"vad": False}), (checkout(), {})
    with tempfile.TemporaryDirectory() as folder:
        save(random_peer("float16", DEVICE, **WHISPERS[name]), folder)
        return [run_with(tree, CLIPS, folder, json.dumps(x), str(count)) for tree, x in sides]


def clip_rows():
    work = "Whisper turbo, 64 clips of 100 tokens, float16"
    yield Row(work, PEER, *clip_seconds("turbo", 64), 1.15)


def one_clip_rows(name):
    yield Row(f"Whisper {name}, one clip of 100 tokens, float16", PEER, *clip_seconds(name, 1), 1)


def language_rows(name):
    work, no_ends = LANGUAGE_WORK[name], {"bos_token_id": None, "eos_token_id": None}
    shape, _, quantize = name.partition(" ")
    with tempfile.TemporaryDirectory() as folder, torch.device(DEVICE):
        config = transformers.AutoConfig.for_model(**SHAPES[shape], **no_ends)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            folder
        )
        torch.cuda.empty_cache()
        arguments = GENERATE, folder, json.dumps(list(work)), quantize
        times = [run_with(tree, *arguments) for tree in (ROOT, checkout())]
    for ((batch, length, count), target), *both in zip(work.items(), *times, strict=True):
        yield Row(f"{name}, batch {batch}, {length} tokens in, {count} out", PEER, *both, target)
