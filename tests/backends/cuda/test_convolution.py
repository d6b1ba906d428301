"""Convolutions, their transposes and their patches, against PyTorch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from legato.ops.nn.conv.conv_nhwc import conv_wgrad_p
from legato.ops.nn.conv.convolution import conv_p
from tests.support import assert_close, kernel_names, normal

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def case(name, x, w, **options):
    """A function of `lg.nn` or PyTorch's and of arrays, and the shapes of input, weight, bias."""
    outputs = w[1] * options.get("groups", 1) if "transpose" in name else w[0]
    return pytest.param(
        lambda nn, *arrays: getattr(nn, name)(*arrays, **options),
        [x, w, (outputs,)],
        id="-".join(map(str, (name, x, w, *options.values()))).replace(" ", ""),
    )


def drawn(shapes, dtype=np.float32):
    return [normal(*shape, dtype=dtype, seed=n) for n, shape in enumerate(shapes)]


def with_gradients(function):
    """The result, and the gradients of half its squared norm."""

    def run(*inputs):
        result, pullback = lg.vjp(lambda *xs: function(lg.nn, *xs), *inputs)
        return [result, *pullback(result)]

    return run


def check(function, inputs, run=None):
    """`with_gradients(function)` against PyTorch's double precision on the same values."""
    dtype = inputs[0].dtype
    wide = np.complex128 if dtype.kind == "c" else np.float64
    tensors = [torch.from_numpy(x.astype(wide)).requires_grad_() for x in inputs]
    result = function(F, *tensors)
    rounded = result.detach().numpy().astype(dtype)
    gradients = torch.autograd.grad(result, tensors, torch.from_numpy(rounded.astype(wide)))
    wanted = [rounded, *(g.resolve_conj().numpy().astype(dtype) for g in gradients)]
    assert_close((run or lg.jit(with_gradients(function)))(*inputs), wanted)


def compiled_for(function, *shapes, **options):
    return lg.jit(with_gradients(function), **options).compile(*map(lg.Spec, shapes))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        case("conv1d", (2, 4, 19), (6, 2, 3), stride=2, padding=3, dilation=2, groups=2),
        case("conv1d", (4, 19), (6, 4, 4), padding="same", dilation=3),
        case("conv1d", (3, 10, 701), (18, 5, 3), padding=4, groups=2),
        case("conv2d", (2, 3, 13, 10), (5, 3, 7, 3), stride=(2, 3), padding=(3, 0)),
        case("conv2d", (2, 6, 8, 7), (18, 3, 1, 1), stride=2, padding="valid", groups=2),
        case("conv2d", (2, 5, 9, 8), (10, 1, 3, 3), stride=2, padding=1, groups=5),
        case("conv3d", (2, 3, 5, 6, 7), (4, 3, 2, 3, 2), stride=(1, 2, 3), dilation=(2, 1, 1)),
        case("conv_transpose1d", (4, 9), (4, 3, 8), stride=4, padding=9),
        case("conv_transpose1d", (2, 4, 9), (4, 1, 3), output_padding=2, groups=4, dilation=3),
        case("conv_transpose2d", (2, 6, 5, 4), (6, 4, 3, 2), stride=3, output_padding=2, groups=2),
        case("conv_transpose3d", (3, 3, 4, 2), (3, 2, 2, 3, 1), stride=2, dilation=(1, 3, 2)),
    ],
)
def test_values_and_gradients_are_pytorchs(device, function, shapes):
    check(function, drawn(shapes))


@pytest.mark.parametrize("transposed", [False, True])
def test_each_way_that_kernel_stride_and_padding_can_meet(transposed):
    rng = np.random.default_rng(0)
    for _ in range(60):
        taps, stride, dilation = rng.integers(1, 5, 3).tolist()
        padding, extra = int(rng.integers(6)), int(rng.integers(max(stride, dilation)))
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 2}
        name = "conv_transpose1d" if transposed else "conv1d"
        options |= {"output_padding": extra} if transposed else {}
        x = (2, 4, int(rng.integers(13, 17)))
        function, shapes = case(name, x, (4, 2, taps), **options).values
        first = (2, 4, "length") if rng.integers(2) else x
        check(
            function, drawn(shapes), compiled_for(function, first, *shapes[1:], device="reference")
        )


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        case("conv2d", ("n", 3, "h", "w"), (5, 3, 3, 2), stride=(2, 3), padding=(1, 0)),
        case("conv1d", ("n", 4, "w"), (4, 1, 3), stride=2, groups=4),
        case("conv_transpose1d", ("n", 4, "w"), (4, 3, 5), stride=2, padding=2, output_padding=1),
        case("conv1d", ("n", 2, 20), (3, 2, "w"), stride=3, padding=2),
    ],
)
def test_one_program_serves_every_batch_and_length(device, function, shapes):
    program = compiled_for(function, *shapes)
    for n, h, w in [(2, 5, 9), (3, 6, 10), (1, 1, 11), (70, 4, 3), (0, 5, 8)]:
        sizes = {"n": n, "h": h, "w": w}
        check(function, drawn([[sizes.get(s, s) for s in shape] for shape in shapes]), program)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        case("conv2d", (4, 9, 8), (6, 4, 3, 3), stride=2, padding=1),
        case("conv_transpose1d", (4, 9), (4, 3, 4), stride=2, groups=2),
    ],
)
@pytest.mark.parametrize("batch", [3, 0])
def test_values_and_gradients_outside_jit(device, function, shapes, batch):
    inputs = drawn([(batch, *shapes[0]), *shapes[1:]])
    check(function, inputs, lambda *xs: with_gradients(function)(*map(lg.asarray, xs)))


@pytest.mark.parametrize("groups", [1, 2])
def test_complex_gradients_are_pytorchs(device, groups):
    function, shapes = case(
        "conv1d", (2, 4, 9), (4, 4 // groups, 3), stride=2, groups=groups
    ).values
    check(function, [x + 1j * np.flip(x) for x in drawn(shapes)])


def swept(seed):
    rng = np.random.default_rng(seed)
    rank, transposed = int(rng.choice([1, 2, 2, 2, 3])), seed % 4 == 3
    groups = int(rng.choice([1, 1, 1, 2, 3]))
    inputs, outputs = rng.choice([1, 3, 8, 20, 64, 130], 2).tolist()
    if seed % 10 == 9:
        groups, inputs, outputs = max(inputs, 3), 1, int(rng.integers(1, 3))
    kernel = rng.choice([1, 2, 3, 3, 5, 7][: 8 - 2 * rank + 1], rank)
    stride, dilation = rng.choice([1, 1, 2, 3], rank), rng.choice([1, 1, 1, 2], rank)
    padding = rng.integers(0, kernel // 2 + 2)
    space = dilation * (kernel - 1) + 2 + rng.integers(1, [300, 24, 6][rank - 1], rank)
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    options |= {"output_padding": rng.integers(stride)} if transposed else {}
    channels = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    return case(
        f"conv{'_transpose' * transposed}{rank}d",
        (int(rng.integers(1, 5)), inputs * groups, *space.tolist()),
        (*channels, *kernel.tolist()),
        groups=groups,
        **{name: tuple(value.tolist()) for name, value in options.items()},
    )


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [
        pytest.param(*swept(seed).values, dtype, id=f"{swept(seed).id}-{dtype}")
        for seed, dtype in enumerate([lg.float16, lg.bfloat16, lg.float32] * 14)
    ],
)
def test_a_sweep_of_shapes_and_dtypes(any_gpu, function, shapes, dtype):
    x, w, b = drawn(shapes)
    # Results near 1 keep the gradients within the range of float16.
    check(function, [y.astype(dtype) for y in (x, w / np.sqrt(w[0].size), b)])


@pytest.mark.parametrize(
    ("batch", "channels", "filters", "side", "dtype"),
    [
        (15, 72, 256, 29, lg.float16),
        (15, 16, 120, 29, lg.bfloat16),
        (15, 24, 50, 29, lg.float16),
        (15, 12, 20, 29, lg.float32),
        (1, 520, 70, 7, lg.float16),
        (1, 130, 33, 9, lg.float32),
    ],
)
def test_each_size_of_tile_and_split_of_the_channels(
    any_gpu, batch, channels, filters, side, dtype
):
    x, w, b = drawn([(batch, channels, side, side), (filters, channels, 3, 3), (filters,)])
    arrays = [y.astype(dtype) for y in (x, w / np.sqrt(w[0].size), b)]
    check(lambda nn, x, w, b: nn.conv2d(x, w, b, padding=1), arrays)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_im2col_of_a_large_image_passes_through_tiles(compiled_device, dtype):
    x, options = normal(3, 12, 21, 37, dtype=dtype), {"kernel_size": (3, 2), "padding": (1, 2)}
    wanted = F.unfold(torch.from_numpy(x), **options).mT.flatten(0, 1)
    for dynamic in (None, {"x": {0: "n", 3: "w"}}):
        assert_close(lg.jit(lambda x: lg.nn.im2col(x, **options), dynamic=dynamic)(x), wanted, 0)
    assert kernel_names(lambda x: lg.nn.im2col(x, **options), x) == ["transpose"]


@pytest.mark.parametrize(
    ("taps", "stride", "dilation"), [(3, 2, 1), (2, 2, 3), (5, 6, 4), (2, 5, 1)]
)
def test_an_infinity_reaches_only_the_results_that_it_has_taps_in(device, taps, stride, dilation):
    x, w = np.float32([[[1, np.inf, 1, 1]]]), np.ones((1, 1, taps), np.float32)
    options = {"stride": stride, "dilation": dilation}
    wanted = F.conv_transpose1d(
        torch.from_numpy(x).double(), torch.from_numpy(w).double(), **options
    )
    assert_close(lg.nn.conv_transpose1d(x, w, **options), wanted.float(), 0)


def test_an_empty_axis_that_is_padded_has_an_empty_gradient(device):
    f = lg.grad(lambda x: lg.nn.conv1d(x, np.ones((8, 8, 3), np.float32), padding=2).sum())
    for dynamic in (None, {"args": {2: "n"}}):
        assert lg.jit(lambda args: f(args), dynamic=dynamic)(normal(1, 8, 0)).shape == (1, 8, 0)


def test_tf32_is_used_when_asked_for(gpu):
    x, w = normal(2, 40, 300), normal(50, 40, 3)
    with lg.matmul_precision("tf32"):
        found = lg.nn.conv1d(x, w)
    wanted = F.conv1d(torch.from_numpy(x), torch.from_numpy(w))
    assert_close(found, wanted, 1e-3)
    assert np.abs(np.asarray(found) - wanted.numpy()).max() > 1e-3


def test_each_piece_of_the_filters_gradient_sums_its_own_rows(device):
    x, cotangent = normal(3, 50, 4), normal(3, 50, 9)
    window = {"kernel": (3,), "stride": (1,), "padding": ((1, 1),), "dilation": (1,)}
    run = lg.jit(lambda *xs: conv_wgrad_p(*xs, **window, groups=1, pieces=4, tf32=False))
    padded = np.pad(x, ((0, 0), (1, 1), (0, 0)))
    rows = np.stack([padded[:, k : k + 50] for k in range(3)], 2).reshape(150, 3, 4)
    terms = cotangent.reshape(150, 9, 1, 1) * rows[:, None]
    assert_close(run(x, cotangent), np.stack([terms[64 * p :][:64].sum(0) for p in range(4)]))


def test_a_float32_bias_is_added_before_a_half_result_is_rounded(device):
    x, w = np.full((1, 2, 3), 1024, np.float16), np.ones((1, 2, 1), np.float16)
    window = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,)}
    run = lg.jit(lambda *xs: conv_p(*xs, **window, groups=1, tf32=False))
    assert_close(run(x, w, np.float32([-2047.75])), np.full((1, 1, 3), 0.25, np.float16), 0)


def test_float32_convolutions_never_use_tf32(device):
    x, ones = np.full((256, 256), 1 + 2**-12, np.float32), np.ones((256, 256, 1), np.float32)
    assert np.all(np.asarray(lg.nn.conv1d(x, ones)) == 256.0625)


def test_a_convolution_with_more_groups_than_a_grid_axis_allows(device):
    taps = np.repeat(np.arange(65537, dtype=np.float32), 3).reshape(-1, 1, 3)
    result = lg.nn.conv1d(np.ones((1, 65537, 4), np.float32), taps, groups=65537)
    assert_close(result, np.repeat(taps.sum(-1), 2, 1)[None], tolerance=0)


def test_a_depthwise_convolution_and_its_gradients_store_no_columns():
    function, shapes = case("conv2d", (8, 32, 56, 56), (32, 1, 3, 3), padding=1, groups=32).values
    program = lg.jit(with_gradients(function)).compile(*map(lg.Spec, shapes), target="sm_90")
    assert program.explain().arena_bytes < 3 * lg.float32.itemsize * np.prod(shapes[0])


@pytest.mark.parametrize(
    ("name", "shapes", "options", "message"),
    [
        ("conv2d", [(1, 3, 5, 5), (4, 2, 3, 3)], {}, "has 3 channels but the weight expects 2"),
        ("conv2d", [(1, 4, 5, 5), (3, 2, 3, 3)], {"groups": 2}, "3 filters do not split into 2"),
        ("conv2d", [(1, 2, 5, 2), (4, 2, 3, 3)], {}, "spans 3 but the padded input has only 2"),
        ("conv2d", [(2, 5, 5), (4, 2, 3, 3), (3,)], {}, r"the bias must have shape \[4\]"),
        ("conv2d", [(2, 5, 5), (4, 2, 3, 3)], {"padding": "same", "stride": (1, 2)}, "stride of 1"),
        ("conv2d", [(2, 5, 5), (4, 2, 3, 3)], {"stride": (1, 1, 1)}, "one integer or 2"),
        ("conv3d", [(2, 5, 5), (4, 2, 3, 3, 3)], {}, "the input must have 4 or 5 axes"),
        ("conv1d", [(2, 5), (4, 2, 0)], {}, "the kernel is empty"),
        ("conv_transpose1d", [(2, 5), (4, 2, 3)], {}, "has 2 channels but the weight expects 4"),
        ("conv_transpose1d", [(4, 5), (4, 2, 3)], {"output_padding": 1}, "less than the stride"),
        ("conv_transpose1d", [(4, 2), (4, 2, 3)], {"padding": 2}, "a result of length 0"),
        ("im2col", [(1, 3, 5, 6)], {"kernel_size": 7}, "kernel spans 7"),
        ("col2im", [(4, 9)], {"input_shape": (1, 1, 2, 4), "kernel_size": 3}, "kernel spans 3"),
        ("col2im", [(4, 8)], {"input_shape": (1, 1, 4, 4), "kernel_size": 3}, r"shape \[4, 9\]"),
    ],
)
def test_an_error_names_the_function_and_the_sizes(cpu, name, shapes, options, message):
    with pytest.raises(ValueError, match=f"{name}: .*{message}"):
        getattr(lg.nn, name)(*drawn(shapes), **options)


WINDOWS = pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (2, 3), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)},
        {"kernel_size": (1, 9), "stride": (3, 1), "padding": (0, 3)},
    ],
)


@WINDOWS
def test_im2col_is_unfold_transposed_for_any_batch(device, options):
    def rows(nn, x):
        return F.unfold(x, **options).mT.flatten(0, 1) if nn is F else nn.im2col(x, **options)

    program = compiled_for(rows, ("n", 3, 5, 6))
    for batch in (2, 0):
        check(rows, [normal(batch, 3, 5, 6)], program)


@WINDOWS
def test_col2im_is_fold_for_any_batch(device, options):
    size, count = F.unfold(torch.zeros(3, 5, 6), **options).shape

    def image(nn, x):
        if nn is F:
            return F.fold(x.mT, (5, 6), **options)
        return nn.col2im(x.reshape(-1, size), (x.shape[0], 3, 5, 6), **options)

    program = compiled_for(image, ("n", count, size))
    for batch in (2, 0):
        check(image, [normal(batch, count, size)], program)


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (7, 2)])
def test_col2im_gathers_in_two_kernels_at_most(size, stride):
    def image(cols):
        return lg.nn.col2im(cols, (8, 16, 56, 56), size, stride, size // 2)

    assert len(kernel_names(image, lg.Spec((8 * (56 // stride) ** 2, 16 * size**2)))) <= 2
