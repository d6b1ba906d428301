"""Time legato beside its peers, check that they agree, and print a table of ratios.

For ops at random shapes, see `python -m benchmarks sweep --help`.
"""

import argparse
import os
import sys
from functools import partial

import transformers

from benchmarks import processes, release
from benchmarks.host import latency, start, transfers
from benchmarks.kernels import (
    attention,
    bandwidth,
    convolution,
    delta,
    eigen,
    filters,
    fp8,
    linalg,
    losses,
    ops,
    recurrent,
    signal,
    state_space,
)
from benchmarks.machine import configure_pytorch, this_machine
from benchmarks.models import (
    experts,
    finetuning,
    generation,
    language,
    long_file,
    lstm_model,
    networks,
    onnx_models,
    parakeet,
    pytorch,
    quantized,
    serving,
    training,
    unchanged,
    whisper,
    whisper_ctranslate2,
)
from benchmarks.timing import duration

#: The functions that give each group's rows. Each has a process of its own.
GPU_GROUPS = {
    "latency": [latency.rows],
    "bandwidth": [bandwidth.rows],
    "transfers": [transfers.rows],
    "start": [start.length_rows, start.process_rows, start.scaling_rows],
    "signal": [signal.rows, signal.fft_rows],
    "fft": [signal.fft_rows],
    "convolution": [convolution.rows],
    "attention": [attention.rows],
    "ops": [ops.rows, ops.epilogue_rows, ops.eager_rows],
    "recurrent": [partial(recurrent.rows, name) for name in recurrent.SETS],
    "models": [networks.bert_rows, networks.resnet_rows],
    "onnx": [onnx_models.rows],
    "pytorch": [pytorch.mel_loss_rows, *(partial(pytorch.model_rows, x) for x in pytorch.MODELS)],
    "transformers": [partial(unchanged.rows, name) for name in unchanged.CASES],
    "lstm-model": [lstm_model.rows],
    "whisper": [partial(whisper.size_rows, size) for size in whisper.SIZES],
    "whisper-batch": [whisper.batch_rows],
    "ctranslate2": [partial(whisper_ctranslate2.rows, name) for name in ("turbo", "large-v3")],
    "whisper-hour": [long_file.rows],
    "parakeet": [parakeet.rows],
    "serving": [serving.parakeet_rows, serving.turbo_rows, serving.chat_rows],
    "delta": [delta.rows],
    "state-space": [state_space.rows],
    "quantized": [partial(quantized.rows, name) for name in quantized.TARGETS],
    "fp8": [fp8.matmul_rows, fp8.prefill_rows],
    "experts": [experts.model_rows, experts.gemm_rows],
    "language": [language.gpu_rows],
    "generation": [
        *(partial(generation.step_rows, name) for name in generation.STEP_TARGETS),
        generation.continuous_rows,
        generation.beam_rows,
    ],
    "losses": [losses.ctc_rows, losses.rnnt_rows],
    "linalg": [linalg.rows, eigen.rows],
    "filters": [filters.rows],
    "training": [training.rows],
    "finetuning": [finetuning.rows],
    "release": [
        release.compile_rows,
        release.clip_rows,
        release.delta_rows,
        *(partial(release.first_token_rows, name) for name in ("Qwen3-0.6B", "Qwen3.5-0.8B")),
        *(partial(release.language_rows, name) for name in release.LANGUAGE_WORK),
        *(partial(release.one_clip_rows, name) for name in release.WHISPERS),
    ],
}
GROUPS = GPU_GROUPS | {"whisper-cpu": [whisper.cpu_rows], "perplexity": [language.perplexity_rows]}
# The rows of "fft" are among those of "signal", "perplexity" does not measure speed, and
# "whisper-hour", "parakeet" and "serving" have the machine to themselves for minutes. "experts"
# takes 61 GB of the GPU, and "ctranslate2" needs that library.
LEFT_OUT = ["fft", "perplexity", "whisper-hour", "parakeet", "serving", "experts", "ctranslate2"]
#: These time cold starts. They begin first, as they are the longest, and each takes
#: the place of two, so that its compilers find idle cores.
COLD = [start.process_rows, release.first_token_rows, pytorch.model_rows, delta.rows, training.rows]


def _jobs(group):
    for rows in GROUPS[group]:
        function, arguments = (rows.func, rows.args) if isinstance(rows, partial) else (rows, ())
        name = " ".join([group, *(arguments or [function.__name__])])
        yield processes.Job(name, rows, places=2 if function in COLD else 1)


def _priority(job):
    """After the cold starts, the longest compiles."""
    return -job.places, not job.name.startswith(("transformers train", "transformers parakeet"))


def _line(row):
    def memory(nbytes):
        return f"{nbytes / 2**20:.0f} MiB"

    unit = memory if row.is_memory else "{:.2f}".format if row.is_number else duration
    verdict = "" if row.target is None else f"{row.target:.3g}" + " MISSED" * row.is_missed
    cells = row.work, row.peer, unit(row.ours), unit(row.theirs), f"{row.ratio:.2f}", verdict
    return f"| {' | '.join(cells)} |"


def _chosen_groups():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    groups, machine = parser.parse_args().groups, this_machine()
    for group in groups:
        if group not in GROUPS:
            parser.error(f"unknown group {group}")
        if group in GPU_GROUPS and not machine.card:
            parser.error(f"{group} needs a GPU that both legato and PyTorch can use")
    left_out = LEFT_OUT if machine.card else [*LEFT_OUT, *GPU_GROUPS]
    if machine.card and not groups and not os.environ.get(release.RELEASE):
        print(f'The group "release" is left out, as {release.RELEASE} is not set.', file=sys.stderr)
        left_out = [*left_out, "release"]
    return dict.fromkeys(groups or (x for x in GROUPS if x not in left_out)), machine


def main():
    groups, machine = _chosen_groups()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    configure_pytorch()

    jobs = {group: list(_jobs(group)) for group in groups}
    found, failures = {job: [] for listed in jobs.values() for job in listed}, []
    for job, result in processes.run(sorted(found, key=_priority), machine.places):
        if isinstance(result, processes.Failure):
            failures.append(f"FAILED: {job.name}: {result.message}")
            print(failures[-1], file=sys.stderr, flush=True)
        else:
            found[job].append(result)
            print(_line(result), file=sys.stderr, flush=True)

    rows = []
    for group, listed in jobs.items():
        own = [row for job in listed for row in found[job]]
        rows += [*own, *(pytorch.mean_rows(own) if group == "pytorch" else ())]
    print(f"\n{machine}, transformers {transformers.__version__}\n")
    print("| Work | Peer | legato | Peer's | Ratio | Target |\n|---|---|---|---|---|---|")
    print(*map(_line, rows), *failures, sep="\n")
    return int(bool(failures) or any(row.is_missed for row in rows))
