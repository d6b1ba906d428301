"""Masking, accumulating, averaging and skipping, against torch.optim driven by hand."""

import numpy as np
import pytest
import torch

import legato as lg
from legato import nn, optim
from tests.support import assert_close, normal
from tests.test_optim import donating, reference, stepper, types  # noqa: F401


def tree(seed):
    return {"b": normal(3, dtype="f8", seed=seed), "w": normal(3, 2, dtype="f8", seed=seed)}


def spoilt(seed, value=np.nan):
    gradients = tree(seed)
    gradients["b"][1] = value
    return gradients


def run(optimizer, gradients):
    params, step = tree(0), donating(optimizer)
    state = optimizer.init(params)
    for g in gradients:
        params, state = step(params, state, g)
    return params, state


def torch_adam(gradients):
    tensors = lg.tree.map(torch.tensor, tree(0))
    peer = torch.optim.Adam(tensors.values(), 0.1)
    for g in gradients:
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(g[name])
        peer.step()
    return tensors


def merged(reduce, gradients):
    return lg.tree.map(lambda *xs: reduce(xs, 0), *gradients)


GRADIENTS = [tree(seed) for seed in range(1, 8)]


@pytest.mark.parametrize(
    "mask", [{"b": False, "w": True}, lambda p: lg.tree.map(lambda x: x.ndim > 1, p)]
)
@pytest.mark.sampled(4)
def test_masked_transforms_what_is_selected_and_passes_the_rest(device, mask):
    params, state = run(optim.masked(optim.adam(0.1), mask), GRADIENTS)
    passed = tree(0)["b"] + merged(np.sum, GRADIENTS)["b"]
    assert_close(params, {"b": passed, "w": torch_adam(GRADIENTS)["w"]})
    assert state.inner_state.mu["b"] is None


def test_multi_steps_steps_on_each_mean(device):
    optimizer = optim.MultiSteps(optim.adam(0.1), 3)
    params, state = run(optimizer, GRADIENTS)
    assert_close(params, torch_adam([merged(np.mean, GRADIENTS[n : n + 3]) for n in (0, 3)]))
    assert_close(state.acc_grads, GRADIENTS[6])
    assert [x.item() for x in (*state[:2], state.inner_opt_state.count)] == [1, 2, 2]
    assert not optimizer.has_updated(state)


def test_multi_steps_sums_over_a_schedule(device):
    optimizer = optim.MultiSteps(optim.adam(0.1), lambda step: 2**step, use_grad_mean=False)
    params, state = run(optimizer.gradient_transformation(), GRADIENTS)
    sums = [merged(np.sum, GRADIENTS[n - 1 : 2 * n - 1]) for n in (1, 2, 4)]
    assert_close(params, torch_adam(sums))
    assert optimizer.has_updated(state)


@pytest.mark.sampled(4)
def test_steps_run_at_once_agree_with_compiled_ones(device):
    optimizer = optim.apply_if_finite(optim.MultiSteps(optim.adam(0.1), 2), 1)
    now = tree(0), optimizer.init(tree(0))
    for g in (given := [tree(1), spoilt(2), tree(3), tree(4)]):
        now = stepper(optimizer)(*now, g)
    assert_close(now, run(optimizer, given))


def test_a_skipped_update_does_not_count(device):
    optimizer = optim.MultiSteps(optim.adam(0.1), 2, should_skip_update_fn=optim.skip_not_finite)
    params, state = run(optimizer, [tree(1), spoilt(9), tree(2), spoilt(9, np.inf)])
    assert_close(params, torch_adam([merged(np.mean, GRADIENTS[:2])]))
    assert_close(state.skip_state, {"num_not_finite": np.int64(1), "should_skip": np.True_})


def test_a_nan_spoils_only_the_step_that_it_is_gathered_into(device):
    optimizer = optim.MultiSteps(optim.apply_if_finite(optim.adam(0.1), 5), 2)
    params, _ = run(optimizer, [spoilt(9), tree(8), tree(1), tree(2)])
    assert_close(params, torch_adam([merged(np.mean, GRADIENTS[:2])]))


def test_apply_if_finite_passes_over_what_is_not(device):
    given = [tree(1), spoilt(9), tree(2), spoilt(9, -np.inf), spoilt(9)]
    optimizer = optim.apply_if_finite(optim.adam(0.1), 2)
    params, state = run(optimizer, given)
    assert_close(params, torch_adam(GRADIENTS[:2]))
    assert [x.item() for x in state[:3]] == [2, False, 3]
    assert np.isnan(np.asarray(run(optimizer, [*given, spoilt(9)])[0]["b"][1]))


@pytest.mark.parametrize("debias", [True, False])
def test_ema_weighs_the_past_geometrically(device, debias):
    optimizer, values = optim.ema(0.9, debias), normal(6, 4, dtype="f8")
    state, update = optimizer.init(values[0]), lg.jit(optimizer.update, donate_argnames="state")
    for value in values:
        average, state = update(value, state)
    weights = 0.1 * 0.9 ** np.arange(6)[::-1]
    assert_close(average, weights @ values / (weights.sum() if debias else 1))
    assert_close(state.ema, weights @ values)


@pytest.mark.usefixtures("reference")
def test_16_bit_updates_are_gathered_in_float32():
    optimizer, g = optim.MultiSteps(optim.sgd(1.0), 2, False), np.float16([60000])
    _, state = optimizer.update(g, optimizer.init(g))
    assert_close(optimizer.update(g, state)[0], np.float32([-120000]))


class Net(nn.Module):
    def __init__(self):
        self.frozen = nn.Linear(2, 2, key=lg.random.key(0))
        self.head = nn.Linear(2, 1, dtype=lg.bfloat16, key=lg.random.key(1))

    def __call__(self, x):
        return self.head(self.frozen(x).astype(lg.bfloat16)).astype(lg.float32).sum()


@pytest.mark.sampled(4)
def test_a_module_trains_under_them_all_and_resumes_from_a_file(device, tmp_path):
    model, x = Net(), normal(4, 2)
    trains = lg.tree.unflatten(lg.tree.structure(model), [False, False, True, True])
    decays = lg.tree.map(lambda x: x.ndim > 1, model)
    inner = optim.chain(
        optim.masked(optim.chain(optim.adamw(0.1, mask=decays), optim.ema(0.5)), trains),
        optim.masked(optim.set_to_zero(), lg.tree.map(lambda flag: not flag, trains)),
    )
    optimizer = optim.apply_if_finite(optim.MultiSteps(inner, 2), 3)

    @lg.jit(donate_argnames=("model", "state"))
    def step(model, state):
        return stepper(optimizer)(model, state, lg.grad(Net.__call__)(model, x))

    fresh = model, optimizer.init(model)
    now = step(*step(*step(*fresh)))
    assert types(lg.tree.leaves(now)) == types(lg.tree.leaves(fresh))
    lg.save_arrays(tmp_path / "state", now)
    resumed = step(*lg.load_arrays(tmp_path / "state", like=fresh))
    assert_close(lg.tree.leaves(resumed), lg.tree.leaves(step(*now)), 0)
    assert_close(resumed[0].frozen.state_dict(), Net().frozen.state_dict(), 0)
    assert resumed[0](x) < Net()(x)


@pytest.mark.usefixtures("reference")
def test_the_states_come_back_from_a_file_as_themselves(tmp_path):
    inner = optim.masked(optim.ema(0.9), {"b": False, "w": True})
    state = optim.apply_if_finite(optim.MultiSteps(inner, 2), 3).init(tree(0))
    lg.save_arrays(tmp_path / "state", state)
    assert lg.tree.structure(lg.load_arrays(tmp_path / "state")) == lg.tree.structure(state)


@pytest.mark.usefixtures("reference")
def test_each_parameter_is_checked_by_one_kernel_and_updated_in_place_by_another():
    optimizer = optim.apply_if_finite(optim.adamw(0.1), 3)
    params = [lg.zeros((1024, 1024)) for _ in range(3)]
    program = donating(optimizer).compile(params, optimizer.init(params), params, target="sm_90")
    report = program.explain()
    assert len([kernel for kernel in report.kernels if kernel.nbytes > 1 << 20]) <= 6
    assert report.arena_bytes < 1 << 16


SGD = optim.sgd(0.1)


def once(optimizer):
    return optimizer.update(tree(0), optimizer.init(tree(0)))


@pytest.mark.usefixtures("reference")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optim.masked(optim.sgd, True), lg.DTypeError, "not function"),
        (lambda: once(optim.masked(SGD, [True])), lg.DTypeError, "masked: the mask"),
        (lambda: optim.masked(SGD, True).update(1.0, ()), lg.DTypeError, "MaskedState"),
        (lambda: optim.MultiSteps(SGD, 0), lg.ArgumentError, "at least 1"),
        (lambda: once(optim.MultiSteps(SGD, lambda _: np.ones(2))), lg.ShapeError, "every_k"),
        (lambda: once(optim.MultiSteps(SGD, 2, True, lambda *_: (1, ()))), lg.DTypeError, "bool"),
        (lambda: optim.apply_if_finite(SGD, 1.5), lg.DTypeError, "must be an integer"),
        (lambda: optim.ema(1.0), lg.ArgumentError, "decay"),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("flag", ["frozen", np.array([True, False])])
def test_a_mask_of_labels_or_of_elements_is_refused(flag):
    with pytest.raises(lg.DTypeError, match="masked: the mask takes one bool for a parameter"):
        lg.optim.masked(lg.optim.sgd(0.1), {"a": flag}).init({"a": np.ones(2)})
