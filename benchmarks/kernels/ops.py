"""Ops at fixed shapes where legato once lost, checked and timed as the sweep's draws are.

The peer is the fastest way that PyTorch has for each, in a graph.
"""

from dataclasses import replace

import torch

import legato as lg
from benchmarks.sweep import attention, indexing, matmul, scans, sorting
from benchmarks.sweep.attention import Shape
from benchmarks.sweep.convolution import Layer, convolution
from benchmarks.sweep.fft import transform
from benchmarks.sweep.problem import BF16, FP16, FP32, Peer, normal
from benchmarks.sweep.trial import Trial, measure
from benchmarks.timing import Row, in_turns, noise, require_agreement

TARGET = 0.9
#: Rows, inputs and outputs of the first layer of Whisper large's MLP, for 16 clips.
LARGE_LINEAR = 24000, 1280, 5120
CONVOLUTIONS = [
    (FP16, 16, [750], Layer(512, 512, 31, groups=512)),
    (FP16, 4, [128000], Layer(32, 1, 7)),
    (FP16, 8, [500], Layer(512, 256, 16, 8, transposed=True)),
    (FP32, 16, [500], Layer(512, 512, 5)),
]
PROBLEMS = [
    *(convolution(*shape, channels_last=last) for shape in CONVOLUTIONS for last in (False, True)),
    attention.attention(BF16, Shape(1, 32, 8, 128, 1, 32768)),
    attention.attention(BF16, Shape(32, 32, 8, 128, 1, 4096)),
    attention.attention(FP32, Shape(8, 12, 12, 64, 1000, 1000)),
    attention.attention(FP16, Shape(16, 8, 8, 128, 750, 750), bias=(16, 8, 750, 750)),
    *(matmul.linear(BF16, rows, 4096, 14336) for rows in (1, 16, 64, 128)),
    matmul.linear(FP16, *LARGE_LINEAR, bias=True),
    matmul.activated(FP16, *LARGE_LINEAR, "gelu"),
    sorting.top_k(FP32, 64, 151936, 50),
    sorting.sort(FP32, normal(64, 151936)),
    sorting.sort(FP32, normal(1 << 24)),
    scans.cumulative_prod(FP32, (1 << 20,), 0),
    indexing.scatter_add(FP32, 32768, 8192, 768),
    transform("rfft", 64, 160000),
]


def _row(problem, target):
    timing = measure(problem)
    return Row(
        problem.name, f"PyTorch in a graph, {timing.peer}", timing.ours, timing.theirs, target
    )


def rows():
    return (_row(problem, TARGET) for problem in PROBLEMS)


def epilogue_rows():
    problem = matmul.activated(FP16, *LARGE_LINEAR, "gelu")
    trial = Trial(problem, "cuda")
    trial.check()
    if len(trial.program.explain().kernels) != 1:
        raise SystemExit(f"{problem.name} is not one kernel:\n{trial.program.explain()}")
    trial.problem = replace(problem, peers=[Peer("bare", lambda x, w, b: x @ w.T)])
    timing = trial.time()
    yield Row(problem.name, "cuBLAS's bare product", timing.ours, timing.theirs, 1 / 1.12)


def eager_rows():
    tensor = noise(1024)
    array = lg.asarray(tensor)
    require_agreement("x + 1", array + 1, tensor + 1, 0)
    sides = (lambda: array + 1, lg.synchronize), (lambda: tensor + 1, torch.cuda.synchronize)
    yield Row("Eager x + 1", "eager PyTorch", *in_turns(sides, batch=500, repeats=3), 1 / 2.5)
