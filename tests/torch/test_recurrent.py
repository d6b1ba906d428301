"""`nn.LSTM`, `nn.GRU`, `nn.RNN` and their cells under `torch.compile`, against eager PyTorch."""

from functools import partial

import pytest
import torch
from torch import nn

import legato as lg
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

    ours = compiled(function, dynamic=True)
    for batch, steps in (5, 6), (2, 9), (7, 2):
        assert_trains_alike(ours, function, layer, noise(quick, batch, steps, 3))
    assert len(programs) == 2


def test_other_backends_still_refuse_a_layer(quick):
    layer, x = nn.GRU(3, 4).to(quick), torch.randn(5, 2, 3, device=quick)

    def function(x):
        return layer(x)

    assert_agree(compiled(function)(x), function(x))
    assert not torch._dynamo.config.allow_rnn
    with pytest.raises(torch._dynamo.exc.Unsupported, match="RNN, GRU, or LSTM"):
        torch.compile(function, backend="eager", fullgraph=True)(x)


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
