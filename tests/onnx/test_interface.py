"""Files, errors, sessions and commands for ONNX models."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import legato as lg
import legato.onnx
from legato.onnx.importer.registry import OPS
from tests.onnx import table
from tests.onnx.support import assert_same, ints, model_of, peer
from tests.support import ROOT, assert_close, normal

W, X = normal(4, 300), normal(2, 4)


def small():
    model = model_of(
        """g (float[rows, 4] x, int64[1] axis) => (float[rows, 300] y, float[?, ?] z) {
            y = MatMul(x, w)   z = ReduceSum(y, axis)
        }""",
        w=W,
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = "input.1"
    model.graph.node[0].name = "/dense/MatMul"
    return model


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "small.onnx"
    onnx.save(small(), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def one_line(error, match, function, *args, **kwargs):
    with pytest.raises(error, match=match) as caught:
        function(*args, **kwargs)
    assert isinstance(caught.value, lg.Error)
    assert "\n" not in caught.value.message


def test_a_model_is_part_of_a_jitted_function_whatever_that_calls_its_sizes(device, path):
    model = legato.onnx.load(path)
    doubled = lg.jit(lambda x: model(2 * x, [1])[1] + 1, dynamic={"x": {0: "clips"}})
    for x in (X, X[:1]):
        assert_close(doubled(x), 2 * (x @ W).sum(1, keepdims=True) + 1, 1e-4)


def test_inside_jit_an_input_from_the_host_is_not_narrowed_as_a_weight(cpu):
    text = """g (float[2, 4] x, float[2, 300] b) => (float[2, 300] y) {
        h = MatMul(x, w)   y = Add(h, b)
    }"""
    model, large = legato.onnx.load(model_of(text, w=W), dtype=lg.float16), normal(2, 300) * 1e6
    assert_close(lg.jit(lambda x: model(x, large))(0 * X), large, 1e-6)


def test_inside_jit_a_branch_may_depend_on_a_traced_input(cpu):
    text = """g (float[2, 4] x, bool c) => (float[2, 4] y) { y = If(c) <
        then_branch = a () => (float[2, 4] p) { p = Neg(x) },
        else_branch = b () => (float[2, 4] q) { q = Identity(x) }> }"""
    model = legato.onnx.load(model_of(text))
    negative = lg.jit(lambda x: model(x, x.sum() > 0))
    for x in (abs(X), -abs(X)):
        assert_close(negative(x), -abs(X), 0)


def test_inside_jit_an_axis_must_be_a_constant_and_nothing_random(path):
    model = legato.onnx.load(path)
    one_line(lg.CompileError, "depends on data", lg.jit(lambda x, y: model(x, y)), X, ints(1))
    noise = legato.onnx.load(
        model_of("g (float[2, 4] x) => (float[2, 4] y) { y = RandomNormalLike(x) }")
    )
    one_line(lg.TraceError, "random numbers", lg.jit(lambda x: noise(x)), X)


def test_a_model_is_called_by_position_or_name_and_its_program_keeps_the_names(device, path):
    model = legato.onnx.load(path)
    wanted = X @ W, (X @ W).sum(1, keepdims=True)
    assert_close(model(X, [1]), wanted, 1e-4)
    assert_close(model(axis=np.array([1]), **{"input.1": lg.asarray(X)}), wanted, 1e-4)
    model.save(path.with_suffix(".legato"))
    saved = lg.load(path.with_suffix(".legato"))
    assert_close(saved(**{"input.1": X}), wanted, 1e-4)
    assert (list(saved.inputs), saved.output_names) == (["input.1"], ("y", "z"))
    assert device == "reference" or "node '/dense/MatMul' (MatMul)" in str(saved.explain())


def test_a_session_is_used_as_onnx_runtimes_is(path):
    session = legato.onnx.InferenceSession(
        path, providers=["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    described = [
        (x.name, x.type, x.shape) for x in (session.get_inputs()[0], *session.get_outputs())
    ]
    assert described == [
        ("input.1", "tensor(float)", ["rows", 4]),
        ("y", "tensor(float)", ["rows", 300]),
        ("z", "tensor(float)", [None, None]),
    ]
    feed = {"input.1": X, "axis": np.array([0])}
    assert_close(session.run(["z"], feed), [(X @ W).sum(0, keepdims=True)], 1e-4)
    assert [type(x) for x in session.run(None, feed)] == [np.ndarray] * 2
    one_line(ValueError, "no output 'w'; it gives", session.run, ["w"], feed)
    on_cpu = legato.onnx.InferenceSession(
        small().SerializeToString(), None, ["CPUExecutionProvider"]
    )
    assert on_cpu.get_providers() == ["CPUExecutionProvider"]


def test_the_backend_runs_a_single_node():
    node = helper.make_node("Sub", ["a", "b"], ["c"])
    assert legato.onnx.backend.run_node(node, [np.int32([5]), np.int32([2])])["c"].tolist() == [3]
    assert not legato.onnx.backend.supports_device("CUDA:99")


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"x": X}, ValueError, r"no input 'x'; it takes \['input.1', 'axis'\]"),
        ({}, ValueError, r"the inputs \['input.1'\] are missing"),
        ({"input.1": X.astype(np.float64)}, TypeError, "'input.1' must be float32, not float64"),
        ({"input.1": X.T}, ValueError, r"must have the shape \[rows, 4\], not \[4, 2\]"),
        ({"input.1": X[0]}, ValueError, r"must have the shape \[rows, 4\], not \[4\]"),
        (
            {"input.1": X, "axis": [2]},
            IndexError,
            r"node 'z' \(ReduceSum\): axis 2 is out of range",
        ),
        ({"input.1": X, "axis": [0.5]}, TypeError, "'axis' must be int64, not float64"),
    ],
)
def test_a_wrong_input_is_one_clear_error_and_the_next_call_works(inputs, error, message):
    model = legato.onnx.load(small(), "reference")
    one_line(error, message, model, **{"axis": [0], **inputs})
    assert_close(model(X, [0])[0], X @ W)


def test_a_file_cut_off_anywhere_is_refused(tmp_path):
    data = small().SerializeToString()
    for end in {*range(60), *range(0, len(data), 97), *range(len(data) - 150, len(data))}:
        one_line(lg.FileError, "cut short, or not an ONNX model", legato.onnx.load, data[:end])
    one_line(FileNotFoundError, "gone.onnx: no such file", legato.onnx.load, tmp_path / "gone.onnx")
    one_line(lg.FileError, "is a directory", legato.onnx.load, tmp_path)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, b)  b = Neg(a)  y = Neg(b)", "a cycle, through the nodes '[ab]', '[ab]'"),
        ("y = Add(x, nothing)", "the value 'nothing', which nothing defines"),
        ("y = Neg(x)  y = Abs(x)", "defines the value 'y' twice"),
    ],
)
def test_a_malformed_graph_is_refused(body, message):
    one_line(lg.FileError, message, legato.onnx.load, model_of(f"g (float x) => (y) {{ {body} }}"))


def test_nodes_may_come_in_any_order():
    model = model_of("g (float x) => (y) { y = Neg(a)  a = Add(x, x) }")
    assert legato.onnx.load(model, "reference")(2.0).item() == -4


def test_all_that_is_unsupported_is_listed_at_once():
    model = model_of(
        """g (float[2] x, bool c) => (y) {
            [first] a = other.Magic(x)   [second] b = other.Magic(a)   [text] t = Cast<to=8>(x)
            y = If<then_branch = t () => (u) { [inner] u = Teleport(b) },
                   else_branch = e () => (v) { v = Neg(b) }>(c)
        }""",
        imports=', "other": 1',
    )
    listing = (
        r"other.Magic \(at 'first', 'second'\); Cast to string \(at 'text'\); "
        r"Teleport \(at 'inner'\)"
    )
    one_line(lg.CompileError, listing, legato.onnx.load, model)
    one_line(
        lg.FileError,
        "opset 99.*upgrade onnx",
        legato.onnx.load,
        model_of("g (float x) => (x) {}", 99),
    )
    misspelt = model_of('g (float[2] x) => (y) { y = Resize<mode="Nearest">(x, , x) }')
    one_line(lg.CompileError, "Resize with the mode 'Nearest'", legato.onnx.load, misspelt)
    unknown = model_of("g (float x) => (y) { y = Neg<twice=1>(x) }")
    one_line(
        lg.CompileError, r"node 'y' \(Neg\) cannot be imported.*twice", legato.onnx.load, unknown
    )


def test_external_data_is_read_only_from_inside_the_models_folder(path):
    data, outside = path.with_name("weights.bin"), path.parent.with_name("weights.bin")

    def relocated(location):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = str(location)
        path.with_name("moved.onnx").write_bytes(model.SerializeToString())
        return path.with_name("moved.onnx")

    one_line(
        lg.FileError, "only if the model is given by its path", legato.onnx.load, path.read_bytes()
    )
    # A download cache links both files into a folder of its own.
    links = path.parent.with_name("links")
    links.mkdir()
    for file in (path, data):
        (links / file.name).symlink_to(file)
    assert_close(legato.onnx.load(links / path.name, "reference")(X, [0])[0], X @ W)

    data.rename(outside)
    one_line(lg.FileError, "the tensor 'w', in 'weights.bin', is missing", legato.onnx.load, path)
    data.symlink_to(outside)
    for model in (lambda: path, lambda: relocated("../weights.bin"), lambda: relocated(outside)):
        one_line(lg.FileError, "outside the model's folder", legato.onnx.load, model())
    data.unlink()
    data.write_bytes(outside.read_bytes()[:-1])
    one_line(lg.FileError, "'weights.bin', is cut short", legato.onnx.load, path)


@pytest.mark.parametrize("shared", [("data",), ("model",), ("model", "data")])
def test_external_data_is_found_in_the_hubs_cache(path, tmp_path, shared):
    """A snapshot links to its repository's blobs, and a large one on to the store of them all."""
    repository = tmp_path / "hub" / "models--org--name"
    folder = repository / "snapshots" / "revision" / "onnx"

    def link(source, target):
        source.parent.mkdir(parents=True, exist_ok=True)
        source.symlink_to(os.path.relpath(target, source.parent))

    for name, file in {"model": path, "data": path.with_name("weights.bin")}.items():
        own = repository / "blobs" / name
        stored = tmp_path / "hub" / "blobs" / name[:2] / name if name in shared else own
        stored.parent.mkdir(parents=True, exist_ok=True)
        stored.write_bytes(file.read_bytes())
        link(folder / file.name, own)
        if stored != own:
            link(own, stored)
    feed = {"input.1": X, "axis": ints(0)}
    assert_same(legato.onnx.load(folder / path.name, "reference"), peer(str(path)), feed)
    (repository / "blobs" / "data").unlink()
    link(repository / "blobs" / "data", path.with_name("weights.bin"))
    one_line(lg.FileError, "outside the model's folder", legato.onnx.load, folder / path.name)


def test_external_data_with_no_length_is_as_long_as_its_tensor(path):
    model = onnx.load(path, load_external_data=False)
    (entries,) = (x.external_data for x in model.graph.initializer)
    entries.remove(next(x for x in entries if x.key == "length"))
    path.write_bytes(model.SerializeToString())
    with path.with_name("weights.bin").open("ab") as file:
        file.write(bytes(100))
    feed = {"input.1": X, "axis": ints(0)}
    assert_same(legato.onnx.load(path, "reference"), peer(str(path)), feed)


def with_defaults():
    text = """g (float[n, 4] x, float[4, m] w, int64[2] shape) => (y) {
        p = MatMul(x, w)   y = Reshape(p, shape)
    }"""
    return model_of(text, w=W, shape=ints(-1, 2))


def test_a_feed_overrides_an_initializer_for_that_call_alone(device):
    loaded, session = legato.onnx.load(with_defaults()), peer(with_defaults())
    others = [
        {"w": normal(4, 6)},
        {"w": normal(4, 8), "shape": ints(1, -1)},
        {"shape": ints(3, -1)},
    ]
    feeds = [{"x": X, **other} for other in ({}, *others, {"w": normal(4, 2)}, {})]
    for feed in feeds:
        assert_same(loaded, session, feed)
    assert list(loaded._latest().inputs) == list(loaded.inputs) == ["x"]
    assert (list(loaded.overridable_initializers), len(loaded._traces)) == (["w", "shape"], 4)
    loaded(**feeds[1])
    assert_close(list(loaded.map(feeds)), [session.run(None, x)[0] for x in feeds], 1e-4)
    one_line(TypeError, "'w' must be float32", loaded, X, w=W.astype(np.float64))
    assert all(x.error < 1e-5 for x in legato.onnx.check(with_defaults(), feeds[2]))


@pytest.mark.parametrize("ir_version", [3, 10])
def test_a_session_lists_the_initializers_that_onnx_runtime_lets_be_overridden(ir_version):
    model = with_defaults()
    model.ir_version = ir_version
    ours, theirs = legato.onnx.InferenceSession(model, device="reference"), peer(model)
    for method in ("get_inputs", "get_overridable_initializers"):
        listed = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs))
        assert next(listed) == next(listed)
    feed = {"x": X} | {x.name: normal(4, 6) for x in theirs.get_overridable_initializers()[:1]}
    assert_close(ours.run(None, feed), theirs.run(None, feed), 1e-4)


def test_the_commands_take_an_onnx_file(command, compiled_device, path):
    model, given = str(path), ["-i", "input.1=x.npy", "-i", "axis=axis.npy"]
    np.save("x.npy", X)
    np.save("axis.npy", [1])
    assert "depends on axis" in command("compile", model, "-o", "m.legato")[2]
    status, out, _ = command("compile", model, "-o", "m.legato", "--target", "sm_90", *given[2:])
    assert (status, out) == (0, "m.legato: (input.1) -> (y, z)\n")
    for arguments in ([model, *given], ["m.legato", *given[:2]]):
        assert command("run", *arguments, "-o", "out.npz")[0] == 0
        assert_close(
            dict(np.load("out.npz")), {"y": X @ W, "z": (X @ W).sum(1, keepdims=True)}, 1e-4
        )
        os.remove("out.npz")
        for name in ("explain", "profile"):
            status, out, _ = command(name, *arguments)
            assert (status, "/dense/MatMul" in out, "at rows = 2" in out) == (0, True, True)


def test_check_names_the_node_that_differs_and_no_later_one(command, cpu, path, monkeypatch):
    status, out, _ = command("check", str(path), "--size", "rows=3")
    assert (status, out.split(";")[0]) == (0, "0 of 2 nodes differ by more than 0.001")
    linear = lg.nn.linear
    monkeypatch.setattr(lg.nn, "linear", lambda x, w: linear(x, w) * 1.5)
    status, out, _ = command("check", str(path), "--size", "rows=3")
    assert (status, out.splitlines()[0]) == (1, "/dense/MatMul (MatMul): differs by 0.5")
    assert out.splitlines()[1].startswith("1 of 2 nodes differ")


def test_the_table_of_ops_is_current_and_every_op_is_onnxs_or_onnx_runtimes():
    assert table.table() in (ROOT / "docs" / "onnx.md").read_text()
    schemas = (*onnx.defs.get_all_schemas(), *get_all_operator_schema())
    assert set(OPS) <= {f"{x.domain}.{x.name}".removeprefix(".") for x in schemas}


def test_inputs_that_disagree_on_a_size_are_both_named():
    model = model_of("g (float[b, s] x, float[b, s] mask) => (y) { y = Mul(x, mask) }")
    loaded = legato.onnx.load(model, "reference")
    message = "s is 6 in the input 'x', but 5 in 'mask'"
    one_line(lg.ShapeError, message, loaded, {"x": normal(2, 6), "mask": normal(2, 5)})


def test_the_commands_take_any_name_and_a_size_that_must_be_fixed(command, cpu):
    text = """g (float[n] x, int64 target) => (y) {
        parts = SplitToSequence(x)   all = ConcatFromSequence<axis=0>(parts)
        y = Gather(all, target)
    }"""
    onnx.save(model_of(text), "m.onnx")
    np.save("x.npy", normal(3))
    with pytest.warns(RuntimeWarning, match="each n"):
        assert "depends on the size n" in command("explain", "m.onnx")[2]
        assert command("explain", "m.onnx", "--size", "n=3")[0] == 0
        assert "no dynamic size 'k'" in command("explain", "m.onnx", "--size=n=3", "--size=k=1")[2]
        given = "m.onnx", "-i", "x=x.npy", "-i", "target=3"
        assert command("compile", *given, "-o", "m.legato")[0] == 0
        assert "node 'y' (Gather): an index is out of range" in command("run", *given)[2]
