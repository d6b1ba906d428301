"""`lg.fft`, against NumPy in double precision, and its gradients against PyTorch's."""

import itertools

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, kernel_names, normal

NAMES = ("fft", "ifft", "rfft", "irfft")
NORMS = ("backward", "ortho", "forward")
BOUNDS = {np.float32: 2e-6, np.float64: 1e-14}
KINDS = list(itertools.product(NAMES, BOUNDS))
CHUNKS = 16
SHORT = range(1, 257)
#: Primes, twice a prime, powers of one radix, and the greatest length that has a bound.
LONG = [1009, 4093, 8191, 2 * 10007, 65537, 3**11, 7**7, 1048573, 4194301, 2**16, 2**20, 2**22]


@pytest.fixture
def reference():
    with lg.default_device("reference"):
        yield


def complex_normal(*shape, dtype=np.float64):
    return normal(*shape, dtype=dtype) + 1j * normal(*shape, dtype=dtype, seed=1)


def input_of(name, dtype, n):
    rows = 3 if n < 2**16 else 1
    if name == "rfft":
        return normal(rows, n, dtype=dtype)
    return complex_normal(rows, n // 2 + 1 if name == "irfft" else n, dtype=dtype)


def assert_within_bound(result, name, dtype, x, n):
    wanted = getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), n)
    assert result.shape == wanted.shape
    assert result.dtype == (dtype if name == "irfft" else np.result_type(dtype, np.complex64))
    error = np.linalg.norm(np.asarray(result) - wanted) / np.linalg.norm(wanted)
    assert error <= BOUNDS[dtype], f"{name} of {n} in {dtype.__name__}"


def assert_accurate(cases):
    """Each case is a function's name, a precision and a length. They compile side by side."""

    def transforms(inputs):
        return [getattr(lg.fft, name)(x, n) for (name, _, n), x in zip(cases, inputs, strict=True)]

    inputs = [input_of(*case) for case in cases]
    for (name, dtype, n), x, result in zip(cases, inputs, lg.jit(transforms)(inputs), strict=True):
        assert_within_bound(result, name, dtype, x, n)


def each_of_another_kind(lengths, kinds=KINDS):
    return [(*kind, int(n)) for kind, n in zip(itertools.cycle(kinds), lengths)]


@pytest.mark.parametrize("chunk", range(CHUNKS))
def test_every_short_length_meets_the_error_bound(gpu, chunk):
    others = each_of_another_kind(np.random.default_rng(0).permutation(SHORT)[:64], KINDS[1:])
    assert_accurate([("fft", np.float32, n) for n in SHORT[chunk::CHUNKS]] + others[chunk::CHUNKS])


@pytest.mark.slow
@pytest.mark.parametrize("chunk", range(CHUNKS))
@pytest.mark.parametrize(("name", "dtype"), KINDS)
def test_every_short_length_of_every_kind_meets_the_error_bound(gpu, name, dtype, chunk):
    assert_accurate([(name, dtype, n) for n in SHORT[chunk::CHUNKS]])


@pytest.mark.parametrize("chunk", range(8))
def test_long_transforms_meet_the_error_bound(gpu, chunk):
    drawn = 2 ** np.random.default_rng(0).uniform(8, 22, 12)
    cases = [("fft", np.float32, n) for n in LONG] + each_of_another_kind(drawn, KINDS[1:])
    assert_accurate([*cases, ("fft", np.float64, 1048573), ("rfft", np.float32, 2**22)][chunk::8])


def test_every_kind_meets_the_error_bound_on_the_cpu(cpu):
    assert_accurate(each_of_another_kind([1, 97, 250, 30, 49, 2048, 15, 134]))


@pytest.mark.parametrize("name", NAMES)
def test_one_program_transforms_any_length(device, name):
    x = input_of(name, np.float32, 8)
    program = lg.jit(getattr(lg.fft, name)).compile(lg.Spec([3, "n"], x.dtype))
    for n in (2, 7, 97, 5000):
        x = input_of(name, np.float32, n)
        assert_within_bound(program(x), name, np.float32, x, None)


def test_no_length_compiles_anything_after_a_warmup(compiled_device):
    program = lg.jit(lg.fft.fft).compile(lg.Spec([3, lg.Dim("n", max=500)], lg.complex64))
    program.warmup()
    compiled = lg.compile_count()
    for n in (1, 2, 7, 64, 97, 400):
        x = input_of("fft", np.float32, n)
        assert_within_bound(program(x), "fft", np.float32, x, None)
    assert lg.compile_count() == compiled


def test_lengths_may_be_computed_from_dynamic_sizes(reference):
    def transforms(xp, x):
        n = x.shape[1]
        return [
            xp.fft.irfft(xp.fft.rfft(x), n),
            xp.fft.fft(x, 2 * n + 1, norm="ortho"),
            xp.fft.ifft(x, n // 2, 0),
            xp.fft.irfftn(xp.fft.rfftn(x), x.shape, (0, 1)),
            xp.fft.hfft(x, n),
        ]

    f = lg.jit(lambda x: transforms(lg, x), dynamic={"x": {1: "n"}})
    for x in (normal(3, n, dtype=np.float64) for n in (2, 9, 20)):
        assert_close(f(x), transforms(np, x))


@pytest.mark.parametrize("name", [*NAMES, "hfft", "ihfft"])
def test_every_axis_length_and_norm_is_numpys(reference, name):
    def transforms(xp, x):
        options = itertools.product((None, 1, 4, 9), (0, 1, -1), NORMS)
        return [getattr(xp.fft, name)(x, n=n, axis=axis, norm=norm) for n, axis, norm in options]

    x = (normal if name in ("rfft", "ihfft") else complex_normal)(4, 5, 6, dtype=np.float64)
    assert_close(transforms(lg, x), transforms(np, x))


@pytest.mark.parametrize("name", [name + suffix for name in NAMES for suffix in "2n"])
def test_transforms_of_several_axes_are_numpys(reference, name):
    def transforms(xp, x):
        function = getattr(xp.fft, name)
        return [
            function(x),
            function(x, axes=(2, 0), norm="ortho"),
            function(x, s=(7, 3), axes=(0, 1), norm="forward"),
            function(x, s=(-1, 8), axes=(-1, 1)),
            function(x, s=(3, -1), axes=(0, 2)),
        ]

    x = (normal if name.startswith("r") else complex_normal)(4, 5, 6, dtype=np.float64)
    assert_close(transforms(lg, x), transforms(np, x))


def test_lengths_without_axes_are_those_of_the_last_axes(reference):
    x = normal(4, 5, 6, dtype=np.float64)
    assert_close(lg.fft.fftn(x, s=(3, 8)), np.fft.fftn(x, (3, 8), (1, 2)))


def test_a_volume_is_transformed_along_each_axis(compiled_device):
    x = normal(6, 10, 16)
    assert_close(lg.jit(lg.fft.rfftn)(x), np.fft.rfftn(x))


@pytest.mark.parametrize("dynamic", [None, {"x": {1: "n"}}])
def test_frequencies_and_shifts_are_numpys(reference, dynamic):
    def arrays(xp, x, **dtype):
        spacings = [f(x.shape[1], d=0.1, **dtype) for f in (xp.fft.fftfreq, xp.fft.rfftfreq)]
        shifts = (xp.fft.fftshift, xp.fft.ifftshift)
        return spacings + [f(x, axes=axes) for f in shifts for axes in (None, -1, (0,))]

    f = lg.jit(lambda x: arrays(lg, x, dtype=lg.float64), dynamic=dynamic)
    for x in (normal(3, n) for n in (1, 6, 7)):
        assert_close(f(x), arrays(np, x))
    assert_close(lg.fft.fftfreq(4), np.float32([0, 0.25, -0.5, -0.25]))


def assert_gradients_are_pytorchs(calls):
    """Each call is a function's name, its input and its other arguments."""
    inputs, cotangents, wanted = [x for _, x, _ in calls], [], []
    for name, x, arguments in calls:
        leaf = torch.tensor(x, requires_grad=True)
        result = getattr(torch.fft, name)(leaf, *arguments)
        draw = complex_normal if result.is_complex() else normal
        cotangents.append(draw(*result.shape, dtype=np.float64))
        wanted += torch.autograd.grad(result, leaf, torch.from_numpy(cotangents[-1]))

    def transforms(inputs):
        return [getattr(lg.fft, c[0])(x, *c[2]) for c, x in zip(calls, inputs, strict=True)]

    (gradients,) = lg.jit(lambda xs, dys: lg.vjp(transforms, xs)[1](dys))(inputs, cotangents)
    assert_close(gradients, [gradient.resolve_conj() for gradient in wanted])


def test_gradients_are_pytorchs(compiled_device):
    assert_gradients_are_pytorchs([(name, input_of(name, np.float64, 12), ()) for name in NAMES])


def test_gradients_are_pytorchs_for_any_length_axis_and_norm(reference):
    real, both = normal(5, 6, dtype=np.float64), complex_normal(5, 6)
    single = [(), (9, 0, "ortho"), (4, 1, "forward"), (3, 1), (14, 1)]
    several = [(), ((4, 7), (1, 0), "ortho")]
    assert_gradients_are_pytorchs(
        [
            (name, real if name in ("rfft", "ihfft", "rfftn") else both, arguments)
            for name in (*NAMES, "hfft", "ihfft", "fftn", "ifftn", "rfftn", "irfftn")
            for arguments in (several if name.endswith("n") else single)
        ]
        + [("fft", real, ()), ("ifft", real, ())]
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: lg.fft.fftn(x, (2, 3), (0,)), lg.ArgumentError, "2 lengths for 1 axes"),
        (lambda x: lg.fft.fftn(x, axes=(0, 0)), lg.AxisError, "repeated"),
        (lambda x: lg.fft.fftn(x, axes=()), lg.ArgumentError, "at least one axis"),
        (lambda x: lg.fft.fft2(x[0]), lg.AxisError, "out of range"),
        (lambda x: lg.fft.rfftn(x * 1j), lg.DTypeError, "rfftn takes real"),
        (lambda x: lg.fft.hfft(x, norm="unit"), lg.ArgumentError, "hfft: norm"),
        (lambda x: lg.fft.fftfreq(0), lg.ArgumentError, "at least 1"),
        (lambda x: lg.fft.fftfreq(4, d=0), lg.ArgumentError, "spacing"),
        (lambda x: lg.fft.rfftfreq(4, dtype=lg.int32), lg.DTypeError, "floating"),
    ],
)
def test_bad_arguments_are_named(reference, call, error, message):
    with pytest.raises(error, match=message):
        call(normal(2, 3))


#: Even and odd sides, and Bluestein's method for one side, both, or the whole.
CLIPS = [16_000, 160_000, 480_000, 3**9, 29 * 22_050, 38_055, 127 << 10, 22_422, 100_003]


@pytest.mark.parametrize("name", NAMES)
def test_whole_clips_meet_the_error_bound(any_gpu, name):
    assert_accurate([(name, np.float32, n) for n in CLIPS] + [(name, np.float64, 48_000)])


def test_a_long_inverse_ignores_the_imaginary_parts_of_its_ends(gpu):
    x = input_of("irfft", np.float32, 48_000)
    junk = x.copy()
    junk.imag[:, [0, -1]] = np.nan
    assert_within_bound(lg.jit(lg.fft.irfft)(junk), "irfft", np.float32, x, 48_000)


def test_a_long_real_transform_and_its_inverse_take_two_launches_each():
    def filtered(x):
        return lg.fft.irfft(lg.fft.rfft(x) * 2) + 1

    assert kernel_names(filtered, lg.Spec([4, 160_000])) == ["fft", "fft", "fft", "real_ifft"]
