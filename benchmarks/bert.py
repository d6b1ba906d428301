"""BERT, written plainly. Weights have the names that transformers gives them."""

from collections.abc import Mapping
from dataclasses import dataclass

import legato as lg
from legato import nn


@dataclass(frozen=True)
class Bert:
    weights: Mapping[str, lg.Array]
    layers: int
    heads: int

    def __call__(self, tokens):
        """The last hidden state for `tokens` [batch, time], all of the first segment."""
        x = nn.embedding(tokens, self.weights["embeddings.word_embeddings.weight"])
        x = x + self.weights["embeddings.token_type_embeddings.weight"][0]
        x = x + self.weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
        x = self.norm("embeddings.LayerNorm", x)
        for layer in (f"encoder.layer.{n}" for n in range(self.layers)):
            x = self.add(f"{layer}.attention.output", x, self.attend(f"{layer}.attention.self", x))
            hidden = nn.gelu(self.linear(f"{layer}.intermediate.dense", x))
            x = self.add(f"{layer}.output", x, hidden)
        return x

    def attend(self, name, x):
        q, k, v = (
            self.linear(f"{name}.{part}", x)
            .reshape(*x.shape[:2], self.heads, -1)
            .transpose(0, 2, 1, 3)
            for part in ("query", "key", "value")
        )
        return nn.attention(q, k, v).transpose(0, 2, 1, 3).reshape(x.shape)

    def add(self, name, x, branch):
        return self.norm(f"{name}.LayerNorm", x + self.linear(f"{name}.dense", branch))

    def linear(self, name, x):
        return nn.linear(x, *self.affine(name))

    def norm(self, name, x):
        return nn.layer_norm(x, x.shape[-1], *self.affine(name), eps=1e-12)

    def affine(self, name):
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
