"""Random programs of views, broadcasts, reductions, updates, products and loops.

Every value is a small whole number, so each backend must give exactly the reference's result.
"""

import random

import numpy as np

import legato as lg
from legato.ir import dim

LARGEST = 60_000
SIZES = [1, 2, 3, 4, 5, 8, 16, 17, 24, 40, 64, 130]
DTYPES = [lg.float32, lg.float32, lg.float16, lg.int32, lg.int8, lg.float64, lg.bfloat16]


class RandomProgram:
    """Called with its inputs, it makes the same program each time."""

    def __init__(self, seed):
        self.seed = seed
        rng = random.Random(seed)
        self.dtype = rng.choice(DTYPES)
        names = rng.choice([[], [], ["n"], ["n", "m"]])
        axes = [*names, *names, *rng.choices(SIZES, k=3)]
        self.shapes = [rng.sample(axes, rng.randint(1, 3)) for _ in range(rng.randint(1, 3))]
        self.shapes = [s if self.volume(s, 40) <= LARGEST else s[:2] for s in self.shapes]
        self.bindings = [{name: rng.choice([0, *SIZES[:-2]]) for name in names} for _ in range(3)]
        self.donate = rng.random() < 0.3

    @staticmethod
    def volume(shape, dynamic):
        return np.prod([dynamic if isinstance(size, str) else size for size in shape])

    def compile(self, **options):
        target = options.pop("target", None)
        function = lg.jit(self, donate_argnames=["inputs"] * self.donate, **options)
        return function.compile([lg.Spec(s, self.dtype) for s in self.shapes], target=target)

    def inputs(self, sizes):
        rng = np.random.default_rng(self.seed)
        shapes = ([sizes.get(size, size) for size in shape] for shape in self.shapes)
        return [rng.integers(-4, 5, shape).astype(self.dtype) for shape in shapes]

    def __call__(self, inputs):
        self.rng = random.Random(self.seed)
        values = self.grow(list(inputs), self.rng.randint(4, 18), [*STEPS, loop, branch])
        return [values[-1], *self.rng.choices(values, k=self.rng.randint(0, 3))]

    def grow(self, values, count, steps):
        for _ in range(count):
            recent = values[-1] if self.rng.random() < 0.7 else self.rng.choice(values)
            result = self.rng.choice(steps)(self, recent, values)
            if result is not None and fits(result.size):
                values.append(lg.astype(result, self.dtype))
        return values

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def partner(self, x, values):
        """Something that broadcasts to `x`."""
        partners = [
            y
            for y in values
            if y.ndim <= x.ndim
            and all(
                dim.same(b, 1) or dim.same(a, b)
                for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)
            )
        ]
        return self.rng.choice(partners)


def fits(size):
    return dim.evaluate(size, {"n": 40, "m": 40}) <= LARGEST


def small(x):
    return lg.clip(x, -8, 8)


def along(axis, key):
    return (slice(None),) * axis + (key,)


def arithmetic(p, x, values):
    y = p.partner(x, values)
    return p.rng.choice(
        [
            lambda: small(x + y),
            lambda: small(x * y),
            lambda: lg.where(x > y, x, -y),
            lambda: abs(x) - 3,
            lambda: lg.maximum(x, y),
        ]
    )()


def outer(p, x, values):
    y = p.rng.choice(values)
    return (
        small(x.reshape(*x.shape, *[1] * y.ndim) - y)
        if x.ndim + y.ndim <= 4 and fits(x.size * y.size)
        else None
    )


def permute(p, x, values):
    return lg.permute_dims(x, p.rng.sample(range(x.ndim), x.ndim))


def reshape(p, x, values):
    factors = []
    for size in x.shape:
        factor = next((f for f in (4, 3, 2) if isinstance(size, int) and size % f == 0), 1)
        factors += [factor, size // factor] if p.rng.random() < 0.5 else [size]
    p.rng.shuffle(factors)
    cuts = sorted(p.rng.choices(range(len(factors) + 1), k=p.rng.randint(0, 2)))
    return x.reshape(
        [dim.product(factors[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    )


def crop(p, x, values):
    ends = [None, None, 1, 2, 4, -1, -3]
    key = slice(p.rng.choice(ends), p.rng.choice(ends), p.rng.choice([1, 1, 1, 2, 3, -1, -2]))
    return x[along(p.axis(x), key)] if x.ndim else None


def pad(p, x, values):
    widths = [[p.rng.choice([0, 0, 1, 4]) for _ in "ab"] for _ in x.shape]
    roomy = all(isinstance(size, int) and size > 4 for size in x.shape)
    mode = p.rng.choice(["constant", "reflect", "edge", "wrap"]) if roomy else "constant"
    return lg.pad(x, widths, mode, constant_values=2) if x.ndim else None


def join(p, x, values):
    return (
        lg.concat([x, lg.broadcast_to(p.partner(x, values), x.shape)], axis=p.axis(x))
        if x.ndim
        else None
    )


def reduce(p, x, values):
    axes = tuple(p.rng.sample(range(x.ndim), p.rng.randint(min(x.ndim, 1), min(x.ndim, 2))))
    filled = all(dim.at_least(x.shape[axis], 1) for axis in axes)
    function = p.rng.choice([lg.sum, lg.max, lg.min]) if filled else lg.sum
    return small(function(x, axes, keepdims=p.rng.random() < 0.5))


def normalize(p, x, values):
    if not x.ndim:
        return None
    axis = p.rng.choice([-1, p.axis(x)])
    centred = small(x - small(x.sum(axis, keepdims=True)).astype(x.dtype))
    return small(centred + small((centred * x).sum(axis, keepdims=True)))


def position(p, x, values):
    filled = [axis for axis, size in enumerate(x.shape) if dim.at_least(size, 1)]
    return x.argmax(p.rng.choice(filled)) % 8 if filled else None


def gather(p, x, values):
    axis, indices = p.axis(x) if x.ndim else 0, p.rng.choice(values)
    if not (0 < x.ndim <= 5 - indices.ndim and dim.at_least(x.shape[axis], 1)):
        return None
    if not fits(x.size // x.shape[axis] * indices.size):
        return None
    return lg.take(x, indices.astype(lg.int32) % x.shape[axis] - 1, axis=axis)


def update(p, x, values):
    axes = [axis for axis, size in enumerate(x.shape) if dim.at_least(size, 2)]
    if not axes:
        return None
    axis = p.rng.choice(axes)
    starts = [
        p.rng.choice(values).astype(lg.int32).sum() % 2 if a == axis else 0 for a in range(x.ndim)
    ]
    source = lg.broadcast_to(p.partner(x, values), x.shape)
    block = lg.dynamic_slice(source, starts, source[along(axis, slice(1, None))].shape)
    return lg.dynamic_update_slice(
        x, -block, [1 - s if a == axis else 0 for a, s in enumerate(starts)]
    )


def product(p, x, values):
    if x.ndim < 2:
        return None
    result = (x[..., : p.rng.choice([1, 3, None]), :] @ x.mT) if p.rng.random() < 0.6 else x.mT @ x
    return small(result)


def _like(p, x, values):
    """A random function of `x` with the shape of `x`."""
    grown = p.grow([*values, x], p.rng.randint(1, 4), STEPS)
    return small(x + p.partner(x, [*grown[-3:], x]))


def loop(p, x, values):
    other = lg.broadcast_to(p.partner(x, values), x.shape)

    def body(i, carry):
        a, b = carry
        return p.rng.choice(
            [lambda: (b, a), lambda: (b, _like(p, a, values)), lambda: (_like(p, a, [b]), a)]
        )()

    return small(lg.subtract(*lg.fori_loop(0, p.rng.choice([0, 1, 3]), body, (x, other))))


def branch(p, x, values):
    return lg.cond(x.astype(lg.int32).sum() % 2 == 0, lambda: _like(p, x, values), lambda: x)


STEPS = [
    *[arithmetic] * 4,
    *[permute, reshape, reduce, normalize] * 2,
    *[outer, crop, pad, join, position, gather, update, product],
]
