"""Optimizers against torch.optim, and schedules against their closed forms."""

import numpy as np
import pytest
import torch

import legato as lg
from legato import optim
from tests.support import assert_close, normal


@pytest.fixture
def reference():
    with lg.default_device("reference"):
        yield


def pytree(seed, dtype="f8"):
    w = normal(3, 4, dtype=dtype, seed=seed)
    if w.dtype.kind == "c":
        w = w + 1j * normal(3, 4, seed=seed + 50)
    return {"w": w, "b": [normal(dtype=dtype, seed=seed), None]}


def stepper(optimizer):
    def step(params, state, grads):
        updates, state = optimizer.update(grads, state, params)
        return optim.apply_updates(params, updates), state

    return step


def donating(optimizer):
    return lg.jit(stepper(optimizer), donate_argnames=("params", "state"))


def types(pytree):
    return lg.tree.map(lambda x: (x.shape, x.dtype), pytree)


PEERS = {
    "sgd": (optim.sgd(0.1), lambda p: torch.optim.SGD(p, 0.1)),
    "momentum": (optim.sgd(0.1, 0.9), lambda p: torch.optim.SGD(p, 0.1, 0.9)),
    "nesterov": (optim.sgd(0.1, 0.8, True), lambda p: torch.optim.SGD(p, 0.1, 0.8, nesterov=True)),
    "adam": (optim.adam(0.1), lambda p: torch.optim.Adam(p, 0.1)),
    "rmsprop": (
        optim.adam(0.1, 0, 0.5, 0.01),
        lambda p: torch.optim.Adam(p, 0.1, (0.0, 0.5), 0.01),
    ),
    "adamw": (optim.adamw(0.1), lambda p: torch.optim.AdamW(p, 0.1, weight_decay=1e-4)),
}


@pytest.mark.parametrize(("optimizer", "peer"), PEERS.values(), ids=PEERS)
def test_steps_are_pytorchs(device, optimizer, peer):
    params = pytree(0)
    tensors = lg.tree.map(torch.tensor, params)
    peer, step, state = peer(lg.tree.leaves(tensors)), donating(optimizer), optimizer.init(params)
    for seed in range(1, 6):
        params, state = step(params, state, pytree(seed))
        for tensor, g in zip(*map(lg.tree.leaves, (tensors, pytree(seed))), strict=True):
            tensor.grad = torch.tensor(g)
        peer.step()
    assert_close(params, tensors)
    assert_close(state.count, np.int32(5))


def test_a_step_run_at_once_agrees_with_a_compiled_one(device):
    optimizer = optim.chain(optim.clip_by_global_norm(1), optim.adamw(0.1))
    args = {"w": normal(5)}, optimizer.init({"w": normal(5)}), {"w": normal(5, seed=1)}
    assert_close(stepper(optimizer)(*args), lg.jit(stepper(optimizer))(*args))


def test_the_first_adam_step_is_exact_in_float32(device):
    optimizer, g = optim.adam(1.0, b2=0.99999, eps=0), np.float32([3, -1e-3])
    updates, _ = lg.jit(optimizer.update)(g, optimizer.init(g))
    assert_close(updates, np.float32([-1, 1]), tolerance=2e-7)


def test_eps_is_outside_the_root_and_eps_root_inside(reference):
    optimizer, g = optim.adam(1.0, eps=1.0, eps_root=16.0), np.array(3.0)
    assert_close(optimizer.update(g, optimizer.init(g))[0], np.array(-3 / (5 + 1)))


def test_a_complex_gradient_is_scaled_by_its_magnitude(device):
    optimizer, g = optim.adam(1.0), np.complex64([3 + 4j])
    updates, state = lg.jit(optimizer.update)(g, optimizer.init(g))
    assert_close([updates, state.nu], [-g / 5, np.float32([0.025])])


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16])
def test_16_bit_parameters_neither_overflow_nor_stick(device, dtype):
    optimizer, g = optim.adam(2**-6, eps=1e-12), np.array([0, 1e-6, 6e4], dtype)
    params, step = np.ones(3, dtype), donating(optimizer)
    state = optimizer.init(params)
    for _ in range(32):
        params, state = step(params, state, g)
    assert_close(params, np.array([1, 0.5, 0.5], dtype), tolerance=0)
    np.testing.assert_allclose(state.nu, g.astype("f8") ** 2 * (1 - 0.999**32), rtol=1e-5)


@pytest.mark.parametrize("dtype", [lg.float16, lg.float32, lg.float64, lg.complex64])
@pytest.mark.parametrize(
    "optimizer",
    [
        optim.sgd(np.float64(0.1), 0.9, accumulator_dtype=lg.bfloat16),
        optim.adamw(optim.constant_schedule(0.1), mu_dtype=lg.bfloat16),
        optim.chain(optim.clip_by_global_norm(1), optim.adam(0.1)),
    ],
)
def test_a_step_keeps_every_structure_and_dtype(reference, optimizer, dtype):
    before = pytree(0, dtype), optimizer.init(pytree(0, dtype))
    grads = pytree(1, np.promote_types(dtype, "f8"))
    assert types(stepper(optimizer)(*before, grads)) == types(before)


def test_init_puts_the_state_beside_the_parameters(cpu):
    params = [lg.asarray(normal(2), device="reference"), normal(3)]
    state = optim.adam(0.1, mu_dtype=lg.bfloat16).init(params)
    assert {x.device for x in lg.tree.leaves(state)} == {"reference"}
    assert [x.dtype for x in (*state.mu, *state.nu)] == [lg.bfloat16] * 2 + [lg.float32] * 2


def test_a_state_made_under_jit_can_be_donated(device):
    optimizer, params = optim.adam(0.5), [np.ones(4), np.ones(4)]
    params, _ = donating(optimizer)(params, lg.jit(optimizer.init)(params), [params[0], -params[0]])
    assert_close(params, [np.full(4, 0.5), np.full(4, 1.5)], tolerance=1e-7)


def test_the_count_stops_at_its_largest_value(reference):
    optimizer, g = optim.adam(0.1), normal(2)
    state = optimizer.init(g)._replace(count=np.int32(2**31 - 1))
    assert optimizer.update(g, state)[1].count.item() == 2**31 - 1


def test_a_learning_rate_may_be_traced(device):
    f = lg.jit(lambda g, rate: optim.sgd(rate).update(g, optim.sgd(rate).init(g))[0])
    for rate in (0.1, 0.3, lg.asarray(0.5)):
        assert_close(f(np.ones(2), rate), np.full(2, -float(rate)))


def test_a_schedule_is_asked_for_step_0_first(reference):
    for make in (optim.sgd, optim.adam):
        optimizer, g = make(lambda count: count + 1), np.array(1.0)
        state, sizes = optimizer.init(g), []
        for _ in range(3):
            update, state = optimizer.update(g, state)
            sizes.append(update.item())
        assert sizes == pytest.approx([-1, -2, -3])


@pytest.mark.parametrize(
    "mask",
    [
        {"w": True, "b": [False, None]},
        {"w": True, "b": False},
        lambda params: lg.tree.map(lambda x: x.ndim > 1, params),
    ],
)
def test_a_mask_chooses_what_decays(reference, mask):
    optimizer, params = optim.adamw(0.5, weight_decay=0.2, mask=mask), pytree(0)
    after, _ = donating(optimizer)(
        params, optimizer.init(params), lg.tree.map(np.zeros_like, params)
    )
    assert_close(after, {"w": params["w"] * 0.9, "b": params["b"]})


def test_clipping_scales_only_what_is_too_long(device):
    clip = optim.clip_by_global_norm(6.5)
    f = lg.jit(lambda g: (optim.global_norm(g), clip.update(g, clip.init(g))[0]))
    for size, scale in [(0, 1), (0.25, 1), (1, 0.5), (5000, 1e-4)]:
        g = [np.float16([12 * size]), np.complex64([(3 + 4j) * size])]
        assert_close(f(g), (np.float32(13 * size), [g[0].astype("f4") * scale, g[1] * scale]))


def test_a_pytree_with_no_leaves_is_left_alone(reference):
    optimizer = optim.chain(optim.clip_by_global_norm(1), optim.adamw(0.1))
    assert stepper(optimizer)({}, optimizer.init({}), {})[0] == {}
    assert optim.global_norm(None).item() == 0


@pytest.mark.parametrize(("dtype", "mu_dtype"), [(lg.float32, None), (lg.float16, lg.bfloat16)])
def test_each_parameter_is_one_kernel_in_place_and_scalars_are_computed_once(
    reference, dtype, mu_dtype
):
    optimizer = optim.adamw(optim.warmup_cosine_decay_schedule(0, 1, 5, 50), mu_dtype=mu_dtype)
    params = [lg.zeros((1024, 1024), dtype) for _ in range(3)]
    program = donating(optimizer).compile(params, optimizer.init(params), params, target="sm_90")
    report = program.explain()
    large = [kernel for kernel in report.kernels if kernel.nbytes > 100]
    assert len(large) == 3
    assert not {"copy", "expm1", "sin"} & {op for kernel in large for op in kernel.ops}
    assert len(report.kernels) <= 6
    assert report.arena_bytes < 4096


STEPS = np.arange(40, dtype=np.int32)


def cosine(steps, length):
    return (1 + np.cos(np.pi * np.minimum(steps, length) / length)) / 2


SCHEDULES = [
    (optim.constant_schedule(0.3), np.full(40, 0.3)),
    (optim.linear_schedule(1, 1e-6, 10, 5), np.interp(STEPS, [5, 15], [1, 1e-6])),
    (optim.linear_schedule(2, 1, 0), np.full(40, 2)),
    (optim.cosine_decay_schedule(2, 30), 2 * cosine(STEPS, 30)),
    (optim.cosine_decay_schedule(2, 30, 0.1, 1.5), 2 * (0.9 * cosine(STEPS, 30) ** 1.5 + 0.1)),
    (
        optim.warmup_cosine_decay_schedule(0, 2, 10, 30, 0.5),
        np.where(STEPS < 10, STEPS / 5, 0.5 + 1.5 * cosine(STEPS - 10, 20)),
    ),
    (optim.warmup_cosine_decay_schedule(0, 2, 0, 30), 2 * cosine(STEPS, 30)),
    (optim.exponential_decay(2, 4, 0.5, 3), 2 * 0.5 ** (np.maximum(STEPS - 3, 0) / 4)),
    (optim.exponential_decay(2, 7, 0.5, 0, True, 0.2), np.maximum(2 * 0.5 ** (STEPS // 7), 0.2)),
    (optim.exponential_decay(1, 1, 2, end_value=100), np.minimum(2.0**STEPS, 100)),
    (
        optim.join_schedules([lambda n: 7, lambda n: n, lambda n: -n], [5, 20]),
        np.select([STEPS < 5, STEPS < 20], [7, STEPS - 5], 20 - STEPS),
    ),
]


def test_schedules_follow_their_closed_forms(device):
    results = lg.jit(lambda steps: [schedule(steps) for schedule, _ in SCHEDULES])(STEPS)
    for result, (_, wanted) in zip(results, SCHEDULES, strict=True):
        assert result.dtype == lg.float32
        np.testing.assert_allclose(result, wanted, rtol=2e-6, atol=1e-12)


def test_a_schedule_takes_a_python_integer(reference):
    for schedule, wanted in SCHEDULES:
        assert float(schedule(12)) == pytest.approx(wanted[12])


ADAMW, ONES = optim.adamw(0.1), {"w": np.ones(3)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: ADAMW.update(ONES, s), lg.ArgumentError, "needs the parameters"),
        (lambda s: ADAMW.update(s, ONES), lg.DTypeError, "the AdamState from init"),
        (lambda s: ADAMW.update([1.0], s, ONES), lg.DTypeError, r"\{'w': \*\}, not \[\*\]"),
        (lambda s: ADAMW.update({"w": np.ones(1)}, s, ONES), lg.ShapeError, r"updates\['w'\]"),
        (lambda s: optim.apply_updates(ONES, {"w": np.ones((2, 3))}), lg.ShapeError, "shape"),
        (lambda s: optim.adamw(1, mask=[True]).update(ONES, s, ONES), lg.DTypeError, "the mask"),
        (lambda s: optim.adam(np.ones(3)).update(ONES, s), lg.ShapeError, "learning rate"),
        (lambda s: optim.chain(ADAMW).update(ONES, s), lg.DTypeError, "tuple of 1 states"),
        (lambda s: optim.chain([ADAMW]), lg.DTypeError, "not list"),
        (lambda s: ADAMW.init(np.arange(3)), lg.DTypeError, "not int64"),
        (lambda s: optim.adam(1, b2=1), lg.ArgumentError, "b2"),
        (lambda s: optim.adam(1, mu_dtype=lg.int8), lg.DTypeError, "not int8"),
        (lambda s: optim.clip_by_global_norm(-1), lg.ArgumentError, "max_norm"),
        (lambda s: optim.cosine_decay_schedule(1, 0), lg.ArgumentError, "decay_steps"),
        (lambda s: optim.warmup_cosine_decay_schedule(0, 1, 9, 5), lg.ArgumentError, "warm-up"),
        (lambda s: optim.join_schedules([abs], [1]), lg.ArgumentError, "need 2 schedules"),
    ],
)
def test_a_mistake_is_named(reference, call, error, message):
    with pytest.raises(error, match=message):
        call(ADAMW.init(ONES))
