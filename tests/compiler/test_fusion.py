"""What shares a kernel, and that sharing one changes no result."""

import numpy as np
import pytest

import legato as lg
from legato.compiler.plan import runs
from tests.support import assert_close, kernel_names, normal

MATRIX, VECTOR = lg.Spec((16384, 4096), lg.float16), lg.Spec((4096,), lg.float16)


@pytest.mark.parametrize("shape", [MATRIX.shape, ("rows", "columns")], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("function", "schedule"),
    [
        (lambda x, w: lg.tanh(x * w + 1)[::-1] * x, "map"),
        (lambda x, w: lg.nn.softmax(x * 2), "row_reduce"),
        (lambda x, w: lg.nn.layer_norm(x, x.shape[1], w, w), "row_reduce"),
        (lambda x, w: (x + w, lg.nn.layer_norm(x + w, x.shape[1])), "row_reduce"),
        (lambda x, w: x.argmax(1), "row_reduce"),
        (lambda x, w: x[:100] - x[:100].mean(0), "column_reduce"),
        (lambda x, w: lg.exp(x.T), "transpose"),
    ],
)
def test_one_kernel_of_the_right_schedule(function, schedule, shape):
    specs = lg.Spec(shape, lg.float16), lg.Spec(shape[1:], lg.float16)
    assert kernel_names(function, *specs) == [schedule]


def test_a_long_reduction_has_two_stages():
    assert kernel_names(lambda x: (x * x).sum(), MATRIX) == ["row_reduce"] * 2
    assert kernel_names(lambda x: x.reshape(-1, 64).sum(0), MATRIX) == ["column_reduce"] * 2


def test_framing_window_and_power_fuse_into_the_fft():
    def power(x, window):
        return abs(lg.fft.rfft(x.reshape(-1, 400) * window)) ** 2

    assert kernel_names(power, lg.Spec([4000]), lg.Spec([400])) == ["fft"]
    assert kernel_names(lambda x: lg.signal.stft(x, 400, 160), lg.Spec(["batch", "samples"])) == [
        "fft"
    ]


def test_what_follows_a_small_product_fuses_into_it():
    def layer(x, w, cache, i):
        return lg.dynamic_update_slice(cache, (x + lg.nn.gelu(lg.nn.linear(x, w, x)))[None], (i, 0))

    square = lg.Spec((4096, 4096), lg.float16)
    names = kernel_names(layer, VECTOR, square, MATRIX, 3, donate_argnames="cache")
    assert names == ["gemv"]


def test_a_library_product_takes_views_bias_and_residual(compiled_device):
    def layer(x, w, b):
        return lg.maximum(x[:, :, 8:] @ w.T + b + x[:, :, :24], 0)

    def plain(x, w, b):
        return x + lg.nn.linear(x, w, b)

    x, w, b = normal(3, 20, 32), normal(24, 24), normal(24)
    assert_close(lg.jit(layer)(x, w, b), np.maximum(x[:, :, 8:] @ w.T + b + x[:, :, :24], 0))
    (kernel,) = lg.jit(plain).compile(x[..., 8:], w, b, target="sm_90").explain().kernels
    assert (kernel.name, kernel.ops) == ("cublaslt", ("matmul", "bias", "residual"))


@pytest.mark.parametrize("dtype", [lg.float32, lg.float16, lg.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(64, 32, 48), (1000, 512, 1024), (33, 35, 37), (16, 4096, 16)])
def test_nan_passes_through_a_relu_after_a_product(compiled_device, dtype, shape):
    x, w = normal(*shape[:2], dtype=dtype), normal(*shape[1:], dtype=dtype)
    x[3, 5] = np.nan
    result = lg.jit(lambda x, w: lg.isnan(lg.nn.relu(x @ w + w[0])).sum(1))(x, w)
    assert result.tolist() == [shape[2] * (row == 3) for row in range(shape[0])]


def test_many_reductions_share_a_kernel(compiled_device):
    def moments(x):
        return sum((x + k).sum(0) for k in range(12))

    x = normal(1000, 64, dtype=np.float64)
    assert_close(lg.jit(moments)(x), moments(x))
    assert kernel_names(moments, x) == ["column_reduce"]


def test_a_transpose_whose_elements_are_then_repeated(compiled_device):
    def upsample(x):
        return lg.broadcast_to(x.T[:, :, None], (64, 32, 8)).reshape(64, 256) * 2

    x = normal(32, 64, dtype=np.float16)
    assert_close(lg.jit(upsample)(x), x.T.repeat(8, 1) * 2)
    assert kernel_names(upsample, x) == ["transpose"]


def test_costly_work_is_stored_rather_than_repeated_and_the_report_says_why():
    function = lg.jit(lambda x, w: x * lg.exp(lg.sin(w)))
    first, _ = function.compile(MATRIX, VECTOR, target="sm_90").explain().kernels
    assert first.ops == ("sin", "exp")
    assert "would be computed" in first.unfused


def test_repeated_dead_and_constant_work_is_removed():
    def function(x):
        lg.exp(x @ x)
        return x @ x + x @ x * lg.sum(lg.asarray([1.0, 2.0]))

    assert kernel_names(function, lg.Spec((64, 64))) == ["cublaslt", "map"]


def test_identical_layers_share_their_kernels(tmp_path, monkeypatch):
    def network(x, weights):
        for w in weights:
            x = lg.nn.softmax(x @ w)
        return x

    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path))
    before = lg.compile_count()
    assert len(kernel_names(network, lg.Spec((64, 64)), [lg.Spec((64, 64))] * 20)) == 40
    assert lg.compile_count() == before + 1


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16, lg.float32], ids=str)
def test_fusing_changes_no_bit(compiled_device, dtype):
    def chain(x, y):
        return lg.maximum(lg.exp(x * y + 0.1) - y, x) / 3 * x - lg.erf(y)

    x, y = normal(1003, dtype=dtype), normal(1003, dtype=dtype, seed=1)
    assert_close(lg.jit(chain)(x, y), chain(lg.asarray(x), lg.asarray(y)), tolerance=0)


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda xp, x: x * 3 + 1, 1500),
        (lambda xp, x: xp.concat([x[1:] + x[:-1], x[:1]]), 40),
        (lambda xp, x: x.reshape(6, 35).T.reshape(10, 21).T.reshape(-1), 40),
        (lambda xp, x: xp.stack([x[n] for n in range(210)][::-1]), 3),
    ],
    ids=["deep", "branching", "shuffled", "wide"],
)
def test_programs_too_large_for_one_kernel_are_split(compiled_device, step, count):
    def repeat(xp, x):
        for _ in range(count):
            x = step(xp, x)
        return x

    x = np.arange(210)
    with np.errstate(over="ignore"):
        assert_close(lg.jit(lambda x: repeat(lg, x))(x), repeat(np, x))


def test_log_mel_and_its_gradients_store_no_spectra():
    def total(x, filters):
        return lg.signal.log_mel(x, filters, 400, 160).sum()

    specs = lg.Spec((64, 480000)), lg.Spec((80, 201))
    report = lg.jit(lg.grad(total, (0, 1))).compile(*specs, target="sm_90").explain()
    names = [kernel.name for kernel in report.kernels if kernel.name.startswith(("mel", "fft"))]
    assert names == ["mel", "mel_to_samples", "mel_to_filters"]
    assert report.arena_bytes < 64 * 3001 * 201 * lg.complex64.itemsize


def test_a_convolution_keeps_its_row_on_the_chip_and_stores_only_what_is_used():
    rows = lg.Spec((1024, 4096))
    names = kernel_names(lambda x, h: lg.signal.fftconvolve(x, h)[:, 5:4096], rows, rows)
    assert names == ["fft", "circular"]


def test_a_slice_of_a_convolution_is_that_part_of_it(compiled_device):
    x, h = normal(3, 100), normal(40)
    wanted = np.stack([np.convolve(row, h, "same") for row in x])[:, 7:50]
    assert_close(lg.jit(lambda x, h: lg.signal.fftconvolve(x, h, "same")[:, 7:50])(x, h), wanted)


@pytest.mark.parametrize("length", [16384, 51865])
def test_a_few_long_rows_are_reduced_in_one_kernel(compiled_device, length):
    x = normal(3, length)
    x[2, -1] = 9

    def f(x):
        return lg.nn.log_softmax(x), x.argmax(-1)

    assert_close(lg.jit(f)(x), lg.jit(f, device="reference")(x))
    assert kernel_names(lg.nn.softmax, x) == ["row_reduce"]


def test_the_small_independent_maps_of_a_loop_share_a_launch(compiled_device):
    def f(a, b, log):
        def step(i, state):
            a, b, log = state
            return a * 2 + b[0, 0], b.mT.reshape(b.shape) - 1, log.at[i].set(a[1])

        return lg.fori_loop(0, 4, step, (a, b, log))

    arrays = normal(5), normal(3, 7), normal(4)
    assert_close(lg.jit(f)(*arrays), lg.jit(f, device="reference")(*arrays))
    kernels = lg.jit(f).compile(*arrays, target="sm_90").explain().kernels
    assert any({"multiply", "subtract"} <= set(kernel.ops) for kernel in kernels)


@pytest.mark.parametrize("batch", [1, 3, lg.Dim("batch", 1, 4)], ids=str)
def test_short_rows_of_one_length_share_a_launch_in_a_loop(compiled_device, batch):
    def step(i, carry):
        q, k, keys, values = carry
        at = lg.arange(q.shape[0]), (i + 2 * lg.arange(q.shape[0])) % 5
        keys = keys.at[at].set(lg.nn.softmax(k), "drop", unique=True)
        values = values.at[at].set(k * 2, "drop", unique=True)
        return lg.nn.softmax(q * 3), k, keys, values

    def f(q, k, keys, values):
        return lg.fori_loop(0, 3, step, (q, k, keys, values))

    rows, dynamic = 3, {}
    if isinstance(batch, int):
        rows = batch
    else:
        dynamic = {name: {0: batch} for name in ("q", "k", "keys", "values")}
    arrays = normal(rows, 4, 16), normal(rows, 2, 16), *normal(2, rows, 5, 2, 16)
    assert_close(lg.jit(f, dynamic=dynamic)(*arrays), lg.jit(f, device="reference")(*arrays))
    kernels = lg.jit(f, dynamic=dynamic).compile(*arrays, target="sm_90").explain().kernels
    assert sum("put" in x.ops or "exp" in x.ops for x in kernels) == 1


def test_reductions_that_check_indices_share_a_launch_and_still_check(compiled_device):
    def f(x, rows):
        picked = x[rows] * 2
        return picked.argmax(1), lg.exp(picked - picked.max(1, keepdims=True)).sum(1) + 1

    x, rows = normal(5, 300), np.array([4, 0])
    assert_close(lg.jit(f)(x, rows), lg.jit(f, device="reference")(x, rows))
    assert kernel_names(f, lg.Spec(x.shape), lg.Spec([2], lg.int64)) == ["row_reduce"]
    with pytest.raises(IndexError):
        lg.jit(f)(x, rows + 1)[1].tolist()


@pytest.mark.parametrize("length", [40, 4000])
def test_a_carry_is_not_overwritten_while_a_map_beside_it_reads_it(compiled_device, length):
    def step(i, carry):
        count, x, places = carry
        late = lg.pad(lg.broadcast_to(count, (length // 2,)), ((length // 2, 0),))
        return count + 1, x + late + i, places + lg.ones(4, lg.int32)[places]

    def f(*carry):
        return lg.fori_loop(0, 4, step, carry)

    arrays = np.zeros(1, np.int64), np.zeros(length, np.int64), np.zeros(3, np.int32)
    assert_close(lg.jit(f)(*arrays), lg.jit(f, device="reference")(*arrays))
    (plan,) = lg.jit(f).compile(*arrays, target="sm_80")._target_plans
    bundles = [run for run in runs(plan.steps) if run.job.bundled]
    assert bundles
    unordered = [run for run in bundles if not run.job.loads_first]
    assert all(b.nbytes == 8 * length for run in unordered for b in run.writes if b in run.reads)


@pytest.mark.parametrize("dims", [64, 256])
def test_a_norm_and_the_rotation_of_all_or_part_of_its_row_are_one_kernel(compiled_device, dims):
    def f(x, weight, positions):
        return lg.nn.rope(lg.nn.rms_norm(x, 256, weight), positions, dims=dims)

    arguments = normal(4, 8, 3, 256), normal(256), np.arange(3, dtype=np.int32)
    assert kernel_names(f, *arguments) == ["row_reduce"]
    assert_close(lg.jit(f)(*arguments), lg.jit(f, device="reference")(*arguments))


@pytest.mark.parametrize(
    ("frames", "dtype"), [(750, np.float16), (1500, lg.bfloat16), (750, np.float32)], ids=str
)
def test_a_large_map_whose_rows_allow_only_short_vectors(compiled_device, frames, dtype):
    def f(x, scale):
        return x * scale, x > scale

    x, scale = normal(3, 511, frames, dtype=dtype), normal(3, 1, frames, dtype=dtype, seed=1)
    assert_close(lg.jit(f, donate_argnames="x")(lg.asarray(x), scale), f(x, scale), 0)
