"""Mixtures of experts under `torch.compile`: their ops, and transformers' models."""

import copy
import itertools

import pytest
import torch
import transformers as hf
from torch._higher_order_ops.associative_scan import associative_scan_op

from tests.torch.support import assert_agree, compiled

_SMALL = {
    "vocab_size": 90,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 2,
    "num_experts_per_tok": 2,
}
CONFIGS = {
    "mixtral": lambda: hf.MixtralConfig(num_local_experts=4, **_SMALL),
    "qwen3_next": lambda: hf.Qwen3NextConfig(
        layer_types=["linear_attention", "full_attention"],
        head_dim=16,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        num_experts=4,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
        **_SMALL,
    ),
    "jamba": lambda: hf.JambaConfig(
        num_experts=4, attn_layer_period=2, attn_layer_offset=1, mamba_d_state=4, **_SMALL
    ),
}


@pytest.mark.parametrize(
    "shapes", [[(40, 16), (4, 16, 8)], [(4, 8, 16), (16, 40)], [(8, 40), (40, 16)]]
)
@pytest.mark.sampled(3)
def test_a_grouped_matmul_and_its_gradients_agree_with_an_empty_group(shapes, place):
    def run(function):
        y = function(a, b)
        return y, torch.autograd.grad(y, (a, b), y.detach())

    def product(a, b):
        return torch.nn.functional.grouped_mm(a, b, offs=ends)

    a, b = (torch.randn(x, device=place).bfloat16().requires_grad_() for x in shapes)
    ends = torch.tensor([8, 8, 32, 40], dtype=torch.int32, device=place)
    assert_agree(run(compiled(product)), run(product), 1e-2)


def test_counts_agree_at_the_edges_of_bins_and_refuse_a_negative_index(place):
    def counts(x):
        return (
            torch.histc(x.float(), 7, 0, 6),
            torch.histc(x / 3, 4),
            torch.bincount(x, minlength=3),
        )

    ours = compiled(counts, dynamic=True)
    for x in (
        torch.randint(9, (50,), device=place),
        torch.ones(4, dtype=torch.int64, device=place),
    ):
        torch.testing.assert_close(ours(x), counts(x), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="negative"):
        ours(-x)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.sampled(2)
def test_a_mamba_layers_associative_scan_agrees_with_a_loop(is_training, place, programs):
    def combine(decay, state, next_decay, change):
        return [decay * next_decay, state * next_decay + change]

    def scanned(decays, changes):
        # The function around this op takes only a GPU's tensors.
        return associative_scan_op(combine, [decays.movedim(1, 0), changes.movedim(1, 0)], ())[1]

    def looped(decays, changes):
        steps = zip(decays.unbind(1), changes.unbind(1), strict=True)
        return torch.stack(
            [x for _, x in itertools.accumulate(steps, lambda a, b: combine(*a, *b))]
        )

    def run(function):
        y = function(*given)
        return y, is_training and torch.autograd.grad(y.sin().sum(), given)

    ours = compiled(scanned, dynamic=True)
    for length in (7, 12):
        given = [torch.rand(2, length, 3, device=place, requires_grad=is_training) for _ in "ab"]
        assert_agree(run(ours), run(looped))
    assert len(programs) == 1 + is_training


def loss_logits_and_gradients(model, run, tokens):
    found = run(input_ids=tokens, labels=tokens)
    gradients = torch.autograd.grad(found.loss, list(model.parameters()))
    return found.loss, found.logits, gradients


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.sampled(3)
def test_a_model_and_its_gradients_agree(name, place):
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).to(place)
    twin, tokens = copy.deepcopy(model), torch.randint(90, (2, 9), device=place)
    found = loss_logits_and_gradients(twin, compiled(twin), tokens)
    assert_agree(found, loss_logits_and_gradients(model, model, tokens), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_agrees_at_two_sizes(name, dtype, place):
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name](), dtype=dtype).to(place).eval()
    ours = compiled(model)
    with torch.no_grad():
        for shape in ((2, 9), (3, 14)):
            tokens = torch.randint(90, shape, device=place)
            tolerance = 1e-4 if dtype == torch.float32 else 3e-2
            assert_agree(ours(tokens).logits, model(tokens).logits, tolerance)
