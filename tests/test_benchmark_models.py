"""The models that the benchmarks time, at tiny sizes, against transformers."""

import re

import numpy as np
import pytest
import torch
import transformers

import legato as lg
from benchmarks.bert import Bert
from benchmarks.models.networks import randomized
from benchmarks.resnet import ResNet
from benchmarks.timing import weights_of

#: From the names in transformers' ResNet to those in torchvision's.
RENAMES = {
    r"resnet.embedder.embedder": "layer.0",
    r"resnet.encoder.stages.(\d).layers": lambda found: f"layer{int(found[1]) + 1}",
    r"layer\.(\d).convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"layer\.(\d).normalization": lambda found: f"bn{int(found[1]) + 1}",
    r"shortcut.convolution": "downsample.0",
    r"shortcut.normalization": "downsample.1",
    r"classifier.1": "fc",
}


def torchvision_name(name):
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_agrees(model, peer, x):
    result = lg.jit(model)(x.numpy())
    np.testing.assert_allclose(result, peer(x)[0].detach().numpy(), rtol=1e-4, atol=1e-5)


def test_bert_gives_the_hidden_state_of_transformers(cpu):
    config = transformers.BertConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        initializer_range=0.2,
    )
    peer = randomized(transformers.BertModel(config))
    assert_agrees(Bert(weights_of(peer), layers=2, heads=2), peer, torch.randint(50, (2, 7)))


def test_resnet_gives_the_logits_of_transformers(cpu):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=10
    )
    peer = randomized(transformers.ResNetForImageClassification(config))
    weights = {torchvision_name(name): x for name, x in weights_of(peer).items()}
    assert_agrees(ResNet(weights, config.depths), peer, torch.randn(2, 3, 30, 30))
