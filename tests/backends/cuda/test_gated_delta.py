"""The gated delta rule, against its token-by-token form in PyTorch."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, at_once_and_jitted, kernel_names, normal


def rule(q, k, v, g, beta, state=None, **options):
    return lg.nn.gated_delta_rule(q, k, v, g=g, beta=beta, initial_state=state, **options)


def token_by_token(q, k, v, g, beta, state, scale=None, l2norm=False, cu_seqlens=None):
    if cu_seqlens is not None:
        parts = [
            token_by_token(*(x[:, a:b] for x in (q, k, v, g, beta)), state[n, None], scale, l2norm)
            for n, (a, b) in enumerate(itertools.pairwise(cu_seqlens))
        ]
        return torch.cat([o for o, _ in parts], 1), torch.cat([last for _, last in parts])
    if l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    outputs = [v[:, :0]]
    for t in range(q.shape[1]):
        state = g[:, t, :, None, None].exp() * state
        error = v[:, t, :, None] - k[:, t, :, None] @ state
        state = state + beta[:, t, :, None, None] * k[:, t, :, :, None] * error
        outputs.append((q[:, t, :, None] @ state).transpose(1, 2) * (scale or q.shape[3] ** -0.5))
    return torch.cat(outputs, 1), state


def expected(arrays, cotangents, **options):
    """The results and the six gradients, in float64."""
    tensors = [torch.tensor(x.astype("f8"), requires_grad=True) for x in arrays]
    results = token_by_token(*tensors, **options)
    gradients = torch.autograd.grad(
        results, tensors, [torch.tensor(x.astype("f8")) for x in cotangents]
    )
    return [x.detach().numpy() for x in (*results, *gradients)]


def with_gradients(arrays, cotangents, **options):
    results, pull_back = lg.vjp(lambda *xs: rule(*xs, **options), *arrays)
    return [*results, *pull_back(tuple(cotangents))]


def assert_near(found, wanted, limit):
    """Each relative L2 error is within `limit`."""
    assert [x.shape for x in found] == [y.shape for y in wanted]
    pairs = zip(found, wanted, strict=True)
    errors = [np.linalg.norm(np.asarray(x).astype("f8") - y) / np.linalg.norm(y) for x, y in pairs]
    assert all(error <= limit for error in errors), errors


@dataclass(frozen=True)
class Case:
    length: int
    depth: int = 128
    values: int = 128
    heads: tuple[int, int] = (2, 2)
    dtype: np.dtype = lg.bfloat16
    l2norm: bool = False
    bounds: tuple[int, ...] | None = None
    dynamic: bool = False
    decay: float = 0.1

    def check(self):
        (heads, value_heads), wide = self.heads, lg.result_type(self.dtype, lg.float32)
        tokens = (1 if self.bounds else 2, self.length)
        q, k = normal(2, *tokens, heads, self.depth) / self.depth**0.5
        v, of_o = normal(2, *tokens, value_heads, self.values).astype(self.dtype)
        g, beta = normal(2, *tokens, value_heads)
        count = len(self.bounds) - 1 if self.bounds else 2
        state, of_state = normal(2, count, value_heads, self.depth, self.values).astype(wide)
        gates = (-abs(g) * self.decay).astype(wide), (1 / (1 + np.exp(beta))).astype(self.dtype)
        arrays = [q.astype(self.dtype), k.astype(self.dtype), v, *gates, state]
        options = {"l2norm": self.l2norm, "cu_seqlens": self.bounds}

        def f(tokens, states):
            return with_gradients([*tokens[:5], states[0]], [tokens[5], states[1]], **options)

        axes = {"tokens": {1: "t"} | ({} if self.bounds else {0: "b"}), "states": {0: "b"}}
        found = lg.jit(f, dynamic=axes if self.dynamic else None)(
            [*arrays[:5], of_o], [state, of_state]
        )
        assert [x.dtype for x in found] == [x.dtype for x in (v, state, *arrays)]
        limits = {lg.bfloat16: 1.5e-2, lg.float16: 2e-3, lg.float32: 1e-5, lg.float64: 1e-12}
        assert_near(found, expected(arrays, [of_o, of_state], **options), limits[self.dtype])


FEW_CASES = [
    Case(70, 5, 66, (2, 4), lg.float64, l2norm=True, dynamic=True),
    Case(140, 8, 3, (1, 2), lg.float32, bounds=(0, 64, 64, 65, 140), decay=5),
]
CASES = [
    *FEW_CASES,
    Case(1),
    Case(3, 33, 7, (1, 3), lg.float32, l2norm=True),
    Case(2, 256, 24, dtype=lg.float16),
    Case(5, 600, 8, dtype=lg.float32),
    Case(6, 64, 64, bounds=(0, 1, 1, 5, 6), l2norm=True),
    Case(64),
    Case(200, heads=(1, 2), l2norm=True),
    Case(131, 64, 136, dtype=lg.float16, dynamic=True),
    Case(129, 40, 24, dtype=lg.float16, decay=3),
    Case(300, 128, 64, (2, 4), bounds=(0, 64, 64, 65, 300), dynamic=True),
    Case(700, 72, 128, (1, 6), l2norm=True, bounds=(0, 1, 130, 130, 700), decay=0.01),
    # With few heads and this many tokens, Hopper prepares the chunks in a launch of their own.
    Case(580, heads=(1, 2), l2norm=True, dynamic=True),
    Case(520, 40, 72, dtype=lg.float16),
    # So many heads fill the SMs, and a block then takes two parts of the value channels.
    Case(330, 16, 136, (22, 66), lg.float16),
    Case(70, 256, 64),
    Case(100, 128, 128, dtype=lg.float32),
]


@pytest.mark.parametrize("case", FEW_CASES, ids=str)
def test_the_definition_and_its_gradients(case, cpu):
    case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernels_and_their_gradients(case, any_gpu):
    case.check()


def ramp(width=None, dtype=np.float32):
    t = np.arange(130).reshape(1, -1, 1, 1)
    q, k = (np.concatenate([np.cos(n * t), np.sin(n * t)], -1) for n in (1, 2))
    v = t / 130
    if width:
        q, k = (np.pad(x, [(0, 0)] * 3 + [(0, width - 2)]) for x in (q, k))
        v = v.repeat(width, -1)
    return [x.astype(dtype) for x in (q, k, v, *(np.full((1, 130, 1), x) for x in (-0.05, 0.5)))]


@pytest.mark.parametrize("pieces", [(130,), (65, 1, 16, 48)])
def test_the_ramp_whole_and_in_pieces(device, pieces):
    def run(*arrays):
        outputs, state = [], None
        for a, b in itertools.pairwise(itertools.accumulate(pieces, initial=0)):
            o, state = rule(*(x[:, a:b] for x in arrays), state, scale=1)
            outputs.append(o)
        return lg.concat(outputs, axis=1), state

    for o, state in at_once_and_jitted(run, *ramp()):
        np.testing.assert_allclose(
            np.asarray(o).ravel()[[65, 129]], [-0.009567, -0.373714], atol=2e-6
        )
        np.testing.assert_allclose(np.asarray(state).ravel(), [0.393667, -0.064687], atol=2e-6)


def test_the_gradients_of_the_ramp(device):
    f = lg.grad(lambda *arrays: rule(*arrays, scale=1)[0].sum(), range(5))
    for gradients in at_once_and_jitted(f, *ramp()):
        sums = [np.asarray(x).sum() for x in gradients]
        np.testing.assert_allclose(sums, [0.01335, 0.05860, 0.60349, 0.15102, -0.17621], atol=5e-5)


def test_the_gradients_of_the_ramp_in_bfloat16(device):
    arrays, state = ramp(128, lg.bfloat16), np.zeros((1, 1, 128, 128), np.float32)
    wanted = expected([*arrays, state], [np.ones_like(arrays[2]), state], scale=1)[2:7]
    f = lg.grad(lambda *xs: rule(*xs, scale=1)[0].astype(lg.float32).sum(), range(5))
    for gradients in at_once_and_jitted(f, *arrays):
        assert_near(gradients, wanted, 0.03)


def test_more_heads_than_a_grid_axis_allows(device):
    ones = np.ones((4097, 2, 16, 1), np.float32)

    def f(q, v):
        run = lambda v: rule(q, q, v, q[..., 0] * 0, q[..., 0] / 2)  # noqa: E731
        return *run(v), lg.grad(lambda v: run(v)[0].sum())(v)

    by_token = ones * np.float32([[1.5, 2.25], [0.75, 0.5]])[:, None, :, None, None]
    for found in at_once_and_jitted(f, ones, 3 * ones):
        assert_close(found, (by_token[0], np.full((4097, 16, 1, 1), 2.25, np.float32), by_token[1]))


def test_a_decay_of_minus_infinity_forgets_and_no_tokens_keep_the_state(compiled_device):
    q, k, v, g, beta = ramp(16, lg.float16)
    g[:, 70] = -np.inf
    f = lg.jit(lambda xs, state: rule(*xs, state), dynamic={"xs": {1: "t"}})
    state = normal(1, 1, 16, 16)
    (whole, last), (tail, same) = (
        f([x[:, n:] for x in (q, k, v, g, beta)], state) for n in (0, 70)
    )
    assert_close([np.asarray(whole)[:, 70:], last], [tail, same], 4e-3)
    assert_close(f([x[:, :0] for x in (q, k, v, g, beta)], state), (v[:, :0], state), 0)


def operands(length, heads, dtype, head_dim=128):
    """Those of one sequence, with unit keys."""
    q, k, v = normal(3, 1, length, heads, head_dim)
    g, beta = normal(2, 1, length, heads)
    tokens = (x.astype(dtype) for x in (q / 8, k / np.linalg.norm(k, axis=-1, keepdims=True), v))
    return [*tokens, -abs(g) / 10, 1 / (1 + np.exp(beta)), normal(1, heads, head_dim, head_dim)]


def in_float64(arrays, **options):
    tensors = (torch.tensor(x.astype("f8")) for x in arrays)
    return [x.numpy() for x in token_by_token(*tensors, **options)]


@pytest.mark.gpu
def test_keys_that_are_nearly_alike_lose_no_accuracy(any_gpu):
    q, k, v, g, beta, state = operands(256, 1, lg.float16)
    k = (k[:, :1] + k / 20).astype(lg.float16)
    arrays = q, k, v, g / 100, 1 - beta / 20, state
    assert_near(lg.jit(rule)(*arrays), in_float64(arrays), 3e-3)


@pytest.mark.gpu
def test_small_decays_are_exact_after_huge_ones(any_gpu):
    arrays = operands(128, 1, lg.float16)
    arrays[3][:, :30] = arrays[3][:, 64:100] = -1e4
    assert_near(lg.jit(rule)(*arrays), in_float64(arrays), 1e-3)


@pytest.mark.gpu
def test_operands_may_be_reversed_views(any_gpu):
    *tokens, state = operands(150, 2, lg.bfloat16)
    found = lg.jit(lambda xs, state: rule(*(x[:, ::-1] for x in xs), state))(tokens, state)
    assert_near(found, in_float64([*(x[:, ::-1] for x in tokens), state]), 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [150, 520])
def test_a_query_may_be_broadcast_and_the_outputs_gated(gpu, length):
    q, k, v, *rest = operands(length, 2, lg.bfloat16)

    def f(q, k, v, *rest):
        return lg.moveaxis(rule(lg.broadcast_to(q, k.shape), k, v, *rest)[0] * v, 1, 2)

    wanted = in_float64([q[:, :1].repeat(length, 1), k, v, *rest])[0] * v.astype("f8")
    assert_near([lg.jit(f)(q[:, :1], k, v, *rest)], [wanted.swapaxes(1, 2)], 1e-2)


@pytest.mark.gpu
def test_a_nan_stays_in_its_packed_sequence(any_gpu):
    *tokens, state = operands(200, 2, lg.bfloat16)
    arrays, bounds = [*tokens, state.repeat(3, 0)], (0, 70, 90, 200)
    wanted = in_float64(arrays, cu_seqlens=bounds)
    for x in tokens:
        x[:, 70:90] = np.nan
    o, last = map(np.asarray, lg.jit(lambda *xs: rule(*xs, cu_seqlens=bounds))(*arrays))
    others = np.r_[:70, 90:200]
    assert_near([o[:, others], last[::2]], [wanted[0][:, others], wanted[1][::2]], 1e-2)


@pytest.mark.gpu
def test_equal_sequences_get_the_same_bits(gpu):
    arrays = operands(400, 1, lg.bfloat16)
    f = lg.jit(lambda *xs: with_gradients(xs, [xs[2], xs[5]]))
    found = [np.asarray(x) for x in f(*(x.repeat(128, 0) for x in arrays))]
    assert all((x == x[:1]).all() for x in found)
    assert_near([x[:1] for x in found], expected(arrays, [arrays[2], arrays[5]]), 1.5e-2)


@pytest.mark.gpu
def test_one_program_serves_every_batch_and_length(gpu):
    f = lg.jit(
        lambda xs, state: rule(*xs, state), dynamic={"xs": {0: "b", 1: "t"}, "state": {0: "b"}}
    )
    for batch, length in ((1, 70), (2, 600), (50, 600), (100, 130), (1, 513)):
        arrays = operands(length, 1, lg.bfloat16)
        *tokens, state = (x.repeat(batch, 0) for x in arrays)
        assert_near(f(tokens, state), [x.repeat(batch, 0) for x in in_float64(arrays)], 1e-2)


def step_specs(batch, length):
    tokens, gates = lg.Spec((batch, length, 4, 128), lg.bfloat16), lg.Spec((batch, length, 4))
    return tokens, tokens, tokens, gates, gates


def test_a_donated_state_is_updated_in_place():
    specs = *step_specs("b", 1), lg.Spec(("b", 4, 128, 128))
    program = lg.jit(rule, donate_argnames="state").compile(*specs, target="sm_90")
    (plan,) = program._target_plans
    assert [kernel.name for kernel in program.explain().kernels] == ["delta_steps"]
    assert plan.outputs[1] is plan.inputs[5]


@pytest.mark.parametrize("slots", [[7], [7, 2, 7]])
def test_a_pool_moves_only_the_slots_that_are_used(compiled_device, slots):
    def step(pool, slots, *tokens):
        o, state = rule(*tokens, pool[slots])
        return pool.at[slots].set(state), o

    pool, count = normal(500, 1, 8, 8), len(slots)
    tokens = [*normal(3, count, 1, 1, 8), *-abs(normal(2, count, 1, 1))]
    o, states = token_by_token(*map(torch.from_numpy, (*tokens, pool[slots])))
    wanted = pool.copy()
    wanted[slots] = states.numpy()
    f = lg.jit(step, donate_argnames="pool")
    assert_close(f(lg.asarray(pool), np.array(slots), *tokens), (wanted, o))
    report = f.compile(pool, np.array(slots), *tokens, target="sm_90").explain()
    assert report.arena_bytes < pool.nbytes / 10
    assert not any("copy" in kernel.ops for kernel in report.kernels)


@pytest.mark.parametrize(
    ("target", "wanted"),
    [
        ("sm_86", ["delta_prepare", *["delta_sweep"] * 3, "delta_gradients"]),
        ("sm_90", ["delta_wy", "delta_fused", "delta_fused_sweeps", "delta_fused_gradients"]),
    ],
)
@pytest.mark.sampled(2)
def test_long_input_and_its_gradients_need_no_loop_or_library(target, wanted):
    f = lg.grad(lambda *xs: (rule(*xs)[0].astype(lg.float32) ** 2).sum(), range(5))
    names = kernel_names(f, *step_specs(2, 1000), target=target)
    assert [name for name in names if name.startswith(("delta", "cublas"))] == wanted


def test_a_full_hopper_stores_nothing_of_a_chunk():
    tokens, gates = lg.Spec((8, 2048, 32, 128), lg.bfloat16), lg.Spec((8, 2048, 32))
    report = lg.jit(rule).compile(tokens, tokens, tokens, gates, gates, target="sm_90").explain()
    assert [kernel.name for kernel in report.kernels] == ["delta_fused"]
    assert report.arena_bytes == 0


@pytest.mark.parametrize("bounds", [[0, 5, 3, 6], [1, 6], [0, 7]])
def test_bad_bounds_of_packed_sequences_are_an_error(device, bounds):
    with pytest.raises(IndexError, match="cu_seqlens must rise from 0"):
        np.asarray(rule(*(x[:, :6] for x in ramp()), cu_seqlens=bounds)[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": normal(1, 130, 1, 3)}, "k must have shape"),
        ({"g": normal(1, 130)}, "g must have shape"),
        (
            {"v": normal(1, 130, 0, 1), **dict.fromkeys(("g", "beta"), normal(1, 130, 0))},
            "0 value heads",
        ),
        ({"beta": None}, "must be arrays"),
        ({"state": normal(1, 1, 1, 2)}, "initial_state must have shape"),
        ({"cu_seqlens": [0.0, 130.0]}, "must be integers"),
    ],
)
def test_a_bad_argument_is_named(changes, message):
    with pytest.raises(lg.Error, match=message):
        rule(**dict(zip(("q", "k", "v", "g", "beta"), ramp(), strict=True)) | changes)
