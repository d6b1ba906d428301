"""Random quantised weights, with the values that they stand for."""

import ml_dtypes
import numpy as np

import legato as lg
from legato import nn

#: The kind of the values, the group size or None for a whole row, and whether it has minima.
FORMATS = {
    "int4/128": ("int4", 128, True),
    "int4/32": ("int4", 32, True),
    "int4/16": ("int4", 16, True),
    "int4/64 symmetric": ("int4", 64, False),
    "int4/48": ("int4", 48, True),
    "int8/32": ("int8", 32, False),
    "int8/16": ("int8", 16, True),
    "int8/row": ("int8", None, False),
    "fp8/row": ("fp8", None, False),
    "fp8/128": ("fp8", 128, False),
}


def random_weight(format, columns, k, dtype, seed=0):
    """A `QuantizedWeight` whose rows have a norm of about 1, and its float64 values."""
    kind, group, has_minima = FORMATS[format]
    random, group = np.random.default_rng([seed, columns, k]), group or k
    if kind == "fp8":
        values = (random.standard_normal((columns, k)) * 60).astype(ml_dtypes.float8_e4m3fn)
    else:
        limits = (0, 16) if kind == "int4" else (-128, 128)
        values = random.integers(*limits, (columns, k), np.int8)
    shape, spread = (columns, -(-k // group)), 5 if kind == "int4" else 70
    scales = random.uniform(0.3, 1.7, shape) * random.choice([-1, 1], shape) / (spread * k**0.5)
    parts = [scales, scales * random.uniform(-9, -6, shape)][: 1 + has_minima]
    parts = [x.astype(dtype).astype(np.float32) for x in parts]
    wide = [np.repeat(x.astype(np.float64), group, 1)[:, :k] for x in parts]
    bits = 4 if kind == "int4" else 8
    weight = nn.QuantizedWeight.pack(values, *parts, bits=bits, dtype=dtype, group_size=group)
    return weight, values.astype(np.float64) * wide[0] + sum(wide[1:])


def assert_near(actual, expected):
    """Within a few roundings of the largest result."""
    limit = 3 * float(lg.finfo(actual.dtype).eps) * np.abs(expected).max(initial=0)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(np.asarray(actual).astype(np.float64), expected, 0, limit)
