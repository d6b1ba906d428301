"""Loops with bodies drawn from a seed, of the steps that a decoder has."""

import operator

import numpy as np

import legato as lg
from legato import nn

TRIPS, VOCABULARY = 4, 50


class Body:
    """`function(last, state, weights)` runs the loop from `state` until it has made `last` trips.

    Each layer is a function of `x`, and may have a carry.
    """

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        self.dtype = [lg.float16, lg.bfloat16, lg.float16, lg.float32][seed % 4]
        self.rows = int(random.choice([1, 1, 1, 2, 3, 5, 8, 16]))
        self.width = int(
            random.choice([8, 64, 72, 200, 384, 1000] + [1032, 2304] * (self.rows < 4))
        )
        self.width = min(self.width, 384) if self.dtype == lg.float32 else self.width
        self.weights, self.carries = [], []
        kinds = [self.mlp, self.glu, self.attention, self.ring, self.lookup, self.statistics]
        kinds += [self.logits, self.swap, self.mlp, self.attention, self.branch]
        self.layers = [kinds[n]() for n in random.permutation(len(kinds))[: random.integers(2, 6)]]
        self.start = np.int32(0), self.normal(self.rows, self.width), self.carries
        self.arrays = np.int32(TRIPS), self.start, self.weights

    def normal(self, *shape, scale=1.0):
        return (self.random.standard_normal(shape) * scale).astype(self.dtype)

    def weight(self, *shape):
        """A function from all the weights to this one."""
        self.weights.append(self.normal(*shape, scale=shape[-1] ** -0.5))
        return operator.itemgetter(len(self.weights) - 1)

    def carry(self, array):
        self.carries.append(array)
        return len(self.carries) - 1

    def inner(self):
        sizes = [8, 24, 136, 520, 1000] + [1096, 3000] * (self.rows < 4)
        return int(self.random.choice(sizes[: 3 if self.dtype == lg.float32 else None]))

    def norm(self):
        gain, kind = self.weight(self.width), self.random.integers(3)
        if kind == 0:
            return lambda x, w: nn.layer_norm(x, self.width, gain(w) + 1, gain(w))
        return lambda x, w: nn.rms_norm(x, self.width, gain(w) + 1) if kind == 1 else lg.tanh(x)

    def mlp(self):
        inner, norm = self.inner(), self.norm()
        up, bias = self.weight(inner, self.width), self.weight(inner)
        down = self.weight(self.width, inner)
        return lambda x, i, w, c: (
            x + nn.linear(nn.gelu(nn.linear(norm(x, w), up(w), bias(w))), down(w))
        )

    def glu(self):
        inner, norm = self.inner(), self.norm()
        gate, up, down = (
            *(self.weight(inner, self.width) for _ in "gu"),
            self.weight(self.width, inner),
        )

        def layer(x, i, w, c):
            h = norm(x, w)
            return x + nn.linear(nn.silu(nn.linear(h, gate(w))) * nn.linear(h, up(w)), down(w))

        return layer

    def attention(self):
        choice = self.random.choice
        size, kv_heads, pack = (int(choice(x)) for x in ([32, 64, 80, 128], [1, 2, 3], [1, 2, 4]))
        length = int(choice([TRIPS, 70, 300, 1100] if self.rows < 8 else [TRIPS, 70]))
        first, window = length - TRIPS, [None, None, 40][self.random.integers(3)]
        first = int(self.random.integers(first + 1)) if self.random.integers(2) else first
        shape, norm = (self.rows, kv_heads, length, size), self.norm()
        slots = [self.carry(self.normal(*shape)) for _ in "kv"]
        projections = [
            self.weight(n * size, self.width) for n in (kv_heads * pack, kv_heads, kv_heads)
        ]
        out = self.weight(self.width, kv_heads * pack * size)

        def layer(x, i, w, c):
            h, at = norm(x, w), first + i
            q, k, v = (nn.linear(h, p(w)).reshape(self.rows, -1, 1, size) for p in projections)
            for slot, new in zip(slots, (nn.rope(k, at[None]), v), strict=True):
                c[slot] = lg.dynamic_update_slice(c[slot], new, (0, 0, at, 0))
            keys, values = (c[slot] for slot in slots)
            options = {"kv_length": at + 1, "causal": True, "window": window}
            y = nn.attention(nn.rope(q, at[None]), keys, values, **options)
            return x + nn.linear(y.reshape(self.rows, -1), out(w))

        return layer

    def ring(self):
        """A causal convolution over a ring buffer."""
        inner, taps = self.inner(), 3
        slot, filters = self.carry(self.normal(self.rows, taps, inner)), self.weight(taps, inner)
        up, down = self.weight(inner, self.width), self.weight(self.width, inner)

        def layer(x, i, w, c):
            c[slot] = c[slot].at[:, i % taps].set(nn.linear(x, up(w)))
            y = sum(c[slot][:, (i + n) % taps] * filters(w)[n] for n in range(taps))
            return x + nn.linear(y, down(w))

        return layer

    def lookup(self):
        """Integers of every width, which are exact."""
        table = self.weight(VOCABULARY, self.width)
        dtype = [np.int8, np.int16, np.int32, np.int64][self.random.integers(4)]
        count = int(self.random.choice([7, 5000, 40001]))
        slot = self.carry(self.random.integers(0, 40, (self.rows, count)).astype(dtype))

        def layer(x, i, w, c):
            c[slot] = ((c[slot] * 3 + 1) % 41)[:, ::-1]
            is_high = (c[slot] > 38).any(-1)
            return x + table(w)[(c[slot].argmax(-1) + is_high) % VOCABULARY]

        return layer

    def statistics(self):
        slot = self.carry(np.zeros((TRIPS, 2), np.float32))

        def layer(x, i, w, c):
            wide = x.astype(lg.float32)
            c[slot] = c[slot].at[i].set(lg.stack([wide.max(), (wide * wide).mean()]))
            return (wide - wide.mean(0) / 4 + nn.softmax(wide)).astype(x.dtype)

        return layer

    def logits(self):
        count = int(self.random.choice([1, 13, 1001, 9001, 40000]))
        count = min(count, 13 if self.dtype == lg.float32 else (4 << 20) // self.width)
        head, slot = self.weight(count, self.width), self.carry(np.zeros(self.rows, np.float32))

        def layer(x, i, w, c):
            scores = nn.linear(lg.tanh(x), head(w)).astype(lg.float32)
            peak = scores.max(-1)
            c[slot] = c[slot] + peak + lg.log(lg.exp(scores - peak[:, None]).sum(-1))
            return x + (peak[:, None] / 8).astype(x.dtype)

        return layer

    def swap(self):
        a, b = (self.carry(self.normal(self.rows, self.width)) for _ in "ab")

        def layer(x, i, w, c):
            c[a], c[b] = c[b], c[a]
            return x + c[a] / 2

        return layer

    def branch(self):
        before, after = [self.mlp(), self.glu(), self.mlp(), self.mlp()], self.mlp()

        def layer(x, i, w, c):
            for earlier in before:
                x = earlier(x, i, w, c) / 2
            return after(lg.cond(i % 2 == 0, lambda: x * 0.75, lambda: -x), i, w, c)

        return layer

    def function(self, last, state, weights):
        def step(state):
            i, x, carries = state
            carries = list(carries)
            for layer in self.layers:
                x = layer(x, i, weights, carries)
            return i + 1, lg.tanh(x / 2), carries

        return lg.while_loop(lambda s: s[0] < last, step, state)
