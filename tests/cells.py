"""Recurrent cells that a user might write with `lg.scan`, drawn from a seed."""

import random
from dataclasses import dataclass, fields

import numpy as np

import legato as lg
from legato import nn

FEATURES = 12


@dataclass(frozen=True)
class Cell:
    seed: int
    dtype: np.dtype
    batch: int
    steps: int
    width: int
    gates: int
    #: How the gates are cut from the matmul's result, and the weights are held.
    cut: str
    weights: str
    #: Where the input's matmul is.
    projection: str
    norm: str
    extra: str
    reverse: bool
    masked: bool
    gradient: bool

    def __str__(self):
        return "-".join(str(getattr(self, x.name)) for x in fields(self))

    def operands(self, batch=None, steps=None):
        rng, width = np.random.default_rng(self.seed), self.width
        batch, steps = (
            (self.batch if batch is None else batch),
            self.steps if steps is None else steps,
        )

        def normal(*shape, scale=1.0):
            return (rng.standard_normal(shape) * scale).astype(self.dtype)

        weights = {
            "input": normal(FEATURES, self.gates * width, scale=0.3),
            "hidden": normal(width, self.gates * width, scale=0.5 * width**-0.5),
            "second": normal(width, width, scale=0.5 * width**-0.5),
            "up": normal(width, 2 * width, scale=0.5 * width**-0.5),
            "bias": normal(self.gates * width, scale=0.1),
            "gain": 1 + normal(width, scale=0.1),
        }
        if self.weights == "transposed":
            weights["hidden"] = weights["hidden"].T.copy()
        lengths = rng.integers(0, steps + 1, batch)
        return normal(steps, batch, FEATURES), normal(batch, width, scale=0.5), weights, lengths

    def __call__(self, xs, h, weights, lengths):
        if not self.gradient:
            return self.run(xs, h, weights, lengths)

        def loss(*operands):
            results = self.run(*operands, lengths)
            floats = (x for x in lg.tree.leaves(results) if x.dtype == self.dtype)
            return sum(lg.sin(x.astype(lg.float32)).sum() for x in floats), results

        return lg.grad(loss, (0, 1, 2), has_aux=True)(xs, h, weights)

    def preactivations(self, x, h, w):
        if self.projection == "joined":
            hidden = w["hidden"].T if self.weights == "transposed" else w["hidden"]
            return lg.concat([x, h], axis=1) @ lg.concat([w["input"], hidden]) + w["bias"]
        match self.weights:
            case "transposed":
                hidden = h @ w["hidden"].T
            case "left":
                hidden = (w["hidden"].T @ h.T).T
            case "apart":
                starts = range(0, self.gates * self.width, self.width)
                parts = [h @ w["hidden"][:, n : n + self.width] for n in starts]
                hidden = lg.concat(parts, axis=1)
            case _:
                hidden = h @ w["hidden"]
        if self.norm == "gates":
            hidden = nn.layer_norm(hidden, hidden.shape[1])
        return (x @ w["input"] if self.projection == "inside" else x) + hidden + w["bias"]

    def split(self, gates):
        batch, width = gates.shape[0], self.width
        if self.cut == "slices":
            return [gates[:, n * width : (n + 1) * width] for n in range(self.gates)]
        if self.cut == "interleaved":
            return lg.unstack(gates.reshape(batch, width, self.gates), axis=2)
        return lg.unstack(gates.reshape(batch, self.gates, width), axis=1)

    def advance(self, x, h, c, w):
        candidate, *gates = self.split(self.preactivations(x, h, w))
        gates = [*map(nn.sigmoid, gates), 0.5, 0.5, 0.5]
        if self.extra == "reset":
            candidate = candidate + (gates[2] * h) @ w["second"]
        c = gates[0] * c + gates[1] * lg.tanh(candidate)
        match self.norm:
            case "layer":
                out = nn.layer_norm(c, self.width, w["gain"], eps=0.1)
            case "rms":
                out = nn.rms_norm(c, self.width, w["gain"], eps=0.1)
            case "softmax":
                out = c + nn.softmax(c)
            case _:
                out = c
        h = gates[2] * lg.tanh(out)
        if self.extra == "wider":
            h = h + lg.tanh(h @ w["up"]) @ w["up"].T
        return h, c

    def run(self, xs, h, w, lengths):
        def step(carry, x):
            count, old = carry
            new = self.advance(x, *old, w)
            if self.masked:
                new = tuple(
                    lg.where((count < lengths)[:, None], *x) for x in zip(new, old, strict=True)
                )
            return (count + 1, new), new[0] @ w["second"] if self.extra == "output" else new[0]

        xs = xs @ w["input"] if self.projection == "before" else xs
        return lg.scan(step, (0, (h, lg.zeros_like(h))), xs, reverse=self.reverse)


def draw(seed):
    pick = random.Random(seed)
    projection = pick.choice(["before", "inside", "joined"])
    cut = pick.choice(["unstack", "slices", "interleaved"])
    weights = pick.choice(["plain", "transposed", "left", "apart"])
    norm = pick.choice(["none", "none", "none", "gates", "layer", "rms", "softmax"])
    gradient = pick.random() < 0.35
    # Which part of a concatenation an interleaved gate lies in would depend on the unit.
    is_joined = gradient or weights == "apart" or norm == "gates"
    return Cell(
        seed,
        lg.float32 if gradient else pick.choice([lg.float32, lg.float16, lg.bfloat16]),
        batch=pick.choice([1, 2, 5, 9, 33, 150]),
        steps=pick.randint(4, 9),
        width=pick.choice([3, 17, 32, 50, 64, 100, 128, 200, 256, 328]),
        gates=pick.randint(1, 4),
        cut="unstack" if cut == "interleaved" and is_joined else cut,
        weights=weights,
        projection=projection,
        norm=norm,
        extra=pick.choice(["none", "none", "reset", "wider", "output"]),
        reverse=pick.random() < 0.5,
        masked=pick.random() < 0.4,
        gradient=gradient,
    )
