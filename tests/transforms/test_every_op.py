"""Every op's derivatives against finite differences, and its batching against a loop."""

from dataclasses import replace

import numpy as np
import pytest

import legato as lg
from legato.ops.core.definition import FREE, REGISTRY, Given
from tests.ops.test_samples import draw
from tests.support import TOLERANCES, assert_close

DOUBLE = {"f": lg.float64, "V": lg.float64, "c": lg.complex128}
STEP = 1e-6
LANES = 3


def is_inexact(x):
    return x.dtype in TOLERANCES


def doubled(given):
    return replace(given, dtype=DOUBLE[given.dtype.kind]) if is_inexact(given) else given


def distinct(cases):
    return list(
        {
            (function.__code__, tuple(inputs)): (function, inputs) for function, inputs in cases
        }.values()
    )


def double_cases(op):
    cases = ((s.function, tuple(map(doubled, s.inputs))) for s in op.samples)
    return [case for case in distinct(cases) if any(map(is_inexact, case[1]))]


def on_floats(function, arguments, kept=(lg.float64, lg.complex128)):
    """`function` of its floating arguments alone, giving a list of its results in `kept` dtypes."""

    def partial(*floats):
        rest = iter(floats)
        results = function(*(next(rest) if is_inexact(x) else x for x in arguments))
        return [y for y in lg.tree.leaves(results) if y.dtype in kept]

    return partial, [x for x in arguments if is_inexact(x)]


def weights(y):
    """A fixed cotangent for a result whose shape may be known only when it runs."""
    phase = lg.arange(y.size, dtype=lg.float64).reshape(y.shape)
    return (lg.exp(1j * phase) if y.dtype.kind == "c" else lg.cos(phase)).astype(y.dtype)


def derivatives(function, arguments, tangents, reverse):
    partial, floats = on_floats(function, arguments)
    results, moved = lg.jvp(partial, floats, tangents)
    if not reverse:
        return moved, None
    results, pullback = lg.vjp(partial, *floats)
    return moved, pullback([weights(y) for y in results])


def specs(givens):
    return [lg.Spec(["n" if n == FREE else n for n in x.shape], x.dtype) for x in givens]


def inner(xs, ys):
    return sum(np.vdot(np.asarray(x), np.asarray(y)).real for x, y in zip(xs, ys, strict=True))


def ops_with(cases):
    ops = {name: op for name, op in REGISTRY.items() if cases(op)}
    return pytest.mark.parametrize("op", ops.values(), ids=ops)


def compare_with_finite_differences(op, dynamic):
    cases, rng, reverse = double_cases(op), np.random.default_rng(1), op.name != "while"
    directions = [[Given(x.shape, x.dtype, -1, 1) for x in xs if is_inexact(x)] for _, xs in cases]
    givens = [xs for _, xs in cases], directions
    inputs, tangents = (
        [[draw(x, rng, 10 if dynamic else FREE) for x in xs] for xs in part] for part in givens
    )

    def all_cases(inputs, tangents):
        return [
            derivatives(f, x, t, reverse)
            for (f, _), x, t in zip(cases, inputs, tangents, strict=True)
        ]

    program = lg.jit(all_cases)
    if dynamic:
        program = program.compile(*(list(map(specs, part)) for part in givens))
    found = program(inputs, tangents)

    for (function, _), xs, ts, (moved, gradients) in zip(
        cases, inputs, tangents, found, strict=True
    ):
        with lg.default_device("reference"):
            partial, floats = on_floats(function, [lg.asarray(x) for x in xs])
            ahead, behind = (
                partial(*(x + step * t for x, t in zip(floats, ts, strict=True)))
                for step in (STEP, -STEP)
            )
            slopes = [
                (np.asarray(a) - np.asarray(b)) / (2 * STEP)
                for a, b in zip(ahead, behind, strict=True)
            ]
            cotangents = [weights(y) for y in ahead]
        noise = [1e-8 * np.abs(np.asarray(y)).max(initial=1) for y in ahead]
        for slope, tangent, limit in zip(slopes, moved, noise, strict=True):
            np.testing.assert_allclose(np.asarray(tangent), slope, rtol=1e-5, atol=10 * limit)
        if reverse:
            limit = sum(n * (1 + np.sqrt(y.size)) for n, y in zip(noise, slopes, strict=True))
            assert inner(gradients, ts) == pytest.approx(
                inner(cotangents, slopes), 1e-5, 10 * limit
            )


@ops_with(double_cases)
@pytest.mark.sampled(12)
def test_jvp_and_gradient_agree_with_finite_differences(op, device):
    compare_with_finite_differences(op, dynamic=False)


@ops_with(double_cases)
@pytest.mark.sampled(12)
def test_jvp_and_gradient_agree_with_finite_differences_at_a_dynamic_size(op, device):
    compare_with_finite_differences(op, dynamic=True)


def narrow_cases(op):
    narrow = (lg.float16, lg.bfloat16, lg.float32, lg.complex64)
    cases = [(s.function, s.inputs) for s in op.samples if any(x.dtype in narrow for x in s.inputs)]
    return cases if op.name != "while" else []


@ops_with(narrow_cases)
@pytest.mark.sampled(12)
def test_a_gradient_has_the_dtype_of_its_argument_and_the_value_of_the_reference(
    op, compiled_device
):
    cases, rng = narrow_cases(op), np.random.default_rng(2)
    inputs = [[draw(x, rng) for x in xs] for _, xs in cases]

    def gradients(inputs):
        found = []
        for (function, _), xs in zip(cases, inputs, strict=True):
            partial, floats = on_floats(function, xs, TOLERANCES)
            results, pullback = lg.vjp(partial, *floats)
            found.append(pullback([weights(y) for y in results]))
        return found

    wanted = lg.jit(gradients, device="reference")(inputs)
    for xs, found, expected in zip(inputs, lg.jit(gradients)(inputs), wanted, strict=True):
        floats = [x for x in xs if is_inexact(x)]
        assert [(g.shape, g.dtype) for g in found] == [(x.shape, x.dtype) for x in floats]
        assert_close(found, expected, 10 * max(TOLERANCES[x.dtype] for x in floats))


def mapped_cases(op):
    """One case for each function, shapes and kinds. A size from data has no batched form."""
    cases = {
        (s.function.__code__, *((x.shape, x.dtype.kind) for x in s.inputs)): s for s in op.samples
    }
    return [] if op.name == "measure" else [(s.function, s.inputs) for s in cases.values()]


def choices(count, every):
    """Which arguments to map: all of them and, if `every`, each alone and all but each."""
    alone = [
        tuple((n == k) == only for n in range(count))
        for k in range(count)
        for only in (True, False)
    ]
    return [flags for flags in dict.fromkeys([(True,) * count, *alone * every]) if any(flags)]


@ops_with(mapped_cases)
@pytest.mark.sampled(12)
def test_vmap_agrees_with_a_loop(op, device):
    rng, every = np.random.default_rng(3), device == "reference"
    cases = [(f, xs, flags) for f, xs in mapped_cases(op) for flags in choices(len(xs), every)]
    inputs = [
        [
            np.stack([draw(x, rng) for _ in range(LANES)]) if flag else draw(x, rng)
            for x, flag in zip(xs, flags, strict=True)
        ]
        for _, xs, flags in cases
    ]

    def mapped(inputs):
        return [
            lg.vmap(f, [0 if flag else None for flag in flags])(*xs)
            for (f, _, flags), xs in zip(cases, inputs, strict=True)
        ]

    def looped(function, xs, flags):
        once = lg.jit(lambda *arguments: function(*arguments), device="reference")
        lanes = [
            once(*(x[n] if flag else x for x, flag in zip(xs, flags, strict=True)))
            for n in range(LANES)
        ]
        return lg.tree.map(lambda *ys: np.stack(ys), *lanes)

    dynamic = [
        [
            lg.Spec(["lanes", *x.shape[1:]] if flag else x.shape, x.dtype)
            for x, flag in zip(xs, flags, strict=True)
        ]
        for xs, (_, _, flags) in zip(inputs, cases, strict=True)
    ]
    wanted = [looped(f, xs, flags) for (f, _, flags), xs in zip(cases, inputs, strict=True)]
    assert_close(lg.jit(mapped)(inputs), wanted)
    if every:
        assert_close(lg.jit(mapped).compile(dynamic)(inputs), wanted)
