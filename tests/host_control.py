"""Loops and branches decided on the host, for `pytest --host-control`.

compute-sanitizer's racecheck (2025.3) crashes on some conditional nodes. This launches the same
kernels one by one, so that it can check them. Plans without control flow stay graphs.
"""

import numpy as np

from legato.backends.cuda import device
from legato.backends.cuda.driver.launches import Conditional, resolve
from legato.backends.cuda.driver.replay import replayer


class HostControl:
    def __init__(self, context, launches):
        self.context, self.launches = context, launches

    def holds(self, launch, addresses):
        flag = np.zeros(1, bool)
        self.context.staging.download(resolve(launch.predicate, addresses), flag)
        return flag[0]

    def queue(self, addresses, launches=None):
        for launch in self.launches if launches is None else launches:
            if not isinstance(launch, Conditional):
                launch.issue(self.context.stream, addresses)
            elif len(launch.bodies) == 2:
                self.queue(addresses, launch.bodies[0 if self.holds(launch, addresses) else 1])
            else:
                while self.holds(launch, addresses):
                    self.queue(addresses, launch.bodies[0])


def install():
    def choose(context, launches, operands):
        if any(isinstance(launch, Conditional) for launch in launches):
            return HostControl(context, launches)
        return replayer(context, launches, operands)

    device.replayer = choose
