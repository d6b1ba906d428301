"""`selective_scan` and `ssd`, against their token-by-token form in PyTorch."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

import legato as lg
from tests.support import assert_close, kernel_names, normal

LIMITS = {lg.bfloat16: 1e-2, lg.float16: 1.5e-3, lg.float32: 1e-5, lg.float64: 1e-12}


def recurrence(x, dt, a, b, c, d=None, state=None, cu_seqlens=None):
    op = lg.nn.ssd if x.ndim == 4 else lg.nn.selective_scan
    return op(x, dt, a, b, c, d, initial_state=state, cu_seqlens=cu_seqlens)


def token_by_token(x, dt, a, b, c, d, state, cu_seqlens=None):
    if cu_seqlens is not None:
        parts = [
            token_by_token(x[:, i:j], dt[:, i:j], a, b[:, i:j], c[:, i:j], d, state[n, None])
            for n, (i, j) in enumerate(itertools.pairwise(cu_seqlens))
        ]
        return torch.cat([y for y, _ in parts], 1), torch.cat([last for _, last in parts])
    if x.ndim == 4:
        b, c = (y.repeat_interleave(x.shape[2] // y.shape[2], 2) for y in (b, c))
        dt, a, d = dt[..., None], a[:, None, None], d[:, None]
    outputs = [x[:, :0]]
    for x_t, dt_t, b_t, c_t in zip(*(y.unbind(1) for y in (x, dt, b, c)), strict=True):
        state = (dt_t[..., None] * a).exp() * state + (dt_t * x_t)[..., None] * b_t[..., None, :]
        outputs.append(((state * c_t[..., None, :]).sum(-1) + d * x_t)[:, None])
    return torch.cat(outputs, 1), state


def in_float64(arrays):
    return [torch.tensor(x.astype("f8"), requires_grad=True) for x in arrays]


def expected(arrays, cotangents, bounds=None):
    """The results and the seven gradients."""
    tensors = in_float64(arrays)
    results = token_by_token(*tensors, bounds)
    gradients = torch.autograd.grad(results, tensors, in_float64(cotangents))
    return [x.detach().numpy() for x in (*results, *gradients)]


def errors(found, wanted):
    """Relative, in the L2 norm."""
    assert [x.shape for x in found] == [y.shape for y in wanted]
    pairs = zip(found, wanted, strict=True)
    return [np.linalg.norm(np.asarray(x).astype("f8") - y) / np.linalg.norm(y) for x, y in pairs]


@dataclass(frozen=True)
class Case:
    length: int
    #: Those of `selective_scan`, or the heads and their channels for `ssd`.
    channels: tuple[int, ...]
    size: int
    dtype: np.dtype = lg.bfloat16
    groups: int = 1
    batch: int = 2
    bounds: tuple[int, ...] | None = None
    dynamic: bool = False
    decay: float = 1

    def inputs(self):
        """The seven operands, and the cotangents of both results."""
        wide, is_ssd = lg.result_type(self.dtype, lg.float32), len(self.channels) == 2
        tokens, heads = (1 if self.bounds else self.batch, self.length), self.channels[0]
        x, of_y = normal(2, *tokens, *self.channels).astype(self.dtype)
        b, c = normal(2, *tokens, *[self.groups] * is_ssd, self.size).astype(self.dtype)
        dt = np.exp(normal(*tokens, heads) - 3).astype(wide)
        a = (-np.exp(normal(heads, *[self.size] * (not is_ssd))) * self.decay).astype(wide)
        count = len(self.bounds) - 1 if self.bounds else self.batch
        state, of_state = normal(2, count, *self.channels, self.size).astype(wide)
        return [x, dt, a, b, c, normal(heads).astype(wide), state], [of_y, of_state]

    def jitted(self):
        """The results and gradients as a function, and its arguments."""

        def f(tokens, states, a, d):
            x, dt, b, c, of_y = tokens
            results, pull_back = lg.vjp(
                lambda *xs: recurrence(*xs, self.bounds), x, dt, a, b, c, d, states[0]
            )
            return [*results, *pull_back((of_y, states[1]))]

        (x, dt, a, b, c, d, state), (of_y, of_state) = self.inputs()
        axes = {"tokens": {1: "t"} | ({} if self.bounds else {0: "b"}), "states": {0: "b"}}
        arguments = [x, dt, b, c, of_y], [state, of_state], a, d
        return lg.jit(f, dynamic=axes if self.dynamic else None), arguments

    def errors(self):
        f, arguments = self.jitted()
        (x, dt, b, c, of_y), (state, of_state), a, d = arguments
        found, arrays = f(*arguments), [x, dt, a, b, c, d, state]
        assert [y.dtype for y in found] == [y.dtype for y in (x, state, *arrays)]
        return errors(found, expected(arrays, [of_y, of_state], self.bounds))

    def check(self):
        found = self.errors()
        assert all(error <= LIMITS[self.dtype] for error in found), found


FEW_CASES = [
    Case(70, (4, 3), 5, lg.float64, groups=2, dynamic=True),
    Case(140, (5,), 3, lg.float32, bounds=(0, 0, 64, 64, 65, 140, 140), dynamic=True),
    Case(1, (2, 8), 16),
]
PACKED = (0, 0, 64, 65, 130, 130, 1300, 2300, 4100)
CASES = [
    *FEW_CASES,
    Case(200, (4, 64), 128, groups=2),
    Case(131, (3, 136), 64, lg.float16, dynamic=True),
    Case(129, (70, 24), 40, lg.float16, batch=3, decay=300),
    Case(1700, (2, 64), 128, batch=1, decay=0.01),
    Case(4100, (2, 8), 16, lg.float16, bounds=PACKED[:1] + PACKED[5:], decay=0),
    Case(131, (3, 136), 64, dynamic=True),
    Case(129, (70, 24), 40, batch=3, decay=300),
    Case(4100, (2, 8), 16, bounds=PACKED[:1] + PACKED[5:], decay=0),
    Case(300, (4, 64), 64, groups=2, bounds=(*PACKED[:6], 300), dynamic=True),
    Case(100, (128,), 16),
    Case(1, (40,), 16, lg.float16),
    Case(700, (70,), 16, lg.float32, dynamic=True, decay=0.01),
    Case(4100, (33,), 7, lg.float32, bounds=PACKED, decay=300),
    Case(3, (2100,), 34, lg.float16, batch=60),
    Case(300, (4, 20), 128, lg.float32, groups=2),
    Case(40, (2, 32), 256),
]


@pytest.mark.parametrize("case", FEW_CASES, ids=str)
def test_the_definition_and_its_gradients(case, cpu):
    case.check()


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernels_and_their_gradients(case, any_gpu):
    case.check()


EITHER = pytest.mark.parametrize(
    "case",
    [Case(140, (2, 8), 8), Case(140, (2, 8), 8, lg.float16), Case(140, (5,), 4, lg.float32)],
    ids=["ssd", "ssd in fp16", "scan"],
)


def wanted_results(arrays, bounds=None):
    with torch.no_grad():
        return [x.numpy() for x in token_by_token(*in_float64(arrays), bounds)]


@EITHER
def test_any_split_of_a_sequence_gives_the_whole(case, compiled_device):
    x, dt, a, b, c, d, state = arrays = case.inputs()[0]
    outputs = []
    for i, j in itertools.pairwise((0, 0, 1, 66, 66, 67, 140)):
        y, state = recurrence(x[:, i:j], dt[:, i:j], a, b[:, i:j], c[:, i:j], d, state)
        outputs.append(y)
    found = errors([lg.concat(outputs, axis=1), state], wanted_results(arrays))
    assert all(error <= LIMITS[case.dtype] for error in found), found


@EITHER
def test_a_value_that_is_not_finite_spares_earlier_tokens_and_other_sequences(
    case, compiled_device
):
    bounds = (0, 30, 110, 140)
    arrays = replace(case, bounds=bounds).inputs()[0]
    f = lg.jit(lambda *xs: recurrence(*xs, bounds))
    clean_y, clean_state = map(np.asarray, f(*arrays))
    for number, value in itertools.product((0, 1, 3, 4), (np.nan, np.inf)):
        spoiled = [x.copy() for x in arrays]
        spoiled[number][0, 41].flat[0] = value
        (y, state), wanted = map(np.asarray, f(*spoiled)), wanted_results(spoiled, bounds)
        for found, clean, exact in zip((y, state), (clean_y, clean_state), wanted, strict=True):
            np.testing.assert_array_equal(np.isfinite(found), np.isfinite(exact))
            np.testing.assert_array_equal(found[np.isfinite(exact)], clean[np.isfinite(exact)])


def test_a_state_may_outgrow_fp16_while_the_outputs_fit(compiled_device):
    x, dt, a, b, c, d, state = Case(140, (2, 8), 8, lg.float16, decay=0.01).inputs()[0]
    arrays = [x, dt, a, b, c / 1000, d, state * 1e6]
    found = errors(lg.jit(recurrence)(*arrays), wanted_results(arrays))
    assert all(error <= LIMITS[lg.float16] for error in found), found


@pytest.mark.parametrize("target", ["sm_86", "sm_90"])
def test_no_kernel_rounds_a_state_to_fp16(target):
    f, arguments = Case(140, (2, 8), 8, lg.float16).jitted()
    names = {x.name for x in f.compile(*arguments, target=target).explain().kernels}
    assert {x for x in names if x.startswith(("ssd", "selective"))} == {
        "selective_sweep",
        "selective_gradients",
    }


@EITHER
def test_a_dt_of_zero_keeps_the_state_whatever_the_decay(case, compiled_device):
    x, dt, a, b, c, d, state = case.inputs()[0]
    assert_close(recurrence(x, dt * 0, a * np.inf, b, c, d, state)[1], state, 0)
    forgetful = [x, dt, a * np.inf, b, c, d, state]
    found = errors(recurrence(*forgetful), wanted_results(forgetful))
    assert all(error <= LIMITS[case.dtype] for error in found), found


@pytest.mark.gpu
@pytest.mark.parametrize("case", [Case(1100, (3, 64), 64), Case(1100, (40,), 16)], ids=str)
@pytest.mark.parametrize("offset", [0, 3])
def test_a_layer_takes_slices_of_one_projection_at_any_length(case, offset, gpu):
    x, dt, a, b, c, d, state = case.inputs()[0]
    flat = [y.reshape(2, case.length, -1) for y in (x, b, c)]
    edges = np.cumsum([offset, *(y.shape[2] for y in flat)]).tolist()
    projected = np.concatenate([flat[0][..., :offset], *flat], axis=2)

    def layer(tokens, state):
        parts = (tokens[0][..., i:j] for i, j in itertools.pairwise(edges))
        xs = [y.reshape(*y.shape[:2], *z.shape[2:]) for y, z in zip(parts, (x, b, c), strict=True)]
        y, state = recurrence(xs[0], lg.exp(tokens[1]), a, *xs[1:], d, state)
        return y * xs[0], state

    f = lg.jit(layer, dynamic={"tokens": {1: "t"}}, donate_argnames="state")
    for n in (case.length, 70, 1):
        y, last = wanted_results([x[:, :n], dt[:, :n], a, b[:, :n], c[:, :n], d, state])
        found, again = (f([projected[:, :n], np.log(dt[:, :n])], lg.asarray(state)) for _ in "12")
        assert all(error <= 1e-2 for error in errors(found, [y * x[:, :n].astype("f8"), last]))
        assert_close(again, found, 0)
    assert_close(f([projected[:, :0], dt[:, :0]], lg.asarray(state)), (x[:, :0], state), 0)


@pytest.mark.gpu
@pytest.mark.parametrize("decay", [0, 1e-3])
@pytest.mark.parametrize(
    ("case", "limit"),
    [(Case(20000, (2, 8), 8), 1e-2), (Case(20000, (8,), 4, lg.float32, batch=70), 2e-5)],
    ids=["ssd", "scan"],
)
def test_a_long_memory_stays_accurate(case, limit, decay, gpu):
    arrays = replace(case, decay=decay).inputs()[0]
    found = errors(recurrence(*arrays), wanted_results(arrays))
    assert all(error <= limit for error in found), found


@EITHER
def test_each_mapped_model_gets_its_own_gradients(case, compiled_device):
    (x, dt, a, *rest), (of_y, of_state) = replace(case, length=9).inputs()

    def loss(a):
        return (recurrence(x, dt, a, *rest)[0].astype(lg.float32) * of_y).sum()

    decays = np.stack([a, a / 2, a * 3])
    wanted = np.stack([expected([x, dt, a, *rest], [of_y, of_state * 0])[4] for a in decays])
    both = lambda xs: [lg.vmap(lg.grad(loss))(xs), lg.grad(lambda xs: lg.vmap(loss)(xs).sum())(xs)]  # noqa: E731
    found = errors(lg.jit(both)(decays), [wanted, wanted])
    assert all(error <= LIMITS[case.dtype] for error in found), found


def specs(batch, length, is_ssd):
    x = lg.Spec((batch, length, *((32, 64) if is_ssd else (2048,))), lg.bfloat16)
    b = lg.Spec((batch, length, *((1, 128) if is_ssd else (16,))), lg.bfloat16)
    heads = x.shape[2]
    a, state = lg.Spec((heads, *[16] * (not is_ssd))), lg.Spec((batch, *x.shape[2:], b.shape[-1]))
    return x, lg.Spec((batch, length, heads)), a, b, b, lg.Spec((heads,)), state


@pytest.mark.parametrize("is_ssd", [True, False])
def test_a_step_is_one_kernel_that_updates_a_donated_state_in_place(is_ssd):
    program = lg.jit(recurrence, donate_argnames="state").compile(
        *specs(2, 1, is_ssd), target="sm_90"
    )
    (plan,) = program._target_plans
    assert len(program.explain().kernels) == 1
    assert plan.outputs[1] is plan.inputs[6]


@pytest.mark.parametrize(
    ("is_ssd", "target", "method"),
    [
        (True, "sm_90", "ssd"),
        (True, "sm_86", "ssd"),
        (True, "sm_75", "selective"),
        (False, "sm_120", "selective"),
    ],
)
@pytest.mark.sampled(4)
def test_gradients_need_no_loop_and_no_state_for_each_token(is_ssd, target, method):
    f = lg.grad(lambda *xs: (recurrence(*xs)[0].astype(lg.float32) ** 2).sum(), range(7))
    given = specs(8, 1000, is_ssd)
    report = lg.jit(f).compile(*given, target=target).explain()
    names = [x.name for x in report.kernels if x.name.endswith(("_sweep", "_gradients"))]
    assert names == [*[f"{method}_sweep"] * 3, f"{method}_gradients"]
    assert report.arena_bytes < 1000 * 4 * np.prod(given[6].shape) / 3


def test_a_long_sequence_alone_is_cut_into_pieces():
    assert kernel_names(recurrence, *specs(1, 4096, True)).count("ssd_sweep") == 2


@EITHER
@pytest.mark.parametrize("bounds", [[0, 90, 30, 140], [1, 140], [0, 141]])
def test_bad_bounds_of_packed_sequences_are_an_error(case, bounds, device):
    with pytest.raises(IndexError, match="cu_seqlens must rise from 0"):
        np.asarray(recurrence(*replace(case, batch=1).inputs()[0][:6], cu_seqlens=bounds)[0])


@EITHER
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dt": normal(2, 140)}, "dt must have shape"),
        ({"a": normal(3, 3, 3)}, "A must have shape"),
        ({"b": normal(2, 140)}, "B must have"),
        ({"c": normal(2, 140, 9)}, "C must have shape"),
        ({"d": normal(9)}, "D must have shape"),
        ({"c": None}, "must be arrays"),
        ({"state": normal(1, 1, 1)}, "initial_state must have shape"),
        ({"cu_seqlens": [0.0, 140.0]}, "must be integers"),
        ({"cu_seqlens": [0, 140]}, "a batch of 1"),
    ],
)
def test_a_bad_argument_is_named(case, changes, message):
    names = "x", "dt", "a", "b", "c", "d", "state"
    with pytest.raises(lg.Error, match=message):
        recurrence(**dict(zip(names, case.inputs()[0], strict=True)) | changes)


def test_the_heads_must_split_among_the_groups():
    with pytest.raises(lg.Error, match="3 heads do not split among 2 groups"):
        recurrence(*Case(5, (3, 8), 8, groups=2).inputs()[0])
