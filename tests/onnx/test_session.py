"""Programs written for ONNX Runtime, each run against it and against `legato.onnx`."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import legato as lg
import legato.onnx
from legato.onnx.session.buffers import Buffer
from tests.onnx.support import model_of
from tests.support import normal

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
X, W = normal(3, 4), normal(4, 4)


def streaming():
    text = """g (float[rows, 4] x, float[rows, 4] state)
        => (float[rows, 4] y, float[rows, 4] next) { y = MatMul(x, w)  next = Add(state, y) }"""
    model = model_of(text, w=W)
    model.producer_name, model.doc_string, model.graph.doc_string = "maker", "outer", "inner"
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    onnx.helper.set_model_props(model, {"vocab_size": "500", "context_size": "2"})
    return model.SerializeToString()


MODEL, FEED = streaming(), {"x": X, "state": X * 2}


def open_session(ort, place, options=None):
    return ort.InferenceSession(MODEL, options, [CUDA if place == "cuda" else CPU])


def options_and_metadata(ort, place):
    ort.set_default_logger_severity(3)
    options = ort.SessionOptions()
    names = [x for x in dir(onnxruntime.SessionOptions()) if not x.startswith("_")]
    fields = [x for x in names if not callable(getattr(onnxruntime.SessionOptions(), x))]
    yield {x: getattr(getattr(options, x), "value", getattr(options, x)) for x in fields}
    for enum in (ort.GraphOptimizationLevel, ort.ExecutionMode, ort.ExecutionOrder):
        yield {name: int(x) for name, x in enum.__members__.items()}
    options.inter_op_num_threads = options.intra_op_num_threads = 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_mode, options.enable_cpu_mem_arena = ort.ExecutionMode.ORT_PARALLEL, False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(
        path_or_bytes=MODEL,
        sess_options=options,
        providers=[(CPU, {"arena_extend_strategy": "kSameAsRequested"})],
        disabled_optimizers=["ConstantFolding"],
    )
    yield session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning")
    meta = session.get_modelmeta()
    yield {x: getattr(meta, x) for x in dir(onnxruntime.ModelMetadata) if not x.startswith("_")}
    yield [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
    yield session.get_providers(), session.get_provider_options()
    yield CPU in ort.get_available_providers(), ort.get_device() in ("CPU", "GPU")
    run_options = ort.RunOptions()
    run_options.log_severity_level = 3
    run_options.add_run_config_entry("disable_synchronize_execution_providers", "0")
    session.disable_fallback()
    session.set_providers([CPU], [{}])
    yield session.run(output_names=["next"], input_feed=FEED, run_options=run_options)
    yield session.run(None, {**FEED, "speaker": None}), session.end_profiling()
    run_options.terminate = True
    with pytest.raises(Exception, match="terminate"):
        session.run(None, FEED, run_options)


def overrides(ort, place):
    by_name, by_denotation = ort.SessionOptions(), ort.SessionOptions()
    by_name.add_free_dimension_override_by_name("rows", 3)
    by_denotation.add_free_dimension_override_by_denotation("data_batch", 3)
    weight = ort.OrtValue.ortvalue_from_numpy(W + 1)
    by_name.add_initializer("w", weight)
    for options in (by_name, by_denotation):
        session = open_session(ort, place, options)
        yield [x.shape for x in session.get_inputs()], session.run(None, FEED)
        with pytest.raises(Exception, match=r"(?i)shape|dimensions"):
            session.run(None, {"x": X[:2], "state": X[:2]})


def values(ort, place):
    value = ort.OrtValue.ortvalue_from_numpy(X.copy(), place, 0)
    yield value.shape(), value.data_type(), value.element_type(), value.tensor_size_in_bytes()
    yield value.device_name() == place, value.is_tensor(), value.has_value()
    address = value.data_ptr()
    value.update_inplace(X + 1)
    yield value.data_ptr() == address, value.numpy().copy()
    session = open_session(ort, place)
    yield session.run(None, {"x": value, "state": X})
    yield [x.numpy() for x in session.run_with_ort_values(["y"], {"x": value, "state": value})]
    for element_type in (np.int64, float, onnx.TensorProto.FLOAT16):
        empty = ort.OrtValue.ortvalue_from_shape_and_type([2, 0], element_type, place, 0)
        yield empty.shape(), empty.data_type()
    value.numpy().shape = (-1,)
    yield value.shape()
    tensor = torch.tensor(X, device=place)
    shared = ort.OrtValue.from_dlpack(tensor)
    shared.update_inplace(X * 3)
    yield tensor.cpu().numpy(), shared.data_ptr() == tensor.data_ptr()
    yield (
        np.array(torch.from_dlpack(value).tolist()),
        torch.from_dlpack(value).data_ptr() == address,
    )


def state_on_the_device(ort, place):
    session = open_session(ort, place)
    state, binding = ort.OrtValue.ortvalue_from_numpy(X * 0, place, 0), session.io_binding()
    for step in range(3):
        binding.bind_cpu_input("x", X + step)
        binding.bind_ortvalue_input("state", state)
        binding.bind_output("next", place)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        state, y = binding.get_outputs()
        yield state.device_name() == place, y.device_name(), binding.copy_outputs_to_cpu()
        binding.clear_binding_inputs()


def preallocated_values(ort, place):
    session = open_session(ort, place)
    x, state = (ort.OrtValue.ortvalue_from_numpy(X.copy(), place, 0) for _ in range(2))
    y, binding = (
        ort.OrtValue.ortvalue_from_shape_and_type([3, 4], np.float32, place),
        session.io_binding(),
    )
    binding.bind_ortvalue_input("x", x)
    binding.bind_input("state", state.device_name(), 0, np.float32, state.shape(), state.data_ptr())
    binding.bind_ortvalue_output("y", y)
    binding.bind_ortvalue_output("next", state)
    for step in range(3):
        x.update_inplace(X - step)
        session.run_with_iobinding(binding)
        yield y.numpy().copy(), state.numpy().copy()


def pointers_of_pytorch(ort, place):
    session = open_session(ort, place)
    for rows in (3, 1):
        x, y = torch.tensor(X[:rows], device=place), torch.empty(rows, 4, device=place)
        binding = session.io_binding()
        for name, element_type in (("x", np.float32), ("state", onnx.TensorProto.FLOAT)):
            binding.bind_input(name, x.device.type, 0, element_type, tuple(x.shape), x.data_ptr())
        binding.bind_output(
            name="next",
            device_type=place,
            device_id=0,
            element_type=np.float32,
            shape=y.shape,
            buffer_ptr=y.data_ptr(),
        )
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        yield y.cpu().numpy(), binding.get_outputs()[0].data_ptr() == y.data_ptr()
        yield binding.copy_outputs_to_cpu()


def callbacks(ort, place):
    options, answers = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = open_session(ort, place, options)
    for feed in (FEED, {"x": X, "state": X.T}):
        session.run_async(["y"], feed, lambda *answer: answers.put(answer), "mine")
        outputs, data, problem = answers.get(timeout=300)
        yield outputs, data, bool(problem)


@pytest.mark.parametrize(
    "program",
    [
        options_and_metadata,
        overrides,
        values,
        state_on_the_device,
        preallocated_values,
        pointers_of_pytorch,
        callbacks,
    ],
)
def test_a_program_sees_what_it_would_of_onnx_runtime(program, compiled_device):
    place = compiled_device.partition(":")[0]
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    ours, theirs = list(program(legato.onnx, place)), list(program(onnxruntime, "cpu"))
    for a, b in zip(lg.tree.leaves(ours), lg.tree.leaves(theirs), strict=True):
        if isinstance(b, np.ndarray):
            np.testing.assert_allclose(a, b, 1e-5, 1e-5, strict=True)
        else:
            assert a == b


def test_a_value_on_a_device_keeps_the_address_that_it_has_given(device):
    """The form that it has on a GPU, which the other devices can try too."""
    array = lg.asarray(X)
    value, twin = legato.onnx.OrtValue(array), legato.onnx.OrtValue(array)
    address, before = value.data_ptr(), value.read()
    value.update_inplace(X + 1)
    by_pointer = legato.onnx.OrtValue(Buffer(device, X.dtype, X.shape, address))
    np.testing.assert_array_equal(by_pointer.numpy(), X + 1)
    by_pointer.update_inplace(twin)
    twin.update_inplace(X + 2)
    np.testing.assert_array_equal([value.numpy(), twin.numpy(), before, array], [X, X + 2, X, X])
    assert value.data_ptr() == address


def test_a_gpu_is_offered_first_where_there_is_one(gpu):
    session = legato.onnx.InferenceSession(MODEL, providers=legato.onnx.get_available_providers())
    assert (session.get_providers(), legato.onnx.get_device()) == ([CUDA, CPU], "GPU")


@pytest.mark.parametrize("ort", [legato.onnx, onnxruntime])
@pytest.mark.parametrize(
    "setting", ["optimized_model_filepath", "enable_profiling", "ep.context_enable"]
)
def test_a_setting_that_would_write_a_file_is_ignored_with_a_warning(ort, setting):
    options = ort.SessionOptions()
    if "." in setting:
        options.add_session_config_entry(setting, "1")
    else:
        setattr(options, setting, True if setting == "enable_profiling" else "fused.onnx")
    with pytest.warns(RuntimeWarning, match=setting) as warned:
        session = legato.onnx.InferenceSession(MODEL, options, device="reference")
    assert warned[0].filename == __file__
    np.testing.assert_allclose(session.run(["y"], FEED)[0], X @ W, 1e-5, 1e-5)


def test_a_session_knows_its_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    for source in (path, str(path), MODEL):
        ours = legato.onnx.InferenceSession(source, device="reference")
        assert ours._model_path == onnxruntime.InferenceSession(source, None, [CPU])._model_path


def test_mistakes_are_clear_errors():
    ort = legato.onnx
    with pytest.raises(AttributeError, match="intra_op_threads"):
        ort.SessionOptions().intra_op_threads = 1
    with pytest.warns(RuntimeWarning, match="option trt_int8_enable"):
        ort.InferenceSession(MODEL, None, [(CPU, {"trt_int8_enable": 1})])
    with pytest.raises(lg.ArgumentError, match="a dict for each"):
        ort.InferenceSession(MODEL, providers=[CPU], provider_options=[{}, {}])
    session = ort.InferenceSession(MODEL, device="reference")
    binding = session.io_binding()
    with pytest.raises(lg.ArgumentError, match="no input 'w'"):
        binding.bind_cpu_input("w", W)
    with pytest.raises(lg.ArgumentError, match="must be an address, not 0"):
        binding.bind_input("x", "cpu", 0, np.float32, [3, 4], 0)
    binding.bind_cpu_input("x", X)
    binding.bind_cpu_input("state", X)
    with pytest.raises(lg.ArgumentError, match="no output is bound"):
        session.run_with_iobinding(binding)
    fitting, small = np.zeros_like(X), np.zeros((2, 4), np.float32)
    binding.bind_output("y", "cpu", 0, np.float32, fitting.shape, fitting.ctypes.data)
    binding.bind_output("next", "cpu", 0, np.float32, small.shape, small.ctypes.data)
    with pytest.raises(lg.ShapeError, match=r"'next' is float32\[3, 4\], but .* float32\[2, 4\]"):
        session.run_with_iobinding(binding)
    frozen = np.frombuffer(X.tobytes(), X.dtype).reshape(X.shape)
    binding.bind_ortvalue_output("next", ort.OrtValue.ortvalue_from_numpy(frozen))
    with pytest.raises(lg.SharingError, match="'next' cannot be written to a read-only"):
        session.run_with_iobinding(binding)
    assert not fitting.any()


@pytest.mark.parametrize("by", ["name", "denotation"])
def test_the_overrides_in_onnx_runtimes_own_options_are_honoured(by, tmp_path):
    options, key = onnxruntime.SessionOptions(), {"name": "rows", "denotation": "DATA_BATCH"}[by]
    getattr(options, f"add_free_dimension_override_by_{by}")(key, 3)
    weight = onnxruntime.OrtValue.ortvalue_from_numpy(W + 1)
    options.add_initializer("w", weight)
    options.optimized_model_filepath = path = str(tmp_path / "optimised.onnx")
    options.add_session_config_entry("session.load_model_format", "ORT")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.warns(RuntimeWarning, match="legato ignores"):
        session = open_session(legato.onnx, "cpu", options)
    assert session.get_inputs()[0].shape == [3, 4]
    np.testing.assert_allclose(session.run(["y"], FEED)[0], X @ (W + 1), 1e-5, 1e-6)
    assert np.float32(1e-38) / 100 > 0
    assert options.optimized_model_filepath == path and not list(tmp_path.iterdir())
    assert options.get_session_config_entry("session.load_model_format") == "ORT"


def test_onnx_runtimes_own_options_replace_only_the_initializers_that_they_name():
    text = "g (int64[2] x) => (int64[2] y) { z = Mul(x, a)  y = Add(z, b) }"
    model = model_of(text, a=np.array(2), b=np.array([1, 1])).SerializeToString()
    options, three = onnxruntime.SessionOptions(), np.array(3)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(three)
    options.add_initializer("a", value)
    session = legato.onnx.InferenceSession(model, options, [CPU])
    assert session.run(None, {"x": np.array([1, 2])})[0].tolist() == [4, 7]
    options.add_external_initializers(["b"], [value])
    with pytest.raises(lg.ArgumentError, match="cannot read ONNX Runtime's SessionOptions"):
        legato.onnx.InferenceSession(model, options, [CPU])
