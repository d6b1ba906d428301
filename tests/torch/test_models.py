"""Unchanged transformers models under `torch.compile`, against eager PyTorch."""

import contextlib
import copy
import functools

import pytest
import torch
from torch import Tensor

import legato.torch
from tests.torch.support import MODELS, assert_agree, build, compiled, tensors

SIZES = [(2, 9), (3, 14)]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sampled(3)
def test_a_model_agrees_at_two_sizes(name, place):
    model, arguments = build(name, place)
    ours = compiled(model)
    with torch.no_grad():
        for sizes in SIZES:
            given = arguments(*sizes)
            assert_agree(ours(**given), model(**given))


def gradients(model, run, given):
    first = tensors(run(**given))[0]
    weights = torch.linspace(-1, 2, first.numel(), device=first.device).view_as(first)
    return torch.autograd.grad(first, list(model.parameters()), weights, materialize_grads=True)


@pytest.mark.parametrize("name", ["bert", "gpt2", "resnet"])
@pytest.mark.sampled(3)
def test_a_models_gradients_agree_at_two_sizes(name, place):
    model, arguments = build(name, place)
    twin = copy.deepcopy(model.train(name == "resnet"))
    ours = compiled(twin, dynamic=True)
    for sizes in SIZES:
        given = arguments(*sizes)
        found, wanted = gradients(twin, ours, given), gradients(model, model, given)
        assert_agree(*(torch.cat([x.flatten() for x in side]) for side in (found, wanted)))
        # A key's bias has no gradient but rounding.
        floor = 1e-5 * max(x.norm() for x in wanted)
        large = [n for n, x in enumerate(wanted) if x.norm() > floor]
        assert_agree([found[n] for n in large], [wanted[n] for n in large])
        if name == "resnet":
            assert_agree(list(twin.buffers()), list(model.buffers()))


def test_layers_that_share_a_program_agree_whether_or_not_their_addresses_recur(place):
    def layer(x, w):
        for _ in range(4):
            x = torch.nn.functional.layer_norm(x @ w, (64,))
        return x

    def gradients(layer):
        return torch.autograd.grad(functools.reduce(layer, weights, x).sin().sum(), weights)

    shared, kept = compiled(layer), []
    weights = [torch.randn(64, 64, device=place, requires_grad=True) for _ in range(3)]
    x = torch.empty(40, 64, device=place, requires_grad=True)
    for step in range(10):
        x.data.normal_()
        kept += [torch.empty_like(x)] * (step > 6)
        assert_agree(gradients(shared), gradients(layer), 1e-3)


def test_activations_are_saved_in_one_buffer_unless_a_hook_is_there_to_see_them(place):
    def f(x, w, mask):
        a, b = (x @ w).tanh().split(8, 1)
        y = (a.T @ b).sin().expand(3, 8, 8) @ (x @ w.T)[:8, 2:10].exp()
        return (y * mask).cos(), a

    def gradients(function):
        y, a = function(*inputs, mask)
        saved = [x.dtype for x in getattr(y.grad_fn, "saved_tensors", ())]
        return torch.autograd.grad(y.sum() + a.sum(), inputs), saved

    inputs = [torch.randn(n, 16, device=place).div(4).requires_grad_() for n in (9, 16)]
    mask = torch.randn(8, 1, device=place).expand(3, 8, 8)
    wanted, ours = gradients(f)[0], compiled(f)
    for hooks in (contextlib.nullcontext(), torch.autograd.graph.save_on_cpu()):
        with hooks:
            found, saved = gradients(ours)
        assert_agree(found, wanted)
        assert saved.count(torch.uint8) == 1
    torch.compiler.reset()
    with torch.autograd.graph.saved_tensors_hooks(Tensor.double, Tensor.float):
        assert_agree(gradients(compiled(f))[0], wanted)


def test_what_the_backward_needs_is_saved_in_its_cheapest_form(place, programs):
    def f(x, w, scale):
        y = torch.nn.functional.conv1d(x, w).bfloat16().float()
        y = torch.nn.functional.gelu(torch.nn.functional.group_norm(y, 2, scale))
        return torch.nn.functional.conv1d(y, w)

    shapes = [(3, 16, 50), (16, 16, 3), (16,)]
    inputs = [torch.randn(shape, device=place, requires_grad=True) for shape in shapes]
    found, wanted = (
        torch.autograd.grad(g(*inputs).square().sum(), inputs) for g in (compiled(f), f)
    )
    assert_agree(found, wanted, 2e-3)
    saved = {str(value.type) for value in programs[0]._traced.graph.outputs}
    assert ("bf16[3, 48, 16]" if place.type == "cuda" else "bf16[3, 16, 48]") in saved


@pytest.mark.parametrize("name", ["bert", "resnet"])
@pytest.mark.sampled(2)
def test_an_exported_model_agrees_at_two_sizes(name, place):
    model, arguments = build(name, place)
    given, free = arguments(*SIZES[0]), torch.export.Dim.AUTO
    axes = {key: [free] * x.ndim for key, x in given.items()}
    program = legato.torch.load(torch.export.export(model, (), given, dynamic_shapes=axes))
    # PyTorch 2.11 exports a ResNet only for sizes that halve as the example's did.
    for sizes in (SIZES[0], (3, SIZES[0][1] + 32)):
        given = arguments(*sizes)
        results, wanted = program(**given), model(**given)
        assert list(results) == list(wanted)
        assert_agree([torch.from_dlpack(x) for x in results.values()], wanted)
