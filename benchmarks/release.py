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

from benchmarks.models.networks import bert_peer
from benchmarks.models.whisper import random_peer, save
from benchmarks.timing import DEVICE, Row, empty_caches

RELEASE, PEER = "LEGATO_BENCH_RELEASE", "legato 0.1.0"
ROOT = Path(__file__).parents[1]
TURBO = {"width": 1280, "heads": 20, "layers": 32, "decoder_layers": 4, "mels": 128}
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

model, times = Whisper.load(sys.argv[1]), []
clips = np.random.default_rng(0).uniform(-0.5, 0.5, (64, 480000)).astype(np.float32)
options = dict(language="en", timestamps=False, temperature=0, min_tokens=100, max_tokens=100)
options |= json.loads(sys.argv[2])
results = list(model.transcribe_many(clips, 64, **options))
assert [sum(len(x.tokens) for x in result.segments) for result in results] == [100] * 64
with alone():
    for _ in range(5):
        start = time.perf_counter()
        list(model.transcribe_many(clips, 64, **options))
        times.append(time.perf_counter() - start)
print(statistics.median(times))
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


def clip_rows():
    sides = (ROOT, {"vad": False}), (checkout(), {})
    with tempfile.TemporaryDirectory() as folder:
        save(random_peer("float16", DEVICE, **TURBO), folder)
        times = [run_with(tree, CLIPS, folder, json.dumps(options)) for tree, options in sides]
    yield Row("Whisper turbo, 64 clips of 100 tokens, float16", PEER, *times, 1.15)
