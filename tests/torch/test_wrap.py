"""`legato.torch.wrap` and the functions that come wrapped, against the same in PyTorch."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import legato as lg
import legato.torch
from tests.torch.support import assert_agree


def leaf(*shape, place, dtype=torch.float32):
    return torch.randn(*shape, dtype=dtype, device=place, requires_grad=True)


def with_gradients(result, *inputs):
    weights = torch.linspace(1, 2, result.numel(), device=result.device).view_as(result)
    return result, torch.autograd.grad(result, inputs, weights.to(result.dtype))


def eager_log_mel(x, filters, n_fft, hop, power=2.0, floor=1e-10):
    window = torch.hann_window(n_fft, device=x.device)
    z = torch.stft(x.flatten(0, -2), n_fft, hop, window=window, return_complex=True)
    mels = torch.as_tensor(filters, device=x.device) @ z.abs() ** power
    return mels.clamp(min=floor).log10().unflatten(0, x.shape[:-1])


def test_nests_constants_and_unused_results(place):
    def function(pair, power, *, gains, how):
        x, index = pair
        return {"y": getattr(lg, how)(x[index] ** power * gains), "best": x.argmax(), "z": x * 2}

    ours, x, index = legato.torch.wrap(function), leaf(3, 5, place=place), torch.tensor([2, 0])
    gains = np.ones(3, np.float32)
    for power, how in ((2, "sin"), (3, "cos")):
        gains *= 2
        results = ours((x.T, index.to(place)), power, gains=gains, how=how)
        wanted = getattr(torch, how)(x.T[index] ** power * gains[0])
        assert_agree(with_gradients(results["y"], x), with_gradients(wanted, x))
        assert results["best"] == x.T.argmax() and not results["best"].requires_grad


def test_first_and_second_gradients_agree_with_finite_differences(place):
    ours = legato.torch.wrap(lambda z, w: lg.tanh(lg.fft.fft(z) * w / 4))
    inputs = leaf(4, place=place, dtype=torch.complex128), leaf(4, place=place, dtype=torch.float64)
    assert torch.autograd.gradcheck(ours, inputs)
    assert torch.autograd.gradgradcheck(ours, inputs)


def test_a_dynamic_axis_is_traced_once(place):
    traces = []

    def function(x):
        traces.append(x.shape)
        return x[1:] * x[:-1]

    ours = legato.torch.wrap(function, dynamic={"x": {0: "n"}})
    for length in (3, 8, 5):
        x = leaf(length, place=place)
        assert_agree(with_gradients(ours(x), x), with_gradients(x[1:] * x[:-1], x))
    assert len(traces) == 2  # The forward, and the backward.


def test_a_mask_gives_a_size_that_depends_on_data(place):
    x = leaf(9, place=place)
    assert_agree(legato.torch.wrap(lambda x: x[x > 0] * 2)(x), x[x > 0] * 2)


def test_an_input_changed_before_the_backward_is_noticed(place):
    x = leaf(3, place=place) * 1
    y = legato.torch.wrap(lambda x: x * x)(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_a_wrapped_function_may_be_called_from_a_compiled_one(place):
    ours, x = legato.torch.wrap(lambda x: lg.cumulative_sum(x)), leaf(5, place=place)
    outer = torch.compile(lambda x: ours(x.sin()) * 2, backend="legato")
    assert_agree(with_gradients(outer(x), x), with_gradients(x.sin().cumsum(0) * 2, x))


def test_log_mel_has_gradients_for_the_waveform_and_the_filters(place):
    filters = torch.tensor(lg.signal.mel_filters(16000, 64, 8), device=place, requires_grad=True)
    for shape in ((2, 300), (3, 411)):
        x = leaf(*shape, place=place)
        sides = (f(x, filters, 64, 16) for f in (legato.torch.log_mel, eager_log_mel))
        assert_agree(*(with_gradients(side, x, filters) for side in sides))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_mel_loss_has_its_gradients(reduction, place):
    def eager(x, y):
        banks = {n: lg.signal.mel_filters(8000, n, n // 8) for n in (32, 128)}
        levels = (
            [eager_log_mel(w, f, n, n // 4, 1, 1e-5) for w in (x, y)] for n, f in banks.items()
        )
        losses = sum((a - b).abs().mean((-2, -1)) for a, b in levels)
        return losses.mean() if reduction == "mean" else losses

    for shape in ((2, 1, 300), (3, 1, 411)):
        x, y = leaf(*shape, place=place), leaf(*shape, place=place)
        ours = legato.torch.mel_loss(
            x, y, 8000, n_ffts=(32, 128), n_mels=(4, 16), reduction=reduction
        )
        assert_agree(with_gradients(3 * ours, x, y), with_gradients(3 * eager(x, y), x, y))


def token_by_token(q, k, v, g, beta, state):
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bhk,bhv,bh->bhkv", k[:, t], error, beta[:, t])
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1), state


def test_the_delta_rule_takes_flas_arguments_and_has_its_gradients(place):
    q, k, v = (leaf(2, 70, 2, size, place=place) for size in (8, 8, 4))
    raw_g, raw_beta = leaf(2, 70, 2, place=place), leaf(2, 70, 2, place=place)
    state, rates = leaf(2, 2, 4, 8, place=place), leaf(2, place=place)
    inputs = q, k, v, raw_g, raw_beta, state, rates
    ours = legato.torch.gated_delta_rule(
        *inputs[:5],
        initial_state=state,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        A_log=rates,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
        cu_seqlens_cpu=None,
    )
    units = (functional.normalize(x, dim=-1) for x in (q, k))
    g = -rates.exp() * functional.softplus(raw_g)
    out, last = token_by_token(*units, v, g, raw_beta.sigmoid(), state.mT)
    sides = (torch.cat([x.flatten() for x in side]) for side in (ours, (out, last.mT)))
    assert_agree(*(with_gradients(side, *inputs) for side in sides))


def test_the_delta_rule_on_packed_half_sequences_and_on_one_token(place):
    q, k, v = (torch.randn(1, 90, 2, 16, device=place).div(4).bfloat16() for _ in range(3))
    g, beta = -torch.rand(1, 90, 2, device=place), torch.rand(1, 90, 2, device=place).bfloat16()
    inputs, zeros = (q, k, v, g, beta), torch.zeros(1, 2, 16, 16, device=place)

    def wanted(start, end):
        return token_by_token(*(x[:, start:end].float() for x in inputs), zeros)[0].bfloat16()

    edges = torch.tensor([0, 20, 90], device=place)
    packed, state = legato.torch.gated_delta_rule(*inputs, cu_seqlens=edges)
    assert state is None
    assert_agree(packed, torch.cat([wanted(0, 20), wanted(20, 90)], 1), 2e-2)
    assert_agree(legato.torch.gated_delta_rule(*(x[:, :1] for x in inputs))[0], wanted(0, 1), 2e-2)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: legato.torch.wrap(3), lg.DTypeError),
        (lambda x: legato.torch.wrap(lambda x: x)(1.0), lg.DTypeError),
        (lambda x: legato.torch.wrap(lambda x: x)(x, x), lg.DTypeError),
        (lambda x: legato.torch.wrap(lambda x, y: x)(x, {1}), lg.DTypeError),
        (lambda x: legato.torch.wrap(lambda x: x)(x.to("meta")), lg.DeviceError),
        (lambda x: legato.torch.wrap(lambda x: x)(x.to(torch.float8_e5m2fnuz)), lg.DTypeError),
        (lambda x: legato.torch.wrap(lambda x: x)(x.to_sparse()), lg.DTypeError),
        (lambda x: legato.torch.wrap(lambda x: x, dynamic={"x": {2: "n"}})(x), lg.AxisError),
        (lambda x: legato.torch.mel_loss(x, x[:, 1:], 16000), lg.ShapeError),
        (lambda x: legato.torch.mel_loss(x, x.numpy(), 16000), lg.DTypeError),
        (lambda x: legato.torch.gated_delta_rule(x, x, x, x, x), lg.ShapeError),
        (lambda x: legato.torch.gated_delta_rule(x, x, x, x, x, head_first=True), lg.ArgumentError),
    ],
)
def test_a_mistake_is_a_clear_error(call, error):
    with pytest.raises(error):
        call(torch.ones(2, 4000))
