"""Time legato beside its peers, check that they agree, and print a table of ratios."""

import argparse
import os
import sys

import torch
import transformers

import legato as lg
from benchmarks import (
    attention,
    bandwidth,
    convolution,
    delta,
    language,
    latency,
    long_file,
    models,
    onnx_models,
    pytorch,
    signal,
    start,
    training,
    transfers,
    whisper,
)

GPU_GROUPS = {
    "latency": latency.rows,
    "bandwidth": bandwidth.rows,
    "transfers": transfers.rows,
    "start": start.rows,
    "signal": signal.rows,
    "fft": signal.fft_rows,
    "convolution": convolution.rows,
    "attention": attention.rows,
    "models": models.rows,
    "onnx": onnx_models.rows,
    "pytorch": pytorch.rows,
    "whisper": whisper.gpu_rows,
    "whisper-batch": whisper.batch_rows,
    "whisper-hour": long_file.rows,
    "delta": delta.rows,
    "language": language.gpu_rows,
    "training": training.rows,
}
GROUPS = GPU_GROUPS | {"whisper-cpu": whisper.cpu_rows, "perplexity": language.perplexity_rows}
# The rows of "fft" are among those of "signal", "perplexity" does not measure speed, and
# "whisper-hour" needs a checkout of the last release.
DEFAULT_GROUPS = [group for group in GROUPS if group not in ("fft", "perplexity", "whisper-hour")]


def memory(nbytes):
    return f"{nbytes / 2**20:.0f} MiB"


def duration(seconds):
    if seconds >= 1:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} µs"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    has_gpu = torch.cuda.is_available() and lg.devices()[0].startswith("cuda")
    groups = parser.parse_args().groups or (DEFAULT_GROUPS if has_gpu else ["whisper-cpu"])
    for group in groups:
        if group not in GROUPS:
            parser.error(f"unknown group {group}")
        if group in GPU_GROUPS and not has_gpu:
            parser.error(f"{group} needs a GPU that both legato and PyTorch can use")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True

    card = torch.cuda.get_device_name() if has_gpu else "No GPU, so its rows are left out"
    print(f"{card}; {len(os.sched_getaffinity(0))} CPU cores; legato {lg.__version__}, ", end="")
    print(f"PyTorch {torch.__version__}, transformers {transformers.__version__}\n")
    print("| Work | Peer | legato | Peer's | Ratio | Target |\n|---|---|---|---|---|---|")
    missed = 0
    for row in (row for group in groups for row in GROUPS[group]()):
        ratio = row.theirs / row.ours
        missed += ratio < row.target
        verdict = f"{row.target:.3g}" + " MISSED" * (ratio < row.target)
        unit = memory if row.is_memory else "{:.2f}".format if row.is_number else duration
        cells = (
            row.work,
            row.peer,
            *map(unit, (row.ours, row.theirs)),
            f"{ratio:.2f}",
            verdict,
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(missed > 0)


sys.exit(main())
