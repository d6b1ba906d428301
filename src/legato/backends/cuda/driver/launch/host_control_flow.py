"""Deciding loops and branches on the host, so that their launches can be watched one by one."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from legato.backends.cuda.driver.context import Context
from legato.backends.cuda.driver.launch.launches import Conditional, Launch, PlainLaunch, resolve


def stretches(
    context: Context, launches: Sequence[Launch], addresses: Sequence[int]
) -> Iterator[tuple[PlainLaunch, ...]]:
    """The straight runs of launches that a call makes. Queue each before asking for the next.

    Hold the device's lock throughout, since predicates lie in the arena.
    """
    for plain, group in itertools.groupby(launches, lambda x: not isinstance(x, Conditional)):
        if plain:
            yield tuple(x for x in group if not isinstance(x, Conditional))
            continue
        for launch in group:
            assert isinstance(launch, Conditional)
            for body in _bodies(context, launch, addresses):
                yield from stretches(context, body, addresses)


def _bodies(
    context: Context, launch: Conditional, addresses: Sequence[int]
) -> Iterator[Sequence[Launch]]:
    def holds() -> bool:
        flag = np.zeros(1, np.uint8)
        context.timeline.drain()
        context.staging.download(resolve(launch.predicate, addresses), flag)()
        error_flag = resolve(launch.error_flag, addresses)
        return bool(flag[0]) and not (error_flag and ctypes.c_int32.from_address(error_flag).value)

    if len(launch.bodies) == 2:
        yield launch.bodies[0 if holds() else 1]
    else:
        while holds():
            yield launch.bodies[0]
