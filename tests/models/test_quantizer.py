import math

import ml_dtypes
import numpy as np
import pytest

import legato as lg
from legato.models.language.config import Config
from legato.models.language.model import CausalLM
from legato.models.language.quantization import formats
from legato.models.pretrained.quantizer import quantize
from legato.models.settings import Settings
from tests.support import normal


def restored(matrix, kind, *options):
    weight = quantize(lg.asarray(matrix), kind, lg.float32, *options)
    return np.asarray(lg.jit(lambda x: x.dequantize())(weight))


def rounded_to_int4(matrix):
    groups = matrix.reshape(-1, 32)
    low, step = groups.min(axis=1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / 15
    return (np.round((groups - low) / step) * step + low).reshape(matrix.shape)


def test_an_int8_weight_is_off_by_about_half_a_step(compiled_device):
    matrix = normal(5, 96) * (np.arange(5, dtype=np.float32) ** 4)[:, None]
    step = np.abs(matrix.reshape(-1, 32)).max(axis=1, keepdims=True) / 127
    assert (np.abs(restored(matrix, "int8") - matrix).reshape(-1, 32) <= 0.55 * step).all()


def test_fp8_rounds_each_row_on_its_own_scale(compiled_device):
    matrix = np.clip(normal(2, 5, 96) * 100, -448, 448)
    matrix[..., 0] = 448
    scales = np.float32([0, 1, 2**-20, 4, 2**30])[:, None]
    expected = matrix.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales
    np.testing.assert_array_equal(restored(matrix * scales, "fp8"), expected)


def test_the_int4_search_beats_rounding_and_most_on_a_column_with_an_outlier(compiled_device):
    matrix = normal(2, 256, 96)
    matrix[1, 0, 7] = 20
    ours, plain = ((x - matrix) ** 2 for x in (restored(matrix, "int4"), rounded_to_int4(matrix)))
    assert ours[0].mean() < 0.9 * plain[0].mean()
    assert ours[1, 1:, 7].mean() < 0.1 * plain[1, 1:, 7].mean()
    assert ours[1].mean() < 1.1 * plain[1].mean()


def test_int4_keeps_groups_that_are_constant_tiny_or_huge(compiled_device):
    scales = np.float32([0, 0, 1e-12, 1e12])[:, None]
    matrix = normal(4, 96) * scales + np.float32([0, 3, 0, 0])[:, None]
    assert (np.abs(restored(matrix, "int4") - matrix) <= 0.5 * scales).all()


def llama(vocab, hidden, inner, layers, heads, kv_heads, tied):
    names = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
    values = dict(zip(names, (vocab, hidden, inner, layers), strict=True))
    values |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = Config.from_settings(Settings(values | {"model_type": "llama"}, lg.FileError))
    specs = lg.nn.skip_init(CausalLM, config).state_dict()
    return {name: x.shape for name, x in specs.items() if not (tied and name == "lm_head.weight")}


@pytest.mark.parametrize(
    ("sizes", "output_kind"),
    [
        ((49152, 576, 1536, 30, 9, 3, True), "int8"),
        ((128256, 3072, 8192, 28, 24, 8, True), "int8"),
        ((128256, 8192, 28672, 80, 64, 8, False), "int8"),
        ((262144, 640, 2048, 18, 4, 1, True), "int4"),
        ((256, 64, 512, 1, 4, 4, False), "int8"),
    ],
)
def test_int4_is_mostly_four_bits_whatever_the_shape(sizes, output_kind):
    shapes = llama(*sizes)
    chosen = formats(shapes, "int4")
    narrow = sum(math.prod(shapes[name]) for name, x in chosen.items() if x.kind == "int4")
    assert narrow > 0.6 * sum(map(math.prod, shapes.values()))
    assert chosen["embed_tokens.weight" if sizes[-1] else "lm_head.weight"].kind == output_kind


def test_a_decode_step_of_llama_8b_in_int4_reads_little_more_than_four_bits_a_weight():
    shapes = llama(128256, 4096, 14336, 32, 32, 8, False)
    chosen = formats(shapes, "int4")
    del chosen["embed_tokens.weight"]
    bits = {name: 4 + 32 / size if size else 8 + 16 / 128 for name, (_, size) in chosen.items()}
    assert sum(math.prod(shapes[name]) * x / 8 for name, x in bits.items()) < 4.45e9
    assert chosen["layers.3.self_attn.v_proj.weight"].kind == "int8"
