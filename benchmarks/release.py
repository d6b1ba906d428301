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
    **{name: dict(zip(("width", "heads", "layers"), x, strict=True)) for name, x in SIZES.items()},
    "turbo": TURBO,
    "large-v3": LARGE,
}
STEP_TARGETS = {"small": 1.3, "large-v3": 1.5}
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
#: For the forward, and for the forward and backward.
DELTA_TARGETS = 1.6, 1.3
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
# Random weights never end a text, so each clip gets the tokens that it is asked for. 0.1.0 has no
# speech detector.
CLIPS = """
import json, statistics, sys, time
import numpy as np
from benchmarks.exclusive import alone
from legato.models import Whisper

model, count = Whisper.load(sys.argv[1]), int(sys.argv[3])
clips = np.random.default_rng(0).uniform(-0.5, 0.5, (count, 480000)).astype(np.float32)
options = dict(language="en", timestamps=False, temperature=0) | json.loads(sys.argv[2])

def transcribe(tokens):
    lengths = dict(min_tokens=tokens, max_tokens=tokens)
    if count == 1:
        return [model.transcribe(clips[0], **options, **lengths)]
    return list(model.transcribe_many(clips, count, **options, **lengths))

def seconds(tokens):
    start = time.perf_counter()
    transcribe(tokens)
    return time.perf_counter() - start

assert [sum(len(x.tokens) for x in result.segments) for result in transcribe(100)] == [100] * count
with alone():
    lengths, repeats = ((100, 20), 15) if count == 1 else ((100,), 5)
    turns = [list(map(seconds, lengths)) for _ in range(repeats)]
print(json.dumps([statistics.median(times) for times in zip(*turns)]))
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
DELTA = """
import json
from benchmarks.kernels import delta

works = delta.chunked_work(8, 2048), delta.backward_work(1, 8192)
print(json.dumps({work.name: work.seconds for work in works}))
"""
FIRST_TOKEN = """
import sys
from benchmarks.exclusive import clock
from legato.models import LanguageModel

model, start = LanguageModel.load(sys.argv[1]), clock()
assert len(model.generate(list(range(128)), 1).tokens) == 1
print(clock() - start)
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
    """Ours and the release's: for 100 tokens and, if there is one clip, for 20."""
    sides = (ROOT, {"vad": False}), (checkout(), {})
    with tempfile.TemporaryDirectory() as folder:
        save(random_peer("float16", DEVICE, **WHISPERS[name]), folder)
        return [run_with(tree, CLIPS, folder, json.dumps(x), str(count)) for tree, x in sides]


def clip_rows():
    work = "Whisper turbo, 64 clips of 100 tokens, float16"
    (ours,), (theirs,) = clip_seconds("turbo", 64)
    yield Row(work, PEER, ours, theirs, 1.15)


def one_clip_rows(name):
    sides = clip_seconds(name, 1)
    yield Row(f"Whisper {name}, one clip of 100 tokens, float16", PEER, *(x[0] for x in sides), 1)
    steps = ((many - few) / 80 for many, few in sides)
    yield Row(f"Whisper {name}, decoder step, float16", PEER, *steps, STEP_TARGETS.get(name))


def delta_rows():
    ours, theirs = (run_with(tree, DELTA) for tree in (ROOT, checkout()))
    for work, target in zip(ours, DELTA_TARGETS, strict=True):
        yield Row(work, PEER, ours[work], theirs[work], target)


def save_language_model(shape, folder):
    """With random weights, and no token that ends a text."""
    config = transformers.AutoConfig.for_model(
        **SHAPES[shape], bos_token_id=None, eos_token_id=None
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    del model
    torch.cuda.empty_cache()


def first_token_rows(name):
    def seconds(tree):
        with tempfile.TemporaryDirectory() as caches:
            return run_with(tree, FIRST_TOKEN, folder, environment=empty_caches(caches))

    with tempfile.TemporaryDirectory() as folder:
        save_language_model(name, folder)
        times = list(map(seconds, (ROOT, checkout())))
    yield Row(f"{name}, the first token from empty caches", PEER, *times, 1 / 2)


def language_rows(name):
    work, (shape, _, quantize) = LANGUAGE_WORK[name], name.partition(" ")
    with tempfile.TemporaryDirectory() as folder:
        save_language_model(shape, folder)
        arguments = GENERATE, folder, json.dumps(list(work)), quantize
        times = [run_with(tree, *arguments) for tree in (ROOT, checkout())]
    for ((batch, length, count), target), *both in zip(work.items(), *times, strict=True):
        yield Row(f"{name}, batch {batch}, {length} tokens in, {count} out", PEER, *both, target)
