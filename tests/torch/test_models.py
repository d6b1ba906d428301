"""Unchanged transformers models under `torch.compile`, against eager PyTorch."""

import copy

import pytest
import torch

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
