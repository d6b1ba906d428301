"""What each of the convolution kernels serves, and how it treats values that are not ordinary."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from legato import nn
from legato.backends.cuda.kernels.conv import implicit_gemm_tiling, window
from legato.compiler.passes import conv_as_gemm
from tests.backends.cuda.test_convolution import case, check, drawn, with_gradients
from tests.support import assert_close, kernel_names, normal


def scaled(shapes, dtype):
    """Results near 1 keep the gradients within the range of float16."""
    x, w, b = drawn(shapes)
    return [y.astype(dtype) for y in (x / 4, w / np.sqrt(w[0].size), b / 4)]


def channels_last(function):
    def moved(nn, x, *weights):
        arrays = torch if nn is F else lg
        return arrays.moveaxis(function(nn, arrays.moveaxis(x, -1, 1), *weights), 1, -1)

    return moved


def in_layout(function, inputs, last):
    x, *weights = inputs
    if last:
        return channels_last(function), [np.moveaxis(x, 1, -1).copy(), *weights]
    return function, inputs


def with_layouts(cases):
    """Each case in one layout and dtype, so that neighbours differ in both."""
    return [
        pytest.param(*x.values, n % 2, [lg.float16, lg.bfloat16][n // 2 % 2], id=x.id)
        for n, x in enumerate(cases)
    ]


DIRECT = [
    case("conv1d", (3, 40, 301), (40, 1, 31), padding=15, groups=40),
    case("conv1d", (3, 72, 150), (72, 1, 9), padding=8, dilation=2, groups=72),
    case("conv1d", (2, 1, 2000), (2, 1, 101), stride=3, padding=50),
    case("conv1d", (2, 100, 333), (1, 100, 7), padding=3),
    case("conv1d", (2, 15, 256), (20, 3, 41), stride=4, padding=20, groups=5),
    case("conv2d", (2, 24, 21, 40), (24, 1, 3, 3), stride=2, padding=1, groups=24),
    case("conv2d", (2, 6, 19, 16), (6, 1, 7, 7), stride=(1, 2), padding=3, groups=6),
    case("conv_transpose1d", (2, 16, 90), (16, 1, 52), stride=2, padding=5, groups=16),
]
WINDOW = [
    case("conv1d", (5, 72, 1801), (40, 72, 7), padding=9, dilation=3),
    case("conv1d", (5, 24, 7000), (136, 24, 5), stride=3, padding=2, dilation=2),
    case("conv1d", (3, 96, 1504), (96, 48, 19), padding=9, groups=2),
    case("conv1d", (9, 16, 2001), (24, 16, 2), stride=3),
    case("conv_transpose1d", (5, 24, 1800), (24, 20, 16), stride=8, padding=4),
    case("conv_transpose1d", (5, 32, 1801), (32, 16, 10), stride=5, padding=13),
    case("conv_transpose1d", (5, 16, 1801), (16, 24, 6), stride=3, padding=2, output_padding=1),
    case("conv2d", (7, 24, 61, 39), (24, 24, 3, 3), padding=1),
    case("conv2d", (9, 16, 120, 41), (32, 16, 3, 5), stride=2, padding=(1, 4), dilation=(1, 2)),
    case("conv1d", (5, 1, 9000), (72, 1, 20), stride=5),
]
IN_REGISTERS = [
    case("conv1d", (3, 76, 301), (76, 1, 4), padding=5, dilation=2, groups=76),
    case("conv1d", (3, 70, 1001), (70, 1, 15), padding=7, groups=70),
    case("conv2d", (5, 72, 41, 19), (72, 1, 3, 3), stride=2, padding=1, groups=72),
    case("conv1d", (2, 24, 701), (2, 24, 7), padding=3),
]
FEW_INPUTS = [
    case("conv1d", (3, 2, 1001), (40, 2, 7), padding=9, dilation=3),
    case("conv2d", (2, 1, 45, 24), (56, 1, 3, 3), stride=2, padding=1),
]
#: Their wgrads have few rows, and write the weight's own layout.
TAPS_LAST = [
    case("conv1d", (2, 40, 51), (136, 40, 7), padding=3),
    case("conv2d", (1, 48, 30, 23), (48, 24, 3, 3), groups=2),
    case("conv_transpose1d", (1, 72, 33), (72, 32, 16), stride=8, padding=4),
]
POINTWISE = [
    case("conv1d", (3, 128, 301), (136, 128, 1)),
    case("conv1d", (3, 128, 70), (144, 128, 1)),
    case("conv1d", (2, 520, 257), (128, 520, 1)),
    case("conv1d", (3, 128, 264), (128, 128, 1)),
]


@pytest.mark.parametrize(("function", "shapes", "last", "dtype"), with_layouts(DIRECT + WINDOW))
def test_values_and_gradients_in_either_layout(gpu, function, shapes, last, dtype):
    check(*in_layout(function, scaled(shapes, dtype), last))


@pytest.mark.parametrize(("function", "shapes"), IN_REGISTERS + FEW_INPUTS + TAPS_LAST)
def test_values_and_gradients_in_float32_with_channels_last(gpu, function, shapes):
    check(*in_layout(function, scaled(shapes, np.float32), last=True))


@pytest.mark.parametrize(("function", "shapes"), FEW_INPUTS + TAPS_LAST + POINTWISE)
def test_values_and_gradients_in_float16_with_channels_first(gpu, function, shapes):
    check(function, scaled(shapes, np.float16))


@pytest.mark.parametrize(
    ("cases", "kernel"),
    [
        (DIRECT, "conv_direct"),
        (WINDOW, "conv_window"),
        (IN_REGISTERS, "conv_direct_nhwc"),
        (FEW_INPUTS, "conv_few_inputs"),
    ],
)
def test_those_cases_reach_their_kernels(cases, kernel):
    for function, shapes in (x.values for x in cases):
        function, inputs = in_layout(function, scaled(shapes, np.float16), cases is IN_REGISTERS)
        assert kernel in kernel_names(lambda *xs, f=function: f(nn, *xs), *inputs)


DEEP = [
    case("conv1d", (3, 200, 131), (768, 200, 8), stride=2, padding=3),
    case("conv_transpose1d", (3, 776, 45), (776, 768, 6), stride=3, padding=2),
]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("tile", implicit_gemm_tiling._TIMED, ids=str)
def test_every_tiling_that_the_model_of_times_can_choose(gpu, monkeypatch, tile, is_split, last):
    def one_tiling(conv, target):
        splits = min(implicit_gemm_tiling._TIMED[tile], target.max_cluster) if is_split else 1
        return [implicit_gemm_tiling.Tiling(*tile[:3], splits, tile[3])]

    monkeypatch.setattr(implicit_gemm_tiling, "_timed_tilings", one_tiling)
    monkeypatch.setattr(conv_as_gemm, "lowering", lambda *_: None)
    monkeypatch.setattr(window, "specs", lambda *_: ())
    for function, shapes in (x.values for x in DEEP):
        function, inputs = in_layout(function, scaled(shapes, np.float16), last)
        found = lg.jit(lambda *xs, f=function: f(nn, *xs))(*inputs)
        wanted = function(F, *(torch.from_numpy(x).float() for x in inputs))
        np.testing.assert_allclose(np.asarray(found), wanted, rtol=2e-3, atol=1e-3)


@pytest.mark.parametrize(("stride", "kernel"), [(5, "conv_fprop"), (1, "conv_window")])
def test_short_images_with_large_filters_share_tiles(stride, kernel):
    def layer(x):
        return channels_last(lambda nn, *xs: nn.conv1d(*xs, stride=stride, padding=3))(nn, x, w)

    w = lg.zeros((1536, 768, 10), lg.float16)
    assert kernel_names(layer, lg.Spec((10, 360, 768), lg.float16)) == [kernel]


#: Their filters are large beside their positions.
AS_GEMMS = [
    case("conv1d", (2, 200, 51), (264, 200, 7), padding=9),
    case("conv1d", (3, 136, 97), (200, 136, 10), stride=5, padding=3),
    case("conv1d", (1, 368, 11), (368, 368, 2), stride=3),
    case("conv1d", (2, 104, 40), (136, 104, 19), padding=9),
    case("conv2d", (2, 168, 13, 6), (280, 168, 3, 2), stride=(2, 1), padding=(1, 0)),
    case("conv3d", (1, 136, 3, 4, 5), (168, 136, 2, 2, 3), padding=1),
    case("conv_transpose1d", (3, 192, 33), (192, 96, 16), stride=8, padding=4, output_padding=3),
    case("conv_transpose2d", (1, 256, 7, 9), (256, 120, 3, 3), stride=2, padding=1),
]
DILATED = [case("conv1d", (2, 200, 51), (264, 200, 7), padding=9, dilation=3)]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("function", "shapes"), AS_GEMMS)
def test_large_filters_that_vary_go_to_gemms(function, shapes, last):
    function, inputs = in_layout(function, scaled(shapes, np.float16), last)
    assert not [x for x in kernel_names(with_gradients(function), *inputs) if "conv" in x]


@pytest.mark.parametrize(
    ("function", "shapes", "last", "dtype"), with_layouts(AS_GEMMS + AS_GEMMS[::-1] + DILATED)
)
def test_values_and_gradients_of_large_filters(any_gpu, function, shapes, last, dtype):
    check(*in_layout(function, scaled(shapes, dtype), last))


@pytest.mark.parametrize(
    ("function", "x", "w"),
    [
        (lambda x, w: nn.conv_transpose1d(x, w, stride=4), (1, 1024, 8), (1024, 8, 64)),
        (lambda x, w: nn.conv1d(x, lg.flip(w, axis=-1)), (1, 1024, 24), (64, 1024, 9)),
    ],
)
def test_filters_that_must_be_rearranged_anyway_are_not_gathered_by_a_gemv(function, x, w):
    assert "gemv" not in kernel_names(function, lg.Spec(x, lg.float16), lg.Spec(w, lg.float16))


def test_a_wgrad_with_few_rows_needs_no_other_kernel():
    def gradient(x, cotangent, w):
        return lg.vjp(lambda w: channels_last(lambda nn, *xs: nn.conv1d(*xs))(nn, x, w), w)[1](
            cotangent
        )

    specs = (lg.Spec(shape, lg.float16) for shape in ((1, 106, 256), (1, 100, 128), (128, 256, 7)))
    assert kernel_names(gradient, *specs) == ["conv_wgrad"]


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        case("conv1d", ("n", 24, "t"), (24, 1, 9), stride=2, padding=4, groups=24),
        case("conv_transpose1d", ("n", 16, "t"), (16, 16, 8), stride=4, padding=2),
        case("conv1d", ("n", 128, "t"), (136, 128, 1)),
        case("conv1d", ("n", 1, "t"), (16, 1, 7), padding=3),
    ],
)
def test_one_program_serves_short_and_long_inputs(gpu, function, shapes, last):
    (_, channels, _), *weights = shapes
    first = ("n", "t", channels) if last else shapes[0]
    program = lg.jit(with_gradients(channels_last(function) if last else function)).compile(
        *(lg.Spec(shape, lg.bfloat16) for shape in (first, *weights))
    )
    for n, t in [(1, 1), (3, 77), (0, 9), (5, 3601)]:
        check(
            *in_layout(function, scaled([(n, channels, t), *weights], lg.bfloat16), last), program
        )


@pytest.mark.parametrize("groups", [1, 16])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_what_is_not_finite_reaches_only_the_sums_that_it_is_in(gpu, groups, dtype):
    x, w = normal(3, 16, 3001, dtype=dtype), abs(normal(16, 16 // groups, 5, dtype=dtype)) + 1
    x[0, 1, -1], x[1, 2, 0], x[2, 3, 1500] = np.inf, -np.inf, np.nan
    cotangent = np.full((3, 16, 2997), 2**-6, dtype)

    def run(x, w):
        y, pull_back = lg.vjp(lambda w: nn.conv1d(x, w, groups=groups), w)
        return y, pull_back(cotangent)[0]

    windows = np.lib.stride_tricks.sliding_window_view(x.astype("f8"), 5, 2)
    windows = windows.reshape(3, groups, 1, -1, 2997, 5)
    y = (windows * w.reshape(groups, 16 // groups, -1, 1, 5)).sum((3, 5)).reshape(3, 16, -1)
    gradient = np.broadcast_to(windows.sum((0, 4)) / 64, (groups, 16 // groups, 16 // groups, 5))
    assert_close(lg.jit(run)(x, w), (y.astype(dtype), gradient.reshape(w.shape).astype(dtype)))


def conformer_convolution(nn, x, w, *statistics):
    y = nn.conv1d(nn.glu(x, 1), w, padding=4, groups=w.shape[0])
    return nn.silu(nn.batch_norm(y, *statistics))


def conformer_inputs():
    mean, variance, gain, shift = normal(4, 48, dtype=np.float16)
    x, w = normal(2, 96, 131, dtype=np.float16), normal(48, 1, 9, dtype=np.float16) / 3
    return x, w, mean, abs(variance) + 1, gain, shift


def test_a_gate_before_a_depthwise_convolution_and_a_norm_after_it_share_its_kernel():
    names = kernel_names(lambda *xs: conformer_convolution(nn, *xs), *conformer_inputs())
    assert names[-1] == "conv_direct" and len(names) <= 2


def test_a_conformers_fused_convolution_is_pytorchs(gpu):
    inputs = conformer_inputs()
    wanted = conformer_convolution(F, *(torch.from_numpy(x).double() for x in inputs))
    found = lg.jit(lambda *xs: conformer_convolution(nn, *xs))(*inputs)
    assert_close(found, wanted.numpy().astype(np.float16))


def relative_error(found, wanted):
    return np.linalg.norm(np.asarray(found) - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("channels", [64, 4096])
@pytest.mark.parametrize("signed", [False, True])
def test_float32_is_about_as_exact_as_adding_in_order(gpu, channels, signed):
    """Terms of one sign would show the bias of a tensor core's truncation."""
    x, w = (y if signed else abs(y) for y in (normal(channels, 96), normal(64, channels, seed=1)))
    in_order = np.zeros((64, 96), np.float32)
    for column, row in zip(w.T.astype("f8"), x, strict=True):
        in_order = (in_order + column[:, None] * row).astype(np.float32)
    wanted = w.astype("f8") @ x
    found = lg.jit(nn.conv1d)(x, w[..., None])
    assert relative_error(found, wanted) <= 1.1 * relative_error(in_order, wanted)


def test_float32_keeps_every_bit_over_its_whole_range(gpu):
    random, run = np.random.default_rng(0), lg.jit(nn.conv1d)
    mantissas = random.uniform(1, 2, (128, 277)) * random.choice([-1, 1], (128, 277))
    x = np.ldexp(mantissas, np.arange(-149, 128)).astype(np.float32)
    identity = np.eye(128, dtype=np.float32)[..., None]
    np.testing.assert_array_equal(np.asarray(run(x, identity)), x)
    for scale in (2.0**100, 2.0**-20):
        with np.errstate(over="ignore"):
            wanted = x * np.float32(scale)
        found = np.asarray(run(x, identity * np.float32(scale)))
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2.0**-148)


def linear_with_gradients(x, w, cotangent):
    y, pull_back = lg.vjp(nn.linear, x, w)
    return y, *pull_back(cotangent)


@pytest.mark.parametrize("special", [1, np.inf])
def test_a_large_float32_matmul_and_its_gradients_are_as_exact_as_numpys(gpu, special):
    x, w, cotangent = drawn([(499, 776), (840, 776), (499, 840)])
    x[7, 500] = special
    found = lg.jit(linear_with_gradients)(x, w, cotangent)
    for result, (a, b) in zip(found, [(x, w.T), (cotangent, w), (cotangent.T, x)], strict=True):
        with np.errstate(invalid="ignore"):
            wanted, usual = a.astype("f8") @ b, a @ b
        result, finite = np.asarray(result), np.isfinite(wanted)
        np.testing.assert_array_equal(result[~finite], wanted[~finite])
        errors = [relative_error(y[finite], wanted[finite]) for y in (result, usual)]
        assert errors[0] <= 1.1 * errors[1]


@pytest.mark.parametrize(
    ("rows", "target", "kernel"),
    [(499, "sm_90", "conv_fprop"), (100, "sm_90", "cublaslt"), (499, "sm_86", "cublaslt")],
)
def test_only_a_large_float32_matmul_on_hopper_is_a_convolution(rows, target, kernel):
    assert kernel_names(nn.linear, lg.Spec((rows, 776)), lg.Spec((840, 776)), target=target) == [
        kernel
    ]


def test_a_transposed_convolution_is_one_kernel_with_its_bias_and_activation():
    def layer(x, w, b):
        return nn.relu(nn.conv_transpose1d(lg.moveaxis(x, -1, 1), w, b, stride=8, padding=4))

    w, b = lg.ones((64, 32, 16), lg.float16), lg.ones(32, lg.float16)
    for target, kernel in (("sm_90", "conv_window"), ("sm_86", "conv_fprop")):
        spec = lg.Spec((8, 4000, 64), lg.float16)
        assert kernel_names(lambda x: layer(x, w, b), spec, target=target) == [kernel]


def test_a_dgrad_whose_stores_would_lie_a_stride_apart_is_transposed_after_it_is_rounded():
    def layer(x):
        return nn.conv_transpose2d(lg.moveaxis(x, -1, 1), w, stride=2)

    w, spec = lg.ones((64, 64, 3, 3), lg.float16), lg.Spec((8, 400, 40, 64), lg.float16)
    dgrad, transpose = lg.jit(layer).compile(spec, target="sm_90").explain().kernels
    assert "cast" in dgrad.ops and transpose.name == "transpose"


@pytest.mark.parametrize("last", [False, True])
def test_a_pointwise_convolution_is_a_gemm_that_reads_its_input_where_it_lies(last):
    function, shapes = case("conv1d", (8, 256, 1000), (512, 256, 1)).values
    function, inputs = in_layout(function, scaled(shapes, np.float16), last)
    assert kernel_names(lambda *xs: function(nn, *xs), *inputs) == ["gemm"]


def gated_depthwise(nn, x, pointwise, depthwise):
    arrays = torch if nn is F else lg
    y = nn.glu(nn.conv1d(arrays.moveaxis(x, -1, 1), pointwise), 1)
    return arrays.moveaxis(nn.conv1d(y, depthwise, groups=128), 1, -1)


def test_a_gate_between_convolutions_is_the_epilogue_of_the_first(compiled_device):
    x, first, second = drawn([(2, 150, 128), (256, 128, 1), (128, 1, 5)], np.float16)
    inputs = x / 4, first / 8, second / 2
    wanted = gated_depthwise(F, *(torch.from_numpy(y).double() for y in inputs))
    run = lg.jit(lambda *xs: gated_depthwise(nn, *xs))
    assert_close(run(*inputs), wanted.half())
    gemm, depthwise = run.compile(*inputs, target="sm_90").explain().kernels
    assert "multiply" in gemm.ops and "multiply" not in depthwise.ops


def residual_units(nn, x, first, second):
    x = nn.conv1d(x, first, padding=1)
    return x + nn.conv1d(nn.leaky_relu(x), second, padding=1)


def test_one_epilogue_stores_a_rounded_result_and_its_activation(compiled_device):
    x, first, second = drawn([(2, 16, 50), (16, 16, 3), (16, 16, 3)], np.float16)
    wanted = residual_units(F, *(torch.from_numpy(y).double() for y in (x, first, second)))
    weights = lg.asarray(first), lg.asarray(second)
    assert_close(lg.jit(lambda x: residual_units(nn, x, *weights))(x), wanted.half())
    names = kernel_names(lambda x: residual_units(nn, x, *weights), x)
    assert names == ["transpose", "conv_fprop", "conv_fprop"]
