"""Recurrences at fixed shapes, checked and timed as the sweep's draws are."""

import itertools
import statistics
from typing import NamedTuple

from benchmarks.sweep.problem import FP16, FP32, Problem
from benchmarks.sweep.recurrences import layer, layer_norm_lstm
from benchmarks.sweep.trial import measure
from benchmarks.timing import Row

STEPS = 250


class Targets(NamedTuple):
    problems: list[Problem]
    each: float | None
    mean: float | None


def _layers(dtype, widths, batches, **options):
    grid = itertools.product(("lstm", "gru"), widths, batches)
    return [layer(cell, dtype, batch, STEPS, width, **options) for cell, width, batch in grid]


SETS = {
    "narrow": Targets(_layers(FP16, (64, 128, 256, 384, 512), (1, 8, 32, 64)), 1.1, 1.7),
    "wide": Targets(_layers(FP16, (640, 1024), (1, 16, 64)), None, 0.9),
    "float32": Targets(_layers(FP32, (128, 256, 512), (1, 16, 64)), None, 0.9),
    "backward": Targets(_layers(FP16, (128, 256, 512), (8, 64), backward=True), None, 1.0),
    "bidirectional": Targets(_layers(FP16, (128, 512), (1, 32), ways=2), None, None),
    "layer-norm": Targets([layer_norm_lstm(FP16, 8, STEPS, 256)], 3, None),
}


def rows(name):
    problems, each, mean = SETS[name]
    times = []
    for problem in problems:
        timing = measure(problem)
        times.append((timing.ours, timing.theirs))
        yield Row(problem.name, f"PyTorch in a graph, {timing.peer}", *times[-1], each)
    if len(times) > 1:
        means = map(statistics.geometric_mean, zip(*times, strict=True))
        yield Row(f"Geometric mean of the {name} layers", "PyTorch in a graph", *means, mean)
