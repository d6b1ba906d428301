"""The device's time for a call, with no Python in it.

On both sides, one graph has the launches of several calls in a row, as it would a model's layers.
It is queued between two events, behind a kernel that sleeps until the host has finished. Operands
stay the same, so small ones come from L2.
"""

import torch

from benchmarks.exclusive import alone
from benchmarks.timing import graphed
from legato.backends.cuda.driver.launch.concurrency import choose_order
from legato.backends.cuda.driver.launch.graphs import CapturedGraph
from legato.compiler.schedule.dependencies import in_line

#: A timing has as many calls as take this many seconds, so that its two events hardly count.
SPAN = 400e-6
MAX_CALLS = 20
#: The sides take this many turns, and each keeps its least time.
TURNS = 4
#: The first sleep, in cycles. It is doubled until the host gets ahead.
SLEEP, MAX_SLEEP = 400_000, 1 << 30


class Timer:
    """`queue` puts `calls` calls on `stream`."""

    def __init__(self, queue, stream, calls):
        self.queue, self.stream, self.calls = queue, stream, calls
        self.sleep = SLEEP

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


class Repeated:
    """Calls of a program in one graph. That cannot be captured from outside, as PyTorch's can."""

    def __init__(self, program, arguments, calls):
        (runner,) = program._loaded.runners
        self.binding, self.context = runner.executable.bind({}), runner.executable.context
        self.inputs, self.calls = [x._held() for x in arguments], calls
        #: Every replay writes into these.
        self.results = self.binding.call(self.inputs, self._capture)

    def _capture(self, addresses, stream, *_):
        self.launches, self.addresses = self.binding._steps, addresses
        order = choose_order(self.launches)
        if list(order) == in_line(len(self.launches)):
            order = in_line(self.calls * len(self.launches))
        else:  # Only long calls have branches.
            self.calls = 1
        self.graph = CapturedGraph(self.context, self.launches * self.calls, addresses, order)
        self._replay(addresses, stream)

    def _replay(self, addresses, stream, *_):
        assert self.launches is self.binding._steps, "the arena has moved"
        self.graph.launch(self.addresses, stream)

    def queue(self):
        self.binding.call(self.inputs, self._replay)


def legato_timer(program, arguments, calls=1):
    repeated = Repeated(program, arguments, calls)
    stream = torch.cuda.ExternalStream(int(repeated.context.stream))
    return Timer(repeated.queue, stream, repeated.calls)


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
