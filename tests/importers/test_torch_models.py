"""Unchanged transformers models under `torch.compile`, against eager PyTorch."""

import copy

import pytest
import torch

from tests.importers.torch_support import MODELS, assert_agree, build, compiled, tensors

SIZES = [(2, 9), (3, 14)]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees_at_two_sizes(name, place):
    model, arguments = build(name, place)
    ours = compiled(model)
    with torch.no_grad():
        for sizes in SIZES:
            given = arguments(*sizes)
            assert_agree(ours(**given), model(**given))


def gradients(model, run, given):
    model.zero_grad()
    first = tensors(run(**given))[0]
    (first * torch.linspace(-1, 2, first.numel(), device=first.device).view_as(first)).sum().backward()
    return [x.grad for x in model.parameters() if x.grad is not None]


@pytest.mark.parametrize("name", ["bert", "gpt2", "resnet"])
def test_a_models_gradients_agree_at_two_sizes(name, place):
    model, arguments = build(name, place)
    twin = copy.deepcopy(model.train(name == "resnet"))
    ours = compiled(twin, dynamic=name != "resnet" or None)
    for sizes in SIZES:
        given = arguments(*sizes)
        found, wanted = gradients(twin, ours, given), gradients(model, model, given)
        # A key's bias has no gradient but rounding.
        floor = 1e-5 * max(x.norm() for x in wanted)
        assert_agree(*zip(*(pair for pair in zip(found, wanted, strict=True) if pair[1].norm() > floor), strict=True))
        assert_agree(*(torch.cat([x.flatten() for x in side]) for side in (found, wanted)))
        assert_agree([*twin.buffers(), found[0]], [*model.buffers(), wanted[0]])
