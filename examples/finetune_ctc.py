"""Fine-tune a CTC recogniser on your own recordings and their transcripts.

    python examples/finetune_ctc.py DATA OUTPUT [--model NAME] [--test FOLDER] [--epochs N]
    legato transcribe talk.wav --model OUTPUT

DATA has recordings of up to 30 s, in any subfolders. The transcript of talk.wav is talk.txt, in
UTF-8, or the line that starts with "talk" in a *.trans.txt beside it, as in LibriSpeech. Without
--test, every tenth recording is held out to measure the word error rate. Hidden files and folders
are left out.

Each step, from the waveform to the update, is one program. Run the same command again to resume.
"""

import argparse
import functools
import hashlib
import math
import os
import zlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich import progress

import legato as lg
from legato.models import CTCCheckpoint, Recognizer

RATE, MAX_SECONDS = 16_000, 30
#: Of talk.wav and talk.mp3, the one whose ending comes first here is taken.
ENDINGS = (
    *(".wav", ".flac", ".aiff", ".aif", ".caf"),
    *(".opus", ".ogg", ".oga", ".m4a", ".aac", ".mp3", ".wma", ".webm", ".mp4"),
)
#: wav2vec2's convolutions gain nothing from little data, and batch norms keep their statistics.
FROZEN = ("feature_extractor.", ".running_")
#: SpecAugment hides about this share of the steps, and of the channels.
HIDDEN = 0.05
# Labels are padded to a multiple of this, and audio to whole seconds, so that shapes recur and
# their CUDA graphs with them.
LABEL_STEP = 64
STATE_FILE = "training.safetensors"


@dataclass(frozen=True)
class Utterance:
    path: Path
    seconds: int
    labels: list[int]
    #: Of the samples, by which a copy is known.
    checksum: bytes


def read_text(path):
    try:
        text = path.read_text("utf-8-sig")
        if "\0" not in text:
            return text
    except UnicodeDecodeError:
        pass
    raise SystemExit(f"error: {path} is not in UTF-8; save it so")


def files_in(top):
    """Links are followed, to each folder once."""

    def fail(error):
        raise error

    seen = set()
    for folder, folders, files in os.walk(top, onerror=fail, followlinks=True):
        is_new = (real := os.path.realpath(folder)) not in seen
        seen.add(real)
        folders[:] = sorted(x for x in folders if is_new and not x.startswith("."))
        yield from (Path(folder, x) for x in files if is_new and not x.startswith("."))


def transcripts_in(files):
    """Functions that read the transcripts of each recording, by its path without the ending."""
    readers = defaultdict(list)
    for path in files:
        if path.name.lower().endswith(".trans.txt"):
            for name, *words in filter(None, map(str.split, read_text(path).splitlines())):
                readers[path.parent / name].append(functools.partial(" ".join, words))
        elif path.suffix.lower() == ".txt":
            readers[path.with_suffix("")].append(functools.partial(read_text, path))
    return readers


def read_utterance(path, readers, checkpoint):
    if not readers:
        raise SystemExit(f"error: {path} has no transcript; put it in {path.stem}.txt")
    samples, checksum = 0, hashlib.sha256()
    for piece in lg.audio.stream(path, RATE):
        samples += len(piece)
        checksum.update(piece.tobytes())
        if samples > MAX_SECONDS * RATE:
            raise SystemExit(f"error: {path} is over {MAX_SECONDS} s; cut it into utterances")
    try:
        labels, *others = (checkpoint.encode(read()) for read in readers)
    except lg.ArgumentError as error:
        raise SystemExit(f"error: the transcript of {path}: {error.message}") from None
    if any(x != labels for x in others):
        raise SystemExit(f"error: {path} has transcripts that differ; keep one")
    # CTC needs a frame for each label, and a blank between equal ones.
    needed = len(labels) + np.count_nonzero(np.diff(labels) == 0)
    if needed >= samples // checkpoint.frame_samples:
        raise SystemExit(f"error: {path} is too short for its transcript")
    return Utterance(path, math.ceil(samples / RATE), labels, checksum.digest())


def read_folder(folder, checkpoint):
    """Everything is checked before the first step."""
    files = sorted(files_in(folder))
    readers = transcripts_in(files)
    paths = {
        x.with_suffix(""): x
        for ending in ENDINGS[::-1]
        for x in files
        if x.suffix.lower() == ending
    }
    if not paths:
        raise SystemExit(f"error: there are no recordings in {folder}")
    if unused := sorted(readers.keys() - paths.keys()):
        print(f"Texts without a recording are left out: {len(unused)}, such as {unused[0]}")
    found = progress.track(sorted(paths.values()), "Reading", transient=True)
    return [read_utterance(x, readers[x.with_suffix("")], checkpoint) for x in found]


def epoch(utterances, batch_seconds, number):
    """Batches in a random order, each of recordings that are about equally long."""
    random, buckets = np.random.default_rng(number), defaultdict(list)
    for n in random.permutation(len(utterances)):
        buckets[utterances[n].seconds].append(utterances[n])
    batches = []
    for seconds, bucket in buckets.items():
        rows = max(batch_seconds // seconds, 1)
        batches += [bucket[start : start + rows] for start in range(0, len(bucket), rows)]
    return [batches[n] for n in random.permutation(len(batches))]


def collate(batch):
    """Padded audio as [rows, seconds, RATE] and padded labels, each with its rows' lengths."""

    def padded(rows, step, dtype):
        lengths = np.int32([len(row) for row in rows])
        table = np.zeros((len(rows), max(math.ceil(lengths.max() / step), 1) * step), dtype)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return table, lengths

    audio, samples = padded([lg.audio.load(x.path, RATE)[0] for x in batch], RATE, np.float32)
    labels, counts = padded([x.labels for x in batch], LABEL_STEP, np.int32)
    return audio.reshape(len(batch), -1, RATE), samples, labels, counts


def spec_augment(key, features, lengths):
    """Zeros over random spans of time, and of channels, in [rows, steps, channels]."""
    rows, steps, channels = features.shape

    def spans(key, size, width):
        starts = lg.cumulative_sum(lg.random.bernoulli(key, HIDDEN / width, (rows, size)), axis=1)
        return starts > lg.pad(starts, [(0, 0), (width, 0)])[:, :size]

    in_time, in_channels = lg.random.split(key)
    is_hidden = spans(in_time, steps, 10)[..., None]
    return lg.where(is_hidden | spans(in_channels, channels, channels // 12)[:, None], 0, features)


def make_step(blank, optimizer, dtype):
    def loss(weights, model, key, audio, samples, labels, counts):
        model = model.load_state_dict(weights, strict=False)
        logits, frames = model.logits(
            audio.reshape(audio.shape[0], audio.shape[1] * RATE),
            samples,
            functools.partial(spec_augment, key),
        )
        log_probs = lg.nn.log_softmax(logits).transpose(1, 0, 2)
        return lg.nn.ctc_loss(log_probs, labels, frames, counts, blank)

    rows = {0: lg.Dim("rows", 1)}
    dynamic = {
        "audio": rows | {1: lg.Dim("seconds", 1, MAX_SECONDS)},
        "samples": rows,
        "labels": rows | {1: lg.Dim("labels", 1)},
        "counts": rows,
    }

    @lg.jit(donate_argnames=["weights", "state"], dynamic=dynamic)
    def step(weights, state, model, number, audio, samples, labels, counts):
        key = lg.random.fold_in(lg.random.key(0), number)
        value, gradients = lg.value_and_grad(lg.autocast(loss, dtype))(
            weights, model, key, audio, samples, labels, counts
        )
        updates, state = optimizer.update(gradients, state, weights)
        return lg.optim.apply_updates(weights, updates), state, value

    return step


def train(checkpoint, utterances, options):
    """The model after the last epoch. A step's batch and masks follow from its number."""
    per_epoch = len(epoch(utterances, options.batch_seconds, 0))
    steps, warmup = options.epochs * per_epoch, options.epochs * per_epoch // 10 + 1
    schedule = lg.optim.warmup_cosine_decay_schedule(
        options.rate / warmup, options.rate, warmup, steps + 1
    )
    optimizer = lg.optim.chain(lg.optim.clip_by_global_norm(1.0), lg.optim.adamw(schedule))
    dtype = lg.bfloat16 if lg.bfloat16 in lg.extend.fast_dtypes() else lg.float32
    step, model = make_step(checkpoint.blank, optimizer, dtype), checkpoint.model
    weights = {
        name: lg.asarray(x, copy=True)
        for name, x in model.state_dict().items()
        if not any(part in name for part in FROZEN)
    }
    state, first, path = optimizer.init(weights), 0, options.output / STATE_FILE

    data = [(x.path.name, x.seconds, x.labels) for x in utterances]
    plan = zlib.crc32(
        repr([options.model, steps, options.rate, options.batch_seconds, data]).encode()
    )
    if path.exists():
        if lg.load_arrays(path, device="reference")[0] != plan:
            raise SystemExit(f"error: {path} is of other data or options; delete it to start anew")
        _, first, weights, state = lg.load_arrays(path, like=(plan, first, weights, state))
        print(f"Resuming after step {first} of {steps}")

    batches = functools.lru_cache(1)(functools.partial(epoch, utterances, options.batch_seconds))

    def batch_at(number):
        return collate(batches(number // per_epoch)[number % per_epoch])

    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    with progress.Progress(*columns) as bar:
        task, batch = bar.add_task("Compiling", total=steps, completed=first), batch_at(first)
        for number in range(first + 1, steps + 1):
            weights, state, value = step(weights, state, model, number, *batch)
            batch = batch_at(number)  # A GPU takes the step meanwhile.
            if not math.isfinite(loss := value.item()):
                raise SystemExit(f"error: the loss of step {number} is {loss}; try a lower --rate")
            bar.update(task, advance=1, description=f"Loss {loss:.3f}")
            # The last step's state is kept until the model is safely written.
            if number % options.save_every == 0 or number == steps:
                lg.save_arrays(path, (plan, number, weights, state))
    return model.load_state_dict(weights, strict=False)


def edit_distance(found, wanted):
    row = list(range(len(wanted) + 1))
    for n, word in enumerate(found, 1):
        above, row = row, [n]
        for m, right in enumerate(wanted):
            row.append(min(above[m] + (word != right), above[m + 1] + 1, row[m] + 1))
    return row[-1]


def word_error_rate(model, utterances, checkpoint):
    transcripts = Recognizer.load(model).transcribe_many([x.path for x in utterances], vad=False)
    wanted = [checkpoint.decode(x.labels).split() for x in utterances]
    errors = sum(map(edit_distance, (x.text.split() for x in transcripts), wanted))
    return errors / max(sum(map(len, wanted)), 1)


def positive(kind):
    def number(text):
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError("it must be above 0")
        return kind(text)

    return number


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="a folder of recordings and transcripts")
    parser.add_argument("output", type=Path, help="the folder for the new model")
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="a name or folder")
    parser.add_argument("--test", type=Path, help="another folder like DATA, to measure on")
    parser.add_argument("--epochs", type=positive(int), default=10)
    parser.add_argument("--rate", type=positive(float), default=5e-5, help="the peak learning rate")
    parser.add_argument("--batch-seconds", type=positive(int), default=32, help="audio in a batch")
    parser.add_argument("--save-every", type=positive(int), default=200, metavar="STEPS")
    options = parser.parse_args()
    if (options.output / "config.json").exists() and not (options.output / STATE_FILE).exists():
        parser.error(f"{options.output} has a model already")

    checkpoint = CTCCheckpoint.load(options.model)
    utterances = read_folder(options.data, checkpoint)
    tests = read_folder(options.test, checkpoint) if options.test else utterances[::10]
    held_out = {x.checksum for x in tests}
    if not (utterances := [x for x in utterances if x.checksum not in held_out]):
        parser.error("no recording is left to train on, beside those held out")
    options.output.mkdir(parents=True, exist_ok=True)

    print(f"Training on {len(utterances)} recordings, and measuring on {len(tests)} others")
    print(f"Word error rate before: {word_error_rate(options.model, tests, checkpoint):.1%}")
    checkpoint.save(options.output, train(checkpoint, utterances, options))
    (options.output / STATE_FILE).unlink(missing_ok=True)
    print(f"Word error rate after: {word_error_rate(options.output, tests, checkpoint):.1%}")


if __name__ == "__main__":
    try:
        main()
    except (lg.Error, OSError) as error:
        raise SystemExit(f"error: {getattr(error, 'message', error)}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
