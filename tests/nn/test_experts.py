"""`grouped_matmul`, and the layer that is built on it."""

import numpy as np
import pytest
import torch
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

import legato as lg
from legato import nn
from legato.models.layers.experts import SparseMoE
from tests.experts import choices, gradients, products, stacked, wide, with_gradients
from tests.support import assert_close, normal

WEIGHTS = stacked((5, 24, 40), lg.float32)[0]
ANY_ROWS = {"x": {0: "tokens"}, "groups": {0: "tokens"}}


def expected(x, weights, groups):
    return products(x, weights, groups).astype(x.dtype)


@pytest.mark.parametrize(
    ("rows", "chosen"), [((3, 1), (3, 2)), ((2, 3), (3,)), ((1, 3), (2, 1)), ((), (4,)), ((2,), ())]
)
def test_rows_and_groups_broadcast_and_negative_groups_count_from_the_end(rows, chosen, device):
    x, groups = normal(*rows, 40), np.random.default_rng(0).integers(-5, 5, chosen, np.int8)
    assert_close(nn.grouped_matmul(x, WEIGHTS, groups), expected(x, WEIGHTS, groups))


def test_one_program_takes_any_count_of_rows_however_they_are_spread(device):
    program = lg.jit(nn.grouped_matmul, dynamic=ANY_ROWS).compile(
        normal(3, 1, 40), WEIGHTS, choices(3, 2, experts=5)
    )
    for tokens in (0, 1, 70, 2500):
        x = normal(tokens, 1, 40)
        for groups in (choices(tokens, 2, experts=5), np.full((tokens, 2), 3)):
            assert_close(program(x, WEIGHTS, groups), expected(x, WEIGHTS, groups))
    if device != "reference":
        assert program.explain().host_syncs == 0


@pytest.mark.parametrize("tokens", [2, 60])
def test_a_nan_stays_in_its_row_and_its_expert(tokens, device):
    x, weights, cotangent = normal(tokens, 1, 40), WEIGHTS.copy(), normal(tokens, 2, 24)
    groups = np.resize([[0, 1], [2, 3]], (tokens, 2))
    x[0, 0, 7], weights[3, 5, 9], weights[4] = np.nan, np.nan, np.nan
    result, of_x, of_weights = lg.jit(with_gradients)(x, weights, groups, cotangent)
    assert_close(result, expected(x, weights, groups))
    assert not np.isnan(of_x[::2]).any() and not np.isnan(of_weights[2:]).any()


@pytest.mark.parametrize("tokens", [2, 60])
def test_a_group_out_of_range_is_an_index_error(tokens, device):
    compiled = lg.jit(nn.grouped_matmul)
    for bad in (5, -6, 2**32):
        groups = np.array([*[0] * (tokens - 1), bad])
        with pytest.raises(IndexError, match="out of range"):
            np.asarray(compiled(normal(tokens, 40), WEIGHTS, groups))


@pytest.mark.parametrize(("dtype", "tokens"), [(lg.float32, 150), (lg.float64, 9), (lg.float32, 0)])
def test_gradients_agree_with_numpy(dtype, tokens, device):
    x, cotangent = (normal(tokens, *shape, dtype=dtype) for shape in ((1, 40), (3, 24)))
    operands = x, WEIGHTS.astype(dtype), choices(tokens, 3, experts=5), cotangent
    wanted = [y.astype(dtype) for y in gradients(*operands)]
    assert_close(lg.jit(with_gradients)(*operands)[1:], wanted)


def test_weights_may_be_stored_transposed(device):
    x, groups, cotangent = normal(4, 1, 40), choices(4, 2, experts=5), normal(4, 2, 24)
    results = lg.jit(lambda w: with_gradients(x, w.mT, groups, cotangent))(WEIGHTS.mT.copy())
    wanted = [products(x, WEIGHTS, groups), *gradients(x, WEIGHTS, groups, cotangent)]
    assert_close(results, [y.astype(np.float32) for y in wanted])


@pytest.mark.parametrize("format", ["int4", "int4-24", "e4m3"])
def test_quantized_weights_give_products_and_a_gradient_to_the_rows(format, device):
    weights, values = stacked((5, 24, 40), lg.float32, format)
    x, groups, cotangent = normal(3, 1, 40), choices(3, 2, experts=5), normal(3, 2, 24)

    def both(x):
        result, pull_back = lg.vjp(lambda x: nn.grouped_matmul(x, weights, groups), x)
        return [result, *pull_back(cotangent)]

    wanted = [products(x, values, groups), gradients(x, values, groups, cotangent)[0]]
    assert_close(lg.jit(both)(x), [y.astype(np.float32) for y in wanted])


def test_each_of_a_batch_may_have_its_own_experts(device):
    x, weights, groups = normal(4, 40), np.stack([WEIGHTS, -2 * WEIGHTS]), np.array([4, 0, -1, 2])
    results = lg.jit(lg.vmap(lambda w: nn.grouped_matmul(x, w, groups)))(weights)
    assert_close(results, np.stack([expected(x, w, groups) for w in weights]))


@pytest.mark.parametrize("tokens", [2, 60])
def test_a_loop_routes_by_what_it_has_computed(tokens, device):
    weights, x = stacked((4, 32, 32), lg.float32)[0], normal(tokens, 32)

    def step(state):
        return state[0] + 1, nn.grouped_matmul(state[1], weights, state[1][:, :4].argmax(1))

    result = lg.jit(lambda x: lg.while_loop(lambda state: state[0] < 3, step, (0, x))[1])(x)
    for _ in range(3):
        x = expected(x, weights, x[:, :4].argmax(1))
    assert_close(result, x)


@pytest.mark.parametrize(("target", "dtype"), [(None, lg.float32), ("sm_90", lg.bfloat16)])
def test_memory_follows_the_rows(target, dtype, cpu):
    shapes = (4096, 1, 256), (64, 512, 256), (4096, 2, 512)
    x, weights, cotangent = (lg.Spec(shape, dtype) for shape in shapes)
    groups = lg.Spec([4096, 2], lg.int32)
    report = lg.jit(with_gradients).compile(x, weights, groups, cotangent, target=target).explain()
    assert report.arena_bytes < 3 * 4096 * 2 * 256 * 4


@pytest.mark.parametrize(
    ("x", "weights", "groups", "error", "message"),
    [
        (normal(2, 41), WEIGHTS, [0, 1], lg.ShapeError, "41 features but the weights expect 40"),
        (normal(2, 40), WEIGHTS[0], [0, 1], lg.ShapeError, "the weights"),
        (normal(2, 40), WEIGHTS, [0, 1, 2], lg.ShapeError, "grouped_matmul"),
        (normal(2, 40), WEIGHTS, [0.0, 1.0], lg.DTypeError, "must be integers"),
        (normal(2, 40) * 1j, WEIGHTS, [0, 1], lg.DTypeError, "real floats"),
        (1.0, WEIGHTS, 0, lg.ShapeError, "scalar"),
    ],
)
def test_bad_operands_are_refused(x, weights, groups, error, message):
    with pytest.raises(error, match=message):
        nn.grouped_matmul(x, weights, groups)


@pytest.mark.parametrize(("tokens", "normalize"), [(1, True), (30, False)])
def test_the_layer_and_its_gradients_agree_with_transformers(tokens, normalize, device):
    sizes = {"hidden_size": 32, "moe_intermediate_size": 24, "num_experts": 6}
    config = Qwen3MoeConfig(**sizes, num_experts_per_tok=3, norm_topk_prob=normalize)
    peer, x = Qwen3MoeSparseMoeBlock(config).double(), normal(1, tokens, 32)
    peer.load_state_dict(
        {k: torch.tensor(normal(*w.shape) / 4) for k, w in peer.state_dict().items()}
    )
    output = peer(torch.tensor(wide(x)))
    output.square().sum().backward()

    def renamed(read):
        found = {name: read(w).float().numpy() for name, w in peer.named_parameters()}
        gate, up = np.split(found.pop("experts.gate_up_proj"), 2, axis=1)
        return found | {"experts.gate_proj": gate, "experts.up_proj": up}

    layer = nn.skip_init(SparseMoE, *sizes.values(), 3, normalize)
    layer = layer.load_state_dict(renamed(torch.detach))
    assert_close(lg.jit(layer)(x), output.detach().float().numpy())
    found = lg.jit(lg.grad(lambda layer: (layer(lg.asarray(x)) ** 2).sum()))(layer)
    assert_close(found.state_dict(), renamed(lambda w: w.grad))
