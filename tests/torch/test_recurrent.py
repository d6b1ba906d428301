"""`nn.LSTM`, `nn.GRU`, `nn.RNN` and their cells under `torch.compile`, against eager PyTorch."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn

import legato as lg
import legato.torch
from tests.torch.support import assert_agree, compiled, tensors

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "lstm": partial(nn.LSTM, 3, 4, 2, batch_first=True, bidirectional=True),
    "projected": partial(nn.LSTM, 3, 4, 2, proj_size=2, bidirectional=True),
    "projected-no-bias": partial(nn.LSTM, 3, 4, bias=False, proj_size=2),
    "gru": partial(nn.GRU, 3, 4, bias=False, bidirectional=True),
    "tanh": partial(nn.RNN, 3, 4, 2, batch_first=True),
    "relu": partial(nn.RNN, 3, 4, nonlinearity="relu", bidirectional=True),
}
EAGER = {"backend": "eager", "fullgraph": True}


@pytest.fixture
def quick(place):
    """`place`, with the CPU's graphs on the interpreter, as compiling them takes longest."""
    with lg.default_device("reference"):
        yield place


def with_gradients(function, module, *arguments):
    """The results, and the gradients of the weights and of the arguments."""
    results = function(*arguments)
    outputs = [y for y in tensors(results) if y.requires_grad]
    loss = sum((y.float() + n).sin().sum() for n, y in enumerate(outputs))
    inputs = [x for x in tensors(arguments) if x.requires_grad]
    return results, torch.autograd.grad(loss, [*module.parameters(), *inputs])


def assert_trains_alike(ours, theirs, module, *arguments, tolerance=1e-4):
    assert_agree(*(with_gradients(f, module, *arguments) for f in (ours, theirs)), tolerance)


def noise(place, *shape):
    return torch.randn(shape, device=place, requires_grad=True)


def state_for(layer, x):
    """Random, and of the shape that the layer gives."""
    with torch.no_grad():
        parts = [noise(h.device, *h.shape) for h in tensors(layer(x)[1])]
    return tuple(parts) if isinstance(layer, nn.LSTM) else parts[0]


@pytest.mark.parametrize("name", LAYERS)
def test_a_bare_layer_is_captured_and_agrees(name, quick, programs):
    layer, x = LAYERS[name]().to(quick), noise(quick, 5, 6, 3)
    assert_trains_alike(compiled(layer, fullgraph=False), layer, layer, x, state_for(layer, x))
    assert len(programs) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_layer_agrees_in_inference_without_a_batch_or_a_state(mode, quick):
    layer, x = LAYERS["lstm"]().to(quick).eval(), torch.randn(5, 3, device=quick)
    with mode():
        assert_agree(compiled(layer)(x), layer(x))


def test_new_batches_and_lengths_compile_nothing(quick, programs):
    layer = LAYERS["lstm"]().to(quick)

    def function(x):
        layer.flatten_parameters()
        return layer(x)

    # In eager on a GPU, `function` would move the weights, which does compile once more.
    ours = compiled(function, dynamic=True)
    for batch, steps in (5, 6), (2, 9), (7, 2):
        assert_trains_alike(ours, layer, layer, noise(quick, batch, steps, 3))
    assert len(programs) == 2


def test_other_backends_still_refuse_a_layer(quick):
    layer, x = nn.GRU(3, 4).to(quick), torch.randn(5, 2, 3, device=quick)

    def function(x):
        return layer(x)

    assert_agree(compiled(function)(x), function(x))
    assert not torch._dynamo.config.allow_rnn
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN, GRU, or LSTM"):
        torch.compile(function, **EAGER)(x)
    pack = torch.compile(lambda x: rnn.pack_padded_sequence(x, [5, 2]), **EAGER)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="marked as skipped"):
        pack(x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["lstm", "projected", "gru", "tanh"])
def test_autocast_gives_eager_s_dtypes(name, dtype, quick):
    if quick.type == "cpu" and dtype == torch.float16:
        pytest.skip("oneDNN has no float16 LSTM on most CPUs")
    layer, x = LAYERS[name]().to(quick), noise(quick, 5, 6, 3)
    function = torch.autocast(quick.type, dtype)(lambda x: layer(x))
    assert_trains_alike(compiled(function), function, layer, x, tolerance=0.04)


@pytest.mark.parametrize(
    "make", [nn.LSTMCell, nn.GRUCell, nn.RNNCell, partial(nn.RNNCell, nonlinearity="relu")]
)
def test_cells_agree_at_any_batch(make, quick, programs):
    cell = make(3, 4, bias=make is not nn.GRUCell).to(quick)

    def function(x):
        return cell(x[1], cell(x[0]))

    ours = compiled(function, dynamic=True)
    for batch in (5, 7):
        assert_trains_alike(ours, function, cell, noise(quick, 2, batch, 3))
    assert len(programs) == 2


def test_a_process_that_never_imports_legato_captures_a_layer():
    script = (
        "import torch; layer, x = torch.nn.GRU(3, 4), torch.randn(5, 2, 3);"
        "ours = torch.compile(layer, backend='legato', fullgraph=True);"
        "torch.testing.assert_close(ours(x), layer(x))"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_dropout_acts_between_layers_and_the_backward_sees_its_mask(quick):
    layer = nn.RNN(8, 8, 2, nonlinearity="relu", bias=False, dropout=0.25).to(quick)
    for name, weight in layer.named_parameters():
        weight.data.copy_(torch.eye(8) * ("_ih_" in name))
    x, ours = torch.ones(20, 10, 8, device=quick, requires_grad=True), compiled(layer)
    y = ours(x)[0]
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (y == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
    assert_agree(torch.autograd.grad(y.sum(), x), y)
    assert not torch.equal(ours(x)[0], y)
    layer.eval()
    assert_agree(ours(x), layer(x))


def test_weights_that_are_computed_are_followed_as_they_change(quick):
    layer = nn.utils.parametrizations.weight_norm(nn.GRU(3, 4), "weight_hh_l0").to(quick)
    ours, x = compiled(layer), noise(quick, 5, 2, 3)
    for _ in range(3):
        assert_trains_alike(ours, layer, layer, x)
        layer.parametrizations.weight_hh_l0.original0.data.mul_(1.5)


def test_a_layer_under_a_function_transform_is_left_to_eager(quick):
    layer, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    function = torch.func.grad(lambda x: layer(x)[0].sum())
    assert_agree(compiled(lambda x: function(x), fullgraph=False)(x), function(x))


@pytest.mark.parametrize("make", [LAYERS["projected"], LAYERS["relu"], partial(nn.GRUCell, 3, 4)])
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_an_exported_layer_agrees(make, quick):
    layer, x = make(), torch.randn(5, 3)
    program = legato.torch.load(torch.export.export(layer, (x,)), device="reference")
    assert_agree([torch.from_dlpack(y) for y in lg.tree.leaves(program(x.numpy()))], layer(x))


@pytest.mark.parametrize("name", ["lstm", "projected", "gru", "relu"])
@pytest.mark.filterwarnings("ignore:The tensor attributes")
def test_both_directions_of_a_layer_are_one_kernel(name):
    layer = LAYERS[name]()
    exported = torch.export.export(layer, (torch.randn(8, 8, 3),))
    plan = str(legato.torch.load(exported, target="sm_90").explain())
    assert plan.count("persistent_scan") == layer.num_layers


def batches(place, is_sorted):
    for lengths in [5, 2, 7, 2, 1], [4, 6, 6, 1, 3, 2], [1, 1]:
        lengths = torch.tensor(sorted(lengths, reverse=True) if is_sorted else lengths)
        yield noise(place, max(lengths) + 1, len(lengths), 3), lengths


@pytest.mark.parametrize(
    ("name", "is_sorted", "options"),
    [
        ("lstm", False, {"batch_first": True}),
        ("projected", True, {"padding_value": 2.0, "total_length": 9}),
        ("relu", False, {}),
    ],
)
def test_packing_is_in_the_graph_and_new_lengths_compile_nothing(
    name, is_sorted, options, quick, programs
):
    layer = LAYERS[name]().to(quick)

    def function(x, lengths):
        y, state = layer(rnn.pack_padded_sequence(x, lengths, enforce_sorted=is_sorted))
        return y, state, rnn.pad_packed_sequence(y, **options)

    ours = compiled(function, fullgraph=False, dynamic=True)
    for x, lengths in batches(quick, is_sorted):
        assert_trains_alike(ours, function, layer, x, lengths)
    assert len(programs) == 2


@pytest.mark.parametrize(("is_sorted", "has_state"), [(True, False), (False, True)])
def test_a_packed_sequence_comes_in_from_outside(is_sorted, has_state, quick, programs):
    layer = LAYERS["gru"]().to(quick)
    ours = compiled(layer, dynamic=True)
    for x, lengths in list(batches(quick, is_sorted))[:2]:
        packed = rnn.pack_padded_sequence(x.detach(), lengths, enforce_sorted=is_sorted)
        packed.data.requires_grad_()
        state = state_for(layer, packed) if has_state else None
        assert_trains_alike(ours, layer, layer, packed, state)
    assert len(programs) == 2


def test_a_list_of_sequences_is_packed_at_any_lengths(quick, programs):
    def function(*sequences):
        return rnn.pack_sequence(sequences, enforce_sorted=False)

    ours = compiled(function, dynamic=True)
    for lengths in (4, 5), (7, 2), (6, 6):
        sequences = [torch.randn(n, 3, device=quick) for n in lengths]
        assert_agree(ours(*sequences), function(*sequences))
    assert len(programs) == 2  # PyTorch sorts the lengths between them.


def test_bad_lengths_are_refused(quick):
    x = torch.randn(5, 3, 2, device=quick)
    ours = compiled(lambda lengths: rnn.pack_padded_sequence(x, lengths))
    for lengths in [3, 2, 0], [0, 0, 0], [2, 1, -9], [6, 2, 1]:
        with pytest.raises(RuntimeError, match="from 1 to that of the input"):
            ours(torch.tensor(lengths))
    with pytest.raises(RuntimeError, match="decreasing order"):
        ours(torch.tensor([2, 3, 1]))


def test_a_gradient_that_needs_a_packed_size_breaks_the_graph(quick):
    layer = LAYERS["gru"]().to(quick)

    def function(x, lengths):
        return rnn.pad_packed_sequence(layer(rnn.pack_padded_sequence(x, lengths))[0])[0].std(0)

    x, lengths = next(batches(quick, True))
    assert_trains_alike(compiled(function, fullgraph=False), function, layer, x, lengths)


class Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 6, 3, stride=2, padding=1)
        self.lstm = nn.LSTM(6, 4, bidirectional=True)
        self.head = nn.Linear(8, 5)

    def forward(self, features, frames, labels, counts):
        x, frames = self.conv(features).relu().permute(2, 0, 1), (frames + 1) // 2
        self.lstm.flatten_parameters()
        packed = self.lstm(rnn.pack_padded_sequence(x, frames, enforce_sorted=False))[0]
        y, frames = rnn.pad_packed_sequence(packed)
        return functional.ctc_loss(self.head(y).log_softmax(-1), labels, frames, counts)


def test_a_conv_lstm_ctc_model_trains_with_no_fallback(place):
    model = Recognizer().to(place)
    ours = compiled(model, options={"fallback": False})
    labels, counts = torch.randint(1, 5, (3, 2), device=place), torch.tensor([2, 1, 2])
    for frames in torch.tensor([[9, 16, 12], [11, 3, 8]]):
        assert_trains_alike(ours, model, model, noise(place, 3, 3, 16), frames, labels, counts)


def test_equal_lengths_are_packed_in_eager_s_order(place):
    def function(x, lengths):
        return tuple(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))

    x, lengths = torch.randn(3, 40, device=place), torch.randint(1, 4, [40])
    ours = torch.compile(function, backend="legato", fullgraph=True, options={"fallback": False})
    assert_agree(ours(x, lengths), function(x, lengths), 0)
