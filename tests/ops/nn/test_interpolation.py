"""`interpolate`, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.ops.nn.test_pooling import call, check, pytorchs, with_gradient
from tests.support import assert_close, kernel_names, normal


def resize(*args, **options):
    return call("interpolate", *args, **options)


def test_values_and_gradients_are_pytorchs(device):
    line, image, volume = normal(2, 3, 11), normal(1, 2, 7, 9), normal(1, 2, 3, 4, 5)
    check(
        [
            (resize(scale_factor=(2, 1, 3)), volume),
            (resize((10, 4), mode="nearest-exact"), image),
            (resize(scale_factor=1.7, mode="linear", recompute_scale_factor=True), line),
            (resize(scale_factor=(2, 0.6), mode="bilinear"), image),
            (resize((4, 7, 2), mode="trilinear", align_corners=True), volume),
            (resize((12, 5), mode="bicubic"), image),
            (resize((3, 11), mode="bicubic", antialias=True), image),
            (resize(scale_factor=0.4, mode="area"), line),
        ]
    )


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize(("corners", "antialias"), [(False, False), (True, False), (False, True)])
def test_ragged_sizes_are_pytorchs(mode, corners, antialias):
    options = {"mode": mode, "align_corners": corners, "antialias": antialias}
    targets = [{"size": (n, 2)} for n in (1, 5, 23)] + [{"scale_factor": (2.3, 1)}]
    pairs = [*itertools.product((1, 2, 13), targets), (13, {"scale_factor": (0.3, 1)})]
    with lg.default_device("reference"):
        check([(resize(**to, **options), normal(1, 1, n, 2, dtype="f8")) for n, to in pairs], 1e-10)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_picks_pytorchs_elements_at_any_ratio(device, mode):
    program = lg.jit(lambda x, like: lg.nn.interpolate(x, (1, like.shape[0]), mode=mode)).compile(
        lg.Spec((1, 1, 1, "length"), lg.uint8), lg.Spec(("size",), lg.bool)
    )
    # Rounding decides among these: exact ratios would pick other elements.
    for length, size in itertools.product((1, 2, 14, 26, 30, 46), (1, 22, 23, 41, 46, 82, 94)):
        x = np.arange(length, dtype=np.uint8).reshape(1, 1, 1, -1)
        wanted = F.interpolate(torch.tensor(x).float(), (1, size), mode=mode).byte()
        assert_close(program(x, np.zeros(size, bool)), wanted)


def test_one_program_serves_any_batch_and_length(device):
    functions = [
        resize(scale_factor=3),
        resize(scale_factor=2.5),
        resize(6, mode="linear", align_corners=True),
        lambda nn, x: nn.interpolate(x, 2 * x.shape[2] + 1, mode="linear"),
    ]
    program = lg.jit(lambda x: [with_gradient(f, x) for f in functions]).compile(
        lg.Spec(("batch", 2, "length"), lg.float32)
    )
    for batch, length in ((2, 1), (1, 8), (3, 37), (0, 5)):
        x = normal(batch, 2, length)
        assert_close(program(x), [pytorchs(f, x) for f in functions])
    with pytest.raises(lg.Error, match="sizes must be at least 1"):
        program(normal(1, 2, 0))


@pytest.mark.parametrize("scale", [0.29, 0.7, 1 / 3, 1.15, 22050 / 16000, np.pi])
def test_a_dynamic_length_is_scaled_with_pythons_rounding(scale):
    def length(x):
        return lg.asarray(lg.nn.interpolate(x, scale_factor=scale).shape[2])

    program = lg.jit(length, device="reference").compile(lg.Spec((0, 1, "n"), lg.float32))
    for n in (7, 30, 90, 100, 170, 180, 200, 300, 800, 960, 16000):
        assert program(np.zeros((0, 1, n), np.float32)).item() == int(n * scale)


def test_the_gradient_misses_nothing_where_float32_positions_are_coarse(compiled_device):
    gradient = lg.jit(lg.grad(lambda x: lg.nn.interpolate(x, 9_000_001).sum()))
    assert np.asarray(gradient(lg.zeros((1, 1, 7_000_003)))).sum(dtype="f8") == 9_000_001


def test_nearest_by_a_whole_factor_is_a_view():
    x = lg.Spec(("batch", 8, "length"), lg.float16)
    for function in (resize(scale_factor=4.0), lambda nn, x: nn.interpolate(x, 4 * x.shape[2])):
        program = lg.jit(lambda x, f=function: -f(lg.nn, x)).compile(x, target="sm_90")
        assert [kernel.ops for kernel in program.explain().kernels] == [("negative",)]


def test_neither_derivative_sorts():
    def loss(x):
        return (lg.nn.interpolate(x, 50, mode="linear") ** 2).sum()

    names = kernel_names(lg.grad(lambda x: (lg.grad(loss)(x) ** 2).sum()), normal(2, 3, 40))
    assert not any("sort" in name for name in names)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (resize(), "either size or scale_factor"),
        (resize(4, 2.0), "either size or scale_factor"),
        (resize((4, 4)), "size takes one size or 1"),
        (resize(2.5), "must be an integer"),
        (resize(scale_factor=0.1), r"\[5\] goes to \[0\]"),
        (resize(scale_factor=float("nan")), "one positive number"),
        (resize(4, mode="cubic"), "mode is one of"),
        (resize(4, mode="bilinear"), "must have 4 axes"),
        (resize(4, align_corners=False), "align_corners has no meaning"),
        (resize(4, recompute_scale_factor=True), "recompute_scale_factor has no meaning"),
        (resize(4, mode="linear", antialias=True), "antialias needs"),
    ],
)
def test_bad_arguments_are_named(function, message):
    with pytest.raises(lg.Error, match=message):
        function(lg.nn, normal(2, 4, 5))


def test_a_dynamic_length_scales_as_in_pytorch_by_a_factor_just_under_a_fraction(device):
    scale = 0.7 - 0.4
    resize = lg.jit(lambda x: lg.nn.interpolate(x, scale_factor=scale), dynamic={"x": {2: "n"}})
    for length in (10, 11, 30):
        expected = torch.nn.functional.interpolate(torch.ones(1, 1, length), scale_factor=scale)
        assert resize(lg.ones((1, 1, length))).shape == expected.shape
