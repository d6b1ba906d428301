"""What `torch.compile(backend="legato")` promises beyond agreeing on whole models."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import legato as lg
from legato.torch import backend
from legato.torch.dynamo import compiled as compiled_graphs
from legato.torch.dynamo import saved_tensors
from tests.torch.support import assert_agree, compiled


@pytest.fixture
def graphs(monkeypatch):
    """The names of the ops in each graph that reaches legato."""
    seen = []

    def noting(module, *rest):
        seen.append([str(x.target) for x in module.graph.nodes if x.op == "call_function"])
        return compiled_graphs.Compiled(module, *rest)

    monkeypatch.setattr(backend, "Compiled", noting)
    return seen


def with_gradients(function, *inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(result, inputs, torch.ones_like(result))


def test_a_loss_through_stft_and_istft_has_its_gradients_and_stays_small(place, graphs):
    def loss(x, gains, window):
        z = torch.stft(x, 64, 16, window=window, return_complex=True)
        y = torch.istft(z * gains[:, None], 64, 16, window=window, length=x.shape[-1])
        return (y - x.flip(0)).square().mean() + z.abs().add(1).log().mean()

    ours = compiled(loss)
    for samples in (400, 530):
        inputs = torch.randn(2, samples), torch.rand(33), torch.hann_window(64)
        inputs = [x.to(place).requires_grad_() for x in inputs]
        assert_agree(with_gradients(ours, *inputs), with_gradients(loss, *inputs))
    assert {"legato.stft.default", "legato.istft.default"} <= set(graphs[0])
    assert len(graphs[0]) < 30


def test_attention_convolution_and_norms_stay_whole(place, graphs):
    layer = nn.TransformerEncoderLayer(16, 2, 24, dropout=0, batch_first=True)
    model = nn.Sequential(nn.Conv1d(6, 6, 3), nn.GroupNorm(2, 6), nn.RMSNorm(16), layer).to(place)
    x = torch.randn(2, 6, 18, device=place, requires_grad=True)
    weights = torch.randn(2, 6, 16, device=place)
    sides = (lambda x, f=f: f(x) * weights for f in (compiled(model), model))
    assert_agree(*(with_gradients(side, x) for side in sides))
    for name in ("scaled_dot_product_attention", "group_norm", "rms_norm", "layer_norm"):
        assert f"legato.{name}{'_forward' * ('attention' in name)}.default" in graphs[0]
        assert f"legato.{name}_backward.default" in graphs[1]
    assert "aten.convolution.default" in graphs[0]
    with torch.inference_mode():
        assert_agree(compiled(model.eval())(x), model(x))


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_layers_of_inference_agree(norm_first, place):
    options = {"batch_first": True, "norm_first": norm_first, "activation": "gelu"}
    layer = nn.TransformerEncoderLayer(16, 2, 24, **options).eval().to(place)
    x, padding = torch.randn(2, 5, 16, device=place), torch.eye(2, 5, device=place).bool()

    def function(x):
        attended = layer.self_attn(x, x, x, key_padding_mask=padding)
        return layer(x), layer(x, src_key_padding_mask=padding), attended

    with torch.no_grad():
        assert_agree(compiled(function)(x), function(x))


def test_a_recurrent_layer_is_one_op(place, graphs):
    lstm, x = nn.LSTM(3, 4, 2).to(place), torch.randn(5, 1, 3, device=place, requires_grad=True)
    found = with_gradients(compiled(lambda x: lstm(x)[0]), x)
    assert_agree(found, with_gradients(lambda x: lstm(x)[0], x))
    assert "legato.lstm_input.default" in graphs[0]


@pytest.mark.parametrize(("reach", "dropped"), [(9, True), (0, True), (1, False)])
def test_a_fixed_mask_and_a_scaling_of_the_queries_go_into_attention(reach, dropped, cpu, programs):
    def function(q, k):
        mask = torch.arange(6) <= torch.arange(6)[:, None] + reach
        q = (q * 0.3).transpose(1, 2)
        return functional.scaled_dot_product_attention(q, k, k, mask, scale=0.5)

    q, k = torch.randn(1, 6, 2, 4), torch.randn(1, 2, 6, 4)
    assert_agree(compiled(function)(q, k), function(q, k))
    (node,) = (x for x in programs[0]._traced.graph.pruned().nodes if x.op.name == "attention")
    assert (len(node.inputs) == 3, node.params["causal"]) == (dropped, reach == 0)
    assert node.params["scale"] == float(np.float32(0.3)) / 2


@pytest.mark.parametrize(("axis", "key_heads"), [(2, 2), (1, 6)], ids=["grouped", "tiled"])
def test_key_heads_that_a_model_repeats_go_into_attention_once(axis, key_heads, cpu, programs):
    def function(q, k):
        k = k.unsqueeze(axis)
        k = k.expand(*k.shape[:axis], 3, *k.shape[axis + 1 :]).reshape(2, 6, 5, 4)
        return functional.scaled_dot_product_attention(q, k, k)

    q, k = torch.randn(2, 6, 1, 4), torch.randn(2, 2, 5, 4)
    assert_agree(compiled(function)(q, k), function(q, k))
    (node,) = (x for x in programs[0]._traced.graph.pruned().nodes if x.op.name == "attention")
    assert node.inputs[1].type.shape[1] == key_heads


@pytest.mark.parametrize("causal", [False, True])
def test_attentions_backward_keeps_the_forwards_statistics(causal, place, programs):
    def function(q, k, bias):
        mask = None if causal else bias
        return functional.scaled_dot_product_attention(q, k, k, mask, is_causal=causal) * bias.sum()

    shapes = (2, 3, 2, 5, 4), (3, 2, 7, 4), (5, 7)
    inputs = [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]
    assert_agree(with_gradients(compiled(function), *inputs), with_gradients(function, *inputs))
    ops = [[x.op.name for x in each._traced.graph.pruned().nodes] for each in programs]
    assert ["attention_forward" in names for names in ops] == [True, False]


def test_symbolic_ints_serve_as_positions_of_either_sign_and_as_options(place):
    def function(x, n):
        return functional.leaky_relu(x[:, n:], n), x[n] * n

    ours, x = compiled(function, dynamic=True), torch.randn(6, 7, device=place)
    for n in (2, -3):
        assert_agree(ours(x, n), function(x, n))
    slices = compiled(lambda x, n: x[:, n:] + x[n, 0], dynamic=True)
    for n in (2, 4, -3, -2):
        assert_agree(slices(x, n), x[:, n:] + x[n, 0])


def test_new_lengths_compile_nothing(cpu):
    def function(x, n):
        return functional.pad(x[:, 1:], (0, 2)).reshape(-1)[::2] * n / x.shape[1], x.shape[1] + n

    torch.compiler.reset()
    ours, counts = compiled(function, dynamic=True), set()
    for length, n in ((5, 3), (9, -4), (30, 2)):
        x = torch.randn(3, length)
        assert_agree(ours(x, n), function(x, n))
        assert ours(x, n)[1] == length + n
        counts.add(lg.compile_count())
    assert len(counts) == 1


def test_weights_are_read_at_each_call_however_they_change(place):
    def make():
        return (
            nn.Sequential(nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 8)).eval().to(place)
        )

    model, x = make(), torch.randn(2, 8, 10, 10, device=place)
    ours = compiled(model)
    changes = [
        lambda: None,
        lambda: model[0].weight.mul_(2),
        lambda: model[2].weight.data.add_(1),  # PyTorch does not count this one.
        lambda: model[1].running_var.fill_(4),
        lambda: model.load_state_dict(make().state_dict()),
        lambda: setattr(model[2].weight, "data", torch.randn(8, 8, device=place)),
        lambda: model.load_state_dict(make().state_dict(), assign=True),
    ]
    with torch.no_grad():
        for change in changes:
            change()
            assert_agree(ours(x), model(x))


def test_one_graph_serves_many_layers(place):
    layers = [nn.Linear(32, 32).to(place) for _ in range(12)]
    apply, x = (
        compiled(lambda layer, x: layer(layer(x).relu()) + 1),
        torch.randn(40, 32, device=place),
    )
    with torch.no_grad():
        for layer in layers * 2:
            assert_agree(apply(layer, x), layer(layer(x).relu()) + 1)


def test_a_compiled_model_does_not_keep_its_weights_alive(place):
    model = nn.Linear(4, 4).to(place)
    with torch.no_grad():
        compiled(lambda model, x: model(x))(model, torch.ones(4, device=place))
    memory = weakref.ref(model.weight.untyped_storage())
    del model
    gc.collect()
    assert memory() is None


def test_mutated_inputs_and_buffers_are_written_back(place):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x, cache, at):
            self.total.add_(x.sum(0))
            cache[:, 1] = self.total[:2]
            cache.index_copy_(1, at, x[:2, :1])
            return x.mul_(2) + 1

    def run(model):
        whole, cache = torch.arange(40.0, device=place).view(5, 8), torch.zeros(2, 4, device=place)
        at = torch.tensor([3], device=place)
        return [model(whole[1:, 1:7:2], cache, at) for _ in range(3)], whole, cache, model.total

    assert_agree(run(compiled(Counter().to(place))), run(Counter().to(place)))


def test_strided_tensors_give_results_with_eagers_strides(place):
    base = torch.randn(4, 6, 5, 3, device=place)
    views = base.permute(0, 3, 1, 2), base[1:, ::2], base[:, :1].expand(4, 6, 5, 3), base[1:]
    ours = compiled(lambda x: x.sin() * 2, dynamic=False)
    for x in (*views, base.to(torch.complex64).mul(1j).conj()):
        assert_agree(ours(x), x.sin() * 2)
        assert ours(x).stride() == (x.sin() * 2).stride()


def test_results_share_memory_as_in_eager_and_belong_to_the_caller(place):
    ours = compiled(lambda x: (x.T[1:], y := x + 1, y[0], y.view(-1)))
    x = torch.zeros(2, 3, device=place)
    of_x, y, row, flat = ours(x)
    later = [ours(torch.full_like(x, n))[1] for n in range(5)]
    x += 5
    y += 1
    assert (of_x.unique().item(), row.unique().item(), flat.unique().item()) == (5, 2, 2)
    assert [z.unique().item() for z in later] == [1, 2, 3, 4, 5]


def test_a_convolution_is_saved_beside_a_flat_view_of_it(place, monkeypatch):
    def f(x, w):
        y = functional.conv2d(x, w)
        flat = y.flatten(1).float()
        return functional.layer_norm(flat, flat.shape[1:]), functional.conv2d(y, w)

    def gradients(function):
        return torch.autograd.grad([y.tanh().sum() for y in function(x, w)], [x, w])

    def as_on_a_gpu(graph):
        return set(graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default))

    monkeypatch.setattr(saved_tensors, "_following_convolutions", as_on_a_gpu)
    shapes = (2, 8, 6, 6), (8, 8, 1, 1)
    x, w = (torch.randn(s, device=place).div(4).half().requires_grad_() for s in shapes)
    assert_agree(gradients(compiled(f, dynamic=True)), gradients(f), 1e-2)


def test_autocast_gives_eagers_dtypes_and_gradients(place):
    model = nn.Sequential(nn.Conv1d(8, 8, 3), nn.GELU(), nn.Linear(16, 16), nn.LayerNorm(16))
    model, x = model.to(place), torch.randn(4, 8, 18, device=place, requires_grad=True)

    def function(x):
        with torch.autocast(place.type, torch.bfloat16):
            h = model(x)[None]
            return functional.scaled_dot_product_attention(h, h, h, is_causal=True) * h

    assert_agree(with_gradients(compiled(function), x), with_gradients(function, x), 6e-2)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_follows_the_seed_and_its_backward_drops_the_same(checkpointed, place):
    def drop(x):
        return functional.dropout(x, 0.25)

    ours = compiled(lambda x: checkpoint(drop, x, use_reentrant=False) if checkpointed else drop(x))
    x = torch.ones(10000, device=place, requires_grad=True)
    torch.manual_seed(1)
    (first, (gradient,)), second = with_gradients(ours, x), ours(x)
    torch.manual_seed(1)
    assert torch.equal(first, ours(x)) and not torch.equal(first, second)
    assert torch.equal(gradient, first)
    assert first.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (first == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)


def test_attentions_dropout_drops_the_same_weights_in_the_backward(place):
    q, v = torch.zeros(1, 1, 64, 64, device=place), torch.eye(64, device=place)[None, None]
    ours = compiled(lambda v: functional.scaled_dot_product_attention(q, q, v, dropout_p=0.5))
    weights, (gradient,) = with_gradients(ours, v.requires_grad_())
    assert weights.unique().tolist() == [0, 2 / 64]
    assert_agree(gradient[..., 0], weights.sum(-2))


def test_complex_tensors_have_their_gradients(place):
    def function(z, angles):
        spectrum = torch.fft.fft(z * torch.polar(angles.abs(), angles)).conj()
        return torch.fft.irfft(spectrum).square().sum(-1) + torch.view_as_real(z).sum()

    inputs = torch.randn(3, 9, dtype=torch.complex64), torch.randn(9)
    inputs = [x.to(place).requires_grad_() for x in inputs]
    assert_agree(with_gradients(compiled(function), *inputs), with_gradients(function, *inputs))


def test_the_graph_may_be_kept_for_a_second_backward(place):
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1)).to(place)
    twin, x = copy.deepcopy(model), torch.randn(3, 4, device=place)
    for loss in (compiled(twin)(x).sum(), model(x).sum()):
        loss.backward(retain_graph=True)
        loss.backward()
    assert_agree(*([p.grad for p in side.parameters()] for side in (twin, model)))


def test_sizes_numbers_and_branches_that_depend_on_data(place):
    def function(x, scale):
        kept = x[x > 0]
        chosen = torch.cond(x.sum() > 0, lambda: x * 2, lambda: x - 1)
        return kept.cumsum(0), kept.shape[0], chosen * x.max().item() * scale, x.cpu() + 1

    ours = compiled(function)
    for values in ([1.0, -2, 3], [-5.0, 2, -1]):
        x, scale = torch.tensor(values, device=place), torch.tensor(0.5)
        assert_agree(ours(x, scale), function(x, scale))
        assert ours(x, scale)[1] == sum(value > 0 for value in values)


def test_a_bad_index_or_a_false_assertion_raises_at_the_call(place):
    def function(table, rows):
        torch._assert_async((rows != 2).all(), "row 2 is reserved")
        x = functional.embedding(rows, table)
        return (x @ table.T).relu() @ table

    ours, table = compiled(function), torch.eye(4, device=place)
    for row, message in [
        (1, ""),
        (4, "embedding"),
        (-1, "embedding"),
        (2, "reserved"),
        (3, ""),
    ] * 2:
        rows = torch.full((40,), row, device=place)
        if place.type == "cuda":
            torch.cuda._sleep(10**7)
        if message:
            with pytest.raises(IndexError, match=message):
                ours(table, rows)
        else:
            assert torch.equal(ours(table, rows), table[rows])


def test_pytorchs_dispatcher_is_left_as_it_was():
    op = torch.ops.aten.layer_norm.default
    before = dict(op.py_kernels)
    compiled(lambda x: functional.layer_norm(x, [3]))(torch.randn(2, 3))
    assert op.py_kernels == before


def test_calls_are_ordered_with_the_current_stream(gpu):
    torch.compiler.reset()
    ours, stream = compiled(lambda x: (x @ x).relu() @ x + 1), torch.cuda.Stream()
    x, results = torch.empty(1024, 1024, device="cuda"), []
    for context in (torch.cuda.default_stream(), stream):
        torch.cuda.synchronize()
        with torch.cuda.stream(context):
            for n in range(20):
                torch.cuda._sleep(10**6)
                results.append(ours(x.fill_(n % 3)).max())
                x.fill_(torch.nan)
    torch.cuda.synchronize()
    assert [y.item() for y in results] == [2**20 * (n % 3) ** 3 + 1 for n in range(20)] * 2


def test_tf32_is_used_only_if_pytorch_is_told_to(gpu, monkeypatch):
    torch.compiler.reset()
    a, b = torch.full((256, 256), 1 + 2**-12, device="cuda"), torch.ones(256, 256, device="cuda")
    ours = compiled(lambda a, b: a @ b)
    assert ours(a, b).unique().item() == 256.0625
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert ours(a, b).unique().item() == 256


def test_draws_that_look_alike_differ_in_training(place):
    x = torch.zeros(100, device=place, requires_grad=True)
    first, second = compiled(lambda x: (x + torch.randn_like(x), x + torch.randn_like(x)))(x)
    assert (first != second).all()


def test_a_backward_that_would_draw_again_is_refused():
    def function(x):
        return torch.cond(x.sum() > 0, functional.dropout, torch.sin, [x])

    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="would draw"):
        compiled(function)(x)


def test_a_position_from_data_may_count_from_the_end(place):
    def function(x, position):
        n = position.item()
        return x.select(1, n).sin().sum() + x[n:].cos().sum()

    x = torch.randn(4, 4, device=place, requires_grad=True)
    ours = torch.compile(function, backend="legato", fullgraph=True)
    for n in (1, -1, -4):
        losses = [side(x, torch.tensor(n, device=place)) for side in (ours, function)]
        assert_agree(*((loss, torch.autograd.grad(loss, x)) for loss in losses))


def test_as_strided_never_reads_from_another_offset_than_it_was_traced_at(cpu):
    ours, base = compiled(lambda x: x.as_strided([3], [2], 4) + 0), torch.arange(20.0)
    assert ours(base[2:12]).tolist() == [4, 6, 8]
    with pytest.raises(ValueError, match="offset 2"):
        ours(base[3:13])
    with pytest.raises(lg.CompileError, match="outside its argument"):
        compiled(lambda x: x.as_strided([3], [2], 0) + 0)(base[2:12])


@pytest.mark.parametrize("dim", [0, 2, None])
def test_a_layer_with_weight_norm_trains(dim, place):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 4), dim=dim).to(place)
    x, weights = torch.randn(2, 2, 9, device=place), list(layer.parameters())
    losses = (side(x).square().sum() for side in (compiled(lambda x: layer(x)), layer))
    assert_agree(*(torch.autograd.grad(loss, weights) for loss in losses))


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimizers_step_compiles(foreach, place):
    def trained(wrap):
        weights = [torch.full([n], 0.5 * n, device=place, requires_grad=True) for n in (2, 3)]
        optimizer = torch.optim.AdamW(weights, 0.1, foreach=foreach)

        @wrap
        def step():
            nn.utils.clip_grad_norm_(weights, 1, foreach=foreach)
            optimizer.step()

        for _ in range(3):
            for x in weights:
                x.grad = x.detach().cumsum(0)
            step()
        return weights

    assert_agree(trained(lambda f: compiled(f, fullgraph=False)), trained(lambda f: f))


def test_function_transforms_may_be_inside(place):
    gradients = torch.func.vmap(torch.func.grad(lambda x: functional.layer_norm(x, [4])[0]))
    x = torch.randn(3, 4, device=place)
    assert_agree(compiled(gradients)(x), gradients(x))


@pytest.mark.filterwarnings("ignore:legato runs these ops in PyTorch")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.avg_pool2d(x, 2),
        lambda x: functional.scaled_dot_product_attention(x, x, x),
    ],
    ids=["avg_pool2d", "attention"],
)
def test_a_transform_differentiates_an_op_that_is_otherwise_kept_whole(place, function):
    gradient = torch.func.grad(lambda x: function(x).square().sum())
    x = torch.randn(2, 2, 4, 8, device=place)
    assert_agree(torch.compile(gradient, backend="legato")(x), gradient(x))


def test_windows_and_a_dynamic_length_under_another_default_dtype(cpu):
    def function(n):
        makers = (
            torch.hann_window,
            torch.hamming_window,
            torch.blackman_window,
            torch.bartlett_window,
        )
        windows = [make(6, periodic) for make in makers for periodic in (True, False)]
        return windows, torch.hann_window(1), torch.fft.rfftfreq(6, 0.5), torch.ones(n).cumsum(0)

    torch.set_default_dtype(torch.float64)
    try:
        assert_agree(compiled(function, dynamic=True)(5), function(5), 1e-12)
    finally:
        torch.set_default_dtype(torch.float32)
