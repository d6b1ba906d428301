"""`lfilter` and `sosfilt`, against SciPy in double and long double, and PyTorch's autograd."""

from functools import partial

import numpy as np
import pytest
import scipy.signal
import torch

import legato as lg
from legato.signal import lfilter, sosfilt
from tests.support import assert_close, normal, run_python

doubles = partial(normal, dtype=np.float64)
slow = partial(pytest.param, marks=pytest.mark.slow)
LOW_PASS = scipy.signal.butter(4, 0.2)
SECTIONS = scipy.signal.ellip(6, 1, 60, 0.1, output="sos")


def with_poles(*poles):
    return np.ones(1), np.poly(poles).real


FOURTH_ORDER = {
    "0.9999": with_poles(0.9999, 0, 0, 0),
    "0.9999 thrice": with_poles(0.9999, 0.9999, 0.9999, 0),
    "0.999 four times": with_poles(*[0.999] * 4),
    "resonator": with_poles(*0.9999 * np.exp([0.01j, -0.01j, 3j, -3j])),
    "three integrators": with_poles(1, 1, 1, 0),
    "unstable": with_poles(1.001, 0.5, 0, 0),
    "low-pass": scipy.signal.butter(4, 0.0005),
    "high-pass": scipy.signal.butter(4, 0.001, "high"),
}
HIGHER_ORDER = {
    "low-pass 6": scipy.signal.butter(6, 0.005),
    "low-pass 8": scipy.signal.butter(8, 0.01),
    "high-pass 8": scipy.signal.butter(8, 0.02, "high"),
    "elliptic 8": scipy.signal.ellip(8, 1, 60, 0.03),
    "low-pass 12": scipy.signal.butter(12, 0.06),
}
HARD = [*FOURTH_ORDER, *map(slow, HIGHER_ORDER)]
needs_long_double = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant <= 52, reason="long double is only double here"
)


@pytest.fixture
def reference():
    with lg.default_device("reference"):
        yield


def exactly(b, a, x):
    return scipy.signal.lfilter(*(np.asarray(y, np.longdouble) for y in (b, a, x)))


def error(found, exact):
    return abs(np.asarray(found) - exact).max() / abs(exact).max()


def in_pieces(function, x, state, cuts):
    outputs = []
    for piece in np.split(x, cuts, -1):
        y, state = function(piece, zi=state)
        outputs.append(np.asarray(y))
    return np.concatenate(outputs, -1), state


def random_filter(zeros, poles, dtype):
    def draw(*shape, seed):
        values = doubles(*shape, seed=seed) + 1j * doubles(*shape, seed=seed + 9)
        return values if dtype == np.complex128 else values.real

    a = draw(poles + 1, seed=1)
    a[0] *= 1.01 * abs(a[1:]).sum() / abs(a[0]) or 1
    return draw(zeros + 1, seed=2), a, partial(draw, seed=3)


@pytest.mark.parametrize(
    ("zeros", "poles", "dtype"),
    [
        *((*orders, np.float64) for orders in [(0, 0), (1, 0), (0, 1), (5, 2), (3, 20)]),
        *((*orders, np.complex128) for orders in [(40, 0), (1, 2)]),
        slow(9, 9, np.complex128),
    ],
)
def test_outputs_and_states_are_scipys(reference, zeros, poles, dtype):
    b, a, draw = random_filter(zeros, poles, dtype)
    for time in (1, 256, 700):
        x, zi = draw(2, time, 3), draw(2, max(zeros, poles), 1)
        assert_close(lfilter(b, a, x, 1, zi), scipy.signal.lfilter(b, a, x, 1, zi))
    x = draw(50, 2)
    assert_close(lfilter(b, a, x, 0), scipy.signal.lfilter(b, a, x, 0))


def test_a_long_comb_filter_is_scipys(compiled_device):
    a, x, zi = np.r_[1, np.zeros(299), -0.9], doubles(2, 5000), doubles(2, 300)
    assert_close(lfilter(1, a, x, zi=zi), scipy.signal.lfilter(1, a, x, zi=zi))


@needs_long_double
@pytest.mark.parametrize("name", HARD)
def test_hard_filters_are_as_accurate_as_scipys_whole_and_in_pieces(compiled_device, name):
    b, a = (FOURTH_ORDER | HIGHER_ORDER)[name]
    x = np.stack([doubles(480_000), 1 + np.sin(0.003 * np.arange(480_000))])
    exact = exactly(b, a, x)
    limit = error(scipy.signal.lfilter(b, a, x), exact)
    start = np.zeros((2, len(a) - 1))
    whole, _ = lfilter(b, a, x, zi=start)
    joined, _ = in_pieces(partial(lfilter, b, a), x, start, [130, 100_000, 100_128, 300_001])
    assert max(error(whole, exact), error(joined, exact)) <= 1.5 * limit


@needs_long_double
@pytest.mark.parametrize("name", HARD)
def test_an_input_that_cancels_the_poles_is_as_accurate_as_scipys(compiled_device, name):
    """Each chunk alone then has a huge response, which the state that enters it takes away."""
    a = (FOURTH_ORDER | HIGHER_ORDER)[name][1]
    x, start = scipy.signal.lfilter(a, 1, doubles(2, 5000)), np.zeros((2, len(a) - 1))
    b = np.eye(1, len(a))[0]
    exact = exactly(b, a, x)
    found, _ = lfilter(b, a, x, zi=start)
    assert error(found, exact) <= 1.5 * error(scipy.signal.lfilter(b, a, x), exact)


def test_float32_loses_only_the_rounding_of_the_result(compiled_device):
    x = normal(2, 480_000)
    for b, a in (FOURTH_ORDER["0.9999"], FOURTH_ORDER["resonator"]):
        b, a = b.astype(np.float32), a.astype(np.float32)
        assert_close(lfilter(b, a, x), exactly(b, a, x).astype(np.float32), 1e-7)


def test_coefficients_are_never_narrowed_to_the_signals_dtype(reference):
    (b, a), x = scipy.signal.butter(4, 0.005), normal(5000)
    expected = scipy.signal.lfilter(b, a, x)
    assert_close(lfilter(b, a, x), expected, 1e-8)
    for function in (lfilter, lg.jit(lambda b, a, x: lfilter(b, a, x))):
        assert_close(function(b.tolist(), a.tolist(), x), expected.astype(np.float32), 1e-7)


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16, lg.int16])
def test_narrow_signals_give_float32(reference, dtype):
    x = np.arange(40).astype(dtype)
    expected = scipy.signal.lfilter([1], [1, -0.9], np.arange(40)).astype(np.float32)
    assert_close(lfilter(1, [1, -0.9], x), expected)


def test_one_program_streams_pieces_of_any_length(device):
    x, zi = doubles(2, 3000), doubles(3, 2, 2)
    program = lg.jit(lambda x, zi: sosfilt(SECTIONS, x, zi=zi)).compile(
        lg.Spec([2, lg.Dim("time", min=0)], lg.float64), zi
    )
    found = in_pieces(lambda x, zi: program(x, zi), x, zi, [0, 1, 2, 130, 257, 2000])
    assert_close(found, scipy.signal.sosfilt(SECTIONS, x, zi=zi), 1e-11)


def test_an_eager_call_at_a_new_length_compiles_nothing(reference, monkeypatch):
    lfilter(*LOW_PASS, doubles(50), zi=doubles(4))
    monkeypatch.setattr("legato.runtime.eager.Runner", None)
    expected = scipy.signal.lfilter(*LOW_PASS, doubles(51), zi=doubles(4))
    assert_close(lfilter(*LOW_PASS, doubles(51), zi=doubles(4)), expected)


def test_sections_take_any_axis_and_complex_signals_and_are_normalised(reference):
    x, zi = doubles(2, 300, 3) + 1j * doubles(2, 300, 3, seed=1), doubles(3, 2, 2, 3)
    assert_close(sosfilt(SECTIONS * 4, x, 1, zi), scipy.signal.sosfilt(SECTIONS, x, 1, zi), 1e-11)
    assert_close(sosfilt(SECTIONS[0], x.real, 0), scipy.signal.sosfilt(SECTIONS[0], x.real, 0))


@pytest.mark.parametrize("time", [100, 5000, 200_000])
def test_unstable_poles_that_are_also_the_zeros_stay_at_rest(compiled_device, time):
    x, a = np.random.default_rng(0).normal(size=(2, time)), np.array([1, -2.3, 1.7])
    np.testing.assert_array_equal(lg.signal.lfilter(a / 2, a, x), x / 2)
    smooth = scipy.signal.butter(2, 0.1, output="sos")[0]
    sections = np.stack([smooth, np.tile(a, 2), smooth])
    wanted = scipy.signal.sosfilt(sections, x)
    np.testing.assert_allclose(lg.signal.sosfilt(sections, x), wanted, atol=1e-12)


@pytest.mark.parametrize("time", [100, 5000, 200_000])
def test_cancelled_poles_still_ring_from_a_state(compiled_device, time):
    x, a = np.random.default_rng(0).normal(size=(2, time)), np.array([1, -0.9999])
    zi = np.array([[0.0], [3.0]])
    found, wanted = (f(a, a, x, zi=zi) for f in (lg.signal.lfilter, scipy.signal.lfilter))
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-10)


def test_empty_signals_keep_the_state(reference):
    for b, a in (LOW_PASS, (LOW_PASS[0], 1)):
        assert_close(lfilter(b, a, doubles(0), zi=doubles(4)), (doubles(0), doubles(4)))
        assert lfilter(b, a, doubles(0, 9)).shape == (0, 9)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_sample_spoils_no_earlier_one_and_no_other_row(device, bad):
    x, zi = doubles(4, 1000), doubles(4, 4)
    y, final = map(np.array, lfilter(*LOW_PASS, x, zi=zi))
    x[0, 700] = x[1, 999] = zi[2, 0] = bad
    y[0, 700:] = y[1, 999] = y[2] = final[:3] = np.nan
    assert_close(lfilter(*LOW_PASS, x, zi=zi), (y, final), 0)


@pytest.mark.parametrize("taps", [3, 30])
def test_a_fir_filter_recovers_from_a_nan(reference, taps):
    x = doubles(100)
    x[20] = np.nan
    assert_close(lfilter(doubles(taps), 1, x), scipy.signal.lfilter(doubles(taps), 1, x))


@pytest.mark.parametrize("pole", [1.01, 2.0, -30.0, 1e4])
def test_an_unstable_filter_leaves_leading_zeros_and_is_right_until_it_overflows(device, pole):
    x = np.zeros((2, 200_000))
    x[0, 100_050:] = doubles(99_950)
    found = np.asarray(lfilter(*with_poles(pole, 0.5), x))
    expected = scipy.signal.lfilter(*with_poles(pole, 0.5), x)
    in_range = abs(expected) < 1e290
    np.testing.assert_allclose(found[in_range], expected[in_range], rtol=1e-9)
    assert not np.isfinite(found[~np.isfinite(expected)]).any()


def torch_lfilter(b, a, x, zi):
    order = zi.shape[-1]
    b, a = (torch.nn.functional.pad(y / a[0], (0, order + 1 - len(y))) for y in (b, a))
    outputs = []
    for sample in x.T[..., None]:
        state = torch.nn.functional.pad(zi, (0, 1)) + b * sample
        outputs.append(state[:, :1])
        zi = (state - a * state[:, :1])[:, 1:]
    return torch.cat(outputs, 1), zi


@pytest.mark.parametrize(
    ("zeros", "poles", "time", "dtype"),
    [
        (4, 1, 2, np.float64),
        (20, 0, 50, np.float64),
        (1, 2, 150, np.complex128),
        slow(20, 18, 90, np.complex128),
    ],
)
def test_gradients_are_those_of_a_loop(reference, zeros, poles, time, dtype):
    b, a, draw = random_filter(zeros, poles, dtype)
    operands = b, a, draw(2, time), draw(2, max(zeros, poles))
    cotangents = tuple(y[::-1].copy() for y in operands[2:])
    tensors = [torch.tensor(y, requires_grad=True) for y in operands]
    expected = torch.autograd.grad(
        torch_lfilter(*tensors), tensors, list(map(torch.tensor, cotangents))
    )
    _, pull_back = lg.vjp(lambda b, a, x, zi: lfilter(b, a, x, zi=zi), *operands)
    assert_close(list(pull_back(cotangents)), [y.resolve_conj().numpy() for y in expected], 1e-11)


def test_second_derivatives_are_those_of_a_loop(reference):
    (b, a), x, zi = scipy.signal.butter(2, 0.2), doubles(1, 40), doubles(1, 2)
    expected = torch.autograd.functional.hessian(
        lambda a: (torch_lfilter(torch.tensor(b), a, *map(torch.tensor, (x, zi)))[0] ** 2).sum(),
        torch.tensor(a),
    )
    gradient = lg.grad(lambda a: (lfilter(b, a, x, zi=zi)[0] ** 2).sum())
    assert_close(lg.jvp(gradient, (a,), (np.eye(3)[1],))[1], expected[1].numpy())
    assert_close(lg.grad(lambda a: gradient(a)[2])(a), expected[2].numpy())


def check_gradients_through_a_state(name, wrap=lambda function: function):
    (b, a), x, weights = FOURTH_ORDER[name], doubles(20_000), doubles(20_000, seed=1)

    def loss(a, x):
        first, state = lfilter(b, a, x[:9001], zi=np.zeros(4))
        return lg.concat([first, lfilter(b, a, x[9001:], zi=state)[0]]) @ weights

    def adjoint(run):
        y, back = run(b, a, x), run([1], a, weights[::-1])[::-1]
        lagged = np.array([back[k:] @ y[:-k] for k in range(1, 5)])
        return -lagged, run(b, a, weights[::-1])[::-1]

    to_a, to_x = wrap(lg.grad(loss, (0, 1)))(a, x)
    for found, double, exact in zip(
        (to_a[1:], to_x), adjoint(scipy.signal.lfilter), adjoint(exactly), strict=True
    ):
        assert error(found, exact) <= 2 * error(double, exact)


@needs_long_double
@pytest.mark.parametrize("name", ["low-pass", slow("0.9999 thrice"), slow("high-pass")])
def test_a_hard_filters_gradients_pass_through_its_state_accurately(reference, name):
    check_gradients_through_a_state(name)


def test_sections_may_be_mapped_with_their_signals_or_without(device):
    sos = np.stack([scipy.signal.butter(4, cutoff, output="sos") for cutoff in (0.1, 0.3, 0.7)])
    x, zi = doubles(3, 4, 90, 2), doubles(3, 4, 2, 2, 2)
    signals = lg.vmap(lambda sos, x, zi: sosfilt(sos, x, 0, zi), (None, 0, 0))
    swapped = lg.vmap(lg.vmap(lambda sos, x, zi: sosfilt(sos, x, 0, zi)), (None, 1, 1), 1)
    expected = [scipy.signal.sosfilt(sos[n], x[n], 1, zi[n].swapaxes(0, 1)) for n in range(3)]
    y, final = map(np.stack, zip(*expected, strict=True))
    for function in (lg.vmap(signals), swapped):
        assert_close(lg.jit(function)(sos, x, zi), (y, final.swapaxes(1, 2)))


def test_each_row_may_have_its_own_filter(device):
    designs = [scipy.signal.butter(3, cutoff) for cutoff in (0.05, 0.3, 0.9, 0.5)]
    (b, a), x = np.stack(designs, 1), doubles(4, 2, 900)
    expected = np.stack([scipy.signal.lfilter(*row) for row in zip(b, a, x, strict=True)])
    a[3, 0], expected[3] = 0, np.nan
    assert_close(lg.jit(lg.vmap(lambda b, a, x: lfilter(b, a, x)))(b, a, x), expected)


@pytest.mark.parametrize(("taps", "poles"), [slow(5, 5), (200, 1)])
def test_a_gpu_runs_a_filter_and_its_gradients_in_a_few_signals_of_memory(taps, poles):
    gradients = lg.grad(lambda b, a, x: (lfilter(b, a, x) ** 2).sum(), (0, 1, 2))
    specs = lg.Spec([taps]), lg.Spec([poles]), lg.Spec([64, 480_000])
    report = lg.jit(gradients).compile(*specs, target="sm_90").explain()
    assert report.host_syncs == 0
    assert report.arena_bytes < 6 * 64 * 480_000 * 8


def test_an_eager_gradient_of_many_taps_stores_no_product_of_taps_and_samples():
    script = """
import resource, numpy as np, scipy.signal, legato as lg
b, x = np.cos(np.arange(1000)), np.sin(np.arange(100_000) ** 1.5)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
found = lg.grad(lambda b: lg.signal.lfilter(b, 1, x) @ x)(b)
np.testing.assert_allclose(found, scipy.signal.correlate(x, x)[len(x) - 1 :][:1000], atol=1e-6)
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 400_000
"""
    done = run_python("-c", script, LEGATO_DEVICE="cpu")
    assert done.returncode == 0, done.stderr


def test_second_derivatives_of_many_taps_are_those_of_a_loop(reference):
    b, _, draw = random_filter(20, 0, np.complex128)
    x, zi = draw(2, 30), torch.zeros(2, 20)
    tensors = [torch.tensor(y, requires_grad=True) for y in (b, x)]
    loss = (abs(torch_lfilter(tensors[0], torch.ones(1), tensors[1], zi)[0]) ** 2).sum()
    first = torch.autograd.grad(loss, tensors, create_graph=True)
    expected = torch.autograd.grad(first, tensors, [y.detach() for y in tensors])
    gradients = lg.grad(lambda b, x: (abs(lfilter(b, 1, x)) ** 2).sum(), (0, 1))
    found = lg.vjp(gradients, b, x)[1]((b, x))
    assert_close(list(found), [y.resolve_conj().numpy() for y in expected], 1e-11)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lfilter([1], [0, 1], x), r"a\[0\] must not be zero"),
        (lambda x: lfilter([], [1], x), "b is empty"),
        (lambda x: lfilter(np.ones((2, 2)), [1], x), "b must have 1"),
        (lambda x: lfilter([1], [1, 0.5], x, 2), "axis 2"),
        (lambda x: lfilter([1], [1, 0.5], 1.0), "axis -1"),
        (lambda x: lfilter(*LOW_PASS, x, zi=np.zeros(4)), r"shape \[2, 4\], but has \[4\]"),
        (lambda x: lfilter(*LOW_PASS, x, zi=np.zeros((2, 1))), r"shape \[2, 4\]"),
        (lambda x: sosfilt(np.ones((2, 5)), x), r"shape \[2, 6\]"),
        (lambda x: sosfilt(np.eye(2, 6, 3), x), "must not be zero"),
        (lambda x: sosfilt(SECTIONS, x, zi=np.zeros((3, 2))), r"shape \[3, 2, 2\]"),
    ],
)
def test_bad_arguments_are_named(reference, call, message):
    with pytest.raises(lg.Error, match=message):
        call(doubles(2, 9))
