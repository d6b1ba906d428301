"""Loops and branches decided on the host, for `pytest --host-control`.

compute-sanitizer's racecheck (2025.3) crashes on some conditional nodes. This launches the same
kernels one by one, so that it can check them. Plans without control flow stay graphs.
"""

from legato.backends.cuda import executable
from legato.backends.cuda.driver.launch.graph_cache import replayer
from legato.backends.cuda.driver.launch.host_control_flow import stretches
from legato.backends.cuda.driver.launch.launches import Conditional


class HostControl:
    def __init__(self, context, launches):
        self.context, self.launches = context, launches

    def queue(self, addresses, stream, pdl):
        for stretch in stretches(self.context, self.launches, addresses):
            for launch in stretch:
                launch.issue(stream, addresses)


def install():
    def choose(context, launches, *rest):
        if any(isinstance(launch, Conditional) for launch in launches):
            return HostControl(context, launches)
        return replayer(context, launches, *rest)

    executable.replayer = choose
