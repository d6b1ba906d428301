"""The device's time for a call, with no Python in it.

Calls are queued behind a kernel that sleeps until all of them are there, between two events.
PyTorch's are captured, several to a graph. Operands stay the same, so small ones come from L2.
"""

import torch

from benchmarks.exclusive import alone
from benchmarks.timing import graphed
from legato.runtime.devices import get_device

#: A timing has as many calls as take this many seconds, so that its two events hardly count.
SPAN = 400e-6
MAX_CALLS = 20
#: The sides take this many turns, and each keeps its least time.
TURNS = 4
#: The first sleep, in cycles for each call. It is doubled until the host gets ahead.
SLEEP, MAX_SLEEP = 100_000, 1 << 30


class Timer:
    """`queue` puts `calls` calls on `stream`."""

    def __init__(self, queue, stream, calls):
        self.queue, self.stream, self.calls = queue, stream, calls
        self.sleep = SLEEP * (calls + 1)

    def seconds(self):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        while self.sleep < MAX_SLEEP:
            with torch.cuda.stream(self.stream):
                torch.cuda._sleep(self.sleep)
            start.record(self.stream)
            self.queue()
            end.record(self.stream)
            was_ahead = not start.query()
            end.synchronize()
            if was_ahead:
                return start.elapsed_time(end) / 1e3 / self.calls
            self.sleep *= 2
        raise RuntimeError("the call waits for the device, so it cannot be timed this way")


def legato_timer(call, calls=1):
    def queue():
        for _ in range(calls):
            call()

    queue()
    return Timer(queue, torch.cuda.ExternalStream(get_device("cuda").stream), calls)


def pytorch_timer(call, calls=1):
    def repeated():
        for _ in range(calls):
            call()

    graph, _ = graphed(repeated, warm_up=call)
    graph.replay()
    return Timer(graph.replay, torch.cuda.current_stream(), calls)


def calls_for(timer):
    """How many calls a timing should have, by a rough one."""
    return max(1, min(MAX_CALLS, round(SPAN / min(timer.seconds() for _ in range(2)))))


def in_turns(timers):
    """The seconds of a call, for each."""
    torch.cuda.synchronize()
    with alone():
        turns = [[timer.seconds() for timer in timers] for _ in range(TURNS)]
    return list(map(min, zip(*turns, strict=True)))
