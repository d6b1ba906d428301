"""LSTM and GRU layers and their gradients, against PyTorch's on packed sequences."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import legato as lg
from tests.support import assert_close, kernel_names, normal

FEATURES, SIZE = 3, 5


def weights_of(cell, dtype=np.float32, size=SIZE):
    gates = size * (4 if cell == "lstm" else 3)
    shapes = [(gates, FEATURES), (gates, size), (gates,), (gates,)]
    scale = (size - 1) ** -0.5
    return [(normal(*shape, seed=n) * scale).astype(dtype) for n, shape in enumerate(shapes)]


def state_of(cell, batch):
    h, c = normal(2, batch, SIZE)
    return (h, c) if cell == "lstm" else h


def in_pytorch(cell, x, weights, state, lengths, reverse):
    """The results, and the gradients of the sum of their sines."""
    operands = lg.tree.map(lambda a: torch.tensor(a, requires_grad=True), (x, weights, state))
    x, weights, state = operands
    module = getattr(torch.nn, cell.upper())(FEATURES, SIZE, bidirectional=True)
    both = dict(zip(module.state_dict(), [*weights, *weights], strict=True))
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    start = lg.tree.map(lambda a: torch.stack([a, a]), state)
    y, last = torch.func.functional_call(module, both, (packed, start), tie_weights=False)
    y = pad_packed_sequence(y, batch_first=True, total_length=x.shape[1])[0]
    results = y.chunk(2, -1)[reverse], lg.tree.map(lambda a: a[int(reverse)], last)
    sum(a.sin().sum() for a in lg.tree.leaves(results)).backward()
    return lg.tree.map(torch.detach, results), lg.tree.map(lambda a: a.grad, operands)


@pytest.mark.parametrize(("cell", "reverse"), [("lstm", True), ("gru", False)])
def test_results_and_gradients_are_pytorchs_at_any_batch_and_length(device, cell, reverse):
    @lg.jit(dynamic={"x": {0: "batch", 1: "time"}, "state": {0: "batch"}, "lengths": {0: "batch"}})
    def ours(x, weights, state, lengths):
        def loss(x, weights, state):
            layer = getattr(lg.nn, cell)
            results = layer(x, *weights, state=state, lengths=lengths, reverse=reverse)
            return sum(lg.sin(a).sum() for a in lg.tree.leaves(results)), results

        return lg.grad(loss, (0, 1, 2), has_aux=True)(x, weights, state)[::-1]

    for lengths in ([4, 7, 1], [1]):
        x = normal(len(lengths), max(lengths), FEATURES)
        operands = x, weights_of(cell), state_of(cell, len(lengths))
        wanted = in_pytorch(cell, *operands, lengths, reverse)
        x[np.arange(x.shape[1]) >= np.c_[lengths]] = np.nan
        assert_close(ours(*operands, np.array(lengths)), wanted)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_defaults_are_zeros_and_whole_rows(cell, reverse):
    x, (w_ih, w_hh, bias, _) = normal(2, 6, FEATURES), weights_of(cell)
    weights, zeros = [w_ih, w_hh, bias * 0, bias * 0], lg.tree.map(np.zeros_like, state_of(cell, 2))
    with lg.default_device("reference"):
        found = getattr(lg.nn, cell)(x, w_ih, w_hh, reverse=reverse)
    assert_close(found, in_pytorch(cell, x, weights, zeros, [6, 6], reverse)[0])


def test_gradients_need_no_jit(compiled_device):
    x, weights = normal(1, 4, FEATURES), weights_of("lstm")[:2]
    gradient = lg.grad(lambda x: lg.nn.lstm(x, *weights)[0].sum())
    assert_close(gradient(x), lg.jit(gradient, device="reference")(x))


@pytest.mark.parametrize("steps", [0, 2])
def test_a_row_of_no_steps_keeps_its_state(device, steps):
    x, h = normal(1, steps, FEATURES), state_of("gru", 1)
    found = lg.nn.gru(x, *weights_of("gru"), state=h, lengths=[0])
    assert_close(found, (np.zeros((1, steps, SIZE), np.float32), h))


def test_half_types_and_autocast_stay_near_float32(device):
    x, weights = normal(2, 6, FEATURES), weights_of("lstm")
    zeros = lg.tree.map(np.zeros_like, state_of("lstm", 2))
    wanted, _ = in_pytorch("lstm", x, weights, zeros, [6, 6], False)

    @lg.jit
    def both(*operands):
        halves = (a.astype(lg.float16) for a in operands)
        return lg.nn.lstm(*halves), lg.autocast(lg.nn.lstm, lg.float16)(*operands)

    half, mixed = both(x, *weights)
    assert_close(half, lg.tree.map(torch.Tensor.half, wanted))
    assert_close(mixed, wanted, 4e-3)
    assert_close(mixed[0], np.asarray(mixed[0]).astype(np.float16).astype(np.float32), 0)


def test_too_wide_a_layer_has_one_matmul_and_few_kernels_in_each_loop():
    def loss(x, weights):
        return lg.nn.lstm(x, *weights, lengths=lg.arange(32))[0].sum()

    shapes = (4 * 4096, FEATURES), (4 * 4096, 4096)
    operands = lg.Spec([32, 9, FEATURES]), list(map(lg.Spec, shapes))
    report = lg.jit(lg.grad(loss, (0, 1))).compile(*operands, target="sm_90").explain()
    inside = [kernel for kernel in report.kernels if kernel.within]
    assert sum("matmul" in kernel.ops for kernel in inside) == 2
    assert len(inside) <= 10


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(2, lg.float32), (17, lg.bfloat16), (96, lg.float16), (113, lg.float32), (128, lg.float32)],
    ids=str,
)
def test_resident_weights_give_the_results_of_the_reference(any_gpu, cell, size, dtype):
    def layers(x, weights, lengths):
        layer = getattr(lg.nn, cell)
        forward, state = layer(x, *weights[:2])
        return forward, layer(x, *weights, state=state, lengths=lengths, reverse=True)

    dynamic = {"x": {0: "batch", 1: "time"}, "lengths": {0: "batch"}}
    ours, reference = (lg.jit(layers, dynamic=dynamic, device=x) for x in (any_gpu, "reference"))
    for batch, steps in ((140, 37), (1, 1), (3, 0), (0, 5)):
        x = normal(batch, steps, FEATURES, dtype=dtype)
        operands = x, weights_of(cell, dtype, size), np.arange(batch)[::-1] % (steps + 1)
        assert_close(ours(*operands), reference(*operands))


@pytest.mark.parametrize(
    ("target", "size", "resident"),
    [("sm_90", 1024, True), ("sm_86", 129, True), ("sm_75", 300, True), ("sm_75", 1024, False)],
)
def test_a_layer_is_one_kernel_where_its_weights_fit_the_sms(target, size, resident):
    operands = normal(4, 9, FEATURES), *weights_of("lstm", size=size)
    assert ("persistent_scan" in kernel_names(lg.nn.lstm, *operands, target=target)) == resident


def test_only_a_gradient_stores_the_states():
    batch, steps, size = 4, 1000, 64
    operands = (
        normal(batch, steps, FEATURES, dtype=np.float16),
        *weights_of("lstm", np.float16, size),
    )
    report = lg.jit(lg.nn.lstm).compile(*operands, target="sm_90").explain()
    projections = 2 * batch * steps * 4 * size
    assert report.arena_bytes < 1.1 * projections


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": normal(4, FEATURES)}, "x must have 3 axes"),
        ({"x": normal(2, 4, 9)}, r"w_ih must have shape \[20, 9\]"),
        ({"x": normal(2, 4, FEATURES) * 1j}, "real numbers"),
        ({"w_hh": normal(15, SIZE)}, r"w_hh must have shape \[20, 5\]"),
        ({"b_hh": normal(1)}, "b_hh must have shape"),
        ({"state": normal(2, SIZE)}, "must be a pair"),
        ({"state": state_of("lstm", 3)}, "the state must have shape"),
        ({"lengths": [1]}, "lengths must have shape"),
        ({"lengths": [1.0, 2.0]}, "lengths must be integers"),
    ],
)
def test_bad_input_is_named(change, message):
    w_ih, w_hh, *_ = weights_of("lstm")
    with pytest.raises(lg.Error, match=f"lstm.*{message}"):
        lg.nn.lstm(**{"x": normal(2, 4, FEATURES), "w_ih": w_ih, "w_hh": w_hh} | change)
