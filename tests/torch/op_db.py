"""PyTorch's OpInfo samples in float32, through `torch.compile`, against eager.

    python -m tests.torch.op_db [--mode gradients] [--device cpu] [--fallback] [PATTERN ...]

prints each op that does not pass, and the counts.
"""

import argparse
import contextlib
import copy
import fnmatch
import functools
import json
import logging
import random
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch._dynamo.utils import counters
from torch.utils import _pytree as pytree

import legato as lg
from tests.torch.op_db_results import assert_same_distribution, assert_same_values, defined_part

#: For each mode, the most samples of an op that it takes.
MODES = {"values": 6, "gradients": 3, "dynamic": 2}
#: The others are "wrong" and "crashed". "uncaptured" fails with PyTorch's own backend too.
ACCEPTABLE = ("passed", "unsupported", "uncaptured")
DRAWS = 32


class Outcome(NamedTuple):
    status: str
    detail: str = ""


@functools.cache
def _database():
    with (
        warnings.catch_warnings(action="ignore"),
        # Importing it would freeze the flags of `torch.backends` for every later test.
        mock.patch.object(torch.backends, "disable_global_flags"),
    ):
        from torch.testing._internal import common_methods_invocations
    return common_methods_invocations


def ops(mode):
    """By name, those that take float32 on the CPU, and have a gradient if the mode needs one."""
    return {
        f"{op.name}.{op.variant_test_name}".rstrip("."): op
        for op in _database().op_db
        if torch.float32 in op.supported_dtypes("cpu")
        # These compile CUDA source of their own.
        and not op.name.startswith("jiterator")
        and (mode != "gradients" or op.supports_autograd)
    }


def _samples(name, op, mode, place):
    """A seeded choice of those that eager runs, as (args, kwargs)."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    every = list(op.sample_inputs(place, torch.float32, mode == "gradients", set_seed=False))
    random.Random(f"{name} {mode}").shuffle(every)
    # One with nothing in it says little, so at most one is taken, and last.
    hollow = [x for x in every if isinstance(x.input, torch.Tensor) and not x.input.numel()]
    full = [x for x in every if not any(x is y for y in hollow)]
    chosen = full[: MODES[mode]] + hollow[: mode == "values" or not full]
    return [((x.input, *x.args), dict(x.kwargs)) for x in chosen]


def _fresh(calls, dtype=torch.float32):
    """Copies with the same strides and offsets, since an op may write to its arguments."""

    def fresh(x):
        own = copy.deepcopy(x.detach()) if x.layout == torch.strided else x.detach().clone()
        return (own.to(dtype) if x.dtype == torch.float32 else own).requires_grad_(x.requires_grad)

    return pytree.tree_map_only(torch.Tensor, fresh, calls, lambda x: isinstance(x, torch.Size))


def _tensors(nest):
    return [x for x in pytree.tree_leaves(nest) if isinstance(x, torch.Tensor)]


def _calling(function):
    def call_each(calls):
        return [_copied(function(*args, **kwargs)) for args, kwargs in calls]

    return call_each


def _copied(result):
    """A result that is a view of an argument would be made by PyTorch, and not by the program."""
    if isinstance(result, tuple | list):
        return [_copied(x) for x in result]
    return result.clone() if isinstance(result, torch.Tensor) else result


def _observe(name, function, calls):
    """For each call: what is defined of its results, its arguments afterwards, and gradients."""
    observed = [
        pytree.tree_leaves(defined_part(name, result, args, kwargs))
        for result, (args, kwargs) in zip(function(calls), calls, strict=True)
    ]
    outputs = [x for x in _tensors(observed) if x.requires_grad]
    inputs = [[x for x in _tensors(call) if x.requires_grad] for call in calls]
    if outputs:
        torch.autograd.backward(outputs, list(map(_cotangent, outputs)), inputs=_tensors(inputs))
    return [
        [
            *results,
            *_tensors(call),
            *(torch.zeros_like(x) if x.grad is None else x.grad for x in xs),
        ]
        for results, call, xs in zip(observed, calls, inputs, strict=True)
    ]


def _cotangent(x):
    if x.layout != torch.strided:
        return x.detach()
    generator = torch.Generator().manual_seed(x.numel())
    dtype = torch.complex64 if x.is_complex() else torch.float32
    return torch.randn(x.shape, dtype=dtype, generator=generator).to(x)


def _generator_state(place):
    """A sample for a GPU may draw on the CPU."""
    of_gpu = [] if place == "cpu" else [torch.cuda.get_rng_state()]
    return torch.cat([torch.get_rng_state(), *of_gpu])


def _compare(name, eager, ours, calls, place):
    found, draws = _observe(name, ours, _fresh(calls)), []
    for n, call in enumerate(calls):
        before = _generator_state(place)
        [wanted] = _observe(name, eager, _fresh([call]))
        if torch.equal(before, _generator_state(place)):
            exact = functools.partial(_in_float64, name, eager, call)
            assert_same_values(found[n], wanted, exact)
            continue
        draws = draws or [
            [_observe(name, f, _fresh(calls)) for _ in range(DRAWS)] for f in (ours, eager)
        ]
        assert_same_distribution(*([draw[n] for draw in side] for side in draws))


def _in_float64(name, eager, call):
    with contextlib.suppress(RuntimeError):
        return _observe(name, eager, _fresh([call], torch.float64))[0]
    return None


def _runs(name, eager, call):
    try:
        _observe(name, eager, _fresh([call]))
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
        return False
    return True


def _compiles_without_legato(name, eager, calls, options):
    torch.compiler.reset()
    try:
        _observe(name, torch.compile(eager, backend="aot_eager", **options), _fresh(calls))
    except Exception:
        return False
    return True


def _failure(error, is_ours):
    inner = getattr(error, "inner_exception", error)
    text = " ".join(f"{type(inner).__name__}: {inner}".split())[:400]
    if isinstance(inner, lg.CompileError | lg.DTypeError) and any(
        words in text for words in ("not support", "no dtype", "dense tensors")
    ):
        return Outcome("unsupported", text)
    if text.startswith("AssertionError: differs"):
        return Outcome("wrong", text)
    return Outcome("crashed" if is_ours() else "uncaptured", text)


def check(name, op, mode, device, fallback=False, raising=False):
    """Without `fallback`, the op's samples must be one graph, of which legato runs every op."""
    place = "cuda" if device.startswith("cuda") else "cpu"
    graphs_before = counters["aot_autograd"]["ok"]
    torch.compiler.reset()
    eager = _calling(op.op)
    options = {"fullgraph": not fallback, "dynamic": mode == "dynamic"}
    ours = torch.compile(eager, backend="legato", options={"fallback": fallback}, **options)
    with (
        lg.default_device(device),
        warnings.catch_warnings(action="ignore"),
        torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False),
        # It seeds the generator inside the op, which Dynamo does not capture.
        mock.patch.object(_database(), "wrapper_set_seed", _unseeded),
    ):
        calls = [x for x in _samples(name, op, mode, place) if _runs(name, eager, x)]
        if not calls:
            return Outcome("uncaptured", "eager runs none of its samples")
        try:
            _compare(name, eager, ours, calls, place)
        except Exception as error:
            if raising:
                raise
            return _failure(error, lambda: _compiles_without_legato(name, eager, calls, options))
    is_compiled = counters["aot_autograd"]["ok"] > graphs_before
    return (
        Outcome("passed") if is_compiled or fallback else Outcome("uncaptured", "it has no graph")
    )


def _unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", default=["*"], help="of the ops' names")
    parser.add_argument("--mode", choices=MODES, default="values")
    parser.add_argument("--device", choices=["reference", "cpu", "cuda"], default="reference")
    parser.add_argument("--fallback", action="store_true", help="let PyTorch run what legato lacks")
    parser.add_argument("--raise", action="store_true", dest="raising", help="stop at a failure")
    parser.add_argument(
        "--record", help="a file of outcomes; ops that it has as passed are skipped"
    )
    given = parser.parse_args()
    logging.disable(logging.CRITICAL)
    outcomes = {}
    with contextlib.suppress(FileNotFoundError), open(given.record or "") as lines:
        outcomes = {name: Outcome(*rest) for name, *rest in map(json.loads, lines)}
    every = ops(given.mode)
    for name, op in every.items():
        wanted = any(fnmatch.fnmatchcase(name, pattern) for pattern in given.patterns)
        if not wanted or outcomes.get(name) == Outcome("passed"):
            continue
        outcome = check(name, op, given.mode, given.device, given.fallback, given.raising)
        outcomes[name] = outcome
        if outcome.status != "passed":
            print(f"{name}: {outcome.status}: {outcome.detail}", flush=True)
        if given.record:
            with open(given.record, "a") as lines:
                print(json.dumps([name, *outcome]), file=lines)
    counts = Counter(outcome.status for outcome in outcomes.values())
    listing = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    print(f"PyTorch {torch.__version__}, {given.mode}, of {len(outcomes)} ops: {listing}")


if __name__ == "__main__":
    main()
