"""What other models of GPU, MIG slices and vGPUs are given: compiled here, and run on any GPU."""

from dataclasses import replace

import numpy as np
import pytest

import legato as lg
from legato.backends.cuda.backend import CudaBackend
from legato.backends.cuda.nvrtc import largest_cluster, variants
from legato.backends.cuda.target import Target
from legato.compiler.fusion.tasks import LibraryGemm
from legato.compiler.pipeline import build_plan
from legato.compiler.plan import runs
from legato.runtime.devices import get_device
from tests.ops.test_samples import OPS, all_samples, expected, inputs_of
from tests.support import assert_close, normal

MIB = 1 << 20


def plan_of(function, *args, backend):
    graph = lg.jit(function, device="reference").compile(*args)._traced.graph
    return build_plan(graph, backend)


@OPS
@pytest.mark.parametrize("arch", [75, 80, 86, 89, 90, 100, 120])
@pytest.mark.sampled(41)
def test_the_samples_compile_within_each_models_limits(op, arch):
    program = lg.jit(all_samples(op)).compile(inputs_of(op), target=f"sm_{arch}")
    target = Target.of(arch)
    assert program.explain().kernels
    for variant in (x for plan in program._target_plans for x in variants(plan)):
        assert variant.shared_bytes <= target.smem_per_block
        assert variant.cluster <= target.max_cluster


@pytest.mark.gpu
@OPS
@pytest.mark.parametrize("arch", [75, 86, 100, 120])
def test_each_models_plans_agree_with_the_reference(op, arch):
    from legato.backends.cuda.driver.api import cu, ok
    from legato.backends.cuda.driver.context import function_of
    from tests.backends.cuda.stand_ins import stand_in

    inputs = inputs_of(op)
    program = lg.jit(all_samples(op), device=stand_in(arch)).compile(inputs)
    assert_close(program(inputs), expected(op, inputs))

    # The GPU at hand may have more shared memory than that model.
    static = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
    for executable in (runner.executable for runner in program._loaded.runners):
        for variant in variants(executable.plan):
            if module := executable.kernels.modules.get(variant.source):
                declared = ok(cu.cuFuncGetAttribute(static, function_of(module, variant.name)))
                assert declared + variant.shared_bytes <= Target.of(arch).smem_per_block


@pytest.mark.parametrize(
    ("arch", "features"),
    [
        (75, set()),
        (86, {"cp_async"}),
        (89, {"cp_async", "fp8"}),
        (90, {"cp_async", "fp8", "tma", "pdl", "wgmma"}),
        (120, {"cp_async", "fp8", "tma", "pdl"}),
    ],
)
def test_a_target_has_its_architectures_features(arch, features):
    flags = {name: x for name, x in vars(Target.of(arch)).items() if name.startswith("has_")}
    of_the_driver = {"virtual_memory", "cooperative_launch"}
    assert {name[4:] for name, x in flags.items() if x} == features | of_the_driver


def test_a_launch_beyond_the_targets_limits_is_refused_when_compiling():
    backend = CudaBackend(replace(Target.of(90), smem_per_block=16384))
    with pytest.raises(lg.CompileError, match=r"bitonic_sort needs 32768 bytes .* sm_90 has 16384"):
        plan_of(lg.sort, lg.Spec([4096]), backend=backend)


@pytest.mark.parametrize(
    ("arch", "heads", "head_dim", "value_dim"), [(75, 4, 512, 512), (86, 16, 64, 256)]
)
def test_decoding_with_wide_values_fits_a_small_shared_memory(arch, heads, head_dim, value_dim):
    shapes = (2, heads, 1, head_dim), (2, 1, 900, head_dim), (2, 1, 900, value_dim)
    specs = (lg.Spec(shape, lg.float16) for shape in shapes)
    plan = plan_of(lg.nn.attention, *specs, backend=CudaBackend(Target.of(arch)))
    launches = [x for x in variants(plan) if x.name == "decode_attention"]
    assert launches and all(x.shared_bytes <= Target.of(arch).smem_per_block for x in launches)


def clustered(row, q, k, image, filters):
    """A long reduction, split-KV attention and a split-K convolution."""
    return lg.nn.softmax(row), lg.nn.attention(q, k, k), lg.nn.conv2d(image, filters, padding=1)


CLUSTERED = [
    normal(1, 60_000),
    normal(1, 2, 1, 64, dtype=np.float16),
    normal(1, 2, 6000, 64, dtype=np.float16),
    normal(1, 384, 7, 7, dtype=np.float16),
    normal(64, 384, 3, 3, dtype=np.float16),
]


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_a_plan_keeps_to_the_largest_cluster(size):
    assert (
        largest_cluster(
            plan_of(clustered, *CLUSTERED, backend=CudaBackend(Target.of(90, max_cluster=size)))
        )
        == size
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("reported", "used"), [(1, 1), (3, 2), (7, 4), (16, 8)])
def test_a_mig_slice_gets_the_clusters_that_the_driver_reports(reported, used):
    from tests.backends.cuda.stand_ins import stand_in

    program = lg.jit(clustered, device=stand_in(90, reported)).compile(*CLUSTERED)
    assert_close(program(*CLUSTERED), lg.jit(clustered, device="reference")(*CLUSTERED))
    assert largest_cluster(program._loaded.runners[0].executable.plan) == used


DECODING = normal(1, 16, 1, 64, dtype=np.float16), normal(1, 16, 6000, 64, dtype=np.float16)


def decode_step(q, k):
    return lg.nn.attention(q, k, k, kv_length=5000)


@pytest.mark.parametrize(("sm_count", "splits"), [(132, 8), (32, 4), (24, 2), (8, 1)])
def test_split_kv_goes_only_as_far_as_there_are_sms_for(sm_count, splits):
    backend = CudaBackend(Target.of(90, sm_count))
    assert largest_cluster(plan_of(decode_step, *DECODING, backend=backend)) == splits


@pytest.mark.gpu
def test_a_saved_program_needs_no_compile_on_another_card_of_its_architecture(
    tmp_path, monkeypatch
):
    from tests.backends.cuda.stand_ins import stand_in

    program = lg.jit(decode_step, device=stand_in(90, sm_count=16)).compile(*DECODING)
    wanted = np.asarray(program(*DECODING))
    assert_close(wanted, lg.jit(decode_step, device="reference")(*DECODING))
    program.save(tmp_path / "a.legato")
    monkeypatch.setenv("LEGATO_CACHE_DIR", str(tmp_path))
    before = lg.compile_count()
    same, other = (
        lg.load(tmp_path / "a.legato", device=stand_in(90, sm_count=n)) for n in (16, 32)
    )
    np.testing.assert_array_equal(same(*DECODING), wanted)
    assert_close(other(*DECODING), wanted)
    assert lg.compile_count() == before


@pytest.mark.parametrize(
    ("dtype", "size", "target", "reason"),
    [
        (lg.float32, 256, "sm_90", "attention takes head sizes up to 128"),
        (lg.float16, 64, "sm_75", "attention needs sm_80"),
        (lg.float16, 300, "sm_90", "attention takes head sizes up to 256"),
    ],
)
def test_explain_says_why_an_op_got_no_tuned_kernel(dtype, size, target, reason):
    spec = lg.Spec((1, 2, 32, size), dtype)
    report = lg.jit(decode_step).compile(spec, spec, target=target).explain()
    (line,) = report.declined
    assert line.startswith("attention at test_other_gpus.py:") and line in str(report)
    assert reason in line and "decode_attention takes up to 4 queries" in line


def test_explain_has_no_such_line_for_an_op_that_got_its_kernel():
    assert lg.jit(decode_step).compile(*DECODING, target="sm_90").explain().declined == ()


def test_a_whole_gpu_gets_the_largest_portable_cluster(gpu):
    plan = lg.jit(clustered).compile(*CLUSTERED)._loaded.runners[0].executable.plan
    assert largest_cluster(plan) == (8 if get_device(gpu).arch >= 90 else 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function", ["cuMemGetAllocationGranularity", "cuMemAddressReserve", "cuMemCreate"]
)
def test_without_virtual_memory_programs_outlive_the_arenas_moves(function):
    from legato.backends.cuda.driver.memory.arena import PlainArena
    from tests.backends.cuda.stand_ins import refusing

    def f(x):
        y = x @ x.T
        return (y @ y).sum(0) + (y @ x)[:, 0]

    name = refusing(function)
    assert isinstance(get_device(name).context.arena, PlainArena)
    assert not get_device(name).context.target.has_virtual_memory
    looped = lg.jit(lambda x: lg.fori_loop(0, 2, lambda _, y: y + f(x), x[:, 0]), device=name)
    grown = lg.jit(f, dynamic={"x": {0: "n"}}, device=name)
    small, found = np.sign(normal(32, 2)), []
    for rows in (40, 300, 1000, 40):
        x = np.sign(normal(rows, 2))
        # Nothing is read until the end, so the arena moves with calls still queued.
        found += [(grown(x), f(x)), (looped(small), small[:, 0] + 2 * f(small))]
    for result, wanted in found:
        np.testing.assert_array_equal(result, wanted)
    assert 4 * MIB < lg.memory_stats(name)["arena_bytes"] < 16 * MIB
    assert grown.compile(small).profile(np.sign(normal(2000, 2))).kernels

    with pytest.raises(lg.OutOfMemoryError):
        lg.zeros(1 << 40, lg.uint8, device=name)
    assert lg.memory_stats(name)["arena_bytes"] == 0
    np.testing.assert_array_equal(grown(small), f(small))


def batch_strides(function, *shapes, arch):
    plan = plan_of(function, *map(lg.Spec, shapes), backend=CudaBackend(Target.of(arch)))
    (call,) = (run.call.call for run in runs(plan.steps) if isinstance(run.call, LibraryGemm))
    return call.a.batch_stride, call.b.batch_stride


@pytest.mark.parametrize(
    ("function", "shapes", "in_place", "apart"),
    [
        (lg.matmul, [(32, 64), (5, 64, 48)], (0, 3072), (2048, 3072)),
        (
            lambda a, b: a.transpose(1, 0, 2) @ b,
            [(32, 5, 64), (5, 64, 48)],
            (64, 3072),
            (2048, 3072),
        ),
        (lambda a, b: a[:, :32] @ b, [(5, 40, 64), (5, 64, 48)], (2560, 3072), (2560, 3072)),
        (lg.matmul, [(512, 512), (5, 512, 48)], (0, 24576), (0, 24576)),
    ],
    ids=["broadcast", "heads", "sliced", "large"],
)
def test_sm_120_gives_cublas_no_small_matrices_that_overlap(function, shapes, in_place, apart):
    """NVIDIA's bug 6040940."""
    assert batch_strides(function, *shapes, arch=90) == in_place
    assert batch_strides(function, *shapes, arch=120) == apart


@pytest.mark.parametrize(
    ("arch", "dtypes"), [(None, ()), (75, (lg.float16,)), (80, (lg.bfloat16, lg.float16))]
)
def test_the_fast_dtypes_are_those_of_the_tensor_cores(cpu, monkeypatch, arch, dtypes):
    monkeypatch.setattr(get_device("cpu"), "arch", arch)
    assert lg.extend.fast_dtypes() == dtypes
