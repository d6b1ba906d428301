"""Spelled-out ops, half precision and exact products, against ONNX Runtime."""

import numpy as np
import pytest

import legato as lg
import legato.onnx
from tests.importers.onnx_support import assert_agrees, compare, ints, model_of, ops_of, peer
from tests.support import normal

ROOT = "m = ReduceMean(q, last)   t = Add(m, eps)   r = Sqrt(t)"
CENTRED = "c = ReduceMean(x, last)   d = Sub(x, c)"
SCORES = "k = Transpose<perm=[0, 1, 3, 2]>(x)   s = MatMul(x, k)"


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (
            f"{CENTRED}  q = Pow(d, two)  {ROOT}  u = Div(d, r)  v = Mul(u, w)  y = Add(v, w)",
            "layer_norm",
        ),
        (f"{CENTRED}  q = Mul(d, d)  {ROOT}  y = Div(d, r)", "layer_norm"),
        (f"q = Pow(x, two)  {ROOT}  i = Reciprocal(r)  u = Mul(x, i)  y = Mul(w, u)", "rms_norm"),
        ("a = Div(x, root)  b = Erf(a)  c = Add(b, unit)  d = Mul(x, c)  y = Mul(d, half)", "gelu"),
        ("a = Div(x, root)  b = Erf(a)  c = Add(unit, b)  d = Mul(half, x)  y = Mul(d, c)", "gelu"),
        (
            "a = Pow(x, three)  b = Mul(a, cubic)  c = Add(x, b)  d = Mul(c, slope)  e = Tanh(d)"
            "  f = Add(e, unit)  h = Mul(x, half)  y = Mul(h, f)",
            "gelu",
        ),
        (f"{SCORES}  a = Div(s, two)  p = Softmax(a)  y = MatMul(p, x)", "attention"),
        (f"{SCORES}  a = Add(s, bias)  p = Softmax(a)  y = MatMul(p, x)", "attention"),
        (f"{SCORES}  a = Where(seen, s, lowest)  p = Softmax(a)  y = MatMul(p, x)", "attention"),
        (
            f"{SCORES}  a = Add(s, bias)  b = Where(seen, a, lowest)  c = Add(bias, b)"
            "  p = Softmax(c)  y = MatMul(p, x)",
            "attention",
        ),
        (f"{CENTRED}  q = Pow(x, two)  {ROOT}  y = Div(d, r)", None),
        ("a = Div(x, two)  b = Erf(a)  c = Add(b, unit)  d = Mul(x, c)  y = Mul(d, half)", None),
        (f"{SCORES}  p = Softmax<axis=2>(s)  y = MatMul(p, x)", None),
    ],
)
def test_spelled_out_ops_are_recognised_and_their_lookalikes_are_not(body, op):
    numbers = {"two": 2, "three": 3, "unit": 1, "eps": 1e-5, "root": 2**0.5, "cubic": 0.044715}
    weights = {name: np.float32(x) for name, x in numbers.items()} | {
        "slope": np.float32((2 / np.pi) ** 0.5),
        "lowest": np.finfo(np.float32).min,
        "w": normal(8),
        "bias": normal(5, 5),
        "seen": np.tri(5, k=-1, dtype=bool),
    }
    used = {name: x for name, x in weights.items() if f"{name})" in body or f"({name}," in body}
    loaded = compare(
        f"g (float[n, 2, 5, 8] x) => (y) {{ {body} }}", {"x": normal(3, 2, 5, 8)}, **used
    )
    whole = {"layer_norm", "rms_norm", "gelu", "attention"}
    assert ops_of(loaded).count(op) == 1 if op else not whole & set(ops_of(loaded))
    assert not op or not {"erf", "tanh", "softmax", "sqrt"} & set(ops_of(loaded))


@pytest.mark.parametrize("dtype", [lg.float16, lg.bfloat16])
def test_a_narrowed_model_keeps_its_interface_and_survives_masks_and_large_squares(device, dtype):
    text = f"""g (float[n, 2, 16, 32] v, float[n, 1, 1, 16] hidden)
            => (float[n, 2, 16, 32] y, float[n, 2, 16, 1] z) {{
        x = MatMul(v, w)   {SCORES}   bias = Mul(hidden, lowest)   a = Add(s, bias)   p = Softmax(a)
        y = MatMul(p, x)   large = Mul(x, thousand)   z = ReduceSumSquare(large, last)
    }}"""
    weights = {
        "w": normal(32, 32) / 16,
        "lowest": np.finfo(np.float32).min,
        "thousand": np.float32(1e3),
    }
    model = model_of(text, last=ints(-1), **weights)
    hidden = np.float32([np.arange(16) >= n for n in (16, 5, 0)]).reshape(3, 1, 1, 16)
    loaded = legato.onnx.load(model, dtype=dtype)
    assert_agrees(
        loaded, peer(model), {"v": normal(3, 2, 16, 32), "hidden": hidden}, tolerance=2e-2
    )
    (node,) = (x for x in loaded._latest()._traced.graph.pruned().nodes if x.op.name == "attention")
    assert node.output.type.dtype == dtype


def test_integer_products_are_exact_however_long(compiled_device):
    text = "g (uint8[n, 1500] x) => (y) { y = MatMulInteger(x, w, , w_zero) }"
    w = np.full((1500, 3), 127, np.int8) - np.eye(1500, 3, dtype=np.int8)
    loaded = legato.onnx.load(model_of(text, w=w, w_zero=np.int8([-128, 0, 5])))
    x = np.full((2, 1500), 255, np.uint8)
    np.testing.assert_array_equal(loaded(x), x.astype(int) @ (w.astype(int) - [-128, 0, 5]))


@pytest.mark.parametrize(
    "work",
    [
        "m = MatMul(zeros, w)   c = Clip(m, tiny)   y = Log(c)",
        "m = MatMul(x, w)   r = Abs(x)   s = Sign(r)   a = Mul(s, lowest)   b = Add(m, a)"
        "   y = Softmax(b)",
        "f = Cast<to=1>(places)   m = MatMul(f, w)   y = Cos(m)",
    ],
)
def test_narrowing_spares_epsilons_masks_and_positions(work):
    text = (
        f"g (float[n, 4] x, float[n, 4] zeros, int64[n, 4] places) => (float[n, 4] y) {{ {work} }}"
    )
    numbers = {"tiny": np.float32(1e-10), "lowest": np.finfo(np.float32).min}
    model = model_of(text, w=normal(4, 4), **numbers)
    feed = {"x": normal(1, 4), "zeros": normal(1, 4) * 0, "places": ints([3001, 3003, 3005, 3007])}
    loaded = legato.onnx.load(model, "reference", lg.float16)
    assert_agrees(loaded, peer(model), feed, tolerance=2e-3)


def test_a_narrowed_model_stays_narrow_through_its_norms_and_activations():
    text = f"""g (float[n, 4] v) => (y) {{
        x = MatMul(v, w)   q = Pow(x, two)  {ROOT}  u = Div(x, r)  y = Mul(u, gain)
    }}"""
    numbers = {"two": np.float32(2), "eps": np.float32(1e-12), "last": ints(-1)}
    model = model_of(text, w=normal(4, 4), gain=normal(4), **numbers)
    assert legato.onnx.load(model, "reference", lg.float16)(normal(2, 4)).dtype == lg.float16
