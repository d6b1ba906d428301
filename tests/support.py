"""What many tests share: inputs, comparisons, and running code in a new process."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import optree

import legato as lg

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "examples" / "sample.flac"
SAMPLE_TEXT = "Today is a good day to make some music with my friends."
#: Set LEGATO_TEST_WHISPER to a folder on a machine with no network.
WHISPER = os.environ.get("LEGATO_TEST_WHISPER", "openai/whisper-tiny")
#: Likewise LEGATO_TEST_LANGUAGE.
LANGUAGE = os.environ.get("LEGATO_TEST_LANGUAGE", "HuggingFaceTB/SmolLM2-135M-Instruct")

TOLERANCES = {
    lg.float16: 4e-3,
    lg.bfloat16: 3e-2,
    lg.float32: 1e-5,
    lg.complex64: 1e-5,
    lg.float64: 1e-12,
    lg.complex128: 1e-12,
}


def assert_close(actual, expected, tolerance=None):
    """Same nest, shapes and dtypes. Floats agree relative to the largest; all else exactly."""
    actuals, structure = optree.tree_flatten(actual)
    expecteds, expected_structure = optree.tree_flatten(expected)
    assert structure == expected_structure
    for a, b in zip(map(np.asarray, actuals), map(np.asarray, expecteds), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if a.dtype not in TOLERANCES:
            np.testing.assert_array_equal(a, b)
            continue
        limit = TOLERANCES[a.dtype] if tolerance is None else tolerance
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        a, b = a.astype(wide), b.astype(wide)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=limit, atol=limit * scale)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def at_once_and_jitted(function, *args):
    """The results of `function` run op by op, and compiled, enough times to replay a graph."""
    yield function(*map(lg.asarray, args))
    compiled = lg.jit(function)
    for _ in range(3):
        yield compiled(*args)


def kernel_names(function, *args, target="sm_90", **options):
    report = lg.jit(function, **options).compile(*args, target=target).explain()
    return [kernel.name for kernel in report.kernels]


def environment_with(**environment):
    """That of a process which sees this checkout's legato."""
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    return os.environ | {"PYTHONPATH": path} | {k: str(v) for k, v in environment.items()}


def run_python(*arguments, timeout=300, **environment):
    """A finished Python process."""
    command, env = [sys.executable, *map(str, arguments)], environment_with(**environment)
    return subprocess.run(command, env=env, text=True, capture_output=True, timeout=timeout)


def _slowly_add_one(i):
    """The branch keeps the loop from becoming one kernel."""
    return lg.cond(i >= 0, lambda: i + 1, lambda: i)


_COUNT = lg.jit(lambda end: lg.while_loop(lambda i: i < end, _slowly_add_one, 0))


def keep_busy(trips=5000):
    """Queue a loop that holds a GPU for about 10 µs a trip."""
    return _COUNT(trips)
