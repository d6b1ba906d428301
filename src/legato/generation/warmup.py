"""Compiling a model's programs before its first request."""

import contextlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import legato as lg

#: It traces a program, or finds it traced.
Build: TypeAlias = Callable[[], lg.Program]

# Each program already compiles its kernels on every core, but then waits for its slowest, which may
# be a whole loop. More at once overlap those waits, and compile more shared kernels twice.
_PROGRAMS_AT_ONCE = 6


def compile_programs(builds: Iterable[Build], device: str) -> None:
    """With every variant of their kernels. Give the slowest first.

    On the CPU that is part of loading a program, which only one thread does at a time.
    """
    if not device.startswith("cuda"):
        for build in builds:
            build().warmup()
        return
    pool = ThreadPoolExecutor(_PROGRAMS_AT_ONCE, "legato-compile")
    try:
        list(pool.map(lambda build: build().warmup(), builds))
    finally:
        pool.shutdown(cancel_futures=True)


def grow_arena(run_largest: Callable[[], object]) -> None:
    """A batch that does not fit is no reason not to serve smaller ones, and fails when it comes."""
    with contextlib.suppress(MemoryError):
        run_largest()
