import numpy as np
import pytest
import torch

import legato as lg
from legato import nn
from tests.support import assert_close, normal

# A name, its arguments, and the shape of an input.
CASES = [
    ("Linear", (40, 30), {}, (2, 3, 40)),
    ("Linear", (40, 30, False), {}, (40,)),
    ("Embedding", (50, 20), {}, None),
    ("Embedding", (50, 20, -48), {}, None),
    ("LayerNorm", ((3, 8), 1e-2), {}, (2, 3, 8)),
    ("LayerNorm", (8,), {"bias": False}, (2, 8)),
    ("LayerNorm", (8,), {"elementwise_affine": False}, (2, 8)),
    ("RMSNorm", (8,), {}, (2, 8)),
    ("RMSNorm", ([3, 8], 0.1), {}, (2, 3, 8)),
    ("Conv1d", (8, 40, 3, 2, 1), {}, (2, 8, 9)),
    ("Conv1d", (8, 40, 4), {"padding": "same", "padding_mode": "circular"}, (8, 9)),
    ("Conv1d", (8, 40, 3, 1, 2, 2, 2, False, "replicate"), {}, (2, 8, 9)),
    ("Conv2d", (4, 40, (3, 2), (2, 1), (1, 0)), {"groups": 2}, (2, 4, 6, 5)),
    ("Conv2d", (4, 40, 3), {"padding": (2, 1), "padding_mode": "reflect"}, (2, 4, 6, 5)),
    ("LSTM", (5, 12), {}, (4, 3, 5)),
    ("LSTM", (5, 12, 2, False, True), {}, (3, 4, 5)),
    ("LSTM", (5, 12, 2), {"bidirectional": True}, (4, 5)),
    ("LSTM", (5, 12, 2), {"bidirectional": True, "proj_size": 7}, (4, 3, 5)),
    ("LSTM", (5, 12, 1, False), {"proj_size": 7}, (4, 5)),
]
each_layer = pytest.mark.parametrize(("name", "args", "options", "shape"), CASES, ids=str)


@pytest.fixture(autouse=True)
def on_reference():
    torch.manual_seed(0)
    with lg.default_device("reference"):
        yield


@each_layer
def test_a_layer_with_pytorchs_weights_has_its_results_and_gradients(name, args, options, shape):
    peer = getattr(torch.nn, name)(*args, **options)
    peer.load_state_dict({k: x + torch.randn_like(x) * 0.1 for k, x in peer.state_dict().items()})
    layer = nn.skip_init(getattr(nn, name), *args, **options).load_state_dict(peer.state_dict())
    x = np.array([[2, 7, 2], [49, 0, 1]]) if shape is None else normal(*shape)
    expected = lg.tree.leaves(peer(torch.from_numpy(x)))
    for found, wanted in zip(lg.tree.leaves(layer(x)), expected, strict=True):
        assert_close(found, wanted.detach().numpy(), 1e-5)

    gradients = lg.grad(lambda m: sum((y**3).sum() for y in lg.tree.leaves(m(x))))(layer)
    assert list(gradients.state_dict()) == list(peer.state_dict())
    if peer.state_dict():
        sum((y**3).sum() for y in expected).backward()
    for key, weight in peer.named_parameters():
        assert_close(gradients.state_dict()[key], weight.grad.numpy(), 1e-4)


@each_layer
def test_initial_weights_are_distributed_as_pytorchs(name, args, options, shape):
    def draws(make):
        states = [make(seed).state_dict() for seed in range(12)]
        return {key: np.stack([np.asarray(x[key]) for x in states]) for key in states[0]}

    def ours(seed):
        key = {} if "Norm" in name else {"key": lg.random.key(seed)}
        return getattr(nn, name)(*args, **options, **key)

    found, expected = draws(ours), draws(lambda seed: getattr(torch.nn, name)(*args, **options))
    assert list(found) == list(expected)
    for key, wanted in expected.items():
        assert (found[key].shape, found[key].dtype) == (wanted.shape, wanted.dtype)
        assert np.array_equal(found[key] == 0, wanted == 0)
        levels = [0.01, 0.25, 0.5, 0.75, 0.99]
        gaps = np.quantile(found[key], levels) - np.quantile(wanted, levels)
        assert np.abs(gaps).max() <= 0.3 * wanted.std()


def test_each_weight_has_draws_of_its_own_which_the_key_decides():
    first, again = (nn.LSTM(4, 4, key=lg.random.key(1)).state_dict() for _ in range(2))
    assert len({str(x.tolist()) for x in first.values()}) == 4
    assert all(first[name].tolist() == again[name].tolist() for name in first)


@pytest.mark.parametrize("proj_size", [0, 2])
def test_an_lstm_takes_a_first_state_and_lengths_and_drops_out_only_with_a_key(proj_size):
    options = {"batch_first": True, "dropout": 0.5, "bidirectional": True, "proj_size": proj_size}
    peer = torch.nn.LSTM(5, 6, 2, **options).eval().requires_grad_(False)
    layer = nn.skip_init(nn.LSTM, 5, 6, 2, **options).load_state_dict(peer.state_dict())
    hx = torch.randn(4, 3, proj_size or 6), torch.randn(4, 3, 6)
    x, lengths = torch.randn(3, 4, 5), [4, 2, 1]
    packed, state = peer(torch.nn.utils.rnn.pack_padded_sequence(x, lengths, True), hx)
    expected = torch.nn.utils.rnn.pad_packed_sequence(packed, True)[0], *state
    found = lg.tree.leaves(layer(x, hx, lengths=lengths))
    for ours, wanted in zip(found, expected, strict=True):
        assert_close(ours, wanted.numpy(), 1e-5)
    dropped = layer(x, hx, lengths=lengths, key=lg.random.key(0))[0]
    assert np.abs(np.asarray(dropped - found[0])).max() > 1e-3


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 3), "Linear needs key="),
        (lambda: nn.Linear(2.5, 3), "in_features must be an integer"),
        (lambda: nn.Embedding(4, 3, 4), "padding_idx 4 is not of 4 rows"),
        (lambda: nn.Conv1d(3, 4, 1, groups=2), "2 groups do not divide"),
        (lambda: nn.Conv2d(3, 4, 3, 2, "same"), "needs a stride of 1"),
        (lambda: nn.Conv2d(3, 4, 3, padding_mode="edge"), "padding_mode"),
        (lambda: nn.LSTM(3, 4, proj_size=4), "proj_size must be below the hidden_size of 4"),
        (lambda: nn.skip_init(nn.LSTM, 3, 4)(normal(5, 2, 3), (normal(2, 4),) * 2), "each of hx"),
        (lambda: nn.skip_init(nn.Linear, 2, 3)(normal(2)), "Spec"),
    ],
)
def test_a_bad_argument_is_refused(make, message):
    with pytest.raises(lg.Error, match=message):
        make()
