"""Check and time ops at random shapes, against the fastest way that PyTorch has for each."""

import argparse
import gc
import statistics
from functools import partial

import torch._inductor.compile_fx  # Once, rather than in each process.

from benchmarks import processes
from benchmarks.machine import configure_pytorch, this_machine
from benchmarks.sweep.draws import DRAWS, FAMILIES, draws
from benchmarks.sweep.trial import measure
from benchmarks.timing import duration

#: The least that each family's geometric mean, that of all draws, and any one ratio should be.
FAMILY_TARGET, WHOLE_TARGET, DRAW_TARGET = 1.0, 1.2, 0.7


def _options(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks sweep", description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", required=True, help="each gets a summary")
    parser.add_argument("--draws", type=int, default=DRAWS, help="for each seed, in all families")
    parser.add_argument("--family", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--processes", type=int, help="by default, as cores and GPU memory allow")
    return parser.parse_args(arguments)


def _measured(draw):
    yield draw.seed, draw.family, measure(draw.problem)


def summary(ratios):
    """The table for a list of (family, ratio, work), and whether it meets every target."""
    lines = ["| Family | Draws | Geometric mean | Worst | Its work |", "|---|---|---|---|---|"]
    parts = [(x, [row for row in ratios if row[0] == x], FAMILY_TARGET) for x in FAMILIES]
    met = True
    for name, rows, target in (*parts, ("all", ratios, WHOLE_TARGET)):
        if rows:
            mean = statistics.geometric_mean(ratio for _, ratio, _ in rows)
            worst, work = min(row[1:] for row in rows)
            cells = name, str(len(rows)), _judged(mean, target), _judged(worst, DRAW_TARGET), work
            lines.append(f"| {' | '.join(cells)} |")
            met &= mean >= target and worst >= DRAW_TARGET
    return "\n".join(lines), met


def _judged(ratio, target):
    return f"{ratio:.2f}" + " MISSED" * (ratio < target)


def main(arguments):
    options, machine = _options(arguments), this_machine()
    if not machine.card:
        raise SystemExit("the sweep needs a GPU that both legato and PyTorch can use")
    configure_pytorch()
    torch._inductor.config.compile_threads = 1
    # Or each draw's collection would go through all of PyTorch's objects.
    gc.freeze()
    drawn = (x for seed in options.seed for x in draws(seed, options.draws, options.family))
    jobs = [processes.Job(x.problem.name, partial(_measured, x)) for x in drawn]

    print(f"{machine}\n\n| Seed | Work | PyTorch's best | legato | PyTorch | Ratio |")
    print("|---|---|---|---|---|---|")
    ratios, failures = {seed: [] for seed in options.seed}, []
    for job, result in processes.run(jobs, options.processes or machine.places, reuse=True):
        if isinstance(result, processes.Failure):
            failures.append(f"FAILED: {job.name}: {result.message}")
            print(f"| | {job.name} | | | | FAILED |", flush=True)
            continue
        seed, family, timing = result
        ratios[seed].append((family, timing.ratio, job.name))
        times = duration(timing.ours), duration(timing.theirs), _judged(timing.ratio, DRAW_TARGET)
        print(f"| {seed} | {' | '.join((job.name, timing.peer, *times))} |", flush=True)

    summaries = {seed: summary(rows) for seed, rows in ratios.items()}
    print(*(f"\nSeed {seed}\n\n{table}" for seed, (table, _) in summaries.items()), sep="\n")
    print("", *failures, sep="\n")
    return int(bool(failures) or not all(met for _, met in summaries.values()))
