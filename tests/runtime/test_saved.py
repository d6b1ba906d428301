"""`Program.save` and `lg.load`: what comes back, and what never reaches the compiler."""

import collections
import inspect
import os

import numpy as np
import pytest
import safetensors.numpy

import legato as lg
from legato.backends.cuda.nvrtc import all_sources
from legato.ops.core.definition import REGISTRY
from tests.ops.test_samples import all_samples, dynamic_specs, expected, inputs_of
from tests.support import ROOT, assert_close, normal, run_python

DATA = ROOT / "tests" / "data"
State = collections.namedtuple("State", "total steps")
KERNEL = """
extern "C" __global__ void triple(const float* x, float* y, long long count) {
  if (threadIdx.x < count) y[threadIdx.x] = x[threadIdx.x] * 3;
}
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "program.legato"


def reloaded(path, function, *specs, **options):
    lg.jit(function, **options).compile(*specs).save(path)
    return lg.load(path)


@pytest.mark.parametrize("op", REGISTRY.values(), ids=REGISTRY)
def test_every_op_comes_back_from_a_file(op, path):
    inputs = inputs_of(op, 16)
    with lg.default_device("reference"):
        program = reloaded(path, all_samples(op), dynamic_specs(op))
    assert_close(program(inputs), expected(op, inputs))


def network():
    """It has weights to join, a table, a loop, and a size that depends on data."""
    q, k = (lg.asarray(normal(32, 32, seed=n) / 6) for n in range(2))

    def f(x):
        y = lg.nn.linear(x, q) * lg.nn.linear(x, k) + normal(32)
        y = lg.fori_loop(0, x.shape[0], lambda i, y: lg.tanh(y), y)
        return y, lg.nonzero(x[:, 0] > 0)[0], q.reshape(-1)[:3]

    return lg.jit(f)


def test_a_file_runs_on_any_device_with_the_same_bits_as_before(compiled_device, path):
    program = network().compile(lg.Spec([lg.Dim("n", max=99), 32]))
    program.save(path)
    for x in (normal(n, 32) for n in (0, 3, 40)):
        assert_close(lg.load(path)(x), program(x), tolerance=0)
        assert_close(lg.load(path, device="reference")(x), program(x))
    assert lg.load(path)(x)[0].device == compiled_device


RUN = """
import sys, numpy as np, legato as lg
program = lg.load(sys.argv[1], kernels=sys.argv[2] == "trust")
program.warmup()
program.save(sys.argv[1])
print(program(np.ones((40, 32), np.float32))[1].size, lg.compile_count() > 0)
"""


def test_a_file_runs_without_compiling_on_the_gpu_that_it_was_built_for(gpu, path, tmp_path):
    from legato.runtime.devices import get_device

    target = f"sm_{get_device(gpu).arch}"
    network().compile(lg.Spec([lg.Dim("n", max=99), 32]), target=target).save(path)
    for mode, compiles in (("trust", False), ("trust", False), ("ignore", True)):
        done = run_python("-c", RUN, path, mode, LEGATO_CACHE_DIR=tmp_path, LEGATO_DEVICE=gpu)
        assert done.stdout == f"40 {compiles}\n"


FINGERPRINTS = """
import sys, legato as lg
from legato.runtime.program import Target, _build
program = lg.load(sys.argv[1], device="reference")
_, cubins = _build(program._segments, Target.of(90), program._saved)
print(cubins == program._saved, lg.compile_count())
"""


def test_another_process_needs_exactly_the_kernels_in_a_file(cpu, path, tmp_path):
    network().compile(lg.Spec([lg.Dim("n", max=99), 32]), target="sm_90").save(path)
    done = run_python("-c", FINGERPRINTS, path, LEGATO_CACHE_DIR=tmp_path, PYTHONHASHSEED=7)
    assert done.stdout == "True 0\n"


def test_a_file_is_safetensors_with_each_weight_once_and_no_path(cpu, path):
    w = lg.asarray(normal(4, 6) * 1j)
    flat = w.reshape(-1)
    program = lg.jit(lambda x: (x * w, x * flat)).compile(1.0, target="sm_90")
    program.save(path)
    tensors = safetensors.numpy.load_file(path)
    kinds = {name.partition(".")[0] for name in tensors}
    assert kinds == {"checksum", "kernels", "program", "weights"}
    (weight,) = (x for name, x in tensors.items() if name.startswith("weights"))
    np.testing.assert_array_equal(weight[..., 1], normal(4, 6))
    assert str(ROOT).encode() not in path.read_bytes()
    lg.load(path).save(path)
    assert safetensors.numpy.load_file(path).keys() == tensors.keys()
    program.save(path, kernels=False)
    assert not [name for name in safetensors.numpy.load_file(path) if "kernels" in name]


def test_parameters_nests_numbers_and_donation_are_as_they_were(device, path):
    def step(state, /, chunk, *more, gain, mode="sum", offset=0.0, **named):
        total = state.total + getattr(chunk["x"], mode)() * gain + more[1] + named["z"] + offset
        return collections.OrderedDict(z=State(total, state.steps + 1), a=[None, {2: total}])

    def call(program, state):
        return program(state, {"x": np.ones(5, np.float32)}, 0, 10, gain=2, z=100)

    zero = lg.zeros(())
    f = lg.jit(step, static_argnames="mode", donate_argnames="state")
    f.compile(State(zero, 0), {"x": lg.Spec(["n"])}, 0, 0, gain=1.0, mode="max", z=0).save(path)
    program = lg.load(path)
    result = call(program, State(zero, 6))
    assert lg.tree.map(float, result) == {"z": (112, 7), "a": [None, {2: 112}]}
    assert (type(result), list(result), result["z"].steps.item()) == (
        collections.OrderedDict,
        ["z", "a"],
        7,
    )
    assert type(result["z"]) is State
    with pytest.raises(lg.ArgumentError, match="donated"):
        zero.item()
    assert call(program, State(result["z"].total, 0))["z"].total.item() == 224
    assert list(inspect.signature(program).parameters) == [
        *("state", "chunk", "more", "gain", "offset", "named")
    ]
    assert str(program.inputs["chunk"]["x"].shape[0]) == "n"
    with pytest.raises(lg.DTypeError, match="the program takes the arguments"):
        call(program, (lg.zeros(()), 0))


def test_guards_bounds_and_source_lines_come_back(device, path):
    def f(x, i):
        return lg.signal.whisper_log_mel(x)[i]

    program = reloaded(path, f, lg.Spec([lg.Dim("n", max=999, multiple_of=2)]), 0)
    with pytest.raises(ValueError, match=r"201.*\n.*test_saved.py:\d+, in f"):
        program(normal(200), 0)
    with pytest.raises(lg.ShapeError, match="at most 999 and a multiple of 2"):
        program(normal(1000), 0)
    if device == "reference":
        with pytest.raises(IndexError, match=r"test_saved.py:\d+, in f"):
            program(normal(400), 80).tolist()


def test_a_training_step_with_rules_of_its_own_can_be_saved(cpu, path):
    clipped = lg.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (lg.clip(g, -1, 1),))
    optimizer = lg.optim.adam(0.1)

    def step(w, state):
        gradient = lg.grad(lambda w: (lg.checkpoint(clipped)(w) ** 2).sum())(w)
        updates, state = optimizer.update(gradient, state)
        return lg.optim.apply_updates(w, updates), state

    w = lg.asarray([3.0, 0.1])
    with lg.default_device("reference"):
        arguments = lg.tree.map(np.asarray, (w, optimizer.init(w)))
        assert_close(reloaded(path, step, *arguments)(*arguments), lg.jit(step)(*arguments))


def test_a_kernel_of_ones_own_is_code_and_so_is_ignored_with_the_cubins(compiled_device, path):
    # The kernel differs from the definition, to show which of them ran.
    @lg.extend.custom_op(kernel=lambda x, by: lg.extend.Kernel(KERNEL, "triple", 1, 32, [x.size]))
    def scale(x, by):
        return x * by

    trusted = reloaded(path, lambda x: scale(x, by=2), lg.Spec(["n"]))
    assert trusted(lg.ones(2)).tolist() == [2 if compiled_device == "cpu" else 3] * 2
    assert lg.load(path, kernels=False)(lg.ones(2)).tolist() == [2, 2]


def test_a_failed_save_leaves_the_old_file_and_nothing_else(cpu, path, monkeypatch):
    reloaded(path, lambda x: x, 1)
    before = path.read_bytes()
    with pytest.raises(lg.DTypeError, match="a deque among the arguments or results"):
        reloaded(path, lambda x: collections.deque([x]), 1)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(lg.FileError, match=r"cannot save .*no space left"):
        reloaded(path, lambda x: -x, 1)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_what_is_not_the_files_fault_is_not_blamed_on_it(cpu, path, monkeypatch):
    lg.jit(lambda x: x * 4321, device="reference").compile(1).save(path)
    with pytest.raises(lg.DTypeError, match="kernels must be True or False"):
        lg.load(path, "cpu")
    monkeypatch.setenv("LEGATO_CACHE_MIB", "1.5")
    with pytest.raises(lg.ArgumentError, match=r"^LEGATO_CACHE_MIB.*\n.*test_saved.py"):
        lg.load(path)


def test_a_program_of_format_version_1_runs(device):
    program = lg.load(DATA / "program-v1.legato")
    state, peaks = program(State(lg.asarray([1.0, 2.0]), 3), np.float32([4, -1, 5]), gain=2.0)
    assert (state.total.tolist(), state.steps.item()) == ([17, 34], 6)
    assert peaks["places"].tolist() == [0, 2]


@pytest.mark.parametrize("kept", sorted(DATA.glob("ops-v1*.legato")), ids=lambda path: path.stem)
def test_every_op_of_format_version_1_means_what_it_did(kept):
    with lg.default_device("reference"):
        inputs, wanted = lg.load_arrays(kept.with_suffix(".safetensors"))
        assert_close(lg.load(kept)(inputs), wanted)


def test_each_op_that_a_file_can_hold_is_in_one_of_the_kept_files():
    graphs = [lg.load(path, device="reference")._traced.graph for path in DATA.glob("*.legato")]
    kept = {node.op.name for graph in graphs for node in graph.all_nodes()}
    assert {name for name, op in REGISTRY.items() if not op.transparent} - kept == set()


def test_no_name_that_a_user_chose_reaches_generated_code(cpu, path):
    def sources(name):
        def f(**arrays):
            x, i = arrays[name]
            own = lambda y: lg.nn.softmax(y)[i]  # noqa: E731
            own.__name__ = name
            return {name: lg.extend.custom_op(kernel=lambda y: None)(lambda y: y * 2)(own(x))}

        f.__code__ = f.__code__.replace(co_filename=name, co_name=name)
        f.__name__, arguments = name, {name: (lg.Spec([name, 8]), 0)}
        lg.jit(f).compile(**arguments).save(path)
        program = lg.load(path)
        assert_close(program(**{name: (lg.ones((3, 8)), 2)})[name], np.full(8, 0.25, np.float32))
        (runner,), traced = program._loaded.runners, program._traced
        (plan,) = lg.Program(traced, "cuda", 90)._target_plans
        return set(runner.executable.libraries), all_sources(plan)

    names = ['*/ x; } /* "\\\n#define if(x)', "n0", "self", "é%s{}"]
    assert all(sources(name) == sources("plain") for name in names)
