"""Rotary embedding, against the code of transformers."""

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, kernel_names, normal

POSITIONS = np.array([[0, 1, 2], [40, 7, 9]])


def in_llama(x, **parameters):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(head_dim=x.shape[3], rope_parameters=parameters)
    embedding = llama.LlamaRotaryEmbedding(config)
    y, _ = llama.apply_rotary_pos_emb(x, x, *embedding(x, torch.tensor(POSITIONS)))
    return y, embedding.inv_freq.numpy()


@pytest.mark.parametrize(("dims", "interleaved"), [(None, False), (4, True)])
def test_the_result_and_gradient_are_llamas(device, dims, interleaved):
    x, cotangent = normal(2, 2, 2, 3, 8)
    order = [0, 2, 1, 3] if interleaved else list(range(8))
    tensor = torch.tensor(x, requires_grad=True)
    wanted = tensor.clone()
    wanted[..., order], _ = in_llama(tensor[..., order], rope_type="default", rope_theta=500.0)
    wanted.backward(torch.tensor(cotangent))

    @lg.jit
    def ours(x):
        options = {"theta": 500, "dims": dims, "interleaved": interleaved}
        y, pull_back = lg.vjp(lambda x: lg.nn.rope(x, POSITIONS, **options), x)
        return y, *pull_back(lg.asarray(cotangent))

    assert_close(ours(x), (wanted.detach(), tensor.grad))


def test_given_frequencies_serve_a_scaled_variant_and_16_bit_floats_are_rounded_once(device):
    x = normal(2, 2, 3, 8, dtype=np.float16)
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    wanted, frequencies = in_llama(
        torch.tensor(x).float(),
        rope_type="llama3",
        rope_theta=500.0,
        original_max_position_embeddings=16,
        **scaling,
    )
    found = lg.nn.rope(x, POSITIONS, frequencies=frequencies)
    np.testing.assert_array_max_ulp(np.asarray(found), wanted.half().numpy(), 1)


def test_float64_keeps_its_precision_at_far_positions(device):
    x, positions = normal(1, 1, 2, 6, dtype=np.float64), np.array([3, 100_001])
    angles = positions[:, None] * 1e4 ** (-np.arange(3) / 3)
    wanted = (x.view(np.complex128) * np.exp(1j * angles)).view(np.float64)
    assert_close(lg.nn.rope(x, positions, interleaved=True), wanted, 1e-10)


def test_it_fuses_into_what_reads_it():
    x = normal(2, 4, 3, 64, dtype=np.float16)
    assert len(kernel_names(lambda x, p: lg.nn.rope(x, p, dims=32) * 2, x, POSITIONS)) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": normal(2, 3, 8)}, "x must have 4 axes"),
        ({"positions": [0, 1]}, "positions must have shape"),
        ({"positions": 0}, "positions must have 1 or 2 axes"),
        ({"positions": POSITIONS / 2}, "positions must be integers"),
        ({"dims": 3}, "dims must be even"),
        ({"dims": 10}, "dims must be even and at most"),
        ({"theta": 0}, "theta must be positive"),
        ({"frequencies": normal(8)}, r"frequencies must have shape \[4\]"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(lg.Error, match=f"rope: {message}"):
        lg.nn.rope(**{"x": normal(2, 2, 3, 8), "positions": POSITIONS} | change)
