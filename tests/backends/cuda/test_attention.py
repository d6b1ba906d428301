"""Attention and its gradients, against PyTorch."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import legato as lg
from tests.support import assert_close, at_once_and_jitted, kernel_names, normal


def with_gradients(q, k, v, cotangent, **options):
    result, pull_back = lg.vjp(lambda *qkv: lg.nn.attention(*qkv, **options), q, k, v)
    return [result, *pull_back(cotangent)]


@pytest.mark.parametrize(("queries", "keys"), [(1, 2000), (3, 40), (40, 40)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 9])
def test_attention_is_pytorchs_with_the_mask_spelled_out(device, queries, keys, causal, window):
    q, k, v = normal(2, 4, queries, 32), normal(2, 2, keys, 32), normal(2, 2, keys, 32, seed=1)
    lengths, bias = np.array([keys, keys - 7]), normal(queries, keys)
    live = lengths[:, None, None, None]
    behind = live - queries + np.arange(queries)[:, None] - np.arange(keys)
    seen = (
        (np.arange(keys) < live)
        & ((behind >= 0) | (not causal))
        & (abs(behind) < (window or np.inf))
    )
    tensors = map(torch.from_numpy, (q, k, v, np.where(seen, bias, -np.inf).astype("f4")))
    wanted = F.scaled_dot_product_attention(*tensors, enable_gqa=True).nan_to_num()

    # What lies beyond the live keys must not matter.
    k[1, :, -7:] = v[1, :, -7:] = np.nan
    f = lg.jit(
        lambda *x: lg.nn.attention(*x[:3], mask=x[3], kv_length=x[4], causal=causal, window=window)
    )
    assert_close(f(q, k, v, bias, lengths), wanted)


def test_attention_over_no_keys_gives_zeros(device):
    q, none = normal(1, 2, 9, 4), normal(1, 2, 0, 4)
    assert_close(lg.jit(lg.nn.attention)(q, none, none), q * 0)


@pytest.mark.parametrize(("depth", "dtype"), [(1, np.float32), (64, np.float16)])
def test_a_query_that_sees_no_key_gives_zeros_and_no_gradient(device, depth, dtype):
    zeros, v = np.zeros((2, 1, 1, 2, depth), dtype)
    v[0, 0, :, 0] = 2, 4
    mask, mean = [[True, True], [False, False]], zeros.copy()
    mean[0, 0, 0, 0] = 3

    def f(q, k, v):
        return [lg.nn.attention(q, k, v, mask=mask), *with_gradients(q, k, v, q + 1, mask=mask)]

    for found in at_once_and_jitted(f, zeros, zeros, v):
        assert_close(found, [mean, mean, zeros, zeros, zeros + 0.5], tolerance=0)


@dataclass(frozen=True)
class Case:
    queries: int
    keys: int
    depth: int = 64
    values: int | None = None
    heads: tuple[int, int] = (2, 2)
    dtype: np.dtype = lg.float16
    causal: bool = False
    window: int | None = None
    lengths: tuple[int, int] | None = None
    mask: str | None = None
    scale: float | None = None
    dynamic: bool = False

    def inputs(self):
        values, (heads, key_heads) = self.values or self.depth, self.heads
        shapes = [
            (heads, self.queries, self.depth),
            (key_heads, self.keys, self.depth),
            (key_heads, self.keys, values),
            (heads, self.queries, values),
        ]
        return [normal(2, *shape, dtype=self.dtype, seed=n) for n, shape in enumerate(shapes)]

    def options(self):
        masks = {
            "bool": normal(2, self.heads[0], self.queries, self.keys) > 0,
            "keys": normal(2, 1, 1, self.keys) > -1,
            "float": normal(self.queries, self.keys),
        }
        lengths = self.lengths and np.array(self.lengths)
        named = {name: getattr(self, name) for name in ("causal", "window", "scale")}
        return {"mask": masks.get(self.mask), "kv_length": lengths, **named}

    def expected(self):
        """By PyTorch in float64, with every limit spelled out as a mask."""
        live = np.minimum(self.lengths or (self.keys,) * 2, self.keys)[:, None, None, None]
        behind = live - self.queries + np.arange(self.queries)[:, None] - np.arange(self.keys)
        seen = (np.arange(self.keys) < live) & ((behind >= 0) | (not self.causal))
        seen &= abs(behind) < (self.window or math.inf)
        mask = self.options()["mask"]
        seen = seen & mask if self.mask in ("bool", "keys") else seen
        bias = np.where(seen, mask if self.mask == "float" else 0, -math.inf).astype("f8")
        *qkv, cotangent = (torch.tensor(x.astype("f8"), requires_grad=True) for x in self.inputs())
        result = F.scaled_dot_product_attention(
            *qkv, torch.from_numpy(bias), scale=self.scale, enable_gqa=True
        )
        found = [result, result, *torch.autograd.grad(result, qkv, cotangent)]
        return [x.detach().numpy().astype(self.dtype) for x in found]

    def found(self, gradients=True):
        arrays, options = self.inputs(), self.options()
        for row, length in enumerate(self.lengths or ()):
            arrays[1][row, :, length:] = arrays[2][row, :, length:] = np.nan

        def f(q, k, v, cotangent):
            both = with_gradients(q, k, v, cotangent, **options) if gradients else []
            return [lg.nn.attention(q, k, v, **options), *both]

        axes = {"q": "t", "k": "s", "v": "s", "cotangent": "t"}
        dynamic = {name: {0: "b", 2: axis} for name, axis in axes.items()}
        return lg.jit(f, dynamic=dynamic if self.dynamic else None)(*arrays)


FEW_CASES = [
    Case(70, 130, 32, heads=(4, 2), causal=True, lengths=(130, 41)),
    Case(9, 20, 8, 16, dtype=lg.float32, window=3, mask="float", scale=-0.5),
]
CASES = [
    *FEW_CASES,
    Case(128, 128),
    Case(1, 2),
    Case(5, 300, 40, 24, mask="bool"),
    Case(300, 7, causal=True),
    Case(333, 333, 128, dtype=lg.bfloat16, causal=True, heads=(6, 2)),
    Case(257, 515, 80, window=100, lengths=(515, 300)),
    Case(400, 400, 96, causal=True, window=70, dynamic=True),
    Case(200, 190, 128, mask="float", scale=-0.05),
    Case(130, 260, dtype=lg.bfloat16, mask="keys", lengths=(0, 1000)),
    Case(150, 150, 192, 128, causal=True),
    Case(100, 170, 256, heads=(2, 1)),
    Case(1100, 700, heads=(9, 3), causal=True),
    Case(1030, 390, 128, heads=(16, 4), lengths=(390, 100)),
    Case(700, 700, 104, heads=(24, 3), causal=True, window=400),
    Case(2, 5000, 128, heads=(4, 1), causal=True, lengths=(5000, 2222)),
    Case(131, 77, 37, 19, heads=(3, 1), causal=True, mask="float"),
    Case(90, 203, 36, 160, dtype=lg.bfloat16, mask="keys"),
    Case(40, 2100, heads=(2, 1), window=1500, lengths=(2100, 1300), dynamic=True),
    Case(70, 150, 50, heads=(4, 2), dtype=lg.float32, causal=True, lengths=(150, 41)),
    Case(600, 600, 128, 72, heads=(2, 1), dtype=lg.float32, mask="bool"),
]
DECODE_CASES = [
    Case(1, 300, 128, heads=(14, 2), mask="bool"),
    Case(3, 1111, 96, 40, heads=(5, 1), dtype=lg.bfloat16, causal=True, window=500, mask="float"),
    Case(1, 20_000, heads=(4, 1), lengths=(20_000, 9)),
    Case(4, 700, 33, heads=(4, 2), causal=True, lengths=(2, 650), dynamic=True),
    Case(3, 9000, 80, 24, heads=(2, 1), dtype=lg.float32, causal=True, lengths=(0, 8000)),
    Case(1, 1500, heads=(3, 3), lengths=(1500, 77)),
    Case(1, 100, 32, heads=(400, 400), lengths=(100, 33)),
    Case(1, 13_000, 80, heads=(7, 7)),
    Case(2, 700, 256, heads=(8, 2), lengths=(700, 130)),
    Case(1, 500, 320, 512, mask="keys"),
    Case(7, 30_000, 128, heads=(8, 1), causal=True, lengths=(30_000, 700)),
]


@pytest.mark.parametrize("case", FEW_CASES, ids=str)
def test_the_definition_and_its_gradients_are_pytorchs(case, cpu):
    assert_close(case.found(), case.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernels_and_their_gradients_are_pytorchs(case, any_gpu):
    assert_close(case.found(), case.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("case", DECODE_CASES, ids=str)
def test_split_kv_kernels_are_pytorchs(case, any_gpu):
    assert_close(case.found(gradients=False), case.expected()[:1])


@pytest.mark.parametrize("dtype", [lg.float32, lg.bfloat16])
def test_a_row_under_the_lowest_float_mask_is_a_plain_mean(compiled_device, dtype):
    """transformers masks padding so. The peak is then too large to add the log of the total to."""
    q, k, v = (normal(1, 1, 8, 32, dtype=dtype, seed=seed) for seed in range(3))
    mask = np.full((8, 8), np.finfo(np.float32).min)
    result, _, _, of_v = lg.jit(lambda *x: with_gradients(*x, mask=mask))(q, k, v, q)
    for found, averaged in ((result, v), (of_v, q)):
        assert_close(found, averaged.astype("f4").mean(2, keepdims=True).repeat(8, 2).astype(dtype))


def test_huge_scores_choose_one_value_and_a_nan_stays_in_its_row(compiled_device):
    k, v = (
        normal(1, 1, 200, 32, dtype=lg.bfloat16),
        normal(1, 1, 200, 32, dtype=lg.bfloat16, seed=1),
    )
    q = k * lg.bfloat16.type(1e12)
    wanted = v[:, :, (q.astype("f8") @ k.astype("f8").mT)[0, 0].argmax(-1)]
    q[0, 0, 77, 3] = wanted[0, 0, 77] = np.nan
    assert_close(lg.jit(lg.nn.attention)(q, k, v), wanted)


def test_a_float_mask_has_its_gradient(compiled_device):
    q, k, v, bias = (normal(2, 3, 16, 16, dtype=np.float16, seed=seed) for seed in range(4))
    tensors = [torch.tensor(x.astype("f8"), requires_grad=True) for x in (q, k, v, bias[0, :, :1])]
    F.scaled_dot_product_attention(*tensors).sum().backward()
    f = lg.grad(lambda mask: lg.nn.attention(q, k, v, mask=mask).astype(lg.float32).sum())
    assert_close(lg.jit(f)(bias[0, :, :1]), tensors[3].grad.half(), 1e-2)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_neither_direction_stores_the_scores_or_copies_the_heads(target):
    def f(packed, cotangent):
        q, k, v = packed.reshape(2, 2048, 3, 4, 64).transpose(2, 0, 3, 1, 4)
        return with_gradients(q, k, v, cotangent, causal=True)

    specs = lg.Spec((2, 2048, 768), lg.bfloat16), lg.Spec((2, 4, 2048, 64), lg.bfloat16)
    report = lg.jit(f).compile(*specs, target=target).explain()
    names = [kernel.name for kernel in report.kernels]
    assert names == ["attention", "attention_gradient", "attention_gradient"]
    assert report.arena_bytes <= 3 * 4 * (2 * 4 * 2048)


def test_a_gpu_without_the_instructions_runs_the_definition():
    spec = lg.Spec((1, 2, 100, 64), lg.float16)
    assert "attention" not in kernel_names(lg.nn.attention, spec, spec, spec, target="sm_75")


def test_keys_that_are_not_live_stay_out_of_second_derivatives(device):
    q, k, v = (normal(1, 1, 3, 4, seed=seed) for seed in range(3))

    def second(k, v, **options):
        first = lg.grad(lambda q: lg.sin(lg.nn.attention(q, k, v, **options)).sum())
        return lg.jit(lg.grad(lambda q: (first(q) ** 2).sum()))(q)

    k[:, :, 2] = v[:, :, 2] = np.nan
    assert_close(second(k, v, kv_length=2), second(k[:, :, :2], v[:, :, :2]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale": "a"}, "scale must be a number"),
        ({"mask": np.ones((4, 4), bool)}, "attention's mask"),
        ({"mask": np.ones((2, 1, 3, 3), bool)}, "the mask, once broadcast"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(lg.Error, match=message):
        lg.nn.attention(*[normal(1, 1, 3, 4)] * 3, **options)
