"""Letting launches that touch different memory run side by side in a graph."""

from collections.abc import Sequence

from legato.backends.cuda.driver.launch.launches import Conditional, Launch
from legato.compiler.schedule.dependencies import Order, chained, in_branches, in_line

# Rough times in seconds: of a launch, and of a byte that it touches.
_LAUNCH = 2e-6
_BYTE = 1 / 3e12
# Fewer branches overlap less. A graph that forks wherever the data allows takes ten times as long
# to launch, and its launches do not follow each other closely.
_BRANCHES = 4
# A line is the quickest to launch, and each of its kernels gets PDL.
_MIN_SAVING = 50e-6


def choose_order(launches: Sequence[Launch]) -> Order:
    """A few branches, if that is likely to save time, and else one line."""
    touched = [launch.footprint() for launch in launches if not isinstance(launch, Conditional)]
    costs = [_LAUNCH + _BYTE * sum(map(len, (*f.reads, *f.writes))) for f in touched]
    # Laying out branches takes longer than a capture, and most plans are one chain.
    at_most = sum(costs) - sum(costs[n] for n in chained(touched))
    if len(touched) == len(launches) and at_most > _MIN_SAVING:
        order, duration = in_branches(touched, costs, _BRANCHES)
        if sum(costs) - duration > _MIN_SAVING:
            return order
    return in_line(len(launches))
