"""The IIR filter's kernels against SciPy, at the sizes where rows are cut differently."""

import numpy as np
import pytest
import scipy.signal

import legato as lg
from legato.signal import lfilter, sosfilt
from tests.backends.cuda.stand_ins import stand_in
from tests.ops.signal.test_lfilter import (
    FOURTH_ORDER,
    HIGHER_ORDER,
    LOW_PASS,
    SECTIONS,
    check_gradients_through_a_state,
    doubles,
    error,
    exactly,
    needs_long_double,
    random_filter,
)
from tests.support import assert_close, kernel_names, normal

ROWS, TIME = lg.Dim("rows", min=0), lg.Dim("time", min=0)
#: Whole rows to a thread, then to a block, and then in pieces.
SHAPES = [
    *[(1, 1), (3, 160), (700, 97), (20_000, 33)],
    *[(2, 1600), (700, 2049), (600, 4097), (1, 8192), (3, 32_768)],
    *[(2, 32_769), (40, 100_003), (1, 2_097_152), (1, 2_100_001)],
]
TOLERANCES = {np.float32: 2e-7, np.float64: 1e-11}
DTYPES = pytest.mark.parametrize("dtype", TOLERANCES)


def in_doubles(*arrays):
    return [x.astype(np.float64) for x in arrays]


def assert_rounded(found, expected, dtype):
    assert_close(found, tuple(x.astype(dtype) for x in expected), TOLERANCES[dtype])


def for_any_rows(function, coefficients, state, dtype):
    specs = lg.Spec([ROWS, TIME], dtype), lg.Spec(state, dtype)
    return lg.jit(function).compile(coefficients, *specs)


@pytest.mark.parametrize(
    ("order", "dtype"), [(1, np.float32), (2, np.float64), (5, np.float32), (16, np.float64)]
)
def test_one_program_gives_scipys_outputs_and_states_at_any_size(gpu, order, dtype):
    b, a = (y.astype(dtype) for y in random_filter(order, order, np.float64)[:2])
    program = for_any_rows(lambda c, x, zi: lfilter(*c, x, zi=zi), (b, a), [ROWS, order], dtype)
    for rows, time in SHAPES:
        x, zi = normal(rows, time, dtype=dtype), normal(rows, order, dtype=dtype, seed=1)
        expected = scipy.signal.lfilter(*in_doubles(b, a, x), zi=zi)
        assert_rounded(program((b, a), x, zi), expected, dtype)
    for rows, time in [(3, 0), (0, 50_000)]:
        x, zi = normal(rows, time, dtype=dtype), normal(rows, order, dtype=dtype)
        assert_close(program((b, a), x, zi), (x, zi), 0)


@pytest.mark.parametrize(
    ("count", "cutoff", "dtype"),
    [(3, 0.001, np.float32), (8, 0.3, np.float32), (11, 0.02, np.float64)],
)
def test_one_program_gives_scipys_sections_at_any_size(gpu, count, cutoff, dtype):
    sos = scipy.signal.butter(2 * count, cutoff, "high", output="sos").astype(dtype)
    program = for_any_rows(lambda s, x, zi: sosfilt(s, x, zi=zi), sos, [count, ROWS, 2], dtype)
    for rows, time in SHAPES:
        x, zi = normal(rows, time, dtype=dtype), normal(count, rows, 2, dtype=dtype, seed=1)
        expected = scipy.signal.sosfilt(*in_doubles(sos, x), zi=zi)
        assert_rounded(program(4 * sos, x, zi), expected, dtype)


@pytest.mark.parametrize(("arch", "order"), [(75, 12), (86, 16)])
def test_blocks_that_fit_less_shared_memory_scan_alike(gpu, arch, order):
    x, (b, a) = doubles(2, 300_000), scipy.signal.butter(order, 0.5)
    with lg.default_device(stand_in(arch)):
        assert_close(lg.jit(lambda x: lfilter(b, a, x))(x), scipy.signal.lfilter(b, a, x), 1e-11)


@needs_long_double
@pytest.mark.parametrize("name", [*FOURTH_ORDER, *HIGHER_ORDER])
def test_an_input_that_cancels_the_poles_is_accurate_across_pieces(gpu, name):
    a = (FOURTH_ORDER | HIGHER_ORDER)[name][1]
    b, x = np.eye(1, len(a))[0], scipy.signal.lfilter(a, 1, doubles(300_000))
    exact = exactly(b, a, x)
    assert error(lfilter(b, a, x), exact) <= error(scipy.signal.lfilter(b, a, x), exact)


@needs_long_double
@pytest.mark.parametrize("kind", ["low", "high"])
def test_sections_with_a_low_cutoff_are_as_accurate_as_scipys(gpu, kind):
    sos, x = scipy.signal.ellip(8, 1, 80, 0.0005, kind, output="sos"), 1 + doubles(480_000)
    exact = scipy.signal.sosfilt(sos.astype(np.longdouble), x.astype(np.longdouble))
    assert error(sosfilt(sos, x), exact) <= error(scipy.signal.sosfilt(sos, x), exact)


@needs_long_double
def test_float32_results_are_only_rounded_whichever_precision_the_scan_takes(gpu):
    x = normal(1_000_000)
    designs = [scipy.signal.butter(4, cutoff) for cutoff in (0.4, 0.2, 0.1, 0.05, 0.02)]
    oscillators = [([1, 0, 0, 0, 0], [1, -2 * np.cos(step), 1, 0, 0]) for step in (1, 0.02)]
    for b, a in np.float32(designs + oscillators):
        assert error(lfilter(b, a, x), exactly(b, a, x)) < 1e-7


@pytest.mark.parametrize("time", [100, 5000, 70_000])
def test_a_bank_gives_each_row_its_filter(gpu, time):
    cutoffs, x = np.linspace(0.05, 0.9, 37), doubles(3, time)
    b, a = np.stack([scipy.signal.butter(3, cutoff) for cutoff in cutoffs], 1)
    sos = np.stack([scipy.signal.butter(6, cutoff, output="sos") for cutoff in cutoffs])
    bank = lg.vmap(lambda b, a, sos, x: (lfilter(b, a, x), sosfilt(sos, x)), (0, 0, 0, None))
    expected = (
        np.stack([scipy.signal.lfilter(*design, x) for design in zip(b, a, strict=True)]),
        np.stack([scipy.signal.sosfilt(design, x) for design in sos]),
    )
    assert_rounded(lg.jit(bank)(b, a, sos, x), expected, np.float64)


@DTYPES
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_sample_changes_no_earlier_bit_and_no_other_row(gpu, bad, dtype):
    sos = SECTIONS.astype(dtype)
    for time in (200, 9000, 100_000):
        x, zi = normal(4, time, dtype=dtype), normal(3, 4, 2, dtype=dtype)
        y, final = map(np.array, sosfilt(sos, x, zi=zi))
        x[0, time // 3] = x[1, -1] = zi[2, 2, 1] = bad
        y[0, time // 3 :] = y[1, -1] = y[2] = final[:, :2] = final[2, 2] = np.nan
        assert_close(sosfilt(sos, x, zi=zi)[0], y, 0)
        assert_close(sosfilt(sos, x, zi=zi)[1][:, ::3], final[:, ::3], 0)


@pytest.mark.parametrize("dtype", [lg.int16, lg.bfloat16, lg.float32], ids=str)
def test_what_comes_before_and_after_a_filter_fuses_along_any_axis(gpu, dtype):
    x, (b, a) = (normal(50_001, 3) * 99).astype(dtype), np.float32(LOW_PASS)
    found = lg.jit(lambda x: abs(lfilter(b, a, x[::-1], 0))[::-1])(x)
    expected = abs(scipy.signal.lfilter(*in_doubles(b, a, x[::-1]), 0))[::-1]
    assert_rounded((found,), (expected,), np.float32)


@pytest.mark.parametrize("time", [3, 3000, 50_000])
@pytest.mark.parametrize("wrap", [lg.jit, lambda function: function], ids=["jit", "eager"])
def test_gradients_are_those_of_the_adjoint_filter(gpu, wrap, time):
    (b, a), x, zi, weights = LOW_PASS, doubles(2, time), doubles(2, 4), doubles(2, time, seed=1)

    def loss(b, a, x, zi):
        return (lfilter(b, a, x, zi=zi)[0] * weights).sum()

    def lagged(y):
        return np.array([(back[:, k:] * y[:, : max(time - k, 0)]).sum() for k in range(5)])

    to_x, back = (scipy.signal.lfilter(top, a, weights[:, ::-1])[:, ::-1] for top in (b, 1))
    to_a = -lagged(scipy.signal.lfilter(b, a, x, zi=zi)[0])
    to_zi = np.pad(back, [(0, 0), (0, 4)])[:, :4]
    found = wrap(lg.grad(loss, (0, 1, 2, 3)))(b, a, x, zi)
    assert_rounded(
        (found[0], found[1][1:], *found[2:]), (lagged(x), to_a[1:], to_x, to_zi), np.float64
    )


@needs_long_double
@pytest.mark.parametrize("name", ["low-pass", "0.9999 thrice", "high-pass"])
def test_a_hard_filters_gradients_cross_pieces_accurately(gpu, name):
    check_gradients_through_a_state(name, lg.jit)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 1 << 16])
def test_a_signal_may_have_over_two_billion_samples(gpu, rows):
    time = ((1 << 31) + (1 << 16)) // rows
    ramp = lg.jit(lambda x: lfilter(1, [1, -1], x)).compile(lg.Spec([ROWS, TIME]))
    assert ramp(lg.ones((rows, time)))[-1, -1].item() == time


@pytest.mark.parametrize(
    ("shape", "launches"),
    [
        ((1, 160), ["iir_outputs"]),
        ((8, 1600), ["iir_outputs"]),
        ((64, 480_000), ["iir_ends", "iir_outputs"]),
    ],
)
def test_sections_share_their_launches(shape, launches):
    specs = lg.Spec([8, 6]), lg.Spec(shape), lg.Spec([8, shape[0], 2])
    assert kernel_names(lambda s, x, zi: sosfilt(s, x, zi=zi), *specs) == launches


@pytest.mark.parametrize(("target", "order"), [("sm_75", 12), ("sm_90", 4), ("sm_120", 16)])
def test_dynamic_sizes_get_the_kernels(target, order):
    specs = lg.Spec([order + 1]), lg.Spec([order + 1]), lg.Spec([ROWS, TIME])
    names = kernel_names(lambda b, a, x: lfilter(b, a, x), *specs, target=target)
    assert [name for name in names if name != "map"] == ["iir_ends", "iir_outputs"]


@pytest.mark.parametrize(
    ("order", "dtype", "reason"), [(17, lg.float32, "up to 16"), (1, lg.complex64, "real filters")]
)
def test_a_filter_that_has_no_kernel_says_why(order, dtype, reason):
    specs = lg.Spec([order + 1]), lg.Spec([9], dtype)
    program = lg.jit(lambda a, x: lfilter(1, a, x)).compile(*specs, target="sm_90")
    assert any(reason in line for line in program.explain().declined)
