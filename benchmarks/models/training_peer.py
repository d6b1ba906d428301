"""The model of examples/gpt.py in PyTorch, on the same nest of parameters."""

import numpy as np
import optree
import torch
from torch.nn import functional

from examples.gpt import HEAD_SIZE, VOCABULARY


def as_tensors(parameters, device):
    return optree.tree_map(
        lambda x: torch.tensor(np.asarray(x), device=device, requires_grad=True), parameters
    )


def normalize(x, parameters):
    return functional.layer_norm(x, x.shape[-1:], **parameters)


def attend(qkv):
    batch, length, _ = qkv.shape
    q, k, v = qkv.reshape(batch, length, 3, -1, HEAD_SIZE).permute(2, 0, 3, 1, 4)
    positions = torch.arange(length, device=qkv.device)
    scores = (q @ k.mT * HEAD_SIZE**-0.5).masked_fill(positions[:, None] < positions, -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).reshape(batch, length, -1)


def loss(parameters, text):
    tokens, targets = text[:, :-1].long(), text[:, 1:].long()
    x = functional.embedding(tokens, parameters["tokens"])
    x = x + parameters["positions"][: tokens.shape[1]]
    for block in parameters["blocks"]:
        qkv = functional.linear(normalize(x, block["attention_norm"]), **block["qkv"])
        x = x + functional.linear(attend(qkv), **block["mix"])
        hidden = functional.gelu(functional.linear(normalize(x, block["mlp_norm"]), **block["up"]))
        x = x + functional.linear(hidden, **block["down"])
    logits = functional.linear(normalize(x, parameters["norm"]), parameters["tokens"])
    return functional.cross_entropy(logits.reshape(-1, VOCABULARY), targets.reshape(-1))
