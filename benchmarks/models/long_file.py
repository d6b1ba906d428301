"""One long recording with whisper-large-v3-turbo's shape: its time beside 0.1.0, and its memory.

LEGATO_BENCH_RELEASE names a checkout of 0.1.0. LEGATO_TEST_RECORDINGS names a folder whose
`librispeech` has utterances to repeat; without it, the speech is one synthesised sentence.
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

import legato as lg
from benchmarks.exclusive import alone
from benchmarks.models.whisper import random_peer, save
from benchmarks.release import PEER, ROOT, TURBO, checkout, run_with
from benchmarks.timing import DEVICE, Row

# Random weights never end a text, so each window gets 100 tokens, about what read speech has.
MEASURE = """
import json, statistics, sys, threading, time
import legato as lg
from legato.models import Whisper

model, path, repeats = Whisper.load(sys.argv[1]), sys.argv[2], int(sys.argv[3])
options = dict(language="en", timestamps=False, temperature=0, min_tokens=100, max_tokens=100)
options |= json.loads(sys.argv[4])
resident, times = [0], []

def watch():
    while True:
        resident[0] = max(resident[0], int(open("/proc/self/statm").read().split()[1]) * 4096)
        time.sleep(0.01)

if repeats == 1:
    threading.Thread(target=watch, daemon=True).start()
for _ in range(repeats):
    start = time.perf_counter()
    result = model.transcribe(path, **options)
    times.append(time.perf_counter() - start)
held = lg.memory_stats()
print(json.dumps({
    "seconds": statistics.median(times[1:] or times),
    "windows": sum(len(segment.tokens) for segment in result.segments) / 100,
    "reached": result.segments[-1].end / result.duration,
    "device": sum(held[name] for name in ("arena_bytes", "array_bytes", "cached_bytes")),
    "host": resident[0],
}))
"""


def speech(seconds):
    folder = os.environ.get("LEGATO_TEST_RECORDINGS")
    files = sorted(Path(folder).glob("librispeech/*.flac")) if folder else []
    clips = [lg.audio.load(x, 16000)[0] for x in files or [ROOT / "examples" / "sample.flac"]]
    return np.resize(np.concatenate(clips), seconds * 16000)


def write_speech(path, minutes):
    import soundfile  # The other groups run without it.

    soundfile.write(path, speech(60 * minutes), 16000)
    return path


def measure(tree, model, path, repeats, **options):
    with alone():
        found = run_with(tree, MEASURE, model, path, str(repeats), json.dumps(options))
    if found["reached"] < 0.99:
        raise SystemExit(f"{tree} transcribed only {found['reached']:.0%} of {path}")
    return found


def rows():
    release = checkout()
    with tempfile.TemporaryDirectory() as folder:
        save(random_peer("float16", DEVICE, **TURBO), folder)
        files = {n: write_speech(f"{folder}/{n}.flac", n) for n in (10, 60, 180)}
        theirs = measure(release, folder, files[60], 3)["seconds"]
        for aligned in (False, True):
            ours = measure(ROOT, folder, files[60], 6, word_timestamps=aligned)
            work = f"Whisper turbo, one hour in {ours['windows']:.0f} chunks"
            work += ", words aligned" * aligned
            yield Row(work, PEER, ours["seconds"], theirs, 2 if aligned else 2.5)
        short, hour, long = (measure(ROOT, folder, file, 1) for file in files.values())
        for place in ("device", "host"):
            work = f"Whisper turbo, three hours, {place} memory"
            yield Row(work, "ten minutes", long[place], short[place], 0.9, is_memory=True)
            yield Row(work, "one hour", long[place], hour[place], 0.95, is_memory=True)
