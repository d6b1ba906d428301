"""Whole models as ONNX Runtime's own tools leave them, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers import optimizer

import legato as lg
import legato.onnx
from tests.onnx.support import assert_agrees, model_of, ops_of, peer, relative_error
from tests.onnx.test_models import LENGTHS, MINILM, find, sentences
from tests.support import normal


def fused_by_a_session(path, target):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return onnx.load(target)


def fused_by_the_optimizer(multi_head=False):
    options = optimizer.FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    path = str(find(MINILM, "onnx/model.onnx"))
    fused = optimizer.optimize_model(path, "bert", 12, 384, options, opt_level=0)
    fused.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return fused


def contrib_ops(model):
    return {node.op_type for node in model.graph.node if node.domain == "com.microsoft"}


def assert_is_a_tuned_minilm(model, tolerance=1e-4, **options):
    loaded = legato.onnx.load(model, **options)
    assert_agrees(loaded, peer(model), *map(sentences, LENGTHS), tolerance=tolerance)
    counts = [ops_of(loaded).count(op) for op in ("attention", "layer_norm", "gelu")]
    assert (counts, len(loaded._traces)) == ([6, 13, 6], 1)


@pytest.mark.parametrize("multi_head", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_bert_agrees_once_the_optimizer_has_fused_it(multi_head, compiled_device):
    model = fused_by_the_optimizer(multi_head).model
    attention = "MultiHeadAttention" if multi_head else "Attention"
    wanted = {attention, "BiasGelu", "EmbedLayerNormalization", "SkipLayerNormalization"}
    assert contrib_ops(model) == wanted
    assert_is_a_tuned_minilm(model)


@pytest.mark.slow
def test_a_fused_bert_agrees_in_fp16(compiled_device):
    fused = fused_by_the_optimizer()
    assert_is_a_tuned_minilm(fused.model, 1e-2, dtype=lg.float16)
    fused.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    assert_is_a_tuned_minilm(fused.model, 1e-2)


def test_a_bert_agrees_once_a_session_has_fused_it(tmp_path):
    model = fused_by_a_session(find(MINILM, "onnx/model.onnx"), tmp_path / "fused.onnx")
    assert "BiasGelu" in contrib_ops(model)
    assert_is_a_tuned_minilm(model, device="reference")


@pytest.mark.slow
@pytest.mark.parametrize("fused_first", [False, True])
def test_a_quantised_and_fused_bert_agrees_node_by_node(fused_first, tmp_path):
    path = find(MINILM, "onnx/model_quantized.onnx")
    if fused_first:
        path, types = tmp_path / "int8.onnx", {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(fused_by_the_optimizer().model, path, extra_options=types)
    model = fused_by_a_session(path, tmp_path / "fused.onnx")
    assert ("QAttention" if fused_first else "MatMulIntegerToFloat") in contrib_ops(model)
    checks = legato.onnx.check(model, sentences(6), device="reference")
    assert [x for x in checks if x.note or not x.error <= 1e-3] == []


def decoder():
    """A layer of Llama, as onnxruntime-genai's builder writes it."""
    cache = "float[batch, 2, {}, 16] {}"
    text = f"""decoder (
        int64[batch, tokens] input_ids, int64[batch, total] attention_mask,
        {cache.format("past", "past_key")}, {cache.format("past", "past_value")}
    ) => (
        float[batch, tokens, 50] logits,
        {cache.format("total", "key")}, {cache.format("total", "value")}
    ) {{
        counts = ReduceSum(attention_mask, ones)  last = Sub(counts, ones)
        seqlens_k = Cast<to = 6>(last)
        shape = Shape(attention_mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
        x = Gather(embedding, input_ids)
        normed = SimplifiedLayerNormalization(x, gamma)
        qkv = MatMul(normed, w_qkv)
        heads, key, value = com.microsoft.GroupQueryAttention
            <num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = -1>
            (qkv, "", "", past_key, past_value, seqlens_k, total, cos, sin)
        attended = MatMul(heads, w_out)
        h = com.microsoft.SkipSimplifiedLayerNormalization(attended, x, gamma)
        gated = com.microsoft.QuickGelu<alpha = 1.0>(h)
        logits = MatMul(gated, w_head)
    }}"""
    angles = np.float32(np.arange(64)[:, None] * 100.0 ** -(np.arange(8) / 8))
    shapes = {"w_qkv": (64, 128), "w_out": (64, 64), "w_head": (64, 50)}
    weights = {name: normal(*shape) / 8 for name, shape in shapes.items()}
    weights |= {"embedding": normal(50, 64), "gamma": normal(64)}
    weights |= {
        "cos": np.cos(angles),
        "sin": np.sin(angles),
        "ones": np.int64([1]),
        "one": np.int64(1),
    }
    return model_of(text, 21, ', "com.microsoft": 1', **weights).SerializeToString()


def generate(ort, session, place, capacity):
    """Each step's logits. With a `capacity`, the past and the present are one buffer."""
    ids, binding = np.arange(10).reshape(2, 5), session.io_binding()
    empty = np.zeros((2, 2, capacity, 16), np.float32)
    cache = [ort.OrtValue.ortvalue_from_numpy(empty.copy(), place) for _ in range(2)]
    for total in range(5, 13):
        binding.bind_cpu_input("input_ids", ids)
        binding.bind_cpu_input("attention_mask", np.ones((2, total), np.int64))
        binding.bind_output("logits")
        for name, value in zip(("key", "value"), cache, strict=True):
            binding.bind_ortvalue_input(f"past_{name}", value)
            binding.bind_ortvalue_output(name, value) if capacity else binding.bind_output(
                name, place
            )
        session.run_with_iobinding(binding)
        logits, *present = binding.get_outputs()
        # In ONNX Runtime only the first values keep their NumPy arrays alive.
        cache = cache if capacity else present
        yield logits.numpy().copy()
        ids = logits.numpy()[:, -1:].argmax(-1)


@pytest.mark.parametrize("capacity", [0, 16])
def test_a_decoder_agrees_token_by_token_with_one_program_for_all_steps(capacity, compiled_device):
    model, place = decoder(), compiled_device.partition(":")[0]
    session, counts = legato.onnx.InferenceSession(model), []
    theirs = generate(onnxruntime, peer(model), "cpu", capacity)
    for ours, wanted in zip(generate(legato.onnx, session, place, capacity), theirs, strict=True):
        assert relative_error(ours, wanted) <= 1e-5
        counts.append(len(session._model._traces))
    assert counts[1] == counts[-1]
    assert "measure" not in ops_of(session._model)
